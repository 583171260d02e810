"""The benchmarks have make targets of their own, so only this notices when one falls behind the package."""

from importlib import import_module

import pytest

from tests.support.models import ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py")))
def test_it_can_be_imported(name):
    assert import_module(f"benchmarks.{name}").__doc__
