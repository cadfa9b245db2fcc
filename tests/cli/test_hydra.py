"""Composition and sweeps, and the spellings of other launchers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import metrics, run

from isaac_collect.cli.main import main
from isaac_collect.run.config.merging import add_layer
from isaac_collect.run.folder import RunFolder

FILES = {
    "mine.yaml": "defaults: [train, {ppo: gentle}, _self_]\nwidth: 12\nseed: 4\npolicy: {hidden_dims: ['${width}', 3]}",
    "bare.yaml": "seed: 8\nppo.lam: 0.7\npolicy: gru\nagent: {max_iterations: 9}\nclip_actions: None",
    "ppo/gentle.yaml": "clip_param: 0.11",
    "ppo/bold.yaml": "clip_param: 0.44",
    "task/tall.yaml": "# @package _global_\ntask: recall\nenv: {delay: 9}",
    "experiment/wide.yaml": "# @package _global_\ndefaults: [{override /policy: lstm}]\n"
    "policy: {actor: {hidden_dims: [99]}}\nrun_dir: runs/${task}_${num_envs}\nclip_actions: 2",
    "asks.yaml": "seed: ???",
    "broken.yaml": "seed: [",
}


@pytest.fixture(autouse=True)
def configs(in_a_scratch_folder):  # noqa: F811
    for name, text in FILES.items():
        (path := Path("my conf", name)).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"num_envs": 512, "ppo.gamma": 0.97, "ppo.lam": 0.95}),
        ("-cn mine", {"seed": 4, "policy.hidden_dims": [12, 3], "ppo.clip_param": 0.11, "ppo.gamma": 0.97}),
        (
            "--config-name=mine ppo=bold width=5 policy=gru",
            {"ppo.clip_param": 0.44, "policy.hidden_dims": [5, 3], "policy.rnn": "gru"},
        ),
        ("-cn mine ~ppo ~seed", {"ppo.clip_param": 0.2, "seed": 0}),
        ("ppo=bold ppo.lam=0.5 +policy=lstm", {"ppo.clip_param": 0.44, "ppo.lam": 0.5, "policy.rnn": "lstm"}),
        (
            "-cn bare policy.hidden_dims=[2]",
            {"ppo.lam": 0.7, "policy.rnn": "gru", "iterations": 9, "clip_actions": None},
        ),
        ("+experiment=wide", {"policy.rnn": "lstm", "policy.actor.hidden_dims": [99], "run_dir": "runs/cartpole_512"}),
        ("+experiment=wide policy=gru policy.hidden_dims=[7]", {"policy.rnn": "gru", "policy.actor": {}}),
        ("+experiment=wide ~clip_actions ~ppo.gamma", {"clip_actions": None, "ppo.gamma": 0.99}),
        ("physics=c", {"physics": "c", "sim": {}, "device": "auto"}),
        ("task=tall", {"task": "recall", "env.delay": 9, "num_envs": 256}),
        ("task=recall", {"task": "recall", "env": {}}),
        ("save_interval=${iterations} ++seed='${oc.decode:${oc.env:MY_SEED}}'", {"save_interval": 80, "seed": 31}),
        ("run_dir=a/${seed}\\${x} wandb.name=007", {"run_dir": "a/${seed}\\${x}", "wandb.name": "007"}),
        ("hydra.run.dir=out/${seed}", {"run_dir": "out/0"}),
        (
            "--task recall --num_envs 7 --headless --max_iterations 3",
            {"task": "recall", "num_envs": 7, "iterations": 3},
        ),
        (
            "--ppo.gamma=1e-05 --stagger=False --policy.rnn=None",
            {"ppo.gamma": 1e-5, "stagger": False, "policy.rnn": None},
        ),
        (
            "agent.algorithm.lam=0.3 agent.actor.hidden_dims=[5] --agent.max-iterations 2",
            {"ppo.lam": 0.3, "policy.actor.hidden_dims": [5], "iterations": 2},
        ),
        (
            "agent.policy.init_noise_std=0.2 agent=none env.a=[None,Nonet] env.b='None'",
            {"policy.init_std": 0.2, "env": {"a": [None, "Nonet"], "b": "None"}},
        ),
    ],
)
def test_what_the_words_compose(words, expected, capsys, monkeypatch):
    monkeypatch.setenv("MY_SEED", "31")
    run("train", "--config-dir", "my conf", *words.split(), "--cfg", "job")
    config = yaml.safe_load(capsys.readouterr().out)
    for key, value in expected.items():
        found = config
        for name in key.split("."):
            found = found[name]
        assert found == value, key
    assert not Path("runs").exists() and not Path("outputs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("+experiment=wid", "wide"),
        ("-cn nowhere", "nowhere"),
        ("-cn asks", "seed is ???"),
        ("-cn broken", "broken.yaml"),
        ("--config-dir nowhere", "not a folder"),
        ("seed=${nothing}", "nothing"),
        ("~ppo.lam", "nothing to delete"),
        ("ppo=bold,gentle", "--multirun"),
        ("agent.max_iteration=3", "agent.max_iterations"),
        ("--num_env 3", "Did you mean 'num_envs'"),
        ("hydra.job.chdir=true", "hydra.job.chdir"),
        ("-m seed=1,2 hydra/launcher=nothing", "joblib"),
        ("resume=auto", "run_dir="),
    ],
)
def test_a_mistake_in_composing_is_named(words, message, capsys):
    assert main(["train", "--config-dir", "my conf", *words.split()]) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("runs/*/*/*"))


def test_a_runs_config_is_never_resolved(monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    run("train", *TINY, "iterations=1", "wandb.name=${oc.env:SECRET}", "run_dir=a")
    run("train", "resume=a", "iterations=2")
    run("train", "config=a/config.yaml", "run_dir=b")
    assert [RunFolder(name).read_config()["wandb"]["name"] for name in "ab"] == ["${oc.env:SECRET}"] * 2


@pytest.mark.slow
def test_train_works_inside_the_users_own_hydra_app():
    Path("app.py").write_text(
        "import hydra, isaac_collect as ic\nfrom hydra.core.hydra_config import HydraConfig\n"
        "@hydra.main(config_path='my conf', config_name='bare', version_base='1.2')\n"
        f"def app(config):\n    ic.train(*{TINY}, 'iterations=1', f'seed={{config.seed}}', 'run_dir=a')\n"
        "    assert HydraConfig.get().job.config_name == 'bare'\napp()\n"
    )
    subprocess.run([sys.executable, "app.py"], check=True)
    assert RunFolder("a").read_config()["seed"] == 8


@pytest.mark.slow
def test_a_sweep_through_the_joblib_launcher(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "--config-dir", "my conf")
    run("train", "-m", *launcher, *TINY, "iterations=2", "ppo=bold,gentle", "seed=3", "resets.path=starts.npz")
    folders = sorted(Path("runs/multirun").glob("*/*"))
    assert [folder.name for folder in folders] == ["0_ppo=bold", "1_ppo=gentle"]
    configs = [RunFolder(folder).read_config() for folder in folders]
    assert [(c["ppo"]["clip_param"], c["seed"], c["wandb"]["name"]) for c in configs] == [
        (0.44, 3, "ppo=bold"),
        (0.11, 3, "ppo=gentle"),
    ]
    assert {config["wandb"]["group"] for config in configs} == {folders[0].parent.name}


@pytest.mark.slow
@pytest.mark.long
def test_the_optuna_sweeper_gets_each_runs_final_return():
    sweeper = {
        "direction": "maximize",
        "n_trials": 3,
        "n_jobs": 1,
        "params": {"env.max_episode_length": "int(interval(3,9))"},
    }
    search = {
        "defaults": ["train", {"override hydra/sweeper": "optuna"}, "_self_"],
        "hydra": {"mode": "MULTIRUN", "sweeper": sweeper},
    }
    Path("my conf/search.yaml").write_text(json.dumps(search))
    words = [word for word in TINY if not word.startswith("env.")]
    run(
        "train",
        "-cd",
        "my conf",
        "-cn",
        "search",
        *words,
        "iterations=3",
        "ppo.lam=interval(0.5,0.9)",
        "hydra.sweep.dir=s",
    )
    runs = [
        (metrics(path.parent)[-1], RunFolder(path.parent).read_config()) for path in Path("s").glob("*/config.yaml")
    ]
    result = yaml.safe_load(Path("s/optimization_results.yaml").read_text())
    assert len(runs) == 3 and result["best_value"] == max(last["episode_return"] for last, _ in runs)
    assert result["best_params"] in [
        {"env.max_episode_length": config["env"]["max_episode_length"], "ppo.lam": config["ppo"]["lam"]}
        for last, config in runs
        if last["episode_return"] == result["best_value"]
    ]


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_failed_job_and_can_be_requeued(capsys):
    words = ["train", "-m", *TINY, "ppo.gamma=7,0.5", "resume=auto", "run_dir=my [sweep] ${x}"]
    assert main([*words, "iterations=1"]) == 1 and "ppo.gamma=7 failed" in capsys.readouterr().err
    assert main([*words, "iterations=2"]) == 1 and len(metrics(Path("my [sweep] ${x}/1"))) == 2


def test_a_part_of_a_group_that_is_a_reference_can_be_replaced():
    weaker = {"wide": {"hidden_dims": [9], "activation": "tanh"}, "policy": "${wide}", "seed": 7}
    merged = add_layer(weaker, {"policy": {"activation": "relu"}, "seed": "???"})
    assert (merged["policy"], merged["seed"]) == ({"hidden_dims": [9], "activation": "relu"}, 7)
    assert merged["wide"]["activation"] == "tanh"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("physics=c", "physics=c is for mjlab's tasks, and cartpole is none"),
        ("physics=c task=support:Walk", "physics=c is for mjlab's tasks, and Walk is none"),
        ("physics=C", "Unknown physics 'C'"),
        ("physics=c device=cuda:1", "physics=c runs on the CPU"),
    ],
)
def test_physics_that_the_task_cannot_have_is_refused(words, message, capsys):
    assert main(["train", *words.split()]) == 2
    assert message in capsys.readouterr().err
