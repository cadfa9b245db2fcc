"""Policies that are not ours, against plain loops and against TorchRL's own losses and collector."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from packaging.version import Version
from support import GRAPH_MODES, MODES, TESTS, Meter, assert_same, device_of, small_policy
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn

import isaac_collect as ic
from isaac_collect.envs.builtin import Cartpole

torchrl = pytest.importorskip("torchrl")
from torchrl.envs import GymEnv, InitTracker, RewardScaling, SerialEnv, StepCounter, TransformedEnv  # noqa: E402
from torchrl.modules import GRUModule, LSTMModule, OneHotCategorical, ProbabilisticActor, TanhNormal  # noqa: E402
from torchrl.objectives import ClipPPOLoss  # noqa: E402


def cartpole(mode="eager", **options):
    return ic.make("cartpole", 5, device_of(mode), seed=3, max_episode_length=4, **options)


def controller(obs):
    return 3 * obs[:, 2:3] + obs[:, 3:]


def recurrent_actor(kind, mode="eager"):
    if kind is GRUModule and mode != "eager" and Version(torchrl.__version__) < Version("0.15"):
        pytest.skip("its GRUModule reads the device, and so is refused in graphs")
    torch.manual_seed(1)
    rnn = kind(input_size=4, hidden_size=7, num_layers=2, in_key="policy", out_key="features")
    head = TensorDictModule(nn.Sequential(nn.Linear(7, 2), NormalParamExtractor()), ["features"], ["loc", "scale"])
    both = TensorDictSequential(rnn, head)
    return ProbabilisticActor(both, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True).to(
        device_of(mode)
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["function", "module", "TensorDictModule"])
def test_a_plain_policy_gives_the_actions_of_its_own_call(kind, mode):
    module = nn.Linear(4, 1).to(device_of(mode))
    function = controller if kind == "function" else module
    policy = TensorDictModule(module, ["policy"], ["action"]) if kind == "TensorDictModule" else function
    collector = ic.Collector(cartpole(mode), policy, 6, execution=mode)
    for _ in range(2):
        batch = collector.collect()
        steps = batch["steps"]
        torch.testing.assert_close(steps["action"].flatten(0, 1), function(steps["obs", "policy"].flatten(0, 1)))
        with torch.no_grad():
            module.bias += 0.5
    assert set(batch.keys(True, True)) == set(collector.fake_tensordict().keys(True, True))
    assert "log_prob" not in steps and steps["truncated"].any()


class Free(Cartpole):
    def __init__(self, space, device):
        super().__init__(400, device)
        self.single_action_space = space

    def step(self, action):
        return super().step(action.reshape(400, -1)[:, :1].float().tanh())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("space", "mean", "std"),
    [
        (Box(2, 5, (3,)), 3.5, 0.866),
        (Box(-float("inf"), float("inf"), (2,)), 0, 1),
        (Discrete(3, start=4), 5, 0.816),
        (MultiDiscrete([2, 2]), 0.5, 0.5),
    ],
    ids=str,
)
def test_random_actions_are_even_over_the_space(space, mean, std, mode):
    action = ic.Collector(Free(space, device_of(mode)), None, 5, execution=mode).collect()["steps", "action"].cpu()
    assert all(space.contains(x.numpy()) for x in action[:20, 0])
    assert (action.float().mean(), action.float().std()) == pytest.approx((mean, std), abs=0.06)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_torchrls_loss_starts_with_ratios_of_one_and_its_memory_is_stored_once(kind, mode):
    actor = recurrent_actor(kind, mode)
    collector = ic.Collector(cartpole(mode), actor, 6, execution=mode)
    loss = ClipPPOLoss(actor, TensorDictModule(nn.Linear(4, 1), ["policy"], ["state_value"]), functional=False)
    collector.collect()
    batch = collector.collect()
    hidden = "recurrent_state_h" if kind is LSTMModule else "recurrent_state"
    assert batch["memory", "actor", hidden].shape == (5, 2, 7) and batch["memory", "actor"].any()
    assert all("recurrent" in key or key == "is_init" for key in batch["memory", "actor"].keys())  # noqa: SIM118
    assert {"loc", "scale", "features", "action_log_prob"} <= set(collector.fake_tensordict()["steps"].keys())
    assert not any("recurrent" in str(key) for key in batch["steps"].keys(True))
    for data in (ic.to_torchrl(batch), ic.to_torchrl(batch.clone())):
        with torchrl.modules.set_recurrent_mode(True):
            log_weight = loss._log_weight(data.clone(), (5, 6, 1))[0]
        assert log_weight.abs().max() < 1e-5
    single_steps = ic.to_torchrl(batch).reshape(-1)
    torch.testing.assert_close(actor(single_steps.exclude("loc").clone())["loc"], single_steps["loc"])
    acted, kept = ic.to_torchrl(batch).clone(), batch.clone()
    with torch.no_grad():
        next(actor.parameters()).add_(0.1)
    changed = [x.clone() for x in actor.parameters()]
    assert torch.equal(ic.to_torchrl(batch)["next", hidden], acted["next", hidden])
    collector.collect()
    assert torch.equal(ic.to_torchrl(kept.cpu())[hidden], acted[hidden].cpu())
    assert all(map(torch.equal, actor.parameters(), changed))
    with pytest.raises(ic.UsageError, match="cannot be worked out"):
        ic.to_torchrl(kept.clone().set(("steps", "obs", "policy"), -kept["steps", "obs", "policy"]))
    for _ in range(8):
        collector.collect()
    with pytest.raises(ic.UsageError, match="more than 8 rollouts old"):
        ic.to_torchrl(kept)


@pytest.mark.parametrize("mode", MODES)
def test_deterministic_is_the_mode_and_uses_no_noise(mode):
    ours = small_policy(cartpole(mode), None)
    steps = ic.Collector(cartpole(mode), ours, 3, execution=mode, deterministic=True).collect()["steps"]
    assert torch.equal(steps["action"], steps["action_params"])
    theirs = recurrent_actor(GRUModule, mode)
    steps = ic.Collector(cartpole(mode), theirs, 3, execution=mode, deterministic=True).collect()["steps"]
    torch.testing.assert_close(steps["action"], steps["loc"].tanh())


@pytest.mark.parametrize("ours", [False, True])
def test_the_version_counts_each_change_of_the_weights_once(ours):
    env = cartpole()
    policy = small_policy(env, None) if ours else nn.Linear(4, 1)
    collector, optimizer = ic.Collector(env, policy, 4), torch.optim.Adam(policy.parameters(), 1e-6, fused=True)
    versions = []
    for change in ("none", "own", "none", "own", "ppo" if ours else "own", "none"):
        batch = collector.collect()
        versions.append(int(batch["policy_version"][0]))
        if change == "own":
            sum(x.sum() for x in policy.parameters()).backward()
            optimizer.step()
        elif change == "ppo":
            ic.PPO(policy, collector.fake_tensordict()).update(batch)
    assert versions == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_policy_that_reads_the_device_is_refused_with_its_line(mode):
    def reads(obs):
        return obs[:, :1] * float(obs.sum())

    with pytest.raises(ic.CaptureError, match=r"(?s)test_any_policy.py:\d+.*float\(obs.*execution=eager"):
        ic.Collector(cartpole(mode), reads, 3, execution=mode).collect()
    assert ic.Collector(cartpole(mode), reads, 3, execution="eager").collect()["steps", "valid"].all()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (nn.Linear(4, 3), r"shape \[5, 3\].*takes \[5, 1\]"),
        (lambda obs: (obs, obs), "returned a tuple"),
        (TensorDictModule(nn.Linear(4, 1), ["observation"], ["action"]), r"reads 'observation'.*\['policy'\]"),
        (TensorDictModule(nn.Linear(4, 1), ["policy"], ["torque"]), "out key 'action'"),
        (TensorDictModule(lambda x: (x[:, :1], x), ["policy"], ["action", "reward"]), "writes 'reward'"),
        (nn.Linear, "cannot be a type"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_before_anything_changes(policy, message):
    env = cartpole()
    before = copy.deepcopy(env.state_dict()), torch.get_rng_state()
    with pytest.raises(ic.UsageError, match=message):
        ic.Collector(env, policy, 3)
    assert torch.equal(env.state_dict()["generator"], before[0]["generator"])
    assert torch.equal(torch.get_rng_state(), before[1])


def test_a_torchrl_policy_costs_one_host_read_and_resumes_exactly():
    def collector():
        return ic.Collector(cartpole(), recurrent_actor(LSTMModule), 3, deterministic=True)

    first, second = collector(), collector()
    first.collect()
    second.load_state_dict(first.state_dict())
    with Meter() as meter:
        expected = first.collect()
    assert meter.reads == 1
    assert_same(second.collect(), expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_policy_that_samples_resumes_exactly_after_its_own_update(mode):
    actors = [recurrent_actor(GRUModule, mode) for _ in range(2)]
    first, second = (ic.Collector(cartpole(mode), actor, 3, execution=mode) for actor in actors)
    for _ in range(2):
        first.collect()
        with torch.no_grad():
            next(actors[0].parameters()).mul_(0.9)
    state = first.state_dict()
    expected = first.collect()
    actors[1].load_state_dict(actors[0].state_dict())
    second.load_state_dict(state)
    assert_same(second.collect(), expected)
    assert expected["policy_version"][0] == 2


def test_a_torchrl_env_need_not_have_started():
    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
    assert ic.Collector(env, None, 3).collect()["steps", "action"].shape == (2, 3, 1)


def test_a_controller_is_evaluated():
    rows = {"state": [[0, 0, 0.05, 0], [0, 0, 0.2, 3.0]]}
    records = ic.evaluate(ic.make("cartpole", 2, max_episode_length=50), controller, rows)
    assert records["terminated"].tolist() == [False, True]


def torchrl_env(name):
    env = SerialEnv(3, lambda: TransformedEnv(GymEnv(name), StepCounter(5)))
    env = TransformedEnv(env, torchrl.envs.Compose(InitTracker(), RewardScaling(0.5, 2.0)))
    env.set_seed(4)
    return env


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_a_torchrl_env_with_its_transforms_gives_what_torchrls_own_rollout_does(name):
    theirs = torchrl_env(name)
    rnn = GRUModule(
        input_size=theirs.observation_spec["observation"].shape[-1], hidden_size=6, in_key="observation", out_key="x"
    )
    if name == "Pendulum-v1":
        actor = TensorDictSequential(
            rnn, TensorDictModule(nn.Sequential(nn.Linear(6, 1), nn.Tanh()), ["x"], ["action"])
        )
    else:
        logits = TensorDictSequential(rnn, TensorDictModule(nn.Linear(6, 2), ["x"], ["logits"]))
        actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical)
    ours = torchrl_env(name).append_transform(rnn.make_tensordict_primer())
    collector = ic.Collector(ours, actor, 12, final_obs="all", deterministic=True)
    ours.set_seed(4)
    found = ic.to_torchrl(collector.collect())
    with torch.no_grad():
        expected = theirs.append_transform(rnn.make_tensordict_primer()).rollout(12, actor, break_when_any_done=False)
    keys = ["observation", "action", "is_init", "step_count", "x", "recurrent_state"]
    keys += [("next", name) for name in ("observation", "reward", "done", "terminated", "truncated", "recurrent_state")]
    assert found["next", "truncated"].any()
    for key in keys:
        torch.testing.assert_close(found[key], expected[key], msg=str(key))


def test_our_ppo_trains_on_a_torchrl_env_and_an_unbatched_one_is_refused(tmp_path):
    ic.train("iterations=2", "num_steps_per_env=6", f"run_dir={tmp_path}", env=torchrl_env("Pendulum-v1"))
    assert ic.load_policy(tmp_path).version == 2
    with pytest.raises(ic.UsageError, match="SerialEnv"):
        ic.wrap(GymEnv("Pendulum-v1"))


def test_to_torchrl_keeps_every_entry_and_needs_no_next_observation():
    def add_advantage(batch):
        return batch.set(("steps", "advantage"), ic.shifted_gae(batch, 0.9, 0.8)[0])

    env = cartpole()
    rows = ic.ResetDataset({"state": torch.zeros(3, 4)})
    batch = ic.Collector(env, small_policy(env, "gru"), 6, rows, postproc=add_advantage).collect()
    data = ic.to_torchrl(batch)
    assert all(torch.equal(data[name], batch["steps", name]) for name in ("advantage", "reset_row", "action_params"))
    assert (
        torch.equal(data["memory", "actor", "h"][:, 0], batch["memory", "actor", "h"]) and "policy" not in data["next"]
    )


@pytest.mark.slow
@pytest.mark.long
def test_the_example_learns_to_balance_without_velocities():
    script = TESTS.parent / "scripts/torchrl_ppo.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    returns = [float(x) for x in re.findall(r"return +([\d.]+)", done.stdout)]
    assert returns and returns[0] < 40 and min(returns[-3:]) > 150, done.stdout + done.stderr
    assert len(script.read_text().splitlines()) < 80
