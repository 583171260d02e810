"""Finds the --input and --output options that cut a model's unsupported layers off, and tries them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from crosskern.errors import InputError
from crosskern.importers.attempts import Attempt, attempt
from crosskern.importers.bodies import needed_layers
from crosskern.importers.model import Layer
from crosskern.importers.selection import Inputs, Selection, select
from crosskern.ir.dtypes import FLOAT32, Shape

_MAX_TENSORS = 12  # in a cut that is worth suggesting


@dataclass(frozen=True)
class Options:
    """Inputs, each with its shape or with None if the user must supply that, and outputs."""

    inputs: Mapping[str, Shape | None]
    outputs: Sequence[str] = ()


def input_options(tried: Attempt, names: Iterable[str]) -> dict[str, Shape | None]:
    """These inputs, with the shapes that they had in the attempt."""
    nodes = tried.conversion.inputs
    return {name: nodes[name].shape if name in nodes else None for name in names}


def cut_before(failed: Attempt, refused: Collection[Layer], pins: Inputs) -> Options | None:
    """Keeps all that is computed from the inputs without a refused layer, or else just the refused layers' operands."""
    conversion, selection = failed.conversion, failed.conversion.selection
    computed, lost, ends = set(selection.inputs), set[str](), list[str]()
    for layer in selection.layers:
        if layer in refused or not lost.isdisjoint(layer.inputs):
            lost.update(filter(None, layer.outputs))
            ends += layer.inputs
        elif not computed.isdisjoint(layer.inputs):
            computed.update(filter(None, layer.outputs))
    computed -= {*selection.inputs, *(name for name, x in conversion.tensors.items() if x.is_static)}
    operands = [name for layer in selection.layers if layer in refused for name in layer.inputs]
    for names in ([*ends, *selection.outputs], operands):
        outputs = [name for name in dict.fromkeys(names) if name in computed]
        if not 0 < len(outputs) <= _MAX_TENSORS or not (cut := _cut(selection, (), outputs)):
            continue
        if set(cut.layers).isdisjoint(conversion.skipped):  # they have been converted, which can take seconds
            return _options(cut, failed, pins)
        if (tried := attempt(cut, pins)).converts:
            return _options(cut, tried, pins)
    return None


def cut_after(failed: Attempt, refused: Collection[Layer], pins: Inputs) -> Options | None:
    """Makes inputs of the last refused layers' results. There is no such cut if one of those is an output."""
    conversion, selection = failed.conversion, failed.conversion.selection
    needed, starts = set(selection.outputs), list[str]()
    for layer in reversed(selection.layers):
        results = [name for name in layer.outputs if name and name in needed and name not in selection.inputs]
        if layer in refused:
            starts = results + starts
        elif results:
            needed.update(layer.inputs)
    if not 0 < len(starts) <= _MAX_TENSORS or not set(starts).isdisjoint(selection.outputs):
        return None
    if not (cut := _cut(selection, starts, selection.outputs)) or not (tried := attempt(cut, pins)).converts:
        return None
    # An input whose type nothing states is taken to be float32, which is unlikely after a layer on integers.
    operands = [conversion.tensors.get(name) for layer in refused for name in layer.inputs[:1]]
    if any(x.dtype is None for x in tried.dynamic.values()) and any(x.dtype != FLOAT32 for x in operands if x):
        return None
    return _options(cut, tried, pins)


def _cut(selection: Selection, starts: Sequence[str], outputs: Sequence[str]) -> Selection | None:
    """The selection with further inputs and other outputs, and without the inputs that it then no longer needs."""
    layers = needed_layers(selection.model.layers, {*selection.inputs, *starts}, outputs)
    used = {*outputs, *selection.bound, *(name for layer in layers for name in layer.inputs)}
    try:
        cut = select(selection.model, [name for name in (*selection.inputs, *starts) if name in used], outputs)
    except InputError:
        return None
    return None if selection.dims or selection.state else replace(cut, bound=selection.bound)


def _options(cut: Selection, tried: Attempt, pins: Inputs) -> Options:
    """All the options for a cut, including those of the user's own that it still needs."""
    model = cut.model
    named = {*map(model.full_name, pins), *cut.bound, *tried.dynamic}
    inputs = [name for name in cut.inputs if name in named or name not in model.inputs]
    return Options(input_options(tried, inputs), () if list(cut.outputs) == list(model.outputs) else cut.outputs)
