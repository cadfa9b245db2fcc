"""Isaac Lab's own scripts, wrapper, model classes and mirror functions for rsl_rl."""

import copy
import importlib.metadata
from types import SimpleNamespace

import pytest
import torch
from isaaclab.utils import class_to_dict
from isaaclab_rl.rsl_rl import RslRlVecEnvWrapper, handle_deprecated_rsl_rl_cfg
from isaaclab_tasks.utils import resolve_task_config
from rsl_rl.runners import OnPolicyRunner
from sim_support import (
    assert_a_custom_config_runs,
    assert_another_trainer_gets_graphs_and_starts,
    metrics,
    prefixed,
    run,
)
from support import small_policy
from tensordict import TensorDict
from test_isaac_lab import DIRECT, MANAGED, build

import isaac_collect as ic
import isaac_collect.rsl_rl
from isaac_collect.run.simulators import IsaacLabLoader

# These robots' assets cannot be had offline. The shapes are those that the tasks' observation terms give.
KUKA = {"policy": [170], "proprio": [465], "perception": [960], "base_image": [3, 64, 64]}, 23
SHAPES = {
    "Isaac-Lift-KukaAllegro-Camera": KUKA,
    "Isaac-Reorient-KukaAllegro-Camera": KUKA,
    "IsaacContrib-Keyboard-SO101": ({"policy": [1080], "proprio": [18], "perception": [324]}, 6),
    "IsaacContrib-UR10-Particle-Push": ({"policy": [29], "heightmap": [3, 50, 86], "critic": [11]}, 6),
    "Isaac-Velocity-Flat-AnymalD": ({"policy": [48]}, 12),
    "Isaac-Velocity-Rough-AnymalD": ({"policy": [235]}, 12),
}


class StandIn:
    """A VecEnv with a task's shapes, and with what ANYmal's mirror function asks of its env."""

    cfg, max_episode_length = {}, 100

    def __init__(self, num_envs, device, like):
        (self.shapes, self.num_actions), self.num_envs, self.device, self.unwrapped = (
            SHAPES[like],
            num_envs,
            device,
            self,
        )
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        joints = [f"{leg}_{joint}" for joint in ("HAA", "HFE", "KFE") for leg in ("LF", "LH", "RF", "RH")]
        self.scene = {"robot": SimpleNamespace(joint_names=joints)}
        self.observation_manager = SimpleNamespace(active_terms={"policy": ["height_scan"] * ("Rough" in like)})

    def get_observations(self):
        return TensorDict(
            {name: torch.rand(self.num_envs, *shape) for name, shape in self.shapes.items()}, [self.num_envs]
        )

    def step(self, action):
        return self.get_observations(), action[:, 0], torch.rand(self.num_envs) < 0.1, {}


def agent_of(task, entry="rsl_rl_cfg_entry_point"):
    config = copy.deepcopy(resolve_task_config(task, entry, overrides=[])[1])  # The next call changes it.
    return class_to_dict(handle_deprecated_rsl_rl_cfg(config, importlib.metadata.version("rsl-rl-lib")))


def words_for(task, folder, entry="rsl_rl_cfg_entry_point"):
    """The agent config goes through a file, as Isaac Lab's script writes it."""
    from isaaclab.utils.io import dump_yaml

    dump_yaml(str(folder / "agent.yaml"), agent_of(task, entry))
    return f"task={__name__}:StandIn", f"env.like={task}", f"agent={folder / 'agent.yaml'}"


@pytest.mark.parametrize("task", list(SHAPES)[:4])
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


@pytest.mark.parametrize(
    ("task", "policy"), [("Isaac-Velocity-Flat-AnymalD", "lstm"), ("Isaac-Velocity-Rough-AnymalD", "mlp")]
)
def test_anymals_mirror_function_runs_in_its_config(task, policy, tmp_path):
    words = words_for(task, tmp_path, "rsl_rl_with_symmetry_cfg_entry_point")
    words += "num_envs=8", "num_steps_per_env=4", "iterations=2", "final_obs=early", f"policy={policy}"
    loss = "ppo.symmetry_cfg.use_mirror_loss=true", "ppo.symmetry_cfg.mirror_loss_coeff=200", "execution=emulated"
    run("train", *words, f"run_dir={tmp_path / 'augmented'}")
    run("train", *words, *loss, f"run_dir={tmp_path / 'with_loss'}")
    without, with_loss = (metrics(tmp_path / name)[-1]["symmetry_loss"] for name in ("augmented", "with_loss"))
    assert with_loss < without / 2


def test_anymals_distillation_config_takes_a_teacher_from_its_ppo_config(tmp_path):
    task, sizes = "Isaac-Velocity-Flat-AnymalD", ("num_envs=4", "num_steps_per_env=15", "iterations=1", "final_obs=off")
    run("train", *words_for(task, tmp_path), *sizes, f"run_dir={tmp_path / 'teacher'}")
    words = words_for(task, tmp_path, "rsl_rl_distillation_recurrent_cfg_entry_point")
    run("train", *words, *sizes, f"teacher={tmp_path / 'teacher'}", f"run_dir={tmp_path / 'student'}")
    assert (
        ic.load_policy(tmp_path / "student").actor.recurrent and metrics(tmp_path / "student")[0]["behavior_loss"] > 0
    )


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


def test_isaac_labs_own_script_trains_under_the_prefix_and_stock_rsl_rl_plays_it(tmp_path):
    (tmp_path / "starts.csv").write_text("cart,pole\n0.5,0.1\n-0.5,0.2\n")
    ours = "resets.path=starts.csv", "resets.fields={joint_position:[cart,pole]}"
    script = f"isaaclab train --rl_library rsl_rl --task {MANAGED} --num_envs 8 --max_iterations 2 --device cpu"
    logs = prefixed(tmp_path, *ours, *script.split(), "agent.device=cpu")
    words = f"agent={logs / 'params/agent.yaml'}", f"init_from={logs / 'model_1.pt'}", "iterations=0", "num_envs=8"
    run("train", f"task={MANAGED}", *words, f"run_dir={tmp_path / 'run'}")
    with build(MANAGED) as env:
        env.close()
        runner = OnPolicyRunner(RslRlVecEnvWrapper(env.unwrapped), agent_of(MANAGED), None, "cpu")
        runner.load(str(logs / "model_1.pt"))
        obs = runner.env.get_observations()
    torch.testing.assert_close(
        runner.get_inference_policy()(obs), ic.load_policy(tmp_path / "run").actor.step(obs, None)[0]
    )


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
