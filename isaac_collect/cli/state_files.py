"""Writes files of start states: those that a policy has visited, and those from which it has failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.resets.sources import SOURCE_EPISODE
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.folder import write_atomically
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.tensors import Leaves, dotted, flatten

STEPS_BEFORE = [10, 30]
MAX_STEPS_BEFORE = 1000
_MAX_BYTES = 2**31


def check_new_states_file(key: str, path: Path) -> None:
    if path.suffix != ".npz":
        raise UsageError(f"{key}={path} must end in .npz.")
    if path.exists():
        raise UsageError(f"{path} exists. Remove it, or pick another {key}=.")


def _check_size(env: Env, rows: int, fix: str) -> None:
    size = rows * sum(x[0].nbytes for x in env.read_state().values())
    if size > _MAX_BYTES:
        raise UsageError(f"The states would take {size / 2**30:.1f} GiB, and the limit is 2. {fix}")


def _write(path: Path, states: Leaves, episodes: Tensor) -> int:
    """Writes the rows that are finite, each with the number of its episode. Returns how many those are."""
    fields = {dotted(key): x for key, x in states.items()} | {SOURCE_EPISODE: episodes}
    is_finite = torch.stack([x.reshape(len(x), -1).isfinite().all(1) for x in fields.values()]).all(0)
    arrays: Any = {name: x[is_finite].numpy() for name, x in fields.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, lambda file: np.savez(file, **arrays))
    return int(is_finite.sum())


@contextmanager
def recording_states(env: Env, path: Path, steps: int) -> Iterator[None]:
    """Records each env's state before each of its steps, and writes them at the end, by time and then by env."""
    _check_size(env, steps * env.num_envs, "Lower iterations=.")
    step = env.step
    seen: list[Leaves] = []
    episodes = [torch.arange(env.num_envs)]  # Adding num_envs at each end keeps the numbers unique.

    def record_and_step(*arguments: Any) -> Any:
        seen.append({key: x.to("cpu", copy=True) for key, x in env.read_state().items()})
        result = step(*arguments)
        episodes.append(episodes[-1] + env.num_envs * (result.terminated | result.truncated).cpu())
        return result

    with replaced(env, "step", record_and_step), replaced(env, "capturable", False):  # A graph would record nothing.
        yield
    states = {key: torch.cat([state[key] for state in seen]) for key in seen[0]}
    print(f"Wrote {_write(path, states, torch.cat(episodes[:-1]))} states to {path}")


class FailureFile(NamedTuple):
    """Where `evaluate` writes the states from shortly before each failure."""

    path: Path
    steps_before: range

    @classmethod
    def taken_from(cls, overrides: Overrides) -> Self | None:
        path = overrides.take("failures")
        steps = overrides.take("steps_before")
        if path is None:
            if steps is not None:
                raise UsageError("steps_before= is for the states before failures. Add failures=<file.npz>.")
            return None
        file = cls(Path(str(path)).expanduser(), _as_range(STEPS_BEFORE if steps is None else steps))
        check_new_states_file("failures", file.path)
        return file

    def check_size(self, env: Env, episodes: int) -> None:
        _check_size(env, episodes * len(self.steps_before), "Lower episodes=, or narrow steps_before=.")

    def write(self, records: TensorDict, success_terms: list[str]) -> str:
        """Writes the states of the failed episodes among `records`. Returns a message for the user."""
        last_states = records["last_states"]
        has_failed = _has_failed(records, success_terms)
        if not has_failed.any():
            return f"No episode has failed, so {self.path} is not written. Make the task harder, or raise episodes=."
        is_kept = last_states["is_in_episode"] & has_failed[:, None]
        if not is_kept.any():
            return f"Each failure came too early for steps_before=, so {self.path} is not written. Lower that."
        states = {key: x[is_kept] for key, x in flatten(last_states["states"]).items()}
        episodes = is_kept.nonzero()[:, 0]
        count = _write(self.path, states, episodes)
        return f"Wrote {count} states from before {len(episodes.unique())} failures to {self.path}"


def _as_range(steps: Any) -> range:
    ends = steps if isinstance(steps, list) else [steps, steps]
    if len(ends) != 2 or not all(type(end) is int and 1 <= end <= MAX_STEPS_BEFORE for end in ends):
        raise UsageError(
            f"steps_before is {steps!r}. Give a number of steps from 1 to {MAX_STEPS_BEFORE}, or two, as in [10,30]."
        )
    return range(min(ends), max(ends) + 1)


def _has_failed(records: TensorDict, success_terms: list[str]) -> Tensor:
    """A failure is what it is for `resets.order=failures`. An episode that blew up is none of the policy's."""
    has_failed = records["terminated"]
    if success_terms:
        has_failed = ~torch.stack([records["termination", name] for name in success_terms]).any(0)
    return has_failed & ~records["nonfinite"]
