"""Every pair of features, through a run's whole life. `make test-pairs` runs all, and `make test` a covering sample."""

import csv
import random
import re
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import assert_same
from support.features import FEATURES, words_for, write_files
from support.sims import metrics, run
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.run.folder import RunFolder

TASK = ["task=support.features:puck", "num_envs=11", "num_steps_per_env=6", "policy.hidden_dims=[8]", "seed=3"]
ONLY_FOR_PPO = "rnn estimator reward_groups smoothness gradient_penalty teacher rnd separate_critic"
REFUSED = [{"sac", name} for name in ONLY_FOR_PPO.split()] + [{"reward_groups", "separate_critic"}]
PAIRS = [pair for pair in combinations(FEATURES, 2) if set(pair) != {"smoothness", "gradient_penalty"}]
WORKING = [pair for pair in PAIRS if set(pair) not in REFUSED]


def covering_sample():
    """A few runs with many features each, which between them hold every pair that works."""
    rng = random.Random(0)
    missing = list(WORKING)
    while missing:
        chosen = set(missing[0])
        for name in rng.sample(list(FEATURES), len(FEATURES)):
            if all((name, other) in WORKING or (other, name) in WORKING for other in chosen):
                chosen.add(name)
        missing = [pair for pair in missing if not chosen.issuperset(pair)]
        yield tuple(name for name in FEATURES if name in chosen)


@pytest.fixture(autouse=True)
def in_a_folder_with_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


def train(features, *words):
    if "teacher" in features and not Path("teacher").exists():
        run("train", *TASK, *words_for(), "policy.obs_groups.actor=[critic]", "iterations=1", "run_dir=teacher")
    return ic.train(*TASK, *words_for(*features), *words)


@torch.no_grad()
def actions_of(folder, observations):
    actor = ic.load_policy(folder).actor
    memory = actor.initial_memory(1)
    actions = []
    for obs in observations:
        action, memory = actor.step({"policy": obs}, memory)
        actions.append(action)
    return torch.stack(actions)


def exported_actions(folder, observations):
    session = onnxruntime.InferenceSession(f"{folder}/policy.onnx")
    memory = {
        x.name: np.zeros([n if isinstance(n, int) else 1 for n in x.shape], "f") for x in session.get_inputs()[1:]
    }
    actions = []
    for obs in observations:
        action, *after = session.run(None, {"obs": obs.numpy(), **memory})
        memory = dict(zip(memory, after))
        actions.append(torch.from_numpy(action))
    return torch.stack(actions)


def without_times(line):
    return {name: x for name, x in line.items() if "second" not in name}


def slow_return(folder, start, effort_weight, clip):
    """One episode of the Puck, written out again."""
    actor = ic.load_policy(folder).actor
    memory = actor.initial_memory(1)
    position, velocity, total = torch.tensor(start)[None], 0.0, 0.0
    for step in range(1, 8):
        action, memory = actor.step({"policy": position}, memory)
        action = action.detach().clamp(-clip, clip)
        velocity = velocity + 0.1 * action
        position = position + velocity
        total += float(1 - position.norm() - (effort_weight + 0.01 * step) * action.square().sum())
        if position.abs().max() > 1.1:
            break
    return total


@pytest.mark.parametrize(
    "features",
    [*covering_sample(), *(pytest.param(pair, marks=[pytest.mark.slow, pytest.mark.long]) for pair in WORKING)],
    ids="+".join,
)
def test_a_runs_whole_life(features, capsys):
    observations = torch.randn(9, 1, 2, generator=torch.Generator().manual_seed(1))
    train(features, "iterations=4", "run_dir=unbroken")
    train(features, "iterations=2", "run_dir=a")
    halfway = actions_of("a", observations)
    shutil.rmtree("teacher", ignore_errors=True)  # A run needs nothing of its teacher's folder.

    run("train", "resume=a", "iterations=4")
    assert_same(ic.load_policy("a").state_dict(), ic.load_policy("unbroken").state_dict())
    assert list(map(without_times, metrics(Path("a")))) == list(map(without_times, metrics(Path("unbroken"))))
    actions = actions_of("a", observations)
    assert not torch.equal(actions, halfway)

    run("train", "init_from=a", "iterations=0", "run_dir=tuned")
    assert_same(actions_of("tuned", observations), actions)
    assert_same(*(ic.load_policy(name).state_dict() | {"version": 0} for name in ("tuned", "a")))
    for name, state in RunFolder("a").load()["learners"].items():
        assert_same(RunFolder("tuned").load()["learners"][name].get("model", {}), state.get("model", {}))
    run("train", "resume=tuned", "iterations=2")
    assert not torch.equal(actions_of("tuned", observations), actions)

    clip = 0.37 if "clip" in features else 1.0
    returns = [slow_return("a", start, 4 * 6 * 0.01, clip) for start in np.load("held_out.npz")["position"]]
    run("evaluate", "run=a", "resets.path=held_out.npz", "out=scores.csv")
    scored = [float(row["episode_return"]) for row in csv.DictReader(Path("scores.csv").read_text().splitlines())]
    assert scored == pytest.approx(returns, abs=1e-4)

    capsys.readouterr()
    run("play", "run=a", "resets.path=held_out.npz", "episodes=5")
    played = float(re.search(r"mean return (\S+)", capsys.readouterr().out)[1])
    assert played == pytest.approx(np.mean(returns), abs=1e-3)

    run("collect", "run=a", "iterations=1", "out=data")
    steps = TensorDict.load_memmap("data/window_000000")["steps"]
    obs, after = steps["obs"], steps["next_obs"]
    torch.testing.assert_close(after["velocity"], obs["velocity"] + 0.1 * steps["action"].clamp(-clip, clip))
    torch.testing.assert_close(after["policy"], obs["policy"] + after["velocity"])

    run("export", "run=a")
    torch.testing.assert_close(exported_actions("a", observations), actions, atol=1e-5, rtol=0)
    run("sim2sim", "run=a", "steps=9")

    run("compare", "runs=[a,tuned]", "resets.path=held_out.npz")
    compared = csv.DictReader(Path("comparison/episodes.csv").read_text().splitlines())
    assert [float(row["episode_return"]) for row in compared if row["run"] == "a"] == scored


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if set(pair) in REFUSED], ids="+".join)
def test_the_other_pairs_are_refused_by_name(pair):
    with pytest.raises(ic.UsageError) as refusal:
        train(pair, "iterations=1", "run_dir=a")
    names = {part for word in words_for(*pair) for part in re.split("[.=]", word)} - {"ppo", "sac", "true"}
    assert names & set(re.findall(r"\w+", str(refusal.value)))
    assert not list(Path().glob("a/**/*.pt"))
