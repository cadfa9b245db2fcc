"""Rows of reset inputs, stored by column: numbers as tensors, anything else as lists of objects."""

import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from isaac_collect.errors import UsageError
from isaac_collect.tensors import Key, Leaves, dotted, flatten, nest

_QUATERNION_TOLERANCE = 1e-2  # Files often round to two or three decimals.


@dataclass
class Table:
    origin: str  # for messages: a file's path, or the kind of source
    numbers: Leaves
    objects: dict[Key, list]
    lines: Sequence[int] | None = field(default=None, repr=False)  # each row's line in a text file

    def __len__(self) -> int:
        return next((len(column) for column in self.columns.values()), 0)

    @property
    def columns(self) -> dict[Key, Any]:
        return {**self.numbers, **self.objects}

    @classmethod
    def from_columns(cls, source: Mapping | TensorDictBase, origin: str) -> "Table":
        table = cls(origin, {}, {})
        for key, values in flatten(source).items():
            table.add(key, values)
        lengths = {dotted(key): len(column) for key, column in table.columns.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(f"{origin}: the fields have different numbers of rows: {lengths}. Make them equal.")
        return table

    @classmethod
    def from_records(cls, records: Sequence, origin: str) -> "Table":
        table = cls(origin, {}, {})
        rows = []
        for row, record in enumerate(records):
            if not isinstance(record, Mapping | TensorDictBase):
                raise UsageError(
                    f"{origin}: row {row} is a {type(record).__name__}. Give each row as a dict of fields."
                )
            rows.append(flatten(record.to_dict() if isinstance(record, TensorDictBase) else record))
            for key in rows[0].keys() ^ rows[-1].keys():
                lacks, has = (row, 0) if key in rows[0] else (0, row)
                raise table.error(key, lacks, f"is missing, although row {has} has it. Give all rows the same fields")
        for key in rows[0] if rows else ():
            table.add(key, [record[key] for record in rows])
        return table

    def add(self, key: Key, values: Any) -> None:
        if is_tensor_collection(values):
            values = values.tolist()
        if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
            raise UsageError(f"{self.origin}: the field {dotted(key)!r} is a single value. Give it one for each row.")
        if not isinstance(values, Tensor | list | tuple):
            values = np.asarray(values)
        if isinstance(values, Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in "biuf"):
            self.numbers[key] = _as_tensor(values)
            return
        values = values.tolist() if isinstance(values, np.ndarray) and values.dtype.kind in "US" else list(values)
        if values and all(isinstance(value, Mapping) for value in values):
            inner = Table.from_records([{key: value} for value in values], self.origin)
            self.numbers |= inner.numbers
            self.objects |= inner.objects
            return
        numeric = [_is_numeric(value) for value in values]
        gaps = [value is None or (isinstance(value, float) and value != value) for value in values]
        if not any(is_number and not gap for is_number, gap in zip(numeric, gaps)) and not all(numeric):
            self.objects[key] = values
        elif not all(numeric):
            row = numeric.index(False)
            raise self.error(key, row, f"is {values[row]!r:.60}, and other rows are numbers. Put a number there")
        else:
            self.numbers[key] = self._stack(key, values)

    def _stack(self, key: Key, values: list) -> Tensor:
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
        return _as_tensor(np.array(arrays))

    def error(self, key: Key, row: int, problem: str) -> UsageError:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return UsageError(f"{self.origin}: the field {dotted(key)!r} in row {row}{line} {problem}.")

    def check(self) -> None:
        if not len(self):
            raise UsageError(f"{self.origin} is empty. Give it at least one row with one field.")
        for key, column in self.numbers.items():
            if column.dtype == torch.bool or not column.numel():
                continue
            if not all(bound.isfinite() for bound in column.aminmax()):  # no temporary as large as the data
                bad = ~column.reshape(len(column), -1).isfinite().all(1)
                raise self.error(key, int(bad.nonzero()[0]), "is NaN, infinite or empty. Mend the row, or remove it")
            if (quaternion := quaternion_of(key, column)) is not None:
                length = quaternion.float().norm(dim=-1).reshape(len(column), -1)
                if (bad := ((length - 1).abs() > _QUATERNION_TOLERANCE).nonzero()).numel():
                    problem = f"has a quaternion of length {float(length[tuple(bad[0])]):.3g}. Normalise it to 1"
                    raise self.error(key, int(bad[0, 0]), problem)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Table":
        return replace(self, numbers={key: function(column) for key, column in self.numbers.items()})

    def to(self, device: torch.device) -> "Table":
        return self.map(lambda column: column.to(device))

    def rows(self, index: Tensor) -> TensorDict:
        numeric = {key: column[index.to(column.device)].to(index.device) for key, column in self.numbers.items()}
        return self.with_objects(numeric, index)

    def with_objects(self, numeric: Leaves, index: Tensor) -> TensorDict:
        """`numeric` and the objects of the rows `index`, as one TensorDict. Objects cost a host read."""
        inputs = TensorDict(nest(numeric), index.shape, index.device)
        positions = index.tolist() if self.objects else []
        for key, column in self.objects.items():
            inputs.set(key, NonTensorStack(*(NonTensorData(column[i], batch_size=[]) for i in positions)))
        return inputs


def quaternion_of(key: Key, column: Tensor) -> Tensor | None:
    """A view of the field's quaternions, if its name and width say that it has some."""
    name, width = key[-1].lower(), column.shape[-1] if column.dim() > 1 else 0
    if name == "root_pose" and width == 7:
        return column[..., 3:]
    return column if width == 4 and {"quat", "quaternion"} & set(name.split("_")) else None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype.kind in "biuf"
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) > 0 and all(map(_is_numeric, value))
    return isinstance(value, Tensor | numbers.Real | np.bool_)


def _as_array(value: Any) -> np.ndarray:
    nested = isinstance(value, np.ndarray) and value.dtype == object  # how Parquet returns a matrix
    return np.array([_as_array(part) for part in value]) if nested else np.asarray(value)


def _as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """Simulators work in float32, and torch can index few unsigned types."""
    if isinstance(values, np.ndarray):
        wide_unsigned = values.dtype.kind == "u" and values.itemsize > 1
        dtype = (
            np.float32 if values.dtype.kind == "f" else np.int64 if wide_unsigned else values.dtype.newbyteorder("=")
        )
        with np.errstate(over="ignore"):  # `check` reports the infinity, with its row.
            return torch.from_numpy(np.require(values, dtype, ["C", "W"]))
    tensor = values.detach().as_subclass(Tensor)
    return tensor.float() if tensor.is_floating_point() else tensor
