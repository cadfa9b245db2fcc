"""`physics=c`, against MuJoCo Warp on the same tasks."""

import csv
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from mjlab.entity import EntityCfg
from mjlab.envs.mdp import dr
from mjlab.managers import EventTermCfg, RewardTermCfg, SceneEntityCfg
from support import assert_same, small_policy
from support.mjlab_tasks import CARTPOLE, GO1, build
from support.sims import metrics, prefixed, run, windows_with_and_without_a_time_out

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.folder import RunFolder
from isaac_collect.sims.c_physics import _RESULTS, _STATE, c_physics

ROUGH, G1 = "Mjlab-Velocity-Rough-Unitree-Go1", "Mjlab-Velocity-Flat-Unitree-G1"
# An arm with a tendon and an actuator that has a state, over a box and a floor. The ball falls on the floor.
ARM = """
<mujoco>
  <worldbody>
    <body name="base" pos="0 3 1">
      <geom name="floor" type="box" size="1 1 .05" pos="0 0 -.7"/>
      <geom name="shelf" type="box" size=".1 .1 .02" pos="-.8 .8 -.2"/>
      <site name="anchor" pos=".1 0 .1"/>
      <body name="upper">
        <joint name="shoulder" axis="0 1 0"/>
        <geom name="upper" type="capsule" fromto="0 0 0 .2 0 0" size=".02"/>
        <body name="lower" pos=".2 0 0">
          <joint name="elbow" axis="0 1 0" range="-20 20"/>
          <geom name="lower" type="sphere" size=".04" pos=".1 0 0"/>
          <site name="hand" pos=".1 0 0"/>
        </body>
      </body>
    </body>
  </worldbody>
  <tendon>
    <spatial name="string" stiffness="9" damping=".3"><site site="anchor"/><site site="hand"/></spatial>
  </tendon>
  <actuator><general name="motor" joint="shoulder" dyntype="filter" dynprm=".05"/></actuator>
</mujoco>"""
BALL = """
<mujoco>
  <worldbody>
    <body name="ball">
      <freejoint/>
      <geom name="ball" size=".05"/>
      <geom name="core" size=".01"/>
    </body>
  </worldbody>
</mujoco>"""


@contextmanager
def stepped_in_c(task, configure=lambda cfg: None):
    with build(task, configure) as env, c_physics(env.unwrapped):
        yield env


def states_in_both(task, configure, names, each_step=lambda sim, step: None):
    """Those fields of `sim.data` after each of 15 random steps, in Warp and in C. Half of the envs reset once."""
    results = []
    for in_c in (False, True):
        with build(task, configure) as env, c_physics(env.unwrapped) if in_c else nullcontext():
            sim, seen = env.unwrapped, []
            sim.reset(seed=3)
            sim.episode_length_buf[::2] = sim.max_episode_length - 7
            for step in range(15):
                each_step(sim, step)
                sim.step(0.3 * torch.randn(8, *env.spec.action.shape))
                seen.append({name: torch.tensor(getattr(sim.sim.wp_data, name).numpy()) for name in names})
        results.append({name: torch.stack([x[name] for x in seen]) for name in names})
    return results


def small_terrain(cfg):
    generator = cfg.scene.terrain.terrain_generator
    if generator:
        generator.num_rows, generator.seed, cfg.sim.nconmax = 2, 0, 200


@pytest.mark.parametrize("task", [GO1, ROUGH, G1])
def test_robots_follow_warps_trajectories(task):
    """The engines' solvers stop at other points, and their contacts with a height field differ. A few robots drift."""
    warp, c = states_in_both(task, small_terrain, ["qpos"])
    errors = (warp["qpos"] - c["qpos"]).abs().amax((0, 2))
    assert errors.median() < 1e-4 and errors.max() < (0.2 if task == ROUGH else 0.05)


def event(function, entity, names, **params):
    return EventTermCfg(function, {"asset_cfg": SceneEntityCfg(entity, **names), **params}, mode="reset")


SCALED = {"ranges": (0.4, 2.5), "operation": "scale"}
SHIFTED = {"ranges": (0.02, 0.06), "operation": "add"}
RANDOMISED = {
    "nothing": {},
    "masses": {
        "ball": event(dr.pseudo_inertia, "ball", {"body_names": ["ball"]}, alpha_range=(-0.5, 0.5)),
        "arm": event(dr.body_com_offset, "arm", {"body_names": ["lower"]}, **SHIFTED),
        "rotor": event(dr.joint_armature, "arm", {}, **SHIFTED),
    },
    "shapes": {
        "size": event(dr.geom_size, "ball", {"geom_names": ["ball"]}, ranges=(1.2, 1.6), operation="scale"),
        "place": event(dr.geom_pos, "arm", {"geom_names": ["lower"]}, **SHIFTED),
        "site": event(dr.site_pos, "arm", {"site_names": ["hand"]}, **SHIFTED),
    },
    "tendons": {"stiffness": event(dr.tendon_stiffness, "arm", {"tendon_names": ["string"]}, **SCALED)},
}


def drop_the_ball(env, env_ids):
    pose = torch.tensor([0.5, 3.0, 0.45, 1, 0, 0, 0]).expand(len(env_ids), 7)
    env.scene["ball"].write_root_link_pose_to_sim(pose, env_ids)


def with_toys(events, cfg):
    for name, xml in {"arm": ARM, "ball": BALL}.items():
        cfg.scene.entities[name] = EntityCfg(spec_fn=partial(mujoco.MjSpec.from_string, xml))
    cfg.scene.entities["arm"].init_state.pos = (0, 3, 1)
    cfg.sim.mujoco.disableflags = ()
    cfg.events |= events | {"drop": EventTermCfg(drop_the_ball, mode="reset")}


@pytest.mark.parametrize("randomised", RANDOMISED)
def test_every_field_equals_warps_under_randomisation_at_each_reset(randomised):
    def drive(env, step):
        env.sim.data.ctrl[:, -1] = 0.1 * step
        if step == 4:  # a field that is the same in all envs
            env.sim.model.opt.gravity[0, 2] = -7.0

    warp, c = states_in_both(CARTPOLE, partial(with_toys, RANDOMISED[randomised]), _STATE + _RESULTS, drive)
    assert warp["act"].max() > 0.5 and warp["qfrc_constraint"][..., -4].max() > 1
    for name, expected in warp.items():
        if expected.numel():
            errors = (c[name].float() - expected.float()).abs()
            assert errors.max() <= 2e-3 * expected.float().abs().max() + 1e-6, name


def test_derived_constants_reach_the_task():
    constants = []
    for builder in (build, stepped_in_c):
        with builder(CARTPOLE, partial(with_toys, RANDOMISED["masses"])) as env:
            env.unwrapped.reset(seed=3)
            model = env.unwrapped.sim.model
            constants.append([x.clone() for x in (model.body_subtreemass, model.dof_invweight0)])
    assert all(x.std(0).max() > 0.01 for x in constants[0])
    torch.testing.assert_close(*constants, rtol=1e-3, atol=1e-5)


def test_a_blown_up_env_shows_as_nan_and_harms_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log of its warnings.
    with stepped_in_c(GO1) as env:
        sim = env.unwrapped
        sim.reset()
        sim.sim.data.qvel[2, 7] = torch.nan
        for _ in range(3):
            sim.step(torch.zeros(8, 12))
        assert sim.sim.data.qpos.isnan().any(1).tolist() == [number == 2 for number in range(8)]
        sim.reset(env_ids=torch.tensor([2]))
        assert sim.step(torch.zeros(8, 12))[0]["critic"].isfinite().all()


def test_what_the_engine_lacks_is_refused_by_name():
    def reads_contacts(cfg):
        cfg.rewards["touch"] = RewardTermCfg(func=lambda env: env.sim.data.contact.dist[:8].clone(), weight=1.0)

    with stepped_in_c(GO1, reads_contacts) as env:
        env.unwrapped.reset()
        with pytest.raises(ic.UsageError, match="sim.data.contact.*physics=auto"):
            env.unwrapped.step(torch.zeros(8, 12))
    with stepped_in_c(CARTPOLE) as env:
        env.unwrapped.sim.model.opt.impratio_invsqrt[0] = 0.3
        with pytest.raises(ic.UsageError, match="impratio_invsqrt.*physics=auto"):
            env.unwrapped.reset()


def test_final_observations_equal_a_twins():
    short, long, t = windows_with_and_without_a_time_out(partial(stepped_in_c, GO1), final_obs="all")
    for group in ("actor", "critic"):
        assert torch.equal(short["next_obs", group][::2, t], long["obs", group][::2, t + 1])


def test_step_graphs_change_no_batch_and_the_env_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr("mujoco_warp.step", None)
    batches = []
    for in_graphs in (False, True):
        with ic.launch(GO1, 4, env={"episode_length_s": 0.2}, physics="c") as env:
            graphs = in_graphs and ic.graph_step(env, "emulated")
            rows = ic.ResetDataset({"root_pose": [[0, 0, height, 1, 0, 0, 0] for height in (0.3, 0.4, 0.5)]})
            batches.append(ic.Collector(env, small_policy(env), 25, rows, final_obs="all").collect()["steps"])
        assert not {"step", "forward", "reset"} & vars(env.unwrapped.sim).keys()
    assert graphs.regions["rewards"].counts["replays"] > 15 and batches[0]["truncated"].sum() == 8
    assert_same(*(batch.to_dict() for batch in batches))


def test_the_life_of_a_run(tmp_path, capsys):
    starts, folder = tmp_path / "starts.npz", tmp_path / "run"
    np.savez(starts, root_pose=[[0, 0, 0.3, 1, 0, 0, 0], [0, 0, 0.3, 0, 1, 0, 0]])
    sizes = "num_envs=4", "num_steps_per_env=4", "iterations=1", "policy.hidden_dims=[8]", "env.episode_length_s=0.1"
    run("train", f"task={GO1}", "physics=c", *sizes, f"resets.path={starts}", f"run_dir={folder}")
    run("train", f"resume={folder}", "iterations=2")
    run("train", f"init_from={folder}", *sizes, f"run_dir={tmp_path / 'tuned'}")
    assert capsys.readouterr().out.count("physics=c, final_obs") == 3 and metrics(folder)[-1]["iteration"] == 2
    for command, *words in (["play", "episodes=1"], ["collect", "iterations=1"], ["export"]):
        run(command, f"run={folder}", *words)
    run("warmup", f"resume={folder}")
    tables = []
    for physics in ("c", "auto"):
        run("evaluate", f"run={folder}", f"physics={physics}", f"out={tmp_path / physics}.csv")
        with open(tmp_path / f"{physics}.csv") as file:
            tables.append(list(csv.DictReader(file)))
    assert [row["termination"] for row in tables[0]] == ["time_out", "fell_over"] and tables[0] != tables[1]
    assert float(tables[0][0]["episode_return"]) == pytest.approx(float(tables[1][0]["episode_return"]), abs=1e-3)
    assert main(["play", f"run={folder}", "device=cuda"]) == 2
    assert "physics=c runs on the CPU" in capsys.readouterr().err


NOTES_THE_ENGINE = """
import mujoco_warp
from mjlab.scripts.train import main

mujoco_warp.step = None
main()
"""


def test_mjlabs_own_script_gets_it_under_the_prefix(tmp_path):
    (tmp_path / "train.py").write_text(NOTES_THE_ENGINE)
    options = "--env.scene.num-envs 4 --agent.max-iterations 1 --agent.logger tensorboard --gpu-ids None"
    assert (prefixed(tmp_path, "physics=c", "train.py", CARTPOLE, *options.split()) / "model_0.pt").exists()


def test_the_walk_script_trains_scores_and_films(tmp_path):
    script = Path(__file__).parents[2] / "scripts/walk.py"
    words = "num_envs=8", "iterations=1", "env.episode_length_s=0.2", f"run_dir={tmp_path}"
    small = "env.viewer.width=32", "env.viewer.height=32", "env.decimation=100"
    done = subprocess.run([sys.executable, script, *words, *small], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Tracking error: " in done.stdout and RunFolder(tmp_path).read_config()["physics"] == "c"
    assert (tmp_path / "play.mp4").exists() != ("No video was written" in done.stdout)
