"""The counter of `make bench-arm`. Its peers need a download, so the benchmark checks them itself as it starts."""

import re
import sys
import time

import pytest

from benchmarks.instructions.__main__ import Row, main, summary
from benchmarks.instructions.counter import CORES, Count, Counter, require_qemu
from crosskern.build.host import compiler, is_installed
from crosskern.targets import TARGETS
from tests.support.models import doubling_suite, missing, run

TARGET = TARGETS["aarch64-dotprod"]
LOOP = """
    .arch armv8.6-a+dotprod+i8mm
    .global _start
_start:
    sub sp, sp, 16
    mov x1, sp
    mov x8, 113  // clock_gettime
    mov x0, 1
    svc 0
    mov x2, 1000
1:  sdot v0.4s, v1.16b, v2.16b
    udot v0.4s, v1.16b, v2.4b[3]
    smmla v0.4s, v1.16b, v2.16b
    mla v0.4s, v1.4s, v2.4s
    tbz x2, 0, 2f
    nop  // in every other round
2:  subs x2, x2, 1
    b.ne 1b
    mov x0, 0  // another clock, which must not end the interval
    svc 0
    mov x0, 1
    svc 0
    mov x8, 93  // exit
    svc 0
"""


@pytest.fixture
def _tools():
    if not is_installed(TARGET):
        missing("the toolchain of aarch64-dotprod is missing; run `make setup`")
    try:
        require_qemu()
    except SystemExit as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("_tools")
def test_a_loop_is_counted_exactly(tmp_path):
    (source := tmp_path / "loop.s").write_text(LOOP)
    run(*compiler(TARGET).command, "-nostdlib", "-static", source, "-o", tmp_path / "loop")
    counter = Counter(CORES["a710"], tmp_path / "a, b")  # a comma separates qemu's options
    run(*counter.launcher, tmp_path / "loop")
    assert counter.last_interval(time.CLOCK_MONOTONIC) == Count(1 + 7 * 1000 + 500 + 4, 2000, 1000)


@pytest.mark.usefixtures("_tools")
def test_steps_add_up_and_a_wrong_output_fails_the_run(tmp_path, monkeypatch, capsys):
    doubling_suite(tmp_path / "onnx_right")
    doubling_suite(tmp_path / "onnx_wrong", error=1.0)
    monkeypatch.setattr(sys, "argv", ["instructions", str(tmp_path), "--no-peers", "--steps"])
    with pytest.raises(SystemExit, match=r"^wrong outputs: onnx_wrong$"):
        main()
    text = capsys.readouterr().out.replace(",", "")
    step, whole = (int(re.search(pattern, text)[1]) for pattern in (r"(\d+) \| 100.0%", r"onnx_right: crosskern (\d+)"))
    assert 0 < step < whole < step + 200


def test_a_ratio_is_to_the_peer_with_the_lowest_count():
    def row(name, ours, **peers):
        return Row(name, Count(ours, 0, 0), {peer: Count(n, 0, 0) for peer, n in peers.items()}, is_right=True)

    rows = [row("a", 1000, x=9000, y=8000), row("b", 1000, x=500, y=700), row("alone", 1)]
    assert rows[0].cells == ["a", "y", "8,000", "1,000", "8.00"]
    assert "Over 2 models, the geometric mean of the ratios is 2.00. The lowest is 0.50, for b." in summary(rows)
