"""Our learn() in the runners of the real rsl_rl. The last test runs the others under each older version."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import rsl_rl.algorithms
import rsl_rl.runners
import torch
from support import KINDS, TESTS, assert_same, small_policy, torchrun
from support.prefix import MAJOR, STOCK_LEARN, Slider, build, state_of, stock, train_cfg
from support.runners import actions_of, from_version_5, our_actions, train_from_an_agent_file, with_settings
from support.sims import run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import isaac_collect as ic
import isaac_collect.rsl_rl as ours
from isaac_collect.cli.main import main

OLDER = [
    pytest.param(folder, id=folder.name, marks=[] if folder.name in ("3.1.3", "5.4.2") else pytest.mark.long)
    for folder in sorted(TESTS.parent.glob(".venv/rsl_rl/[35]*"))
]

if MAJOR >= 5:
    from rsl_rl.models import MLPModel, RNNModel
    from rsl_rl.modules.distribution import GaussianDistribution

    class Gated(MLPModel):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.gate = nn.Parameter(torch.full((), 0.3))

        def get_latent(self, obs, *arguments, **options):
            return super().get_latent(obs, *arguments, **options).sin() * self.gate

    class Doubled(RNNModel):
        def get_latent(self, obs, *arguments, **options):
            return 2 * super().get_latent(obs, *arguments, **options)

    class LogitStd(GaussianDistribution):
        def update(self, mlp_output):
            self._distribution = torch.distributions.Normal(mlp_output, self.std_param.sigmoid())
else:
    from rsl_rl.modules import ActorCritic

    class Gated(ActorCritic):
        def get_actor_obs(self, obs):
            return super().get_actor_obs(obs).sin()


def custom(name, monkeypatch):
    monkeypatch.setattr(rsl_rl.runners.on_policy_runner, "Gated", Gated, raising=False)  # rsl_rl 3.1 uses eval.
    if name == "model":
        return {
            "model": {"class_name": "Gated" if not hasattr(rsl_rl.utils, "resolve_callable") else f"{__name__}:Gated"}
        }
    if MAJOR < 5:
        pytest.skip("rsl_rl 3 has no such class")
    if name == "memory":
        return {"rnn": "lstm", "model": {"class_name": f"{__name__}:Doubled"}}
    return {"noise": {"class_name": f"{__name__}:LogitStd", "init_std": 0.2}}


@pytest.mark.parametrize("mode", ["eager", "emulated"])
@pytest.mark.parametrize("rnn", KINDS)
def test_what_we_save_is_what_rsl_rl_loads_and_goes_on_from(rnn, mode, tmp_path, capsys):
    runner = build(ours.OnPolicyRunner, with_settings(train_cfg(rnn), f"execution={mode}"), tmp_path)
    before = state_of(runner)
    runner.learn(3, init_at_random_ep_len=True)
    assert f"execution={mode}, final_obs=bootstrap, actor mapped to our network" in "".join(capsys.readouterr())
    assert sorted(path.name for path in tmp_path.glob("model_*")) == ["model_0.pt", "model_2.pt"]
    trainer, after = runner._isaac_collect.training.trainer, state_of(runner)
    assert after["rate"] == trainer.algorithm.learning_rate != before["rate"] and runner.env.steps == 18
    assert {float(entry["step"]) for entry in after["moments"].values()} == {12}

    theirs = build(stock(), train_cfg(rnn), tmp_path / "on", seed=1)
    theirs.load(str(tmp_path / "model_2.pt"))
    assert_same(state_of(theirs), after)
    torch.testing.assert_close(actions_of(theirs), our_actions(trainer.policy), atol=1e-6, rtol=0)
    theirs = build(stock(), train_cfg(rnn), tmp_path / "on", seed=1)
    theirs.load(str(tmp_path / "model_2.pt"))
    theirs.learn(1)
    assert {float(entry["step"]) for entry in state_of(theirs)["moments"].values()} == {16}


@pytest.mark.parametrize("rnn", [None, "gru"])
def test_we_go_on_from_what_rsl_rl_saved(rnn, tmp_path):
    theirs = build(stock(), train_cfg(rnn), tmp_path)
    theirs.learn(3)
    runner = build(ours.OnPolicyRunner, train_cfg(rnn), tmp_path / "on", seed=1)
    runner.load(str(tmp_path / "model_2.pt"))
    runner.learn(0)
    trainer, saved = runner._isaac_collect.training.trainer, state_of(theirs)
    assert_same(state_of(runner), saved)
    assert trainer.algorithm.learning_rate == saved["rate"] != 2e-3
    torch.testing.assert_close(our_actions(trainer.policy), actions_of(theirs), atol=1e-6, rtol=0)
    moments = trainer.algorithm.state_dict()["optimizer"]
    assert sum(x.sum() for x in moments["exp_avg_sq"].values()) == pytest.approx(
        sum(x["exp_avg_sq"].sum() for x in saved["moments"].values())
    )
    runner.learn(2)
    assert trainer.algorithm.state_dict()["optimizer"]["step"] == 20
    assert 3 * 96 < trainer.policy.actor.normalizer.count <= 5 * 96


def test_both_log_the_same_scalars(tmp_path):
    tags = []
    for name, kind in (("theirs", stock()), ("ours", ours.OnPolicyRunner)):
        runner = build(kind, train_cfg(), tmp_path / name)
        runner.learn(3)
        getattr(runner, "logger", runner).writer.flush()
        tags.append(set(EventAccumulator(str(tmp_path / name)).Reload().Tags()["scalars"]))
    assert tags[0] == tags[1] and "/distance" in tags[0]


@pytest.mark.parametrize("name", ["model", "memory", "distribution"])
def test_a_users_class_trains_as_it_is_in_graphs(name, monkeypatch, tmp_path):
    states = []
    for mode in ("eager", "emulated"):
        config = with_settings(train_cfg(**custom(name, monkeypatch)), f"execution={mode}")
        runner = build(ours.OnPolicyRunner, config, tmp_path / mode)
        before = actions_of(runner)
        runner.learn(2)
        trainer = runner._isaac_collect.training.trainer
        assert trainer.policy.actor.has_user_code
        assert trainer.learn_from(trainer.collector.collect())["first_ratio_error"] < 1e-5
        torch.testing.assert_close(actions_of(runner), our_actions(trainer.policy), atol=1e-6, rtol=0)
        assert (actions_of(runner) - before).abs().max() > 1e-2
        states.append(state_of(runner))
    assert_same(*states)


def test_it_learns(tmp_path):
    runner = build(ours.OnPolicyRunner, train_cfg(), tmp_path, Slider(128))
    runner.learn(30)
    env, policy = Slider(128), runner.get_inference_policy()
    rewards = [env.step(policy(env.get_observations()).detach())[1].mean() for _ in range(6)]
    assert rewards[-1] > -0.05 > -0.3 > rewards[0]


def test_a_subclass_saves_current_weights_and_may_change_settings(tmp_path):
    seen = []

    class Exporting(ours.OnPolicyRunner):
        def learn(self, *arguments, **options):
            seen.append("before")
            super().learn(*arguments, **options)

        def save(self, path, infos=None):
            super().save(path, infos)
            torch.testing.assert_close(actions_of(self), our_actions(self._isaac_collect.training.trainer.policy))
            seen.append(Path(path).name)
            self.alg.entropy_coef, self.alg.clip_param = 0.003, 0.17

    runner = build(Exporting, train_cfg(), tmp_path)
    runner.learn(4)
    algorithm = runner._isaac_collect.training.trainer.algorithm
    assert seen == ["before", "model_0.pt", "model_2.pt", "model_3.pt"]
    assert (algorithm.entropy_coef, algorithm.config.clip_param) == (pytest.approx(0.003), 0.17)
    assert algorithm.state_dict()["optimizer"]["step"] == 16


class OwnUpdate(rsl_rl.algorithms.PPO):
    def update(self):
        self.storage.advantages *= self.share
        return super().update()


class Ported(ic.PPO):
    def __init__(self, policy, fake_batch, share=1.0, **settings):
        super().__init__(policy, fake_batch, **settings)
        self.share = share

    def loss(self, minibatch):
        loss, statistics = super().loss(minibatch)
        return 0 * loss, statistics | {"share": torch.full_like(loss, self.share)}


def test_what_would_not_run_is_refused_by_name_and_can_be_ported(tmp_path):
    runner = build(ours.OnPolicyRunner, with_settings(train_cfg(), "learn=ours"), tmp_path)
    runner.alg.__class__ = OwnUpdate
    runner.alg.share = 0.37
    with pytest.raises(ic.UsageError, match="learn=ours cannot hold, since OwnUpdate.update uses storage"):
        runner.learn(1)
    runner.cfg["isaac_collect"], before = [f"algorithm={__name__}:Ported"], state_of(runner)
    runner.learn(1)
    assert not any(entry["exp_avg"].any() for entry in state_of(runner)["moments"].values()) and not before["moments"]
    getattr(runner, "logger", runner).writer.flush()
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("Loss/share")[0].value == pytest.approx(0.37)
    with pytest.raises(ic.UsageError, match="num_envs is for your script"):
        build(ours.OnPolicyRunner, with_settings(train_cfg(), "num_envs=3")).learn(1)


def test_install_reaches_a_class_that_was_derived_before(monkeypatch):
    class Earlier(rsl_rl.runners.OnPolicyRunner):
        pass

    for kind in STOCK_LEARN:
        for name in vars(kind).keys() & {"__init__", "learn", "_configure_multi_gpu"}:
            monkeypatch.setattr(kind, name, vars(kind)[name])
    monkeypatch.setattr("isaac_collect.rsl_rl.settings.installed", {})
    ours.install("final_obs=off")
    runner = build(Earlier, train_cfg())
    runner.learn(1)
    assert runner._isaac_collect.training.trainer.collector.final_obs == "off"


@pytest.mark.parametrize("flags", [torch.bool, torch.long, torch.float32])
def test_any_vec_env_is_exact_with_or_without_final_observations(flags):
    batches = {}
    for final_obs in ("bootstrap", "early"):
        env = Slider(flags=flags, final_obs=final_obs == "bootstrap")
        policy = small_policy(env)
        batches[final_obs] = steps = ic.Collector(env, policy, 16, final_obs=final_obs).collect()["steps"]
        assert env.steps == 16 and steps["terminated"].any() and steps["truncated"].any()
        x = steps["obs", "critic"][..., :2] + 0.2 * steps["action"].clamp(-1, 1)
        true = policy.critic.step({"critic": torch.cat([x, x.square()], -1).flatten(0, 1)}, None)[0].view(16, 16)
        learned = steps["valid"] & ~steps["terminated"]
        torch.testing.assert_close(steps["next_value"][learned], true[learned])
    assert batches["bootstrap"]["valid"].all() and torch.equal(steps["valid"], ~steps["truncated"])
    with pytest.warns(UserWarning, match="left out of learning"):
        assert_same(ic.Collector(Slider(flags=flags), policy, 16).collect()["steps", "valid"], steps["valid"])


@pytest.mark.parametrize(
    "name", [*KINDS, *(pytest.param(n, marks=from_version_5) for n in ("model", "memory", "distribution"))]
)
def test_an_agent_file_trains_and_the_run_goes_back_to_rsl_rl(name, monkeypatch, tmp_path):
    options = {"rnn": name} if name in KINDS else custom(name, monkeypatch)
    train_from_an_agent_file(train_cfg(**options), tmp_path)
    run("export", f"run={tmp_path / 'run'}", "format=rsl_rl")
    theirs = build(stock(), train_cfg(**options), tmp_path / "on")
    theirs.load(str(tmp_path / "run/model_2.pt"))
    torch.testing.assert_close(actions_of(theirs), our_actions(ic.load_policy(tmp_path / "run")), atol=1e-6, rtol=0)
    checkpoint = torch.load(tmp_path / "run/checkpoints/iteration_000002.pt")
    optimizer, state = checkpoint["learners"]["ppo"]["optimizer"], theirs.alg.optimizer.state
    assert theirs.alg.optimizer.param_groups[0]["lr"] == optimizer["learning_rate"]
    for key, moment in optimizer["exp_avg"].items():
        [parameter] = [p for p in state if torch.equal(p, checkpoint["policy"][key])]
        assert torch.equal(state[parameter]["exp_avg"], moment)
    theirs = build(stock(), train_cfg(**options), tmp_path / "on")
    theirs.load(str(tmp_path / "run/model_2.pt"))
    theirs.learn(1)
    if name not in KINDS:
        again = f"init_from={tmp_path / 'run/model_2.pt'}", "iterations=0", f"run_dir={tmp_path / 'again'}"
        train_from_an_agent_file(train_cfg(**options), tmp_path, *again)
        assert_same(*(our_actions(ic.load_policy(tmp_path / folder)) for folder in ("run", "again")))
        if MAJOR == 6:  # ONNX is slow to write, and knows nothing of rsl_rl's version.
            run("export", f"run={tmp_path / 'run'}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!python/module:os ''", "Cannot read agent="),
        ("algorithm: {gamma: !!python/object/apply:os.getcwd []}", "'<object/apply:os.getcwd>'"),
        ("[1, 2]", "no algorithm section"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_agent_file_is_refused(text, message, tmp_path, capsys):
    if text:
        (tmp_path / "agent.yaml").write_text(text)
    assert main(["train", f"agent={tmp_path / 'agent.yaml'}", f"run_dir={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def prefixed(*words):
    command = [sys.executable, "-m", "isaac_collect.rsl_rl", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_the_prefix_runs_an_unchanged_script(tmp_path):
    done = prefixed("final_obs=early", TESTS / "support/prefix.py", tmp_path / "a b")
    assert done.returncode == 0 and (tmp_path / "a b/model_2.pt").exists(), done.stderr
    output = done.stdout + done.stderr
    assert output.count("isaac_collect") == 1 and "final_obs=early" in output and "Learning iteration 2/3" in output


@pytest.mark.slow
def test_the_prefix_says_what_is_wrong():
    assert "changed nothing" in prefixed("-m", "this").stderr
    unused = prefixed("step_graphs=true", "-m", "this")
    assert unused.returncode == 2 and "Nothing was trained with isaac_collect's step_graphs" in unused.stderr
    assert "neither a Python file nor a command" in prefixed("no_such_script.py").stderr
    assert "Did you mean 'final_obs'" in prefixed("final_ob=early", "-m", "this").stderr


@pytest.mark.slow
def test_two_ranks_stay_in_step(tmp_path):
    done = torchrun("-m", "isaac_collect.rsl_rl", TESTS / "support/prefix.py", tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same(*(torch.load(tmp_path / f"rank_{rank}.pt") for rank in (0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("folder", OLDER)
def test_under_an_older_version(folder):
    files = sorted(Path(__file__).parent.glob("test_rsl_rl_runner*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files, "-m", "not slow"]
    command += [
        "-k",
        "not (emulated and (what_we_save or student or fast_path)) and not vec_env and not bad_agent and not it_learns",
    ]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def before_step(runner, number, action):
    step, steps = runner.env.step, itertools.count(1)

    def counted(actions):
        if next(steps) == number * runner.cfg["num_steps_per_env"]:
            action()
        return step(actions)

    runner.env.step = counted


def saved_models(folder):
    return sorted(path.name for path in folder.glob("model_*.pt"))


def test_an_error_saves_the_iterations_before_it(tmp_path):
    runner = build(ours.OnPolicyRunner, train_cfg() | {"save_interval": 50}, tmp_path)
    before_step(runner, 4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.learn(9)
    assert saved_models(tmp_path) == ["model_0.pt", "model_2.pt"]


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    runner = build(ours.OnPolicyRunner, train_cfg() | {"save_interval": 50}, tmp_path)
    *_, of_the_critic = runner.alg.optimizer.param_groups[0]["params"]
    before_step(runner, 2, lambda: of_the_critic.data.fill_(torch.nan))
    with pytest.raises(ic.NonFiniteError, match="not finite"):
        runner.learn(3)
    assert saved_models(tmp_path) == ["model_0.pt"]


def test_a_fatal_signal_saves_and_is_then_passed_on(tmp_path, monkeypatch):
    passed_on = []
    monkeypatch.setattr(signal, "raise_signal", lambda number: passed_on.append((number, signal.getsignal(number))))
    runner = build(ours.OnPolicyRunner, train_cfg() | {"save_interval": 50}, tmp_path)
    before_step(runner, 3, lambda: os.kill(os.getpid(), signal.SIGUSR2))
    runner.learn(9)
    assert saved_models(tmp_path) == ["model_0.pt", "model_2.pt"] and passed_on == [(signal.SIGUSR2, signal.SIG_DFL)]


def test_an_error_does_not_overwrite_the_save_before_it(tmp_path):
    runner = build(ours.OnPolicyRunner, train_cfg() | {"save_interval": 50}, tmp_path)
    saves, save = [], runner.save
    runner.save = lambda path: (saves.append(path), save(path))
    before_step(runner, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.learn(9)
    assert saves == [str(tmp_path / "model_0.pt")]
