"""Isaac Lab's Go2 and ANYmal-D tasks, unchanged, on the simple quadruped in tests/assets."""

import csv
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from isaaclab.envs import mdp
from isaaclab.utils.math import quat_apply_inverse
from isaaclab_rl.rsl_rl import RslRlVecEnvWrapper
from rsl_rl.runners import OnPolicyRunner
from support import small_policy
from support.isaac_lab import agent_of, build
from support.sims import (
    a_time_out_on_every_step,
    added_host_reads,
    assert_episodes_start_from_their_rows,
    assert_steps_under_inference_mode_and_stays_usable,
    assert_wrapping_changes_no_trajectory,
    metrics,
    prefixed,
    run,
    windows_with_and_without_a_time_out,
)

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.folder import RunFolder

GO2, ROUGH_GO2 = (f"Isaac-Velocity-{terrain}-UnitreeGo2" for terrain in ("Flat", "Rough"))
ANYMAL, ROUGH_ANYMAL = (f"Isaac-Velocity-{terrain}-AnymalD" for terrain in ("Flat", "Rough"))
ACTUATOR_NET = "env.sim.use_newton_actuators=false"  # Newton's own form of the net needs the real file.
SMALL_TERRAIN = {"num_rows": 3, "num_cols": 2, "border_width": 1.0}
YAW_COMMAND = 11


def small_terrain(cfg):
    vars(cfg.scene.terrain.terrain_generator).update(SMALL_TERRAIN, seed=0)


def with_the_actuator_net(cfg):
    cfg.sim.use_newton_actuators = False
    cfg.terminations.base_contact = None  # ANYmal's default pose is too deep for this small robot.


def without_noise(cfg):
    cfg.observations.policy.enable_corruption = False


ROBOTS = {
    "go2": partial(build, GO2),
    "rough go2": partial(build, ROUGH_GO2, small_terrain),
    "anymal": partial(build, ANYMAL, with_the_actuator_net),
}


def standing_joints(env):
    return env.unwrapped.scene["robot"].data.default_joint_pos.torch[0].clone()


@pytest.mark.parametrize("robot", ROBOTS)
def test_final_observations_equal_a_twins(robot):
    short, long, t = windows_with_and_without_a_time_out(ROBOTS[robot], final_obs="all")
    assert torch.equal(short["next_obs", "policy"][::2, t], long["obs", "policy"][::2, t + 1])
    assert not torch.equal(*long["obs", "policy"][::2, t : t + 2, YAW_COMMAND].unbind(1))  # So its update is shown.


@pytest.mark.parametrize("robot", ROBOTS)
def test_wrapping_changes_no_trajectory(robot):
    assert_wrapping_changes_no_trajectory(ROBOTS[robot])


def test_an_actuator_nets_memory_stays_usable_outside_inference_mode():
    assert_steps_under_inference_mode_and_stays_usable(ROBOTS["anymal"])


@pytest.mark.parametrize(("final_obs", "per_reset"), [("early", 0), ("bootstrap", 2)])
def test_we_add_one_host_read_per_window_and_with_bootstrap_two_per_step_with_a_reset(final_obs, per_reset):
    """One of the two is the command's own, whose update the final observation shows."""
    assert added_host_reads(ROBOTS["go2"], final_obs, lambda raw: None)[0] == 1
    reads, steps = added_host_reads(ROBOTS["go2"], final_obs, a_time_out_on_every_step)
    assert steps["truncated"].any(0).all() and reads == 1 + 6 * per_reset


def test_a_floating_base_starts_from_its_row():
    def only_the_state(cfg):
        without_noise(cfg)
        cfg.observations.policy.velocity_commands = cfg.observations.policy.actions = None

    def first_obs(rows):
        down = torch.tensor([0.0, 0.0, -1.0]).expand(len(rows), 3)
        in_the_world = *rows["root_velocity"].split(3, 1), down
        on_the_base = [quat_apply_inverse(rows["root_pose"][:, 3:], x) for x in in_the_world]
        return torch.cat([*on_the_base, rows["joint_position"] - standing, rows["joint_velocity"]], 1)

    builder = partial(build, GO2, only_the_state)
    with builder() as env:
        standing = standing_joints(env)
    small = 0.3 * torch.rand(11, 37, generator=torch.Generator().manual_seed(0))
    position, rotation, velocity, joints, joint_velocity = small.split([3, 4, 6, 12, 12], 1)
    rotation = torch.nn.functional.normalize(rotation + torch.tensor([0, 0, 0, 1]))
    rows = {
        "root_pose": torch.cat([position + torch.tensor([0, 0, 0.8]), rotation], 1),
        "root_velocity": velocity,
        "joint_position": standing + joints,
        "joint_velocity": joint_velocity,
    }
    assert_episodes_start_from_their_rows(builder, ic.ResetDataset(rows), first_obs)


def test_on_terrain_a_row_is_above_its_envs_origin_and_the_height_scan_sees_it():
    def configure(cfg):
        small_terrain(cfg)
        without_noise(cfg)
        cfg.episode_length_s = 0.04

    heights = torch.tensor([0.7, 1.1])
    rows = [{"root_pose": [0.0, 0.0, height, 1, 0, 0, 0]} for height in heights.tolist()]
    with build(ROUGH_GO2, configure) as env:
        steps = ic.Collector(env, small_policy(env), 5, ic.ResetDataset(rows, quaternions="wxyz")).collect()["steps"]
    first = steps[steps["is_init"]]
    assert len(first) == 24
    below_the_base = first["obs", "policy"][:, 48 + 187 // 2] + 0.5  # The term subtracts 0.5.
    torch.testing.assert_close(below_the_base, heights[first["reset_row"]], atol=0.11, rtol=0)


def test_terrain_levels_are_saved():
    levels = torch.arange(8) % 3
    with ROBOTS["rough go2"]() as env:
        env.unwrapped.scene.terrain.terrain_levels[:] = levels
        state = env.state_dict()
    with ROBOTS["rough go2"]() as env:
        env.load_state_dict(state)
        env.reset()
        terrain = env.unwrapped.scene.terrain
        assert torch.equal(env.unwrapped.scene.env_origins, terrain.terrain_origins[levels, terrain.terrain_types])


def test_the_life_of_a_run(tmp_path, capsys):
    folder, starts = tmp_path / "run", tmp_path / "starts.csv"
    starts.write_text("x;y;z;qx;qy;qz;qw\n0;0;0,45;0;0;0;1\n0,5;0;0,08;1;0;0;0\n")  # upright, and on its back
    dataset = f"resets.path={starts}", "resets.fields={root_pose:[x,y,z,qx,qy,qz,qw]}"
    sizes = "num_envs=8", "iterations=2", "env.episode_length_s=0.2", "policy.rnn_hidden_dim=8"
    run("train", f"task={GO2}", "policy=lstm", *dataset, *sizes, "env.export_io_descriptors=true", f"run_dir={folder}")
    assert list(folder.rglob("IO_descriptors.yaml"))  # They go to the env's log_dir.
    config = RunFolder(folder).read_config()
    assert config["policy"]["actor"]["hidden_dims"] == [128, 128, 128] and config["num_steps_per_env"] == 24
    run("train", f"resume={folder}", "iterations=3", "num_envs=4")
    last = metrics(folder)[-1]
    assert last["iteration"] == 3 and last["first_ratio_error"] < 1e-4
    assert last["env/Metrics/base_velocity/error_vel_xy"] > 0

    for command in ("evaluate", "play", "export"):
        run(command, f"run={folder}")
    with open(folder / "evaluation.csv") as file:
        assert [row["termination"] for row in csv.DictReader(file)] == ["time_out", "base_contact"]
    session, obs = onnxruntime.InferenceSession(folder / "policy.onnx"), torch.randn(1, 48)
    inputs = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()} | {"obs": obs.numpy()}
    actor = ic.load_policy(folder).actor
    ours = actor.step({"policy": obs}, actor.initial_memory(1))[0].detach()
    np.testing.assert_allclose(session.run(None, inputs)[0], ours, atol=1e-5)

    run("warmup", f"resume={folder}")
    assert main(["train", f"task={GO2}", "env.episode_lenght_s=1"]) == 2
    assert "env.episode_length_s" in capsys.readouterr().err


def test_isaac_labs_script_trains_and_resumes_under_the_prefix_and_stock_rsl_rl_plays_it(tmp_path):
    np.savez(tmp_path / "starts.npz", root_pose=[[0, 0, 0.45, 0, 0, 0, 1], [0, 0, 0.5, 0, 0, 0.6, 0.8]])
    script = f"isaaclab train --rl_library rsl_rl --task {GO2} --num_envs 8 --max_iterations 2 --device cpu"
    words = "resets.path=starts.npz", *script.split(), "agent.device=cpu"
    first = prefixed(tmp_path, *words)
    logs = prefixed(tmp_path, *words, "--checkpoint", str(first / "model_1.pt"))
    before, after = torch.load(first / "model_1.pt"), torch.load(logs / "model_2.pt")
    steps = [int(saved["optimizer_state_dict"]["state"][0]["step"]) for saved in (before, after)]
    assert steps == [40, 80]

    words = f"agent={logs / 'params/agent.yaml'}", f"init_from={logs / 'model_2.pt'}", "iterations=0", "num_envs=8"
    run("train", f"task={GO2}", *words, "env.episode_length_s=0.1", f"run_dir={tmp_path / 'run'}")
    run("evaluate", f"run={tmp_path / 'run'}", f"resets.path={tmp_path / 'starts.npz'}")
    run("export", f"run={tmp_path / 'run'}")
    with build(GO2) as env:
        env.close()
        runner = OnPolicyRunner(RslRlVecEnvWrapper(env.unwrapped), agent_of(GO2), None, "cpu")
        runner.load(str(logs / "model_2.pt"))
        obs = runner.env.get_observations()[:1]
    exported = onnxruntime.InferenceSession(tmp_path / "run/policy.onnx").run(None, {"obs": obs["policy"].numpy()})
    np.testing.assert_allclose(exported[0], runner.get_inference_policy()(obs).detach(), atol=1e-5)


@pytest.mark.parametrize(("task", "policy"), [(ANYMAL, "lstm"), (ROUGH_ANYMAL, "mlp")])
def test_anymals_mirror_function_runs_in_its_config(task, policy, tmp_path):
    words = [f"task={task}", ACTUATOR_NET, "agent=rsl_rl_with_symmetry_cfg_entry_point", f"policy={policy}"]
    words += ["num_envs=8", "num_steps_per_env=4", "iterations=2"]
    if task == ROUGH_ANYMAL:
        words += [f"env.scene.terrain.terrain_generator.{name}={x}" for name, x in SMALL_TERRAIN.items()]
    loss = "ppo.symmetry_cfg.use_mirror_loss=true", "ppo.symmetry_cfg.mirror_loss_coeff=200", "execution=emulated"
    run("train", *words, f"run_dir={tmp_path / 'augmented'}")
    run("train", *words, *loss, f"run_dir={tmp_path / 'with_loss'}")
    without, with_loss = (metrics(tmp_path / name)[-1]["symmetry_loss"] for name in ("augmented", "with_loss"))
    assert with_loss < without / 2


def test_anymals_distillation_config_takes_a_teacher_from_its_recurrent_config(tmp_path):
    words = f"task={ANYMAL}", ACTUATOR_NET, "num_envs=4", "num_steps_per_env=15", "iterations=1"
    teacher, student = tmp_path / "teacher", tmp_path / "student"
    run("train", *words, "agent=rsl_rl_recurrent_cfg_entry_point", f"run_dir={teacher}")
    agent = "agent=rsl_rl_distillation_recurrent_cfg_entry_point"
    run("train", *words, agent, f"teacher={teacher}", f"run_dir={student}")
    assert ic.load_policy(teacher).actor.recurrent and ic.load_policy(student).actor.recurrent
    assert metrics(student)[0]["behavior_loss"] > 0


def test_a_row_acts_as_a_reset_event_also_on_a_moving_average_action():
    def smoothed(cfg, with_event):
        without_noise(cfg)
        cfg.episode_length_s = 0.08
        cfg.actions.joint_pos = mdp.EMAJointPositionToLimitsActionCfg(asset_name="robot", joint_names=[".*"], alpha=0.2)
        if with_event:
            params = {"position_range": (0.8, 0.8), "velocity_range": (0.0, 0.0)}
            cfg.events.reset_robot_joints.params |= params

    def observations(with_event):
        with build(GO2, partial(smoothed, with_event=with_event)) as env:
            row = None if with_event else {"joint_position": 0.8 * standing_joints(env)}
            torch.manual_seed(3)
            return ic.Collector(env, lambda obs: 0 * obs[:, :12], 10, row).collect()["steps", "obs", "policy"]

    torch.testing.assert_close(observations(False), observations(True), atol=1e-4, rtol=0)
