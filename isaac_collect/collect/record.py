"""Whole episodes on disk, in the HDF5 layout of Isaac Lab's recorder and of robomimic."""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.collect.collector import Collector
from isaac_collect.envs.base import Env, Request, Step
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag
from isaac_collect.utils.imports import require
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.tensors import Key, Leaves, flatten, nest

SUFFIXES = (".hdf5", ".h5")
_LONGEST_EPISODE = 100_000
_MOST_IN_VAIN = 1000  # episodes in a row
_SECONDS_PER_SECOND_OF_COPYING = 10
_SPARE_BYTES = 2**20

Success = Callable[[TensorDict], Any]


def record(
    collector: Collector,
    path: str | os.PathLike,
    episodes: int,
    *,
    only_successes: bool = False,
    success: Sequence[str] | Success | None = None,
) -> Path:
    """Start new episodes, and write that many whole ones to a new HDF5 file. Short ones are not favoured.

    success: termination terms, by default one called "success". Or a function of an episode [T], which has `obs`,
        `actions`, `rewards`, `dones` and `terminated`.
    only_successes: leave out the other episodes.
    """
    check_count("episodes", episodes)
    check_flag("only_successes", only_successes)
    path = Path(path).expanduser()
    check_new_file(path)
    env = collector.env
    function = success if callable(success) else None
    terms = [] if callable(success) else success_terms(env, success)
    if only_successes and not (terms or function):
        raise UsageError("This task has no termination term called 'success'. Say what counts as one, with success=.")
    with _EpisodeFile(path, env) as file, _noting_steps(env, terms) as notes, collector.unstaggered():
        cutter = _Cutter(collector, episodes)
        in_vain = 0
        while file.count < episodes:
            for episode in cutter.ended_in(_steps_of(collector.collect(), notes, collector.training_envs), file):
                is_sound = bool((episode["valid"] | episode["truncated"]).all())
                is_success = _is_success(episode, function)
                if is_sound and (is_success or not only_successes):
                    file.add(episode, is_success)
                    in_vain = 0
                else:
                    in_vain += 1
            if in_vain >= max(_MOST_IN_VAIN, 10 * episodes):
                raise UsageError(
                    f"{in_vain} episodes in a row failed or had NaN, so {path} has only {file.count}. Use a better "
                    "policy, or keep the failures too."
                )
    return path


def check_new_file(path: Path) -> None:
    require("h5py", "data")
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} does not name an HDF5 file. End it in .hdf5.")
    if path.exists():
        raise UsageError(f"{path} exists. Remove it, or pick another name.")


def success_terms(env: Env, names: Sequence[str] | None) -> list[str]:
    terms = list(env.terminations())
    if names and not terms:
        raise UsageError("success names termination terms, and this task has none. Drop it.")
    if names is None:
        return [name for name in terms if name == "success"]
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        check_choice("termination term", name, terms)
    return names


def _is_success(episode: TensorDict, function: Success | None) -> bool | None:
    if function:
        return bool(function(episode))
    return bool(episode["success"][-1]) if "success" in episode else None


@contextmanager
def _noting_steps(env: Env, terms: list[str]) -> Iterator[list[Leaves]]:
    """For each step, what the batch lacks: the state before it, the action that ran, and whether it succeeded."""
    try:
        has_state = bool(env.read_state())
    except UsageError:
        has_state = False
    notes: list[Leaves] = []
    step = env.step

    def step_and_note(action: Tensor, request: Request) -> Step:
        state = env.read_state() if has_state else {}
        note = {("state", *key): x.clone() for key, x in state.items()}
        note["actions",] = env.action_that_runs(action)
        result = step(action, request)
        if terms:
            note["success",] = torch.stack([env.terminations()[name] for name in terms]).any(0)
        notes.append(note)
        return result

    with replaced(env, "step", step_and_note), replaced(env, "capturable", False):  # A graph would not take notes.
        yield notes


def _steps_of(batch: TensorDict, notes: list[Leaves], envs: Tensor) -> TensorDict:
    """[N, T], on the host."""
    steps = batch["steps"]
    entries = flatten(steps.select("obs", "terminated", "truncated", "valid", "reset_row", strict=False))
    entries["rewards",] = steps["reward"]
    entries["dones",] = steps["terminated"] | steps["truncated"]
    entries |= {key: torch.stack([note[key] for note in notes], 1)[envs] for key in notes[0]}
    notes.clear()
    return TensorDict(nest({key: x.cpu() for key, x in entries.items()}), steps.shape)


class _Cutter:
    """Follows an episode if it may still be needed when it starts. So its own length has no say in that."""

    def __init__(self, collector: Collector, wanted: int) -> None:
        self._wanted = wanted
        self._gap = int(collector.resets_late)  # steps between two episodes
        followed = range(min(wanted, collector.num_envs) if collector.env.can_restart else 0)
        self._pieces: dict[int, list[TensorDict]] = {env: [] for env in followed}
        self._start = [0] * collector.num_envs  # of each env's episode, in this rollout

    def ended_in(self, steps: TensorDict, file: "_EpisodeFile") -> Iterator[TensorDict]:
        for t, env in steps["dones"].T.nonzero().tolist():
            if env in self._pieces:
                yield torch.cat([*self._pieces.pop(env), steps[env, self._start[env] : t + 1]])
            self._start[env] = t + 1 + self._gap
            if file.count + len(self._pieces) < self._wanted:
                self._pieces[env] = []
        num_steps = steps.shape[1]
        for env, pieces in self._pieces.items():
            if self._start[env] < num_steps:
                pieces.append(steps[env, self._start[env] :].clone())
            if len(pieces) * num_steps > _LONGEST_EPISODE + 2 * num_steps:
                raise UsageError(f"An episode is still running after {_LONGEST_EPISODE} steps. Give it a time limit.")
        self._start = [max(0, start - num_steps) for start in self._start]


class _EpisodeFile:
    """A kill can ruin an HDF5 file that is being written. So we write a hidden one, and publish whole copies of it."""

    def __init__(self, path: Path, env: Env) -> None:
        self.count = 0
        self._path = path
        self._env = env
        self._hidden = path.with_name(f".{path.name}.partial")
        self._is_sound = True
        self._next_copy = 0.0

    def __enter__(self) -> "_EpisodeFile":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Through a file of Python's, a full disk is an OSError, and does not crash the library.
        self._stream = open(self._hidden, "w+b", buffering=0)
        self._file = require("h5py", "data").File(self._stream, "w")
        self._file.attrs["format_version"] = 0 if self._env.quaternions == "wxyz" else 1  # as the recorder tells them
        task = self._env.unwrapped
        name = getattr(getattr(task, "spec", None), "id", type(task).__name__)
        self._data = self._file.create_group("data")
        self._data.attrs.update(total=0, env_args=json.dumps({"env_name": str(name), "type": 2, "env_kwargs": {}}))
        return self

    def add(self, episode: TensorDict, is_success: bool | None) -> None:
        arrays = flatten(episode.select("obs", "actions", "rewards", "dones", "terminated"))
        for key, x in flatten(episode.get("state", {})).items():
            arrays["initial_state", *self._as_the_recorder_names(key)] = x[:1]
            arrays["states", *self._as_the_recorder_names(key)] = x[1:]
        self._check_room(sum(x.nbytes for x in arrays.values()))
        self._is_sound = False
        demo = self._data.create_group(f"demo_{self.count}")
        for key, x in arrays.items():
            demo["/".join(key)] = x.numpy()
        demo.attrs["num_samples"] = len(episode)
        if is_success is not None:
            demo.attrs["success"] = is_success
        if "reset_row" in episode:
            demo.attrs["reset_row"] = int(episode["reset_row"][0])
        self._data.attrs["total"] += len(episode)
        self._is_sound = True
        self.count += 1
        if time.monotonic() > self._next_copy:
            self._publish_a_copy()

    def _as_the_recorder_names(self, key: Key) -> Key:
        if not self._env.is_simulator:
            return key
        is_articulation = key[0] in self._env.joint_names()
        return ("articulation" if is_articulation else "rigid_object", *key)

    def _check_room(self, size: int) -> None:
        if shutil.disk_usage(self._path.parent).free < size + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))

    def _publish_a_copy(self) -> None:
        started = time.monotonic()
        self._is_sound = False
        self._file.flush()
        self._is_sound = True
        copy = self._hidden.with_suffix(".copy")
        try:
            shutil.copyfile(self._hidden, copy)
            with open(copy, "rb+") as file:
                os.fsync(file.fileno())
            copy.replace(self._path)
        finally:
            copy.unlink(missing_ok=True)
        self._next_copy = time.monotonic() + _SECONDS_PER_SECOND_OF_COPYING * (time.monotonic() - started)

    def __exit__(self, *details: object) -> None:
        try:
            with self._stream:
                self._file.close()
                os.fsync(self._stream.fileno())
            if self._is_sound and self.count:
                self._hidden.replace(self._path)
        finally:
            self._hidden.unlink(missing_ok=True)
