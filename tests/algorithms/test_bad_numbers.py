"""NaN and huge finite numbers, for each learner."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from support import MODES, device_of, small_policy
from support.launcher import in_a_scratch_folder  # noqa: F401
from support.sims import metrics

import isaac_collect as ic
from isaac_collect.envs.builtin import Cartpole
from isaac_collect.guards import is_finite_and_not_outlier
from isaac_collect.run.folder import RunFolder
from isaac_collect.utils.tensors import flatten

SMALL = ["num_steps_per_env=6", "policy.hidden_dims=[8]", "iterations=3"]
SAC = ["algorithm=sac", "sac.batch_size=16", "sac.num_warmup_transitions=48", "sac.replay_buffer_capacity=999"]
PLAIN_CRITIC = "policy.obs_groups.critic=[policy]"
AMP = ["amp.motions=motion.npz", "amp.obs_group=critic", "amp.hidden_dims=[8]", "amp.replay_buffer_capacity=200"]
RND = ["ppo.rnd_cfg={weight:0.1,reward_normalization:true,state_normalization:true}"]
READERS = {
    "sac": [*SAC, "sac.num_updates=2"],
    "distillation": ["algorithm=distillation", "teacher=teacher"],
    "amp": [PLAIN_CRITIC, *AMP],
    "rnd": [PLAIN_CRITIC, *RND, "policy.obs_groups.rnd_state=[critic]"],
}


class Glitch(Cartpole):
    """On its eighth step, one env has `reading` in a group that the actor does not read, and gets `prize` on top."""

    capturable = False

    def __init__(self, num_envs=16, reading=0.0, prize=0.0):
        super().__init__(num_envs)
        self.faults = {"reading": reading, "prize": prize}
        self.calls = 0

    def fault(self, name):
        return torch.where((torch.arange(self.num_envs) == 3) & (self.calls == 8), self.faults[name], 0.0)

    def step(self, action):
        self.calls += 1
        reward, fallen = super().step(action)
        return reward + self.fault("prize"), fallen

    def observe(self):
        obs = super().observe()
        return {"policy": obs, "critic": obs + self.fault("reading")[:, None]}


@pytest.fixture
def reader(request):
    np.savez("motion.npz", frames=np.random.default_rng(0).normal(size=(9, 4)))
    if request.param == "distillation":
        ic.train(*SMALL, "policy.obs_groups.actor=[critic]", "run_dir=teacher", env=Glitch())
    return [*SMALL, *READERS[request.param]]


def largest_learned(run):
    """In the networks, their scales and their optimizers' moments."""
    checkpoint = RunFolder(run).load()
    found = flatten({name: checkpoint[name] for name in ("policy", "learners")})
    return max(
        float(x.abs().max()) for x in found.values() if torch.is_tensor(x) and x.is_floating_point() and x.numel()
    )


@pytest.mark.parametrize("reader", READERS, indirect=True)
def test_nan_in_a_group_that_only_a_learner_reads_is_noticed(reader):
    with pytest.raises(ic.NonFiniteError, match="'critic' of env 3"):
        ic.train(*reader, "nonfinite=raise", "run_dir=a", env=Glitch(reading=torch.nan))
    run = ic.train(*reader, "run_dir=b", env=Glitch(reading=torch.nan))
    assert sum(line["nonfinite_steps"] for line in metrics(run)) in (1, 2)
    assert largest_learned(run) < 1e6


@pytest.mark.parametrize("reader", READERS, indirect=True)
def test_a_huge_reading_reaches_no_learners_state(reader):
    clean = ic.train(*reader, "run_dir=a", env=Glitch())
    spiked = ic.train(*reader, "run_dir=b", env=Glitch(reading=1e12))
    assert largest_learned(spiked) < 10 * largest_learned(clean)


@pytest.mark.parametrize("prize", [-1e6, 1e15])
@pytest.mark.parametrize("words", [SAC, ["ppo.normalize_value=true"], ["ppo.max_grad_norm=null"]], ids=str)
def test_a_huge_reward_reaches_no_scale_and_no_moment(words, prize):
    clean = ic.train(*SMALL, *words, "run_dir=a", env=Glitch())
    spiked = ic.train(*SMALL, *words, "run_dir=b", env=Glitch(prize=prize))
    assert largest_learned(spiked) < 10 * largest_learned(clean)


def spoil(batch):
    batch["steps", "reward"][2, 1] = torch.nan
    return batch


def test_nan_from_the_users_own_reward_code_is_noticed():
    words = [*SMALL, "postproc=test_bad_numbers:spoil"]
    with pytest.raises(ic.NonFiniteError, match="after test_bad_numbers:spoil"):
        ic.train(*words, "nonfinite=raise", "run_dir=a", env=Glitch())
    assert [line["nonfinite_steps"] for line in metrics(ic.train(*words, "run_dir=b", env=Glitch()))] == [1, 1, 1]


def test_large_values_that_many_envs_have_and_rare_small_ones_are_no_spikes():
    x = torch.zeros(200, 5)
    x[7, 2] = 900.0
    assert is_finite_and_not_outlier(x).all()
    x[:10, 1] = -5e7
    assert is_finite_and_not_outlier(x).all()
    x[11, 3] = 1e12
    assert (~is_finite_and_not_outlier(x)).nonzero().tolist() == [[11, 3]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("clip", [None, 0.7])
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "sgd"])
def test_a_skipped_step_changes_no_weight(mode, clip, optimizer):
    env = ic.make("cartpole", 8, device_of(mode))
    policy = small_policy(env)
    collector = ic.Collector(env, policy, 4, execution=mode)
    ppo = ic.PPO(
        policy,
        collector.fake_tensordict(),
        execution=mode,
        max_grad_norm=clip,
        optimizer=optimizer,
        num_learning_epochs=1,
        extra_loss=lambda policy, minibatch: 1e30 * minibatch["new_value"].sum(),  # Only its square overflows.
    )
    before = [p.clone() for p in policy.parameters()]
    assert ppo.update(collector.collect())["skipped_updates"] == 4
    assert all(map(torch.equal, before, policy.parameters()))


class Aim(ic.Task):
    """The best action is the goal, in units of `unit`. Each step also pays `wage`."""

    def __init__(self, num_envs, device, unit=1.0, spike=0.0, wage=0.0):
        super().__init__(num_envs, Box(-unit, unit, (2,)), 20, device)
        self.state["goal"] = torch.zeros(num_envs, 2)
        self.unit, self.spike, self.wage, self.calls = unit, spike, wage, 0

    def reset(self, mask, inputs):
        self.state["goal"].uniform_(-0.8, 0.8, generator=self.generator)

    def step(self, action):
        self.calls += 1
        reward = self.wage - (action / self.unit - self.state["goal"]).square().sum(1)
        reward[0] += self.spike * (self.calls == 5)
        return reward, torch.zeros(self.num_envs, dtype=torch.bool)

    def observe(self):
        return self.state["goal"].clone()


def train_to_aim(*words):
    own = "task=test_bad_numbers:Aim algorithm=sac num_envs=32 iterations=30 policy.hidden_dims=[32] run_dir=a"
    sac = "batch_size=128 num_warmup_transitions=512 replay_buffer_capacity=9000 gamma=0.5 num_return_steps=1"
    sac += " actor_learning_rate=3e-3 critic_learning_rate=3e-3 alpha_learning_rate=1e-2"
    return ic.train(*own.split(), "policy.residual=false", *(f"sac.{word}" for word in sac.split()), *words)


@pytest.mark.slow
@pytest.mark.parametrize(("spike", "unit"), [(-1e6, 1.0), (0.0, 0.05)])
def test_sac_learns_after_a_spike_and_in_any_unit(spike, unit):
    actor = ic.load_policy(train_to_aim(f"env.spike={spike}", f"env.unit={unit}")).actor
    goals = torch.linspace(-0.8, 0.8, 200).view(2, 100).T
    assert (actor.step({"policy": goals}, None)[0] / unit - goals).abs().mean() < 0.2  # Untrained, it is 0.4.


@pytest.mark.slow
def test_sacs_values_pass_the_last_bin_without_normalisation():
    run = train_to_aim("env.wage=40", "sac.reward_normalization=false", "sac.tau=0.1")
    assert metrics(run)[-1]["q_value"] == pytest.approx(40 / (1 - 0.5), rel=0.1)
