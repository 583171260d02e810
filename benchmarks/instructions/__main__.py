"""Counts the AArch64 instructions of one inference under qemu, beside XNNPACK's and ONNX Runtime's.

A run over the whole corpus on the default core writes that table of the manual. The figures are counts, and not times.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

from benchmarks.instructions import sysroot
from benchmarks.instructions.counter import CORES, Count, Counter, require_qemu
from benchmarks.instructions.peers import Peers
from benchmarks.pages import fill, table
from crosskern.build.host import resolve_targets
from crosskern.compare.overrides import Overrides
from crosskern.compiler import compile_graph
from crosskern.errors import CrosskernError
from crosskern.ir.dtypes import Array
from crosskern.lowering.plan import Step
from crosskern.network import build_project
from crosskern.runners.process import Command, ProcessRunner
from crosskern.suites.model import select_model, tensors_of
from crosskern.suites.rules import Rules
from crosskern.suites.suite import read_suite
from crosskern.targets import Target
from crosskern.timing.bench import Subject, agreement, load_subject
from crosskern.verification.judgement import judge
from crosskern.verification.trial import toolchain
from tests.support.models import ROOT

TIMEOUT = 3600  # seconds for one emulated inference


@dataclass(frozen=True)
class Row:
    name: str
    ours: Count
    peers: dict[str, Count]
    is_right: bool

    @property
    def ratio(self) -> float:
        """The lowest count of a peer, over ours."""
        return min(count.instructions for count in self.peers.values()) / self.ours.instructions

    @property
    def cells(self) -> list[str]:
        if not self.peers:
            return [self.name, "", "", f"{self.ours.instructions:,}", ""]
        peer = min(self.peers, key=lambda name: self.peers[name].instructions)
        counts = (f"{count.instructions:,}" for count in (self.peers[peer], self.ours))
        return [self.name, peer, *counts, f"{self.ratio:.2f}"]


def count_steps(runner: ProcessRunner, counter: Counter, first: int, stop: int) -> Count:
    """Runs a range of steps once. The count includes the runner's few dozen instructions around the call."""
    runner.request(Command.TIME, first, stop, 1)
    return counter.last_interval(time.CLOCK_MONOTONIC)


def step_table(steps: Sequence[Step], counts: Sequence[Count]) -> str:
    total, rows = sum(count.instructions for count in counts), []
    for number, (step, count) in enumerate(zip(steps, counts, strict=True)):
        work, spent = step.multiply_accumulates, count.instructions
        operators = " ".join(dict.fromkeys(source.op for source in step.sources))
        result = f"{step.dtype.name}[{'x'.join(map(str, step.shape))}]"
        figures = f"{spent:,}", f"{spent / total:.1%}", f"{work:,}", f"{work / spent:.2f}"
        rows.append([number, operators, step.name, result, *figures, f"{count.dot_products + count.matrix_products:,}"])
    header = "Step", "Operators", "Kernel", "Output", "Instructions", "Share", "MACs", "MACs each", "Byte products"
    return table(header, rows)


def is_right(path: Path, subject: Subject, target: Target, outputs: Sequence[Array]) -> bool:
    """Compares outputs with those of a suite's first case, or with a lone model's reference runtime."""
    if not path.is_dir():
        return all(output.passed for output in agreement(outputs, subject))
    suite = read_suite(path)
    case, tensors = suite.cases[0], tensors_of(select_model(suite))
    rules = Rules(suite, tensors, target.name, Overrides())
    wanted, _ = rules.fitted(case, rules.inputs(case), suite.outputs(case, tensors.outputs), outputs)
    return judge(outputs, wanted, is_weak=False).passed


def measure(name: str, path: Path, target: Target, counter: Counter, peers: Peers | None, by_step: bool) -> Row:
    subject = load_subject(path, {}, {})
    project = compile_graph(subject.graph, [target], subject.options)
    with build_project(subject.graph, project).start(TIMEOUT, counter) as runner:
        runner.begin(*subject.arrays)
        ours, outputs = count_steps(runner, counter, 0, runner.step_count), runner.read_outputs()
        if by_step:
            runner.begin(*subject.arrays)
            idle = count_steps(runner, counter, 0, 0)
            counts = [count_steps(runner, counter, n, n + 1) - idle for n in range(runner.step_count)]
            print(f"\n{step_table(project.plans[0].steps, counts)}")
    row = Row(name, ours, peers.count(subject) if peers else {}, is_right(path, subject, target, outputs))
    sides = {"crosskern": ours} | row.peers
    figures = [f"{side} {count.instructions:,} {count.multiplier}".strip() for side, count in sides.items()]
    if row.peers:
        figures.append(f"ratio {row.ratio:.2f}")
    if not row.is_right:
        figures.append("WRONG OUTPUTS")
    print(f"{name}: {'; '.join(figures)}", flush=True)
    return row


def summary(rows: Sequence[Row]) -> str:
    if not (compared := [row for row in rows if row.peers]):
        return ""
    mean, lowest = geometric_mean(row.ratio for row in compared), min(compared, key=lambda row: row.ratio)
    return (
        f"\nOver {len(compared)} models, the geometric mean of the ratios is {mean:.2f}. "
        f"The lowest is {lowest.ratio:.2f}, for {lowest.name}.\n"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.instructions", description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of suites, of which onnx_* and tflite_* are counted")
    parser.add_argument("models", type=Path, nargs="*", help="more suites, or models, which get seeded inputs")
    parser.add_argument("--core", choices=CORES, default="a76", help="the Cortex core (default: %(default)s)")
    parser.add_argument("--only", metavar="PATTERN", default="", help="a regular expression for the models' names")
    parser.add_argument("--steps", action="store_true", help="also count each step of crosskern's code")
    parser.add_argument("--no-peers", action="store_true", help="count crosskern's code alone")
    return parser.parse_intermixed_args()


def main() -> None:
    arguments, qemu = parse_arguments(), require_qemu()
    core = CORES[arguments.core]
    (target,) = resolve_targets([core.target])
    paths = {path.name: path for kind in ("onnx", "tflite") for path in sorted(arguments.corpus.glob(f"{kind}_*"))}
    paths |= {str(path): path for path in arguments.models}
    if not (chosen := {name: path for name, path in paths.items() if re.search(arguments.only, name)}):
        sys.exit(f"there is no model to count; check --only, and that {arguments.corpus} has onnx_* or tflite_* suites")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        counter, peers = Counter(core, folder / "ours"), None
        if not arguments.no_peers:
            root = sysroot.fetch(ROOT / ".venv/aarch64")
            peers = stack.enter_context(closing(Peers(core, root, folder / "peers")))
        rows = [measure(name, path, target, counter, peers, arguments.steps) for name, path in chosen.items()]
    text = (
        f"The core: {core.title} in qemu {qemu}, with `{target.name}`. The peers: LiteRT "
        f"{metadata.version('ai-edge-litert')} and ONNX Runtime {metadata.version('onnxruntime')}.\n"
        f"The compiler: {toolchain(target)}.\n\n"
    )
    text += table(["Model", "Peer", "Its instructions", "Our instructions", "Ratio"], [row.cells for row in rows])
    print(f"\n{text}{summary(rows)}")
    if wrong := [row.name for row in rows if not row.is_right]:
        sys.exit(f"wrong outputs: {', '.join(wrong)}")
    if arguments.core == "a76" and not (arguments.only or arguments.models or arguments.no_peers):
        fill(ROOT / "docs/performance.md", {"instructions": text + summary(rows)})


if __name__ == "__main__":
    try:
        main()
    except CrosskernError as error:
        sys.exit(str(error))
