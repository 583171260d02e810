"""The bench command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from crosskern.cli import options
from crosskern.cli.declared import takes
from crosskern.cli.reporting import Verbose
from crosskern.errors import InputError
from crosskern.options import BOARD, OPERATORS, SIZING, SWITCHES, only


@takes(OPERATORS, *only(SIZING, "dims"), *SWITCHES, *BOARD)
def bench(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="A model, which gets seeded inputs, or a suite, which gives a case."),
    ],
    targets: options.Targets = None,
    inputs: options.Inputs = None,
    bindings: options.Bind = None,
    seconds: Annotated[
        float, Option("--seconds", metavar="SECONDS", min=0, help="How long to measure each model.")
    ] = 3.0,
    verbose: Verbose = False,
    **values: Any,
) -> None:
    """Time models beside the fastest installed runtime, on the same pinned cores; or alone, on a board."""
    from crosskern.network import build, generated_targets
    from crosskern.reports.bench import show_benchmarks
    from crosskern.suites.suite import case_names
    from crosskern.timing.bench import bench as measure
    from crosskern.timing.bench import load_subject, refuse_emulated
    from crosskern.verification.run_options import run_options

    asked = run_options(**values)
    chosen = generated_targets(targets, choice := asked.board_choice, own=asked.own_targets)
    pins = options.parse_inputs(inputs)
    if pins and all(path.is_dir() and case_names(path) for path in paths):
        raise InputError("--input is for a model; a suite has its shapes in its cases")
    refuse_emulated(() if choice else chosen)
    bound = options.parse_bindings(bindings)
    subjects = ((x, load_subject(x, pins, bound, asked.switches, asked.sizing, asked.plugin_source)) for x in paths)
    benchmarks = [
        measure(path, subject, build(subject.graph, target, subject.options), seconds, choice)
        for path, subject in subjects
        for target in chosen
    ]
    show_benchmarks(benchmarks, verbose)
    raise Exit(0 if all(output.passed for benchmark in benchmarks for output in benchmark.agreement) else 1)
