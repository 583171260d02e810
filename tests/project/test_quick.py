"""`make check` runs what tests/quick.txt lists: a few seconds of tests from every folder."""

from pathlib import Path

from tests.support.models import ROOT

ENTRIES = [line.partition("::") for line in (ROOT / "tests/quick.txt").read_text().splitlines()]


def test_every_folder_has_quick_tests():
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert {Path(path).parts[1] for path, _, _ in ENTRIES} == folders


def test_every_entry_exists():
    for path, _, function in ENTRIES:
        assert (ROOT / path).exists()
        assert not function or f"def {function}(" in (ROOT / path).read_text()
