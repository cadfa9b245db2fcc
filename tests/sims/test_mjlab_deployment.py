"""From a run on mjlab to a controller."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
from mjlab.actuator import BuiltinPositionActuatorCfg, DcMotorActuatorCfg, IdealPdActuatorCfg
from mjlab.entity import EntityArticulationInfoCfg
from mjlab.envs.mdp.actions.actions import JointPositionAction, JointPositionActionCfg
from support.deployment import (
    TINY,
    assert_each_mistake_is_named,
    assert_targets_reach_the_joints,
    assert_the_export_agrees,
    exported,
    networks,
)
from support.mjlab_tasks import GO1, TRACKING, build
from support.sims import run

from benchmarks.g1_clip import write_clip
from isaac_collect.cli.main import main
from isaac_collect.deploy.controller import Controller

NETWORKS = networks("critic")
G1 = "Mjlab-Velocity-Flat-Unitree-G1"


def with_history(cfg):
    cfg.scene.num_envs = 2
    terms = cfg.observations["actor"].terms
    terms["joint_vel"].history_length, terms["joint_vel"].scale, terms["joint_vel"].clip = 3, 0.07, (-2.5, 1.5)
    terms["actions"].history_length = 2


def with_mixed_parts(cfg):
    """Two action terms that leave a joint out, and three kinds of actuator."""
    with_history(cfg)
    limits = {"effort_limit": 23.7, "saturation_effort": 23.7, "velocity_limit": 30.0}
    actuators = (
        DcMotorActuatorCfg(target_names_expr=(".*calf_joint",), stiffness=25.0, damping=0.5, armature=0.01, **limits),
        IdealPdActuatorCfg(target_names_expr=(".*hip_joint",), stiffness=17.0, damping=0.7, armature=0.01),
        BuiltinPositionActuatorCfg(target_names_expr=(".*thigh_joint",), stiffness=31.0, damping=0.9, armature=0.01),
    )
    cfg.scene.entities["robot"].articulation = EntityArticulationInfoCfg(actuators=actuators)
    rear = {"actuator_names": ("R._.*",), "scale": {".*hip.*": 0.1, ".*(thigh|calf).*": 0.3}}
    front = {"actuator_names": ("F._(thigh|calf).*", "FL_hip.*"), "scale": 0.4, "clip": {".*calf.*": (-1.85, -1.7)}}
    cfg.actions = {
        name: JointPositionActionCfg(entity_name="robot", **x) for name, x in (("rear", rear), ("front", front))
    }
    del cfg.events["encoder_bias"]  # It shifts the targets in the simulator, as a real encoder's error would.


@pytest.mark.parametrize("network", [pytest.param(x, marks=[pytest.mark.slow] * (x != "lstm")) for x in NETWORKS])
@pytest.mark.parametrize("task", [GO1, pytest.param(G1, marks=pytest.mark.slow)])
def test_the_export_agrees_with_the_policy(task, network, tmp_path):
    with build(task, with_history) as env:
        assert_the_export_agrees(env, tmp_path / network, *NETWORKS[network])
    assert ("estimate" in Controller(tmp_path / network).session.get_outputs()[-1].name) == (network == "estimator")


@pytest.mark.slow
def test_a_tracking_export_agrees(tmp_path):
    def configure(cfg):
        cfg.scene.num_envs, cfg.commands["motion"].motion_file = 2, str(write_clip(tmp_path / "clip.npz"))

    with build(TRACKING, configure) as env:
        assert assert_the_export_agrees(env, tmp_path / "run", steps=40)["has_time_step"]


def test_two_action_terms_a_subset_of_joints_and_mixed_actuators(tmp_path):
    with build(GO1, with_mixed_parts) as env:
        config = assert_the_export_agrees(env, tmp_path, *NETWORKS["estimator"], "clip_actions=0.03")
        robot = env.unwrapped.scene["robot"].data
        assert_targets_reach_the_joints(env, tmp_path, config, lambda: robot.joint_pos_target)
    assert {name: term["width"] for name, term in config["actions"].items()} == {"rear": 6, "front": 5}
    assert config["stiffness"] == [17.0, 31.0, 25.0] * 4 and config["damping"] == [0.7, 0.9, 0.5] * 4
    metadata = {entry.key: entry.value.split(",") for entry in onnx.load(tmp_path / "policy.onnx").metadata_props}
    assert metadata["joint_names"] == config["joint_names"]
    assert list(map(float, metadata["joint_stiffness"])) == config["stiffness"]


class Smoothed(JointPositionAction):
    def process_actions(self, actions):
        super().process_actions(0.5 * (actions + self._raw_actions))


@dataclass(kw_only=True)
class SmoothedCfg(JointPositionActionCfg):
    def build(self, env):
        return Smoothed(self, env)


def test_an_action_class_of_the_users_is_named_and_not_guessed(tmp_path, capsys):
    def configure(cfg):
        cfg.actions["joint_pos"] = SmoothedCfg(entity_name="robot", actuator_names=(".*",))

    with build(GO1, configure) as env:
        config = exported(env, tmp_path)
    assert "Not in deploy.yaml: The action term joint_pos is a Smoothed" in capsys.readouterr().out
    assert config["actions"]["joint_pos"]["scale"] is None and len(config["stiffness"]) == 12
    with pytest.raises(NotImplementedError, match="joint_pos"):
        Controller(tmp_path).targets("joint_pos")


def test_the_commands_name_each_mistake_and_the_script_needs_no_torch(tmp_path, capsys):
    history = "env.observations.actor.terms.joint_vel.history_length=3"
    run("train", f"task={GO1}", "num_envs=2", "physics=c", *TINY, history, f"run_dir={tmp_path}")
    run("export", f"run={tmp_path}")
    run("sim2sim", f"run={tmp_path}", "steps=35")
    assert_each_mistake_is_named(tmp_path, capsys, "joint_pos", "projected_gravity")

    script = Path(__file__).parents[2] / "scripts" / "play_mujoco.py"
    command = [sys.executable, "-X", "importtime", script, tmp_path, "--seconds", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "It stayed up for 1 s" in done.stdout, done.stderr[-2000:]
    assert not {"torch", "mjlab", "isaac_collect"} & {line.split()[-1] for line in done.stderr.splitlines()}

    run("train", f"resume={tmp_path}", "iterations=2")
    assert main(["sim2sim", f"run={tmp_path}"]) != 0
    assert "stale" in capsys.readouterr().err
