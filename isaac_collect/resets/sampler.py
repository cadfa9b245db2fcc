"""What `reset_inputs=` may be, behind one interface."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from isaac_collect.devices import upload
from isaac_collect.envs.base import Env
from isaac_collect.errors import UsageError
from isaac_collect.resets.dataset import Order, ResetDataset
from isaac_collect.resets.table import Table, reorder_quaternions
from isaac_collect.tensors import Leaves, dotted, flatten, nest


class Ended:
    """The episodes that have just ended. The TensorDict that users see is built only if someone asks."""

    def __init__(self, done: Tensor, details: Callable[[], dict[str, Any]]) -> None:
        self.done = done
        self._details = details

    @classmethod
    def nothing(cls, env: Env) -> "Ended":
        """At the first reset every env is done, and the rest is zero."""

        def zeros(dtype: torch.dtype) -> Tensor:
            return torch.zeros(env.num_envs, dtype=dtype, device=env.device)

        def details() -> dict[str, Any]:
            obs = {key: field.zeros(env.num_envs, device=env.device) for key, field in env.spec.obs.items()}
            return describe_ended(zeros(torch.bool), zeros(torch.bool), obs, zeros(torch.float32), zeros(torch.int64))

        return cls(~zeros(torch.bool), details)

    def tensordict(self) -> TensorDict:
        return TensorDict({"done": self.done.clone(), **self._details()}, self.done.shape, self.done.device)


def describe_ended(terminated: Tensor, truncated: Tensor, obs: Leaves, total: Tensor, length: Tensor) -> dict[str, Any]:
    flags = {"terminated": terminated.clone(), "truncated": truncated.clone()}
    return flags | {"obs": nest(obs), "episode_return": total, "episode_length": length}


class ResetInputs:
    """Gives each env that resets its inputs."""

    needs_final_obs = False
    capturable = True

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        """Inputs [N], used where `ended.done`. `terminated` is None at the first reset."""
        raise NotImplementedError


class FixedInputs(ResetInputs):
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
    needs_final_obs = True

    def __init__(self, function: Callable[[TensorDict], Any]) -> None:
        self._function = function

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        inputs = self._function(ended.tensordict())
        n = len(ended.done)
        if not isinstance(inputs, Mapping | TensorDictBase):
            raise UsageError(
                f"The reset_inputs callable returned a {type(inputs).__name__}. Return a TensorDict [{n}]."
            )
        for key, value in flatten(inputs).items():
            if isinstance(value, Tensor) and (value.shape[:1] != (n,) or value.device != ended.done.device):
                raise UsageError(
                    f"The reset_inputs callable returned {dotted(key)!r} with shape {list(value.shape)} on "
                    f"{value.device}. Return one row for each of the {n} envs, on {ended.done.device}."
                )
        if not (isinstance(inputs, TensorDictBase) and inputs.batch_size == (n,)):
            inputs = TensorDict(dict(inputs.items()), [n])
        if terminated is None:
            self.capturable = not Table.from_columns(inputs, "reset_inputs").objects
        return inputs


def for_env(dataset: ResetDataset, env: Env) -> Table:
    """The dataset's rows as the env wants them, once the env has accepted their numeric fields."""
    table = dataset.table
    numbers = {key: column for key, column in table.numbers.items() if key not in dataset.weight_fields}
    try:
        env.check_inputs(TensorDict(nest(numbers), [len(table)]))
    except ValueError as error:
        raise UsageError(f"{table.origin}: {error}") from error
    numbers = reorder_quaternions(numbers, dataset.quaternions, env.quaternions)
    return Table(table.origin, numbers, table.objects)


class Sampler(ResetInputs):
    """Hands a dataset's rows to the envs that reset, with fixed shapes and no host read.

    A queue on the device holds as many upcoming rows as a rollout could use. A draw only moves a cursor along it, so
    it can be captured. Between rollouts the queue is refilled, with the rows' data if the dataset stays on the host.
    `failures` would have to redraw the whole queue after each rollout, so on the device it draws at the reset itself.
    """

    _not_captured = ("_order",)

    def __init__(self, dataset: ResetDataset, env: Env, num_steps: int) -> None:
        self._rank, self._world_size = dataset.shard
        self._device = env.device
        self._failed = dataset.failed
        self._table = for_env(dataset, env).map(lambda column: column[self._rank :: self._world_size])
        self._digest = dataset.table.digest()
        self._on_device = dataset.fits_on(env.device)
        self._order = Order(dataset, env.device if self._on_device else torch.device("cpu"))
        self._learns = dataset.order == "failures"
        self._draws_late = self._learns and self._on_device
        self.needs_final_obs = dataset.failed is not None
        self.capturable = not self._table.objects

        def indices(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=env.device)

        length = env.num_envs * num_steps
        self._queue = indices(length)
        self.cursor = indices()
        self.row = indices(env.num_envs)  # of each running episode, in the whole dataset
        self._outcomes = indices(length if self._learns else 0)  # 2 * row + failed
        if self._on_device:
            self._data: Leaves = self._table.to(env.device).numbers
        else:
            self._data = {
                k: c.new_zeros(length, *c.shape[1:], device=env.device) for k, c in self._table.numbers.items()
            }
        self._refill(length)

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        done = ended.done
        position = done.cumsum(0).add_(self.cursor - 1)
        torch.add(position[-1], 1, out=self.cursor)
        position.clamp_(0, len(self._queue) - 1)  # Only a graph's warm-up, which has no refills, reaches the end.
        if self._learns and terminated is not None:
            failed = terminated if self._failed is None else self._ask_failed(ended)
            # The other envs add 0, so that it does not matter where.
            self._outcomes.index_add_(0, position, torch.add(failed, self.row, alpha=2).mul_(done))
        local = self._order.in_proportion(done) if self._draws_late else self._queue.index_select(0, position)
        torch.where(
            done, local * self._world_size + self._rank if self._world_size > 1 else local, self.row, out=self.row
        )
        index = local if self._on_device else position
        return self._table.with_objects(
            {key: data.index_select(0, index) for key, data in self._data.items()}, self.row
        )

    def _ask_failed(self, ended: Ended) -> Tensor:
        assert self._failed is not None
        failed = self._failed(ended.tensordict())
        if not isinstance(failed, Tensor) or failed.shape != ended.done.shape or failed.dtype != torch.bool:
            raise UsageError(f"failed= must return a bool tensor of shape [{len(ended.done)}].")
        return failed

    def advance(self, drawn: int, with_outcomes: bool = True) -> None:
        """Replace the `drawn` rows that a rollout has used. The caller has read that count from `cursor`."""
        if self._learns and with_outcomes and drawn:
            outcomes = self._outcomes[:drawn].to(self._order.device)
            self._order.learn(outcomes // 2 // self._world_size, outcomes % 2)
            drawn = len(self._queue)  # The rest was drawn with the old probabilities.
        self._refill(drawn)

    def _refill(self, count: int) -> None:
        self.cursor.zero_()
        self._outcomes.zero_()
        if self._draws_late:
            return
        rows = self._order.take(count)
        updates = [(self._queue, rows)]
        if not self._on_device:
            updates += [(self._data[key], column.index_select(0, rows)) for key, column in self._table.numbers.items()]
        for buffer, fresh in updates:
            buffer.copy_(torch.cat([buffer[count:], upload(fresh, self._device)]))

    def state_dict(self) -> dict[str, Any]:
        shard = [self._rank, self._world_size]
        return {
            "order": self._order.state_dict(self._queue[: 0 if self._draws_late else None]),
            "row": self.row.clone(),
            "shard": shard,
            "digest": self._digest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """True if the running episodes' rows were restored too."""
        saved = (state["order"]["kind"], state["order"]["size"], state["shard"])
        if saved != (self._order.kind, self._order.size, [self._rank, self._world_size]):
            warnings.warn("The dataset's size, order or shard has changed, so its order starts anew.", stacklevel=2)
            return False
        if state.get("digest", self._digest) != self._digest:
            warnings.warn("The dataset's rows have changed since the save, so its order starts anew.", stacklevel=2)
            return False
        self._order.load_state_dict(state["order"])
        self._refill(len(self._queue))
        if state["row"].shape != self.row.shape:
            return False
        self.row.copy_(state["row"])
        return True


def as_reset_inputs(reset_inputs: Any, env: Env, num_steps: int) -> ResetInputs | None:
    if reset_inputs is None:
        return None
    if isinstance(reset_inputs, ResetDataset):
        return Sampler(reset_inputs, env, num_steps)
    if isinstance(reset_inputs, Mapping | TensorDictBase):
        return FixedInputs(reset_inputs, env)
    if callable(reset_inputs):
        env.check_inputs(None)
        return ComputedInputs(reset_inputs)
    raise UsageError(
        f"reset_inputs cannot be a {type(reset_inputs).__name__}. Give a dict, a callable, or ic.ResetDataset(source)."
    )
