"""What `debug` found, on a terminal and as CSV."""

from collections.abc import Iterable
from pathlib import Path

from rich.text import Text

from crosskern.debugging.findings import DIVERGENT, FAULTS, Diagnosis, Flip, LayerFinding
from crosskern.reports.csv import write_csv
from crosskern.reports.tables import show_table
from crosskern.reports.terminal import show
from crosskern.reports.text import figure, percent, some

_ROWS_AROUND = 4  # on each side of a layer that matters
_WHOLE = 40  # a table of no more rows is never cut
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


def write_layers_csv(path: Path, diagnoses: Iterable[Diagnosis]) -> None:
    rows = (
        [d.case, d.target, *(getattr(layer, field) for field in _CSV_FIELDS.values())]
        for d in diagnoses
        for layer in d.layers
    )
    write_csv(path, ["case", "target", *_CSV_FIELDS], rows)


def show_diagnosis(diagnosis: Diagnosis, every_layer: bool = False) -> None:
    show(title(diagnosis), "bold")
    show_table(
        ["step", "layer", "operator", "largest error", "incorrect", "cosine", "verdict"], _rows(diagnosis, every_layer)
    )
    headline, *rest = explanation(diagnosis)
    show(headline, "bold red" if diagnosis.exit_status else "green")
    show("".join(f"{line}\n" for line in rest))


def title(d: Diagnosis) -> str:
    where = f" on {d.board}" * bool(d.board) + " (emulated)" * d.emulated
    outcome = "passes" if d.case_passed else "fails"
    return f"{d.suite}, {d.case}, {d.target}{where}: the case {outcome}. Its layers against {d.reference}:"


def explanation(d: Diagnosis) -> list[str]:
    """The conclusion in one line, and then the evidence."""
    culprit, first, non_finite = d.culprit, d.first_divergent, d.first_non_finite
    lines = [_headline(d)]
    if culprit:
        lines += [f"  {culprit.detail[0].upper()}{culprit.detail[1:]}."] if culprit.detail else []
        lines += [f"  {_flip(flip)}" for flip in culprit.flips]
        if culprit.verdict == "wrong kernel" and culprit.rerun_max_error is not None:
            lines.append(
                f"  Run again on the reference's inputs, its largest error is {figure(culprit.rerun_max_error)}."
            )
        if culprit.fused_with:
            lines.append(f"  It shares step {culprit.step} with {some(map(repr, culprit.fused_with))}.")
    if first:
        lines.append(
            f"The first layer that diverges is {_named(first)}{'' if first is culprit else f': {first.verdict}'}."
        )
    if others := [repr(layer.name) for layer in d.layers if layer.verdict in FAULTS and layer is not culprit]:
        lines.append(f"Also at fault: {some(others)}.")
    if non_finite:
        count = f"{non_finite.non_finite} of them{', as the reference has' * (non_finite.percent_incorrect == 0)}"
        lines.append(f"The first layer with NaN or infinite values is {_named(non_finite)}, with {count}.")
    return [*lines, *d.notes]


def _headline(d: Diagnosis) -> str:
    layer = d.culprit
    agreement = "No layer is at fault" if d.first_divergent else "Every layer agrees with the reference"
    if d.verdict == "expected differs":
        outputs = some(repr(output.name) for output in d.outputs if not output.passed)
        return f"{agreement}, but the suite's expected output {outputs} does not: check it and its tolerance."
    if not layer:
        return f"{agreement}." if d.verdict == "agrees" else f"{d.verdict.capitalize()}."
    name, step = _named(layer), f"step {layer.step} ({layer.kernel})"
    headlines = {
        "wrong kernel": f"Wrong kernel in {name}{f', {step}' if layer.kernel else ''}.",
        "crashed": f"The run ends in {name}, {step}.",
        "boundary flip": f"Boundary flip in {name}: {layer.flip_count} value(s) rounded the other way.",
        "drift": f"Accumulated drift, from {name} on: on the reference's inputs each layer is right but for rounding.",
        "undecided": f"The difference first shows in {name}.",
        "reference differs": f"The reference is wrong in {name}.",
    }
    return headlines.get(d.verdict, headlines["drift"])


def _named(layer: LayerFinding) -> str:
    return f"{layer.name!r} ({layer.operator})"


def _flip(flip: Flip) -> str:
    return (
        f"At {list(flip.index)}, {flip.value:.9g} is {flip.distance:.2g} from the boundary {flip.boundary:.9g}, "
        f"and gives {flip.actual:.7g} for {flip.expected:.7g}."
    )


def _rows(d: Diagnosis, every_layer: bool) -> list[list[str | Text]]:
    """Of a long model, the layers around those that matter, and the last ones."""
    marked = (d.culprit, d.first_divergent, d.first_non_finite, *d.layers[-1:])
    centres = [n for n, layer in enumerate(d.layers) if layer.verdict in FAULTS or any(layer is m for m in marked)]
    rows: list[list[str | Text]] = []
    left_out = 0
    for n, layer in enumerate(d.layers):
        if every_layer or len(d.layers) <= _WHOLE or any(abs(n - centre) <= _ROWS_AROUND for centre in centres):
            if left_out:
                rows.append(["", Text(f"... {left_out} more", "dim")])
            rows.append(_row(layer))
            left_out = 0
        else:
            left_out += 1
    return rows


def _row(layer: LayerFinding) -> list[str | Text]:
    style = "bold red" if layer.verdict in FAULTS else "yellow" if layer.verdict in DIVERGENT else "dim"
    return [
        "" if layer.step is None else str(layer.step),
        layer.name,
        layer.operator,
        "" if layer.max_error is None else figure(layer.max_error),
        "" if layer.percent_incorrect is None else percent(layer.percent_incorrect),
        "" if layer.cosine is None else f"{layer.cosine:.6f}",
        Text(layer.verdict, "green" if layer.verdict == "agrees" else style),
    ]
