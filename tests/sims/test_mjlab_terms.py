"""A task's own terms beside our start states, final observations, validation, checkpoints and play."""

import dataclasses
from functools import partial
from pathlib import Path

import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv, mdp
from mjlab.envs.mdp.actions import JointEffortAction, JointEffortActionCfg
from mjlab.managers import CurriculumTermCfg, EventTermCfg, ObservationTermCfg, RewardTermCfg
from mjlab.managers.command_manager import CommandTerm, CommandTermCfg
from mjlab.tasks.registry import load_env_cfg
from mjlab.terrains import BoxFlatTerrainCfg, TerrainEntityCfg, TerrainGeneratorCfg
from support import assert_same, small_policy
from support.mjlab_tasks import CARTPOLE, GO1, build
from support.sims import a_time_out_on_every_step, added_host_reads, assert_wrapping_changes_no_trajectory, run

import isaac_collect as ic
from isaac_collect.run.folder import RunFolder

START = torch.tensor([0.7, 2.9])


def joints(env):
    return env.scene["cartpole"].data.joint_pos


class Nudge(JointEffortAction):
    """It moves a set point that starts where the cart is."""

    def reset(self, env_ids=None):
        super().reset(env_ids)
        self.set_point[env_ids] = self._entity.data.joint_pos[env_ids, :1]

    def process_actions(self, actions):
        self.set_point += 0.02 * actions
        super().process_actions(2 * (self.set_point - self._entity.data.joint_pos[:, :1]))


@dataclasses.dataclass(kw_only=True)
class NudgeCfg(JointEffortActionCfg):
    def build(self, env):
        term = Nudge(self, env)
        term.set_point = torch.zeros(env.num_envs, 1)
        return term


class Progress:
    def __init__(self, cfg, env):
        self.env, self.start = env, torch.zeros(env.num_envs, 2)

    def reset(self, env_ids=None):
        self.start[env_ids] = joints(self.env)[env_ids]

    def __call__(self, env):
        return (joints(env) - self.start).sum(1)


class MovingGoal(CommandTerm):
    """It starts at the joints, and moves on with each update, whichever envs that is for."""

    command = property(lambda self: self.goal)

    def _resample_command(self, env_ids):
        self.goal[env_ids] = joints(self._env)[env_ids]

    def _update_command(self, env_ids):
        self.goal += 0.01

    def _update_metrics(self):
        pass


@dataclasses.dataclass(kw_only=True)
class MovingGoalCfg(CommandTermCfg):
    def build(self, env):
        term = MovingGoal(self, env)
        term.goal = torch.zeros(env.num_envs, 2)
        return term


def terms_that_note_the_state(cfg):
    cfg.actions = {"effort": NudgeCfg(entity_name="cartpole", actuator_names=("slider",))}
    cfg.rewards["progress"] = RewardTermCfg(func=Progress, weight=3.0)
    cfg.commands = {"goal": MovingGoalCfg(resampling_time_range=(1e9, 1e9))}
    for group in cfg.observations.values():
        group.terms = group.terms | {"goal": ObservationTermCfg(mdp.generated_commands, {"command_name": "goal"})}


def to_the_start(env, env_ids, *_):
    position = START.expand(len(env_ids), 2)
    env.scene["cartpole"].write_joint_state_to_sim(position, torch.zeros_like(position), env_ids=env_ids)


@pytest.mark.parametrize("by", ["row", "apply"])
def test_a_row_acts_as_a_reset_event_that_sets_the_same_state(by):
    def steps(by):
        def configure(cfg):
            terms_that_note_the_state(cfg)
            cfg.episode_length_s = 0.2
            if by == "event":
                cfg.events["start"] = EventTermCfg(func=to_the_start, mode="reset")
            if by == "apply" or with_apply:  # `apply` may set commands, so those are drawn before it.
                cfg.commands = {}
                for group in cfg.observations.values():
                    del group.terms["goal"]

        rows = {"row": {"joint_position": START, "joint_velocity": [0.0, 0.0]}, "apply": {"label": [1.0]}}
        with build(CARTPOLE, configure) as env:
            ic.wrap(env, apply=to_the_start if by == "apply" else None)
            torch.manual_seed(3)
            collector = ic.Collector(env, lambda obs: obs[:, :1].sin(), 10, rows.get(by))
            return collector.collect()["steps"].select("obs", "reward", "action")

    with_apply = by == "apply"
    assert_same(steps(by), steps("event"))


def test_final_observations_tick_no_command_twice():
    assert_wrapping_changes_no_trajectory(partial(build, CARTPOLE, terms_that_note_the_state))


def test_the_default_stays_exact_when_a_time_out_pays():
    def with_a_bonus(cfg):
        cfg.scene.num_envs, cfg.episode_length_s = 32, 5.0
        cfg.rewards["bonus"] = RewardTermCfg(func=lambda env: env.termination_manager.time_outs.float(), weight=200.0)

    def time_outs(final_obs):
        with build(CARTPOLE, with_a_bonus) as env:
            collector = ic.Collector(env, small_policy(env), 24, final_obs=final_obs, stagger=True)
            steps = torch.cat([collector.collect()["steps"].clone() for _ in range(3)], 1)
        return steps[steps["truncated"]]

    default, exact = time_outs("auto"), time_outs("bootstrap")
    kept = default["valid"]
    assert kept.any() and not kept.all()
    torch.testing.assert_close(default["next_value"][kept], exact["next_value"][kept], atol=1e-4, rtol=0)


def test_on_go1_the_default_adds_no_host_read_per_step():
    reads, steps = added_host_reads(partial(build, GO1), "auto", a_time_out_on_every_step)
    assert steps["truncated"].any(0).all() and reads == 1


def test_training_keeps_every_terrain_and_validation_sees_several():
    def terrains(cfg):
        kinds = {str(share): BoxFlatTerrainCfg(proportion=share) for share in (0.5, 0.25, 0.2, 0.05)}
        generator = TerrainGeneratorCfg(size=(4.0, 4.0), num_rows=1, curriculum=True, sub_terrains=kinds)
        cfg.scene.terrain = TerrainEntityCfg(terrain_type="generator", terrain_generator=generator)
        cfg.scene.num_envs, cfg.episode_length_s = 64, 0.2

    with build(CARTPOLE, terrains) as env:
        held_out = ic.ResetDataset({"joint_position": START.repeat(8, 1)})
        collector = ic.Collector(env, small_policy(env), 5, validation=held_out)
        carts = collector.collect()["steps", "obs", "actor"][:, 0, 0]
        kinds = env.unwrapped.scene.terrain.terrain_types
        assert (carts != START[0]).all()
        assert set(kinds[collector.training_envs].tolist()) == {0, 1, 2, 3}
        assert len(set(kinds[collector.validation_episodes()["env"]].tolist())) >= 3


class Effort:
    def __init__(self, cfg, env):
        self.factor = 0

    def __call__(self, env):
        return -self.factor * env.action_manager.action[:, 0].square()


IN_A_GLOBAL = {"resets": 0}


def promote(env, env_ids):
    if not hasattr(env, "levels"):
        env.levels = torch.zeros(env.num_envs)
    env.levels[env_ids] += 1
    env.reward_manager.get_term_cfg("effort").func.factor += 1
    IN_A_GLOBAL["resets"] += 1


def test_a_resume_keeps_a_curriculum_on_the_env_and_on_a_term_and_names_one_in_a_global(tmp_path):
    def curriculum(cfg):
        cfg.episode_length_s = 0.2
        cfg.rewards["effort"] = RewardTermCfg(func=Effort, weight=1.0)
        cfg.curriculum = {"promote": CurriculumTermCfg(func=promote)}

    def reached(*words):
        with build(CARTPOLE, curriculum) as env:
            ic.train(*words, env=env)
            return env.unwrapped.levels.tolist(), env.unwrapped.reward_manager.get_term_cfg("effort").func.factor

    small = "num_steps_per_env=8", "policy.hidden_dims=[4]"
    reached(*small, "iterations=2", f"run_dir={tmp_path}/a")
    assert reached(f"resume={tmp_path}/a", "iterations=3") == reached(*small, "iterations=3", f"run_dir={tmp_path}/b")
    assert "IN_A_GLOBAL" in (tmp_path / "a/train.log").read_text()


def test_a_run_plays_that_changed_a_term_which_the_play_config_lacks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = "num_envs=4 num_steps_per_env=2 iterations=1 policy.hidden_dims=[8] env.episode_length_s=0.1 physics=c"
    run("train", f"task={GO1}", *small.split(), "env.events.push_robot.interval_range_s=[2.0,4.0]", "run_dir=a")
    run("play", "run=a", "episodes=1", "num_envs=1")
    with pytest.raises(AssertionError):
        run("play", "run=a", "env.events.push_robot.interval_range_s=[1.0,4.0]")  # Typed here, it must be used.


def cartpole(num_envs, device):
    cfg = load_env_cfg(CARTPOLE)
    cfg.scene.num_envs = num_envs
    return ManagerBasedRlEnv(cfg, device=device)


def test_sac_takes_the_simulators_preset_also_from_a_factory(tmp_path):
    small = "num_envs=2", "iterations=1", "sac.num_warmup_transitions=500", "sac.replay_buffer_capacity=1000"
    folder = ic.train(f"task={Path(__file__).stem}:cartpole", "algorithm=sac", *small, f"run_dir={tmp_path}/a")
    assert RunFolder(folder).read_config()["sac"]["preset"] == "flash_sac"
