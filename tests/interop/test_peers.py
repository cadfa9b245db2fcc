"""Against the real rsl_rl and TorchRL."""

import inspect

import pytest
import torch
from support import KINDS, ScriptedEnv, small_policy
from support.configs import to_old_layout
from support.sims import run
from tensordict import TensorDict

import isaac_collect as ic
from benchmarks.peer_rsl_rl import RslTrainer
from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.interop.rsl_rl_config import convert


@pytest.mark.parametrize("rnn", KINDS)
@pytest.mark.parametrize("layout", ["current", "old"])
def test_a_checkpoint_that_rsl_rl_trained_gives_the_same_actions(rnn, layout, tmp_path):
    theirs = RslTrainer(ScriptedEnv.random(8), 6, (7, 5), rnn, 4, 2, normalize_obs=True)
    for _ in range(2):
        theirs.collect()
        theirs.update()
    saved = theirs.algorithm.save()
    torch.save(saved if layout == "current" else to_old_layout(saved), tmp_path / "model.pt")
    words = "task=support.configs:scripted", "policy.obs_groups.critic=[policy]", "num_envs=8", "iterations=0"
    run("train", *words, f"init_from={tmp_path / 'model.pt'}", f"run_dir={tmp_path / 'run'}")
    policy = ic.load_policy(tmp_path / "run")
    for role in ("actor", "critic"):
        ours, model = getattr(policy, role), getattr(theirs.algorithm, role).eval()
        memory = ours.initial_memory(8)
        with torch.inference_mode():
            model.reset()
            for obs in torch.randn(20, 8, 3):
                output, memory = ours.step({"policy": obs}, memory)
                torch.testing.assert_close(
                    output, model(TensorDict(policy=obs, batch_size=[8])).squeeze(1), atol=1e-5, rtol=0
                )


def test_our_defaults_are_rsl_rls():
    from rsl_rl.algorithms import PPO

    theirs = inspect.signature(PPO).parameters
    ours = dict(vars(PPOConfig()))
    for name in ("joint_grad_norm", "normalize_value", "bounds_loss_coef", "smooth_clip", "sequence_length"):
        assert not ours.pop(name)
    assert not any(ours.pop(name) for name in ("smoothness", "reward_group_weights", "critic_warmup_iterations"))
    assert [ours.pop(name) for name in ("imitation_coef", "imitation_decay_iterations")] == [0, 100]
    assert [ours.pop(name) for name in ("decay_iterations", "extra_loss", "critic_cfg")] == [None] * 3
    assert [ours.pop(name) for name in ("normalize_advantage", "reward_scale", "soft_bound")] == [True, 1.0, 1.1]
    assert ours == {name: theirs[name].default for name in ours}


@pytest.mark.parametrize("mode", ["stored values", "its own values"])
def test_torchrls_gae_and_replay_buffer_take_the_batch(mode):
    from tensordict.nn import TensorDictModule
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.objectives.value import GAE

    env = ScriptedEnv.random()
    policy = small_policy(env)
    batch = ic.Collector(env, policy, 12, final_obs="all", traj_ids=True).collect()
    data = ic.to_torchrl(batch).clone()
    critic = None if mode == "stored values" else TensorDictModule(policy.critic.mlp, ["critic"], ["state_value"])
    GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=False)(data)
    torch.testing.assert_close(data["advantage"][..., 0], ic.shifted_gae(batch, 0.9, 0.8)[0], atol=1e-5, rtol=0)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=5)
    buffer.extend(data.reshape(-1))
    assert len(buffer) == 72 and buffer.sample()["next", "policy"].shape == (5, 3)
    assert "policy" not in ic.to_torchrl(ic.Collector(env, policy, 2).collect())["next"]


OLD_AGENT = {
    "num_steps_per_env": 12,
    "empirical_normalization": True,
    "obs_groups": {"policy": ["policy"], "critic": ["policy", "extra"]},
    "policy": {
        "class_name": "ActorCriticRecurrent",
        "init_noise_std": 0.5,
        "actor_hidden_dims": [9],
        "rnn_type": "gru",
    },
    "algorithm": {"class_name": "PPO", "gamma": 0.9, "rnd_cfg": {"weight": 1.0}},
}


def test_an_old_agent_config_converts():
    settings = convert(OLD_AGENT)
    assert settings["ppo"].pop("rnd_cfg") == {"weight": 1.0}
    assert settings["policy"]["actor"] == {"hidden_dims": [9], "rnn": "gru", "normalize_obs": True}
    assert settings["policy"]["obs_groups"] == {"actor": ["policy"], "critic": ["policy", "extra"]}
    assert (settings["policy"]["init_std"], settings["ppo"], settings["num_steps_per_env"]) == (0.5, {"gamma": 0.9}, 12)
