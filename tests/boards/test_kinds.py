"""Another way of reaching a board is one class, which every command then uses."""

import json
import platform
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from crosskern.boards.board import Board, Busy, Status, Unreachable
from crosskern.boards.inventory import KINDS
from crosskern.cli import app
from crosskern.runners.local import LocalChannel
from tests.support.models import ROOT

SUITE = str(ROOT / "examples/digits_cnn")


class FolderBoard(Board):
    """Its host is a folder, to which programs are copied. A file there called `held` makes it busy for one attempt."""

    def status(self):
        if not Path(self.keys.host).is_dir():
            raise Unreachable("there is no such folder")
        return Status(platform.machine(), frozenset(), shutil.disk_usage(self.keys.host).free)

    def open(self, program, timeout):
        self.status()
        if (held := Path(self.keys.host, "held")).exists():
            held.unlink()
            raise Busy("it is held by a test")
        return LocalChannel([shutil.copy(program.executable, Path(self.keys.host).absolute())], timeout)


@pytest.fixture
def crosskern(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "folder", FolderBoard)
    monkeypatch.chdir(tmp_path)
    Path("near").mkdir()
    tables = (f'[{x}]\nhost = "folder://{x}"\ntargets = ["generic"]\ntags = ["pool"]\n' for x in ("near", "gone"))
    Path("boards.toml").write_text("".join(tables))
    return lambda *arguments: CliRunner().invoke(app, arguments)


@pytest.mark.parametrize(("choice", "name"), [("folder://near", "folder://near"), ("pool", "near")])
def test_verify_waits_for_it_and_runs_there(crosskern, choice, name):
    Path("near/held").touch()
    done = crosskern("verify", SUITE, "--board", choice, "--json", "results.json")
    assert done.exit_code == 0, done.output
    assert {result["board"] for result in json.loads(Path("results.json").read_text())["results"]} == {name}
    assert [path.name.rpartition("_")[2] for path in Path("near").iterdir()] == ["runner"]


def test_boards_lists_it(crosskern):
    rows = {line.split()[0]: line.split()[-1] for line in crosskern("boards").output.splitlines() if line.strip()}
    assert (rows["near"], rows["gone"]) == ("free", "unreachable")
