"""Checks the manual against the code: its examples and their output, its commands and flags, and its links.

A page's fenced blocks run in order, in a folder that has only examples/. A block whose first line is a comment with a
file name is saved as that file. A command that is meant to fail ends in `# exits with N`. A `text` block shows what the
block before it prints, with a line of `...` where something is left out. An indented block is not run, because it is a
synopsis or needs hardware or the reader's own files; only its commands and flags are checked.
"""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from crosskern.boards.inventory import read_inventory
from crosskern.build.host import resolve_targets, runs_natively
from crosskern.cli.help import is_argument
from crosskern.suites.settings import read_settings
from crosskern.suites.tolerance_file import TOLERANCES, read_tolerances
from crosskern.targets import TARGETS
from tests.project.operator_table import PAGE, with_table
from tests.support.commands import COMMANDS, flags_of
from tests.support.models import ROOT, crosskern, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

_NOT_RUN = ("make demo", "msprobe ")  # the first would run these tests; the second reads a device's dumps
_OTHER_TOOLS_FLAGS = {
    *("--collect-only", "--dist", "--junitxml", "--lf", "--runxfail"),  # pytest
    *("--local-directory", "--no-nanny"),  # Dask
    *("--core", "--networks", "--no-peers", "--only", "--steps"),  # the benchmarks
    *("--install", "--prefix"),  # CMake
    *("--no-deps", "--sut-module-args", "--version"),
}


def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def texts(page, *kinds):
    return [token.content for token in tokens(page) if token.type in kinds]


def run_shell(text, folder, monkeypatch):
    assert not re.search("--board|--scheduler", re.sub("#.*", "", text)), "indent what needs another machine"
    if "--clear" in text:  # the other tests keep their builds
        monkeypatch.setenv("CROSSKERN_CACHE", str(folder / "cache"))
    lines = text.replace("\\\n", "").splitlines()
    if not all(re.fullmatch(r"crosskern [^|&;<>$*`]+", line) for line in lines):
        return run("sh", "-ec", text, cwd=folder)
    printed = ""
    for line in lines:  # each as a fork, which saves the imports
        status = re.search(r"# exits with (\d)$", line)
        printed += crosskern(*shlex.split(line, comments=True)[1:], cwd=folder, status=int(status[1]) if status else 0)
    return printed


def wording(text):
    """The text without what differs between machines: numbers, the native target's name, spacing and table rules."""
    text = text.replace(resolve_targets(["native"])[0].name, "x86-avx2")
    text = re.sub(r"(?<![\w.])-?\d+(\.\d+)*(e[-+]\d+)?", "0", text)
    return " ".join(re.sub(r"─+|==+", " ", text).split())


def is_excerpt(shown, printed):
    parts = re.split(r"^ *\.\.\.\n", shown, flags=re.MULTILINE)
    pattern = ".*".join(re.escape(wording(part)) for part in parts)
    return bool(wording(shown)) and re.fullmatch(pattern, wording(printed)) is not None


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("a  0.5\nb\nc\n", True),
        ("...\nc\n", True),
        ("a 2\n  ...\n", True),
        ("a 2\nc\n", False),
        ("a 2\nb\n", False),
        ("...\nd\n", False),
    ],
)
def test_shown_output_may_differ_only_in_numbers_spacing_and_marked_gaps(shown, matches):
    assert is_excerpt(shown, "a -1.5e-06\nb\nc\n") == matches


@each_page
def test_the_examples_run(page, tmp_path, monkeypatch, capfd):
    if page.stem == "blueoil" and not runs_natively(TARGETS["x86-avx2"]):
        pytest.skip("its recipes build and run programs for an x86-64 host with AVX2")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    printed = ""
    for block in (token for token in tokens(page) if token.type == "fence"):
        if named := re.match(r"(?:#|//) ([\w-]+\.\w+)\n", block.content):
            Path(named[1]).write_text(block.content)
            if named[1] == "boards.toml":
                assert read_inventory(None)
            if named[1] == TOLERANCES:
                assert read_tolerances(Path())
        elif block.info == "sh" and not block.content.startswith(_NOT_RUN):
            printed = run_shell(block.content, tmp_path, monkeypatch)
        elif block.info == "python":
            capfd.readouterr()
            exec(compile(block.content, page.name, "exec"), {})
            printed = "".join(capfd.readouterr())
        elif block.info == "text":
            printed = printed.replace(f"{tmp_path}/", "")
            assert is_excerpt(block.content, printed), f"line {block.map[0] + 1} should show:\n{printed}"
        elif block.info == "toml":
            Path("suite.toml").write_text(block.content)
            assert read_settings(Path("suite.toml")).model_fields_set


@each_page
def test_the_commands_and_flags_exist(page):
    code = "\n".join(texts(page, "code_block", "fence", "code_inline"))
    code = re.sub(r"\\\n|\n +(?=\[-)", " ", code)  # a command or a synopsis that goes on
    for name, rest in re.findall(r"""^(?:[A-Z_]+=(?:"[^"]*"|\S*) )*crosskern ([a-z]+)([^#\n]*)""", code, re.MULTILINE):
        assert name in COMMANDS
        assert set(re.findall(r"(?<=[ \[])--?[a-z][-a-z0-9]*", rest)) <= flags_of(name), f"crosskern {name}{rest}"


@each_page
def test_a_flag_in_the_text_exists(page, pytestconfig):
    known = _OTHER_TOOLS_FLAGS.union(*map(flags_of, COMMANDS))
    for text in texts(page, "code_inline"):
        for flag in re.findall(r"^--[a-z][-a-z0-9]*", text.replace("[no-]", "no-")):
            if flag.startswith("--crosskern"):
                pytestconfig.getoption(flag)  # it raises if there is none
            else:
                assert flag in known


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_mentions_every_flag(command):
    """A flag also counts as mentioned by another of its spellings, or by its key in suite.toml."""
    manual = " ".join(page.read_text() for page in PAGES).replace("--[no-]", "--")
    words = set(re.findall(r"[-\w]+", manual))
    options = [one.opts for one in COMMANDS[command].params if not is_argument(one)]
    assert [flags for flags in options if words.isdisjoint([*flags, flags[-1][2:].replace("-", "_")])] == []


@each_page
def test_the_make_targets_exist(page):
    if page.stem != "blueoil":  # its makefile is the generated project's
        code = "\n".join(texts(page, "code_block", "fence", "code_inline"))
        defined = re.findall(r"^([-a-z]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert set(re.findall(r"^make (?:-j\d+ )?([a-z][-a-z]*)", code, re.MULTILINE)) <= set(defined)


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = (found[n + 1].children for n, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", "".join(t.content for t in title).lower()).replace(" ", "-") for title in titles}


def links(page):
    written = [token.attrs["href"] for token in tokens(page) if token.type == "link_open"]
    pictures = re.findall(r'<img src="([^"]+)"', page.read_text())
    parts = (link.partition("#") for link in (*written, *pictures) if "://" not in link)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@each_page
def test_the_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{path.name}#{anchor}"


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}


def test_the_operator_table_is_current():
    assert PAGE.read_text() == with_table(PAGE.read_text()), "run `make format`"
