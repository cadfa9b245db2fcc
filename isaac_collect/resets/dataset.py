"""The user's start states, and the order in which episodes get them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.devices import load_generator, make_generator
from isaac_collect.errors import UsageError, check_choice, check_count, check_number
from isaac_collect.resets.sources import load
from isaac_collect.resets.table import Table, find_columns, names_in, select_fields
from isaac_collect.tensors import nest

ORDERS = ("shuffle", "sequential", "uniform", "weighted", "failures")
_DEVICE_SHARE = 0.25  # of free GPU memory, above which the rows stay on the host
_RECENCY = 0.5  # the weight of a row's latest episode in its failure rate
_LEAST_RATE = 1e-12  # keeps the rates' sum positive when nothing fails


class ResetDataset:
    """Start states, checked when they are loaded. It holds no position, so collectors and `evaluate` can share one.

    source: a TensorDict, a dict of arrays, a list of dicts, a DataFrame, or the path of a file.
    fields: the names to keep, or a map from a name to its columns: names, numbers, or spans such as "7:36".
    shard: (rank, world_size). A rank draws every world_size-th row.
    weights: for order="weighted": an array, or the name of a field.
    floor, failed: for order="failures". Each row keeps floor / rows of the probability. `failed` maps
        `ended` to a mask.
    states: for Isaac Lab's recorder files: "initial" or "all".
    quaternions: the order of `root_pose` in the source, "xyzw" or "wxyz". None means the simulator's own.
    decimal: "." or ",", for a CSV file in which it is ambiguous.
    storage: "device", "host", or "auto" for the device if the rows fit.
    """

    def __init__(
        self,
        source: Any,
        order: str = "shuffle",
        fields: Sequence[str] | Mapping[str, Any] | None = None,
        shard: tuple[int, int] = (0, 1),
        seed: int = 0,
        *,
        weights: Any = None,
        floor: float = 0.1,
        failed: Callable[[TensorDict], Tensor] | None = None,
        states: str = "initial",
        quaternions: str | None = None,
        decimal: str | None = None,
        storage: str = "auto",
    ) -> None:
        check_choice("order", order, ORDERS)
        check_choice("states", states, ("initial", "all"))
        check_choice("quaternions", quaternions, (None, "xyzw", "wxyz"))
        check_choice("decimal", decimal, (None, ".", ","))
        check_choice("storage", storage, ("auto", "device", "host"))
        check_number("floor", floor, 0.0, 1.0)
        check_count("seed", seed, least=0)
        if (order == "weighted") != (weights is not None):
            raise UsageError("weights= and order='weighted' go together. Set both, or neither.")
        if failed is not None and order != "failures":
            raise UsageError("failed= is only used by order='failures'. Set that order, or drop failed=.")
        self.order = order
        self.seed = seed
        self.floor = floor
        self.failed = failed
        self._storage = storage

        table, stored_order = load(source, states, decimal, names_in(fields, weights))
        if quaternions and stored_order and quaternions != stored_order:
            raise UsageError(f"{table.origin} says that its quaternions are {stored_order}. Drop quaternions=.")
        self.quaternions = quaternions or stored_order
        self.weights = None if weights is None or not len(table) else _check_weights(table, weights)
        self.table = select_fields(table, fields) if len(table) else table
        # The column of weights is for the sampler. It reaches the env only if `fields` names it.
        self.weight_fields = (
            find_columns(table, weights) if isinstance(weights, str) and fields is None and len(table) else []
        )
        self.table.check()
        self.shard = _check_shard(shard, self.table)
        if self.weights is not None and not self.weights[shard[0] :: shard[1]].any():
            raise UsageError(
                f"{table.origin}: all weights of shard {shard} are zero. Give some rows a positive weight."
            )

    def __len__(self) -> int:
        """The rows of the whole dataset, in any shard."""
        return len(self.table)

    def __getitem__(self, row: int | Tensor) -> TensorDict:
        index = torch.as_tensor(row, device="cpu")
        if index.numel() and not -len(self) <= int(index.min()) <= int(index.max()) < len(self):
            raise IndexError(f"Row {row} is outside the dataset's {len(self)} rows.")
        rows = self.table.rows(index.reshape(-1) % len(self))
        if index.dim() == 0:
            return rows[0]
        return rows if index.dim() == 1 else rows.reshape(index.shape)

    def __repr__(self) -> str:
        return f"ResetDataset({self.table.origin}, rows={len(self)}, order={self.order!r}, shard={self.shard})"

    def rows_of_shard(self) -> range:
        return range(self.shard[0], len(self), self.shard[1])

    def fits_on(self, device: torch.device) -> bool:
        if self._storage != "auto" or device.type != "cuda":
            return self._storage != "host"
        size = sum(column.nbytes for column in self.table.numbers.values()) / self.shard[1]
        return size <= _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]


def as_dataset(source: Any) -> ResetDataset:
    return source if isinstance(source, ResetDataset) else ResetDataset(source)


def _check_shard(shard: Any, table: Table) -> tuple[int, int]:
    whole = isinstance(shard, tuple | list) and len(shard) == 2 and all(isinstance(x, int) for x in shard)
    if not whole or not 0 <= shard[0] < shard[1]:
        raise UsageError(f"shard={shard!r} is not valid. Give (rank, world_size), with 0 <= rank < world_size.")
    if shard[1] > len(table):
        raise UsageError(f"{table.origin} has {len(table)} rows, too few for {shard[1]} shards. Use fewer ranks.")
    return shard[0], shard[1]


def _check_weights(table: Table, weights: Any) -> Tensor:
    key = find_columns(table, weights)[0] if isinstance(weights, str) else ("weights",)
    given = table if isinstance(weights, str) else Table.from_columns(nest({key: weights}), table.origin)
    values = given.numbers.get(key)
    if values is None or values.shape not in ((len(table),), (len(table), 1)):
        raise UsageError(f"{table.origin}: the weights must be one number for each of the {len(table)} rows.")
    values = values.reshape(-1).double()
    bad = (~(values.isfinite() & (values >= 0))).nonzero()
    if bad.numel():
        raise table.error(key, int(bad[0]), f"is {float(values[bad[0]])}. Weights must be finite and not negative")
    return values


class Order:
    """A dataset's order, as an endless stream of row numbers within a shard."""

    def __init__(self, dataset: ResetDataset, device: torch.device) -> None:
        self.kind = dataset.order
        self.size = len(dataset.rows_of_shard())
        self.device = device
        self._floor = dataset.floor
        self._generator = make_generator(f"resets/{dataset.shard[0]}", dataset.seed, device)
        self._ahead = torch.zeros(0, dtype=torch.int64, device=device)  # drawn, and not yet handed out
        # Rows start as failed, so that each is tried before it can be thought easy.
        self._failure_rate = torch.ones(self.size if self.kind == "failures" else 0, device=device)
        if dataset.weights is not None:
            self._cumulative = dataset.weights[dataset.shard[0] :: dataset.shard[1]].to(device).cumsum(0)
        elif self.kind == "failures":
            self._cumulative = torch.zeros(self.size, dtype=torch.float64, device=device)
            self._refresh()

    def take(self, count: int) -> Tensor:
        if count > len(self._ahead):
            self._ahead = torch.cat([self._ahead, self._draw(count - len(self._ahead))])
        rows = self._ahead[:count]
        self._ahead = self._ahead[count:]
        return rows

    def _draw(self, count: int) -> Tensor:
        """At least `count` more rows."""
        passes = math.ceil(count / self.size)
        random = {"generator": self._generator, "device": self.device}
        if self.kind == "sequential":
            return torch.arange(self.size, device=self.device).repeat(passes)
        if self.kind == "shuffle":
            if passes == 1:
                return torch.randperm(self.size, **random)  # type: ignore[call-overload]
            return torch.rand(passes, self.size, dtype=torch.float64, **random).argsort().flatten()  # type: ignore[call-overload]
        if self.kind == "uniform":
            return torch.randint(self.size, (count,), generator=self._generator, device=self.device)
        return self.in_proportion(torch.ones(count, dtype=torch.bool, device=self.device))

    def in_proportion(self, wanted: Tensor) -> Tensor:
        """A row for each entry that is `wanted`. The others all search for 0, which stays in the cache."""
        points = torch.rand(len(wanted), dtype=torch.float64, generator=self._generator, device=self.device)
        return torch.searchsorted(self._cumulative[:-1], points.mul_(wanted).mul_(self._cumulative[-1]), right=True)

    def _refresh(self) -> None:
        # Each row gets its rate, plus the share of their sum that gives it floor / rows of the whole.
        rates = self._failure_rate
        floor = min(self._floor, 1 - 1e-9)
        self._cumulative.copy_(rates).add_(rates.sum().double() * (floor / (1 - floor) / self.size)).cumsum_(0)

    def learn(self, rows: Tensor, failed: Tensor) -> None:
        """Move the failure rates of `rows` towards these outcomes. A row may come several times."""
        rows, order = rows.sort()
        first = torch.searchsorted(rows, rows)
        last = torch.searchsorted(rows, rows, right=True)
        failures = torch.nn.functional.pad(failed[order].cumsum(0), (1, 0))
        episodes = last - first
        observed = (failures[last] - failures[first]) / episodes
        kept = (math.log(1 - _RECENCY) * episodes).exp()
        self._failure_rate[rows] = kept * self._failure_rate[rows] + (1 - kept) * observed + _LEAST_RATE
        self._refresh()

    def state_dict(self, queued: Tensor) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "size": self.size,
            "ahead": torch.cat([queued.to(self.device), self._ahead]),
            "failure_rate": self._failure_rate.clone(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ahead = state["ahead"].to(self.device)
        self._failure_rate.copy_(state["failure_rate"])
        if self.kind == "failures":
            self._refresh()
        load_generator(self._generator, state["generator"])
