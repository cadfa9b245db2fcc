"""Symmetry, RND, distillation and the other distributions, against the real rsl_rl and inside its runners."""

import copy

import pytest
import torch
from support import assert_same
from support.prefix import MAJOR, Slider, build, mirror, stock, train_cfg
from support.runners import (
    RND,
    actions_of,
    assert_updates_agree,
    from_version_5,
    our_actions,
    train_from_an_agent_file,
    without_normalisers,
)
from support.sims import run

import isaac_collect as ic
import isaac_collect.rsl_rl as ours

# SGD shows the scale of a gradient, but rsl_rl 3's PPO has only Adam.
UNUSUAL = {"optimizer": "sgd", "learning_rate": 0.07} if MAJOR >= 5 else {"learning_rate": 3e-3}
OF_PPO = UNUSUAL | {"schedule": "fixed", "num_mini_batches": 1, "num_learning_epochs": 3, "max_grad_norm": 7.0}
LINEAR = {"mode": "linear", "initial_step": 2, "final_step": 9, "final_value": 0.1}


def symmetry(augment, loss):
    flags = {"use_data_augmentation": augment, "use_mirror_loss": loss}
    return {"symmetry_cfg": flags | {"mirror_loss_coeff": 0.37, "data_augmentation_func": mirror}}


@pytest.mark.parametrize(
    ("augment", "loss", "mode"),
    [
        (True, True, "eager"),
        (True, True, "emulated"),
        (True, False, "eager"),
        (False, True, "eager"),
        (False, False, "eager"),
    ],
)
def test_an_update_with_symmetry_equals_rsl_rls(augment, loss, mode, tmp_path):
    assert_updates_agree(train_cfg(**OF_PPO, **symmetry(augment, loss)), mode, tmp_path)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("emulated", {"reward_normalization": True, "weight_schedule": LINEAR}),
        ("eager", {"weight_schedule": {"mode": "step", "final_step": 4, "final_value": 0.2}}),
        pytest.param(
            "eager", {"state_normalization": True}, marks=pytest.mark.skipif(MAJOR < 6, reason="moves on each step")
        ),
    ],
)
def test_two_updates_with_rnd_equal_rsl_rls(mode, options, tmp_path):
    config = train_cfg(**OF_PPO, rnd_cfg=RND | options)
    config["obs_groups"]["rnd_state"] = ["critic", "policy"]
    assert_updates_agree(config, mode, tmp_path, iterations=2)


@from_version_5
@pytest.mark.parametrize(
    "noise",
    [
        {"class_name": "BetaDistribution", "action_range": (-2.0, 0.5)},
        {"class_name": "GaussianDistribution", "init_std": 0.4, "learn_std": False},
    ],
)
def test_an_update_with_another_distribution_equals_rsl_rls_and_its_run_goes_there_and_back(noise, tmp_path):
    runner = assert_updates_agree(train_cfg(noise=noise, **OF_PPO), "emulated", tmp_path)
    assert not runner._isaac_collect.training.trainer.policy.actor.has_user_code
    train_from_an_agent_file(train_cfg(noise=noise), tmp_path, "execution=eager")
    run("export", f"run={tmp_path / 'run'}", "format=rsl_rl")
    theirs = build(stock(), train_cfg(noise=noise))
    theirs.load(str(tmp_path / "run/model_2.pt"))
    again = f"init_from={tmp_path / 'run/model_2.pt'}", "iterations=0", f"run_dir={tmp_path / 'again'}"
    train_from_an_agent_file(train_cfg(noise=noise), tmp_path, "execution=eager", *again)
    torch.testing.assert_close(actions_of(theirs), our_actions(ic.load_policy(tmp_path / "again")), atol=1e-6, rtol=0)
    assert torch.load(tmp_path / "again/checkpoints/iteration_000000.pt")["learners"]["ppo"]["optimizer"]["step"] == 8


@pytest.mark.filterwarnings("ignore:.*(not divisible|not learned from)")
@pytest.mark.parametrize(
    ("rnn", "length", "loss_type", "mode"),
    [
        (None, 4, "mse", "emulated"),
        ("lstm", 4, "huber", "emulated"),
        ("gru", 3, "mse", "eager"),
        ("lstm", 5, "mse", "eager"),
    ],
)
def test_an_update_of_a_student_equals_rsl_rls(rnn, length, loss_type, mode, teacher, tmp_path):
    clip = None if rnn and MAJOR == 3 else 0.9  # rsl_rl 3 forgets to clip the gradient of a student's RNN.
    config = train_cfg(rnn, distil=True, gradient_length=length, loss_type=loss_type, max_grad_norm=clip, **UNUSUAL)
    assert_updates_agree(config, mode, tmp_path, "DistillationRunner", teacher)


def test_a_student_of_the_prefix_imports_and_its_file_can_teach_again(teacher, tmp_path):
    config = without_normalisers(train_cfg("gru", distil=True))
    runner = build(ours.DistillationRunner, copy.deepcopy(config), tmp_path / "student")
    with pytest.raises(ic.UsageError, match="no teacher"):
        runner.learn(1)
    runner.load(teacher)
    runner.learn(2)
    student = tmp_path / "student/model_1.pt"
    train_from_an_agent_file(train_cfg("gru"), tmp_path, "execution=eager", f"init_from={student}", "iterations=0")
    torch.testing.assert_close(our_actions(ic.load_policy(tmp_path / "run")), actions_of(runner), atol=1e-6, rtol=0)
    for name, path in {"a": teacher, "b": student}.items():
        train_from_an_agent_file(config, tmp_path, "execution=eager", f"teacher={path}", f"run_dir={tmp_path / name}")
    assert_same(*(ic.load_policy(tmp_path / name).state_dict() for name in "ab"))
    labels = torch.load(tmp_path / "a/checkpoints/iteration_000002.pt")["learners"]["distillation"]["teacher"]
    assert torch.equal(labels["mlp.4.bias"], runner._isaac_collect.training.trainer._teacher.actor.mlp[4].bias)


def test_rnd_goes_on_under_rsl_rl_and_back(tmp_path):
    def config():
        return train_cfg(
            rnd_cfg=RND | {"state_normalization": True, "reward_normalization": True}, **symmetry(True, False)
        )

    kinds, saved = (ours.OnPolicyRunner, stock(), ours.OnPolicyRunner), None
    for seed, kind in enumerate(kinds):
        runner = build(kind, config(), tmp_path / str(seed), Slider(), seed)
        if saved:
            runner.load(str(tmp_path / "model.pt"))
        runner.learn(2)
        runner.save(str(tmp_path / "model.pt"))
        saved = torch.load(tmp_path / "model.pt")
        assert saved["rnd_state_dict"]["reward_normalizer.emp_norm.count"] == 192 * (seed + 1)
        assert saved["rnd_optimizer_state_dict"]["state"][0]["step"] == 8 * (seed + 1)


@pytest.fixture
def teacher(tmp_path):
    runner = build(stock(), without_normalisers(train_cfg(actor_reads="critic")), tmp_path / "teacher", seed=4)
    runner.learn(1)
    return str(tmp_path / "teacher/model_0.pt")
