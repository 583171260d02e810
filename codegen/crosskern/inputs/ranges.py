"""Suggests a range of values for an input, from its type, its name and the layers that read it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from crosskern.errors import InputError
from crosskern.importers import Selection, convert, select
from crosskern.importers.model import Layer
from crosskern.inputs.samples import Recipe, extremes
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import Shape
from crosskern.ir.graph import Node
from crosskern.ops.basic import known

# By `plain_op`. They pass on their first operand's values.
MOVES = {"identity", "reshape", "flatten", "transpose", "squeeze", "unsqueeze", "expanddims", "cast"}
_SELECTIONS = {"slice", "stridedslice", "split", "expand", "tile", "concat", "concatenation", "concatv2"}
# The positions of the indices and of the table.
_LOOKUPS = {"gather": (1, 0), "gatherv2": (1, 0), "gatherelements": (1, 0), "embeddinglookup": (0, 1)}
_SAMPLE_RATE = re.compile(r"(^|[^a-z])(sr|fs|sampl(e|ing)_?rate)($|[^a-z])")
_CONVERSION_ERRORS = (InputError, LookupError, TypeError, ValueError)  # of a model that we cannot read that far


def plain_op(layer: Layer) -> str:
    """The layer's operator name, normalised so that it is the same in every format."""
    return layer.op.lower().replace("_", "")


def suggest(selection: Selection, slots: Sequence[Slot], shapes: Mapping[str, Shape]) -> dict[str, list[Recipe]]:
    """Lists the best recipe for each input, followed by more cautious ones if that is a guess."""
    uses = _Uses(selection, shapes)
    return {slot.name: _recipes(slot, uses) for slot in slots}


def _recipes(slot: Slot, uses: "_Uses") -> list[Recipe]:
    name, (lowest, highest) = slot.name.lower(), extremes(slot.dtype)
    is_single, is_float = all(extent == 1 for extent in uses.shapes[slot.name]), slot.kind == "f"
    if slot.scale:
        return [Recipe(lowest, highest, "quantised")]
    if extent := min(uses.extents(slot.name), default=0):
        return [Recipe(0, min(extent - 1, highest), "indices")]
    if is_single and _SAMPLE_RATE.search(name) and highest >= 16000:
        return [Recipe(16000, 16000, "a sample rate")]
    if is_single and re.search("train|keep_?prob|learning_phase", name):
        return [Recipe(int("keep" in name), int("keep" in name), "as for inference")]
    if "mask" in name and not is_float:
        return [Recipe(0, 1, "a mask", is_mask=True)]
    if is_float:
        if span := next(uses.quantiser_ranges(slot.name), None):
            return [Recipe(*span, "its quantiser's range")]
        return [Recipe(-1.0, 1.0, is_guess=True), Recipe(0.1, 1.0, "the model does not take -1 to 1")]
    cautious = [Recipe(low, 1, "the model does not take more") for low in (0, 1)]
    if slot.dtype.itemsize == 1:
        return [Recipe(lowest, highest), *cautious]
    if re.search(r"len(gth)?s?($|[^a-z])", name):
        sizes = [n for other, shape in uses.shapes.items() if other != slot.name for n in shape[:2] if n > 1]
        return [Recipe(1, min(sizes, default=1), "lengths"), *cautious[1:]]
    return [Recipe(1, 100), *cautious]


class _Uses:
    def __init__(self, selection: Selection, shapes: Mapping[str, Shape]) -> None:
        self._selection, self.shapes = selection, shapes
        self._readers: dict[str, list[tuple[Layer, int]]] = defaultdict(list)
        for layer in selection.layers:
            for position, name in enumerate(layer.inputs):
                self._readers[name].append((layer, position))

    def extents(self, name: str) -> Iterator[int]:
        """The sizes of the axes that the tensor indexes."""
        for layer, position in self._consumers(name):
            with suppress(*_CONVERSION_ERRORS):
                if (op := plain_op(layer)) == "onehot" and position == 0:
                    yield int(self._value(layer.inputs[1]))
                elif op in _LOOKUPS and position == _LOOKUPS[op][0]:
                    axis = self._value(layer.inputs[2]) if op == "gatherv2" else layer.attributes().get("axis", 0)
                    yield self._node(layer.inputs[_LOOKUPS[op][1]]).shape[int(axis)]
                elif op == "gathernd" and position == 1:
                    depth, start = self._node(layer.inputs[1]).shape[-1], layer.attributes().get("batch_dims", 0)
                    yield min(self._node(layer.inputs[0]).shape[start : start + depth])

    def quantiser_ranges(self, name: str) -> Iterator[tuple[float, float]]:
        for layer, position in self._consumers(name):
            with suppress(*_CONVERSION_ERRORS):
                if layer.op == "QUANTIZE":
                    codes = self._selection.model.declared[layer.outputs[0]]
                    dtype, scale, zero = codes.dtype, codes.scale, float(codes.zero_point)
                elif layer.op == "QuantizeLinear" and position == 0:
                    dtype, scale = self._node(layer.outputs[0]).dtype, self._value(layer.inputs[1])
                    zero = self._value(layer.inputs[2]) if any(layer.inputs[2:]) else 0
                else:
                    continue
                if dtype is not None and scale > 0:
                    yield (extremes(dtype)[0] - zero) * scale, (extremes(dtype)[1] - zero) * scale

    def _consumers(self, name: str) -> Iterator[tuple[Layer, int]]:
        """Yields each layer that gets the tensor's values unchanged, with the position of that operand."""
        waiting, seen = [name], {name}
        while waiting:
            for layer, position in self._readers[waiting.pop()]:
                op = plain_op(layer)
                if op in MOVES | _SELECTIONS and (position == 0 or op.startswith("concat")):
                    waiting += [output for output in layer.outputs if output not in seen]
                    seen.update(layer.outputs)
                else:
                    yield layer, position

    def _node(self, name: str) -> Node:
        model = self._selection.model
        before = select(model, outputs=[name]).layers
        cuts = [x for layer in before for x in layer.outputs if x in self.shapes]
        return convert(select(model, cuts, [name]), self.shapes).outputs[0].node

    def _value(self, name: str) -> float:
        return float(known(self._node(name), "value").item())
