"""Where a task's name leads: a built-in task, a factory or a Gymnasium env."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import torch

from isaac_collect.envs.base import Env
from isaac_collect.envs.task import TaskEnv
from isaac_collect.envs.wrap import make, wrap
from isaac_collect.errors import UsageError


@dataclass(frozen=True)
class Launch:
    num_envs: int
    device: torch.device
    seed: int
    play: bool = False
    video: bool = False
    viewer: bool = False


@dataclass
class Starter(ABC):
    name: str
    env: dict[str, Any] = field(default_factory=dict)
    presets: list[str] = field(default_factory=list)
    sim: dict[str, Any] = field(default_factory=dict)

    def shipped_defaults(self) -> list[str]:
        """The files in configs/task that apply, if they exist."""
        return []

    def agent_defaults(self, agent: str | None, user: dict[str, Any]) -> dict[str, Any]:
        if agent not in (None, "none"):
            raise UsageError(f"{self.name} has no agent configs to pick from. Drop agent=.")
        return {}

    @abstractmethod
    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]: ...


class BuiltinStarter(Starter):
    def shipped_defaults(self) -> list[str]:
        return [self.name]

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        for name in self.env.keys() & {"num_envs", "device", "seed"}:
            raise UsageError(f"env.{name} is a setting of the run. Use {name}=.")
        yield make(self.name, launch.num_envs, launch.device, launch.seed, **self.env)


@dataclass
class FactoryStarter(Starter):
    factory: Callable[..., Any] = field(kw_only=True)

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        arguments = {"num_envs": launch.num_envs, "device": str(launch.device), **self.env}
        signature = inspect.signature(self.factory)
        if "seed" in signature.parameters:
            arguments.setdefault("seed", launch.seed)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise UsageError(
                f"{self.name} is called with num_envs, device and the env.* settings, but {error}."
            ) from error
        made = self.factory(**arguments)
        # Each run's and each rank's seed must reach the env, also where its factory takes none.
        if "seed" not in signature.parameters and isinstance(made, gymnasium.vector.VectorEnv):
            _seed_vector_env(made, launch.seed)
        env = wrap(made, device=launch.device)
        if "seed" not in signature.parameters and isinstance(env, TaskEnv):
            env.reseed(launch.seed)
        try:
            yield env
        finally:
            if hasattr(made, "close"):
                made.close()


class GymnasiumStarter(Starter):
    def shipped_defaults(self) -> list[str]:
        return ["gymnasium", self.name]

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        rendering: Any = (
            {"render_mode": "rgb_array" if launch.video else "human"} if launch.video or launch.viewer else {}
        )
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
    env.reset(seed=seed * env.num_envs)  # Env i gets seed + i, so runs must not overlap.
