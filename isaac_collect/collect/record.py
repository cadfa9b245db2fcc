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
_LONGEST_EPISODE = 100_000  # steps
_MAX_REJECTED = 1000  # episodes in a row that may be left out before `record` gives up, at the least
_SECONDS_PER_SECOND_OF_COPYING = 10  # After a copy of the file, the next waits this many times as long as it took.
_SPARE_BYTES = 2**20  # of disk space that must stay free after an episode is written

Success = Callable[[TensorDict], Any]


def record(
    collector: Collector,
    path: str | os.PathLike,
    episodes: int,
    *,
    only_successes: bool = False,
    success: Sequence[str] | Success | None = None,
) -> Path:
    """Starts new episodes, and writes that many whole ones to a new HDF5 file. Short ones are not favoured.

    success: termination terms, by default one called "success". Or a function of an episode [T], which has `obs`,
        `actions`, `rewards`, `dones` and `terminated`.
    only_successes: leave out the other episodes.
    """
    check_count("episodes", episodes)
    check_flag("only_successes", only_successes)
    path = Path(path).expanduser()
    check_new_file(path)
    env = collector.env
    function: Success | None = None
    terms: list[str] = []
    if callable(success):
        function = success
    else:
        terms = success_terms(env, success)
    if only_successes and not (terms or function):
        raise UsageError("This task has no termination term called 'success'. Say what counts as one, with success=.")
    with _EpisodeFile(path, env) as file, _recording_steps(env, terms) as notes, collector.unstaggered():
        splitter = _EpisodeSplitter(collector, episodes)
        rejected = 0
        while file.count < episodes:
            steps = _steps_on_host(collector.collect(), notes, collector.training_envs)
            for episode in splitter.finished_episodes(steps, file):
                # A time-out's step may be invalid only because it is left out of learning, which does no harm here.
                is_valid = bool((episode["valid"] | episode["truncated"]).all())
                is_success = _is_success(episode, function)
                if is_valid and (is_success or not only_successes):
                    file.add(episode, is_success)
                    rejected = 0
                else:
                    rejected += 1
            if rejected >= max(_MAX_REJECTED, 10 * episodes):
                raise UsageError(
                    f"{rejected} episodes in a row failed or had NaN, so {path} has only {file.count}. Use a better "
                    "policy, or keep the failures too."
                )
    return path


def check_new_file(path: Path) -> None:
    """Raises unless an HDF5 file can be created at `path` without replacing a file."""
    require("h5py", "data")
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} does not name an HDF5 file. End it in .hdf5.")
    if path.exists():
        raise UsageError(f"{path} exists. Remove it, or pick another name.")


def success_terms(env: Env, names: Sequence[str] | None) -> list[str]:
    """Returns the termination terms that count as a success: `names`, or else the one called "success"."""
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
    """Whether the episode succeeded. None if nothing says what a success is."""
    if function:
        return bool(function(episode))
    if "success" in episode:
        return bool(episode["success"][-1])
    return None


@contextmanager
def _recording_steps(env: Env, terms: list[str]) -> Iterator[list[Leaves]]:
    """Yields a list that gains an entry on each step.

    An entry has what the batch lacks: the state before the step, the action that ran, and whether it succeeded.
    """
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


def _steps_on_host(batch: TensorDict, notes: list[Leaves], envs: Tensor) -> TensorDict:
    """Returns the batch's steps joined with the `notes`, as [N, T] on the host. It empties `notes`."""
    steps = batch["steps"]
    entries = flatten(steps.select("obs", "terminated", "truncated", "valid", "reset_row", strict=False))
    entries["rewards",] = steps["reward"]
    entries["dones",] = steps["terminated"] | steps["truncated"]
    entries |= {key: torch.stack([note[key] for note in notes], 1)[envs] for key in notes[0]}
    notes.clear()
    return TensorDict(nest({key: x.cpu() for key, x in entries.items()}), steps.shape)


class _EpisodeSplitter:
    """Cuts rollouts into whole episodes.

    It follows an episode if it may still be needed when it starts, so that its length has no say in that choice.
    """

    def __init__(self, collector: Collector, wanted: int) -> None:
        self._wanted = wanted
        self._gap = int(collector.resets_late)  # steps between two episodes
        self._pieces: dict[int, list[TensorDict]] = {}  # by env, the steps so far of each episode that is followed
        if collector.env.can_restart:  # Otherwise the envs are in mid-episode.
            self._pieces = {env: [] for env in range(min(wanted, collector.num_envs))}
        self._start = [0] * collector.num_envs  # of each env's episode, in this rollout

    def finished_episodes(self, steps: TensorDict, file: "_EpisodeFile") -> Iterator[TensorDict]:
        """Yields each followed episode [length] that ends in `steps` [N, T]."""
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
    """The HDF5 file of the episodes.

    A kill can ruin an HDF5 file that is being written. So this writes a hidden one, and publishes whole copies of it.
    """

    def __init__(self, path: Path, env: Env) -> None:
        self.count = 0
        self._path = path
        self._env = env
        self._partial_path = path.with_name(f".{path.name}.partial")
        self._is_consistent = True  # False in the middle of a write
        self._next_copy = 0.0  # the `time.monotonic()` at which a copy is due

    def __enter__(self) -> "_EpisodeFile":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Through a file of Python's, a full disk is an OSError, and does not crash the library.
        self._stream = open(self._partial_path, "w+b", buffering=0)
        self._file = require("h5py", "data").File(self._stream, "w")
        self._file.attrs["format_version"] = 0 if self._env.quaternions == "wxyz" else 1  # as Isaac Lab's recorder
        task = self._env.unwrapped
        name = getattr(getattr(task, "spec", None), "id", type(task).__name__)
        self._data = self._file.create_group("data")
        # Type 2 is robomimic's `EnvType.GYM_TYPE`.
        self._data.attrs.update(total=0, env_args=json.dumps({"env_name": str(name), "type": 2, "env_kwargs": {}}))
        return self

    def add(self, episode: TensorDict, is_success: bool | None) -> None:
        arrays = flatten(episode.select("obs", "actions", "rewards", "dones", "terminated"))
        for key, x in flatten(episode.get("state", {})).items():
            arrays["initial_state", *self._recorder_key(key)] = x[:1]
            arrays["states", *self._recorder_key(key)] = x[1:]
        self._check_room(sum(x.nbytes for x in arrays.values()))
        self._is_consistent = False
        demo = self._data.create_group(f"demo_{self.count}")
        for key, x in arrays.items():
            demo["/".join(key)] = x.numpy()
        demo.attrs["num_samples"] = len(episode)
        if is_success is not None:
            demo.attrs["success"] = is_success
        if "reset_row" in episode:
            demo.attrs["reset_row"] = int(episode["reset_row"][0])
        self._data.attrs["total"] += len(episode)
        self._is_consistent = True
        self.count += 1
        if time.monotonic() > self._next_copy:
            self._publish_copy()

    def _recorder_key(self, key: Key) -> Key:
        """Returns a state's key as Isaac Lab's recorder names it."""
        if not self._env.is_simulator:
            return key
        is_articulation = key[0] in self._env.joint_names()
        return ("articulation" if is_articulation else "rigid_object", *key)

    def _check_room(self, size: int) -> None:
        if shutil.disk_usage(self._path.parent).free < size + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))

    def _publish_copy(self) -> None:
        """Replaces the user's file, atomically, with a copy of the hidden one."""
        started = time.monotonic()
        self._is_consistent = False
        self._file.flush()
        self._is_consistent = True
        copy = self._partial_path.with_suffix(".copy")
        try:
            shutil.copyfile(self._partial_path, copy)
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
            if self._is_consistent and self.count:
                self._partial_path.replace(self._path)
        finally:
            self._partial_path.unlink(missing_ok=True)
