"""Isaac Lab's configs for rl_games and skrl. The PhysX tasks cannot run here, so stand-ins have their shapes."""

import importlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import isaaclab_tasks
import pytest
import torch
from gymnasium.spaces import Box
from isaaclab_tasks.utils import load_cfg_from_registry, resolve_task_config
from support.rl_games_peer import assert_an_update_equals_rl_games
from support.sims import build_from, metrics, run

import isaac_collect as ic
from isaac_collect.interop.agent_file import convert_any, read_agent_file
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.tasks.simulators import IsaacLabLoader

TASKS = Path(isaaclab_tasks.__file__).parent
RECURRENT = [
    name for name in gym.registry if name.endswith("-Direct") and name.split("-")[1] in ("Factory", "Forge", "AutoMate")
]
WITH_AMP = [name for name in gym.registry if "-AMP-" in name]


def file_of(task):
    entries = gym.spec(task).kwargs
    package, name = (entries.get("rl_games_cfg_entry_point") or entries["skrl_amp_cfg_entry_point"]).split(":")
    return Path(importlib.import_module(package).__file__).parent / name


def widths_of(task):
    """As the tasks' constructors work them out."""
    config = load_cfg_from_registry(task, "env_cfg_entry_point")
    if task in WITH_AMP:
        return {"policy": config.observation_space}, config.action_space
    module = importlib.import_module(type(config).__module__)
    last_action = 0 if "AutoMate" in task else config.action_space
    sizes = {"policy": (module.OBS_DIM_CFG, config.obs_order), "critic": (module.STATE_DIM_CFG, config.state_order)}
    return {
        name: sum(dims[x] for x in order) + last_action for name, (dims, order) in sizes.items()
    }, config.action_space


class StandIn:
    """For AMP, the reference motions come from the task's own code and files."""

    def __init__(self, num_envs, device, like):
        (self.widths, actions), self.num_envs, self.device = widths_of(like), num_envs, device
        self.single_action_space, self.amp_observation_size = Box(-1, 1, (actions,)), 0
        if like in WITH_AMP:
            module = importlib.import_module("isaaclab_tasks.contrib.humanoid_amp.humanoid_amp_env")
            self.cfg = config = load_cfg_from_registry(like, "env_cfg_entry_point")
            self.amp_observation_size = config.num_amp_observations * config.amp_observation_space
            loader = module.MotionLoader(config.motion_file, device)
            task = SimpleNamespace(
                cfg=config,
                amp_observation_size=self.amp_observation_size,
                _motion_loader=loader,
                motion_dof_indexes=list(range(actions)),
                motion_ref_body_index=loader.get_body_index([config.reference_body])[0],
                motion_key_body_indexes=loader.get_body_index(["right_hand", "left_hand", "right_foot", "left_foot"]),
            )
            self.collect_reference_motions = lambda count: module.HumanoidAmpEnv.collect_reference_motions(task, count)

    def reset(self):
        obs = {name: torch.rand(self.num_envs, width) for name, width in self.widths.items()}
        return obs, {"amp_obs": torch.rand(self.num_envs, self.amp_observation_size)}

    def step(self, action):
        (obs, extras), ends = self.reset(), torch.rand(self.num_envs) < 0.05
        return obs, action[:, 0], ends, torch.zeros_like(ends), extras


def test_every_rl_games_config_converts():
    outcomes = Counter()
    for path in TASKS.rglob("rl_games*.yaml"):
        build_from(convert_any(read_agent_file(str(path)), {"num_envs": 4096, "device": "cuda:0"}))
        outcomes["converted"] += 1
    assert outcomes == {"converted": 34}


def test_a_task_without_an_rsl_rl_config_takes_the_other_librarys():
    user = {"device": "cpu"}
    settings = {task: IsaacLabLoader(task).agent_defaults(None, user) for task in (*RECURRENT, *WITH_AMP)}
    assert len(settings) == 11 and all(settings[task]["policy"]["rnn"] == "lstm" for task in RECURRENT)
    assert all(settings[task]["amp"]["task_reward_scale"] == 0 for task in WITH_AMP)
    assert settings[WITH_AMP[0]]["agent"] == "skrl_amp_cfg_entry_point"  # so that fine-tuning keeps it
    own = IsaacLabLoader(RECURRENT[0]).agent_defaults(None, user | {"policy": {"critic": {"hidden_dims": [8]}}})
    assert own["ppo"] == settings[RECURRENT[0]]["ppo"]


def test_the_losses_equal_rl_games_under_factorys_config(tmp_path):
    """With fewer envs, a narrower LSTM and a shorter rollout, to be quick."""
    config = read_agent_file(str(TASKS / "contrib/factory/agents/rl_games_ppo_cfg.yaml"))
    own = config["params"]["config"]
    own |= {"horizon_length": 32, "seq_length": 32, "minibatch_size": 64, "mixed_precision": False}
    own["central_value_config"]["minibatch_size"] = 64
    for network in (config["params"]["network"], own["central_value_config"]["network"]):
        network["rnn"]["units"] = 32
    assert_an_update_equals_rl_games(config, 4, tmp_path)


@pytest.mark.parametrize(
    "task", [pytest.param(x, marks=[pytest.mark.slow] * ("Forge" in x)) for x in (*RECURRENT, *WITH_AMP)]
)
def test_the_networks_of_a_physx_task_are_captured_at_their_real_size(task, tmp_path, capsys):
    first_like_it = next(
        x for x in (*RECURRENT, *WITH_AMP) if (file_of(x), widths_of(x)) == (file_of(task), widths_of(task))
    )
    if task != first_like_it:
        pytest.skip(f"It has the config and the shapes of {first_like_it}.")
    words = (
        f"task={__name__}:StandIn",
        f"env.like={task}",
        f"agent={file_of(task)}",
        "num_envs=2",
        "num_steps_per_env=2",
    )
    if task not in WITH_AMP:
        run("warmup", *words)
        assert "Every graph was captured" in capsys.readouterr().out
        return
    sizes = "amp.num_reference_rows=500", "amp.replay_buffer_capacity=100", "iterations=1", "execution=emulated"
    run("train", *words, *sizes, f"run_dir={tmp_path}")
    assert metrics(tmp_path)[0]["amp/reference_logit"] > metrics(tmp_path)[0]["amp/policy_logit"]


def test_the_wheels_motion_files_load_through_the_readers():
    env = StandIn(2, "cpu", WITH_AMP[0])
    env.widths["joints"] = 56
    fake = ic.Collector(env, policy := ic.ActorCritic(env, [4]), 2).fake_tensordict()
    files = sorted((TASKS / "contrib/humanoid_amp/motions").glob("*.npz"))
    settings = {"motions": files, "obs_group": "joints", "hidden_dims": [4], "replay_buffer_capacity": 9}
    amp = ic.AMP(policy, fake, fields=["dof_positions", "dof_velocities"], **settings)
    assert len(files) == 3 and amp.reference.shape[1] == 112
    torch.testing.assert_close(amp.reference[0, 56:], amp.reference[1, :56])
    with pytest.raises(ic.UsageError, match=r"dof_positions \(28\), body_positions \(45\) are 73 wide"):
        ic.AMP(policy, fake, fields=["dof_positions", "body_positions"], **settings)


def test_cartpole_trains_under_its_rl_games_config(tmp_path):
    words = "task=Isaac-Cartpole", "agent=rl_games_cfg_entry_point", "num_envs=8", "iterations=2"
    run("train", *words, f"run_dir={tmp_path}")
    theirs, config = (
        resolve_task_config("Isaac-Cartpole", "rl_games_cfg_entry_point", overrides=[])[1],
        RunFolder(tmp_path),
    )
    assert config.read_config()["ppo"]["num_learning_epochs"] == theirs["params"]["config"]["mini_epochs"]
    assert "epoch_kl" in metrics(tmp_path)[-1]
