"""`ResetDataset`: the user's start states.

A *part* is a subset of the rows, from `split` or a slice. A *lazy* source is read row by row, as rows are needed.

A row has three indices. Its *number* is the one in the whole source, which a part keeps and `reset_row` reports. Its
*position* counts the rows of this dataset from 0, and its *place* counts those of this rank's shard. Rows that `extend`
has added come last in all three.
"""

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
from isaac_collect.resets.fields import as_key, find_columns, names_in, select_fields
from isaac_collect.resets.sources import load
from isaac_collect.resets.table import Table, reorder_quaternions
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
        self._read_options = states, decimal
        self._weights: Tensor | None = None  # by position
        self._weights_name = weights if isinstance(weights, str) else None
        self._numbers: Tensor | None = None  # the numbers of a part's rows, ascending; None for the whole source
        self.added: Table | None = None  # the rows from `extend`
        self.table: Any  # a Table, or LazyRows
        if _is_lazy(source):
            self.table = self._open_lazily(source, weights)
        else:
            self.table = self._load(source, weights)
        self.example().check()
        self.shard = _check_shard(shard, self.table.origin, len(self))
        self._check_shard_has_weight(self._weights)

    def _load(self, source: Any, weights: Any) -> Table:
        table, stored_order = load(source, *self._read_options, names_in(self._fields, weights))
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
        """Returns the count of rows in all shards together."""
        return self._num_source_rows + len(self.added or ())

    @property
    def _num_source_rows(self) -> int:
        return len(self.table if self._numbers is None else self._numbers)

    def __getitem__(self, index: Any) -> Any:
        """Returns rows by the numbers in `reset_row`, a field of all rows by its name, or a part for a slice."""
        if isinstance(index, slice):
            return self._part(torch.arange(len(self))[index])
        if isinstance(index, str):
            return self[self.numbers_at(torch.arange(len(self)))][index]
        numbers = torch.as_tensor(index, device="cpu")
        rows = self.read(self._resolve_numbers(numbers.reshape(-1))).rows(torch.arange(numbers.numel()))
        if numbers.dim() == 0:
            return rows[0]
        if numbers.dim() == 1:
            return rows
        return rows.reshape(numbers.shape)

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in self.numbers_at(torch.arange(len(self))))

    def _resolve_numbers(self, numbers: Tensor) -> Tensor:
        """Returns checked row numbers. A negative one counts from the end."""
        is_negative = (numbers < 0) & (numbers >= -len(self))
        numbers = torch.where(is_negative, self.numbers_at(numbers % len(self)), numbers)
        exists = (numbers >= 0) & (numbers < len(self.table) + len(self.added or ()))
        if self._numbers is not None:
            exists &= (numbers >= len(self.table)) | torch.isin(numbers, self._numbers)
        if not exists.all():
            hint = "" if self._numbers is None else " A part's rows keep the numbers that they had in the whole."
            raise IndexError(f"Row {int(numbers[~exists][0])} is outside the dataset's {len(self)} rows.{hint}")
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
        """Returns each row's episode, numbered from 0. With fewer than two episodes, each row counts as one."""
        source_episodes = None if self.added else getattr(self.table, "episodes", None)
        if source_episodes is not None:
            episodes = source_episodes[self.numbers_at(torch.arange(len(self)))].unique(return_inverse=True)[1]
            if episodes.any():
                return episodes
        return torch.arange(len(self))

    def rest(self) -> "ResetDataset":
        """Returns the rows of the source that this part lacks."""
        is_left = torch.ones(len(self.table), dtype=torch.bool)
        is_left[self._numbers] = False
        rest = self.shuffled()
        rest.added = None
        rest._numbers = is_left.nonzero()[:, 0]
        _check_shard(self.shard, f"The held-out part of {self.table.origin}", len(rest))
        return rest

    def _part(self, positions: Tensor) -> "ResetDataset":
        """Returns the rows at `positions`, as a dataset that shares this one's table."""
        if not len(positions):
            raise UsageError(f"That part of {len(self)} rows has no rows. Widen it.")
        if self.added:
            raise UsageError("A dataset cannot be split once it has been extended. Split it first.")
        part = copy.copy(self)
        part._numbers = self.numbers_at(positions)
        part._weights = None if self._weights is None else self._weights[positions]
        _check_shard(self.shard, f"That part of {self.table.origin}", len(part))
        part._check_shard_has_weight(part._weights)
        return part

    def shuffled(self) -> "ResetDataset":
        """The same rows, each drawn once in every pass."""
        dataset = copy.copy(self)
        dataset.order = "shuffle"
        dataset.failed = None
        dataset._weights = None
        return dataset

    def extend(self, rows: Any, weights: Any = None) -> None:
        """Add rows, from any source but a lazy one. A collector draws them from its next rollout on, and saves them.

        They have the dataset's fields, or the columns that `fields` picks those from. They get the next numbers, and
        are this rank's alone. Without `weights` or a field that holds them, each gets the mean weight.
        """
        loaded, stored_order = load(rows, *self._read_options, None)
        loaded = replace(loaded, origin="The new rows")
        if not len(loaded):
            return
        example = self.example()
        has_source_columns = self._fields is not None and loaded.columns.keys() != example.columns.keys()
        new = select_fields(loaded, self._fields if has_source_columns else None).cast_like(example)
        new.check()
        if any(not isinstance(x, str | int | float | None) for column in new.objects.values() for x in column):
            raise UsageError("The new rows hold objects that a checkpoint cannot. Give numbers and text.")
        numbers = reorder_quaternions(new.numbers, stored_order, self.quaternions)
        new = Table(new.origin, snapshot({key: x.cpu() for key, x in numbers.items()}), new.objects)
        self._append(new, self._weights_for_new_rows(loaded, weights))

    def _append(self, new: Table, weights: Tensor | None) -> None:
        """Appends to the added rows without copying the source's. Without `weights`, each gets the mean weight."""
        if self._weights is not None:
            if weights is None:
                weights = self._weights.mean().expand(len(new))
            self._weights = torch.cat([self._weights, weights])
        if self.added is None:
            self.added = new
            return
        numbers = {key: appended(column, new.numbers[key]) for key, column in self.added.numbers.items()}
        objects = {key: column + new.objects[key] for key, column in self.added.objects.items()}
        self.added = Table(new.origin, numbers, objects)

    def _weights_for_new_rows(self, new: Table, weights: Any) -> Tensor | None:
        if self._weights is None:
            if weights is not None:
                raise UsageError("weights= is for a dataset with order='weighted'. Drop it.")
            return None
        if weights is None and self._weights_name and as_key(self._weights_name) in new.columns:
            weights = self._weights_name
        if weights is None:
            return None
        return _check_weights(new, weights, len(new))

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
        if weights is not None and not self.select_shard(weights).any():
            raise UsageError(
                f"{self.table.origin}: all weights of shard {self.shard} are zero. Give some rows a positive weight."
            )

    def example(self) -> Table:
        """Returns the rows that need no reading: the whole table, or a lazy dataset's first row."""
        return self.table.first if isinstance(self.table, LazyRows) else self.table

    def numbers_at(self, positions: Tensor) -> Tensor:
        """Returns the numbers of the rows at these positions."""
        if self._numbers is None:
            return positions
        count = self._num_source_rows
        added_numbers = positions - count + len(self.table)
        return torch.where(positions < count, self._numbers[positions.clamp(max=count - 1)], added_numbers)

    def select_shard(self, by_position: Tensor) -> Tensor:
        """Returns this rank's entries of a tensor that has one entry for each position."""
        rank, world_size = self.shard
        from_source = by_position[rank : self._num_source_rows : world_size]
        if not self.added:
            return from_source
        return torch.cat([from_source, by_position[self._num_source_rows :]])

    def shard_row_numbers(self) -> Tensor:
        """Returns the numbers of this rank's rows, ascending."""
        return self.numbers_at(self.select_shard(torch.arange(len(self))))

    @property
    def _source_shard_size(self) -> int:
        return len(range(self.shard[0], self._num_source_rows, self.shard[1]))

    @property
    def shard_size(self) -> int:
        return self._source_shard_size + len(self.added or ())

    def numbers_in_shard(self, places: Tensor) -> Tensor:
        """Returns `shard_row_numbers()[places]`, without building that list."""
        rank, world_size = self.shard
        beyond = places - self._source_shard_size
        return self.numbers_at(torch.where(beyond < 0, rank + places * world_size, self._num_source_rows + beyond))

    def places_in_shard(self, numbers: Tensor) -> Tensor:
        """The inverse of `numbers_in_shard`."""
        positions = numbers
        if self._numbers is not None:
            positions = torch.searchsorted(self._numbers, numbers.contiguous())
        beyond = numbers - len(self.table)
        return torch.where(beyond < 0, positions // self.shard[1], self._source_shard_size + beyond)

    @property
    def is_whole(self) -> bool:
        """True if the dataset is neither a part nor extended, so that a shard's numbers follow from a formula."""
        return self._numbers is None and self.added is None

    def read(self, numbers: Tensor) -> Table:
        """Returns the rows with these numbers, in that order."""
        if self.added is None:
            return self.table.take(numbers)
        is_added = numbers >= len(self.table)
        table = self.table.take(numbers[~is_added]).concat(self.added.take(numbers[is_added] - len(self.table)))
        # The source's rows came first. The inverse of that sort restores the order of `numbers`.
        return table.take(is_added.argsort(stable=True).argsort())

    def digest(self) -> int:
        """Returns a checksum of all but the added rows. For a lazy dataset it covers only the first row."""
        if self._numbers is None:
            return self.example().digest()
        return zlib.crc32(self._numbers.contiguous().numpy().data, self.example().digest())

    def changes(self) -> dict[str, Any]:
        """Returns what a checkpoint needs beyond the source: the added rows and the weights."""
        added = None
        if self.added:
            added = {"numbers": snapshot(self.added.numbers), "objects": self.added.objects}
        return {"added": added, "weights": None if self._weights is None else self._weights.clone()}

    def load_changes(self, changes: Mapping[str, Any], with_weights: bool) -> int:
        """Restores what `changes` has saved, and returns the shard's size at the save.

        The saved rows get their old numbers, and other added rows follow. `with_weights` also restores the weights of
        the source's rows.
        """
        if changes["added"]:
            present = self.changes()
            self.added = None
            if self._weights is not None:
                self._weights = self._weights[: self._num_source_rows]
            self.add_saved_rows(changes)
            size = self.shard_size
            self.add_saved_rows(present)
        else:
            size = self._source_shard_size
        saved = changes["weights"]
        if with_weights and saved is not None and self._weights is not None and len(saved) >= self._num_source_rows:
            self._weights = torch.cat([saved[: self._num_source_rows], self._weights[self._num_source_rows :]])
        return size

    def add_saved_rows(self, changes: Mapping[str, Any]) -> None:
        """Adds those of the added rows in `changes` that this dataset lacks."""
        if not changes["added"]:
            return
        saved = Table("The run's added rows", **changes["added"]).cast_like(self.example()).to(torch.device("cpu"))
        present = set(_hashable_rows(self.added)) if self.added else set()
        missing = torch.tensor([row not in present for row in _hashable_rows(saved)]).nonzero()[:, 0]
        weights = changes["weights"]
        if len(missing):
            self._append(saved.take(missing), None if weights is None else weights[-len(saved) :][missing])

    def fits_on(self, device: torch.device) -> bool:
        """True if the rows should be kept on `device`, and False if they stay on the host."""
        if self.added or isinstance(self.table, LazyRows):
            return False
        if self._storage != "auto" or device.type != "cuda":
            return self._storage != "host"
        size: float = sum(column.nbytes for column in self.table.numbers.values())
        if self.is_whole:  # Only then is the table cut down to the shard.
            size /= self.shard[1]
        return size <= _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]


def _hashable_rows(table: Table) -> Iterator[tuple]:
    """Returns each row as a value that a set can hold."""
    numbers = [map(tuple, x.reshape(len(x), -1).tolist()) for _, x in sorted(table.numbers.items())]
    return zip(*numbers, *(column for _, column in sorted(table.objects.items())))


def _is_lazy(source: Any) -> bool:
    """True for a map-style dataset, of which torch asks no more than `__getitem__` and `__len__`."""
    is_in_memory = isinstance(source, str | os.PathLike | Mapping | list | tuple) or hasattr(source, "shape")
    has_rows = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return isinstance(source, torch.utils.data.Dataset) or (has_rows and not is_in_memory)


def as_dataset(source: Any) -> ResetDataset:
    return source if isinstance(source, ResetDataset) else ResetDataset(source)


def _check_shard(shard: Any, origin: str, rows: int) -> tuple[int, int]:
    is_int_pair = isinstance(shard, tuple | list) and len(shard) == 2 and all(isinstance(x, int) for x in shard)
    if not is_int_pair or not 0 <= shard[0] < shard[1]:
        raise UsageError(f"shard={shard!r} is not valid. Give (rank, world_size), with 0 <= rank < world_size.")
    if shard[1] > rows:
        raise UsageError(f"{origin} has {rows} rows, too few for {shard[1]} shards. Use fewer ranks.")
    return shard[0], shard[1]


def _check_weights(table: Table, weights: Any, rows: int) -> Tensor:
    """Returns checked weights [rows] in float64 on the CPU, from an array or the name of a field of `table`."""
    if isinstance(weights, str):
        key = find_columns(table, weights)[0]
        values = table.numbers.get(key)
    else:
        key = ("weights",)
        values = Table.from_columns(nest({key: weights}), table.origin).numbers.get(key)
    if values is None or values.shape not in ((rows,), (rows, 1)):
        raise UsageError(f"{table.origin}: the weights must be one number for each of the {rows} rows.")
    values = values.reshape(-1).to("cpu", torch.float64, copy=True)
    bad = (~(values.isfinite() & (values >= 0))).nonzero()
    if bad.numel():
        raise table.error(key, int(bad[0]), f"is {float(values[bad[0]])}. Weights must be finite and not negative")
    return values
