"""Temporary folders outlive neither their use nor, for long, a killed process."""

import os
import signal
import sys

import pytest

from crosskern.system.scratch import Scratch, drafted_folder
from tests.support.models import run


def test_what_a_killed_process_left_goes_and_nothing_else_does(tmp_path):
    def another_process(ending="", status=0):
        code = (
            f"import os; from crosskern.system.scratch import Scratch; s = Scratch(); (s.path / 'f').touch(); {ending}"
        )
        run(sys.executable, "-c", code, status=status, env=os.environ | {"TMPDIR": str(tmp_path)})

    with Scratch(tmp_path) as in_use:
        (theirs := tmp_path / f"{in_use.name[:-32]}notes").mkdir()
        (theirs / "kept").touch()
        (link := tmp_path / f"{in_use.name[:-32]}{'0' * 32}").symlink_to(theirs)
        (of_another_machine := tmp_path / f"crosskern-{'0' * 8}-{'0' * 32}").mkdir()
        another_process("os.kill(os.getpid(), 9)", -signal.SIGKILL)
        assert len(list(tmp_path.iterdir())) == 5
        another_process()
        assert set(tmp_path.iterdir()) == {theirs, link, of_another_machine, in_use}
    assert not in_use.exists() and (theirs / "kept").exists()


@pytest.mark.parametrize(("before", "replace"), [(None, False), ([], False), (["old"], True)])
def test_a_drafted_folder_appears_whole_or_not_at_all(tmp_path, before, replace):
    def listing():
        return sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))

    folder = tmp_path / "out"
    if before is not None:
        folder.mkdir()
        for name in before:
            (folder / name).touch()
    start, inode = listing(), folder.exists() and folder.stat().st_ino
    with pytest.raises(KeyError), drafted_folder(folder, replace) as draft:
        (draft / "new").touch()
        raise KeyError
    assert listing() == start
    with drafted_folder(folder, replace) as draft:
        (draft / "new").touch()
    assert listing() == ["out", "out/new"]
    assert (folder.stat().st_ino == inode) == (before == [])
