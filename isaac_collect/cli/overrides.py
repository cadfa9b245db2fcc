"""Command-line words, in Hydra's grammar, as a nested dict."""

import itertools
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from isaac_collect.errors import UsageError

PATH_KEYS = ("run_dir", "resume", "run", "init_from", "config", "out", "video", "resets.path")
_TEXT_KEYS = (*PATH_KEYS, "task", "wandb.name", "wandb.project", "resets.decimal")  # taken as typed
_LIST_KEYS = ("imports", "presets", "logger", "resets.success")  # a,b means [a,b]
_NOT_SWEPT = ("run_dir", "imports", "logger", "resets.success")


def _split(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    if not equals or key.startswith(("-", "~")) or not key.lstrip("+"):
        raise UsageError(f"Cannot read {word!r}. Settings are written key=value, such as num_envs=1024; see --help.")
    return key.lstrip("+"), text


def _parse(text: str) -> Any:
    return OverridesParser.create().parse_override(f"key={text}")


def _value(key: str, text: str) -> Any:
    if key in _TEXT_KEYS:
        if not text:
            raise UsageError(f"{key}= has no value. Give it one, or leave it out.")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return text[1:-1] if quoted else None if text == "null" else text
    if key in _LIST_KEYS and not text.startswith("["):
        return [] if text.lower() in ("null", "none", "") else text.strip("'\"").split(",")
    try:
        override = _parse(text)
    except HydraException as error:
        raise UsageError(
            f"Cannot read the value of {key}={text}. Check its brackets, or quote it: {key}=\"'...'\"."
        ) from error
    if override.is_sweep_override():
        raise UsageError(
            f"{key}={text} has several values. Write a list as [{text}], or add --multirun for one run each."
        )
    return override.value()


def parse(words: list[str]) -> dict[str, Any]:
    """`policy=lstm` becomes `policy.preset`, so that it can stand beside `policy.hidden_dims=`."""
    tree: dict[str, Any] = {}
    for word in words:
        key, text = _split(word)
        value = _value(key, text)
        if key == "config":
            value = [*tree.get("config", []), value] if value else []
        *parents, leaf = ("policy.preset" if key == "policy" and not isinstance(value, dict) else key).split(".")
        node = tree
        for name in parents:
            node = node.setdefault(name, {})
            if not isinstance(node, dict):
                raise UsageError(f"{key}= sets part of {name}, which is also set as a whole. Drop one of the two.")
        node[leaf] = node[leaf] | value if isinstance(node.get(leaf), dict) and isinstance(value, dict) else value
    return tree


def sweep(words: list[str]) -> list[list[str]]:
    """Every combination of the values in sweeps such as seed=0,1 or seed=range(5)."""
    choices = []
    for word in words:
        key, text = _split(word)
        try:
            override = _parse(text)
        except HydraException:
            override = None
        if override is not None and override.is_discrete_sweep() and key not in _NOT_SWEPT:
            choices.append([f"{key}={value}" for value in override.sweep_string_iterator()])
        else:
            choices.append([word])
    return [list(combination) for combination in itertools.product(*choices)]
