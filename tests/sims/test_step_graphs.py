"""Twin runs of real tasks, with and without step graphs. They use the simulator that is installed."""

import importlib.metadata
import importlib.util
import random
import tomllib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ON_STANDIN, Walk, assert_same, awkward_terms, small_policy, torchrun
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.graphs.step import region
from isaac_collect.run.folder import RunFolder
from isaac_collect.sims import internals

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXECUTION = "auto" if DEVICE == "cuda" else "emulated"
ON_A_GPU = DEVICE == "cuda" and not ON_STANDIN
IS_MJLAB = importlib.util.find_spec("mjlab") is not None
CARTPOLE = "Mjlab-Cartpole-Balance" if IS_MJLAB else "Isaac-Cartpole"
GO1, ROUGH = (f"Mjlab-Velocity-{terrain}-Unitree-Go1" for terrain in ("Flat", "Rough"))
TRACKING = "Mjlab-Tracking-Flat-Unitree-G1"
GO2, ANYMAL = "Isaac-Velocity-Flat-UnitreeGo2", "Isaac-Velocity-Flat-AnymalD"
SLOW = [ROUGH, TRACKING, "Mjlab-Velocity-Flat-Unitree-G1", "Mjlab-Lift-Cube-Yam", "Mjlab-Cartpole-Swingup"]
MJLAB_TASKS = [CARTPOLE, GO1, *(pytest.param(task, marks=pytest.mark.slow) for task in SLOW)]
TASKS = MJLAB_TASKS if IS_MJLAB else [CARTPOLE, GO2, ANYMAL]
only_mjlab = pytest.mark.skipif(not IS_MJLAB, reason="needs mjlab")


def settings_for(task, folder):
    if task == ROUGH:
        return {"scene": {"terrain": {"terrain_generator": {"num_rows": 2, "num_cols": 2, "border_width": 1.0}}}}
    if task == ANYMAL:
        return {"sim": {"use_newton_actuators": False}}
    if task == TRACKING:
        from benchmarks.g1_clip import write_clip

        return {"commands": {"motion": {"motion_file": str(write_clip(folder / "clip.npz", 60))}}}
    return {}


@contextmanager
def launched(task, settings=None):
    with ic.launch(task, 4, DEVICE, env=settings or {}) as env:
        yield env


def edit_terms(env):
    """As a curriculum would."""
    rewards = [config for config in env.reward_manager._term_cfgs if config.weight]
    rewards[0].weight *= 3
    rewards[-1].weight = 0.0
    for config in rewards:
        config.params |= {name: 1.5 * x for name, x in config.params.items() if type(x) is float}
    next(iter(env.observation_manager._group_obs_term_cfgs.values()))[0].clip = (-0.01, 0.01)


def play(env, width, steps, edit):
    """No env resets on most steps, one does on some, and all do on one. Observations and logs are kept as they come."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    env.reset()
    seen = {}
    with torch.inference_mode():
        for step in range(steps):
            timing_out = {5: slice(1, 2), 11: slice(None), 19: slice(2, 3), 20: slice(0, 1)}.get(step, slice(0))
            env.episode_length_buf[timing_out] = env.max_episode_length - 1
            if step == 14:
                edit(env)
            obs, reward, terminated, truncated, extras = env.step(0.3 * torch.randn(4, width, device=DEVICE))
            copies = {"reward": reward, "terminated": terminated, "truncated": truncated}
            copies["terms"] = env.reward_manager._step_reward
            seen[step] = {name: x.clone() for name, x in copies.items()} | {"obs": obs, "log": dict(extras["log"])}
    assert {0, 1, 4} <= {int((x["terminated"] | x["truncated"]).sum()) for x in seen.values()}
    return seen


def twins(build, monkeypatch, steps=26, edit=edit_terms):
    if ON_A_GPU:  # Its physics adds in no fixed order, so twins drift apart. An audit compares on one state.
        monkeypatch.setattr(region, "_AUDIT_INTERVAL", 2)
    with build() as env:
        plain = play(env.unwrapped, *env.spec.action.shape, steps, edit)
    with build() as env:
        before = set(vars(env.unwrapped))
        graphs = ic.graph_step(env, EXECUTION)
        replayed = play(env.unwrapped, *env.spec.action.shape, steps, edit)
        regions, report = graphs.regions, graphs.report()
        graphs.remove()
        assert not {"step", "_step_graphs"} & set(vars(env.unwrapped)) - before
    print(report)
    if ON_A_GPU:
        torch.testing.assert_close(
            *([x[step]["obs"] for step in range(5)] for x in (replayed, plain)), atol=0.02, rtol=0
        )
    else:
        assert_same(replayed, plain)
    return regions, report


@pytest.mark.parametrize("task", TASKS)
def test_twins_are_equal_on_every_step(task, tmp_path, monkeypatch):
    settings = settings_for(task, tmp_path)
    regions, _ = twins(lambda: launched(task, settings), monkeypatch)
    reads_through_warp = task in (GO2, ANYMAL)  # Their observations launch Warp kernels, and so run as they are.
    for name in ("rewards", "terminations", *([] if reads_through_warp else ["observations"])):
        assert max(x.counts["replays"] for key, x in regions.items() if key.startswith(name)) >= 8, name


def looks_at_another_term(env):
    return 2 * env.reward_manager.get_term_cfg("swaps").func.now + 1


@only_mjlab
def test_awkward_terms_beside_history_and_delay_stay_exact(monkeypatch):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.managers import RewardTermCfg
    from mjlab.tasks.registry import load_env_cfg

    @contextmanager
    def build():
        awkward_terms.edit(1.0, DEVICE)
        config = load_env_cfg(CARTPOLE)
        config.scene.num_envs, config.seed = 4, 0
        config.rewards |= {name: RewardTermCfg(func=term, weight=1.0) for name, term in awkward_terms.TERMS.items()}
        config.rewards["looks_at_another"] = RewardTermCfg(func=looks_at_another_term, weight=1.0)
        config.observations["actor"].history_length = 3
        next(iter(config.observations["actor"].terms.values())).delay_max_lag = 2
        env = ManagerBasedRlEnv(config, device=DEVICE)
        yield ic.wrap(env)
        env.close()

    regions, report = twins(build, monkeypatch, 40, lambda env: awkward_terms.edit(3.0, DEVICE))
    assert [name for name in awkward_terms.REPLAYED if regions[f"rewards/{name}"].counts["replays"] < 5] == []
    assert regions["observations"].counts["replays"] > 10
    assert "calls Random.random" in report.partition("rewards/python_random")[2].partition("\n")[0]


def test_final_observations_and_start_states_are_as_without_graphs():
    def batches(with_graphs):
        with launched(CARTPOLE, {"episode_length_s": 0.25}) as env:
            if with_graphs:
                graphs = ic.graph_step(env, EXECUTION)
            rows = ic.ResetDataset({"joint_position": torch.linspace(-0.2, 0.2, 14).view(7, 2)})
            collector = ic.Collector(env, small_policy(env), 9, rows, final_obs="all", stagger=True)
            steps = torch.cat([collector.collect()["steps"].clone() for _ in range(3)], 1)
            assert not with_graphs or graphs.regions["rewards"].counts["replays"] > 15
        return steps

    plain = batches(False)
    assert plain["truncated"].sum() >= 4
    torch.testing.assert_close(batches(True).to_dict(), plain.to_dict(), atol=1e-3 if ON_A_GPU else 0, rtol=0)


def test_the_launcher_trains_resumes_and_plays(tmp_path, capsys):
    words = [f"task={CARTPOLE}", "num_envs=4", "num_steps_per_env=6", "ppo.num_learning_epochs=1", "iterations=2"]
    for name in ("true", "false"):
        run("train", *words, f"execution={EXECUTION}", f"step_graphs={name}", f"run_dir={tmp_path / name}")
        run("train", f"resume={tmp_path / name}", "iterations=3")
    assert capsys.readouterr().out.count("The simulator's step:") == 2
    weights = [RunFolder(tmp_path / name).load()["policy"] for name in ("true", "false")]
    torch.testing.assert_close(*weights, atol=1e-2 if ON_A_GPU else 0, rtol=0)
    run("play", f"run={tmp_path / 'true'}", "episodes=1", "num_envs=1", "env.episode_length_s=0.1")


@pytest.mark.slow
@pytest.mark.skipif(ON_A_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_train(tmp_path):
    words = [f"task={CARTPOLE}", "num_envs=4", "iterations=2", "step_graphs=true", f"execution={EXECUTION}"]
    done = torchrun("-m", "isaac_collect", "train", *words, f"run_dir={tmp_path}")
    assert done.returncode == 0, done.stderr
    assert "calls replayed" in done.stdout
    assert metrics(tmp_path)[-1]["iteration"] == 2


def test_profile_names_the_terms_the_waits_and_the_gain(capsys):
    run("profile", f"task={CARTPOLE}", "num_envs=4", "ppo.num_learning_epochs=1")
    said = capsys.readouterr().out
    plain, _, *others = next(line for line in said.splitlines() if line.startswith("in all")).split()[2:]
    assert float(others[DEVICE == "cuda"]) < 0.7 * float(plain)
    assert ("smooth_reward" if IS_MJLAB else "pole_pos") in said
    assert "self.reset_buf.nonzero" in said


@pytest.mark.skipif(IS_MJLAB, reason="needs Isaac Lab")
def test_isaac_lab_from_its_checkout_gets_step_graphs_without_a_warning(monkeypatch, recwarn):
    project = Path(importlib.util.find_spec("isaaclab").origin).parent / "source/isaaclab/pyproject.toml"
    version, installed = tomllib.loads(project.read_text())["project"]["version"], importlib.metadata.version
    monkeypatch.setattr("importlib.metadata.version", lambda name: version if name == "isaaclab" else installed(name))
    with launched(CARTPOLE) as env:
        assert "MiB" in ic.graph_step(env, EXECUTION).report()
    assert not [warning for warning in recwarn if "untested" in str(warning.message)]


def test_what_cannot_have_step_graphs_is_refused(monkeypatch, capsys):
    with pytest.raises(ic.UsageError, match="manager-based"):
        ic.graph_step(Walk(), "emulated")
    if not IS_MJLAB:
        for words, message in [("task=Isaac-Cartpole-Direct", "manager-based"), ("sim.frontend=warp", "is a Warp env")]:
            assert main(["warmup", f"task={CARTPOLE}", words, "num_envs=4", "step_graphs=true", "device=cpu"]) == 2
            assert message in capsys.readouterr().err
    with launched(CARTPOLE) as env:
        with pytest.raises(ic.UsageError, match="execution=emulated"):
            ic.graph_step(env, "eager")
        monkeypatch.setattr(internals.importlib.metadata, "version", lambda package: "9.1.0")
        with pytest.raises(ic.UsageError, match=r"this is 9\.1\.0"):
            ic.graph_step(env, EXECUTION)
