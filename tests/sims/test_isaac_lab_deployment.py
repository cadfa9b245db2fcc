"""From a run on Isaac Lab to a controller."""

import pytest
from isaaclab.actuators import IdealPDActuatorCfg, ImplicitActuatorCfg
from isaaclab.envs import mdp
from isaaclab.managers import ObservationGroupCfg, ObservationTermCfg
from isaaclab.utils import modifiers
from support.deployment import (
    TINY,
    assert_each_mistake_is_named,
    assert_targets_reach_the_joints,
    assert_the_export_agrees,
    exported,
    networks,
)
from support.isaac_lab import DIRECT, build
from support.sims import run

NETWORKS = networks("velocity")
GO2, ANYMAL = "Isaac-Velocity-Flat-UnitreeGo2", "Isaac-Velocity-Flat-AnymalD"


def with_history(cfg):
    cfg.scene.num_envs = 2
    cfg.sim.use_newton_actuators = False  # Newton's own form of ANYmal's net needs the real file.
    terms = cfg.observations.policy
    terms.joint_vel.history_length, terms.joint_vel.scale, terms.joint_vel.clip = 3, 0.07, (-2.5, 1.5)
    terms.actions.history_length = 2
    cfg.observations.velocity = ObservationGroupCfg()
    cfg.observations.velocity.linear = ObservationTermCfg(func=mdp.base_lin_vel)


def with_mixed_parts(cfg):
    """Two action terms that leave a joint out, three kinds of actuator, and a history of whole steps."""
    cfg.scene.num_envs = 2
    cfg.observations.policy.history_length, cfg.observations.policy.flatten_history_dim = 3, False
    actuators = cfg.scene.robot.actuators
    limits = {"actuator_effort_limit": 45.0, "saturation_effort": 45.0, "actuator_velocity_limit": 15.0}
    vars(actuators["base_legs"]).update(limits, joint_names_expr=[".*calf_joint"])
    actuators["hips"] = IdealPDActuatorCfg(joint_names_expr=[".*hip_joint"], stiffness=17.0, damping=0.7)
    actuators["thighs"] = ImplicitActuatorCfg(joint_names_expr=[".*thigh_joint"], stiffness=31.0, damping=0.9)
    rear = {"joint_names": ["RR_.*", "RL_.*"], "preserve_order": True, "scale": {".*hip.*": 0.1}}
    front = {"joint_names": ["F._(thigh|calf).*", "FL_hip.*"], "scale": 0.4, "clip": {".*calf.*": (-1.55, -1.4)}}
    cfg.actions.joint_pos = mdp.JointPositionActionCfg(asset_name="robot", **rear)
    cfg.actions.front = mdp.JointPositionActionCfg(asset_name="robot", **front)


@pytest.mark.parametrize("network", [pytest.param(x, marks=[pytest.mark.slow] * (x != "lstm")) for x in NETWORKS])
@pytest.mark.parametrize("task", [GO2, pytest.param(ANYMAL, marks=pytest.mark.slow)])
def test_the_export_agrees_with_the_policy(task, network, tmp_path):
    with build(task, with_history) as env:
        config = assert_the_export_agrees(env, tmp_path / network, *NETWORKS[network])
    assert config["stiffness"] == [25.0 if task == GO2 else None] * 12  # A network drives ANYmal's joints.
    assert ["ActuatorNetLSTM" in note for note in config["undescribed"]] == [True] * (task == ANYMAL)


def test_two_action_terms_a_subset_of_joints_and_mixed_actuators(tmp_path):
    with build(GO2, with_mixed_parts) as env:
        config = assert_the_export_agrees(env, tmp_path, "clip_actions=0.03")
        robot = env.unwrapped.scene["robot"].data
        assert_targets_reach_the_joints(env, tmp_path, config, lambda: robot.joint_pos_target.torch)
    assert config["observation_groups"]["policy"]["layout"] == "by_step"
    gains = {"hip": 17.0, "thigh": 31.0, "calf": 25.0}
    assert config["stiffness"] == [gains[name.split("_")[1]] for name in config["joint_names"]]


def test_a_filter_and_a_direct_env_are_named_and_not_guessed(tmp_path):
    def configure(cfg):
        cfg.observations.policy.joint_vel.modifiers = [modifiers.DigitalFilterCfg(A=[0.0], B=[0.5, 0.5])]

    with build(GO2, configure) as env:
        assert "joint_vel passes through DigitalFilter" in exported(env, tmp_path / "filter")["undescribed"][0]
    with build(DIRECT) as env:
        config = exported(env, tmp_path / "direct")
    assert config["actions"]["action"]["scale"] is None and "own code" in config["undescribed"][0]


def test_the_commands_name_each_mistake(tmp_path, capsys):
    history = "env.observations.policy.joint_vel.history_length=3"
    run("train", f"task={GO2}", "num_envs=2", *TINY, history, f"run_dir={tmp_path}")
    run("export", f"run={tmp_path}")
    run("sim2sim", f"run={tmp_path}", "steps=35")
    assert_each_mistake_is_named(tmp_path, capsys, "joint_pos", "projected_gravity")
