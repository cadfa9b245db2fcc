"""The checks on the code that a stored run names.

A run may come from a stranger. It may name your code and installed packages, but it may not bring code along. Nor may
it call a function that was not written to be a task, with arguments of its choosing.
"""

import functools
import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from isaac_collect.policy.actor_critic import ROLES
from isaac_collect.policy.user_modules import PARTS
from isaac_collect.run.config.learners import learner_class, settings_of_learner
from isaac_collect.run.config.schema import SETTINGS, section_of
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import class_names_in, import_named, package_of, qualified
from isaac_collect.utils.settings import Setting
from isaac_collect.utils.tensors import dotted, flatten

_NAMES_CODE = re.compile(r"[A-Za-z_][\w.-]*:[A-Za-z_][\w./-]*")  # module:attribute
# Isaac Lab evaluates a text that starts with `lambda`. The two options make Kit, Isaac Sim's runtime, run code.
_IS_CODE = re.compile(r"^\W*lambda\b|--exec\b|--ext-folder\b")

log = logging.getLogger("isaac_collect")


def check_config(config: Mapping[str, Any], folder: Path, typed: Mapping[str, Any]) -> None:
    """Refuses a run's config that names code which it may not.

    `typed` is what the user gave along with the run. It is trusted, and so are the modules in its `imports`.
    """
    trusted = set(_texts(typed))
    task = str(config.get("task"))
    options = {key: config.get(key) for key in ("env", "sim")}
    for text in set(_texts(options)) - trusted:
        if _IS_CODE.search(text):
            raise _refusal(folder, text, "is code")
        if _NAMES_CODE.fullmatch(text):
            _check_module(text, folder, trusted)
            module, _, attribute = text.partition(":")
            if "." in attribute and _locations(module):
                raise _refusal(folder, text, "reaches through one module into another")
    imports = [name for name in _texts(config.get("imports")) if name not in trusted]
    _check_modules([*imports, *_all_networks(config)], folder, trusted)
    _check_callables(_callables(config, SETTINGS), task, folder, trusted)
    _check_callables(_callables(config, _settings_of_users_learners(config)), task, folder, trusted)


def _check_callables(names: list[str], task: str, folder: Path, trusted: Collection[str]) -> None:
    names = [name for name in names if name not in trusted]
    _check_modules(names, folder, trusted)
    for name in names:
        if name.partition(":")[2].replace(".", "_").isidentifier():
            _check_callable(name, folder, is_factory=name == task)


def _settings_of_users_learners(config: Mapping[str, Any]) -> dict[str, Setting]:
    """Returns the settings of the user's learners. It imports their classes, so those must have been checked."""
    classes = _texts([config.get(key) for key in ("algorithm", "reward_models", "extra_learners")])
    return {
        f"{section_of(name)}.{key}": spec
        for name in classes
        for key, spec in settings_of_learner(learner_class(name)).items()
    }


def check_networks(checkpoint: Mapping[str, Any], config: Mapping[str, Any], folder: Path, imports: list[str]) -> None:
    """Refuses a checkpoint whose network classes are not those in its run's config, or may not be imported."""
    networks = _networks(checkpoint["policy_settings"])
    listed = _networks(config.get("policy"))
    for role, name in networks.items():
        if name != listed.get(role):
            raise UsageError(
                f"A checkpoint in {folder} names {name!r} for its {role}, and config.yaml does not. Nothing was "
                "imported. Use a checkpoint of this run."
            )
    _check_modules(list(networks.values()), folder, imports)
    for name in networks.values():
        _check_callable(name, folder, is_factory=False)


def check_agent_config(agent: Mapping[str, Any], path: Path, imports: Collection[str]) -> None:
    """Refuses another library's agent config that names a module which may not be imported."""
    names = [name for name in (*class_names_in(agent), *_mirror_functions(agent)) if ":" in name]
    is_in_a_run = path.parent.name == "params"  # rsl_rl's runs keep it in <run>/params/
    _check_modules(names, path.parent.parent if is_in_a_run else path, imports)


def modules_of(policy_settings: Any) -> list[str]:
    """Returns the modules of the user's classes that a policy's settings name."""
    return [name.partition(":")[0] for name in _networks(policy_settings).values()]


def named_code(config: Mapping[str, Any]) -> list[str]:
    """Returns every module, function and class that a config names."""
    return [*_texts(config.get("imports")), *_callables(config, SETTINGS), *_all_networks(config)]


def _all_networks(config: Mapping[str, Any]) -> list[str]:
    return [name for key in ("policy", "teacher_policy") for name in _networks(config.get(key)).values()]


def _mirror_functions(config: Any) -> Iterator[str]:
    """Yields the functions for symmetry that a config names, in rsl_rl's key `data_augmentation_func`."""
    if isinstance(config, Mapping):
        for key, value in config.items():
            if key == "data_augmentation_func":
                yield from map(qualified, _texts(value))
            else:
                yield from _mirror_functions(value)


def _callables(config: Mapping[str, Any], settings: Mapping[str, Setting]) -> list[str]:
    """Returns each `module:name` that the config holds in a setting for code, or as a mirror function."""
    code = [f"{key}." for key, spec in settings.items() if spec.code]
    named = []
    for key, value in flatten(config).items():
        first, _, rest = f"{dotted(key)}.".partition(".")
        spellings = f"{first}.{rest}", f"{section_of(first)}.{rest}"  # MyClass.name is my_class.name.
        if any(spelling.startswith(tuple(code)) for spelling in spellings):
            named.append(value)
    return [name for name in (*_texts(named), *_mirror_functions(config)) if ":" in name]


def remove_from_sys_path(folder: Path) -> None:
    """Removes a run folder from `sys.path`.

    A command may be started inside the folder, whose files could then stand in for any optional package.
    """
    sys.path[:] = [entry for entry in sys.path if not _is_inside(Path(entry), folder)]


def _texts(value: Any) -> Iterator[str]:
    """Yields every string within a nested value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _networks(policy: Any) -> dict[str, str]:
    """Returns each `module:Class` in a policy's settings, by the words that an error uses for its place."""
    named: dict[str, Any] = {}
    if isinstance(policy, Mapping):
        for role in ROLES:
            if isinstance(policy.get(role), Mapping):
                named |= {f"{role} {part}": policy[role].get(part) for part in PARTS}
        named["distribution"] = policy.get("distribution")
    named |= {f"model's class {n}": name for n, name in enumerate(sorted(class_names_in(policy)), 1)}
    return {role: str(name) for role, name in named.items() if ":" in str(name)}


def _refusal(folder: Path, name: str, why: str) -> UsageError:
    return UsageError(
        f"The run {folder} names {name!r}, which {why}. It is refused, since a run must not choose what code runs. "
        "If you trust it, give that setting yourself on the command line, or for a module imports=[<module>]."
    )


def _check_modules(names: list[str], folder: Path, trusted: Collection[str]) -> None:
    for name in names:
        _check_module(name, folder, trusted)
    for module in dict.fromkeys(name.partition(":")[0] for name in names):
        if module not in sys.modules and (locations := _locations(module)):
            log.info("The run imports %s, from %s.", module, locations[-1])


def _check_module(name: str, folder: Path, trusted: Collection[str]) -> None:
    module = name.partition(":")[0]
    if _is_standard(module) and name not in sys.modules:  # To import a module again runs nothing.
        raise _refusal(folder, name, "is part of Python's standard library")
    if module in trusted or module in sys.modules:
        return
    if module.endswith(".__main__"):
        raise _refusal(folder, name, "is a program")
    if any(_is_inside(location, folder) for location in _locations(module)):
        raise _refusal(folder, name, "is a file inside the run folder")


def _check_callable(name: str, folder: Path, is_factory: bool) -> None:
    """Imports `name`, and refuses what a run may not call. `is_factory`: it is the task, which builds the env."""
    found = import_named(name)
    function = found.func if isinstance(found, functools.partial) else found
    home = getattr(function, "__module__", None) or "builtins"
    if _is_standard(home):
        raise _refusal(folder, name, "leads into Python's standard library")
    if is_factory and (is_installed(home) or home.startswith("isaac_collect")) and not _takes_num_envs(found):
        raise _refusal(folder, name, "is a library's function without a num_envs argument")


def _takes_num_envs(factory: Any) -> bool:
    try:
        return "num_envs" in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False


def _is_standard(module: str) -> bool:
    return package_of(module) in sys.stdlib_module_names - {"__main__"}


def is_installed(module: str) -> bool:
    """Whether a module that is imported already lies in site-packages or dist-packages."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def _is_inside(path: Path, folder: Path) -> bool:
    """Whether `path` or one of its parents resolves into `folder`, so a symlink that leads out counts too."""
    return any(place.resolve().is_relative_to(folder.resolve()) for place in (path, *path.absolute().parents))


def _locations(module: str) -> list[Path]:
    """Returns the files and folders that importing `module` would run or enter, found without running any."""
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    found: list[str] = []
    for part in (*rest, None):
        if spec is None:
            break
        folders = list(spec.submodule_search_locations or ())
        found += folders
        if spec.has_location:
            found.append(str(spec.origin))
        spec = PathFinder.find_spec(part, folders) if part else None
    return list(map(Path, found))
