"""Writes episodes to an HDF5 file, in the layout of Isaac Lab's recorder and of robomimic."""

import errno
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from isaac_collect.envs.base import Env
from isaac_collect.policy.actor_critic import DEFAULT_ACTOR_GROUPS
from isaac_collect.resets.sources import RECORDING_FORMAT, RECORDING_FORMAT_KEY
from isaac_collect.utils.committed_file import CommittedFile
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import require
from isaac_collect.utils.tensors import Key, flatten

SUFFIXES = (".hdf5", ".h5")
_SECONDS_BETWEEN_COMMITS = 1.0
_SPARE_BYTES = 2**20  # of disk space that must stay free after an episode is written
_UNFINISHED = "unfinished"  # an attribute, which holds what was asked for until that has been recorded


def check_new_file(path: Path, request: str) -> None:
    """Raises unless `path` is free for an HDF5 file, or holds an unfinished try whose request begins like this one."""
    h5py = require("h5py", "data")
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} does not name an HDF5 file. End it in .hdf5.")
    if not path.exists():
        return
    with suppress(OSError), h5py.File(path, "r") as file:
        if f"{file.attrs.get(_UNFINISHED)} ".startswith(f"{request} "):
            return
    raise UsageError(f"{path} exists. Remove it, or pick another name.")


class EpisodeFile:
    """The file of the episodes. It appears with the first of them, and after a kill it opens as it was committed."""

    def __init__(self, path: Path, env: Env, request: str) -> None:
        self.count = 0
        self._path = path
        self._env = env
        self._request = request
        self._h5py = require("h5py", "data")
        self._hidden_path = path.with_name(f".{path.name}.partial")  # until the first commit
        self._is_consistent = True  # False in the middle of a write
        self._next_commit = 0.0  # the `time.monotonic()` at which one is due

    def __enter__(self) -> "EpisodeFile":
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._raw = open(self._hidden_path, "w+b", buffering=0)
        self._stream = CommittedFile(self._raw)
        self._file = self._h5py.File(self._stream, "w")
        self._file.attrs["format_version"] = 0 if self._env.quaternions == "wxyz" else 1  # as Isaac Lab's recorder
        self._file.attrs.update({RECORDING_FORMAT_KEY: RECORDING_FORMAT, _UNFINISHED: self._request})
        task = self._env.unwrapped
        name = getattr(getattr(task, "spec", None), "id", type(task).__name__)
        self._data = self._file.create_group("data")
        # Type 2 is robomimic's `EnvType.GYM_TYPE`.
        self._data.attrs.update(total=0, env_args=json.dumps({"env_name": str(name), "type": 2, "env_kwargs": {}}))
        return self

    def add(self, episode: TensorDict, is_success: bool | None) -> None:
        arrays = flatten(episode.select("obs", "next_obs", "actions", "rewards", "dones", "terminated", strict=False))
        for key, x in flatten(episode.get("state", {})).items():
            arrays["initial_state", *self._recorder_key(key)] = x[:1]
            arrays["states", *self._recorder_key(key)] = episode["next_state", *key]
        self._check_room(sum(x.nbytes for x in arrays.values()))
        self._is_consistent = False
        demo = self._data.create_group(f"demo_{self.count}")
        for key, x in arrays.items():
            demo["/".join(key)] = x.numpy()
        for name in demo.keys() & {"obs", "next_obs"}:
            self._link_terms(demo[name])
        demo.attrs["num_samples"] = len(episode)
        if is_success is not None:
            demo.attrs["success"] = is_success
        if "reset_row" in episode:
            demo.attrs["reset_row"] = int(episode["reset_row"][0])
        self._data.attrs.modify("total", self._data.attrs["total"] + len(episode))
        self._is_consistent = True
        self.count += 1
        if time.monotonic() > self._next_commit:
            self._commit()

    def _link_terms(self, obs: Any) -> None:
        """Shows each term of the policy's group directly in `obs`, where the tools look. No number is stored twice."""
        group = next((name for name in DEFAULT_ACTOR_GROUPS if name in obs), None)
        if group is None:
            return
        stored = obs[group]
        if isinstance(stored, self._h5py.Group):
            obs.update({name: stored[name] for name in stored if name not in obs})
            return
        start = 0
        for name, width in self._env.spec.obs[group,].terms:
            if name not in obs:
                view = self._h5py.VirtualLayout((len(stored), width), stored.dtype)
                view[:] = self._h5py.VirtualSource(".", stored.name, stored.shape)[:, start : start + width]
                obs.create_virtual_dataset(name, view)
            start += width

    def _recorder_key(self, key: Key) -> Key:
        """Returns a state's key as Isaac Lab's recorder names it."""
        if not self._env.is_simulator:
            return key
        is_articulation = key[0] in self._env.joint_names()
        return ("articulation" if is_articulation else "rigid_object", *key)

    def _check_room(self, size: int) -> None:
        if shutil.disk_usage(self._path.parent).free < size + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))

    def _commit(self) -> None:
        self._is_consistent = False
        self._file.flush()
        self._stream.commit()
        self._is_consistent = True
        if self._hidden_path.exists():
            self._hidden_path.replace(self._path)
        self._next_commit = time.monotonic() + _SECONDS_BETWEEN_COMMITS

    def __exit__(self, error_type: type | None, *details: object) -> None:
        try:
            if error_type is None:
                del self._file.attrs[_UNFINISHED]
            if self._is_consistent and self.count:
                self._commit()
                os.fsync(self._raw.fileno())
        finally:
            with self._raw, suppress(OSError, RuntimeError):  # What a close still writes is never committed.
                self._file.close()
            self._hidden_path.unlink(missing_ok=True)
