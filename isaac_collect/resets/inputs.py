"""The interface behind `reset_inputs=`, and the implementations that need no dataset."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.table import Table, reorder_quaternions
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Leaves, dotted, flatten, nest


class Ended:
    """The episodes that have just ended. The TensorDict that users see is built only if someone asks."""

    def __init__(self, done: Tensor, details: Callable[[], dict[str, Any]], timed_out: Tensor | None = None) -> None:
        self.done = done  # mask [N] of the envs that reset
        self.timed_out = timed_out  # mask [N], or None for a reset that follows no step
        self._details = details  # returns the TensorDict's other entries

    @classmethod
    def nothing(cls, env: Env) -> "Ended":
        """Returns the `Ended` of the first reset: every env is done, and all else is zero."""

        def zeros(dtype: torch.dtype) -> Tensor:
            return torch.zeros(env.num_envs, dtype=dtype, device=env.device)

        def details() -> dict[str, Any]:
            obs = {key: field.zeros(env.num_envs, device=env.device) for key, field in env.spec.obs.items()}
            return episode_end_details(
                zeros(torch.bool), zeros(torch.bool), obs, zeros(torch.float32), zeros(torch.int64)
            )

        return cls(~zeros(torch.bool), details)

    def only(self, done: Tensor) -> "Ended":
        """Returns the same details with a narrower mask `done` [N]."""
        return Ended(done, self._details, self.timed_out)

    def tensordict(self) -> TensorDict:
        return TensorDict({"done": self.done.clone(), **self._details()}, self.done.shape, self.done.device)


def episode_end_details(
    terminated: Tensor, truncated: Tensor, obs: Leaves, total: Tensor, length: Tensor
) -> dict[str, Any]:
    """Returns the entries, other than `done`, of the TensorDict that a user's callable gets."""
    flags = {"terminated": terminated.clone(), "truncated": truncated.clone()}
    return flags | {"obs": nest(obs), "episode_return": total, "episode_length": length}


class ResetInputs:
    """The interface that gives each resetting env its inputs."""

    needs_final_obs = False  # `draw` may read the last observations of the ended episodes
    is_computed = False  # A user's function makes the inputs, so the env can check them only after a draw.
    capturable = True  # `draw` can be part of a CUDA graph

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        """Returns inputs [N], which are used where `ended.done`. `terminated` is None at the first reset."""
        raise NotImplementedError


class FixedInputs(ResetInputs):
    """The same inputs for every env at every reset."""

    def __init__(self, record: Mapping | TensorDictBase, env: Env) -> None:
        if isinstance(record, TensorDictBase):
            if record.batch_dims:
                raise UsageError("A fixed reset input has no batch dimension. For many rows, use ic.ResetDataset(...).")
            record = record.to_dict()
        table = Table.from_records([record], "reset_inputs")
        table.check()
        self._inputs = table.to(env.device).rows(torch.zeros(env.num_envs, dtype=torch.int64, device=env.device))
        self.capturable = not table.objects
        try:
            env.check_inputs(self._inputs)
        except ValueError as error:
            raise UsageError(f"{error} (A dict is one fixed input. For many rows, use ic.ResetDataset.)") from error

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        return self._inputs.clone()  # The env may change what it gets.


class ComputedInputs(ResetInputs):
    """Inputs that a user's function computes from the episodes that have ended."""

    needs_final_obs = True
    is_computed = True

    def __init__(self, function: Callable[[TensorDict], Any]) -> None:
        self._function = function

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        inputs = self._function(ended.tensordict())
        num_envs = len(ended.done)
        if not isinstance(inputs, Mapping | TensorDictBase):
            raise UsageError(
                f"The reset_inputs callable returned a {type(inputs).__name__}. Return a TensorDict [{num_envs}]."
            )
        for key, value in flatten(inputs).items():
            if isinstance(value, Tensor) and (value.shape[:1] != (num_envs,) or value.device != ended.done.device):
                raise UsageError(
                    f"The reset_inputs callable returned {dotted(key)!r} with shape {list(value.shape)} on "
                    f"{value.device}. Return one row for each of the {num_envs} envs, on {ended.done.device}."
                )
        if not (isinstance(inputs, TensorDictBase) and inputs.batch_size == (num_envs,)):
            inputs = TensorDict(dict(inputs.items()), [num_envs])
        # The first reset shows whether there are non-tensor inputs, which no graph can hold.
        if terminated is None:
            self.capturable = not Table.from_columns(inputs, "reset_inputs").objects
        return inputs


def for_env(table: Table, dataset: ResetDataset, env: Env) -> Table:
    """Returns the dataset's rows as the env takes them, with quaternions in its order (wxyz or xyzw).

    It drops `dataset.weight_fields`: the columns that only say how often to draw each row, as `weights=` named them.
    """
    numbers = {key: column for key, column in table.numbers.items() if key not in dataset.weight_fields}
    return Table(table.origin, reorder_quaternions(numbers, dataset.quaternions, env.quaternions), table.objects)


def check_env_takes(table: Table, dataset: ResetDataset, env: Env) -> None:
    """Raises if the env cannot start from these rows."""
    numbers = {key: column for key, column in table.numbers.items() if key not in dataset.weight_fields}
    try:
        env.check_inputs(TensorDict(nest(numbers), [len(table)]))
    except ValueError as error:
        raise UsageError(f"{table.origin}: {error}") from error


def read_for_env(dataset: ResetDataset, numbers: Tensor, env: Env) -> Table:
    """Returns the rows with these numbers, checked and converted for the env."""
    table = dataset.read(numbers)
    check_env_takes(table, dataset, env)
    return for_env(table, dataset, env)
