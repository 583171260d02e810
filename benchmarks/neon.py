"""Has llvm-mca estimate the hot NEON loops, and writes that table of the manual. Nothing is run or timed."""

import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks.pages import fill, table
from crosskern.targets import TARGETS
from tests.support.inner_loops import inner_loops, spills, work
from tests.support.models import ROOT

CORES = "cortex-a53", "cortex-a72"


def estimate(lines, core, figure):
    command = "llvm-mca", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"
    report = subprocess.run(command, input="\n".join(lines), check=True, capture_output=True, text=True).stdout
    return float(re.search(rf"{figure}:\s+(\S+)", report)[1])


def row(name, loop):
    cycles = [estimate(loop, core, "Total Cycles") / 100 for core in CORES]
    least = [estimate(work(loop), core, "Block RThroughput") for core in CORES]
    shares = (f"{own:.0f} ({peak / own:.0%})" for own, peak in zip(cycles, least, strict=True))
    return name, len(loop), len(work(loop)), len(spills(loop)), *shares


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(*item) for item in inner_loops(TARGETS["aarch64-neon"], Path(folder)).items()]
    text = table(["Layer", "Instructions", "Multiplies", "Spills", "Cortex-A53", "Cortex-A72"], rows)
    fill(ROOT / "docs/performance.md", {"neon": text})
    print(text)


if __name__ == "__main__":
    main()
