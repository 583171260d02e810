"""Reports what `debug` found, on a terminal and as CSV. Every line of an explanation is a whole sentence."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.text import Text

from crosskern.debugging.findings import DIVERGENT, FAULTS, Diagnosis, Flip, LayerFinding, LayerStatus
from crosskern.reports.csv import write_csv
from crosskern.reports.names import NAME_WIDTH, short_names, shorten_quoted
from crosskern.reports.tables import Row, show_table
from crosskern.reports.terminal import show, show_wrapped, window_width
from crosskern.reports.text import counted, describe_history, figure, percent, some, target_title

_ROWS_AROUND = 4  # on each side of a layer that matters
_ROWS_ALWAYS_SHOWN = 40
_NEAR = 1e-4  # a flip's relative distance from its boundary
_AROUND_NAME = 40  # the columns that the last line needs beside a layer's name
_CSV_FIELDS = {
    "layer": "name",
    "operator": "operator",
    "tensor": "tensor",
    "step": "step",
    "kernel": "kernel",
    "stored": "is_stored",
    "max_error": "max_error",
    "percent_incorrect": "percent_incorrect",
    "cosine": "cosine",
    "non_finite": "non_finite",
    "rerun_max_error": "rerun_max_error",
    "verdict": "verdict",
}
_STYLES = {"agrees": "green"} | dict.fromkeys(DIVERGENT, "yellow") | dict.fromkeys(FAULTS, "bold red")
_CONCLUSIONS: dict[LayerStatus, str] = {
    "wrong kernel": "Wrong kernel in {layer}.",
    "crashed": "The run stops in {layer}.",
    "boundary flip": "Boundary flip in {layer}.",
    "drift": "Accumulated drift from {layer} on.",
    "undecided": "The cause is in or before {layer}.",
    "reference differs": "The reference is wrong in {layer}.",
}
_CONCLUSIONS_WITHOUT_LAYER: dict[LayerStatus, str] = {
    "wrong kernel": "Wrong kernel in a step that belongs to no layer.",
    "crashed": "The run stops in a step that belongs to no layer.",
    "drift": "Rounding errors have accumulated, and no single layer is the cause.",
    "expected differs": "The suite's expected values differ from the reference.",
}


def write_layers_csv(path: Path, diagnoses: Iterable[Diagnosis]) -> None:
    rows = (
        [d.case, d.target, *(getattr(layer, field) for field in _CSV_FIELDS.values()), d.sequence_step]
        for d in diagnoses
        for layer in d.layers
    )
    write_csv(path, ["case", "target", *_CSV_FIELDS, "sequence_step"], rows)


def show_diagnosis(diagnosis: Diagnosis, every_layer: bool = False, verbose: bool = False) -> None:
    """Prints the table of layers, the evidence, and the conclusion as the last line."""
    show_wrapped(title(diagnosis), "bold")
    header = ["step", "layer", "operator", "max error", "incorrect", "cosine", "verdict"]
    rows = _rows(diagnosis, every_layer or verbose)
    show_table(header, rows, names=["layer"], optional=["cosine", "incorrect", "operator"], verbose=verbose)
    short = {} if verbose else _short_names(diagnosis)
    conclusion, *evidence = (shorten_quoted(line, short) for line in explanation(diagnosis))
    show("")
    for line in evidence:
        show_wrapped(line)
    word, style = ("FAILED", "bold red") if diagnosis.exit_status else ("passed", "green")
    last_line = f"{word}: {conclusion}"
    if diagnosis.culprit and len(last_line) > window_width():  # the evidence names the operator too
        last_line = last_line.replace(f" ({diagnosis.culprit.operator})", "")
    show(last_line, style)


def title(d: Diagnosis) -> str:
    where = target_title(d.target, d.emulated, d.board)
    outcome = "passes" if d.case_passed else "fails"
    when = "" if d.sequence_step is None else f" in step {d.sequence_step} of the sequence"
    return f"{d.suite}, {d.case}, {where}: the case {outcome}. Its layers{when} are compared with {d.reference}."


def explanation(d: Diagnosis) -> list[str]:
    """Returns the conclusion, and then the evidence, with one sentence on each line."""
    lines = [_conclusion(d) + _when(d), *_about_sequence(d), *_about_other_layers(d)]
    if d.culprit:
        lines += [f"In {_named(d.culprit)}:", *(f"  {line}" for line in _about_culprit(d, d.culprit))]
    lines += d.notes
    if d.verdict == "expected differs":
        outputs = some(repr(output.name) for output in d.outputs if not output.passed)
        lines += [_agreement(d), f"Check the expected values and the tolerance of {outputs}."]
    return lines


def _conclusion(d: Diagnosis) -> str:
    if d.verdict == "agrees":
        return _agreement(d)
    if d.culprit:
        return _CONCLUSIONS[d.verdict].format(layer=_named(d.culprit))
    return _CONCLUSIONS_WITHOUT_LAYER[d.verdict]


def _when(d: Diagnosis) -> str:
    return (
        ""
        if d.sequence_step is None or d.verdict == "agrees"
        else f" That is in step {d.sequence_step} of the sequence."
    )


def _about_sequence(d: Diagnosis) -> Iterator[str]:
    if d.sequence and d.sequence.first_wrong_step is not None:
        yield f"In the outputs, {describe_history(d.sequence)}."
        if d.sequence_step != d.sequence.first_wrong_step:
            yield f"The state is wrong earlier, from step {d.sequence_step} on."


def _agreement(d: Diagnosis) -> str:
    if d.first_divergent:
        return "No layer is at fault."
    if any(layer.verdict == "unchecked" for layer in d.layers):
        return "Every layer that was compared agrees with the reference."
    return "Every layer agrees with the reference."


def _about_other_layers(d: Diagnosis) -> Iterator[str]:
    if unchecked := sum(layer.verdict == "unchecked" for layer in d.layers):
        yield f"The reference has no values for {counted(unchecked, 'layer')}, which could not be compared."
    if d.first_divergent and d.first_divergent is not d.culprit:
        yield f"The first layer that diverges is {_named(d.first_divergent)}."
    if layer := d.first_non_finite:
        yield f"The first layer with NaN or infinite values is {_named(layer)}, which has {layer.non_finite}."
        if layer.percent_incorrect == 0:
            yield "The reference has the same values there."
    if others := [repr(layer.name) for layer in d.layers if layer.verdict in FAULTS and layer is not d.culprit]:
        yield f"There is also a fault in {some(others)}."


def _about_culprit(d: Diagnosis, culprit: LayerFinding) -> Iterator[str]:
    if culprit is d.first_divergent:
        yield "This is the first layer that diverges."
    if culprit.kernel:
        yield f"It is computed in step {culprit.step}, by the kernel {culprit.kernel!r}."
    if culprit.fused_with:
        yield f"It shares that step with {some(map(repr, culprit.fused_with))}."
    yield from culprit.detail.splitlines()
    if culprit.flip_count:
        yield f"It rounds {counted(culprit.flip_count, 'value')} the other way."
    yield from map(_flip, culprit.flips)
    if culprit.verdict == "wrong kernel" and culprit.rerun_max_error is not None:
        yield f"When it runs on the reference's inputs, its largest error is {figure(culprit.rerun_max_error)}."
    if d.verdict == "drift":
        yield "Each layer is right on the reference's inputs, apart from rounding, so the error builds up over several."


def _named(layer: LayerFinding) -> str:
    return f"{layer.name!r} ({layer.operator})"


def _short_names(d: Diagnosis) -> dict[str, str]:
    """Shortens every name that an explanation may quote, far enough for the last line to fit the window."""
    names = [name for layer in d.layers for name in (layer.name, layer.tensor, *layer.fused_with)]
    width = min(max(window_width(), 2 * _AROUND_NAME) - _AROUND_NAME, NAME_WIDTH)
    return short_names(names + [output.name for output in d.outputs], width)


def _flip(flip: Flip) -> str:
    """Describes a flip. Its value is the middle of an error bound, which says little if that bound is wide."""
    if flip.distance > _NEAR * max(abs(flip.value), 1):
        return (
            f"At {list(flip.index)} it gives {flip.actual:.7g} instead of {flip.expected:.7g}. "
            "The error bound there is wide, and allows both."
        )
    return (
        f"At {list(flip.index)}, {flip.value:.9g} is {flip.distance:.2g} from the boundary {flip.boundary:.9g}, "
        f"and becomes {flip.actual:.7g} instead of {flip.expected:.7g}."
    )


def _rows(d: Diagnosis, every_layer: bool) -> list[Row]:
    """For a long model, returns only the rows around the layers that matter and at the end."""
    marked = (d.culprit, d.first_divergent, d.first_non_finite, *d.layers[-1:])
    centres = [n for n, layer in enumerate(d.layers) if layer.verdict in FAULTS or any(layer is m for m in marked)]
    rows: list[Row] = []
    left_out = 0
    for n, layer in enumerate(d.layers):
        if (
            every_layer
            or len(d.layers) <= _ROWS_ALWAYS_SHOWN
            or any(abs(n - centre) <= _ROWS_AROUND for centre in centres)
        ):
            if left_out:
                rows.append(["", Text(f"({left_out} more; -v lists all)", "dim")])
            rows.append(_row(layer))
            left_out = 0
        else:
            left_out += 1
    return rows


def _row(layer: LayerFinding) -> Row:
    return [
        "" if layer.step is None else str(layer.step),
        layer.name,
        layer.operator,
        "" if layer.max_error is None else figure(layer.max_error),
        "" if layer.percent_incorrect is None else percent(layer.percent_incorrect),
        "" if layer.cosine is None else f"{layer.cosine:.6f}",
        Text(layer.verdict, _STYLES.get(layer.verdict, "dim")),
    ]
