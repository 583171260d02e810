"""Programs that were written against the Python interface must keep working.

python-1 has all of it, and is frozen. A function may gain an optional keyword, and a class a member; nothing may go.
"""

import dataclasses
import inspect
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

from crosskern import compare
from crosskern.arrays import TensorInfo
from crosskern.build.sizes import Sizes
from crosskern.emit.offload import Offload, StepOffload
from crosskern.pytest_plugin.lab import Workbench
from crosskern.verification.budget import Spending
from tests.support.models import run

PUBLISHED = Path(__file__).parent / "python-1"
MODULES = ("", ".testing", ".backend", ".compat.dlk", ".compat.dlk.generate_project")
# Users get these and read their fields, but never name or make them.
RECORDS = Sizes, Spending, Offload, StepOffload, compare.Comparison, compare.Tolerance, compare.Mismatch
RECORDS += compare.Pattern, compare.Histogram, compare.HeatMap


def signature(function):
    """Without annotations, whose spelling depends on the version of Python."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def described(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
        return
    yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
    own = {**inspect.get_annotations(value), **vars(value)}
    for member in sorted(own):
        if not member.startswith("_") or (member == "__init__" and not dataclasses.is_dataclass(value)):
            yield from described(f"{name}.{member}", getattr(value, member, None))


def names_in(module):
    for name in module.__all__:
        yield from described(f"{module.__name__}.{name}", getattr(module, name))


def interface():
    for name in MODULES:
        yield from names_in(import_module(f"crosskern{name}"))
    yield from described("crosskern_compile", Workbench.compile)
    yield f"TensorInfo: {', '.join(TensorInfo._fields)}"
    for record in RECORDS:
        yield from (f"{record.__name__}.{field.name}" for field in dataclasses.fields(record))


def promises(line):
    """What a caller can rely on. A keyword with a default is a promise of its own, so that more may be added."""
    if not (call := re.fullmatch(r"(.*\(.*), \*, (.*)\)", line)):
        return {line}
    keywords = call[2].split(", ")
    required = [keyword for keyword in keywords if "=" not in keyword]
    return {(call[1], *required), *((call[1], keyword) for keyword in keywords)}


def broken(published, current):
    return set().union(*map(promises, published)) - set().union(*map(promises, current))


def test_the_interface_keeps_what_was_published():
    assert not broken((PUBLISHED / "interface.txt").read_text().splitlines(), interface())


def test_only_an_optional_keyword_may_be_added():
    published = ["f(x, y=1, *, a=2, b=3)"]
    assert not broken(published, ["f(x, y=1, *, b=3, c=4, a=2)", "g()"])
    for changed in ("x, y=1, *, a=2", "x, y=1, *, a=2, b=4", "x, y=1, *, a=2, b=3, c", "y, x=1, *, a=2, b=3"):
        assert broken(published, [f"f({changed})"])


def test_the_interface_for_pytorch_devices():
    pytest.importorskip("torch")
    assert list(names_in(import_module("crosskern.pytorch"))) == (PUBLISHED / "pytorch.txt").read_text().splitlines()


def test_the_module_for_arms_runner():
    pytest.importorskip("tosa_tools")
    assert import_module("crosskern.compat.tosa").__all__ == ["TosaSUTRunner"]


def test_the_public_modules_need_no_import_of_their_own():
    run(sys.executable, "-c", "import crosskern; crosskern.testing.assert_matches([1], [1]); crosskern.pytorch")
