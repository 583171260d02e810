"""The `crosskern` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import gc
import sys
from typing import Annotated

import typer

from crosskern.cli import boards, cache, checking, debug, doctor, fuzz, making, ops, profile, record, timing
from crosskern.errors import classify
from crosskern.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    making.generate,
    making.build,
    making.run,
    record.record,
    checking.verify,
    checking.merge,
    checking.compare,
    ops.ops,
    debug.debug,
    fuzz.fuzz,
    fuzz.reduce,
    timing.bench,
    profile.profile,
    boards.boards,
    cache.cache,
    doctor.doctor,
):
    app.command()(command)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"crosskern {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn a trained network into a C++ library, and check it on each processor that it must run on.

    Exit status: 0 passed; 1 the generated code is wrong; 2 bad usage or input; 3 the environment failed.
    """


def main() -> None:
    gc.set_threshold(50_000)  # imports and graphs make many objects and little garbage
    try:
        app(prog_name="crosskern")
    except Exception as caught:
        from crosskern.reports.terminal import show

        error = classify(caught)
        show(f"{error.log.rstrip()}\nerror: {error}".lstrip(), stderr=True)
        sys.exit(error.exit_status)
