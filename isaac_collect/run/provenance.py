"""What a run needs to be understood later: the env's whole config, package versions, and the state of the code."""

import importlib.metadata
import inspect
import logging
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from isaac_collect.envs.base import Env
from isaac_collect.run.config import trust
from isaac_collect.run.config.schema import TrainConfig

FILES = ("env.yaml", "versions.yaml", "git.diff")
_LONGEST_ARRAY = 4096  # elements. Of a larger array, only the shape is recorded.
_DEEPEST = 32  # levels of nesting, which ends the recursion if a config holds itself
_LONGEST_DIFF = 2**23  # characters

log = logging.getLogger("isaac_collect")


def describe_run(config: TrainConfig, env: Env) -> dict[str, str]:
    """Return the text of each of `FILES`. There is no git.diff if none of the code is in a repository."""
    unwrapped = env.unwrapped
    env_modules = [type(unwrapped).__module__, type(getattr(unwrapped, "cfg", unwrapped)).__module__]
    named_modules = [name.partition(":")[0] for name in trust.named_code(config.to_dict())]
    repositories = dict.fromkeys(_repositories(env_modules + named_modules))
    texts = _as_yaml(_env_config(unwrapped)), _versions(), "".join(map(_git_state, repositories))
    return {name: text for name, text in zip(FILES, texts) if text}


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump(_plain(value), sort_keys=False, allow_unicode=True)


def _env_config(env: Any) -> Any:
    """Return a simulator's `cfg`, or else the env's class with its simple public attributes."""
    if getattr(env, "cfg", None):
        return env.cfg
    attributes = {name: getattr(env, name, None) for name in dir(type(env)) if name.isupper()} | vars(env)
    simple = bool | int | float | str | None
    settings: dict[str, Any] = {
        name: x for name, x in attributes.items() if not name.startswith("_") and isinstance(x, simple)
    }
    spec = getattr(env, "spec", None)  # Gymnasium's
    if is_dataclass(spec):
        settings["spec"] = spec
    return {"class": type(env)} | settings


def _plain(value: Any, depth: int = 0) -> Any:
    """Return the value as plain data. Functions and classes become names, so loading the file runs nothing."""
    if isinstance(value, Enum | slice | range | Path | torch.device):
        return str(value)
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        if np.prod(value.shape) <= _LONGEST_ARRAY:
            return value.tolist()
        return f"an array {list(value.shape)}"
    for builtin in (bool, int, float, str):
        if isinstance(value, builtin):
            return builtin(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"{value.__module__}:{value.__qualname__}"
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return [_plain(item, depth + 1) for item in value]
    if value is None:
        return None
    return f"an instance of {_plain(type(value))}"


@cache
def _versions() -> str:
    packages: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        if metadata["Name"]:  # The first on the path is the one that is imported.
            packages.setdefault(metadata["Name"], metadata["Version"])
    return _as_yaml({"python": platform.python_version(), "cuda": torch.version.cuda} | dict(sorted(packages.items())))


def _git(folder: Path, *words: str) -> str:
    """Return the output of a git command, which is empty outside a repository.

    A repository's config can name programs to run, so those are switched off.
    """
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *words]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("The run does not record the git state of %s (%s).", folder, error)
        return ""


def _repositories(modules: list[str]) -> Iterator[Path]:
    """Yield the repository of each module that is in one and is not an installed package."""
    for module in dict.fromkeys(modules):
        file = getattr(sys.modules.get(module), "__file__", None)
        if not file or trust.is_installed(module):
            continue
        top = _git(Path(file).parent, "rev-parse", "--show-toplevel")
        if top:
            yield Path(top.rstrip("\n"))


def _git_state(repository: Path) -> str:
    """Return the uncommitted changes as a diff, below comments with the commit and the status."""
    status = _git(repository, "status", "--short", "--branch").splitlines()
    lines = [f"repository {repository}", f"commit {_git(repository, 'rev-parse', 'HEAD').strip()}", *status]
    diff = _git(repository, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD")
    if len(diff) > _LONGEST_DIFF:
        log.warning("The uncommitted changes in %s exceed 8 MiB, so the run lists only their files.", repository)
        diff = ""
    return "".join(f"# {line}\n" for line in lines) + diff
