"""Tables and sentences fit the window."""

import sys

import pytest
from rich.cells import cell_len

from crosskern.reports.tables import show_table
from crosskern.reports.terminal import show_wrapped
from tests.support.models import run

HEADER = ["name", *(f"figure {n}" for n in range(12))]
ROWS = [[f"{'層' * 30}/{'block/' * 60}{row}", *(f"{row}{n:02}.12345" for n in range(12))] for row in range(1, 4)]


@pytest.mark.parametrize("columns", [60, 80, 120, 300])
def test_a_wide_table_is_split_and_loses_no_figure(columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    show_table(HEADER, ROWS, names=["name"])
    shown = capsys.readouterr().out
    assert all(cell_len(line) <= columns and line == line.rstrip() for line in shown.splitlines())
    assert all(shown.split().count(figure) == 1 for row in ROWS for figure in row[1:])


def test_wide_characters_count_twice(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "40")
    show_table(["name", "figure"], [["層" * 30 + "1", "1.5"], ["層" * 30 + "2", "2.5"]], names=["name"])
    assert max(map(cell_len, capsys.readouterr().out.splitlines())) <= 40


def test_the_least_useful_columns_are_dropped_and_named(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "50")
    table = HEADER[:5], [row[:5] for row in ROWS]
    options = {"names": ["name"], "optional": ["figure 3", "figure 0", "figure 1"]}
    show_table(*table, **options)
    lines = capsys.readouterr().out.splitlines()
    assert (
        lines[0].split() == ["name", "figure", "1", "figure", "2"] and lines[-1] == "-v also shows: figure 0, figure 3"
    )
    show_table(*table, **options, verbose=True)
    assert capsys.readouterr().out.splitlines()[2].split() == [*ROWS[0][1:5], ROWS[0][0]]


def test_sentences_wrap_in_a_window_but_commands_and_logs_do_not(monkeypatch, capsys):
    sentence, command = "word " * 40 + "end", "crosskern debug suite" + " --case one" * 20
    monkeypatch.setenv("COLUMNS", "80")
    show_wrapped(f"{sentence}\n{command}")
    *wrapped, last = capsys.readouterr().out.splitlines()
    assert max(map(len, wrapped)) <= 80 and " ".join(wrapped).split() == sentence.split() and last == command
    monkeypatch.delenv("COLUMNS")
    show_wrapped(sentence)
    assert capsys.readouterr().out == f"{sentence}\n"


def test_printing_imports_nothing_heavy():
    imported = run(sys.executable, "-c", "import sys, crosskern.reports.terminal; print(*sys.modules)").split()
    assert "rich" in imported and "numpy" not in imported
