"""What users add to an Isaac Lab task: wrappers, and curriculum functions."""

import gymnasium as gym
import pytest
import torch
from isaaclab.managers import CurriculumTermCfg
from manual import pages_for, run_the_commands
from support import small_policy
from support.isaac_lab import DIRECT, MANAGED, build
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.run.folder import RunFolder


class Pays(gym.Wrapper):
    steps = 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        return obs, torch.full_like(reward, self.steps), *rest


class Blind(gym.ObservationWrapper):
    def observation(self, obs):
        return {"policy": torch.full_like(obs["policy"], 0.5)}


def short(cfg):
    cfg.episode_length_s = 0.1


def test_a_wrapper_is_stepped_and_saved_also_around_an_env_that_was_wrapped_before():
    with build(DIRECT, short) as env:
        first, second = (ic.Collector(Pays(env.unwrapped), small_policy(env), 8) for _ in range(2))
        assert first.collect()["steps", "reward"][0].tolist() == list(range(1, 9))
        second.load_state_dict(first.state_dict())
        steps = second.collect()["steps"]
    assert steps["reward"][0, 0] == 9 and (steps["truncated"] & steps["valid"]).any()


def test_no_final_observation_bypasses_a_wrapper_that_edits_observations():
    with build(DIRECT, short) as env:
        blind = Blind(env.unwrapped)
        with pytest.raises(ic.UsageError, match="Blind edits observations"):
            ic.Collector(blind, small_policy(blind), 8, final_obs="all")
        with pytest.warns(UserWarning, match="Blind edits observations"):
            steps = ic.Collector(blind, small_policy(blind), 8).collect()["steps"]
    learned = steps[steps["valid"] & ~steps["terminated"]]
    torch.testing.assert_close(learned["next_value"], learned["value"])


def widen(env, env_ids):
    params = env.event_manager.get_term_cfg("reset_pole_position").params
    params["position_range"] = (params["position_range"][0], params["position_range"][1] + 0.001)
    return params["position_range"][1]


def test_a_curriculum_function_goes_on_from_what_it_has_set():
    def configure(cfg):
        cfg.episode_length_s, cfg.curriculum = 0.05, {"widen": CurriculumTermCfg(func=widen)}

    state, levels = None, []
    for _ in range(2):
        with build(MANAGED, configure) as env:
            collector = ic.Collector(env, small_policy(env), 9)
            if state:
                collector.load_state_dict(state)
            collector.collect()
            state = collector.state_dict()
            levels.append(env.log.means()["Curriculum/widen"])
    assert levels[1] - levels[0] == pytest.approx(0.003, abs=1e-5)


def test_sac_has_flash_sacs_settings_and_can_find_bounds_in_the_carts_effort_limit(tmp_path):
    words = "algorithm=sac", "num_envs=8", "iterations=2", "policy.hidden_dims=[8]", "sac.batch_size=8"
    sizes = "sac.num_warmup_transitions=70", "sac.replay_buffer_capacity=999", "env.episode_length_s=0.1"
    run("train", f"task={MANAGED}", *words, *sizes, "env.actions.joint_effort.scale=80", f"run_dir={tmp_path}")
    config = RunFolder(tmp_path).read_config()
    assert config["policy"]["action_range"] == [[-1.0], [1.0]] and config["final_obs"] == "all"
    assert (config["sac"]["preset"], config["sac"]["gamma"]) == ("flash_sac", 0.99)
    assert metrics(tmp_path)[-1]["critic_loss"] > 0
    with ic.launch(MANAGED, 2, "cpu", env={"actions": {"joint_effort": {"scale": 80}}}) as env:
        policy = ic.ActorCritic(env, (4,), distribution="squashed", action_range="joint_limits")
        assert policy.actor.distribution.bounds() == (-5, 5)  # 400 N over the scale
        own = "algorithm=sac", "iterations=1", "sac.replay_buffer_capacity=999", "sac.num_warmup_transitions=9"
        folder = ic.train(*own, "sac.num_updates=1", "sac.batch_size=4", f"run_dir={tmp_path / 'built'}", env=env)
    assert RunFolder(folder).read_config()["sac"]["gamma"] == 0.99


@pytest.mark.parametrize("page", pages_for("isaaclab"), ids=lambda page: page.name)
def test_the_manuals_commands_run(page, tmp_path, monkeypatch):
    run_the_commands(page, "isaaclab", tmp_path, monkeypatch)


def test_reward_groups_hold_the_terms_of_the_reward_manager():
    with build(MANAGED) as env:
        with pytest.raises(ic.UsageError, match="pole_vel.* are in no group"):
            ic.wrap(env, reward_groups={"alive": ["alive"]})
        others = [name for name in env.unwrapped.reward_manager.active_terms if name != "alive"]
        ic.wrap(env, reward_groups={"alive": ["alive"], "others": others})
        steps = ic.Collector(env, small_policy(env), 6).collect()["steps"]
    groups = steps["obs", "reward_groups"][:, 1:]
    torch.testing.assert_close(groups["alive"], env.step_dt * ~steps["terminated"][:, :-1])
    torch.testing.assert_close(groups["alive"] + groups["others"], steps["reward"][:, :-1])
