"""The settings of the prefix (`isaac-collect run`), and which of them need our learner.

They come as words such as "final_obs=early". From weakest to strongest: the command line, `install`, and a runner's
`train_cfg["isaac_collect"]`.
"""

import json
import os
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from isaac_collect.cli.hydra import hydra_state, read_overrides
from isaac_collect.learn.algorithm import Settings
from isaac_collect.rsl_rl.environment import PREFIX
from isaac_collect.run.config.layers import check_keys
from isaac_collect.run.config.merging import resolved
from isaac_collect.run.config.schema import TrainConfig, keys_where, user_learner_classes
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.imports import add_cwd_to_path
from isaac_collect.utils.tensors import dotted, flatten

KEYS = ["learn", *keys_where(lambda about: about.prefix)]  # the settings that the prefix takes
_LEARN = ("auto", "ours", "theirs")
_AS_ANY_TRAINER_DOES = {"final_obs": "off", "execution": "eager"}  # values that hold without our learner too

installed: Settings = {}  # by `install`


def read_settings(words: Sequence[str], below: Settings | None = None) -> Settings:
    """Returns the checked settings of `words`, on top of `below`. They are plain values, with absolute paths."""
    if isinstance(words, str) or not all(isinstance(word, str) for word in words):
        raise UsageError('Give isaac_collect\'s settings as a list of words, such as ["final_obs=early"].')
    if not words:
        return below or {}
    add_cwd_to_path()
    given = read_overrides(list(words))
    defaults = TrainConfig().to_dict() | {"learn": "auto"}
    with hydra_state():
        check_keys(given, defaults)
        settings = resolved(given.merged())
    sections = user_learner_classes(defaults | settings)
    for path in flatten(settings):
        if dotted(path) not in KEYS and path[0] not in (*KEYS, *sections):
            raise UsageError(
                f"{dotted(path)} is for your script or its agent config to set. Here you can set {', '.join(KEYS)}."
            )
    settings = _merged(below or {}, settings)
    check_choice("learn", settings.get("learn", "auto"), _LEARN)
    config_with(settings)
    if settings.get("learn") == "theirs":
        check_need_no_learner(settings, "you have set learn=theirs")
    return settings


def of_the_process() -> Settings:
    """Returns the settings from the command line and from `install`."""
    of_the_prefix = _of_the_prefix().get("settings", {})
    if of_the_prefix:
        add_cwd_to_path()
    return _merged(of_the_prefix, installed)


def install(words: Sequence[str]) -> None:
    own = read_settings(words, _of_the_prefix().get("settings"))
    installed.clear()
    installed.update(own)


def _merged(below: Settings, layer: Settings) -> Settings:
    return below | {key: below.get(key, {}) | x if isinstance(x, dict) else x for key, x in layer.items()}


def of_the_runner(runner: Any) -> Settings:
    """Returns the process's settings, with those of the runner's config on top."""
    config = getattr(runner, "cfg", None)  # A fork may have any other.
    words = config.get("isaac_collect", ()) if isinstance(config, Mapping) else ()
    return read_settings(words, of_the_process())


def _of_the_prefix() -> dict[str, Any]:
    """Returns what `__main__.py` has put in the environment, or nothing if the script runs without the prefix."""
    return json.loads(os.environ.get(PREFIX, "{}"))


def mark_as_used() -> None:
    """Deletes the marker file, so that the first process does not report at exit that nothing was trained.

    It is a file because training may run in another process.
    """
    about = _of_the_prefix()
    if about:
        Path(about["unused"]).unlink(missing_ok=True)


def config_with(*layers: Settings) -> TrainConfig:
    """Returns the default config with `layers` on top. Later layers win."""
    settings = reduce(_merged, layers, TrainConfig().to_dict())  # Nothing is resolved again: a path may hold a `${`.
    settings.pop("learn", None)
    return TrainConfig.from_dict(settings)


def of_the_env(settings: Settings) -> list[str]:
    """Returns the names of the given settings that act on the env, and so work with any trainer."""
    given = {"step_graphs": settings.get("step_graphs"), "resets.path": settings.get("resets", {}).get("path")}
    given["physics=c"] = settings.get("physics") == "c"
    return [name for name, value in given.items() if value]


def check_need_no_learner(settings: Settings, reason: str) -> None:
    """Raises if a setting works only with our learner. `reason` says why that does not run."""
    if settings.get("learn") == "ours":
        raise UsageError(f"learn=ours cannot hold, since {reason}. Undo that, or drop learn=ours.")
    of_others = ["learn", "resets", "physics", "step_graphs"]  # settings that work with other trainers
    if settings.get("step_graphs"):
        of_others += ["execution", "compile"]
    defaults = flatten(TrainConfig().to_dict())
    idle = [
        f"{dotted(path)}={value}"
        for path, value in flatten(settings).items()
        if path[0] not in of_others and value not in (defaults.get(path), _AS_ANY_TRAINER_DOES.get(path[0]))
    ]
    if idle:
        raise UsageError(
            f"Only our learner can follow {' and '.join(idle)}, and it does not run, since {reason}. "
            "Undo that, or drop the setting."
        )
