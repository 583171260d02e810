"""Runs a build with each flipped tie put back as the reference has it, so that a flip cannot hide a fault after it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from crosskern.compiler.layer_map import LayerMap
from crosskern.errors import GeneratedCodeError
from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import Array
from crosskern.ir.evaluate import node_value
from crosskern.ir.fixing import fixed, fixed_shape
from crosskern.ir.graph import Node
from crosskern.ir.sizes import Symbol, is_open, resolved
from crosskern.lowering.plan import Store
from crosskern.runners.process import ProcessRunner
from crosskern.suites.ties import Ties, encode_ties, is_label, read_ties


@dataclass(frozen=True)
class Pin:
    """A tensor's ties, as one build stores them."""

    steps: int  # calls that have run when the tensor, or these of its rows, are complete
    buffer: int  # by the runner's numbering
    ties: Ties  # with the buffer's type, and positions in it


def locate(tensors: Mapping[str, Ties], layers: LayerMap, inputs: Sequence[Array]) -> list[Pin]:
    """Finds where the build stores each tensor's ties, in the order that it computes them."""
    pins, readers, sizes = list[Pin](), _copying_readers(layers), layers.starting_sizes(inputs)
    for name, ties in tensors.items():
        size = resolved(layers.tensors[name].node.size, sizes) if name in layers.tensors else 0
        if is_open(size) or ((ties.positions < 0) | (ties.positions >= size)).any():
            continue  # data decides where they are, or they are another model's
        for site in [layers.homes[name]] if name in layers.owners else layers.sites_among(name, readers)[-1:]:
            copies = [site.stored]
            while copies[-1] in readers:
                copies.append(readers[copies[-1]])
            store = layers.first_store[copies[-1]]
            if store.node.loops or not all(x.symbols <= sizes.keys() for x in (*copies, *site.views)):
                continue
            numbers = np.full(fixed_shape(site.stored.shape, sizes), -1)  # for each element, that of its tie
            numbers.flat[site.at(sizes).positions.reshape(-1)[ties.positions]] = np.arange(len(ties.positions))
            for operand, reader in pairwise(copies):
                numbers = _copied(numbers, operand, fixed(reader, sizes), sizes)
            view = store.view.fixed(sizes)
            if (numbers >= 0).any() and not is_open(view.offset, *view.strides):
                pins += _pins(layers, replace(store, view=view), numbers, site.encoded(ties.values))
    return sorted(pins, key=lambda pin: pin.steps)


def _copying_readers(layers: LayerMap) -> dict[Node, Node]:
    """The nodes that are computed straight into a padded, joined or rearranged tensor, each with its reader."""
    readers: dict[Node, Node] = {}
    waiting = list(layers.first_store)
    while waiting:
        if isinstance((node := waiting.pop()).kind, kinds.View | kinds.Pad | kinds.Concat):
            inner = [x for x in node.operands if x not in layers.first_store and x not in readers and not x.is_static]
            readers |= dict.fromkeys(inner, node)
            waiting += inner
    return readers


def _copied(numbers: Array, operand: Node, reader: Node, sizes: Mapping[Symbol, int]) -> Array:
    if isinstance(reader.kind, kinds.Pad):
        reader = replace(reader, kind=kinds.Pad(reader.kind.starts, expr.const(-1, numbers.dtype)))
    operands = [numbers if x is operand else np.full(fixed_shape(x.shape, sizes), -1) for x in reader.operands]
    return np.asarray(node_value(reader, operands))


def _pins(layers: LayerMap, store: Store, numbers: Array, values: Array) -> Iterator[Pin]:
    view, is_tied = store.view, numbers >= 0
    values = values.astype(view.buffer.dtype)[:, numbers[is_tied]]
    values[1:].sort(axis=0)  # a negative scale swaps the ends
    elements = view.offset + np.argwhere(is_tied) @ np.array(view.strides, np.int64)
    for piece in layers.plan.pieces(store):
        if (inside := (piece.elements.start <= elements) & (elements < piece.elements.stop)).any():
            buffer, offset = layers.address(piece.buffer, piece.start)
            positions = offset // values.itemsize + elements[inside] - piece.elements.start
            yield Pin(piece.calls, buffer, Ties(positions, values[:, inside]))


def encode_pins(pins: Sequence[Pin]) -> bytes:
    return encode_ties({f"{n}-{pin.steps}-{pin.buffer}": pin.ties for n, pin in enumerate(pins)})


def read_pins(path: Path) -> list[Pin]:
    places = ((key.split("-"), ties) for key, ties in read_ties(path).items())
    return [Pin(int(steps), int(buffer), ties) for (_, steps, buffer), ties in places]


def run_pinned(
    runner: ProcessRunner, inputs: Sequence[Array], pins: Sequence[Pin], whole: Sequence[Array]
) -> tuple[list[Array], int]:
    """Returns the outputs, and how many values were put back. `whole` are the outputs of an ordinary run."""
    outputs, _ = _in_stretches(runner, inputs, pins, is_pinned=False)
    if any(a.tobytes() != b.tobytes() for a, b in zip(outputs, whole, strict=True)):
        raise GeneratedCodeError("the outputs are wrong, and differ between a whole run and one in stretches")
    return _in_stretches(runner, inputs, pins, is_pinned=True)


def _in_stretches(
    runner: ProcessRunner, inputs: Sequence[Array], pins: Sequence[Pin], is_pinned: bool
) -> tuple[list[Array], int]:
    runner.begin(*inputs)
    done = flips = 0
    for pin in pins:
        runner.run_steps(done, done := pin.steps)
        if is_pinned:
            flips += _put_back(runner, pin)
    runner.run_steps(done, runner.step_count)
    return runner.read_outputs(), flips


def _put_back(runner: ProcessRunner, pin: Pin) -> int:
    """Replaces each flipped tie by the reference's value. A value outside its tie's range stays wrong."""
    positions, (wanted, low, high) = pin.ties.positions, pin.ties.values
    first, size = int(positions.min()), wanted.itemsize
    data = runner.read(pin.buffer, first * size, (int(positions.max()) + 1 - first) * size)
    stored = np.frombuffer(data, wanted.dtype)
    found = stored[positions - first]
    is_tied = (found == low) | (found == high) if is_label(wanted.dtype) else (low <= found) & (found <= high)
    if len(flipped := np.flatnonzero(is_tied & (found != wanted))):
        stored[positions[flipped] - first] = wanted[flipped]
        runner.write(pin.buffer, first * size, bytes(data))
    return len(flipped)
