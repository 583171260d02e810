import csv
import errno

import numpy as np
import pytest

from crosskern.reports.csv import write_csv


def written(path, cells):
    write_csv(path, ["=head"], [cells])
    with path.open(encoding="utf-8", newline="") as file:
        header, row = csv.reader(file)
    assert header == ["'=head"]
    return row


def test_text_never_becomes_a_formula(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r1"]
    assert [cell[0] for cell in written(tmp_path / "t.csv", texts)] == ["'"] * len(texts)
    assert written(tmp_path / "t.csv", ["a;=1"]) == ["a;'=1"]


def test_numbers_and_plain_text_stay_as_they_are(tmp_path):
    cells = [-1, np.float32(-0.5), "-1e-05", None, 'é, "a"\nb', "a;b-c=d"]
    assert written(tmp_path / "new" / "t.csv", cells) == ["-1", "-0.5", "-1e-05", "", 'é, "a"\nb', "a;b-c=d"]


def test_a_failure_leaves_the_old_file(tmp_path):
    (path := tmp_path / "t.csv").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["a"], ([1 / n] for n in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_file_that_cannot_be_replaced_is_written_over(tmp_path, monkeypatch):
    """As one that is mounted into a container."""

    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    (path := tmp_path / "t.csv").write_text("old")
    monkeypatch.setattr(type(path), "replace", busy)
    assert written(path, ["new"]) == ["new"] and [*tmp_path.iterdir()] == [path]
