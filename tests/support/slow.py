"""The tests that take too long under qemu to run every time."""

import os

import pytest

from crosskern.build.host import runs_natively


def slow_when_emulated(target):
    if not (runs_natively(target) or os.environ.get("CROSSKERN_SLOW_TESTS")):
        pytest.skip("slow to emulate; `make test-all` runs it")


def slow_on_hexagon(target):
    if target.has_hvx:
        slow_when_emulated(target)
