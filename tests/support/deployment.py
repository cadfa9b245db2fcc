"""What the tests of deployment on mjlab and on Isaac Lab share."""

import pytest
import torch
import yaml

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.deploy.controller import Controller, largest_error
from isaac_collect.deploy.sim2sim import compare_with_the_task, config_differences
from support.sims import run

TINY = (
    "num_steps_per_env=4",
    "iterations=1",
    "policy.hidden_dims=[16]",
    "policy.rnn_hidden_dim=7",
    "ppo.num_mini_batches=2",
)


def networks(target):
    return {"mlp": [], "lstm": ["policy=lstm"], "estimator": [f"estimator.target={target}"]}


def exported(env, folder, *words):
    """Trains for one iteration, exports, and returns deploy.yaml."""
    ic.train(*TINY, *words, f"run_dir={folder}", env=env)
    run("export", f"run={folder}")
    return yaml.safe_load((folder / "deploy.yaml").read_text())


def assert_the_export_agrees(env, folder, *words, steps=200):
    config = exported(env, folder, *words)
    policy = ic.load_policy(folder)
    result = compare_with_the_task(env, policy, Controller, folder, steps)
    print(f"{folder.name}: {result.largest.size:.1e}")
    assert config_differences(config, policy, env) == []
    assert result.first is None and 0 < result.largest.size < 1e-5, result
    assert result.resets >= steps // 30 and not result.unchecked
    assert largest_error(Controller(folder), folder / "check.json") < 1e-6
    return config


def assert_targets_reach_the_joints(env, folder, config, targets_in_the_simulator):
    """Apart from sim2sim's taps: after a step, the simulator's own buffer has the controller's targets, by name."""
    controller = Controller(folder)
    controller.action = torch.linspace(-1, 1, len(controller.action)).numpy()
    env.unwrapped.reset()
    env.unwrapped.step(torch.from_numpy(controller.action).repeat(env.num_envs, 1))
    simulated = dict(zip(config["joint_names"], targets_in_the_simulator()[0].tolist()))
    for name, term in config["actions"].items():
        assert controller.targets(name) == pytest.approx([simulated[joint] for joint in term["joint_names"]], abs=1e-6)


def sim2sim_error(folder, capsys, change):
    """Returns what sim2sim says after `change(config)` of deploy.yaml."""
    path = folder / "deploy.yaml"
    before = path.read_text()
    config = yaml.safe_load(before)
    change(config)
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    capsys.readouterr()
    assert main(["sim2sim", f"run={folder}", "steps=4"]) != 0
    path.write_text(before)
    return capsys.readouterr().err


def assert_each_mistake_is_named(folder, capsys, action, term):
    def swap_two_joints(config):
        names = config["actions"][action]["joint_names"]
        names[1], names[4] = names[4], names[1]

    joint = yaml.safe_load((folder / "deploy.yaml").read_text())["actions"][action]["joint_names"][4]
    error = sim2sim_error(folder, capsys, swap_two_joints)
    assert f"first to differ is the target of {joint}" in error and f"actions.{action}.joint_names[1]" in error
    error = sim2sim_error(folder, capsys, lambda config: config.update(history_order="newest_first"))
    assert "first to differ is the observation" in error and "history_order is newest_first" in error
    error = sim2sim_error(folder, capsys, lambda config: config["observations"][term]["scale"].__setitem__(2, 1.7))
    assert f"first to differ is the observation {term}" in error and f"observations.{term}.scale[2] is 1.7" in error
