"""Hands a dataset's rows to the envs that reset, and turns the value of `reset_inputs=` into a `ResetInputs`.

A draw is part of a step's graph. Fetching more start states stays outside the graphs, and happens once per rollout.
`dataset.py` explains a row's number and its place.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.envs.held_out import HeldOutEnvs
from isaac_collect.resets.columns import LazyRows
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.inputs import ComputedInputs, Ended, FixedInputs, ResetInputs, check_env_takes, for_env
from isaac_collect.resets.order import Order
from isaac_collect.resets.table import Table
from isaac_collect.utils.devices import upload
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import dotted, flatten, nest, select


class Sampler(ResetInputs):
    """Hands a dataset's rows to the envs that reset, with fixed shapes and no host read.

    A queue on the device holds as many upcoming rows as a rollout could use. A draw only moves a cursor along it, so
    it can be captured. Between rollouts the queue is refilled, with the rows' data if the dataset stays on the host.
    The order `failures` would have to redraw the queue after each rollout, so on the device it draws at the reset.
    """

    # Attributes that the check for stale graphs (`graphs/fingerprint.py`) need not watch.
    _not_captured = ("_order", "_dataset", "_env", "_seen", "_first_weights", "_numbers", "_queued_objects", "_places")

    def __init__(self, dataset: ResetDataset, env: Env, num_steps: int, envs: slice, is_held_out: bool = False) -> None:
        check_env_takes(dataset.example(), dataset, env)
        self.envs = envs  # The envs that it serves, in the collector's buffers. It sees only their episodes end.
        self.is_held_out = is_held_out
        self.needs_final_obs = dataset.failed is not None
        self.capturable = not dataset.example().objects
        self._dataset = dataset
        self._env = env
        self._failed = dataset.failed
        self._rank, self._world_size = dataset.shard
        self._digest = dataset.digest()
        self._tracks_failures = dataset.order == "failures"

        def indices(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=env.device)

        length = (envs.stop - envs.start) * num_steps
        self._queue = indices(length)  # places in the shard, or for rows on the host their numbers
        self.cursor = indices()  # how many rows have been drawn since the last refill
        self.row = indices(env.num_envs)  # the number of the row that each running episode started from
        self.is_staggered = torch.zeros_like(self.row, dtype=torch.bool)  # That episode has a shortened time limit.
        # For each draw, the episode that ended there. `counts` is 0 if its outcome is to be ignored.
        self._outcomes = indices(length if self._tracks_failures else 0)  # 4 * row + 2 * counts + failed
        self._first_weights = self._weights_version()
        self._start(on_device=dataset.fits_on(env.device))
        self._refill(0)

    def _start(self, on_device: bool) -> None:
        """Starts a new order with an empty queue, and keeps the rows on the device or on the host."""
        dataset = self._dataset
        device = self._env.device
        self._on_device = on_device
        self._draws_at_reset = self._tracks_failures and on_device
        stream = "held-out resets" if self.is_held_out else "resets"
        self._order = Order(dataset, device if on_device else torch.device("cpu"), stream)
        self._seen = len(dataset.added or ()), self._weights_version()  # as of the last `follow_dataset`
        if not on_device:
            length = len(self._queue)
            table = for_env(dataset.example().take(torch.arange(1)), dataset, self._env)
            self._data = {key: x.new_zeros(length, *x.shape[1:], device=device) for key, x in table.numbers.items()}
            self._places = torch.full((length,), -1)  # of the queue's rows
            self._queued_objects = Table(table.origin, {}, {key: [None] * length for key in table.objects})
            return
        table = for_env(dataset.example(), dataset, self._env)
        if dataset.is_whole:
            table = table.map(lambda column: column[self._rank :: self._world_size])
        # A whole dataset keeps only its shard, indexed by place. A part keeps all rows, indexed by number.
        self._data = table.to(device).numbers
        self._numbers: Tensor | None = None if dataset.is_whole else dataset.shard_row_numbers().to(device)
        self._queued_objects = Table(table.origin, {}, table.objects)

    def _weights_version(self) -> tuple[Tensor | None, int]:
        """Returns the dataset's weights, and their count of in-place writes."""
        weights = self._dataset.weights
        return weights, 0 if weights is None else weights._version

    def example(self) -> TensorDict:
        """Returns the first row, as the env would get it."""
        first = torch.zeros(1, dtype=torch.int64)
        return for_env(self._dataset.example().take(first), self._dataset, self._env).rows(first)

    def _weights_unchanged(self, version: tuple[Tensor | None, int]) -> bool:
        weights, writes = self._weights_version()
        return weights is version[0] and writes == version[1]

    def follow_dataset(self) -> None:
        """Takes up the dataset's new rows and new weights, between rollouts. Running episodes go on."""
        dataset = self._dataset
        known, weights_version = self._seen
        count = len(dataset.added or ())
        if known == count and self._weights_unchanged(weights_version):
            return
        if dataset.added and count > known:
            check_env_takes(dataset.added.take(torch.arange(known, count)), dataset, self._env)
        if dataset.weights is not None:
            dataset.weights = dataset.weights  # The setter checks what was written in place.
        # Added rows move the dataset to the host, where it can grow without a new capture.
        if dataset.added and self._on_device:
            order = self._order.state_dict()
            self._start(on_device=False)
            self._order.load_state_dict(order)
        else:
            self._order.follow_dataset()
        self._seen = count, self._weights_version()
        self._refill(0, is_reordered=True)

    def _numbers_at(self, places: Tensor) -> Tensor:
        """Returns the numbers of the rows at these places. It is only for rows on the device."""
        if self._numbers is not None:
            return self._numbers.index_select(0, places)
        if self._world_size > 1:
            return places * self._world_size + self._rank
        return places

    def _places_of(self, numbers: Tensor) -> Tensor:
        if not self._on_device:
            return self._dataset.places_in_shard(numbers)
        if self._numbers is None:
            return numbers // self._world_size
        return torch.searchsorted(self._numbers, numbers)

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        done = ended.done
        # The envs that are done take the queue's next entries, in the order of their indices.
        position = done.cumsum(0).add_(self.cursor - 1)
        torch.add(position[-1], 1, out=self.cursor)
        position.clamp_(0, len(self._queue) - 1)  # Only a graph's warm-up, which has no refills, reaches the end.
        if self._tracks_failures and terminated is not None:
            self._record_outcomes(ended, terminated, position)
        if self._on_device:
            places = self._next_places(done, position)
            numbers = self._numbers_at(places)
            data_index = places if self._numbers is None else numbers
            object_index = numbers
        else:
            numbers = self._queue.index_select(0, position)
            data_index = object_index = position
        torch.where(done, numbers, self.row, out=self.row)
        inputs = {key: data.index_select(0, data_index) for key, data in self._data.items()}
        return self._queued_objects.with_objects(inputs, object_index)

    def _next_places(self, done: Tensor, position: Tensor) -> Tensor:
        if self._draws_at_reset:
            return self._order.draw_weighted(done)
        return self._queue.index_select(0, position)

    def _record_outcomes(self, ended: Ended, terminated: Tensor, position: Tensor) -> None:
        """Stores each ended episode's row and outcome as one integer, which `advance` unpacks."""
        assert ended.timed_out is not None
        failed = terminated if self._failed is None else self._call_failed(ended)
        is_cut_short = self.is_staggered & ended.timed_out  # Such an episode says nothing about its row.
        self.is_staggered.masked_fill_(ended.done, False)
        outcome = torch.add(failed, self.row, alpha=4).add_(~is_cut_short, alpha=2)
        self._outcomes.index_add_(0, position, outcome.mul_(ended.done))  # The other envs add 0, no matter where.

    def _call_failed(self, ended: Ended) -> Tensor:
        assert self._failed is not None
        failed = self._failed(ended.tensordict())
        if not isinstance(failed, Tensor) or failed.shape != ended.done.shape or failed.dtype != torch.bool:
            raise UsageError(f"failed= must return a bool tensor of shape [{len(ended.done)}].")
        return failed

    def advance(self, drawn: int, with_outcomes: bool = True) -> None:
        """Replaces the `drawn` rows that a rollout has used. The caller has read that count from `cursor`."""
        if self._tracks_failures and with_outcomes and drawn:
            outcomes = self._outcomes[:drawn].to(self._order.device)
            self._order.update_failure_rates(
                self._places_of(outcomes // 4), counts=outcomes // 2 % 2, failed=outcomes % 2
            )
        self._refill(drawn)

    def _refill(self, drawn: int, is_reordered: bool = False) -> None:
        """Drops the `drawn` rows from the queue, and fills it with the upcoming ones.

        With `is_reordered`, the rows that the queue holds may be wanted in other entries of it.
        """
        self.cursor.zero_()
        self._outcomes.zero_()
        if self._draws_at_reset:
            return
        self._order.skip(drawn)
        places = self._order.upcoming(len(self._queue))
        if self._on_device:
            self._queue.copy_(places)
            return
        if is_reordered:
            known, by_size = self._places.sort()  # to find each wanted row in the old queue
            sources = by_size[torch.searchsorted(known, places).clamp_(max=len(known) - 1)]
        else:
            sources = torch.arange(drawn, drawn + len(places))
        self._fetch(places, sources)
        self._read_ahead(drawn)

    def _fetch(self, places: Tensor, sources: Tensor) -> None:
        """Fills the queue with the rows at `places`, and reads from the host only those that it lacks.

        `sources` has, for each, the entry of the old queue that may hold it already.
        """
        length = len(places)
        is_new = (sources >= length) | (self._places[sources.clamp(max=length - 1)] != places)
        sources[is_new] = length + torch.arange(int(is_new.sum()))
        numbers = self._dataset.numbers_in_shard(places[is_new])
        rows = for_env(self._dataset.read(numbers), self._dataset, self._env)
        self._places = places.clone()
        index = upload(sources, self._queue.device)
        for buffer, fresh in [(self._queue, numbers), *((self._data[key], x) for key, x in rows.numbers.items())]:
            torch.index_select(torch.cat([buffer, upload(fresh, buffer.device)]), 0, index, out=buffer)
        for key, queued in self._queued_objects.objects.items():
            both = queued + rows.objects[key]
            queued[:] = [both[source] for source in sources.tolist()]

    def _read_ahead(self, count: int) -> None:
        """Starts reading `count` more rows of a lazy dataset. The next rollout will use about as many as the last."""
        table = self._dataset.table
        length = len(self._queue)
        if isinstance(table, LazyRows) and 0 < count < length:
            numbers = self._dataset.numbers_in_shard(self._order.drawn()[length : length + count])
            table.read_ahead(numbers[numbers < len(table)])

    def state_dict(self) -> dict[str, Any]:
        self.follow_dataset()
        return {
            "order": self._order.state_dict(),
            "row": self.row.clone(),
            "is_staggered": self.is_staggered.clone(),
            "shard": [self._rank, self._world_size],
            "digest": self._digest,
            "changes": self._dataset.changes(),
            "has_new_weights": not self._weights_unchanged(self._first_weights),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Restores the order, and returns True if the running episodes' rows were restored too."""
        dataset = self._dataset
        has_same_rows = state.get("digest", self._digest) == self._digest
        size = dataset.shard_size
        if "changes" in state:
            size = dataset.load_changes(state["changes"], with_weights=state["has_new_weights"] and has_same_rows)
        if dataset.added or dataset.weights is not None:  # Rows may have other numbers or chances now.
            self._start(on_device=self._on_device and not dataset.added)
        saved = (state["order"]["kind"], state["order"]["size"], state["shard"])
        has_same_order = saved == (dataset.order, size, [self._rank, self._world_size])
        if not has_same_order:
            warnings.warn("The dataset's size, order or shard has changed, so its order starts anew.", stacklevel=2)
        elif not has_same_rows:
            warnings.warn("The dataset's rows have changed since the save, so its order starts anew.", stacklevel=2)
        else:
            self._order.load_state_dict(state["order"])
        self._refill(0)
        if not (has_same_order and has_same_rows) or state["row"].shape != self.row.shape:
            return False
        self.row.copy_(state["row"])
        self.is_staggered.copy_(state.get("is_staggered", torch.tensor(False)))
        return True


class WithHeldOut(ResetInputs):
    """Gives held-out (validation) rows to some envs, and the training's inputs to the rest.

    Neither side sees the other's episodes.
    """

    def __init__(
        self, training: ResetInputs | None, rows: ResetDataset, env: Env, envs: HeldOutEnvs, num_steps: int
    ) -> None:
        self._envs = envs
        self._training = training
        # The collector's buffers have the held-out envs last, wherever they lie in the env.
        last_rows = slice(env.num_envs - envs.count, env.num_envs)
        self.held_out = Sampler(rows.shuffled(), env, num_steps, last_rows, is_held_out=True)
        self.needs_final_obs = bool(training and training.needs_final_obs)
        self.is_computed = bool(training and training.is_computed)
        if isinstance(training, Sampler):
            check_same_fields(training.example(), self.held_out.example())

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        return self.held_out.capturable and (self._training is None or self._training.capturable)

    def draw(self, ended: Ended, terminated: Tensor | None) -> TensorDict:
        mask = self._envs.mask
        held_out = self.held_out.draw(ended.only(ended.done & mask), terminated)
        if self._training is None:
            return held_out[self._envs.envs]
        training = self._training.draw(ended.only(ended.done > mask), terminated)  # done, and not held out
        if terminated is None:
            check_same_fields(training, held_out)
        if not self.capturable:  # Only indexing picks among objects.
            both = torch.cat([training, held_out])
            return both[torch.arange(len(mask), device=mask.device) + len(mask) * mask]
        training_leaves = flatten(training)
        inputs = {key: select(mask, x, training_leaves[key]) for key, x in flatten(held_out).items()}
        return TensorDict(nest(inputs), mask.shape, mask.device)


def check_same_fields(training: TensorDict, held_out: TensorDict) -> None:
    def shapes(rows: TensorDict) -> dict[str, list[int]]:
        return {dotted(key): list(x.shape[1:]) for key, x in flatten(rows).items()}

    expected = shapes(training)
    found = shapes(held_out)
    if found != expected:
        raise UsageError(f"The held-out rows have the fields {found}, and the training's {expected}. Make them equal.")


def as_reset_inputs(reset_inputs: Any, env: Env, num_steps: int, num_envs: int) -> ResetInputs | None:
    """Returns the `ResetInputs` for a dataset, a dict or a callable."""
    if reset_inputs is None:
        return None
    if isinstance(reset_inputs, ResetDataset):
        return Sampler(reset_inputs, env, num_steps, slice(0, num_envs))
    if isinstance(reset_inputs, Mapping | TensorDictBase):
        return FixedInputs(reset_inputs, env)
    if callable(reset_inputs):
        env.check_inputs(None)
        return ComputedInputs(reset_inputs)
    raise UsageError(
        f"reset_inputs cannot be a {type(reset_inputs).__name__}. Give a dict, a callable, or ic.ResetDataset(source)."
    )
