"""The record command."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Verbose
from crosskern.errors import InputError
from crosskern.options import FIXED, OPERATORS, RUNNING, SIZING, Running, command_line, given, only
from crosskern.options.pictures import PICTURES
from crosskern.options.running import RunnerOptions

if TYPE_CHECKING:
    from crosskern.recording.session import Recording
    from crosskern.runtimes.registry import RuntimeTarget


@takes(*PICTURES, OPERATORS, *SIZING, *only(RUNNING, "runner_options", "timeout"))
def record(
    model: options.Model,
    files: Annotated[
        list[str] | None,
        Argument(metavar="[[NAME=]FILE]...", help="Inputs: .npy or .npz files, pictures, or folders of them."),
    ] = None,
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="SUITE", help="The folder to write into.  [required]")
    ] = None,
    targets: Annotated[
        list[str] | None,
        options.target_option("One runtime, which gives the expected values.", "the model's own", "RUNTIME"),
    ] = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    bindings: options.Bind = None,
    cases: Annotated[
        int | None,
        Option(min=1, metavar="N", help="How many cases to make.  [default: 4, or as many as the files hold]"),
    ] = None,
    are_sequences: Annotated[
        bool | None,
        Option(
            "--sequence/--no-sequence",
            help="Take a stacked array as the steps of one stream.  [default: if the model has a state]",
            show_default=False,
        ),
    ] = None,
    steps: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The length of a sequence.  [default: 32, or as many as its file holds]"),
    ] = None,
    seed: options.Seed = 0,
    ranges: Annotated[
        list[str] | None,
        Option("--range", metavar="[NAME=]LOW:HIGH", help="The range of seeded values, or one value. Repeatable."),
    ] = None,
    special: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]V,V...", help="Values to mix in: numbers, nan, inf, min, max, subnormal. Repeatable."),
    ] = None,
    layers: Annotated[bool, Option("--layers", help="Keep every layer's values too, for debug.")] = False,
    accept: Annotated[
        bool, Option("--accept", help="Give a suite in place of MODEL: take its changed files as they now are.")
    ] = False,
    verbose: Verbose = False,
    **others: Any,
) -> None:
    """Make a suite from a model, with expected outputs from its own runtime."""
    from crosskern.inputs.feed import Values
    from crosskern.inputs.pictures import preparation_of
    from crosskern.plugins import read_plugin
    from crosskern.recording import session

    values = Values(files or (), ranges or (), special or (), cases, seed, preparation_of(others), are_sequences, steps)
    running = Running(**given(RUNNING, others))
    sizing = FIXED.overridden(others)
    if accept:
        if any(
            (
                out,
                targets,
                running.runner_options,
                inputs,
                outputs,
                bindings,
                layers,
                sizing.arguments,
                others.get("plugin"),
                values != Values(),
            )
        ):
            raise InputError("--accept records nothing, and takes only the suite: crosskern record --accept SUITE")
        _accept(model)
        return
    if out is None:
        raise InputError("name the suite's folder with -o SUITE")
    runtime, pins = _runtime(model, targets, running.runner_options or {}), options.parse_inputs(inputs)
    bound, plugin = options.parse_bindings(bindings), others.get("plugin")
    request = session.Request(model, out, runtime, pins, outputs or (), bound, values, layers, running.timeout, sizing)
    _show(session.record(request, read_plugin(plugin)), out, plugin, verbose)


def _runtime(model: Path, targets: list[str] | None, settings: RunnerOptions) -> "RuntimeTarget | None":
    from crosskern.importers import read_model
    from crosskern.runtimes.registry import choose_runtimes, reference_for, runtimes

    if not (targets or settings):
        return None
    name = options.one_name(targets) or reference_for(read_model(model).path).name
    if name not in runtimes():
        raise InputError(
            f"expected values come from a runtime, which {name!r} is not; choose from {', '.join(runtimes())}"
        )
    return choose_runtimes([name], settings)[name]


def _accept(folder: Path) -> None:
    from crosskern.recording.destination import accept
    from crosskern.reports.terminal import show
    from crosskern.reports.text import some

    changed = accept(folder)
    show(f"Accepted in {folder}: {some(changed)}" if changed else f"Nothing in {folder} has changed.")


def _show(made: "Recording", folder: Path, plugin: Path | None, verbose: bool) -> None:
    from crosskern.reports.names import short_names, shorten_quoted
    from crosskern.reports.terminal import show, show_wrapped
    from crosskern.reports.text import some
    from crosskern.suites.tolerance_file import TOLERANCES

    record = made.record
    lines = [f"Recorded {len(record.cases)} case(s) in {folder} with {record.runtime}, seed {record.seed}"]
    lines += [f"  input {n}: {tensor}: {record.inputs[tensor.name]}" for n, tensor in enumerate(made.inputs)]
    for n, (tensor, tolerance) in enumerate(zip(made.outputs, made.tolerances, strict=True)):
        line = f"  output {n}: {tensor}"
        lines.append(line if tolerance.atol is None else f"{line}: rtol {tolerance.rtol:g}, atol {tolerance.atol:g}")
    lines.append(f"  the tolerances are in {folder / TOLERANCES}")
    if made.layer_count:
        lines.append(f"  {made.layer_count} layer(s) in each case")
    short = {} if verbose else short_names(tensor.name for tensor in (*made.inputs, *made.outputs))
    show_wrapped(shorten_quoted("\n".join(lines), short))
    # Notes, warnings and advice hold options to paste, so their names and lines stay whole.
    for note in made.notes:
        show(f"  {note}")
    for warning in made.warnings:
        show(f"warning: {warning}", "yellow")
    if weak := {case: reasons for case, reasons in made.weak.items() if reasons}:
        show_wrapped(f"warning: {len(weak)} weak case(s), which wrong code could pass: {some(weak)}", "yellow")
        for case in weak if verbose else list(weak)[:1]:
            for reason in weak[case]:
                show_wrapped(shorten_quoted(f"  {case}: {reason}", short), "yellow")
        show(f"  {made.advice}", "yellow")
    words = [str(folder), *command_line([OPERATORS], {"plugin": plugin})]
    show(f"Check it with: crosskern verify {shlex.join(words)}")
