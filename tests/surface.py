"""Prints what a program can rely on, as JSON. Run on a release, it makes that release's pin."""

import contextlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import isaac_collect as ic
from isaac_collect.cli.main import COMMANDS, main
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.utils.tensors import dotted, flatten


def config_keys():
    return list(map(dotted, flatten(TrainConfig().to_dict())))


def parameters(function):
    """A parameter's place counts only if it can be given by position."""
    return [
        str(p.replace(annotation=p.empty)) + (f" at {place}" if p.kind == p.POSITIONAL_OR_KEYWORD else "")
        for place, p in enumerate(inspect.signature(function).parameters.values())
    ]


def python_names():
    surface = {}
    for name in ic.__all__:
        value = getattr(ic, name)
        surface[name] = parameters(value) if callable(value) and not name.endswith("Error") else []
        ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("isaac_collect")]
        for member, function in (pair for kind in reversed(ours) for pair in vars(kind).items()):
            if not member.startswith("_"):
                surface[f"{name}.{member}"] = parameters(function) if inspect.isfunction(function) else []
    return surface


def results():
    env, rows = ic.make("cartpole", 4, max_episode_length=3), {"state": [[0.0] * 4] * 2}
    policy = ic.ActorCritic(env, (4,), "lstm", 3, normalize_obs=True)
    collector = ic.Collector(env, policy, 4, ic.ResetDataset(rows), "all", traj_ids=True)
    batch, ppo = collector.collect(), ic.PPO(policy, collector.fake_tensordict())

    def described(tree, leading=0):
        tensors = {key: x for key, x in flatten(tree).items() if hasattr(x, "dtype")}
        return [f"{dotted(key)} {list(x.shape[leading:])} {x.dtype}" for key, x in tensors.items()]

    return {
        **{f"actor.{name}": parameters(getattr(policy.actor, name)) for name in ("step", "initial_memory")},
        "batch": described(batch),
        "to_torchrl": described(ic.to_torchrl(batch)),
        "episodes": described(collector.episodes(), 1),
        "update": list(ppo.update(batch)),
        "evaluation": described(ic.evaluate(env, policy, rows), 1),
        "policy state": described(policy.state_dict()),
        "optimizer state": described(ppo.state_dict()["optimizer"]),
    }


def output(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main(list(words)) == 0
    return text.getvalue()


def command_line():
    surface = {
        f"keys of {name}": re.findall(r"^  ([\w.]+)=", output(name, "--help"), re.MULTILINE) for name in COMMANDS
    }
    with tempfile.TemporaryDirectory() as folder:
        output("train", "num_envs=4", "num_steps_per_env=2", "iterations=1", "device=cpu", f"run_dir={folder}")
        metrics = list(json.loads(Path(folder, "metrics.jsonl").read_text()))
    return surface | {"config keys": config_keys(), "metrics": metrics}


def public_surface():
    return python_names() | results() | command_line()


if __name__ == "__main__":
    print(json.dumps(public_surface(), indent=1))
