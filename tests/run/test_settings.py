"""One line makes a setting, and one class makes an algorithm."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from support import TESTS, small_policy
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.envs.builtin import Cartpole
from isaac_collect.policy.actor_critic import run_settings
from isaac_collect.run.config.policy import PolicyConfig
from isaac_collect.run.folder import RunFolder
from isaac_collect.utils.settings import POSITIVE, build, defaults_of

NEW_SETTING = '    notes: str | None = setting(None, "A file of notes.", kind=Kind.PATH, fixed=True)\n'
USES_IT = """
import isaac_collect as ic, manual
from isaac_collect.cli.main import main
main(["train", "--help"])
print(manual.settings_list("run"))
ic.train("num_envs=4", "iterations=1", "device=cpu", "notes=my [1], ${x}.txt", "run_dir=a")
main(["train", "resume=a", "notes=other.txt"])
"""


@pytest.mark.slow
def test_one_line_in_one_file_adds_a_setting():
    for name in ("isaac_collect", "configs"):
        shutil.copytree(TESTS.parent / name, name)
    config = Path("isaac_collect/run/config/schema.py")
    config.write_text(config.read_text().replace("    profile: bool", f"{NEW_SETTING}    profile: bool"))
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run([sys.executable, "-c", USES_IT], env=environment, capture_output=True, text=True)
    assert "  notes=null  # A file of notes." in done.stdout
    assert "- `notes=null` A file of notes." in done.stdout
    assert RunFolder("a").read_config()["notes"] == str(Path("my [1], ${x}.txt").absolute())
    assert "notes is fixed once a run has begun" in done.stderr


@pytest.fixture
def ddpg(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "scripts")
    return "algorithm=ddpg:DDPG", "device=cpu"


def test_an_outside_algorithm_brings_its_settings_its_defaults_and_its_needs(ddpg):
    run("train", *ddpg, "ddpg.tau=0.3", "ddpg.num_updates=1", "num_envs=5", "iterations=2", "run_dir=a")
    config = RunFolder("a").read_config()
    assert (config["ddpg"]["tau"], config["ddpg"]["gamma"]) == (0.3, 0.98)
    assert (config["num_envs"], config["num_steps_per_env"], config["policy"]["hidden_dims"]) == (5, 8, [64, 64])
    assert config["final_obs"] == "all" and ic.load_policy("a").critic is None
    run("train", "resume=a", "iterations=3")
    run("train", "init_from=a", "iterations=1", "run_dir=b")
    assert RunFolder("b").read_config()["ddpg"] == config["ddpg"]


@pytest.mark.parametrize(
    ("arg", "message"),
    [
        ("ddpg.tau=3", "tau=3 is not valid"),
        ("ddpg.gama=0.9", "Did you mean 'ddpg.gamma'"),
        ("policy.critic={hidden_dims:[3]}", "does not use the policy's critic"),
        ("teacher=x", "has no teacher"),
    ],
)
def test_its_bad_settings_are_refused_before_a_folder_is_made(ddpg, arg, message, capsys):
    assert main(["train", *ddpg, arg, "run_dir=a"]) == 2
    assert message in capsys.readouterr().err and not Path("a").exists()


@pytest.mark.slow
@pytest.mark.long
def test_it_learns_to_swing_a_pendulum_up(ddpg):
    run("train", *ddpg, "task=Pendulum-v1", "run_dir=a")
    returns = [line["episode_return"] for line in metrics(Path("a")) if line["episode_return"]]
    assert returns[0] < -1000 and returns[-1] > -600


class Patient(ic.PPO):
    @dataclass(frozen=True, kw_only=True)
    class Config(ic.PPO.Config):
        gamma: float = 0.37
        shaping: str | None = ic.setting(None, code=True)

    def prepare(self, batch):
        return super().prepare(batch) | {"gamma": torch.full((), self.config.gamma)}


def test_a_subclass_extends_the_config_of_ours_and_the_user_still_wins(capsys):
    args = *TINY, "task=test_settings:Timed", "algorithm=test_settings:Patient", "iterations=1"
    run("train", *args, "run_dir=a")
    run("train", *args, "ppo.gamma=0.61", "run_dir=b")
    assert [metrics(Path(name))[0]["gamma"] for name in "ab"] == pytest.approx([0.37, 0.61])
    folder = RunFolder("a")
    folder.write_config(folder.read_config() | {"patient": {"shaping": "os:system"}})
    assert main(["train", "resume=a", "iterations=2"]) == 2
    assert "standard library" in capsys.readouterr().err


class Timed(Cartpole):
    step_dt = 0.02

    def observe(self):
        return {"policy": super().observe(), "spare": torch.where(self.state["state"][:, :1] > 0, torch.nan, 0.0)}


class ReadsTheSpare(ic.PPO):
    needs = ic.Needs(groups=("spare",))


def test_nan_in_a_group_that_an_algorithm_needs_is_left_out(capsys):
    args = *TINY, "algorithm=test_settings:ReadsTheSpare", "iterations=1"
    run("train", *args, "task=test_settings:Timed", "run_dir=a")
    assert metrics(Path("a"))[0]["nonfinite_steps"] > 0
    assert main(["train", *args]) == 2 and "'spare'" in capsys.readouterr().err


def test_rnd_has_the_envs_step_whichever_batch_it_was_built_from():
    env = Timed(4)
    policy = small_policy(env, None)
    collector = ic.Collector(env, policy, 3)
    fake, batch = collector.fake_tensordict(), collector.collect()
    plain = ic.RND(policy, fake, weight=1.0, step_dt=1.0).reward(batch)
    for like in (fake, fake.clone(), pickle.loads(pickle.dumps(fake)), batch):
        torch.testing.assert_close(ic.RND(policy, like, weight=1.0).reward(batch), 0.02 * plain)


class AMP:
    """A user's class with the name of one of ours."""

    def __init__(self, policy, fake_batch, bonus, **options):
        self.bonus, self.calls = bonus, 0

    def reward(self, batch):
        return torch.full_like(batch["steps", "reward"], self.bonus)

    def update(self, batch):
        self.calls += 1
        return {"calls": self.calls, "bonus": self.bonus}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_a_run_that_was_stored_with_the_old_spellings_resumes():
    run("train", *TINY, "reward_models=test_settings:AMP", "my_amp.bonus=0.25", "iterations=2", "run_dir=a")
    folder = RunFolder("a")
    config, checkpoint = folder.read_config(), folder.load()
    config |= {"amp": config.pop("my_amp"), "keep_checkpoints": None}
    folder.config_path.write_text(yaml.safe_dump({"format": 2, **config}))
    for by_section in (checkpoint["learners"], checkpoint["learner_settings"], checkpoint["ranks"][0]["learners"]):
        by_section["amp"] = by_section.pop("my_amp")
    folder.save(checkpoint, "all", is_best=False)
    run("train", "resume=a", "iterations=3")
    assert [metrics(Path("a"))[-1][f"my_amp/{name}"] for name in ("calls", "bonus")] == [3, 0.25]
    assert folder.read_config()["keep_checkpoints"] == "all"
    folder.write_config(config | {"logger": "both"})
    assert folder.read_config()["logger"] == ["wandb", "tensorboard"]


@pytest.mark.parametrize(
    ("arg", "message"), [("logger=both", "wandb, tensorboard"), ("keep_checkpoints=null", "or to all")]
)
def test_typed_they_are_refused_with_the_new_one(arg, message, capsys):
    assert main(["train", arg]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "stored",
    [
        {"reward_models": {"x": "a.marker:PPO"}},
        {"extra_learners": {"x": "a.marker:PPO"}},
        {"algorithm": "test_settings:Patient", "Patient": {"extra_loss": "a.marker:f"}},
        {"algorithm": "test_settings:Patient", "patient.shaping": "a.marker:f"},
        {"resets": {"path": "starts.npz", "apply": "a.marker"}},
    ],
    ids=str,
)
def test_no_spelling_lets_a_run_import_a_file_of_its_own(stored):
    run("train", *TINY, "iterations=1", "run_dir=a")
    Path("a/marker.py").write_text("open('imported', 'w').close()")
    folder = RunFolder("a")
    folder.write_config(folder.read_config() | stored)
    assert main(["train", "config=a/config.yaml", "run_dir=b"]) == 2
    assert not Path("imported").exists()


class SmallSAC(ic.SAC):
    defaults = {"policy": {"hidden_dims": [3]}}


def test_the_defaults_of_a_class_reach_only_what_they_name(capsys):
    def configured(*args):
        run("train", *args, "--cfg", "job")
        return yaml.safe_load(capsys.readouterr().out)

    small, stock = (configured(f"algorithm={name}")["policy"] for name in ("test_settings:SmallSAC", "sac"))
    assert small == stock | {"hidden_dims": [3]}
    beside = configured("extra_learners=test_settings:Patient")
    assert (beside["patient"]["gamma"], beside["ppo"]) == (0.37, configured()["ppo"])


def test_a_config_may_have_its_annotations_as_text():
    @dataclass
    class Config:
        cap: "float | None" = ic.setting(None, check=POSITIVE)
        flag: "bool" = False

    assert build(Config, {}).cap is None
    with pytest.raises(ic.UsageError, match="true or false"):
        build(Config, {"flag": "nope"})


def test_the_policys_settings_are_the_arguments_of_actor_critic_and_help_shows_them(capsys):
    assert list(defaults_of(PolicyConfig).items()) == list(run_settings().items())
    run("train", "--help")
    shown = capsys.readouterr().out
    assert [name for name in run_settings() if f"  policy.{name}=" not in shown] == []
