"""Prints text and progress, on a terminal or into a CI log."""

import io
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from crosskern.reports.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_WIDTH = 120
_NARROWEST = 40
_COMMAND = re.compile(r"`|\bcrosskern [a-z]+ \S|\binstall \S")
_bars: list["Progress"] = []  # on the screen now; text that is printed over one would be garbled


def console(stderr: bool = False) -> Console:
    """Returns a console that never wraps, and that escapes what the locale cannot encode."""
    made = Console(stderr=stderr, soft_wrap=True)
    if isinstance(made.file, io.TextIOWrapper) and made.file.errors != "backslashreplace":
        made.file.reconfigure(errors="backslashreplace")
    return made


def window_width() -> int:
    """Returns COLUMNS if it is set, else the width of the terminal, else the width for a log."""
    return max(shutil.get_terminal_size((LOG_WIDTH, 0)).columns, _NARROWEST)


def show(text: str, style: str = "", stderr: bool = False) -> None:
    """Prints text as it is, with no markup and no wrapping, so that a path or a command can be copied whole."""
    for bar in _bars:
        bar.stop()
    console(stderr).print(Text(printable(text), style))
    for bar in _bars:
        bar.start()


def show_wrapped(text: str, style: str = "") -> None:
    """Prints sentences, wrapped between words to fit the window.

    A line with a command in it stays whole so that it can be pasted. In a log every line does, so that grep finds it.
    """
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        text = "\n".join(map(_wrap, printable(text).split("\n")))
    show(text, style)


def _wrap(line: str) -> str:
    if _COMMAND.search(line):
        return line
    hanging = " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.fill(
        line, window_width(), subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    )


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[object], None]]:
    """Shows a progress bar on stderr, if that is a terminal. Yields the function to call with each finished item."""
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    stderr = Console(stderr=True)
    columns = SpinnerColumn(), what, MofNCompleteColumn(), TimeElapsedColumn()
    if not stderr.is_terminal:
        yield lambda _: None
        return
    with Progress(*columns, console=stderr, transient=True) as bar:
        task = bar.add_task("", total=total)
        _bars.append(bar)
        try:
            yield lambda _: bar.advance(task)
        finally:
            _bars.remove(bar)
