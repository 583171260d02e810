"""Ranks the layers of a quantised model by the noise that each adds to the float model's values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from crosskern.errors import InputError
from crosskern.evaluation.noise.causes import input_at_fault
from crosskern.evaluation.noise.findings import NOISELESS, LayerNoise, Noise, Unmatched
from crosskern.evaluation.noise.matching import match_layers
from crosskern.evaluation.noise.measuring import Meter, Tally
from crosskern.evaluation.noise.network import Network
from crosskern.evaluation.noise.pairs import Layout, Pair, pair_inputs
from crosskern.evaluation.noise.segments import layer_ends, working_layers
from crosskern.importers import Selection
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ir.graph import Node

_MOST_SAMPLES, _FEWEST_SAMPLES = 32, 4
_WORK = 3 * 10**8  # of one run of each model over all the samples; see `Network.work`
_PROBES = 2  # the samples on which layers are matched
_PROPAGATED = 5  # the fewest layers whose effect on the outputs is measured. Each takes about half a run.


def rank_layers(
    selection: Selection,
    float_selection: Selection,
    count: int,
    read: Callable[[int], Sequence[Array]],
    propagates: bool = True,
) -> Noise:
    """Measures a few of the `count` samples, evenly spread. Unless it `propagates`, it leaves out `output_snr`.

    `read` gives a sample's array for each input of the quantised model. For a quantised input, floats are real values
    and integers are codes. Samples whose shapes differ from the first one's are left out.
    """
    first = read(0)
    links = pair_inputs(selection, float_selection, first)
    quantised = Network(selection, first)
    original = Network(float_selection, [layout.back(first[n]) for n, layout in links])
    if original.encodings and not quantised.encodings:
        raise InputError("the other model is the quantised one; swap the two to rank its layers")
    inputs = [Pair(quantised.inputs[n], x, layout) for (n, layout), x in zip(links, original.inputs, strict=True)]
    wanted = min(count, _MOST_SAMPLES, max(_WORK // (quantised.work + original.work), _FEWEST_SAMPLES))
    chosen = (read(int(n)) for n in np.linspace(0, count - 1, wanted).round())
    fitting = [sample for sample in chosen if all(x.shape == y.shape for x, y in zip(sample, first, strict=True))]
    samples = [_inputs(quantised, original, links, sample) for sample in fitting]
    probes = [theirs for _, theirs in samples[len(samples) // (2 * _PROBES) :: -(-len(samples) // _PROBES)]]
    meter = Meter(quantised, original, match_layers(quantised, original, inputs, probes))
    rounded = [
        x
        for x, given in zip(quantised.inputs, first, strict=True)
        if x in quantised.encodings and given.dtype.kind == "f"
    ]
    tallies = {x: meter.tally(x) for x in meter.pairs if x in rounded or x not in quantised.inputs}
    for sample in samples:
        meter.measure([*tallies.values()], *sample)
    rows, order = _ranked(meter, tallies)
    propagated = order[: max(10 * _WORK // (original.work * len(samples) or 1), _PROPAGATED)]
    for _, theirs in samples if propagates else ():
        meter.propagate([tallies[node] for node in propagated], theirs)
    effects = {node: min((x.decibels for x in tally.outputs), default=None) for node, tally in tallies.items()}
    return Noise(
        model=str(selection.model.path),
        float_model=str(float_selection.model.path),
        runs=len(samples),
        available=count,
        layers=tuple(replace(rows[node], output_snr=effects[node]) for node in order),
        unmatched=tuple(_unmatched(meter, rows)),
        float_only=tuple(_float_only(meter, tallies)),
    )


def _inputs(
    quantised: Network, original: Network, links: Sequence[tuple[int, Layout]], sample: Sequence[Array]
) -> tuple[dict[Node, Array], dict[Node, Array]]:
    """A sample as the inputs of each model."""
    given = zip(quantised.inputs, sample, strict=True)
    real = [
        array.astype(FLOAT32) if array.dtype.kind == "f" and x in quantised.encodings else quantised.real(x, array)
        for x, array in given
    ]
    ours = {x: quantised.stored(x, array) for x, array in zip(quantised.inputs, real, strict=True)}
    pairs = zip(original.inputs, links, strict=True)
    return ours, {x: original.stored(x, layout.back(real[n])) for x, (n, layout) in pairs}


def _ranked(meter: Meter, tallies: Mapping[Node, Tally]) -> tuple[dict[Node, LayerNoise], list[Node]]:
    """A layer whose scale is to blame for the noise of later ones ranks as the noisiest of them, and before them."""
    names = {node: name for name, node in meter.quantised.tensors.items()} | layer_ends(meter.quantised)
    rows: dict[Node, LayerNoise] = {}
    causes: dict[Node, Node] = {}
    for node, tally in tallies.items():
        rows[node], causes[node] = _row(meter, tally, len(rows), names[node]), node
        source = tally.inputs[0].node if len(tally.inputs) == 1 else None
        if source in rows and (range_used := rows[source].range_used) is not None and tally.own.decibels < NOISELESS:
            nodes = meter.quantised.behind(node, meter.pairs)[1]
            if remark := input_at_fault(meter.quantised, source, nodes, range_used):
                causes[node] = causes[source]
                rows[node] = replace(rows[node], cause=rows[causes[node]].name, remark=remark)
    worst = {node: row.own_snr for node, row in rows.items()}
    for node, cause in causes.items():
        worst[cause] = min(worst[cause], worst[node])
    return rows, sorted(rows, key=lambda node: (worst[node], rows[node].position))


def _row(meter: Meter, tally: Tally, position: int, tensor: str) -> LayerNoise:
    quantised, original, pair = meter.quantised, meter.original, tally.result
    nodes = quantised.behind(pair.node, meter.pairs)[1]
    layers = working_layers(quantised, nodes) or quantised.layers_of(nodes[-1:])
    float_inputs = {port.node: port.name for port in original.graph.inputs}
    encoding = quantised.encodings.get(pair.node)
    return LayerNoise(
        name=layers[0].name if layers else tensor,
        operator=layers[0].op if layers else "input",
        position=position,
        tensor=tensor,
        float_layer=float_inputs.get(pair.float_node) or pair.float_node.sources[-1].layer,
        includes=tuple(layer.name for layer in layers[1:]),
        own_snr=tally.own.decibels,
        inherited_snr=tally.inherited.decibels,
        total_snr=tally.total.decibels,
        output_snr=None,
        scale=encoding.scale if encoding else None,
        clipped=tally.clipped / tally.count if encoding else None,
        range_used=(tally.most - tally.least) / (encoding.scale * (encoding.high - encoding.low)) if encoding else None,
        cause=None,
        remark="",
    )


def _unmatched(meter: Meter, rows: Mapping[Node, LayerNoise]) -> Iterator[Unmatched]:
    quantised = meter.quantised
    covering = {x: row for node, row in reversed([*rows.items()]) for x in quantised.behind(node, meter.pairs)[1]}
    ends = layer_ends(quantised)
    for node in (node for node in ends if node not in meter.pairs):
        row = covering.get(node)
        for layer in working_layers(quantised, quantised.behind(node, {*ends, *quantised.inputs})[1])[:1]:
            yield Unmatched(layer.name, layer.op, row.name if row else None)


def _float_only(meter: Meter, tallies: Mapping[Node, Tally]) -> list[str]:
    original = meter.original
    paired = {pair.float_node for pair in meter.pairs.values()}
    covered = {x for tally in tallies.values() for x in original.behind(tally.result.float_node, paired)[1]}
    working = (x for x in original.places if x.sources and not isinstance(x.kind, kinds.View))
    names = dict.fromkeys(x.sources[-1].layer for x in working)  # a function's own layers, and not its call
    measured = {x.sources[-1].layer for x in covered if x.sources}
    return [name for name in names if name not in measured]
