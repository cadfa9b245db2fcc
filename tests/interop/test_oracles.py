"""Settings with unusual values, each against something that does not share our code."""

import sys

import pytest
import torch
from gymnasium.spaces import Box
from support import KINDS, MODES, TESTS, ScriptedEnv, Walk, device_of, small_policy, torchrun
from tensordict import TensorDict
from two_ranks import one_update

import isaac_collect as ic
from benchmarks.peer_rsl_rl import RslTrainer
from isaac_collect.interop.rsl_rl_checkpoint import RslRlCheckpoint

UNUSUAL = {
    "clip_param": 0.03,
    "gamma": 0.83,
    "lam": 0.61,
    "value_loss_coef": 0.037,
    "entropy_coef": 0.13,
    "max_grad_norm": 0.41,
    "learning_rate": 0.07,
    "optimizer": "sgd",  # Adam would hide the scale of a gradient.
    "schedule": "fixed",
    "num_learning_epochs": 4,
    "num_mini_batches": 1,
}


def load(policy, actor, critic, path):
    torch.save({"actor_state_dict": actor.state_dict(), "critic_state_dict": critic.state_dict()}, path)
    RslRlCheckpoint(str(path), {}).load_into(policy)
    return policy


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", KINDS)
@pytest.mark.parametrize("value_loss_coef", [0.037, 2.3])  # Only the second moves values far enough to be clipped.
def test_an_update_equals_rsl_rls_on_the_same_rollout(mode, rnn, value_loss_coef, tmp_path):
    settings = UNUSUAL | {"value_loss_coef": value_loss_coef}

    def env():
        made = ScriptedEnv.random(device=device_of(mode))
        step = made.step

        def step_into_new_tensors(action):  # rsl_rl copies an observation only after the next step.
            made.obs = {group: x.clone() for group, x in made.obs.items()}
            return step(action)

        made.step = step_into_new_tensors
        return made

    def our_policy():
        policy = small_policy(env(), rnn, hidden_dims=(7,), obs_groups={"critic": ["policy"]})
        return load(policy, theirs.algorithm.actor, theirs.algorithm.critic, tmp_path / "model.pt")

    torch.manual_seed(0)
    theirs = RslTrainer(env(), 9, (7,), rnn, 6, **settings)
    policy = our_policy()
    collector = ic.Collector(ic.wrap(env(), truncation_wins=True), policy, 9, final_obs="off", execution=mode)
    batch = collector.collect()
    actions = iter(batch["steps", "action"].unbind(1))
    theirs.algorithm.actor.distribution.sample = lambda: next(actions)
    theirs.collect()
    del theirs.algorithm.actor.distribution.sample
    theirs.update()
    stats = ic.PPO(policy, collector.fake_tensordict(), execution=mode, **settings).update(batch)
    assert stats["clip_fraction"] > 0.05
    torch.testing.assert_close(
        dict(policy.named_parameters()),
        dict(our_policy().named_parameters()),
        atol=1e-4 if mode == "cuda_graph" else 1e-6,  # rsl_rl's recurrent layers use cuDNN's TF32 there.
        rtol=0,
    )


@pytest.mark.parametrize(
    "cnn",
    [
        {"output_channels": [5, 3], "kernel_size": [3, 2], "stride": [2, 1], "activation": "tanh"},
        {"output_channels": [4], "kernel_size": 3, "stride": 2, "padding": "reflect", "norm": "layer"},
        {"output_channels": [4], "kernel_size": 2, "stride": 1, "dilation": 2, "max_pool": True, "global_pool": "avg"},
        {"output_channels": [4, 3], "kernel_size": 3, "stride": 1, "norm": "batch"},
    ],
)
def test_the_cnn_equals_rsl_rls_on_scaled_channels_first_images(cnn, tmp_path):
    from rsl_rl.models import CNNModel

    env, groups = ScriptedEnv.random(image=True), {"actor": ["policy", "camera"], "critic": ["policy", "camera"]}
    obs = TensorDict(policy=env.obs["policy"], camera=env.obs["camera"].permute(0, 3, 1, 2) / 255, batch_size=[6])
    noise = {"class_name": "GaussianDistribution"}
    actor = CNNModel(obs, groups, "actor", 2, [8], cnn_cfg=dict(cnn), distribution_cfg=noise)
    critic = CNNModel(obs, groups, "critic", 1, [8], cnn_cfg=dict(cnn))
    for model in (actor, critic):
        model(obs)  # moves the statistics of a batch norm
        model.eval()
    policy = load(small_policy(env, cnn=cnn, obs_groups=groups), actor, critic, tmp_path / "model.pt")
    torch.testing.assert_close(policy.actor.step(env.obs, None)[0], actor(obs))
    torch.testing.assert_close(policy.critic.step(env.obs, None)[0], critic(obs)[:, 0])


@pytest.mark.parametrize("shared", [False, True])
def test_a_shared_cnn_learns_from_the_critic_too(shared):
    env = ScriptedEnv.random(image=True)
    policy = small_policy(env, share_cnn=shared, obs_groups={"actor": ["camera"], "critic": ["camera"]})
    policy.critic.step(env.obs, None)[0].sum().backward()
    assert (policy.actor.cnns[0][0].weight.grad is not None) == shared


def test_clip_actions_reaches_the_env_and_not_the_batch():
    env = ScriptedEnv.random()
    actions = ic.Collector(ic.wrap(env, clip_actions=0.37), small_policy(env), 5).collect()["steps", "action"]
    assert torch.equal(torch.stack([step["action"] for step in env.history], 1), actions.clamp(-0.37, 0.37))
    assert actions.max() > 0.37 and actions.min() < -0.37


@pytest.mark.parametrize("std_type", ["scalar", "log"])
@pytest.mark.parametrize("state_dependent", [False, True])
@pytest.mark.parametrize(("init_std", "expected"), [(3.0, 0.7), (0.01, 0.2)])
def test_sampled_actions_keep_to_both_ends_of_std_range(std_type, state_dependent, init_std, expected):
    task = Walk(2000, action_space=Box(-9, 9, (2,)))
    options = {"init_std": init_std, "std_type": std_type, "state_dependent_std": state_dependent}
    steps = ic.Collector(task, small_policy(task, std_range=(0.2, 0.7), **options), 2).collect()["steps"]
    assert (steps["action"] - steps["action_params"][..., :2]).std().item() == pytest.approx(expected, rel=0.03)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_ranks_with_half_a_batch_each_equal_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = torchrun(TESTS / "two_ranks.py", "halves")
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(torch.load("halves.pt"), one_update(slice(None)), atol=1e-6, rtol=1e-5)
