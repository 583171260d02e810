"""Reads a table, and parses and checks its cells into `Row` records."""

import difflib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from crosskern.errors import InputError
from crosskern.ir.dtypes import DType, Shape
from crosskern.optables import cells
from crosskern.optables.cells import Layout
from crosskern.optables.ranges import with_range
from crosskern.optables.rows import BLOCKED, PLAIN, Output, Row, Table, Tensor
from crosskern.optables.sheet import Sheet, key, read_sheet

# They name files of data, which only --replay may.
_REFUSED = ("manual_input_binaries", "manual_tensor_binaries", "manual_golden_binaries", "manual_xpu_binaries")
_ATTRIBUTES = ("attributes", *(f"attributes{n}" for n in range(1, 10)))  # a spreadsheet limits a cell's length
_COLUMNS = (
    *("testcase_name", "api_name", "op_name", "golden_api", "is_enabled", "priority", "remark"),
    *("tensor_view_shapes", "tensor_dtypes", "tensor_formats", "input_shapes", "input_dtypes", "input_formats"),
    *("output_shapes", "output_dtypes", "output_formats", "output_shape_unknown_indexes", "input_data_ranges"),
    *("tensor_storage_shapes", "tensor_view_strides", "tensor_view_offsets", "scalar_dtypes", "scalar_data_ranges"),
    *("output_tensor_indexes", "inplace_input_indexes", "precision_tolerances", "absolute_precision"),
    *("input_ori_shapes", "input_ori_formats", "output_ori_shapes", "output_ori_formats", "dyn_input_shapes"),
    *("output_inplace_indexes", "soc_series", "network_name", "dump_file_prefix"),
    *_ATTRIBUTES,
    *_REFUSED,
)
_KNOWN = {key(name): name for name in _COLUMNS}
_MOST_VALUES = 2**40
_OTHER_ORDERS = ("NHWC", "NDHWC", "HWCN", "DHWCN", "DHWNC", "CHWN", "NLC", "NWC")
_INFERRED = re.compile(r"(ELEWISE|REDUCE)\b.*")  # in place of output shapes, which the reference then gives
# How many of an aclnn call's last tensors are outputs, where that is not one.
_ACLNN_OUTPUTS = {"Sort": 2, "Topk": 2, "MaxDim": 2, "MinDim": 2, "VarMean": 2, "Aminmax": 2, "LayerNorm": 3}


def read_table(path: Path) -> Table:
    """Reads a table. A bad cell is recorded as the fault of its row, and the other rows can still run."""
    sheet = read_sheet(path)
    columns = _columns(sheet)
    rows, numbers = [], dict[str, int]()
    for count, (number, record) in enumerate(sheet.records.items(), 1):
        fields = {name: record[n] if n < len(record) else "" for n, name in columns.items()}
        extra_cells = [text for n, text in enumerate(record) if text and n not in columns]
        rows.append(row := _row(_CellReader(fields, f"{path}, row {number}"), count, extra_cells))
        if (first := numbers.setdefault(row.name, number)) != number:
            raise InputError(f"{path}, rows {first} and {number}: both have the testcase_name {row.name!r}; rename one")
    if not rows:
        raise InputError(f"{path} has no row below its header")
    return Table(path, tuple(columns.values()), tuple(rows))


def _columns(sheet: Sheet) -> dict[int, str]:
    """Names the columns by position. An untitled one, like a data frame's index, counts only before a titled one."""
    last = max(n for n, title in enumerate(sheet.header) if title)
    columns: dict[int, str] = {}
    for n, title in enumerate(sheet.header[: last + 1]):
        if (name := _KNOWN.get(key(title), title)) in columns.values() and title:
            raise InputError(f"{sheet.path} has two columns {name}; remove one")
        if title or any(record[n:] and record[n] for record in sheet.records.values()):
            columns[n] = name or f"column_{n + 1}"
    return columns


@cache
def _intended_column(column: str) -> str:
    """Returns the known column of which this one looks like a misspelling, or an empty string."""
    close = [] if column in _COLUMNS else difflib.get_close_matches(column.lower(), _COLUMNS, 1, 0.9)
    return "".join(name for name in close if name != "remark")


@dataclass(frozen=True)
class _CellReader:
    fields: Mapping[str, str]
    place: str

    def text(self, column: str) -> str:
        return self.fields.get(column, "")

    @contextmanager
    def cell(self, column: str) -> Iterator[None]:
        """Reports a `ValueError` inside the block as an error in this cell."""
        try:
            yield
        except (ValueError, OverflowError) as error:
            text = self.text(column)
            shown = repr(f"{text[:60]}..." if len(text) > 60 else text) if text else "empty"
            raise InputError(f"{self.place}, column {column} ({shown}): {error}") from None

    def value(self, column: str) -> Any:
        text = self.text(column)
        if column == "absolute_precision" and re.fullmatch(r"\d+,\d+([eE][-+]?\d+)?", text):
            text = text.replace(",", ".")  # a decimal comma, and no pair
        return cells.literal(text, column.endswith(("dtypes", "formats"))) if text else None

    def each(self, column: str, layout: Layout, is_item: Callable[[Any], bool], read: Callable[..., Any]) -> list[Any]:
        """Parses a cell with `read` into one value for each tensor, or None where it has no item."""
        with self.cell(column):
            value = self.value(column)
            if column.endswith("formats") and cells.is_sequence(value) and all(x == value[0] for x in value):
                value = value[:1]  # Huawei's tables often repeat a format more often than they have tensors
            items = cells.spread(value or None, layout, is_item, may_be_short=not column.endswith("dtypes"))
            return [None if item in (None, (), []) else read(item) for item in items]

    def per_output(self, column: str, is_item: Callable[[Any], bool], read: Callable[[Any], Any]) -> tuple[Any, ...]:
        with self.cell(column):
            items = [] if (value := self.value(column)) is None else cells.layout_of(value, is_item)[1]
            return tuple(None if item in (None, (), (None, None)) else read(item) for item in items)

    def indexes(self, column: str, count: int) -> tuple[int, ...]:
        with self.cell(column):
            value = self.value(column)
            found = [cells.whole(n, -count) for n in ([] if value is None else cells.flattened(value))]
            if max(found, default=-1) >= count:
                raise ValueError(f"there are only {count} tensor arguments, which count from 0")
            return tuple(dict.fromkeys(n % count for n in found))

    def formats(self, side: str, layout: Layout, row: Row) -> list[str]:
        own = f"{side}_formats"
        column = own if self.text(own) else f"{side}_ori_formats"
        return [name or "ND" for name in self.each(column, layout, cells.is_plain, partial(_format, row))]


def _row(read: _CellReader, count: int, extra_cells: list[str]) -> Row:
    api, op = read.text("api_name"), read.text("op_name")
    name = read.text("testcase_name")
    kind = "aclnn" if api.startswith("aclnn") else "torch" if api else "cann" if op.islower() else "onnx"
    row = Row(name or f"auto_testcase_name_{count}", api or op or "no operator", kind, read.fields, None)  # type: ignore[arg-type]
    try:
        if extra_cells:
            raise InputError(f"{read.place} has more cells than the header; put a cell with commas in double quotes")
        with read.cell("priority"):
            row = replace(row, priority=cells.integer(read.text("priority") or "0"))
        with read.cell("is_enabled"):
            if not cells.truth(read.text("is_enabled") or "True"):
                return replace(row, skip="is_enabled is false")
        if read.text("golden_api").lower() == "disable":
            return replace(row, skip="golden_api is disable, so there is nothing to compare with")
        with read.cell("api_name" if "api_name" in read.fields else "op_name"):
            if not (api or op):
                raise ValueError("name the operator")
            if api and op:
                raise ValueError(
                    f"the row has the op_name {op!r} too, and can run only one; empty one of the two cells"
                )
        return _with_arguments(row, read)
    except InputError as error:
        return replace(row, fault=str(error))


def _with_arguments(row: Row, read: _CellReader) -> Row:
    for column in _REFUSED:
        with read.cell(column):
            if read.text(column) not in ("", "()", "[]", "None"):
                raise ValueError("a table cannot name files; give the data with --replay")
    attributes: dict[str, Any] = {}
    for column in filter(read.text, _ATTRIBUTES):
        with read.cell(column):
            if not isinstance(value := read.value(column) or {}, dict):
                raise ValueError("it is not a dict; write it like {'dim': 0}")
            attributes |= value
    layout, tensors = _tensors(read, row)
    with read.cell("scalar_dtypes"):
        scalar_layout, names = cells.layout_of(read.value("scalar_dtypes") or (), cells.is_plain)
        while names and names[-1] is None and scalar_layout[-1] is None:  # optional scalars that are left out
            scalar_layout, names = scalar_layout[:-1], names[:-1]
        scalars = [Tensor(cells.dtype(name), (), ()) for name in names]
    outs, changed = _written_arguments(row, read, len(layout))
    outputs = _outputs(read, row)
    narrow = {x.stands_for: x.dtype for x in (*tensors, *outputs) if x and x.stands_for}
    widened = (f"PyTorch does not compute on {name}, so the row ran with {dtype}" for name, dtype in narrow.items())
    strange = (column for column, text in read.fields.items() if text and _intended_column(column))
    return replace(
        row,
        warnings=(*(f"the column {x} is not read; was {_intended_column(x)} meant?" for x in strange), *widened),
        tensors=_with_ranges(read, "input_data_ranges", tensors, layout),
        layout=tuple(layout),
        scalars=_with_ranges(read, "scalar_data_ranges", scalars, scalar_layout),
        scalar_layout=tuple(scalar_layout),
        attributes=attributes,
        outs=outs,
        changed=changed,
        outputs=outputs,
        golden_api="" if read.text("golden_api") == "None" else read.text("golden_api"),
        tolerances=read.per_output("precision_tolerances", cells.is_flat, _tolerance),
        atols=read.per_output("absolute_precision", cells.is_plain, cells.amount),
    )


def _tensors(read: _CellReader, row: Row) -> tuple[Layout, list[Tensor | None]]:
    is_kernel = not read.text("tensor_view_shapes") and "input_shapes" in read.fields
    shapes_column, side = ("input_shapes", "input") if is_kernel else ("tensor_view_shapes", "tensor")
    with read.cell(shapes_column):
        layout, items = cells.layout_of(read.value(shapes_column) or (), cells.is_shape)
        shapes = [None if item is None else cells.shape(item) for item in items]
        if not shapes and read.text(f"{side}_dtypes") not in ("", "()"):
            raise ValueError("give the shapes of the tensors, like ((2,3),(3,))")
    formats = read.formats(side, layout, row)
    types: list[Any] = [
        x or (None, "") for x in read.each(f"{side}_dtypes", layout, cells.is_plain, partial(_type, row))
    ]
    columns = (
        [dtype for dtype, _ in types],
        read.each("tensor_storage_shapes", layout, cells.is_shape, cells.shape),
        read.each("tensor_view_strides", layout, cells.is_shape, cells.shape),
        read.each("tensor_view_offsets", layout, cells.is_plain, cells.whole),
    )
    tensors: list[Tensor | None] = []
    for n, (shape, dtype, storage, strides, offset) in enumerate(zip(shapes, *columns, strict=True)):
        with read.cell(f"{side}_dtypes"):
            if shape is not None and dtype is None:
                raise ValueError(f"tensor {n} has no type; write it like ('float32',)")
        with read.cell("tensor_view_strides"):
            if shape is not None and strides is not None and len(strides) != len(shape):
                raise ValueError(f"tensor {n} has {len(shape)} axes, but {len(strides)} strides")
        with read.cell("tensor_storage_shapes" if storage else shapes_column):
            tensors.append(None if shape is None else _tensor(dtype, shape, storage, strides, offset or 0))
    described = zip(tensors, formats, types, strict=True)
    return layout, [x and replace(x, format=name, stands_for=narrow) for x, name, (_, narrow) in described]


def _tensor(dtype: DType, shape: Shape, storage: Shape | None, strides: Shape | None, offset: int) -> Tensor:
    if max(math.prod(max(n, 1) for n in sizes) for sizes in (shape, storage or ())) > _MOST_VALUES:
        raise ValueError(f"a tensor of {storage or shape} would fit no memory")
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if strides in (None, dense) and storage in (None, shape) and not offset:
        return Tensor(dtype, shape, shape)
    strides = dense if strides is None else strides
    end = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if end > _MOST_VALUES:
        raise ValueError(f"the view {shape} reaches {end} elements into its storage, which would fit no memory")
    storage = storage or (shape if shape and end <= math.prod(shape) else (end,))
    if end > math.prod(storage):
        raise ValueError(f"the view {shape} needs a storage of {end} elements, and {storage} has fewer")
    return Tensor(dtype, shape, storage, strides, offset)


def _type(row: Row, value: Any) -> tuple[DType, str]:
    """Also returns the table's own type, if a wider one has to stand in for it."""
    if row.kind == "cann" and (name := cells.type_name(value)) in cells.STAND_INS:
        return cells.dtype(cells.STAND_INS[name]), name
    return cells.dtype(value), ""


def _format(row: Row, name: Any) -> str:
    """Only CANN's own operators know what to make of another order of axes."""
    known = (*PLAIN, *_OTHER_ORDERS, *BLOCKED) if row.kind in ("cann", "aclnn") else PLAIN
    if str(name).upper() not in known:
        raise ValueError(f"the format {name} is not supported here, only {', '.join(known)}")
    return str(name).upper()


def _with_ranges(read: _CellReader, column: str, tensors: list[Any], layout: Layout) -> tuple[Any, ...]:
    ranges = read.each(column, layout, cells.is_flat, cells.flattened) if tensors else []
    with read.cell(column):
        return tuple(x and with_range(x, values or [None]) for x, values in zip(tensors, ranges, strict=True))


def _written_arguments(row: Row, read: _CellReader, count: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    outs, changed = read.indexes("output_tensor_indexes", count), read.indexes("inplace_input_indexes", count)
    if count and re.fullmatch(r"aclnnInplace.*|torch.*\.\w*[a-z\d]_(\.\w+)?", row.operator):
        changed = tuple(sorted({0, *changed}))
    elif row.kind == "aclnn" and not (outs or changed):
        outs = tuple(range(count))[-_ACLNN_OUTPUTS.get(row.operator.removeprefix("aclnn"), 1) :]
    with read.cell("output_tensor_indexes" if outs else "inplace_input_indexes"):
        if row.has_op_name and (outs or changed):
            raise ValueError("an op_name's operator writes none of its tensors; give its outputs in output_shapes")
    return tuple(n for n in outs if n not in changed), changed


def _outputs(read: _CellReader, row: Row) -> tuple[Output, ...]:
    with read.cell("output_shapes"):
        stated = None if _INFERRED.fullmatch(read.text("output_shapes")) else read.value("output_shapes")
        layout, items = cells.layout_of(stated or (), cells.is_shape)
        shapes = [None if item is None else cells.shape(item, -2) for item in items]
    if not shapes:
        types = read.per_output("output_dtypes", cells.is_plain, partial(_type, row))
        return tuple(Output(None, x[0], stands_for=x[1]) if x else Output(None, None) for x in types)
    formats = read.formats("output", layout, row)
    dtypes = [x or (None, "") for x in read.each("output_dtypes", layout, cells.is_plain, partial(_type, row))]
    unknown = read.indexes("output_shape_unknown_indexes", max(len(shapes), len(layout)))
    return tuple(
        Output(None if n in unknown or shape == (-2,) else shape, dtype, shape is None, name, narrow)
        for n, (shape, (dtype, narrow), name) in enumerate(zip(shapes, dtypes, formats, strict=True))
    )


def _tolerance(pair: Any) -> tuple[float, float]:
    if not cells.is_sequence(pair) or len(pair) != 2:
        raise ValueError("give (rtol, allowed incorrect fraction) for each output, like ((0.001, 0.001),)")
    return cells.amount(pair[0]), cells.amount(pair[1], 1)
