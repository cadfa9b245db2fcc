"""Finds a task by its name."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import torch

from isaac_collect.devices import rank_device, resolve_device
from isaac_collect.envs.base import Env
from isaac_collect.envs.builtin import TASKS
from isaac_collect.envs.sims import isaac_versions
from isaac_collect.errors import UsageError, check_count, import_named, unknown
from isaac_collect.tasks.simulators import IsaacLabStarter, MjlabStarter, launcher_options
from isaac_collect.tasks.starters import BuiltinStarter, FactoryStarter, GymnasiumStarter, Launch, Starter

INSTALL = {
    "Isaac Lab": "with Python 3.12, `pip install isaaclab==3.0.0`, then `pip install . torch==2.11.0` in our checkout",
    "mjlab": "`pip install mjlab torch==2.11.0`, then `pip install . torch==2.11.0` in our checkout",
}


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _gym_ids(isaac_lab: bool) -> list[str]:
    return [name for name, spec in gymnasium.registry.items() if ("env_cfg_entry_point" in spec.kwargs) == isaac_lab]


def available_tasks(
    imports: Sequence[str] = (), sim: dict[str, Any] | None = None, device: torch.device | None = None
) -> dict[str, list[str] | None]:
    """Task names by simulator; None for a simulator that is not installed."""
    has_isaac_lab, has_mjlab = _installed("isaaclab"), _installed("mjlab")
    if has_isaac_lab:
        isaac_versions.register_tasks(launcher_options(sim or {}, device or rank_device("auto")))
        for entry_point in importlib.metadata.entry_points(group="isaaclab.tasks"):  # as Isaac Lab's own commands do
            entry_point.load()
    if has_mjlab:
        importlib.import_module("mjlab.tasks")
    for name in imports:
        import_named(name)
    return {
        "built-in": list(TASKS),
        "Isaac Lab": sorted(_gym_ids(isaac_lab=True)) if has_isaac_lab else None,
        "mjlab": importlib.import_module("mjlab.tasks.registry").list_tasks() if has_mjlab else None,
        "Gymnasium": sorted(_gym_ids(isaac_lab=False)),
    }


def find_task(
    name: str,
    imports: Sequence[str],
    env: dict[str, Any],
    presets: list[str],
    sim: dict[str, Any],
    device: torch.device,
) -> Starter:
    starter = _find(name, imports, env, presets, sim, device)
    if (presets or sim not in ({}, {"headless": True})) and not isinstance(starter, IsaacLabStarter):
        raise UsageError(f"presets= and sim.* are for Isaac Lab tasks. Set the options of {name} with env.<name>=.")
    return starter


def _find(
    name: str,
    imports: Sequence[str],
    env: dict[str, Any],
    presets: list[str],
    sim: dict[str, Any],
    device: torch.device,
) -> Starter:
    module, colon, attribute = name.partition(":")
    is_factory = bool(colon) and attribute.replace(".", "_").isidentifier()
    if name in TASKS or is_factory:  # For the other tasks, the simulators are imported first.
        for package in imports:
            import_named(package)
    if name in TASKS:
        return BuiltinStarter(name, env)
    if name in _gym_ids(isaac_lab=False) and not imports:
        return GymnasiumStarter(name, env)
    if is_factory:
        factory = import_named(name)
        if not callable(factory):
            raise UsageError(f"task={name} is not callable. Name a function or class that takes num_envs and device.")
        return FactoryStarter(name, env, factory=factory)
    if colon:  # Gymnasium's form: the package that registers the id, then the id
        imports, name = [*imports, module], attribute
    tasks = available_tasks(imports, sim, device)
    for simulator, kind in (("Isaac Lab", IsaacLabStarter), ("mjlab", MjlabStarter), ("Gymnasium", GymnasiumStarter)):
        if name in (tasks[simulator] or ()):
            return kind(name, env, presets, sim)
    for simulator, prefix in (("Isaac Lab", "isaac"), ("mjlab", "mjlab")):
        if name.lower().startswith(prefix) and tasks[simulator] is None:
            raise UsageError(
                f"The task {name} needs {simulator}, which is not installed. To install it: {INSTALL[simulator]}."
            )
    error = unknown("task", name, (task for names in tasks.values() for task in names or ()))
    raise UsageError(f"{error} `isaac-collect tasks` lists them. For a task of your own, add imports=[your_package].")


@contextmanager
def launch(
    task: str,
    num_envs: int,
    device: str | torch.device = "auto",
    seed: int = 0,
    *,
    env: dict[str, Any] | None = None,
    presets: Sequence[str] = (),
    sim: dict[str, Any] | None = None,
) -> Iterator[Env]:
    """Start any task that `task=` takes on the command line, and close its env afterwards."""
    check_count("num_envs", num_envs)
    device = rank_device(device) if device == "auto" else resolve_device(device)
    starter = find_task(task, (), env or {}, list(presets), sim or {}, device)
    with starter.open(Launch(num_envs, device, seed)) as opened:
        yield opened
