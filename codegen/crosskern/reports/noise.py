"""Describes the noise of a quantised model's layers in words, and prints it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from crosskern.evaluation.noise.findings import NOISELESS, LayerNoise, Noise
from crosskern.reports.names import short_names, shorten_quoted
from crosskern.reports.tables import Row, show_table
from crosskern.reports.terminal import console, show, show_wrapped
from crosskern.reports.text import counted, percent, some

HEADER = ("layer", "operator", "own", "inherited", "at output", "clipped", "range")
LEGEND = (
    "Signal-to-noise ratios in dB, so lower is noisier. Own: on the same inputs as the float layer. "
    "At output: with no other layer's noise. Range: the share of its codes that the float values span."
)
_SHOWN = 10  # layers, without -v
_BAR, _QUIET = 10, 60  # a bar has so many columns at 0 dB, and none at so many dB
_CLIPPING, _SPARSE = 0.01, 0.15  # shares of the values and of the codes that deserve a word


def show_noise(noise: Noise, verbose: bool = False) -> None:
    show_wrapped(f"\n{heading(noise)}")
    noisy = max((n + 1 for n, layer in enumerate(noise.layers) if layer.own_snr < NOISELESS), default=0)
    if layers := noise.layers if verbose else noise.layers[: min(noisy, _SHOWN)]:
        block = "#" if console().options.ascii_only else "█"
        bars = (Text(block * round(_BAR * loudness(layer.own_snr)), "yellow") for layer in layers)
        rows: list[Row] = [[*cells, bar] for cells, bar in zip(table(noise), bars, strict=False)]
        optional = ["range", "operator", "own noise"]
        show_table([*HEADER, "own noise"], rows, names=["layer"], optional=optional, verbose=verbose)
        if len(layers) < len(noise.layers):
            show(f"... and {counted(len(noise.layers) - len(layers), 'quieter layer')}, which -v and --json list")
        show_wrapped(LEGEND, "dim")
    for line in conclusions(noise, verbose):
        show_wrapped(line)


def heading(noise: Noise) -> str:
    runs = counted(noise.runs, "input")
    if noise.runs < noise.available:
        runs = f"{noise.runs} of the {noise.available:,} inputs, evenly spread"
    return f"Layers by the noise that each adds, on {runs}"


def loudness(snr: float) -> float:
    """From 0 for a layer whose noise is of no concern, to 1 for noise that is as strong as the signal."""
    return min(max(1 - snr / _QUIET, 0), 1)


def decibels(snr: float | None) -> str:
    """Infinite if the noise is no more than floats have."""
    return "" if snr is None else f"{snr if snr < NOISELESS else math.inf:.1f}"


def table(noise: Noise) -> list[list[str]]:
    """A row for each layer. Those of a layer with several results name the tensor too."""
    counts = Counter(layer.name for layer in noise.layers)
    return [[x.name if counts[x.name] == 1 else f"{x.name}: {x.tensor}", *_cells(x)] for x in noise.layers]


def _cells(layer: LayerNoise) -> list[str]:
    shares = (
        "" if x is None else percent(round(100 * x, digits))
        for x, digits in ((layer.clipped, 3), (layer.range_used, 0))
    )
    ratios = map(decibels, (layer.own_snr, layer.inherited_snr, layer.output_snr))
    return [layer.operator.removeprefix("com.microsoft."), *ratios, *shares]


def conclusions(noise: Noise, verbose: bool = False) -> list[str]:
    """Whole sentences, the main one first."""
    names = [name for layer in noise.layers for name in (layer.name, *layer.includes)]
    short = {} if verbose else short_names([*names, *(x.name for x in noise.unmatched), *noise.float_only])
    return [shorten_quoted(line, short) for line in (*_about_ranking(noise.layers), *_about_matching(noise))]


def _about_ranking(layers: Sequence[LayerNoise]) -> Iterator[str]:
    if all(layer.own_snr >= NOISELESS for layer in layers):
        yield "No layer adds more noise than the rounding of floats does."
        return
    first = layers[0]
    sentences = [f"The most noise comes from {_named(first)}."]
    if first.includes:
        sentences.append(f"Its figures include {some(map(repr, first.includes))}.")
    if first.clipped and first.clipped > _CLIPPING:
        sentences.append(f"It clips {percent(100 * first.clipped)} of its values, so its scale may be too fine.")
    elif first.range_used is not None and first.range_used < _SPARSE:
        sentences.append(f"Its values span {first.range_used:.1%} of its codes, so its scale may be too coarse.")
    yield " ".join(sentences)
    for layer in (layer for layer in layers if layer.cause == first.name):
        yield f"The noise of {_named(layer)} counts for it too. {layer.remark}"
    measured = [(layer.output_snr, layer.position, layer) for layer in layers if layer.output_snr is not None]
    if measured and (worst := min(measured)[2]) is not first and worst.cause != first.name:
        among = "" if len(measured) == len(layers) else f"Of the {len(measured)} noisiest layers, "
        yield f"{among}{'the' if among else 'The'} one that disturbs the output most is {_named(worst)}."


def _about_matching(noise: Noise) -> Iterator[str]:
    if joined := [repr(x.name) for x in noise.unmatched if x.measured_with]:
        yield f"Without a match in the float model, and so measured with a later layer: {some(joined)}."
    if lost := [repr(x.name) for x in noise.unmatched if not x.measured_with]:
        yield f"Without a match in the float model, and not measured: {some(lost)}."
    if noise.float_only:
        yield f"Only in the float model: {some(map(repr, noise.float_only))}."


def _named(layer: LayerNoise) -> str:
    return f"{layer.name!r} ({layer.operator})"
