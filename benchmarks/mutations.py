"""Plants faults in generated code, compiles it, and counts how often `crosskern debug` names the right layer.

Run it from the project's root, as `python -m benchmarks.mutations`. The truth comes from the planting: the step that
was changed, and its layers in the project's manifest. Whether a fault changes any value is found by running the sound
and the faulty build side by side, and comparing their whole memory after each step.
"""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.faults import FAULTS, InKernel, InPass, planted, product_layer, sites
from crosskern import network
from crosskern.compiler import compile_graph
from crosskern.debugging.dump import Dump
from crosskern.debugging.findings import FAULTS as BLAMES
from crosskern.debugging.session import Request, debug
from crosskern.errors import GeneratedCodeError
from crosskern.importers import convert
from crosskern.runners.process import Command
from crosskern.suites.model import select_model
from crosskern.suites.suite import read_suite
from crosskern.verification.run_options import RunOptions
from crosskern.verification.subjects.generated import GeneratedJob

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = ("digits_cnn", "digits_int8", "digits_qdq", "digits_binary")
TIMEOUT = 4.0
REQUIRED = 95  # percent


@dataclass(frozen=True)
class Outcome:
    is_live: bool  # it changes a value
    is_named: bool
    text: str


class Subject:
    """A copy of an example's largest case, with the layers that the model's own runtime gives for it."""

    def __init__(self, name, target, folder):
        self.name, self.target, self.folder = name, target, folder / name
        shutil.copytree(EXAMPLES / name, self.folder)
        suite = read_suite(self.folder)
        case = max(suite.cases, key=lambda case: case.files[0].stat().st_size)
        selection = select_model(suite)
        self.case, self.inputs = case.path.name, suite.inputs(case, selection.inputs)
        self.graph = convert(selection, {name: x.shape for name, x in zip(selection.inputs, self.inputs, strict=True)})
        self.files = compile_graph(self.graph, [target]).files
        self.steps = json.loads(self.files["manifest.json"])["targets"][target.name]["steps"]
        self.sound = self.diagnose("runtime", Dump(folder / "dump"), timeout=120)
        (folder / "dump" / self.case / "reference").rename(case.path / "layers")
        self.memory = list(self._memory())

    def diagnose(self, against="files", dump=None, timeout=TIMEOUT):
        job = GeneratedJob(self.name, self.folder, self.target, RunOptions(timeout=timeout))
        (diagnosis,) = debug(job, Request(against, [self.case], dump=dump))
        return diagnosis

    def attempt(self, fault, step):
        with planted(fault, self.files, self.target.name, step):
            changed = self._first_change()
            if changed is None:
                return Outcome(False, False, "changes no value")
            diagnosis = self.diagnose()
        step, culprit = changed if isinstance(fault, InKernel) else step, diagnosis.culprit
        if not culprit or diagnosis.verdict not in BLAMES:
            return Outcome(True, False, diagnosis.verdict)
        if isinstance(fault, InPass):
            is_named = culprit.name == product_layer(self.steps[step])
        else:
            is_named = culprit.step == step and culprit.name in [s["layer"] for s in self.steps[step]["sources"]]
        return Outcome(True, is_named, f"{diagnosis.verdict} in {culprit.name}, step {culprit.step}")

    def _memory(self):
        """After each step, every buffer of the runner. A crash ends it with None."""
        with network.build(self.graph, self.target).start(TIMEOUT) as runner:
            sizes = np.frombuffer(runner.request(Command.DESCRIBE), "<u8")[4:].tolist()
            runner.begin(*self.inputs)
            for step in range(runner.step_count):
                try:
                    runner.run_steps(step, step + 1)
                except GeneratedCodeError:
                    yield None
                    return
                yield [runner.read(buffer, 0, size) for buffer, size in enumerate(sizes)]

    def _first_change(self):
        return next((n for n, (a, b) in enumerate(zip(self.memory, self._memory(), strict=False)) if a != b), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=1, help="how many places each kind of fault is planted in")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for the kinds of fault")
    arguments, target = parser.parse_args(), network.one_target("x86-avx2")
    outcomes, by_model = [], Counter()
    with tempfile.TemporaryDirectory() as folder:
        subjects = [Subject(name, target, Path(folder)) for name in MODELS]
        blamed = [s.name for s in subjects if s.sound.exit_status or any(f.verdict in BLAMES for f in s.sound.layers)]
        for kind in filter(re.compile(arguments.only).search, FAULTS):
            places = [
                (subject, step) for subject in subjects for step in sites(FAULTS[kind], subject.files, target.name)
            ]
            assert places, f"there is no place for {kind}; the generated code has changed"
            for subject, step in random.Random(f"{arguments.seed} {kind}").sample(places, len(places))[
                : arguments.sites
            ]:
                outcomes.append(outcome := subject.attempt(FAULTS[kind], step))
                by_model[subject.name] += outcome.is_live
                mark = "named" if outcome.is_named else "MISSED" if outcome.is_live else "idle"
                print(f"{mark:7}{kind:40}{subject.name:14}step {step:<3}{outcome.text}", flush=True)
    live, named = sum(o.is_live for o in outcomes), sum(o.is_named for o in outcomes)
    print(f"\n{len(outcomes)} faults planted; {live} change a value ({dict(by_model)}).")
    print(f"debug names the right layer for {named}: {100 * named / max(live, 1):.1f}%.")
    print(f"Unmutated builds that it blames: {', '.join(blamed) or 'none'}.")
    return int(bool(blamed) or 100 * named < REQUIRED * live)


if __name__ == "__main__":
    sys.exit(main())
