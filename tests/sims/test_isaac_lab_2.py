"""Isaac Lab 2.3's real wheel: its launcher, registry and configs. Its envs need Isaac Sim, which is stubbed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from isaac_collect.run.folder import RunFolder

ROOT = Path(__file__).parents[2]
WHEEL = ROOT / ".venv-isaaclab2"
# The real cartpole's configs, around an env that needs no Isaac Sim
STAND_IN = """
import gymnasium
from support import ScriptedEnv

def make(name, cfg):
    env = ScriptedEnv.random(cfg.scene.num_envs)
    env.unwrapped, env.close = env, lambda: None
    return env

gymnasium.make = make
"""


def command(folder, *words, **environment):
    assert (WHEEL / "isaaclab").is_dir(), "Run these with `make test-isaac-lab-2`."
    (folder / "stand_in.py").write_text(STAND_IN)
    environment = os.environ | {"PYTHONPATH": f"{WHEEL}:{ROOT / 'tests'}"} | environment
    script = Path(__file__).with_name("without_isaac_sim.py")
    result = subprocess.run(
        [sys.executable, script, *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.stderr.count("Kit started") == 1, result.stderr
    return result


def test_a_task_starts_with_its_agent_config_and_kit_closes_last(tmp_path):
    words = "task=Isaac-Cartpole-v0", "imports=stand_in", "num_envs=4", "iterations=2", "stagger=false", "run_dir=a"
    result = command(tmp_path, "train", *words)
    assert result.returncode == 0, result.stderr
    assert result.stdout.index("Finished 2 iterations") < result.stdout.index("Kit closed")
    config = RunFolder(tmp_path / "a").read_config()
    assert config["num_steps_per_env"] == 16 and config["policy"]["actor"]["hidden_dims"] == [32, 32]


def test_an_error_keeps_its_message_and_its_status(tmp_path):
    result = command(tmp_path, "train", "task=Isaac-Cartpole-v0", "env.episode_lenght_s=1")
    assert result.returncode == 2 and "env.episode_length_s" in result.stderr


@pytest.mark.parametrize(("visible", "gpu"), [(4, 3), (1, 0)], ids=["torchrun", "one GPU for each rank"])
def test_the_launcher_is_told_the_ranks_gpu(visible, gpu, tmp_path):
    result = command(tmp_path, "tasks", PRETEND_GPUS=str(visible), WORLD_SIZE="4", LOCAL_RANK="3", RANK="3")
    started = json.loads(re.search("Kit started with (.*)", result.stderr)[1])
    assert (started["active_gpu"], started["physics_gpu"], started["multi_gpu"]) == (gpu, gpu, False)
    assert result.returncode == 0 and "Isaac-Cartpole-v0" in result.stdout
