"""`Table`: rows of reset inputs, stored by column."""

import dataclasses
import numbers
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten, nest

_QUATERNION_TOLERANCE = 1e-2  # Files often round to two or three decimals.
_FIELDS_HINT = "Give each field one value per row, or name the fields to use with fields=."
_ABSENT = object()  # stands for a field that a row lacks


@dataclass
class Table:
    """Rows stored by column. A column of numbers is a tensor [rows, ...], and any other is a list of objects."""

    origin: str  # for messages: a file's path, or the kind of source
    numbers: Leaves  # the numeric columns. A key is a name split at its dots, as by `fields.as_key`.
    objects: dict[Key, list]
    lines: Sequence[int] | None = field(default=None, repr=False)  # each row's line in a text file
    positions: list[Key] = field(default_factory=list)  # the source's columns by number, if they have an order
    metadata: dict[str, Any] = field(default_factory=dict)  # what holds for all rows, such as their frame rate
    offered: Sequence[Key] = field(default=(), repr=False)  # the source's columns, also those that were not read
    episodes: Tensor | None = field(default=None, repr=False)  # numbers the episode or clip that each row is from
    row_numbers: Sequence[int] | None = field(default=None, repr=False)  # each row's number in the source, for errors

    def __len__(self) -> int:
        return next((len(column) for column in self.columns.values()), 0)

    @property
    def columns(self) -> dict[Key, Any]:
        return {**self.numbers, **self.objects}

    def digest(self) -> int:
        """Returns a checksum of the numbers and the text. Other objects have no form that all processes share."""
        texts = {key: [x for x in column if isinstance(x, str)] for key, column in sorted(self.objects.items())}
        digest = zlib.crc32(ascii(texts).encode())
        for _, column in sorted(self.numbers.items()):
            digest = zlib.crc32(column.cpu().contiguous().view(-1).view(torch.uint8).numpy().data, digest)
        return digest

    @classmethod
    def from_columns(cls, source: Mapping | TensorDictBase, origin: str) -> "Table":
        table = cls(origin, {}, {})
        columns: dict[Key, Any] = {}
        for key, values in flatten(source).items():
            columns |= unnest(key, values)
        table.add_all(columns)
        return table

    @classmethod
    def from_records(cls, records: Sequence, origin: str) -> "Table":
        return cls.from_columns(columns_of_records(records, origin), origin)

    def add_all(self, columns: Mapping[Key, Any]) -> None:
        for key, values in columns.items():
            self.add(key, values)
        lengths = {dotted(key): len(column) for key, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(f"{self.origin}: the fields have different numbers of rows: {lengths}. {_FIELDS_HINT}")

    def add(self, key: Key, values: Any) -> None:
        """Adds a column, as numbers if all its values are numeric, and as objects if none is."""
        if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
            raise UsageError(f"{self.origin}: the field {dotted(key)!r} is a single value. {_FIELDS_HINT}")
        if not isinstance(values, Tensor | list | tuple):
            values = np.asarray(values)
        if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf"):
            self._add_array(key, values)
            return
        is_text_array = isinstance(values, np.ndarray) and values.dtype.kind in "US"
        values = values.tolist() if is_text_array else list(values)
        for row, value in enumerate(values):
            if value is _ABSENT:
                raise self.error(key, row, "is missing, although other rows have it. Give all rows the same fields")
        numeric = [_is_numeric(value) for value in values]
        # None and NaN mark empty cells, so a NaN does not make a column of text numeric.
        gaps = [value is None or (isinstance(value, float) and value != value) for value in values]
        if not any(is_number and not gap for is_number, gap in zip(numeric, gaps)) and not all(numeric):
            self.objects[key] = values
        elif not all(numeric):
            row = numeric.index(False)
            raise self.error(key, row, f"is {values[row]!r:.60}, and other rows are numbers. Put a number there")
        else:
            self._add_array(key, self._stack(key, values))

    def _add_array(self, key: Key, values: Tensor | np.ndarray) -> None:
        """Adds a numeric column. Whole numbers beyond int64 are ids, and stay Python ints."""
        if isinstance(values, np.ndarray) and values.dtype.kind in "uO" and values.size and abs(values).max() >= 2**63:
            self.objects[key] = values.tolist()
        else:
            self.numbers[key] = _as_tensor(values)

    def _stack(self, key: Key, values: list) -> np.ndarray:
        arrays = []
        for row, value in enumerate(values):
            try:
                arrays.append(value.detach().cpu().numpy() if isinstance(value, Tensor) else _as_array(value))
            except ValueError as error:
                raise self.error(key, row, "is ragged. Give its parts equal lengths") from error
        usual = Counter(a.shape for a in arrays).most_common(1)[0][0] if arrays else ()
        for row, array in enumerate(arrays):
            if array.shape != usual:
                raise self.error(key, row, f"has shape {list(array.shape)}, and others {list(usual)}. Make them equal")
        is_huge = any(a.dtype.kind in "uO" and max(map(abs, a.flat)) >= 2**63 for a in arrays if a.size)
        if is_huge:
            return np.array([a.tolist() for a in arrays], object)
        return np.array(arrays)

    def error(self, key: Key, row: int, problem: str) -> UsageError:
        """Returns an error that names the source, the field, the row and its line."""
        number = row if self.row_numbers is None else self.row_numbers[row]
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return UsageError(f"{self.origin}: the field {dotted(key)!r} in row {number}{line} {problem}.")

    def check(self) -> None:
        """Raises if the table is empty, a number is not finite, or a quaternion's length is not 1."""
        if not len(self):
            raise UsageError(f"{self.origin} is empty. Give it at least one row with one field.")
        for key, column in self.numbers.items():
            if column.dtype == torch.bool or not column.numel():
                continue
            if not all(bound.isfinite() for bound in column.aminmax()):  # no temporary as large as the data
                bad = ~column.reshape(len(column), -1).isfinite().all(1)
                raise self.error(key, int(bad.nonzero()[0]), "is NaN, infinite or empty. Mend the row, or remove it")
            quaternion = quaternion_of(key, column)
            if quaternion is not None:
                length = quaternion.float().norm(dim=-1).reshape(len(column), -1)
                bad = ((length - 1).abs() > _QUATERNION_TOLERANCE).nonzero()
                if bad.numel():
                    problem = f"has a quaternion of length {float(length[tuple(bad[0])]):.3g}. Normalise it to 1"
                    raise self.error(key, int(bad[0, 0]), problem)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Table":
        return replace(self, numbers={key: function(column) for key, column in self.numbers.items()})

    def take(self, rows: Tensor) -> "Table":
        positions = rows.tolist() if self.objects else []
        objects = {key: [column[row] for row in positions] for key, column in self.objects.items()}
        return Table(
            self.origin, {key: column[rows.to(column.device)] for key, column in self.numbers.items()}, objects
        )

    def cast_like(self, other: "Table") -> "Table":
        """Returns this table in the dtypes and on the devices of `other`, whose fields and widths it must have."""
        found = _field_shapes(self)
        expected = _field_shapes(other)
        if found != expected:
            raise UsageError(
                f"{self.origin} has the fields {found}, and {other.origin} has {expected}. Make them equal."
            )
        numbers = {}
        for key, reference in other.numbers.items():
            numbers[key] = self.numbers[key].to(reference)
            if not reference.is_floating_point() and (numbers[key].cpu() != self.numbers[key].cpu()).any():
                raise UsageError(
                    f"{self.origin}: {dotted(key)!r} does not fit the {reference.dtype} of {other.origin}."
                )
        return replace(self, numbers=numbers)

    def concat(self, other: "Table") -> "Table":
        numbers = {
            key: torch.cat([column, other.numbers[key].to(column.device)]) for key, column in self.numbers.items()
        }
        objects = {key: column + other.objects[key] for key, column in self.objects.items()}
        return Table(self.origin, numbers, objects, positions=self.positions)

    def to(self, device: torch.device) -> "Table":
        return self.map(lambda column: column.to(device))

    def rows(self, index: Tensor) -> TensorDict:
        """Returns the rows `index` as a TensorDict, on the device of `index`."""
        numeric = {key: column[index.to(column.device)].to(index.device) for key, column in self.numbers.items()}
        return self.with_objects(numeric, index)

    def with_objects(self, numeric: Leaves, index: Tensor) -> TensorDict:
        """Returns `numeric` and the objects of the rows `index`, as one TensorDict. Objects cost a host read."""
        inputs = TensorDict(nest(numeric), index.shape, index.device)
        positions = index.tolist() if self.objects else []
        for key, column in self.objects.items():
            inputs.set(key, NonTensorStack(*(NonTensorData(column[i], batch_size=[]) for i in positions)))
        return inputs


def _field_shapes(table: Table) -> dict[str, list[int] | str]:
    return {dotted(key): list(x.shape[1:]) if key in table.numbers else "text" for key, x in table.columns.items()}


def _as_dict(record: Any) -> Any:
    """Returns a TensorDict, a dataclass or a named tuple as a dict, and anything else as it is."""
    if is_tensor_collection(record):
        return record.to_dict()
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return {attribute.name: _as_dict(getattr(record, attribute.name)) for attribute in dataclasses.fields(record)}
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record))
    return record


def columns_of_records(records: Any, origin: str) -> dict[Key, list]:
    """Turns a list of rows into a list for each field, with `_ABSENT` where a row lacks the field."""
    rows = []
    for row, record in enumerate(records):
        fields = _as_dict(record)
        if not isinstance(fields, Mapping):
            raise UsageError(f"{origin}: row {row} is a {type(record).__name__}. Give each row as a dict of fields.")
        rows.append(flatten(fields))
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key, _ABSENT) for row in rows] for key in keys}


def unnest(key: Key, values: Any) -> dict[Key, Any]:
    """Splits a column of dicts into a column for each of their entries. Any other column stays whole."""
    if is_tensor_collection(values):
        values = values.tolist()
    is_sequence = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim == 1)
    if is_sequence and len(values) and all(isinstance(value, Mapping) for value in values):
        return {key + inner: column for inner, column in columns_of_records(values, dotted(key)).items()}
    return {key: values}


def quaternion_of(key: Key, column: Tensor) -> Tensor | None:
    """Returns a view of the field's quaternions, if its name and width say that it has some."""
    name = key[-1].lower()
    width = column.shape[-1] if column.dim() > 1 else 0
    if name == "root_pose" and width == 7:
        return column[..., 3:]
    if width == 4 and {"quat", "quaternion"} & set(name.split("_")):
        return column
    return None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype.kind in "biuf"
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) > 0 and all(map(_is_numeric, value))
    return isinstance(value, Tensor | numbers.Real | np.bool_)


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.dtype == object:  # how Parquet returns a matrix
        return np.array([_as_array(part) for part in value])
    return np.asarray(value)


def _as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """Converts a column to a tensor. Simulators work in float32, and torch can index few unsigned types."""
    if isinstance(values, np.ndarray):
        dtype: Any = values.dtype.newbyteorder("=")
        if values.dtype.kind == "u" and values.itemsize > 1:
            dtype = np.int64
        elif dtype == np.longdouble:
            dtype = np.float64
        values = torch.from_numpy(np.require(values, dtype, ["C", "W"]))
    tensor = values.detach().as_subclass(Tensor)
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.float()  # `check` reports what overflows, with its row.
    # pandas and spreadsheets store ids as floats. Whole numbers that float32 would round become int64.
    is_large = tensor.dtype == torch.float64 and tensor.numel() and 2**24 < max(map(abs, tensor.aminmax())) <= 2**53
    if is_large and not tensor.frac().any() and (narrow != tensor).any():
        return tensor.long()
    return narrow


def reorder_quaternions(fields: Leaves, stored: str | None, wanted: str | None) -> Leaves:
    """Converts each `root_pose` between "xyzw" and "wxyz", if both orders are known."""
    if stored is None or wanted is None or stored == wanted:
        return fields
    shift = 1 if wanted == "wxyz" else -1
    reordered = dict(fields)
    for key, x in fields.items():
        if key[-1] == "root_pose":
            reordered[key] = torch.cat([x[..., :3], x[..., 3:].roll(shift, -1)], -1)
    return reordered
