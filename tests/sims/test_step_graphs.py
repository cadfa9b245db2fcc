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
from support.regions import frozen
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.graphs.step import region
from isaac_collect.graphs.step.device import stretch
from isaac_collect.run.folder import RunFolder
from isaac_collect.sims import internals
from isaac_collect.sims.step_parts import step_parts, timers_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXECUTION = "auto" if DEVICE == "cuda" else "emulated"
ON_A_GPU = DEVICE == "cuda" and not ON_STANDIN
IS_MJLAB = importlib.util.find_spec("mjlab") is not None
CARTPOLE = "Mjlab-Cartpole-Balance" if IS_MJLAB else "Isaac-Cartpole"
GO1, ROUGH = (f"Mjlab-Velocity-{terrain}-Unitree-Go1" for terrain in ("Flat", "Rough"))
TRACKING = "Mjlab-Tracking-Flat-Unitree-G1"
DIRECT, ROUGH_GO2 = "Isaac-Cartpole-Direct", "Isaac-Velocity-Rough-UnitreeGo2"
GO2, ANYMAL = "Isaac-Velocity-Flat-UnitreeGo2", "Isaac-Velocity-Flat-AnymalD"
SLOW = [ROUGH, TRACKING, "Mjlab-Velocity-Flat-Unitree-G1", "Mjlab-Lift-Cube-Yam", "Mjlab-Cartpole-Swingup"]
MJLAB_TASKS = [CARTPOLE, GO1, *(pytest.param(task, marks=pytest.mark.slow) for task in SLOW)]
TASKS = MJLAB_TASKS if IS_MJLAB else [CARTPOLE, DIRECT, GO2, ANYMAL, pytest.param(ROUGH_GO2, marks=pytest.mark.slow)]
# These hold ids, times of day, or memory that nothing has written. The physics' state is compared apart.
NOT_STATE = {"WarpBridge", "SimulationContext", "Simulation", "CallbackHandle"}
NOT_STATE |= {"stage_id", "_cache_key", "scratch", "_dummy_ray_distance", "_dummy_ray_normal"}
LEGGED = GO1 if IS_MJLAB else GO2
only_mjlab = pytest.mark.skipif(not IS_MJLAB, reason="needs mjlab")


def settings_for(task, folder):
    if task == ROUGH_GO2:
        return {"scene": {"terrain": {"terrain_generator": {"num_rows": 2, "num_cols": 2, "border_width": 1.0}}}}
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
    env.common_step_counter += 150_000
    if not hasattr(env, "reward_manager"):
        env.cfg.rew_scale_alive *= 3
        return
    rewards = [config for config in env.reward_manager._term_cfgs if config.weight]
    rewards[0].weight *= 3
    rewards[-1].weight = 0.0
    for config in rewards:
        config.params |= {name: 1.5 * x for name, x in config.params.items() if type(x) is float}
    next(iter(env.observation_manager._group_obs_term_cfgs.values()))[0].clip = (-0.01, 0.01)


def state_of(value, seen):
    """Every tensor and number that the simulator's Python objects lead to."""
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, torch.Tensor | int | float):
        return frozen(value)
    if id(value) in seen or type(value).__name__ in NOT_STATE:
        return None
    seen[id(value)] = value
    if type(value) in (list, tuple):
        value = dict(enumerate(value))
    elif package == "mjlab" or package.startswith("isaaclab"):
        value = getattr(value, "__dict__", {})
    elif package == "warp" and type(value).__name__ == "array":
        return value.numpy().tobytes()
    if type(value) is not dict:
        return None
    states = {key: state_of(x, seen) for key, x in value.items() if isinstance(key, str | int) and key not in NOT_STATE}
    return {key: state for key, state in states.items() if state}


def play(env, width, steps, edit):
    """No env resets on most steps, one does on some, and all do on one. Some are pushed, and some draw a command."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    env.reset()
    seen, counts = {}, set()
    with torch.inference_mode():
        for step in range(steps):
            timing_out = {11: slice(None), 17: slice(1, 3), 23: slice(None)}.get(step, slice(0))
            if step % 2 == 0 and step not in (8, 20):
                timing_out = slice(step % 3, step % 3 + 1)
            env.episode_length_buf[timing_out] = env.max_episode_length - 1
            for timer in timers_of(env):
                timer[torch.rand_like(timer) < 0.2] = 0.0
            if step == 14:
                edit(env)
            result = env.step(0.3 * torch.randn(4, width, device=DEVICE))
            counts.add(int((result[2] | result[3]).sum()))
            physics = [env.sim.data.qpos[:], env.sim.data.qvel[:]] if IS_MJLAB else []
            seen[step] = {"obs": result[0], "state": state_of([result, env, physics], {})}
            seen[step]["generator"] = frozen(torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state())
    assert {0, 1, 4} <= counts
    return seen


def twins(build, monkeypatch, steps=36, edit=edit_terms):
    if ON_A_GPU:  # Its physics adds in no fixed order, so twins drift apart. An audit compares on one state.
        monkeypatch.setattr(region, "_AUDIT_INTERVAL", 3)
        monkeypatch.setattr(stretch, "AUDIT_INTERVAL", 1)
    with build() as env:
        plain = play(env.unwrapped, *env.spec.action.shape, steps, edit)
    with build() as env:
        owners = [env.unwrapped, *(part.owner for part in step_parts(env.unwrapped))]
        before = [{name for name, x in vars(owner).items() if callable(x)} for owner in owners]
        graphs = ic.graph_step(env, EXECUTION)
        replayed = play(env.unwrapped, *env.spec.action.shape, steps, edit)
        regions, report = graphs.regions, graphs.report()
        graphs.remove()
        assert [{name for name, x in vars(owner).items() if callable(x)} for owner in owners] == before
        assert not hasattr(env.unwrapped, "_step_graphs")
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
    refused = [name for name, x in regions.items() if x.refusal and x.refusal.is_obstacle]
    names = ["terminations", "resets"]
    if "Mjlab-Cartpole" in task:  # Its one action is a single launch.
        assert regions["actions/apply"].refusal.reason == "gains less than its guards cost"
    else:
        names += ["actions/apply"]
    if task == ROUGH_GO2:  # Its ray caster makes Warp structs, so the terms that read it run as they are.
        refused = [name for name in refused if name.count("/") > name.startswith("observations")]
        assert all("height" in name for name in refused), refused
    else:
        assert refused == []
        names += ["rewards", "observations"]
    if "Cartpole" not in task:
        names += ["commands"]
    if "Velocity" in task:
        names += ["events/interval"]
    assert {name: regions[name].counts["replays"] for name in names if regions[name].counts["replays"] < 5} == {}


@pytest.mark.skipif(IS_MJLAB, reason="needs Isaac Lab")
@pytest.mark.parametrize("actuator", ["DCMotor", "DelayedPDActuator"])
def test_actuators_in_torch_replay_on_every_substep(actuator, monkeypatch):
    @contextmanager
    def build():
        settings = {"sim": {"use_newton_actuators": False}}
        if actuator == "DelayedPDActuator":
            from isaaclab.actuators import DelayedPDActuatorCfg

            delayed = DelayedPDActuatorCfg(joint_names_expr=[".*"], stiffness=25.0, damping=0.5, max_delay=3)
            settings["scene"] = {"robot": {"actuators": {"base_legs": delayed}}}
        with launched(GO2, settings) as env:
            assert type(env.unwrapped.scene["robot"].actuators["base_legs"]).__name__ == actuator
            yield env

    regions, _ = twins(build, monkeypatch)
    assert [name for name, x in regions.items() if x.refusal and x.refusal.is_obstacle] == []
    assert regions["scene/write"].counts["replays"] > 130 and regions["resets"].counts["replays"] >= 5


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

    monkeypatch.setattr(region, "_pays", lambda variant: True)  # Some of these terms are too small to be worth it.
    regions, report = twins(build, monkeypatch, 40, lambda env: awkward_terms.edit(3.0, DEVICE))
    assert [name for name in awkward_terms.REPLAYED if regions[f"rewards/{name}"].counts["replays"] < 5] == []
    assert regions["observations"].counts["replays"] > 10
    assert "calls Random.random" in report.partition("rewards/python_random")[2].partition("\n")[0]


@pytest.mark.parametrize(
    ("task", "final_obs", "datasets"),
    [
        (CARTPOLE, "all", ["reset_inputs"]),
        pytest.param(
            DIRECT, "bootstrap", ["reset_inputs"], marks=pytest.mark.skipif(IS_MJLAB, reason="needs Isaac Lab")
        ),
        (LEGGED, "bootstrap", []),
        (LEGGED, "bootstrap", ["reset_inputs", "validation"]),
        pytest.param(LEGGED, "early", ["validation"], marks=pytest.mark.slow),
    ],
)
def test_final_observations_start_states_and_validation_are_as_without_graphs(task, final_obs, datasets):
    def batches(with_graphs):
        with launched(task, {"episode_length_s": 0.12 if task == LEGGED else 0.25}) as env:
            graphs = with_graphs and ic.graph_step(env, EXECUTION)
            width = len(next(iter(env.joint_names().values())))
            rows = {"joint_position": torch.linspace(-0.2, 0.2, 7 * width).view(7, width)}
            options = {name: ic.ResetDataset(rows) for name in datasets}
            if "validation" in datasets:
                options["validation_envs"] = 1
            collector = ic.Collector(env, small_policy(env), 9, final_obs=final_obs, stagger=True, **options)
            seen = {}
            for i in range(4):
                steps = collector.collect()["steps"].clone().to_dict()
                seen[i] = {"steps": steps, "state": state_of(env.unwrapped, {}), "draw": torch.rand(1, device=DEVICE)}
            return seen, graphs and graphs.regions

    (plain, _), (replayed, regions) = batches(False), batches(True)
    assert sum(x["steps"]["truncated"].sum() for x in plain.values()) >= 4 or final_obs == "early"
    if ON_A_GPU:
        torch.testing.assert_close(replayed[0]["steps"], plain[0]["steps"], atol=2e-2, rtol=0)
    else:
        assert_same(replayed, plain)
    # Start states are written between the managers' resets, which then replay one by one.
    replays = {name: region.counts["replays"] for name, region in regions.items()}
    assert replays["resets/reward_manager" if "reset_inputs" in datasets and task != DIRECT else "resets"] >= 3
    assert replays["rewards"] > 25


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
        words = f"task={CARTPOLE}", "sim.frontend=warp", "num_envs=4", "step_graphs=true", f"device={DEVICE}"
        assert main(["warmup", *words]) == 2
        assert "is a Warp env" in capsys.readouterr().err
    with launched(CARTPOLE) as env:
        with pytest.raises(ic.UsageError, match="execution=emulated"):
            ic.graph_step(env, "eager")
        monkeypatch.setattr(internals.importlib.metadata, "version", lambda package: "9.1.0")
        with pytest.raises(ic.UsageError, match=r"this is 9\.1\.0"):
            ic.graph_step(env, EXECUTION)
