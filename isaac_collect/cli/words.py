"""The command line's words: Hydra's flags, other launchers' spellings, and `key=value` in Hydra's grammar."""

import argparse
import csv
import os
import re
from dataclasses import dataclass
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from isaac_collect.compat.agent_config import our_key
from isaac_collect.errors import UsageError

_PATH_KEYS = ("run_dir", "resume", "run", "init_from", "teacher", "config", "out", "video", "states", "resets.path")
_NAME_KEYS = ("task", "agent", "wandb.name", "wandb.group", "wandb.project", "wandb.entity", "amp.obs_group")
_TEXT_KEYS = (*_PATH_KEYS, *_NAME_KEYS, "amp.motions", "amp.clips", "resets.weights", "resets.decimal")  # as typed
_LIST_KEYS = ("imports", "presets", "logger", "resets.success", "extras", "reward_models")  # a,b means [a,b]
_NOT_SWEPT = ("run_dir", "imports", "logger", "resets.success", "extras", "reward_models")
_ISAAC_LAB_NAMES = {
    "max_iterations": "iterations",
    "run_name": "wandb.name",
    "experiment_name": "wandb.group",
    "log_project_name": "wandb.project",
    **{name: f"sim.{name}" for name in ("headless", "enable_cameras", "frontend", "physics", "renderer", "visualizer")},
}
_SWITCHES = ("headless", "enable_cameras", "video", "viewer", "compile", "profile")


@dataclass(frozen=True)
class CommandLine:
    words: list[str]
    config_dir: str | None
    config_name: str
    show: str | None
    multirun: bool

    def flags(self) -> list[str]:
        return [f"--config-name={self.config_name}", *[f"--config-dir={self.config_dir}"] * bool(self.config_dir)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def read_command_line(arguments: list[str]) -> CommandLine:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn", default="train")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--multirun", "-m", action="store_true")
    for moot in ("--resolve", "--distributed"):  # We always resolve, and see torchrun by ourselves.
        parser.add_argument(moot, action="store_true")
    flags, rest = parser.parse_known_args(arguments)
    words = []
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):  # Isaac Lab's and mjlab's `--key value`, and a wandb sweep's `--key=value`
            key, equals, text = word[2:].partition("=")
            has_no_value = not rest or rest[0].startswith("--") or "=" in rest[0]
            if not equals:
                text = "true" if key in _SWITCHES and has_no_value else rest.pop(0) if rest else ""
            word = f"{key.replace('-', '_')}={text}"
        words.append(_in_our_spelling(word))
    return CommandLine(words, flags.config_dir, flags.config_name, flags.cfg, flags.multirun)


def _in_our_spelling(word: str) -> str:
    sign, key, text = split(word)
    return sign + usual_name(key) + ("" if text is None else f"={text}")


def usual_name(key: str) -> str:
    return our_key(key) if key.startswith("agent.") else _ISAAC_LAB_NAMES.get(key, key)


def split(word: str) -> tuple[str, str, str | None]:
    """Hydra's `+`, `++` or `~`; the key; and the value's text, which a deletion need not have."""
    match = re.fullmatch(r"(\+*|~)([^-+~=][^=]*)(?:=(.*))?", word, re.DOTALL)
    if not match or (match[3] is None and match[1] != "~"):
        raise UsageError(f"Cannot read {word!r}. Settings are written key=value, such as num_envs=1024; see --help.")
    return match[1], match[2], match[3]


def parsed(text: str | None) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def is_swept(word: str) -> bool:
    _, key, text = split(word)
    is_a_path = key in (*_PATH_KEYS, "amp.motions") and os.path.exists(text or "")
    override = None if key in _NOT_SWEPT or is_a_path else parsed(text)
    return override is not None and override.is_sweep_override()


def literal(value: Any) -> Any:
    """With every `${` escaped, so that OmegaConf leaves text as it is."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def value_of(key: str, text: str) -> Any:
    if key == "amp.motions" and re.fullmatch(r"\[.*\]", text) and not os.path.exists(text):
        paths = next(csv.reader([text[1:-1]], skipinitialspace=True, quotechar="'" if text[1] == "'" else '"'))
        return [value_of(key, path.strip()) for path in paths]
    if key in _TEXT_KEYS:
        if not text:
            raise UsageError(f"{key}= has no value. Give it one, or leave it out.")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return literal(text[1:-1] if quoted else None if text in ("null", "None") else text)
    if key in _LIST_KEYS and not text.startswith(("[", "${")):
        return [] if text.lower() in ("null", "none", "") else text.strip("'\"").split(",")
    if not re.search("['\"]", text):  # Python's None, as Isaac Lab and wandb write it
        text = re.sub(r"(?<![^\[,:\s])None(?![^\],}\s])", "null", text)
    override = parsed(text)
    if (override is None or override.is_sweep_override()) and os.path.exists(os.path.expanduser(text)):
        return literal(text)  # a path in the task's own config, which Hydra's grammar cannot hold
    if override is None:
        raise UsageError(f"Cannot read the value of {key}={text}. Check its brackets, or quote it: {key}=\"'...'\".")
    if override.is_sweep_override():
        raise UsageError(
            f"{key}={text} has several values. Write a list as [{text}], or add --multirun for one run each."
        )
    return override.value()
