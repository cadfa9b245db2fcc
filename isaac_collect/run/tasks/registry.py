"""Finds a task by its name: a built-in task, a factory, a Gymnasium env or a simulator's task."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import torch

from isaac_collect.envs.base import Env
from isaac_collect.envs.builtin import TASKS
from isaac_collect.envs.task import TaskEnv
from isaac_collect.envs.wrap import make, wrap
from isaac_collect.run.config.schema import PHYSICS, device_for
from isaac_collect.run.tasks.loader import Launch, TaskLoader
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_choice, check_count, unknown
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.objects import innermost
from isaac_collect.utils.ranks import rank_device

# By name, so that each is imported only when needed. The first whose registry has the task opens it.
_LOADERS = {
    "Isaac Lab": "isaac_collect.run.tasks.simulators:IsaacLabLoader",
    "mjlab": "isaac_collect.run.tasks.simulators:MjlabLoader",
    "Gymnasium": "isaac_collect.run.tasks.registry:GymnasiumLoader",
}
INSTALL = {
    "Isaac Lab": "with Python 3.12, `pip install isaaclab==3.0.0`, then `pip install . torch==2.11.0` in our checkout",
    "mjlab": "`pip install mjlab torch==2.11.0`, then `pip install . torch==2.11.0` in our checkout",
}


class BuiltinLoader(TaskLoader):
    """Opens one of the tasks that are written in torch and ship with the library."""

    def shipped_defaults(self) -> list[str]:
        return [self.name]

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        misplaced = self.env.keys() & {"num_envs", "device", "seed"}
        if misplaced:
            name = misplaced.pop()
            raise UsageError(f"env.{name} is a setting of the run. Use {name}=.")
        yield make(self.name, launch.num_envs, launch.device, launch.seed, **self.env)


@dataclass
class FactoryLoader(TaskLoader):
    """Opens `task=module:factory`, by calling the user's function or class."""

    factory: Callable[..., Any] = field(kw_only=True)
    may_be_mjlab = True

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        arguments = {"num_envs": launch.num_envs, "device": str(launch.device), **self.env}
        signature = inspect.signature(self.factory)
        takes_seed = "seed" in signature.parameters
        if takes_seed:
            arguments.setdefault("seed", launch.seed)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise UsageError(
                f"{self.name} is called with num_envs, device and the env.* settings, but {error}."
            ) from error
        made = self.factory(**arguments)
        # Each run's and each rank's seed must reach the env, also where its factory takes none.
        if not takes_seed and isinstance(made, gymnasium.vector.VectorEnv):
            _seed_vector_env(made, launch.seed)
        env = wrap(made, device=launch.device)
        if not takes_seed and isinstance(env, TaskEnv):
            env.reseed(launch.seed)
        try:
            yield env
        finally:
            if hasattr(made, "close"):
                made.close()


class GymnasiumLoader(TaskLoader):
    """Opens a registered Gymnasium env, as a vector env that resets within the same step."""

    def shipped_defaults(self) -> list[str]:
        return ["gymnasium", self.name]

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        rendering: dict[str, Any] = {}
        if launch.video:
            rendering["render_mode"] = "rgb_array"
        elif launch.viewer:
            rendering["render_mode"] = "human"
        try:
            made = gymnasium.make_vec(
                self.name,
                launch.num_envs,
                vectorization_mode="sync",
                vector_kwargs={"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP},
                **self.env | rendering,
            )
        except (gymnasium.error.Error, TypeError, ImportError) as error:
            raise UsageError(
                f"Gymnasium cannot build {self.name}: {str(error).split(' was raised from')[0]}"
            ) from error
        with closing(made):
            _seed_vector_env(made, launch.seed)
            yield wrap(made, device=launch.device)


def _seed_vector_env(env: gymnasium.vector.VectorEnv, seed: int) -> None:
    env.reset(seed=seed * env.num_envs)  # Gymnasium adds i for env i. The product keeps runs' seeds apart.


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _gym_ids(isaac_lab: bool) -> list[str]:
    """Return the ids in Gymnasium's registry: either Isaac Lab's tasks, or all the others."""
    return [name for name, spec in gymnasium.registry.items() if ("env_cfg_entry_point" in spec.kwargs) == isaac_lab]


def available_tasks(
    imports: Sequence[str] = (), sim: dict[str, Any] | None = None, device: torch.device | None = None
) -> dict[str, list[str] | None]:
    """Return the task names by simulator, with None for a simulator that is not installed."""
    has_isaac_lab = _installed("isaaclab")
    has_mjlab = _installed("mjlab")
    if has_isaac_lab:
        from isaac_collect.run.tasks.simulators import register_isaac_lab_tasks

        register_isaac_lab_tasks(sim or {}, device or rank_device("auto"))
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
) -> TaskLoader:
    """Return the loader for `task=name`, and check that it can use the other settings.

    `imports`, `env`, `presets` and `sim` are the run's settings of those names.
    """
    loader = _find(name, imports, env, presets, sim, device)
    if "physics" in sim and not loader.has_launcher:
        check_choice("physics", sim["physics"], PHYSICS)
    if (presets or sim not in ({}, {"headless": True})) and not loader.has_launcher:
        raise UsageError(f"presets= and sim.* are for Isaac Lab tasks. Set the options of {name} with env.<name>=.")
    return loader


def is_factory(name: str) -> bool:
    """Return whether the name is `module:attribute`, and not Gymnasium's `module:Env-v0`."""
    return name.partition(":")[2].replace(".", "_").isidentifier()


def _find(
    name: str,
    imports: Sequence[str],
    env: dict[str, Any],
    presets: list[str],
    sim: dict[str, Any],
    device: torch.device,
) -> TaskLoader:
    module, colon, attribute = name.partition(":")
    if name in TASKS or is_factory(name):  # For the other tasks, the simulators are imported first.
        for package in imports:
            import_named(package)
    if name in TASKS:
        return BuiltinLoader(name, env)
    # A shortcut that imports no simulator
    if name in _gym_ids(isaac_lab=False) and not imports:
        return GymnasiumLoader(name, env)
    if is_factory(name):
        factory = import_named(name)
        if not callable(factory):
            raise UsageError(f"task={name} is not callable. Name a function or class that takes num_envs and device.")
        return FactoryLoader(name, env, factory=factory)
    if colon:  # Gymnasium's form: the package that registers the id, then the id
        imports = [*imports, module]
        name = attribute
    tasks = available_tasks(imports, sim, device)
    for simulator, loader in _LOADERS.items():
        if name in (tasks[simulator] or ()):
            return import_named(loader)(name, env, presets, sim)
    for simulator, prefix in (("Isaac Lab", "isaac"), ("mjlab", "mjlab")):
        if name.lower().startswith(prefix) and tasks[simulator] is None:
            raise UsageError(
                f"The task {name} needs {simulator}, which is not installed. To install it: {INSTALL[simulator]}."
            )
    error = unknown("task", name, (task for names in tasks.values() for task in names or ()))
    raise UsageError(f"{error} `isaac-collect tasks` lists them. For a task of your own, add imports=[your_package].")


def stepping_with(env: Any, physics: str) -> AbstractContextManager[None]:
    """Return a context in which the env steps with `physics`: "auto" for its own engine, "c" for MuJoCo's C one."""
    if physics == "auto":
        return nullcontext()
    from isaac_collect.sims.c_physics import c_physics

    return c_physics(innermost(env))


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
    physics: str = "auto",
) -> Iterator[Env]:
    """Start any task that `task=` takes on the command line, and close its env afterwards."""
    check_count("num_envs", num_envs)
    check_choice("physics", physics, PHYSICS)
    device = device_for(device, physics)
    device = rank_device(device) if device == "auto" else resolve_device(device)
    loader = find_task(task, (), env or {}, list(presets), sim or {}, device)
    loader.check_physics(physics)
    with loader.open(Launch(num_envs, device, seed)) as opened, stepping_with(opened, physics):
        yield opened
