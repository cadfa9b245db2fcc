"""`evaluate` and `compare` on a legged robot, of whichever simulator is installed."""

import csv
import dataclasses
import importlib.util
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import small_policy
from support.sims import metrics, run
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.cli.hydra import read_overrides
from isaac_collect.cli.main import main
from isaac_collect.score.waves import are_paired, play_waves

IS_MJLAB = importlib.util.find_spec("mjlab") is not None
TASK = "Mjlab-Velocity-Flat-Unitree-Go1" if IS_MJLAB else "Isaac-Velocity-Flat-UnitreeGo2"
COMMAND, GROUP = ("twist", "actor") if IS_MJLAB else ("base_velocity", "policy")
ERROR = f"{COMMAND}.error_vel_xy"
TINY = f"task={TASK}", "num_envs=4", "num_steps_per_env=4", "iterations=1", "policy.hidden_dims=[8]"
SHORT = "env.episode_length_s=0.12"


@contextmanager
def build(num_envs, configure):
    builder = importlib.import_module("support.mjlab_tasks" if IS_MJLAB else "support.isaac_lab")

    def configured(cfg):
        cfg.scene.num_envs = num_envs
        configure(cfg, *(x if IS_MJLAB else vars(x) for x in (cfg.events, cfg.commands, cfg.terminations)))

    with builder.build(TASK, configured) as env:
        yield env


def without_chance(cfg, events, commands, terminations):
    """A row then decides its whole episode. The rows that start to the side end early, and together."""
    cfg.episode_length_s = 0.2
    for name in list(events):
        events.pop(name) if IS_MJLAB else events.update({name: None})
    (cfg.observations[GROUP] if IS_MJLAB else cfg.observations.policy).enable_corruption = False
    command = commands[COMMAND]
    vars(command).update(heading_command=False, rel_standing_envs=0.0, rel_forward_envs=0.0)
    vars(command.ranges).update(lin_vel_x=(0.7, 0.7), lin_vel_y=(0.1, 0.1), ang_vel_z=(-0.3, -0.3), heading=None)
    if IS_MJLAB:
        cfg.curriculum = {}
    terminations["strays"] = type(terminations["time_out"])(func=strays)


def strays(env):
    position = env.scene["robot"].data.root_link_pos_w
    return (getattr(position, "torch", position)[:, 1] - env.scene.env_origins[:, 1] > 1) & (env.episode_length_buf > 2)


def start_rows(env, count):
    env.reset()
    rows = TensorDict(
        {key: x[:1].repeat(count, 1) for key, x in env.read_state().items() if key[0] == "robot"}, [count]
    )
    rows["robot", "root_velocity"][:, 0] = torch.linspace(-1, 1, count)
    rows["robot", "root_pose"][:, :3] = torch.tensor([0.0, 0.0, 0.35])
    rows["robot", "root_pose"][::2, 1] = 1.5
    default = env.unwrapped.scene["robot"].data.default_joint_pos
    rows["robot", "joint_position"][:] = getattr(default, "torch", default)[0]
    return rows


def test_the_states_before_a_failure_lead_back_to_its_start():
    with build(4, without_chance) as env:
        rows = start_rows(env, 4)
        played = play_waves(env, small_policy(env), 4, lambda numbers: rows[numbers], seed=0, steps_before=range(2, 5))
    failed = played.records["last_states"][::2].cpu()  # Each has lasted three steps.
    assert failed["is_in_episode"].tolist() == [[False, True, True]] * 2
    for name, start in rows["robot"][::2].cpu().items():
        _, first, second = failed["states", "robot", name].unbind(1)
        assert torch.allclose(first, start, atol=1e-5) and not torch.allclose(second, start, atol=1e-5), name


def test_each_episodes_terms_equal_the_simulators_own_log_of_one_env():
    with build(4, without_chance) as env:
        rows, policy = start_rows(env, 6), small_policy(env)
        records = play_waves(env, policy, 6, lambda numbers: rows[numbers], seed=0).records
    assert records["termination", "strays"].tolist() == [True, False] * 3
    assert len(set(records["metric", ERROR].tolist())) == 6
    with build(1, without_chance) as env, torch.inference_mode():
        sim = env.unwrapped
        for row, record in zip(rows, records):
            obs, done = {key[0]: x for key, x in env.reset(row.unsqueeze(0)).items()}, False
            for term in sim.reward_manager._term_cfgs:  # One of mjlab's terms is never reset.
                getattr(term.func, "peak_heights", torch.zeros(1)).zero_()
            while not done:
                obs, _, terminated, truncated, extras = sim.step(policy.actor.step(obs, None)[0])
                done = terminated | truncated
            log = {name: float(x) for name, x in extras["log"].items()}
            for name, x in record["reward"].items():
                assert x == pytest.approx(log[f"Episode_Reward/{name}"] * sim.max_episode_length_s, rel=2e-3, abs=1e-6)
            for name, x in record["metric"].items():
                key = name.replace(".", "/")
                assert x == pytest.approx(
                    log.get(f"Metrics/{key}", log.get(f"Episode_Metrics/{key}")), rel=2e-3, abs=1e-6
                )


def with_frequent_draws(cfg, events, commands, terminations):
    cfg.episode_length_s = 0.4
    commands[COMMAND].resampling_time_range = (0.03, 0.09)
    commands[COMMAND].rel_heading_envs = 0.0  # Such a command follows from where the robot looks.
    push = events.get("push_robot")
    if push:
        push.interval_range_s = (0.03, 0.09)
    terminations["gives_up"] = type(terminations["time_out"])(func=gives_up)


def gives_up(env):
    return (env.action_manager.action[:, 0] > 0.4) & (env.episode_length_buf == 3 + torch.arange(env.num_envs) * 99)


def test_an_episode_meets_the_same_draws_though_another_has_ended_early(monkeypatch):
    with build(3, with_frequent_draws) as env:

        def play(bias):
            policy = small_policy(env)
            last = list(policy.actor.mlp.parameters())
            last[-2].data.zero_()
            last[-1].data.zero_()[0] = bias
            return play_waves(env, policy, 6, None, seed=5, keeps_obs=True)

        steady, quitting = play(0.39), play(0.41)
        assert quitting.records["episode_length"].tolist() == [3, 20, 20] * 2
        assert are_paired(steady, quitting)
        widths = dict(env.spec.obs[GROUP,].terms)
        name = next(name for name in widths if "command" in name)
        commands = [
            dict(zip(widths, x.records["obs", GROUP].split(list(widths.values()), 1)))[name] for x in (steady, quitting)
        ]
        assert torch.equal(*(x[[1, 2, 4, 5]] for x in commands)) and commands[0].std(0).min() > 0

        monkeypatch.setattr(env, "resets_terms_in_python", False)  # switches the pairing off
        assert not are_paired(play(0.39), play(0.41))


def test_a_users_own_loop_reads_the_tasks_logs():
    with build(2, without_chance) as env:
        collector = ic.Collector(env, None, 10)
        collector.collect()
        assert collector.logs()["Episode_Termination/time_out"] > 0


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_compare_and_vary(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    weight = "env.rewards.action_rate_l2.weight"
    run("train", *TINY, SHORT, "run_dir=a")
    run("train", "init_from=a", "iterations=0", f"{weight}=-70.0", "seed=4", "run_dir=b")
    run("compare", "runs=[a,b]", "episodes=5")
    assert "same start and the same random draws" in capsys.readouterr().out
    summary = read("comparison/summary.csv")
    assert summary[1]["verdict"] == "within the noise" and weight in summary[1]["group"]
    assert float(summary[0][f"metric.{ERROR}"]) == pytest.approx(float(summary[1][f"metric.{ERROR}"]), rel=1e-4)

    speed = f"vary.commands.{COMMAND}.ranges.lin_vel_x"  # mjlab's curriculum sets this too.
    steady = [f"env.commands.{COMMAND}.{x}=0.0" for x in ("rel_standing_envs", *["rel_forward_envs"] * IS_MJLAB)]
    run(
        "evaluate",
        "run=a",
        f"{speed}=[0.25,2.75]",
        *steady,
        "episodes=4",
        "observations=true",
        "step_graphs=true",
        "execution=emulated",
    )
    rows = read("a/evaluation.csv")
    column = next(name for name in rows[0] if name.startswith(f"obs.{GROUP}.") and "command" in name)
    assert [row[column] for row in rows] == [row[speed] for row in rows] == ["0.25"] * 4 + ["2.75"] * 4
    terms = [sum(float(x) for name, x in row.items() if name.startswith("reward.")) for row in rows]
    assert terms == pytest.approx([float(row["episode_return"]) for row in rows], abs=1e-5)

    run("train", *TINY, "env.actions.joint_pos.scale=0.11", "run_dir=c")
    assert main(["compare", "runs=[a,c]"]) == 2
    assert "The run c cannot be scored beside the others: the scale of the action joint_pos" in capsys.readouterr().err


def test_an_rsl_rl_checkpoint_from_another_env_is_refused_until_its_settings_are_typed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    joint_vel = f"env.observations.{GROUP}{'.terms' * IS_MJLAB}.joint_vel.scale"
    changed = "env.decimation=3", "env.actions.joint_pos.scale=0.11", f"{joint_vel}=0.07"

    with ic.launch(TASK, 2, "cpu", env=read_overrides(list(changed)).get("env")) as env:
        save_as_the_simulators_script_does(Path("logs/params/env.yaml").absolute(), env.unwrapped.cfg)
    run("train", *TINY, SHORT, "run_dir=a")
    run("export", "run=a", "format=rsl_rl")
    shutil.copy("a/model_1.pt", "logs")
    assert main(["export", "run=logs"]) == 2 and "iterations=0" in capsys.readouterr().err

    converting = *TINY, "init_from=logs/model_1.pt", "iterations=0"
    teaching = *TINY, "algorithm=distillation", "teacher=logs/model_1.pt"
    for words, count in ((["train", *converting], 3), (["compare", "runs=[a,logs]"], 3), (["train", *teaching], 2)):
        assert main(words) == 2
        named = re.findall(r"  (env\S+) was ([\d.]+),", capsys.readouterr().err)
        assert list(map("=".join, named)) == list(changed[:count])
    run("train", *converting, *changed, "run_dir=b")
    run("export", "run=b")
    assert yaml.safe_load(Path("b/deploy.yaml").read_text())["actions"]["joint_pos"]["scale"] == [0.11] * 12


def save_as_the_simulators_script_does(path, cfg):
    if IS_MJLAB:
        importlib.import_module("mjlab.utils.os").dump_yaml(path, dataclasses.asdict(cfg))
    else:
        importlib.import_module("isaaclab.utils.io").dump_yaml(str(path), cfg)


def test_columns_are_matched_to_joints_by_name(tmp_path):
    with build(2, without_chance) as env:
        joints = env.joint_names()["robot"]
        pose = env.reset() and env.read_state()["robot", "joint_position"][0] + torch.linspace(-0.1, 0.1, 12)
        order = np.random.default_rng(0).permutation(12)
        header = ["time", *(f"q_{joints[i].upper()}" for i in order)]
        (tmp_path / "rows.csv").write_text(f"{','.join(header)}\n0.5,{','.join(str(float(pose[i])) for i in order)}")
        dataset = ic.ResetDataset(tmp_path / "rows.csv", fields={"joint_position": "q_*"})
        ic.Collector(env, small_policy(env), 1, reset_inputs=dataset).collect()
        env.reset(dataset[torch.zeros(2, dtype=torch.int64)])
        torch.testing.assert_close(env.read_state()["robot", "joint_position"][1], pose)
        with pytest.raises(ic.UsageError, match="no column for the joints"):
            ic.evaluate(
                env, small_policy(env), ic.ResetDataset(tmp_path / "rows.csv", fields={"joint_position": "q_F*"})
            )


@pytest.mark.skipif(not IS_MJLAB, reason="Go2 has no privileged group")
def test_an_estimator_of_single_terms_and_reward_groups_log_their_parts(tmp_path):
    words = "estimator.target=[critic.foot_height,critic.base_lin_vel]", "reward_groups.task=[track_linear_velocity]"
    run("train", *TINY, *words, "reward_groups.style=rest", f"run_dir={tmp_path}")
    run("train", f"resume={tmp_path}", "iterations=2")
    run("export", f"run={tmp_path}")
    run("evaluate", f"run={tmp_path}", SHORT, "episodes=2")
    line = metrics(tmp_path)[-1]
    assert [name for name in line if "error/" in name] == [
        f"estimator/error/critic.{x}" for x in ("foot_height", "base_lin_vel")
    ]
    assert ic.load_policy(tmp_path).actor.estimator.width == 4 + 3
    assert line["value_loss/task"] + line["value_loss/style"] == pytest.approx(line["value_loss"], rel=1e-4)
    assert line["reward/task"] > 0 and "explained_variance/style" in line
