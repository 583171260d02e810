"""The records for a parsed table: its rows, and their tensors and outputs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from crosskern.ir.dtypes import Array, DType, Shape
from crosskern.optables import cells
from crosskern.optables.cells import Layout, Number

PLAIN = ("ND", "NC", "NCL", "NCW", "NCHW", "NCDHW")  # formats with PyTorch's and ONNX's order of axes
# The formats that split axes.
BLOCKED = (
    *("NC1HWC0", "NDC1HWC0", "C1HWNCOC0", "FRACTAL_Z", "FRACTAL_Z_3D"),
    *("FRACTAL_NZ", "FRACTAL_NZ_C0_16", "FRACTAL_NZ_C0_32"),
)


@dataclass(frozen=True)
class Tensor:
    """A view of a storage, whose values lie from `low` to `high` and include those `required`."""

    dtype: DType
    shape: Shape
    storage: Shape
    strides: Shape | None = None  # in elements; None if the view is the storage
    offset: int = 0
    low: Number = -2
    high: Number = 2
    required: tuple[Number, ...] = ()
    format: str = "ND"
    stands_for: str = ""  # the table's type, if `dtype` is a wider one

    def view(self, storage: Array) -> Array:
        if self.strides is None:
            return storage
        strides = [stride * storage.itemsize for stride in self.strides]
        start = self.offset * storage.itemsize if all(self.shape) else 0
        return np.ndarray(self.shape, storage.dtype, storage.view(f"V{storage.itemsize}"), start, strides)


@dataclass(frozen=True)
class Output:
    """The shape and type that the table declares for an output, if it does."""

    shape: Shape | None  # an extent below 0 is unknown
    dtype: DType | None
    is_absent: bool = False
    format: str = "ND"
    stands_for: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    operator: str
    kind: Literal["torch", "aclnn", "onnx", "cann"]
    fields: Mapping[str, str]  # every cell's text, by column
    priority: int | None = 0  # None if its cell is bad
    skip: str = ""  # the reason
    fault: str = ""  # a bad cell. Such a row has none of what follows.
    warnings: tuple[str, ...] = ()
    tensors: tuple[Tensor | None, ...] = ()  # those of a list one after another
    layout: Layout = ()
    scalars: tuple[Tensor, ...] = ()
    scalar_layout: Layout = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outs: tuple[int, ...] = ()  # the arguments that are only written
    changed: tuple[int, ...] = ()  # those that are read and written
    outputs: tuple[Output, ...] = ()
    golden_api: str = ""
    tolerances: tuple[tuple[float, float] | None, ...] = ()  # (rtol, allowed fraction) by output, or one for all
    atols: tuple[float | None, ...] = ()

    @property
    def has_op_name(self) -> bool:
        """Its tensors are all inputs, and its hooks get NumPy arrays."""
        return self.kind in ("onnx", "cann")

    def inputs(self, arguments: Iterable[Any]) -> list[Any]:
        """Drops the outputs from a list that has one value for each tensor argument."""
        return [x for n, x in enumerate(arguments) if n not in self.outs]

    def positions(self, arguments: tuple[int, ...]) -> list[int]:
        """Returns the positions in `tensors` of the tensors that these arguments hold."""
        numbers = cells.grouped(range(len(self.tensors)), self.layout)
        return [n for argument in arguments for n in cells.flattened(numbers[argument]) if self.tensors[n]]

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the tensors that the row says the call writes."""
        return tuple(self.positions(self.outs + self.changed))


@dataclass(frozen=True)
class Table:
    path: Path
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
