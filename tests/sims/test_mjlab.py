import csv
from contextlib import closing
from dataclasses import asdict
from functools import partial
from http.client import HTTPConnection

import mjlab.tasks  # noqa: F401
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml
from manual import pages_for, run_the_commands
from mjlab.managers import ObservationTermCfg, TerminationTermCfg
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import list_tasks, load_env_cfg, load_rl_cfg
from support import small_policy
from support.mjlab_tasks import CARTPOLE, GO1, TRACKING, build
from support.sims import (
    INTERNALS,
    a_time_out_on_every_step,
    added_host_reads,
    assert_a_custom_config_runs,
    assert_a_renamed_internal_is_refused,
    assert_another_trainer_gets_graphs_and_starts,
    assert_episodes_start_from_their_rows,
    assert_final_obs_match_a_twin,
    assert_steps_under_inference_mode_and_stays_usable,
    assert_wrapping_changes_no_trajectory,
    build_from,
    metrics,
    prefixed,
    run,
    windows_with_and_without_a_time_out,
)
from tensordict import TensorDict

import isaac_collect as ic
import isaac_collect.rsl_rl
from benchmarks.g1_clip import write_clip
from isaac_collect.run.checkpoints import env_state
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.tasks.simulators import MjlabLoader


class Smoothed:
    def __init__(self, cfg, env):
        self.value = torch.zeros(env.num_envs, 2)

    def reset(self, env_ids=None):
        self.value[env_ids] = 0

    def __call__(self, env):
        return self.value.lerp_(env.scene["cartpole"].data.joint_vel, 0.5)


def stateful(cfg):
    for group in cfg.observations.values():
        group.history_length, group.enable_corruption = 3, False
        group.terms = group.terms | {"smoothed": ObservationTermCfg(func=Smoothed, delay_min_lag=1, delay_max_lag=1)}


def test_final_observations_equal_a_twins():
    assert_final_obs_match_a_twin(partial(build, CARTPOLE, stateful))


def test_final_observations_equal_a_twins_on_go1_with_noise_and_commands():
    short, long, t = windows_with_and_without_a_time_out(partial(build, GO1), final_obs="all")
    for group in ("actor", "critic"):
        assert torch.equal(short["next_obs", group][::2, t], long["obs", group][::2, t + 1])


def test_wrapping_changes_no_trajectory():
    assert_wrapping_changes_no_trajectory(partial(build, CARTPOLE, stateful))


@pytest.mark.parametrize(("final_obs", "per_reset"), [("early", 0), ("bootstrap", 1)])
def test_we_add_one_host_read_per_window_and_with_bootstrap_one_per_step_with_a_reset(final_obs, per_reset):
    assert added_host_reads(partial(build, CARTPOLE), final_obs, lambda raw: None)[0] == 1
    reads, steps = added_host_reads(partial(build, CARTPOLE), final_obs, a_time_out_on_every_step)
    assert steps["truncated"].any(0).all() and reads == 1 + 6 * per_reset


@pytest.mark.parametrize(
    ("final_obs", "times_out", "passes"), [("early", True, 1), ("bootstrap", False, 1), ("bootstrap", True, 2)]
)
def test_only_a_bootstrapped_time_out_costs_another_pass(final_obs, times_out, passes):
    def ending(cfg):
        cfg.terminations["ends"] = TerminationTermCfg(func=lambda env: torch.arange(8) == 2, time_out=times_out)

    with build(CARTPOLE, ending) as env:
        collector, sim, calls = ic.Collector(env, small_policy(env), 5, final_obs=final_obs), env.unwrapped.sim, []
        collector.collect()
        forward = sim.forward
        sim.forward = lambda: (calls.append(1), forward())
        assert collector.collect()["steps", "truncated" if times_out else "terminated"][2].all()
    assert len(calls) == 5 * passes


def test_a_final_observation_advances_commands_and_their_metrics_once():
    states = []
    for final_obs in ("off", "bootstrap"):
        with build(GO1) as env:
            collector = ic.Collector(env, small_policy(env), 1, final_obs=final_obs)
            collector.collect()
            env.unwrapped.episode_length_buf[0] = env.unwrapped.max_episode_length
            assert collector.collect()["steps", "truncated"][0].all()
            term = env.unwrapped.command_manager.get_term("twist")
            states.append([term.time_left.clone(), *(x.clone() for x in term.metrics.values())])
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-2)


@pytest.mark.parametrize("task", [CARTPOLE, GO1])
def test_the_simulator_steps_under_inference_mode_and_stays_usable_outside_it(task):
    assert_steps_under_inference_mode_and_stays_usable(partial(build, task, stateful if task == CARTPOLE else id))


@pytest.mark.parametrize("path", INTERNALS)
def test_a_renamed_internal_is_refused(path):
    assert_a_renamed_internal_is_refused(partial(build, CARTPOLE), path)


def test_only_an_untested_version_draws_a_warning(monkeypatch, recwarn):
    with build(CARTPOLE) as env:
        assert not [w for w in recwarn if "untested" in str(w.message)]
        env.close()
        monkeypatch.setattr("importlib.metadata.version", lambda package: "1.60.0")
        with pytest.warns(UserWarning, match="mjlab 1.60.0 is untested"):
            ic.wrap(env.unwrapped)


def test_episodes_start_from_their_rows():
    values = 0.2 * torch.rand(11, 4, generator=torch.Generator().manual_seed(0))
    dataset = ic.ResetDataset({"joint_position": values[:, :2], "joint_velocity": values[:, 2:]})

    def first_obs(rows):
        cart, pole = rows["joint_position"].split(1, 1)
        return torch.cat([cart, pole.cos(), pole.sin(), rows["joint_velocity"]], 1)

    assert_episodes_start_from_their_rows(partial(build, CARTPOLE), dataset, first_obs, "actor")


def test_root_state_is_relative_to_the_origin_and_in_the_simulators_quaternion_order():
    row = {"robot": {"root_pose": [0.5, -0.5, 0.6, 0, 0, 0.6, 0.8], "root_velocity": [0.3, 0, 0, 0, 0, 0.5]}}
    with build(GO1) as env:
        ic.Collector(env, small_policy(env), 1, ic.ResetDataset([row], quaternions="xyzw"))._restart()
        data, origins = env.unwrapped.scene["robot"].data, env.unwrapped.scene.env_origins
        torch.testing.assert_close(data.root_link_pos_w - origins, torch.tensor([[0.5, -0.5, 0.6]] * 8))
        torch.testing.assert_close(data.root_link_quat_w, torch.tensor([[0.8, 0, 0, 0.6]] * 8))
        torch.testing.assert_close(data.root_com_vel_w, torch.tensor([row["robot"]["root_velocity"]] * 8))


def test_every_registered_agent_config_converts():
    for task in list_tasks():
        build_from(MjlabLoader(task).agent_defaults(None, {}))
    assert len(list_tasks()) == 12


@pytest.mark.parametrize("task", ["Mjlab-Lift-Cube-Yam-Depth", "Mjlab-Lift-Cube-Yam-Rgb", "Mjlab-Multi-Cube-Seg-Yam"])
def test_a_config_with_a_model_class_of_its_own_runs(task, tmp_path):
    with build(task) as env:
        env.close()
        assert_a_custom_config_runs(
            asdict(load_rl_cfg(task)), RslRlVecEnvWrapper(env.unwrapped), [f"task={task}"], tmp_path
        )


def test_mjlabs_own_script_under_the_prefix_writes_its_onnx_file_and_its_run_comes_over(tmp_path):
    options = "--env.scene.num-envs 4 --agent.max-iterations 2 --agent.num-steps-per-env 4 --agent.logger tensorboard"
    logs = prefixed(
        tmp_path, "step_graphs=true", "execution=emulated", "train", GO1, *options.split(), "--gpu-ids", "None"
    )
    words = f"agent={logs / 'params/agent.yaml'}", f"init_from={logs / 'model_1.pt'}", "iterations=0", "num_envs=4"
    run("train", f"task={GO1}", *words, f"run_dir={tmp_path / 'run'}")
    session, obs = onnxruntime.InferenceSession(next(logs.glob("*.onnx"))), torch.randn(1, 48)
    ours = ic.load_policy(tmp_path / "run").actor.step({"actor": obs}, None)[0].detach()
    np.testing.assert_allclose(session.run(None, {"obs": obs.numpy()})[0], ours, atol=1e-4)
    run("export", f"run={tmp_path / 'run'}", "format=rsl_rl")
    assert torch.load(tmp_path / "run/model_0.pt")["infos"] == {"env_state": {"common_step_counter": 8}}


PATCHED_SCRIPT = """
from rsl_rl.algorithms import PPO
from mjlab.scripts.train import main

compute_returns = PPO.compute_returns
PPO.compute_returns = lambda self, obs: (compute_returns(self, obs), print("the lab's returns"))[0]
main()
"""


def test_mjlabs_script_with_a_patched_ppo_gets_step_graphs_and_start_states(tmp_path):
    (tmp_path / "train.py").write_text(PATCHED_SCRIPT)
    options = "--env.scene.num-envs 4 --env.episode-length-s 0.1 --agent.max-iterations 2 --agent.logger tensorboard"
    script = "train.py", CARTPOLE, *options.split(), "--gpu-ids", "None"
    output = assert_another_trainer_gets_graphs_and_starts(tmp_path, "cartpole", *script)
    assert "to rsl_rl, since PPO.compute_returns is overridden" in output and output.count("the lab's returns") == 2


def test_a_hand_over_keeps_the_start_states_and_failures_steer_them(tmp_path):
    def fails_on_the_right(cfg):
        cfg.episode_length_s = 0.1
        cfg.terminations["right"] = TerminationTermCfg(lambda env: env.scene["cartpole"].data.joint_pos[:, 0] > 0.6)

    (tmp_path / "starts.csv").write_text("cart,pole\n0.7,0\n" + "-0.3,0\n" * 9)
    words = [f"resets.path={tmp_path / 'starts.csv'}", "resets.fields={joint_position:[cart,pole]}"]
    config = asdict(load_rl_cfg(CARTPOLE)) | {"isaac_collect": [*words, "resets.order=failures"]}
    with build(CARTPOLE, fails_on_the_right) as env:
        simulator, starts = env.unwrapped, []
        kind = type("Runner", (MjlabOnPolicyRunner, isaac_collect.rsl_rl.OnPolicyRunner), {})
        runner = kind(RslRlVecEnvWrapper(simulator), config | {"num_steps_per_env": 4}, None, "cpu")
        process = runner.alg.process_env_step

        def note_starts(obs, reward, done, extras):
            starts.extend(simulator.scene["cartpole"].data.joint_pos[done.bool(), 0].tolist())
            return process(obs, reward, done, extras)

        runner.logger.log = lambda **_: setattr(runner.alg, "process_env_step", note_starts)
        runner.learn(25)
    assert {round(x, 5) for x in starts} == {0.7, -0.3} and np.mean(np.array(starts[-100:]) > 0) > 0.3
    assert not vars(simulator).keys() & {"step", "_reset_idx", "close"}


def test_one_command_trains_go1_with_an_estimator_reward_groups_smoothness_and_a_teacher(tmp_path, monkeypatch):
    small = f"task={GO1}", "num_envs=4", "num_steps_per_env=4", "policy.actor.hidden_dims=[16]"
    small += "policy.critic.hidden_dims=[16]", "ppo.num_learning_epochs=1"
    run_the_commands(page_named("legged"), "mjlab", tmp_path, monkeypatch)
    terms = list(load_env_cfg(GO1).rewards)  # The manual's command has `rest`, and so checks no sum.
    task = [name for name in terms if name.startswith("track")]
    words = [f"reward_groups.task=[{','.join(task)}]", "estimator.target=critic", "ppo.smoothness.form=l2c2"]
    words += "teacher=runs/teacher", "ppo.imitation_coef=1", "ppo.critic_warmup_iterations=1"
    words += "execution=emulated", "step_graphs=true", "iterations=3", f"run_dir={tmp_path / 'run'}"
    run("train", *small, *words, f"reward_groups.style=[{','.join(name for name in terms if name not in task)}]")
    last = metrics(tmp_path / "run")[-1]
    assert last["first_ratio_error"] < 1e-4 and min(last[f"{x}loss"] for x in ("estimator/", "smoothness_")) > 0
    run("export", f"run={tmp_path / 'run'}")
    inputs = onnxruntime.InferenceSession(tmp_path / "run/policy.onnx").get_inputs()
    assert {x.name: x.shape for x in inputs} == {"obs": [1, 48], "estimator_history_in": [4, 1, 48]}


@pytest.mark.slow
def test_cartpole_trains_with_no_setting_but_the_env_count(tmp_path):
    run("train", f"task={CARTPOLE}", "num_envs=64", "iterations=40", f"run_dir={tmp_path}")
    with build(CARTPOLE) as env:
        policies = small_policy(env), ic.load_policy(tmp_path)
        before, after = (ic.Collector(env, policy, 100).collect()["steps", "reward"].mean() for policy in policies)
    assert after > before + 0.005, (before, after)  # of at most 0.05 per step


def test_go1_runs_with_its_privileged_critic_and_exports_mjlabs_metadata(tmp_path):
    run("train", f"task={GO1}", "policy=lstm", "num_envs=8", "iterations=2", f"run_dir={tmp_path}")
    loaded = ic.load_policy(tmp_path)
    assert (loaded.actor.vector_dim, loaded.critic.vector_dim, loaded.critic.recurrent) == (48, 72, True)
    assert metrics(tmp_path)[-1]["first_ratio_error"] < 1e-4
    run("export", f"run={tmp_path}")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "policy.onnx").metadata_props}
    assert all(len(metadata[key].split(",")) == 12 for key in ("joint_names", "joint_stiffness", "action_scale"))


def page_named(name):
    pages = {page.stem: page for page in pages_for("mjlab")}
    tested = ["comparing", "faster", "legged", "sim_to_real", "simulators", "walkthrough"]
    assert list(pages) == tested, "Give a new page a test."
    return pages[name]


def test_the_command_for_a_laptop_runs(tmp_path, monkeypatch, capsys):
    run_the_commands(page_named("simulators"), "mjlab", tmp_path, monkeypatch)
    assert "physics=c" in capsys.readouterr().out


def test_the_page_on_comparing_runs(tmp_path, monkeypatch):
    run_the_commands(page_named("comparing"), "mjlab", tmp_path, monkeypatch)
    assert (tmp_path / "comparison/compare.png").exists() and (tmp_path / "runs/go1_0/evaluation.png").exists()


def test_the_page_on_step_graphs_runs(tmp_path, monkeypatch, capsys):
    page = page_named("faster")
    run_the_commands(page, "mjlab", tmp_path, monkeypatch)
    assert "With step_graphs=true: A step takes" in capsys.readouterr().out


def test_the_walkthrough_runs(tmp_path, monkeypatch):
    run_the_commands(page_named("walkthrough"), "mjlab", tmp_path, monkeypatch)
    falls = np.load(tmp_path / "falls.npz")
    assert falls["robot.joint_position"].shape == (8, 12) and len(set(falls["source_episode"])) == 8
    assert onnxruntime.InferenceSession(tmp_path / "runs/starts/policy.onnx").get_inputs()[0].shape == [1, 48]


def test_the_page_on_symmetry_runs_and_its_mirror_function_fits_the_physics(tmp_path, monkeypatch):
    run_the_commands(page_named("sim_to_real"), "mjlab", tmp_path, monkeypatch)
    assert metrics(tmp_path / "runs/symmetric")[0]["symmetry_loss"] > 0
    assert onnxruntime.InferenceSession(tmp_path / "runs/student/policy.onnx").get_inputs()[0].shape == [1, 45]
    from go1_mirror import mirror

    def without_chance(cfg):
        cfg.scene.num_envs, cfg.observations["actor"].enable_corruption = 2, False
        cfg.events = {name: event for name, event in cfg.events.items() if event.mode == "reset"}
        cfg.events["reset_base"].params["pose_range"] = {}
        for group in cfg.observations.values():  # Commands are random, and the IMU is not on the robot's axis.
            del group.terms["command"], group.terms["base_lin_vel"]

    with build(GO1, without_chance) as env:
        action = mirror(env, None, torch.linspace(-0.6, 0.9, 12)[None])[1]
        env.unwrapped.reset()
        for _ in range(8):
            obs = TensorDict(env.unwrapped.step(action)[0], [2])
        expected = mirror(env, obs[:1], None)[0]
    for group, x in obs.items():
        assert (x[1] - expected[group][1]).norm() < 0.1 * (x[1] - x[0]).norm()


def test_terrain_levels_are_saved():
    def small(cfg):
        cfg.scene.terrain.terrain_generator.num_rows = cfg.scene.terrain.terrain_generator.num_cols = 3
        cfg.sim.nconmax = 200

    with build("Mjlab-Velocity-Rough-Unitree-Go1", small) as env:
        terrain = env.unwrapped.scene.terrain
        terrain.terrain_levels[:] = torch.arange(8) % 3
        state = env.state_dict()
        terrain.terrain_levels.zero_()
        env.load_state_dict(state | {"env": {"common_step_counter": 1000}})
        env.reset()
        assert torch.equal(
            env.unwrapped.scene.env_origins, terrain.terrain_origins[torch.arange(8) % 3, terrain.terrain_types]
        )


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.npz")


def test_tracking_starts_from_frames_of_the_clip(clip):
    def configure(cfg):
        cfg.commands["motion"].motion_file, cfg.episode_length_s = str(clip), 0.06
        cfg.observations["critic"].terms["joints"] = ObservationTermCfg(
            func=lambda env: env.scene["robot"].data.joint_pos
        )

    joints = torch.from_numpy(np.load(clip)["joint_pos"]).float()
    with build(TRACKING, configure) as env:
        policy = small_policy(env)
        with pytest.raises(ic.UsageError, match="owns this task's start state"):
            ic.Collector(env, policy, 4, ic.ResetDataset({"joint_position": joints}))
        ic.wrap(env, apply=ic.apply_motion_frame)
        with pytest.raises(ic.UsageError, match="row 1 is 39"):
            ic.Collector(env, policy, 4, ic.ResetDataset({"frame": [0, 39]}))
        steps = ic.Collector(env, policy, 7, ic.ResetDataset({"frame": torch.arange(30)})).collect()["steps"]
    first = steps[steps["is_init"]]
    assert len(first) >= 24
    torch.testing.assert_close(first["obs", "critic"][:, -29:], joints[first["reset_row"]])
    torch.testing.assert_close(first["obs", "critic"][:, :29], joints[first["reset_row"] + 1])  # the command's target


def test_the_adaptive_sampler_counts_failures_on_steps_with_a_time_out(clip):
    def configure(cfg):
        cfg.commands["motion"].motion_file = str(clip)
        cfg.terminations = {
            "fails": TerminationTermCfg(func=lambda env: torch.arange(8) == 1),
            "time_out": TerminationTermCfg(
                func=lambda env: torch.arange(8) == 9 * (env.common_step_counter % 2), time_out=True
            ),
        }

    totals = []
    for final_obs in ("off", "bootstrap"):
        with build(TRACKING, configure) as env:
            assert (
                ic.Collector(env, small_policy(env), 6, final_obs=final_obs).collect()["steps", "truncated"].sum() == 3
            )
            totals.append(env.unwrapped.command_manager.get_term("motion").bin_failed_count.sum())
    assert totals[0] > 0
    torch.testing.assert_close(*totals, rtol=1e-4, atol=0)


def test_a_tracking_export_carries_the_motion(clip, tmp_path):
    np.savez(tmp_path / "frames.npz", frame=np.arange(30))
    dataset = f"resets.path={tmp_path / 'frames.npz'}", "resets.apply=motion_frame", "resets.order=failures"
    motion, folder = f"env.commands.motion.motion_file={clip}", tmp_path / "run"
    run(
        "train",
        f"task={TRACKING}",
        motion,
        *dataset,
        "num_envs=4",
        "num_steps_per_env=4",
        "iterations=2",
        f"run_dir={folder}",
    )
    run("export", f"run={folder}")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    obs = np.zeros(session.get_inputs()[0].shape, np.float32)
    joints, poses = session.run(["joint_pos", "body_quat_w"], {"obs": obs, "time_step": np.array([[7]], np.float32)})
    np.testing.assert_allclose(joints[0], np.load(clip)["joint_pos"][7], atol=1e-6)
    assert poses.shape[1] == len(session.get_modelmeta().custom_metadata_map["body_names"].split(","))


def test_observation_names_are_those_that_the_actor_reads():
    with build(GO1) as env:
        terms = env.unwrapped.observation_manager.active_terms
        metadata = env.deployment([("critic",), ("actor",)])["metadata"]
    assert metadata["observation_names"].split(",") == terms["critic"] + terms["actor"]
    assert len(metadata["observation_terms_clip"].split(",")) == len(terms["critic"] + terms["actor"])


def test_init_from_takes_the_step_counter_of_mjlabs_checkpoint(tmp_path):
    weights = {"std": torch.ones(1)}
    with build(CARTPOLE) as env:
        for role in ("actor", "critic"):
            weights |= {
                f"{role}.0.weight": torch.zeros(1, *env.spec.obs[role,].shape),
                f"{role}.0.bias": torch.zeros(1),
            }
    torch.save({"model_state_dict": weights, "infos": {"env_state": {"common_step_counter": 700}}}, tmp_path / "m.pt")
    words = "num_envs=4", "num_steps_per_env=3", "iterations=1", f"init_from={tmp_path / 'm.pt'}"
    run("train", f"task={CARTPOLE}", *words, f"run_dir={tmp_path / 'run'}")
    assert env_state(RunFolder(tmp_path / "run").load())["env"]["common_step_counter"] == 703


def test_recorded_states_start_episodes_and_an_evaluation_names_the_termination(tmp_path):
    task, states = "task=Mjlab-Velocity-Flat-Unitree-Go1", tmp_path / "states.npz"
    run("train", task, "num_envs=2", "--agent.num-steps-per-env", "4", "iterations=1", f"run_dir={tmp_path / 'a'}")
    assert yaml.safe_load((tmp_path / "a/env.yaml").read_text())["rewards"]["upright"]["weight"] > 0
    run("collect", f"run={tmp_path / 'a'}", "iterations=1", f"states={states}")
    rows = {name: x[[0, 7]] for name, x in np.load(states).items()}
    assert abs(rows["robot.root_pose"][:, :2]).max() < 1 and rows["robot.joint_position"].shape == (2, 12)
    rows["robot.root_pose"][1, 3:] = [0, 1, 0, 0]  # on its back
    np.savez(tmp_path / "two.npz", **rows)
    run("evaluate", f"run={tmp_path / 'a'}", f"resets.path={tmp_path / 'two.npz'}", "env.episode_length_s=0.1")
    with open(tmp_path / "a/evaluation.csv") as file:
        assert [row["termination"] for row in csv.DictReader(file)] == ["time_out", "fell_over"]


def test_play_without_a_display_serves_visers_page(tmp_path, monkeypatch, capsys):
    import viser

    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    pages, stop = [], viser.ViserServer.stop

    def fetch_and_stop(server):
        if not pages:  # Viser calls this once more at exit.
            with closing(HTTPConnection(server.get_host(), server.get_port())) as connection:
                connection.request("GET", "/")
                pages.append((server.get_host(), connection.getresponse().status))
        stop(server)

    monkeypatch.setattr(viser.ViserServer, "stop", fetch_and_stop)
    words = (
        "task=Mjlab-Cartpole-Balance",
        "policy=gru",
        "num_envs=4",
        "num_steps_per_env=2",
        "env.episode_length_s=0.5",
    )
    run("train", *words, "iterations=1", f"run_dir={tmp_path}")
    run("play", f"run={tmp_path}", "viewer=true", "episodes=2")
    assert pages == [("127.0.0.1", 200)] and "2 episodes" in capsys.readouterr().out


def test_sacs_bounds_take_each_of_go1s_joints_to_its_further_limit():
    with build(GO1) as env:
        policy = ic.ActorCritic(
            env, (8,), residual=True, distribution="squashed", action_range="joint_limits", critic=False
        )
        term, robot = env.unwrapped.action_manager.get_term("joint_pos"), env.unwrapped.scene["robot"]
        limits, beyond = robot.data.soft_joint_pos_limits[0, term.target_ids].T, []
        for side, bound in enumerate(policy.actor.distribution.bounds()):
            term.process_actions(bound.expand(8, -1))
            beyond.append((term._processed_actions[0] - limits[side]) * (2 * side - 1))
        torch.testing.assert_close(torch.stack(beyond).amin(0), torch.zeros(12), atol=1e-5, rtol=0)
        collector = ic.Collector(env, policy, 2, final_obs="early")
        sac = ic.SAC(
            policy, collector.fake_tensordict(), batch_size=8, num_warmup_transitions=0, replay_buffer_capacity=99
        )
        assert sac.update(collector.collect())["critic_loss"] > 0 and sac.model.critics[0].vector_dim == 72
