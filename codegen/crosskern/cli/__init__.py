"""The `crosskern` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from crosskern.cli import (
    bench,
    boards,
    cache,
    compare,
    debug,
    doctor,
    evaluate,
    fuzz,
    generate,
    ops,
    profile,
    record,
    run,
    verify,
)
from crosskern.cli.help import Command
from crosskern.errors import classify
from crosskern.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Each with its line in the list of commands.
_COMMANDS: dict[Callable[..., None], str] = {
    generate.generate: "Write a C++ project for a model.",
    generate.build: "Build a generated project.",
    run.run: "Run a model on arrays.",
    record.record: "Make a suite from a model, with its own runtime.",
    verify.verify: "Check suites on targets.",
    verify.merge: "Join the reports of several runs of verify.",
    evaluate.evaluate: "Measure accuracy over a data set.",
    compare.compare: "Compare an array with the expected one.",
    ops.ops: "Check a table of single operators.",
    debug.debug: "Find the layer that goes wrong.",
    fuzz.fuzz: "Check targets on random graphs.",
    fuzz.reduce: "Shrink a failing suite to a few layers.",
    bench.bench: "Time models beside their own runtimes.",
    profile.profile: "Time each layer.",
    boards.boards: "Show which boards are free.",
    cache.cache: "Show or clear the build cache.",
    doctor.doctor: "Show what is installed, and how to install the rest.",
}
for command, summary in _COMMANDS.items():
    app.command(cls=Command, short_help=summary)(command)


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

    Start with `crosskern record MODEL -o SUITE`, and then `crosskern verify SUITE`.

    Exit status: 0 passed; 1 wrong results, a crash or a hang; 2 bad usage or input; 3 the environment failed.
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
