"""The profile command."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from crosskern.cli import options
from crosskern.cli.reporting import Html, Reports
from crosskern.errors import EnvironmentFailure, InputError
from crosskern.targets import DEFAULT_BOARD_WAIT, DEFAULT_TIMEOUT, Target

_LONGEST_ID = 1024


def profile(
    path: Annotated[Path, Argument(metavar="MODEL_OR_SUITE", help="A model gets seeded inputs; a suite gives a case.")],
    targets: Annotated[
        list[str] | None, Option("-t", "--target", metavar="TARGET", help="One generated target.  [default: native]")
    ] = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    bindings: options.Bind = None,
    case: Annotated[str | None, Option(metavar="NAME", help="Of a suite.  [default: the first]")] = None,
    warmup: Annotated[
        int | None, Option(min=0, metavar="N", help="Rounds that do not count.  [default: 3; emulated, 1]")
    ] = None,
    repeats: Annotated[
        int | None, Option(min=1, metavar="N", help="Rounds that do.  [default: 20; emulated, 3]")
    ] = None,
    csv: Annotated[Path | None, Option("--csv", metavar="FILE", help="Write a row for each step.")] = None,
    trace: Annotated[Path | None, Option("--trace", metavar="FILE", help="Write a Chrome trace.")] = None,
    html: Html = None,
    trace_id: Annotated[str | None, Option(metavar="ID", help="Its id.  [default: 32 random hex digits]")] = None,
    metadata: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Kept in the trace. Repeatable.")] = None,
    hard_quantize: options.HardQuantize = None,
    threshold_skipping: options.ThresholdSkipping = None,
    fuse_qdq: options.FuseQdq = None,
    board: options.Board = None,
    boards: options.Boards = None,
    board_wait: options.BoardWait = DEFAULT_BOARD_WAIT,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Time each layer of a model's generated code, here or on a board."""
    from crosskern.network import one_target
    from crosskern.reports.profile import show_profile, write_profile_csv, write_trace
    from crosskern.reports.terminal import show
    from crosskern.runners.boards.inventory import choose_board
    from crosskern.verification.profile import Request
    from crosskern.verification.profile import profile as measure

    if trace_id is not None and not (0 < len(trace_id) <= _LONGEST_ID and trace_id.isprintable()):
        raise InputError(f"--trace-id takes 1 to {_LONGEST_ID} printable characters")
    reports = [(file, write) for file, write in ((csv, write_profile_csv), (trace, write_trace)) if file]
    _check_reports([file for file in (csv, trace, html) if file], path)
    page = Reports(html=html)
    choice = choose_board(board, boards, board_wait)
    if not isinstance(target := one_target(options.one_name(targets), choice), Target):
        raise InputError(f"{target.name} is a runtime, and only generated code has steps to time; choose another -t")
    result = measure(
        Request(
            path,
            target,
            choice,
            pins=options.parse_inputs(inputs),
            outputs=outputs or (),
            bound=options.parse_bindings(bindings),
            case=case,
            switches=(hard_quantize, threshold_skipping, fuse_qdq),
            warmup=warmup,
            repeats=repeats,
            timeout=timeout,
            trace_id=trace_id,
            metadata=_pairs(metadata or []),
        )
    )
    show_profile(result)
    page.write(profiles=[result])
    for file, write in reports:
        try:
            write(file, result)
        except OSError as error:
            raise EnvironmentFailure(f"cannot write {file}: {error.strerror}") from None
        show(f"Wrote {file}" + f", with the trace id {result.trace_id}" * (file == trace))


def _check_reports(files: list[Path], source: Path) -> None:
    """Before the measuring, which may take long."""
    if len({file.resolve() for file in (*files, source)}) <= len(files):
        raise InputError("each report needs a file of its own, which is not the model")
    for file in files:
        nearest = next(path for path in (file, *file.absolute().parents) if path.exists())
        if nearest.is_dir() == (nearest == file) or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write the report {file}; choose another file")


def _pairs(arguments: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for key, equals, value in (argument.partition("=") for argument in arguments):
        if not (key and equals):
            raise InputError(f"--metadata {key}{equals}{value}: write it as KEY=VALUE")
        if key in pairs:
            raise InputError(f"--metadata has {key!r} twice; keep one")
        pairs[key] = value
    return pairs
