"""Forks, other versions and vendored copies of rsl_rl, each in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rsl_rl
import torch
from manual import MY_TRAIN
from support import TESTS, assert_same

from isaac_collect.rsl_rl.stock import RELEASES, digest_of

INSTALLED = TESTS.parent / ".venv/rsl_rl"
SCRIPT = """
import sys, torch
from tensordict import TensorDict
from {package}.runners import OnPolicyRunner

class Env:
    num_envs, num_actions, device, max_episode_length, cfg = 8, 2, "cpu", 9, {{}}
    episode_length_buf = torch.zeros(8, dtype=torch.long)

    def get_observations(self):
        x = torch.randn(8, 3)
        return (x, {{"observations": {{}}}}) if {major} == 2 else TensorDict(policy=x, batch_size=[8])

    def step(self, action):
        obs = self.get_observations()
        return obs[0] if {major} == 2 else obs, -action.square().sum(1), torch.rand(8) < 0.2, {{"observations": {{}}}}

model = {{"class_name": "MLPModel", "hidden_dims": [8]}}
noise = {{"stochastic": True}} if {major} == 4 else {{"distribution_cfg": {{"class_name": "GaussianDistribution"}}}}
config = {{
    "num_steps_per_env": 4, "save_interval": 9, "empirical_normalization": True,
    "algorithm": {{"class_name": "PPO"}}, "obs_groups": {{"actor": ["policy"], "critic": ["policy"]}},
    "policy": {{"class_name": "ActorCritic"}}, "actor": model | noise, "critic": dict(model),
}}
torch.manual_seed(3)
OnPolicyRunner(Env(), config, sys.argv[1], "cpu").learn(2, init_at_random_ep_len=True)
"""


def copy_of_rsl_rl(folder, name="rsl_rl"):
    shutil.copytree(Path(rsl_rl.__file__).parent, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (folder / name).rglob("*.py"):
        path.write_text(path.read_text().replace("rsl_rl", name))
    return folder / name


def started(folder, path, *words, package="rsl_rl", major=6, logs="logs"):
    (folder / "train.py").write_text(SCRIPT.format(package=package, major=major))
    command = [sys.executable, *words, "train.py", logs]
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


def test_a_release_is_known_by_its_source_whatever_its_line_ends(tmp_path):
    package = copy_of_rsl_rl(tmp_path)
    ppo = package / "algorithms/ppo.py"
    ppo.write_bytes(ppo.read_bytes().replace(b"\n", b"\r\n"))
    assert RELEASES[digest_of(package)] == "6.1.0"
    ppo.write_text(ppo.read_text().replace("1e-8", "1e-7"))
    assert digest_of(package) not in RELEASES


@pytest.mark.slow
@pytest.mark.parametrize("version", ["fork", "2.3.3", "4.0.1"])
def test_a_fork_or_another_version_trains_as_without_us(version, tmp_path):
    path, major = (tmp_path, 6) if version == "fork" else (INSTALLED / version, int(version[0]))
    if version == "fork":
        ppo = copy_of_rsl_rl(tmp_path) / "algorithms/ppo.py"
        ppo.write_text(ppo.read_text().replace("loss = surrogate_loss +", "loss = 3 * surrogate_loss +"))
    plain = started(tmp_path, path, major=major, logs="plain")
    done = started(tmp_path, path, "-m", "isaac_collect.rsl_rl", major=major)
    assert plain.returncode == done.returncode == 0, plain.stderr + done.stderr
    assert "to rsl_rl, since the source in" in done.stdout and "isaac_collect" not in done.stderr
    saved = [torch.load(tmp_path / logs / "model_1.pt") for logs in ("plain", "logs")]
    assert_same(*({name: x for name, x in each.items() if name.endswith("state_dict")} for each in saved))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [("final_obs=early", "without a runner of the package rsl_rl"), ("step_graphs=true", "would have no effect")],
)
def test_under_a_vendored_copy_an_idle_setting_stops_the_first_update(setting, message, tmp_path):
    copy_of_rsl_rl(tmp_path, "lab_rl")
    done = started(tmp_path, tmp_path, "-m", "isaac_collect.rsl_rl", setting, package="lab_rl")
    assert done.returncode and message in done.stderr and "Learning iteration" not in done.stdout


@pytest.mark.slow
def test_the_prefix_finds_a_module_in_the_current_folder(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "lab.py").write_text("import isaac_collect as ic\nclass Lab(ic.PPO): pass\n")
    (tmp_path / "scripts/train.py").write_text(MY_TRAIN)
    command = [Path(sys.executable).with_name("isaac-collect"), "run", "learn=ours", "algorithm=lab:Lab"]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run([*command, "scripts/train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
