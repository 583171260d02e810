"""What takes too long to run every time. `make test-all` runs it."""

import os

import pytest

from crosskern.build.host import resolve_targets, runs_natively

SLOW_TESTS = bool(os.environ.get("CROSSKERN_SLOW_TESTS"))
slow = pytest.mark.skipif(not SLOW_TESTS, reason="slow; `make test-all` runs it")


def is_native(target):
    """Whether it is the one that `-t native` means."""
    return [target] == resolve_targets(["native"])


def slow_unless_native(target):
    if not (is_native(target) or SLOW_TESTS):
        pytest.skip("slow to repeat on every target; `make test-all` runs it")


def slow_when_emulated(target):
    if not (runs_natively(target) or SLOW_TESTS):
        pytest.skip("slow to emulate; `make test-all` runs it")


def slow_on_hexagon(target):
    if target.has_hvx:
        slow_when_emulated(target)
