"""The interface through which a run opens a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from isaac_collect.envs.base import Env
from isaac_collect.utils.errors import UsageError


@dataclass(frozen=True)
class Launch:
    """How to open a task's env: its size, device and seed, and whether it is for playing or rendering."""

    num_envs: int
    device: torch.device
    seed: int
    play: bool = False  # use the task's config for playing, if it has one
    video: bool = False
    viewer: bool = False
    log_dir: str | None = None  # where the env may write files of its own
    typed_env: dict[str, Any] = field(default_factory=dict)  # for `play`: the `env.*` given to that command


@dataclass
class TaskLoader(ABC):
    """A task that has been found but not started. It tells its default settings, and opens its env.

    `env`, `presets` and `sim` are the run's settings of those names.
    """

    name: str
    env: dict[str, Any] = field(default_factory=dict)
    presets: list[str] = field(default_factory=list)
    sim: dict[str, Any] = field(default_factory=dict)
    has_launcher = False  # True for Isaac Lab, whose launcher takes `presets` and `sim`
    may_be_mjlab = False  # True if the env may turn out to be mjlab's, which `physics=c` needs

    def check_physics(self, physics: str) -> None:
        """Refuse the C engine before another simulator takes its time to start."""
        if physics == "c" and not self.may_be_mjlab:
            raise UsageError(f"physics=c is for mjlab's tasks, and {self.name} is none. Use physics=auto.")

    def shipped_defaults(self) -> list[str]:
        """Return the names of the files in configs/task_defaults that apply, if they exist."""
        return []

    def agent_defaults(self, agent: str | None, user: dict[str, Any]) -> dict[str, Any]:
        """Return the run's settings that the task's agent config gives. `user` is what the user has set."""
        if agent not in (None, "none"):
            raise UsageError(f"{self.name} has no agent configs to pick from. Drop agent=.")
        return {}

    @abstractmethod
    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]: ...
