"""Finds the runs to compare, loads their policies, and groups those that differ only in their seed."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isaac_collect.envs.base import Env
from isaac_collect.interop.saved_env import check_saved_env
from isaac_collect.learn.algorithm import Settings
from isaac_collect.policy.actor_critic import ActorCritic, check_fits, complete_settings
from isaac_collect.run.assembly import build_policy
from isaac_collect.run.checkpoints import Checkpoint, env_state, policy_from, read_checkpoint
from isaac_collect.run.config import trust
from isaac_collect.run.config.layers import for_new_run
from isaac_collect.run.config.omega import literal
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.folder import RunFolder
from isaac_collect.run.init_from import open_weights, run_of
from isaac_collect.score.figures import Curve
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, dotted, flatten

MAX_RUNS = 500
# These settings do not change what a run learns.
_NOT_COMPARED = {"seed", "run_dir", "device", "logger", "wandb", "profile", "keep_checkpoints", "video_length"}
_NOT_COMPARED |= {"save_interval", "log_interval", "video_interval"}
_FOR_RSL_RL = ("task", "env", "imports", "presets", "sim")  # from the env in which all are scored
_MEANING_OF_AN_ACTION = ("kind", "joint_names", "scale", "offset", "clip")
_MEANING_OF_AN_OBSERVATION = ("scale", "clip", "history_length", "joint_names")


@dataclass
class Contender:
    """A run of ours, one of its checkpoints, or a checkpoint of rsl_rl. `name` is as the user has typed it."""

    name: str
    folder: RunFolder | None  # None for rsl_rl's
    file: Path | None  # if it was named, and for rsl_rl's
    settings: Settings
    seed: int | None = None
    iteration: int | None = None  # known once it has been loaded

    def checkpoint(self, which: str | int, imports: Sequence[str]) -> Checkpoint:
        assert self.folder is not None
        if self.file:
            which = "best" if self.file == self.folder.best_path else _number_of(self.file)
        checkpoint = self.folder.load(which, imports)
        self.iteration = checkpoint["iteration"]
        return checkpoint

    def load(self, env: Env, config: TrainConfig, which: str | int, imports: Sequence[str]) -> "Loaded":
        """Returns the policy for this env, or refuses it by the run's name."""
        try:
            if self.folder is None:
                loaded = self._load_from_rsl_rl(env, config)
            else:
                checkpoint = self.checkpoint(which, imports)
                loaded = Loaded(
                    policy_from(checkpoint, env.device), env_state(checkpoint), self.settings["clip_actions"]
                )
            check_fits(loaded.policy, env.spec, only_the_actor=True)
        except UsageError as error:
            raise UsageError(f"The run {self.name} cannot be scored beside the others. {error}") from error
        return loaded

    def _load_from_rsl_rl(self, env: Env, config: TrainConfig) -> "Loaded":
        task = {key: getattr(config, key) for key in _FOR_RSL_RL if getattr(config, key)}
        own = for_new_run(Overrides(typed=literal(task | {"init_from": str(self.file), "device": config.device})))
        policy = build_policy(own, env, is_new=False)
        open_weights(str(self.file), [*own.imports, *trust.modules_of(own.policy)], own.policy).load_into(policy)
        return Loaded(policy.eval(), {}, own.clip_actions)

    def curve(self) -> Curve | None:
        lines = [x for x in self.folder.metrics() if x.get("episode_return") is not None] if self.folder else []
        lines = [x for x in lines if x["iteration"] <= (self.iteration or 0)]
        return Curve(*np.array([[x["steps"], x["episode_return"]] for x in lines]).T) if lines else None


@dataclass
class Loaded:
    policy: ActorCritic
    env_state: Settings
    clip_actions: float | None


def check_same_meaning(contender: Contender, policy: ActorCritic, env: Env, typed: list[Key]) -> None:
    """Refuses a policy whose numbers have the env's shapes, and stood for something else in training.

    `typed` are the settings of the env that the user changes on purpose.
    """
    groups = dict.fromkeys(key[0] for key in policy.actor.inputs)
    if contender.folder is None:
        check_saved_env(str(contender.file), env, groups, typed)
    if any(key[0] in ("actions", "observations") for key in typed):
        return
    then = getattr(policy, "deployment", {}).get("description")
    now = env.deployment(policy.actor.vector_keys).get("description") if then and env.is_simulator else None
    if not then or not now:
        return
    before, after = (dict(_meanings(description, groups)) for description in (then, now))
    for what in before | after:
        if before.get(what) != after.get(what):
            raise UsageError(
                f"The run {contender.name} cannot be scored beside the others: {what} was {before.get(what)} in its "
                f"training, and is {after.get(what)} here. Leave it out, or score it with evaluate."
            )


def _meanings(description: Settings, groups: Any) -> Iterator[tuple[str, Any]]:
    yield "the control period", description["step_dt"]
    yield "the order of the actions", list(description["actions"])
    for name, term in description["actions"].items():
        yield from ((f"the {key} of the action {name}", term[key]) for key in _MEANING_OF_AN_ACTION)
    for group in groups:
        terms = description["groups"].get(group, {}).get("terms", {})
        yield f"the order of the observations in {group}", list(terms)
        for name, term in terms.items():
            yield from ((f"the {key} of the observation {name}", term.get(key)) for key in _MEANING_OF_AN_OBSERVATION)


# Finding runs


def find_contenders(typed: Any) -> list[Contender]:
    """`typed` names runs, checkpoints and folders of runs, also by globs."""
    if not typed:
        raise UsageError("Which runs? Add runs=[a,b], with folders, globs, a sweep's folder or rsl_rl's checkpoints.")
    names = [name for word in (typed if isinstance(typed, list) else [typed]) for name in _expanded(str(word))]
    if len(names) > MAX_RUNS:
        raise UsageError(f"runs= names {len(names)} runs. Compare at most {MAX_RUNS}.")
    for path, count in Counter(Path(name).expanduser().resolve() for name in names).items():
        if count > 1:
            raise UsageError(f"runs= names {path} twice, which would count as two seeds. Name it once.")
    return list(map(_contender, names))


def _number_of(checkpoint: Path) -> int:
    digits = re.search(r"\d+$", checkpoint.stem)
    return int(digits[0]) if digits else -1


def _is_a_run(path: Path) -> bool:
    return RunFolder(path).has_checkpoint() or any(path.glob("model_*.pt"))


def _expanded(word: str) -> list[str]:
    path = Path(word).expanduser()
    if path.is_file() or _is_a_run(path):
        return [word]
    if path.is_dir():
        found = [str(x) for x in sorted(path.rglob("*")) if x.is_dir() and _is_a_run(x)]
        if not found:
            raise UsageError(f"{word} holds no run with a checkpoint. Check the path.")
        return found
    matches = [x for x in sorted(glob.glob(str(path), recursive=True)) if x.endswith(".pt") or _holds_a_run(Path(x))]
    if not matches:
        raise UsageError(f"{word} in runs= matches no run. Check the path.")
    return [name for match in matches for name in _expanded(match)]


def _holds_a_run(path: Path) -> bool:
    return any(_is_a_run(x) for x in (path, *path.rglob("*")) if x.is_dir())


def _contender(name: str) -> Contender:
    path = Path(name).expanduser()
    if path.is_dir() and not RunFolder(path).has_checkpoint():
        return _of_rsl_rl(name, max(path.glob("model_*.pt"), key=_number_of), {})
    named = {"checkpoint": path.stem} if path.is_file() else {}
    folder = run_of(str(path))
    if folder is None:
        if read_checkpoint(path) is not None:
            raise UsageError(f"{name} is a checkpoint without its run's folder. Name the folder, or a file within it.")
        return _of_rsl_rl(name, path, named)
    settings = TrainConfig().to_dict() | folder.read_config()
    settings["policy"] = complete_settings(settings["policy"])
    return Contender(name, folder, path if named else None, settings | named, settings["seed"])


def _of_rsl_rl(name: str, file: Path, named: Settings) -> Contender:
    """Its settings are in YAML with Python's tags, so they are told apart only by a hash of that text."""
    texts = [path.read_bytes() for path in sorted(file.parent.glob("params/*.yaml"))]
    text = re.sub(rb"(?m)^\s*(seed|log_dir|run_name|device): .*$", b"", b"".join(texts))
    digest = {"rsl_rl_params": hashlib.sha256(text).hexdigest()[:6]} if texts else {}
    return Contender(name, None, file, {"library": "rsl_rl"} | digest | named, iteration=_number_of(file))


# Grouping


def group_by_settings(contenders: list[Contender]) -> dict[str, list[Contender]]:
    """Returns the groups in the order of their first runs, each labelled by the settings in which groups differ."""
    has_both = len({x.folder is None for x in contenders}) > 1
    settings = [
        {dotted(key): x for key, x in flatten(contender.settings).items() if key[0] not in _NOT_COMPARED}
        for contender in contenders
    ]
    groups: dict[str, list[Contender]] = {}
    for contender, own in zip(contenders, settings):
        kin = [x for other, x in zip(contenders, settings) if (other.folder is None) == (contender.folder is None)]
        words = [f"{key}={_as_typed(own.get(key, 'default'))}" for key in _differing(kin)]
        if has_both or not words:
            words.insert(0, "isaac_collect" if contender.folder else "rsl_rl")
        groups.setdefault(" ".join(words), []).append(contender)
    return dict(pair for label, group in groups.items() for pair in _with_different_seeds(label, group))


def _as_typed(value: Any) -> str:
    """Returns a setting as a user would type it. A run stores its paths in full."""
    if value is None:
        return "null"
    return str(value).removeprefix(f"{Path.cwd()}{os.sep}")


def _differing(settings: list[Settings]) -> list[str]:
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]


def _with_different_seeds(label: str, group: list[Contender]) -> list[tuple[str, list[Contender]]]:
    """Runs with the same settings and seed are no independent samples, so each then stands alone, under its name."""
    seeds = [contender.seed for contender in group if contender.seed is not None]
    if len(set(seeds)) == len(seeds):
        return [(label, group)]
    return [(contender.name, [contender]) for contender in group]
