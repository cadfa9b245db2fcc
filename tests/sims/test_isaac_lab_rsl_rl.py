"""Isaac Lab's own scripts, wrapper, model classes and mirror functions for rsl_rl."""

import pytest
import torch
from isaaclab_rl.rsl_rl import RslRlVecEnvWrapper
from support import small_policy
from support.isaac_lab import DIRECT, MANAGED, agent_of, build
from support.sims import (
    assert_a_custom_config_runs,
    assert_another_trainer_gets_graphs_and_starts,
)
from tensordict import TensorDict

import isaac_collect as ic
import isaac_collect.rsl_rl
from isaac_collect.run.tasks.simulators import IsaacLabLoader

# These robots' assets cannot be had offline. The shapes are those that the tasks' observation terms give.
KUKA = {"policy": [170], "proprio": [465], "perception": [960], "base_image": [3, 64, 64]}, 23
SHAPES = {
    "Isaac-Lift-KukaAllegro-Camera": KUKA,
    "Isaac-Reorient-KukaAllegro-Camera": KUKA,
    "IsaacContrib-Keyboard-SO101": ({"policy": [1080], "proprio": [18], "perception": [324]}, 6),
    "IsaacContrib-UR10-Particle-Push": ({"policy": [29], "heightmap": [3, 50, 86], "critic": [11]}, 6),
}


class StandIn:
    """A VecEnv with a task's shapes."""

    cfg, max_episode_length = {}, 100

    def __init__(self, num_envs, device, like):
        (self.shapes, self.num_actions), self.num_envs, self.device, self.unwrapped = (
            SHAPES[like],
            num_envs,
            device,
            self,
        )
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)

    def get_observations(self):
        return TensorDict(
            {name: torch.rand(self.num_envs, *shape) for name, shape in self.shapes.items()}, [self.num_envs]
        )

    def step(self, action):
        return self.get_observations(), action[:, 0], torch.rand(self.num_envs) < 0.1, {}


def words_for(task, folder):
    """The agent config goes through a file, as Isaac Lab's script writes it."""
    from isaaclab.utils.io import dump_yaml

    dump_yaml(str(folder / "agent.yaml"), agent_of(task))
    return f"task={__name__}:StandIn", f"env.like={task}", f"agent={folder / 'agent.yaml'}"


@pytest.mark.parametrize("task", SHAPES)
def test_a_config_with_classes_of_its_own_runs(task, tmp_path):
    assert_a_custom_config_runs(agent_of(task), StandIn(2, "cpu", task), words_for(task, tmp_path), tmp_path)


def test_nan_in_kukas_depth_image_is_legal_and_a_shared_encoder_trains_under_the_prefix():
    for task in ("Isaac-Lift-KukaAllegro-Camera", "IsaacContrib-Keyboard-SO101"):
        env = StandIn(4, "cpu", task)
        env.get_observations = lambda env=env: StandIn.get_observations(env).apply(
            lambda x: x.masked_fill(x > 0.9, torch.nan) if x.dim() == 4 else x
        )
        runner = isaac_collect.rsl_rl.OnPolicyRunner(env, agent_of(task) | {"num_steps_per_env": 2}, None, "cpu")
        runner.learn(1)
        trainer = runner._isaac_collect.training.trainer
        assert trainer.collector.guard.dropped_steps == 0 and trainer.algorithm.state_dict()["optimizer"]["step"] >= 20


def test_the_multi_agent_config_converts():
    assert IsaacLabLoader("Isaac-Shadow-Handover-Direct").agent_defaults(None, {})["policy"]["actor"]["hidden_dims"]


def test_isaac_labs_wrapper_is_stepped_and_gives_final_observations_and_extras():
    def short(cfg):
        cfg.episode_length_s = 0.1

    batches, calls = [], []
    for wrapped in (False, True):
        with build(DIRECT, short) as env:
            raw = env.unwrapped
            env.close()
            observe = raw._get_observations
            raw._get_observations = lambda raw=raw, observe=observe: (
                obs := observe(),
                raw.extras.update(doubled=2 * obs["policy"]),
            )[0]
            outer = RslRlVecEnvWrapper(raw) if wrapped else raw
            if wrapped:
                outer.step = lambda action, step=outer.step: (calls.append(1), step(action))[1]
            ic.wrap(outer, extras=["doubled"])
            collector = ic.Collector(outer, small_policy(outer), 8, final_obs="all")
            torch.manual_seed(3)
            batches.append(collector.collect()["steps"].clone())
    assert len(calls) == 8 and batches[0]["truncated"].any() and (batches[0] == batches[1]).all()
    assert torch.equal(batches[1]["obs", "doubled"], 2 * batches[1]["obs", "policy"])


@pytest.mark.parametrize(
    ("library", "words"),
    [("rl_games", ["agent.params.config.minibatch_size=64", "agent.params.config.device=cpu"]), ("skrl", [])],
)
def test_its_scripts_for_other_trainers_get_step_graphs_and_start_states(library, words, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # rl_games compiles its model, which takes a minute.
    script = f"isaaclab train --rl_library {library} --task {MANAGED} --num_envs 8 --max_iterations 2 --device cpu"
    assert_another_trainer_gets_graphs_and_starts(
        tmp_path, "robot", *script.split(), "env.episode_length_s=0.05", *words
    )
