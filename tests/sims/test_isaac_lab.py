import csv
import subprocess
import sys
import warnings
from collections import Counter, deque
from functools import partial
from pathlib import Path

import gymnasium as gym
import isaaclab_tasks  # noqa: F401
import numpy as np
import pytest
import torch
import yaml
from isaaclab.managers import CurriculumTermCfg, ManagerTermBase, TerminationTermCfg
from isaaclab.utils.modifiers import DigitalFilterCfg
from isaaclab.utils.noise import GaussianNoiseCfg, NoiseModelWithAdditiveBiasCfg
from support import small_policy
from support.isaac_lab import DIRECT, MANAGED, build
from support.sims import (
    INTERNALS,
    a_time_out_on_every_step,
    added_host_reads,
    assert_a_renamed_internal_is_refused,
    assert_episodes_start_from_their_rows,
    assert_final_obs_match_a_twin,
    assert_steps_under_inference_mode_and_stays_usable,
    assert_wrapping_changes_no_trajectory,
    build_from,
    metrics,
    run,
    windows_with_and_without_a_time_out,
)
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.assembly import _failure_test
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.tasks.simulators import IsaacLabLoader


def stateful(cfg):
    group = cfg.observations.policy
    group.enable_corruption, group.history_length = True, 3
    group.joint_pos_rel.delay_min_lag, group.joint_pos_rel.delay_max_lag = 1, 2
    group.joint_pos_rel.noise = GaussianNoiseCfg(std=0.05)
    group.joint_vel_rel.modifiers = [DigitalFilterCfg(A=[0.5], B=[0.3, 0.2])]


def dict_of_histories(cfg):
    group = cfg.observations.policy
    group.concatenate_terms, group.history_length, group.flatten_history_dim = False, 2, False


def noisy(cfg):
    cfg.observation_noise_model = NoiseModelWithAdditiveBiasCfg(
        noise_cfg=GaussianNoiseCfg(std=0.05), bias_noise_cfg=GaussianNoiseCfg(std=0.05, operation="abs")
    )


def remembers_the_last_state(env):
    """Side effects that can be undone: a rebound attribute, and a tensor changed in place."""
    original, env.previous, env.average = env._get_observations, torch.zeros(8, 4), torch.zeros(8, 4)

    def observations():
        now = original()["policy"]
        result = torch.cat([now, env.previous, env.average.lerp_(now, 0.5)], 1)
        env.previous = now
        return {"policy": result}

    env._get_observations = observations


def pushes_a_frame(env):
    original, env.frames = env._get_observations, deque([torch.zeros(8, 4)] * 2, maxlen=2)

    def observations():
        env.frames.append(original()["policy"])
        return {"policy": torch.cat(list(env.frames), 1)}

    env._get_observations = observations


CASES = {
    "managed": partial(build, MANAGED, stateful),
    "direct": partial(build, DIRECT, noisy),
    "direct with state": partial(build, DIRECT, patch=remembers_the_last_state),
}


@pytest.mark.parametrize("case", [*CASES, "terms"])
def test_final_observations_equal_a_twins(case):
    builder = CASES.get(case, partial(build, MANAGED, dict_of_histories))
    if case in (
        "managed",
        "direct",
    ):  # Resets use up random numbers, so only the noise of the time-out's step is equal.
        short, long, t = windows_with_and_without_a_time_out(builder, final_obs="all")
        assert torch.equal(short["next_obs", "policy"][::2, t], long["obs", "policy"][::2, t + 1])
        bootstrapped = windows_with_and_without_a_time_out(builder)[0]
        torch.testing.assert_close(bootstrapped["next_value"][::2, t], long["value"][::2, t + 1], atol=1e-5, rtol=0)
    else:
        assert_final_obs_match_a_twin(builder)


@pytest.mark.parametrize("case", CASES)
def test_wrapping_changes_no_trajectory(case):
    assert_wrapping_changes_no_trajectory(CASES[case])


def test_a_task_that_pushes_a_frame_ends_its_episodes_early_and_says_so():
    builder = partial(build, DIRECT, patch=pushes_a_frame)
    with pytest.warns(UserWarning, match='changes self.frames.*final_obs="early"'):
        short, long, t = windows_with_and_without_a_time_out(builder)
    assert torch.equal(short["valid"], ~short["truncated"])
    assert torch.equal(short["next_value"][:, t - 1], long["value"][:, t])
    assert torch.equal(short["obs", "policy"][1::2], long["obs", "policy"][1::2])


def test_a_finite_horizon_is_not_bootstrapped_and_costs_no_final_observation():
    def finite(cfg):
        cfg.is_finite_horizon, cfg.episode_length_s = True, 0.05

    with build(MANAGED, finite) as env:
        env._final_obs = None
        steps = ic.Collector(env, small_policy(env), 7).collect()["steps"]
    assert steps["terminated"].any() and not steps["truncated"].any()
    assert (steps["next_value"][steps["terminated"]] == 0).all()


@pytest.mark.parametrize(("final_obs", "per_reset"), [("early", 0), ("bootstrap", 1)])
def test_on_a_direct_env_we_add_one_host_read_per_window_and_with_bootstrap_one_per_reset(final_obs, per_reset):
    assert added_host_reads(partial(build, DIRECT), final_obs, lambda raw: None)[0] == 1
    reads, steps = added_host_reads(partial(build, DIRECT), final_obs, a_time_out_on_every_step)
    assert steps["truncated"].any(0).all() and reads == 1 + 6 * per_reset


@pytest.mark.parametrize("case", CASES)
def test_the_simulator_steps_under_inference_mode_and_stays_usable_outside_it(case):
    assert_steps_under_inference_mode_and_stays_usable(CASES[case])


@pytest.mark.parametrize("path", INTERNALS)
def test_a_renamed_internal_is_refused(path):
    assert_a_renamed_internal_is_refused(partial(build, MANAGED), path)


def test_the_log_counts_once():
    with build(MANAGED, lambda cfg: setattr(cfg, "episode_length_s", 0.1)) as env:
        collector = ic.Collector(env, small_policy(env), 8, execution="emulated")
        collector.collect()
        collector.collect()
        assert collector._final_obs_buffer.capacity <= 3
        assert len(env.log._stacks[torch.device("cpu")]) == 1 and env.log.means()["Episode_Reward/alive"] > 0


def warp_env(task, **env):
    return ic.launch(task, 8, "cpu", env=env, sim={"frontend": "warp"})


@pytest.mark.parametrize("task", [MANAGED, DIRECT])
def test_a_warp_env_gives_the_batch_of_stepping_it_directly(task):
    with warp_env(task, episode_length_s=0.1) as env, pytest.warns(UserWarning, match="Warp envs.*early"):
        assert "Warp" in type(env.unwrapped).__name__
        steps = ic.Collector(env, small_policy(env, "gru"), 14).collect()["steps"]
    assert steps["truncated"].sum() >= 16 and torch.equal(steps["valid"], ~steps["truncated"])
    with warp_env(task, episode_length_s=0.1) as env:
        obs, _ = env.unwrapped.reset()
        for t in range(14):
            assert torch.equal(obs["policy"], steps["obs", "policy"][:, t])
            obs, reward, _, truncated, _ = env.unwrapped.step(steps["action"][:, t].contiguous())
            assert torch.equal(reward, steps["reward"][:, t]) and torch.equal(truncated, steps["truncated"][:, t])


@pytest.mark.parametrize("task", [MANAGED, pytest.param(DIRECT, marks=pytest.mark.slow)])
def test_a_warp_env_trains_staggered_and_resumes(task, tmp_path, capsys):
    run("train", f"task={task}", "sim.frontend=warp", "num_envs=256", "iterations=45", f"run_dir={tmp_path}")
    returns = [line["episode_return"] for line in metrics(tmp_path) if line["episode_return"] is not None]
    assert returns[-1] > min(returns) + 0.5 and metrics(tmp_path)[0]["episodes"] < 256
    assert RunFolder(tmp_path).read_config()["final_obs"] == "auto" and "warning" not in capsys.readouterr().err
    run("train", f"resume={tmp_path}", "iterations=46", "num_envs=8")
    for command in ("play", "evaluate"):
        run(command, f"run={tmp_path}", "episodes=2", "num_envs=2", "env.episode_length_s=0.2")


def test_reset_inputs_reach_a_managed_warp_env_and_a_direct_one_refuses_them():
    def first_obs(rows):
        return torch.cat([rows["joint_position"], rows["joint_velocity"]], 1)

    with pytest.warns(UserWarning, match="early"):
        assert_episodes_start_from_their_rows(partial(warp_env, MANAGED), ic.ResetDataset(joint_rows(11)), first_obs)
    with warp_env(DIRECT) as env, pytest.raises(ic.UsageError, match="sim.frontend=torch"):
        ic.Collector(env, small_policy(env), 2, ic.ResetDataset(joint_rows(11)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"task={MANAGED} sim.frontend=wrap", "Did you mean 'warp'"),
        ("task=IsaacContrib-Cartpole-Showcase-Direct sim.frontend=warp", "cannot run as a Warp env"),
    ],
)
def test_a_frontend_that_the_task_lacks_is_refused(words, message, tmp_path, capsys):
    assert main(["train", *words.split(), "num_envs=2", f"run_dir={tmp_path / 'a'}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("visible", "device"), [(4, "cuda:3"), (1, "cuda:0")])
def test_the_launcher_is_told_the_ranks_gpu(visible, device, monkeypatch):
    from isaaclab.app import sim_launcher

    for name, value in {"is_available": True, "device_count": visible, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "3")
    told = []
    monkeypatch.setattr(sim_launcher, "set_cuda_device", told.append)  # It is called only with `distributed`.
    monkeypatch.setattr(IsaacLabLoader, "_build", lambda _, config: sys.exit(config.sim.device))
    with pytest.raises(SystemExit, match=device), ic.launch(MANAGED, 2):
        pass
    assert told == [device]


def under_kit(*words):
    script = Path(__file__).with_name("under_kit.py")
    return subprocess.run([sys.executable, script, *map(str, words)], capture_output=True, text=True)


def test_under_kit_output_and_errors_come_before_it_ends_the_process(tmp_path):
    run("train", f"task={MANAGED}", "num_envs=2", "iterations=1", "env.episode_length_s=0.1", f"run_dir={tmp_path}")
    (tmp_path / "starts.csv").write_text("a,b\n0,0.1\n0,0.2\n")
    rows = f"resets.path={tmp_path / 'starts.csv'}"
    result = under_kit("isaac_collect", "evaluate", f"run={tmp_path}", rows, "resets.fields={joint_position:[a,b]}")
    assert result.returncode == 0 and "2 episodes" in result.stdout and (tmp_path / "evaluation.csv").exists()
    result = under_kit("isaac_collect", "evaluate", f"run={tmp_path}", rows)
    assert result.returncode == 2 and "Unknown reset field 'a'" in result.stderr
    (tmp_path / "program.py").write_text(
        f"import isaac_collect as ic\nwith ic.launch('{MANAGED}', 2):\n    pass\nprint('after the block')\n1 / 0\n"
    )
    result = under_kit(tmp_path / "program.py")
    assert result.returncode == 1 and "after the block" in result.stdout and "ZeroDivisionError" in result.stderr


def joint_rows(count):
    values = torch.rand(count, 4, generator=torch.Generator().manual_seed(0)) - 0.5
    return {"joint_position": values[:, :2], "joint_velocity": values[:, 2:]}


def test_a_direct_envs_episodes_start_from_their_rows():
    def first_obs(rows):
        return torch.cat([rows["joint_position"], rows["joint_velocity"]], 1)

    assert_episodes_start_from_their_rows(partial(build, DIRECT), ic.ResetDataset(joint_rows(11)), first_obs)


def test_a_file_that_the_recorder_has_just_written(tmp_path):
    from isaaclab.envs.mdp.recorders.recorders_cfg import ActionStateRecorderManagerCfg

    def recording(cfg):
        cfg.recorders = ActionStateRecorderManagerCfg(dataset_export_dir_path=str(tmp_path), dataset_filename="demos")
        cfg.episode_length_s = 0.05

    with build(MANAGED, recording) as env:
        recorded = ic.Collector(env, small_policy(env), 6).collect()["steps", "obs", "policy"].clone()

    def first_obs(rows):
        return torch.cat([rows["articulation", "robot", name] for name in ("joint_position", "joint_velocity")], 1)

    dataset = ic.ResetDataset(tmp_path / "demos.hdf5")
    torch.testing.assert_close(first_obs(dataset[torch.arange(16)]), torch.cat([recorded[:, 0], recorded[:, 3]]))
    every_state = ic.ResetDataset(tmp_path / "demos.hdf5", states="all")
    assert len(every_state) == 16 * 4
    assert_episodes_start_from_their_rows(partial(build, MANAGED), every_state, first_obs)


def test_a_users_apply_evaluate_and_bad_rows():
    def apply(env, env_ids, inputs):
        position = inputs["tilt"][:, None] * torch.tensor([0.0, 1.0])
        env.scene["robot"].write_joint_position_to_sim_index(position=position, env_ids=env_ids)
        seen.extend(inputs["name"])

    seen = []
    with build(MANAGED, lambda cfg: setattr(cfg, "episode_length_s", 0.05)) as env:
        policy = small_policy(env)
        for rows, message in [
            ({"joint_position": torch.zeros(2, 3)}, "needs 2"),
            ({"joint_pos": torch.zeros(2, 2)}, "mean"),
        ]:
            with pytest.raises(ic.UsageError, match=message):
                ic.Collector(env, policy, 2, ic.ResetDataset(rows))
        dataset = ic.ResetDataset([{"tilt": 0.1 * i, "name": f"row {i}"} for i in range(11)])
        records = ic.evaluate(ic.wrap(env, apply=apply), policy, dataset)
    assert seen[:11] == [f"row {i}" for i in range(11)]
    torch.testing.assert_close(records["obs", "policy"][:, 1], 0.1 * torch.arange(11), atol=0.06, rtol=0)


def test_a_rows_scene_state_is_written_before_the_users_function_runs():
    def apply(sim, env_ids, inputs):
        seen.append(sim.scene["robot"].data.joint_pos.torch[env_ids, 0] - inputs["goal"])

    seen = []
    rows = [{"robot": {"joint_position": [0.1 * i, 0.05]}, "goal": 0.1 * i} for i in range(8)]
    with build(MANAGED) as env:
        collector = ic.Collector(ic.wrap(env, apply=apply), small_policy(env), 1, ic.ResetDataset(rows))
        first = collector.collect()["steps"][:, 0]
        with pytest.raises(ic.UsageError, match="one env in a process"), ic.launch(MANAGED, 2, "cpu"):
            pass
    torch.testing.assert_close(first["obs", "policy"][:, 0], 0.1 * first["reset_row"], atol=1e-5, rtol=0)
    assert torch.cat(seen).abs().max() < 1e-5


def test_a_row_that_the_task_overwrites_is_noticed():
    def overwrite(env):
        original = env._get_observations

        def observations():
            env.cartpole.write_joint_position_to_sim_index(position=torch.zeros(8, 2))
            return original()

        env._get_observations = observations

    with build(DIRECT, patch=overwrite) as env, pytest.raises(ic.UsageError, match="overwrote.*joint_position"):
        ic.Collector(env, small_policy(env), 2, ic.ResetDataset(joint_rows(8))).collect()


def right_of_centre(env):
    return env.scene["robot"].data.joint_pos.torch[:, 0] > 0


def test_a_term_called_success_is_no_failure():
    def configure(cfg):
        cfg.terminations.success, cfg.episode_length_s = TerminationTermCfg(func=right_of_centre), 0.05

    with build(MANAGED, configure) as env:
        rows = {"joint_position": torch.tensor([[1.0, 0], [-1.0, 0]])}
        dataset = ic.ResetDataset(rows, order="failures", failed=_failure_test(env, None))
        collector = ic.Collector(env, small_policy(env), 12, dataset)
        for _ in range(3):
            collector.collect()
        assert (collector.episodes()["reset_row"] == 1).float().mean() > 0.8


class Level(ManagerTermBase):
    def __init__(self, cfg, env):
        super().__init__(cfg, env)
        self.level, self.calls = torch.zeros(env.num_envs), 0

    def __call__(self, env, env_ids):
        self.level[env_ids] += 1
        self.calls += 1


def test_the_curriculum_is_saved():
    def configure(cfg):
        cfg.curriculum, cfg.episode_length_s = {"level": CurriculumTermCfg(func=Level)}, 0.05

    with build(MANAGED, configure) as env:
        collector = ic.Collector(env, small_policy(env), 7)
        collector.collect()
        state = collector.state_dict()
    with build(MANAGED, configure) as env:
        ic.Collector(env, small_policy(env), 7).load_state_dict(state)
        env.reset()
        term = env.unwrapped.curriculum_manager._term_cfgs[0].func
        assert env.unwrapped.common_step_counter == 7 and term.calls == 3 and (term.level == 3).all()


def test_evaluate_leaves_the_curriculum_as_it_was():
    def configure(cfg):
        cfg.curriculum, cfg.episode_length_s = {"level": CurriculumTermCfg(func=Level)}, 0.05

    with build(MANAGED, configure) as env:
        policy = small_policy(env)
        ic.Collector(env, policy, 7).collect()
        ic.evaluate(env, policy, {"joint_position": torch.zeros(40, 2)})
        term = env.unwrapped.curriculum_manager._term_cfgs[0].func
        assert (env.unwrapped.common_step_counter, term.calls) == (7, 3)
        assert (term.level == 3).all()


def test_every_registered_agent_config_converts_or_is_refused_by_name():
    outcomes = Counter()
    for name, spec in list(gym.registry.items()):
        for agent in (key for key, value in spec.kwargs.items() if key.startswith("rsl_rl") and value):
            try:
                with warnings.catch_warnings(action="ignore"):
                    settings = IsaacLabLoader(name).agent_defaults(agent, {})
            except ic.UsageError as error:
                outcomes[str(error).split()[0]] += 1
                continue
            build_from(settings)
            outcomes["converted"] += 1
    assert outcomes == {"converted": 98, "TaskBalancedPPO": 1}


@pytest.mark.parametrize("task", [MANAGED, pytest.param(DIRECT, marks=pytest.mark.slow)])
def test_a_task_trains_with_no_setting_but_the_env_count(task, tmp_path):
    run("train", f"task={task}", "num_envs=256", "iterations=45", f"run_dir={tmp_path}")
    lengths = [line["episode_return"] for line in metrics(tmp_path) if line["episode_return"] is not None]
    config = RunFolder(tmp_path).read_config()
    assert "final_obs=early" in (tmp_path / "train.log").read_text()
    assert config["num_steps_per_env"] == 16 and config["policy"]["actor"]["hidden_dims"] == [32, 32]
    assert lengths[-1] > min(lengths) + 0.5 and any(key.startswith("env/") for key in metrics(tmp_path)[-1])


@pytest.mark.parametrize("preset", ["box_discrete", "dict_multidiscrete", "tuple_box"])
def test_presets_and_other_spaces(preset, tmp_path):
    run(
        "train",
        "task=IsaacContrib-Cartpole-Showcase-Direct",
        f"presets={preset}",
        *["agent=none"] * (preset != "box_discrete"),  # Their skrl configs have networks that we cannot convert.
        "sim.headless=true",
        "sim.physics=newton_mjwarp",
        "num_envs=8",
        "iterations=2",
        f"run_dir={tmp_path}",
    )
    assert metrics(tmp_path)[-1]["first_ratio_error"] < 1e-4


def test_the_example_runs():
    script = Path(__file__).parents[2] / "scripts" / "rnn_ppo.py"
    options = ["--task", MANAGED, "--num-envs", "8", "--iterations", "2"]
    assert (
        "iteration    2"
        in subprocess.run([sys.executable, script, *options], capture_output=True, text=True, check=True).stdout
    )


def test_isaac_labs_flags_an_entry_points_task_and_the_loop_on_start_states(tmp_path, monkeypatch):
    (tmp_path / "my_lab.py").write_text(
        "import gymnasium\nspec = gymnasium.spec('Isaac-Cartpole')\n"
        "gymnasium.register('My-Cartpole', spec.entry_point, disable_env_checker=True, kwargs=spec.kwargs)\n"
    )
    (info := tmp_path / "my_lab-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my_lab\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[isaaclab.tasks]\nmy_lab = my_lab\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    flags = "--task My-Cartpole --num_envs 4 --headless --max_iterations 2 agent.algorithm.gamma=0.77"
    run("train", *flags.split(), "physics=newton_mjwarp", "env.episode_length_s=0.2", "device=cpu", "run_dir=a")
    assert RunFolder("a").read_config()["ppo"]["gamma"] == 0.77 and len(metrics(tmp_path / "a")) == 2
    assert yaml.safe_load((tmp_path / "a/env.yaml").read_text())["rewards"]["alive"]["func"].endswith(":is_alive")
    run("collect", "run=a", "iterations=1", "states=states.npz")
    seen = TensorDict.load_memmap("a/data/window_000000")["steps", "obs", "policy"].transpose(0, 1).flatten(0, 1)
    rows = dict(np.load("states.npz"))
    np.testing.assert_allclose(rows["robot.joint_position"], seen[:, :2], atol=1e-6)
    rows["robot.joint_position"][1, 0] = 3.5  # off the rail
    np.savez("two.npz", **{name: x[:2] for name, x in rows.items()})
    run("evaluate", "run=a", "resets.path=two.npz", "repeats=2")
    with open("a/evaluation.csv") as file:
        assert [row["termination"] for row in csv.DictReader(file)] == ["time_out"] * 2 + ["cart_out_of_bounds"] * 2


def set_pole_mass(env, env_ids, rows):
    robot = env.scene["robot"]
    pole = torch.tensor(robot.find_bodies("pole")[0], dtype=torch.int32)
    robot.set_masses_index(masses=rows["pole_mass"][:, None], body_ids=pole, env_ids=env_ids.int())


def test_rows_with_a_mass_train_others_validate_and_the_recorded_episodes_start_new_ones(tmp_path):
    from isaaclab.utils.datasets import HDF5DatasetFileHandler

    for name, masses in {"train": [0.5, 0.7, 0.9], "held_out": [2.0, 3.0]}.items():
        position = [[0.1 * mass, 0.02] for mass in masses]
        np.savez(tmp_path / f"{name}.npz", **{"robot.joint_position": position, "pole_mass": masses})
    with build(MANAGED, lambda cfg: setattr(cfg, "episode_length_s", 0.1)) as env:
        robot = env.unwrapped.scene["robot"]
        args = [f"resets.path={tmp_path}/train.npz", "resets.apply=test_isaac_lab:set_pole_mass", "iterations=2"]
        args += [f"validation.path={tmp_path}/held_out.npz", "validation.num_envs=2", "num_steps_per_env=7"]
        folder = ic.train(*args, "policy.hidden_dims=[8]", f"run_dir={tmp_path}/run", env=env)
        masses = robot.data.body_mass.torch[:, robot.find_bodies("pole")[0][0]]
        assert (masses >= 2).view(2, 4).sum(1).tolist() == [1, 1]  # One env of each half validates.
        assert (masses < 1).sum() == 6
        assert metrics(folder)[-1]["validation/episodes"] >= 2 and (folder / "checkpoints/best.pt").exists()

        policy = ic.load_policy(folder)
        collector = ic.Collector(env, policy, 4, ic.ResetDataset(tmp_path / "train.npz"))
        path = ic.record(collector, tmp_path / "episodes.hdf5", 10)
        theirs = HDF5DatasetFileHandler()
        theirs.open(str(path))
        episodes = [theirs.load_episode(f"demo_{number}", "cpu") for number in range(theirs.get_num_episodes())]
        theirs.close()
        starts = torch.cat([x.get_initial_state()["articulation"]["robot"]["joint_position"] for x in episodes])
        assert sorted({round(x, 3) for x in starts[:, 0].tolist()}) == [0.05, 0.07, 0.09] and len(starts) == 10
        assert episodes[0].get_next_action().shape == (1,) and len(episodes[0].data["actions"]) == 6

        for x in episodes:  # One state for each action, and the last is the final one.
            joints = x.data["states"]["articulation"]["robot"]["joint_position"]
            torch.testing.assert_close(x.data["next_obs"]["joint_pos_rel"], joints, atol=1e-5, rtol=0)
            assert torch.equal(x.data["obs"]["joint_vel_rel"], x.data["obs"]["policy"][:, 2:])

        env.apply = None
        again = ic.Collector(env, policy, 2, ic.ResetDataset(path, "sequential")).collect()
        first_obs = torch.stack([x.data["obs"]["policy"][0] for x in episodes[:8]])
        torch.testing.assert_close(again["steps", "obs", "policy"][:, 0], first_obs, atol=1e-5, rtol=0)

        alone = ic.Collector(env, policy, 7, validation={"robot": {"joint_position": [[1.7, 0.0]]}}, validation_envs=2)
        assert (alone.collect()["steps", "obs", "policy"][..., 0].abs() < 1.5).all()
        held_out = [number for number in range(8) if number not in alone.training_envs]
        torch.testing.assert_close(robot.data.joint_pos.torch[held_out, 0], torch.full((2,), 1.7), atol=0.1, rtol=0)
        assert env.joint_names() == {"robot": ["slider_to_cart", "cart_to_pole"]}
