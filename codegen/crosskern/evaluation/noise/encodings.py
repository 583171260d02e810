"""Finds the scale and the zero point of each quantised activation, whatever the model's format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from crosskern.importers import Selection
from crosskern.importers.model import Layer
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, FLOAT64, Array, DType, limits
from crosskern.ir.evaluate import evaluate_from, static_value
from crosskern.ir.graph import Node


@dataclass(frozen=True)
class Encoding:
    """A code from `low` to `high` stands for `(code - zero_point) * scale`."""

    dtype: DType
    scale: float
    zero_point: int
    low: int
    high: int

    @property
    def ends(self) -> tuple[float, float]:
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale

    def count_clipped(self, values: Array) -> int:
        """Counts the values that lie more than a step beyond the codes. So a probability of 1 is not clipped."""
        (low, high), step = self.ends, 1.001 * self.scale
        return int(np.count_nonzero((values < low - step) | (values > high + step)))

    def decode(self, codes: Array) -> Array:
        return np.asarray((codes.astype(FLOAT32) - self.zero_point) * FLOAT32.type(self.scale))

    def encode(self, values: Array) -> Array:
        steps = np.rint(np.nan_to_num(values.astype(FLOAT64)) / self.scale)
        return np.asarray(np.clip(steps + self.zero_point, self.low, self.high)).astype(self.dtype)


def is_dequantiser(layer: Layer) -> bool:
    return "dequant" in layer.op.lower()


def is_quantiser(layer: Layer, tensors: Mapping[str, Node]) -> bool:
    """Whether it only rounds one tensor, to steps that are known beforehand."""
    op = layer.op.lower()
    return "quant" in op and "dynamic" not in op and not is_dequantiser(layer) and len(varying(layer, tensors)) == 1


def varying(layer: Layer, tensors: Mapping[str, Node]) -> list[Node]:
    """A layer's operands that are not constants."""
    operands = (tensors[name] for name in layer.inputs if name and tensors[name].is_data)
    return [*dict.fromkeys(unviewed(x, kinds.Reshape, kinds.Transpose, kinds.Slice) for x in operands)]


def unviewed(node: Node, *views: type[kinds.View]) -> Node:
    """Goes back through these views. A layer's result may be one, which its readers merge with views of their own."""
    while node.is_data and isinstance(node.kind, views):
        node = node.operands[0]
    return node


def find_encodings(selection: Selection, tensors: Mapping[str, Node]) -> dict[Node, Encoding]:
    """Reads codes as their readers do, since a writer that means something else by them has made an error."""
    found: dict[Node, Encoding] = {}
    for name, node in tensors.items():
        if _holds_codes(node) and (declared := selection.model.declared.get(name)) and declared.scale > 0:
            found[node] = _encoding(node.dtype, declared.scale, declared.zero_point)
    if found:
        return found
    for layer in reversed(selection.layers):
        operands, result = [tensors.get(name) for name in layer.inputs], tensors.get(layer.outputs[0])
        if result is None or not result.is_data:
            continue
        read = dict(_stated_for_operands(operands))
        if _holds_codes(result) and result not in found and (stated := _stated_for_result(operands, result)):
            found[result] = stated
        codes = [x for x in varying(layer, tensors) if _holds_codes(x)]
        if is_dequantiser(layer) and len(varying(layer, tensors)) == len(codes) == 1:
            read = dict(_probed(codes[0], result))
        elif codes and not read and result in found:  # it moves or selects codes
            read = {x: found[result] for x in codes if x.dtype == result.dtype}
        elif result in found and not codes and is_quantiser(layer, tensors):
            found[result] = _narrowed(found[result], varying(layer, tensors)[0], result)
        found = {unviewed(x, kinds.Reshape, kinds.Transpose, kinds.Slice): y for x, y in read.items()} | found
    return {node: encoding for node, encoding in found.items() if 0 < encoding.scale < np.inf}


def _holds_codes(node: Node) -> bool:
    return node.is_data and node.dtype.kind in "iu" and node.dtype.itemsize <= 2 and not (node.symbols or node.loops)


def _encoding(dtype: DType, scale: float, zero_point: int) -> Encoding:
    low, high = limits(dtype)
    return Encoding(dtype, scale, zero_point, int(low), int(high))


def _stated(dtype: DType, scale: Node | None, zero_point: Node | None) -> Encoding | None:
    """The encoding that two neighbouring operands give, if they are a scale and a zero point."""
    if not (scale and scale.is_static and scale.size == 1 and scale.dtype.kind == "f"):
        return None
    if zero_point and not (zero_point.is_static and zero_point.size == 1 and zero_point.dtype == dtype):
        return None
    return _encoding(dtype, static_value(scale).item(), static_value(zero_point).item() if zero_point else 0)


def _stated_for_operands(operands: list[Node | None]) -> Iterator[tuple[Node, Encoding]]:
    """ONNX's operators on codes list each operand's scale and zero point after it."""
    for x, (scale, zero_point) in zip(operands, pairwise([*operands[1:], None]), strict=False):
        if x and _holds_codes(x) and (stated := _stated(x.dtype, scale, zero_point)):
            yield x, stated


def _stated_for_result(operands: list[Node | None], result: Node) -> Encoding | None:
    """The result's scale and zero point are the ones that follow no tensor of codes."""
    for before, (scale, zero_point) in zip([None, *operands], pairwise([*operands, None]), strict=False):
        is_theirs = before and before.dtype.kind in "iu" and (before.is_data or before.size > 1)
        if not is_theirs and (stated := _stated(result.dtype, scale, zero_point)):
            return stated
    return None


def _probed(codes: Node, values: Node) -> Iterator[tuple[Node, Encoding]]:
    """Gives a dequantiser the lowest and the highest code. It finds nothing if each channel has its own scale."""
    whole = _encoding(codes.dtype, 1, 0)
    least, most = (_applied(values, codes, code).astype(FLOAT64) for code in (whole.low, whole.high))
    if least.size and np.ptp(least) == np.ptp(most) == 0 and (extent := most.item(0) - least.item(0)) > 0:
        scale = extent / (whole.high - whole.low)
        zero_point = round(whole.low - least.item(0) / scale)
        step = _applied(values, codes, zero_point + (1 if zero_point < whole.high else -1)).item(0)
        yield codes, replace(whole, scale=abs(step), zero_point=zero_point)


def _narrowed(encoding: Encoding, values: Node, codes: Node) -> Encoding:
    """A quantiser may keep to fewer codes than their type has."""
    low, high = (int(_applied(codes, values, 2 * end).item(0)) for end in encoding.ends)
    return replace(encoding, low=low, high=high) if encoding.low <= low < high <= encoding.high else encoding


def _applied(result: Node, operand: Node, value: float) -> Array:
    return evaluate_from({operand: np.full(operand.shape, value, operand.dtype)}, [result])[0]
