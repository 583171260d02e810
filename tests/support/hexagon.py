"""The tests that take too long under qemu-hexagon to run every time."""

import os

import pytest


def slow_on_hexagon(target):
    if target.has_hvx and not os.environ.get("CROSSKERN_SLOW_TESTS"):
        pytest.skip("slow to emulate; `make test-hexagon` runs it")
