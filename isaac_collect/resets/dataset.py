"""The user's start states."""

import copy
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.resets.columns import LazyRows
from isaac_collect.resets.sources import load
from isaac_collect.resets.table import Table, as_key, find_columns, names_in, reorder_quaternions, select_fields
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_number
from isaac_collect.utils.rng import make_generator
from isaac_collect.utils.tensors import Key, appended, nest, snapshot

ORDERS = ("shuffle", "sequential", "uniform", "weighted", "failures")
SPLITS = ("episodes", "rows")
_DEVICE_SHARE = 0.25  # of free GPU memory, above which the rows stay on the host


class ResetDataset:
    """Start states, checked when they are loaded. It holds no position, so collectors and `evaluate` can share one.

    source: a TensorDict, a dict of arrays, a list of dicts or dataclasses, a DataFrame, the path of a file, a list of
        paths, or a map-style torch `Dataset`, whose rows are read as they are needed.
    fields: the names to keep, or a map from a name to its columns: names, numbers, or spans such as "7:36".
    shard: (rank, world_size). A rank draws every world_size-th row.
    weights: for order="weighted": an array, or the name of a field. A later change of `dataset.weights` takes effect.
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

        self.quaternions = quaternions
        self.weight_fields: list[Key] = []  # They are for the sampler, and reach the env only if `fields` names them.
        self._fields = fields
        self._reading = states, decimal
        self._weights: Tensor | None = None  # by position
        self._name_of_weights = weights if isinstance(weights, str) else None
        self._numbers: Tensor | None = None  # of a part's rows, ascending
        self.added: Table | None = None
        self.table: Any = self._open_lazily(source, weights) if _is_lazy(source) else self._load(source, weights)
        self.example().check()
        self.shard = _check_shard(shard, self.table.origin, len(self))
        self._check_shard_has_weight(self._weights)

    def _load(self, source: Any, weights: Any) -> Table:
        table, stored_order = load(source, *self._reading, names_in(self._fields, weights))
        if self.quaternions and stored_order and self.quaternions != stored_order:
            raise UsageError(f"{table.origin} says that its quaternions are {stored_order}. Drop quaternions=.")
        self.quaternions = self.quaternions or stored_order
        if not len(table):
            return table
        if weights is not None:
            self._weights = _check_weights(table, weights, len(table))
        if isinstance(weights, str) and self._fields is None:
            self.weight_fields = find_columns(table, weights)
        return select_fields(table, self._fields)

    def _open_lazily(self, source: Any, weights: Any) -> LazyRows:
        if isinstance(weights, str):
            raise UsageError(f"weights={weights!r} would read every row of the dataset. Give them as an array.")
        rows = LazyRows(source, self._fields)
        if weights is not None:
            self._weights = _check_weights(rows.first, weights, len(rows))
        return rows

    def __len__(self) -> int:
        """The rows of the whole dataset, in any shard."""
        return self._own_count + len(self.added or ())

    @property
    def _own_count(self) -> int:
        return len(self.table if self._numbers is None else self._numbers)

    def __getitem__(self, index: Any) -> Any:
        """Rows by the numbers in `reset_row`; a field of all rows; or for a slice of positions, a part."""
        if isinstance(index, slice):
            return self._part(torch.arange(len(self))[index])
        if isinstance(index, str):
            return self[self.numbers_at(torch.arange(len(self)))][index]
        numbers = torch.as_tensor(index, device="cpu")
        rows = self.read(self._checked(numbers.reshape(-1))).rows(torch.arange(numbers.numel()))
        if numbers.dim() == 0:
            return rows[0]
        return rows if numbers.dim() == 1 else rows.reshape(numbers.shape)

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in self.numbers_at(torch.arange(len(self))))

    def _checked(self, numbers: Tensor) -> Tensor:
        """Negative ones count from the end."""
        is_negative = (numbers < 0) & (numbers >= -len(self))
        numbers = torch.where(is_negative, self.numbers_at(numbers % len(self)), numbers)
        is_here = (numbers >= 0) & (numbers < len(self.table) + len(self.added or ()))
        if self._numbers is not None:
            is_here &= (numbers >= len(self.table)) | torch.isin(numbers, self._numbers)
        if not is_here.all():
            of_a_part = "" if self._numbers is None else " A part's rows keep the numbers that they had in the whole."
            raise IndexError(f"Row {int(numbers[~is_here][0])} is outside the dataset's {len(self)} rows.{of_a_part}")
        return numbers

    def __repr__(self) -> str:
        return f"ResetDataset({self.table.origin}, rows={len(self)}, order={self.order!r}, shard={self.shard})"

    def split(self, fraction: float, seed: int = 0, by: str = "episodes") -> tuple["ResetDataset", "ResetDataset"]:
        """A random `fraction` of the rows, and the rest. Neither is a copy, and their rows keep their numbers.

        The rows of one episode or clip stay on one side, unless `by` is "rows".
        """
        check_choice("by", by, SPLITS)
        check_number("fraction", fraction, 0.0, 1.0)
        count = round(fraction * len(self))
        if not 0 < count < len(self):
            raise UsageError(
                f"A split of {len(self)} rows at {fraction:g} leaves one side with no rows. Add rows, or move it."
            )
        episodes = self._episodes() if by == "episodes" else torch.arange(len(self))
        sizes = episodes.bincount()
        shuffled = torch.randperm(len(sizes), generator=make_generator("split", seed, torch.device("cpu")))
        last = (sizes[shuffled].cumsum(0)[:-1] - count).abs().argmin()  # the cut that comes nearest
        is_first = shuffled.argsort()[episodes] <= last
        return self._part(is_first.nonzero()[:, 0]), self._part((~is_first).nonzero()[:, 0])

    def _episodes(self) -> Tensor:
        """Numbers each row's episode from 0. Where there are not two of them, each row is one."""
        of_the_source = None if self.added else getattr(self.table, "episodes", None)
        if of_the_source is not None:
            episodes = of_the_source[self.numbers_at(torch.arange(len(self)))].unique(return_inverse=True)[1]
            if episodes.any():
                return episodes
        return torch.arange(len(self))

    def rest(self) -> "ResetDataset":
        """The rows of the source that this part lacks."""
        is_left = torch.ones(len(self.table), dtype=torch.bool)
        is_left[self._numbers] = False
        rest = self.shuffled()
        rest.added = None
        rest._numbers = is_left.nonzero()[:, 0]
        _check_shard(self.shard, f"The held-out part of {self.table.origin}", len(rest))
        return rest

    def _part(self, places: Tensor) -> "ResetDataset":
        if not len(places):
            raise UsageError(f"That part of {len(self)} rows has no rows. Widen it.")
        if self.added:
            raise UsageError("A dataset cannot be split once it has been extended. Split it first.")
        part = copy.copy(self)
        part._numbers = self.numbers_at(places)
        part._weights = None if self._weights is None else self._weights[places]
        _check_shard(self.shard, f"That part of {self.table.origin}", len(part))
        part._check_shard_has_weight(part._weights)
        return part

    def shuffled(self) -> "ResetDataset":
        """The same rows, each drawn once in every pass."""
        twin = copy.copy(self)
        twin.order = "shuffle"
        twin.failed = None
        twin._weights = None
        return twin

    def extend(self, rows: Any, weights: Any = None) -> None:
        """Add rows, from any source but a lazy one. A collector draws them from its next rollout on, and saves them.

        They have the dataset's fields, or the columns that `fields` picks those from. They get the next numbers, and
        are this rank's alone. Without `weights` or a field that holds them, each gets the mean weight.
        """
        given, stored_order = load(rows, *self._reading, None)
        given = replace(given, origin="The new rows")
        if not len(given):
            return
        example = self.example()
        is_as_the_source = self._fields is not None and given.columns.keys() != example.columns.keys()
        new = select_fields(given, self._fields if is_as_the_source else None).like(example)
        new.check()
        if any(not isinstance(x, str | int | float | None) for column in new.objects.values() for x in column):
            raise UsageError("The new rows hold objects that a checkpoint cannot. Give numbers and text.")
        numbers = reorder_quaternions(new.numbers, stored_order, self.quaternions)
        new = Table(new.origin, snapshot({key: x.cpu() for key, x in numbers.items()}), new.objects)
        self._append(new, self._weights_of(given, weights))

    def _append(self, new: Table, weights: Tensor | None) -> None:
        """It takes time for the new rows alone. Without `weights`, they get the mean weight."""
        if self._weights is not None:
            weights = self._weights.mean().expand(len(new)) if weights is None else weights
            self._weights = torch.cat([self._weights, weights])
        if self.added is None:
            self.added = new
            return
        numbers = {key: appended(column, new.numbers[key]) for key, column in self.added.numbers.items()}
        objects = {key: column + new.objects[key] for key, column in self.added.objects.items()}
        self.added = Table(new.origin, numbers, objects)

    def _weights_of(self, new: Table, weights: Any) -> Tensor | None:
        if self._weights is None:
            if weights is not None:
                raise UsageError("weights= is for a dataset with order='weighted'. Drop it.")
            return None
        if weights is None and self._name_of_weights and as_key(self._name_of_weights) in new.columns:
            weights = self._name_of_weights
        return None if weights is None else _check_weights(new, weights, len(new))

    @property
    def weights(self) -> Tensor | None:
        return self._weights

    @weights.setter
    def weights(self, weights: Any) -> None:
        if self.order != "weighted":
            raise UsageError(f"Weights have no effect on order={self.order!r}. Build it with order='weighted'.")
        checked = _check_weights(Table(self.table.origin, {}, {}), weights, len(self))
        self._check_shard_has_weight(checked)
        self._weights = checked

    def _check_shard_has_weight(self, weights: Tensor | None) -> None:
        if weights is not None and not self.of_the_shard(weights).any():
            raise UsageError(
                f"{self.table.origin}: all weights of shard {self.shard} are zero. Give some rows a positive weight."
            )

    def example(self) -> Table:
        """Rows that are at hand."""
        return self.table.first if isinstance(self.table, LazyRows) else self.table

    def numbers_at(self, places: Tensor) -> Tensor:
        """The numbers of the rows at these positions."""
        if self._numbers is None:
            return places
        of_added = places - self._own_count + len(self.table)
        return torch.where(places < self._own_count, self._numbers[places.clamp(max=self._own_count - 1)], of_added)

    def of_the_shard(self, by_position: Tensor) -> Tensor:
        rank, world_size = self.shard
        own = by_position[rank : self._own_count : world_size]
        return torch.cat([own, by_position[self._own_count :]]) if self.added else own

    def rows_of_shard(self) -> Tensor:
        """Their numbers, ascending."""
        return self.numbers_at(self.of_the_shard(torch.arange(len(self))))

    @property
    def _own_shard_size(self) -> int:
        return len(range(self.shard[0], self._own_count, self.shard[1]))

    @property
    def shard_size(self) -> int:
        return self._own_shard_size + len(self.added or ())

    def numbers_in_shard(self, places: Tensor) -> Tensor:
        """`rows_of_shard()[places]`, without that list."""
        rank, world_size = self.shard
        beyond = places - self._own_shard_size
        return self.numbers_at(torch.where(beyond < 0, rank + places * world_size, self._own_count + beyond))

    def places_in_shard(self, numbers: Tensor) -> Tensor:
        """The inverse of `numbers_in_shard`."""
        positions = numbers if self._numbers is None else torch.searchsorted(self._numbers, numbers.contiguous())
        beyond = numbers - len(self.table)
        return torch.where(beyond < 0, positions // self.shard[1], self._own_shard_size + beyond)

    @property
    def is_whole(self) -> bool:
        """Neither a part nor extended, so that a shard's numbers follow from a formula."""
        return self._numbers is None and self.added is None

    def read(self, numbers: Tensor) -> Table:
        if self.added is None:
            return self.table.take(numbers)
        is_added = numbers >= len(self.table)
        table = self.table.take(numbers[~is_added]).followed_by(self.added.take(numbers[is_added] - len(self.table)))
        return table.take(is_added.argsort(stable=True).argsort())

    def digest(self) -> int:
        """Of all but the added rows. For a lazy dataset, of its first row."""
        if self._numbers is None:
            return self.example().digest()
        return zlib.crc32(self._numbers.contiguous().numpy().data, self.example().digest())

    def changes(self) -> dict[str, Any]:
        """What its source cannot give again, for a checkpoint."""
        added = self.added and {"numbers": snapshot(self.added.numbers), "objects": self.added.objects}
        return {"added": added, "weights": None if self._weights is None else self._weights.clone()}

    def load_changes(self, changes: Mapping[str, Any], with_weights: bool) -> int:
        """The saved rows get their old numbers, and other added rows follow. Returns the shard's size at the save."""
        if changes["added"]:
            present = self.changes()
            self.added = None
            self._weights = None if self._weights is None else self._weights[: self._own_count]
            self.add_saved_rows(changes)
            size = self.shard_size
            self.add_saved_rows(present)
        else:
            size = self._own_shard_size
        saved = changes["weights"]
        if with_weights and saved is not None and self._weights is not None and len(saved) >= self._own_count:
            self._weights = torch.cat([saved[: self._own_count], self._weights[self._own_count :]])
        return size

    def add_saved_rows(self, changes: Mapping[str, Any]) -> None:
        """Those of the added rows in `changes` that have not been added here too."""
        if not changes["added"]:
            return
        saved = Table("The run's added rows", **changes["added"]).like(self.example()).to(torch.device("cpu"))
        present = set(_contents(self.added)) if self.added else set()
        missing = torch.tensor([row not in present for row in _contents(saved)]).nonzero()[:, 0]
        weights = changes["weights"]
        if len(missing):
            self._append(saved.take(missing), None if weights is None else weights[-len(saved) :][missing])

    def fits_on(self, device: torch.device) -> bool:
        if self.added or isinstance(self.table, LazyRows):
            return False
        if self._storage != "auto" or device.type != "cuda":
            return self._storage != "host"
        size = sum(column.nbytes for column in self.table.numbers.values())
        size /= self.shard[1] if self.is_whole else 1
        return size <= _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]


def _contents(table: Table) -> Iterator[tuple]:
    """Each row as a value that a set can hold."""
    numbers = [map(tuple, x.reshape(len(x), -1).tolist()) for _, x in sorted(table.numbers.items())]
    return zip(*numbers, *(column for _, column in sorted(table.objects.items())))


def _is_lazy(source: Any) -> bool:
    """torch asks no more of a map-style dataset than these two methods."""
    is_in_memory = isinstance(source, str | os.PathLike | Mapping | list | tuple) or hasattr(source, "shape")
    has_rows = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return isinstance(source, torch.utils.data.Dataset) or (has_rows and not is_in_memory)


def as_dataset(source: Any) -> ResetDataset:
    return source if isinstance(source, ResetDataset) else ResetDataset(source)


def _check_shard(shard: Any, origin: str, rows: int) -> tuple[int, int]:
    whole = isinstance(shard, tuple | list) and len(shard) == 2 and all(isinstance(x, int) for x in shard)
    if not whole or not 0 <= shard[0] < shard[1]:
        raise UsageError(f"shard={shard!r} is not valid. Give (rank, world_size), with 0 <= rank < world_size.")
    if shard[1] > rows:
        raise UsageError(f"{origin} has {rows} rows, too few for {shard[1]} shards. Use fewer ranks.")
    return shard[0], shard[1]


def _check_weights(table: Table, weights: Any, rows: int) -> Tensor:
    key = find_columns(table, weights)[0] if isinstance(weights, str) else ("weights",)
    given = table if isinstance(weights, str) else Table.from_columns(nest({key: weights}), table.origin)
    values = given.numbers.get(key)
    if values is None or values.shape not in ((rows,), (rows, 1)):
        raise UsageError(f"{table.origin}: the weights must be one number for each of the {rows} rows.")
    values = values.reshape(-1).to("cpu", torch.float64, copy=True)
    bad = (~(values.isfinite() & (values >= 0))).nonzero()
    if bad.numel():
        raise table.error(key, int(bad[0]), f"is {float(values[bad[0]])}. Weights must be finite and not negative")
    return values
