"""Counts how often the default verdict fails right code and passes faulty code, beside two simpler rules.

Run it from the project's root, as `python -m benchmarks.verdicts CORPUS`. The truth comes from the planting. A fault
counts if it changes any bit of any output of its suite, however little, and it is caught if any case fails.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from rich.progress import track

from benchmarks.faults import FAULTS, InWeights, planted, sites
from benchmarks.output_faults import OUTPUT_FAULTS
from benchmarks.pages import fill, table
from crosskern import network
from crosskern.build.host import resolve_targets
from crosskern.compare.overrides import ToleranceTable
from crosskern.compiler import compile_graph
from crosskern.runners.process import ProcessRunner
from crosskern.suites.suite import find_suites, read_suite
from crosskern.verification.run_options import RunOptions
from crosskern.verification.subjects.generated import GeneratedJob, ModelChecker
from crosskern.verification.trial import Trial
from tests.support.models import ROOT
from tests.support.sensitive_models import long_product, quantise, small_outputs, token_ids

FAULTY_TARGET = "x86-avx2"  # the faults are patterns in its code
SLIGHT = 1e-4  # of an output's largest value: a smaller change is within the tolerance that the default aims at
REQUIRED = 99  # percent of the other faults
RULES = ("crosskern's default", "`numpy.allclose`", "The plain 0.1% rule")


@dataclass(frozen=True)
class Outcome:
    suite: str
    group: str  # where the fault is; empty for right code
    what: str
    passes: tuple  # by each of the `RULES`
    change: float = 0.0  # the most that the fault moves an output, as a share of that output's largest value

    @property
    def is_slight(self):
        return self.change < SLIGHT

    @property
    def is_misjudged(self):
        return self.passes[0] == bool(self.group)


class NotRun(Exception):
    pass


def plain_rule(actual, expected):
    limit = 1e-4 if expected.dtype.kind == "f" else 0
    is_right = np.isclose(actual, expected, limit, limit, equal_nan=True)
    return bool((~is_right).mean() < 1e-3 and np.isfinite(actual[np.isfinite(expected)]).all())


def verified(checker, suite):
    """For each case: whether each rule passes it, and its outputs, which are None after a crash or a hang."""
    attempt, seen, found = Trial._attempt, [], []

    def watched(*arguments):
        seen.append(attempt(*arguments))
        return seen[-1]

    with patch.object(Trial, "_attempt", watched):
        for case in suite.cases:
            seen.clear()
            if (result := checker.check(case)).outcome == "error" or result.stage not in ("run", "compare"):
                raise NotRun(f"{suite.folder}: {result.message}")
            pairs = list(zip(seen[0], checker.trial.read(case)[1], strict=True)) if seen else []
            others = (bool(seen) and all(rule(*pair) for pair in pairs) for rule in (np.allclose, plain_rule))
            found.append(((result.passed, *others), seen[0] if seen else None))
    checker.stop()
    return found


def with_defaults(folder):
    """The suite, without any tolerance that its suite.toml gives."""
    suite = read_suite(folder)
    return replace(suite, settings=suite.settings.model_copy(update={"tolerance": ToleranceTable()}))


def open_checker(suite, target, timeout=600):
    return ModelChecker(
        GeneratedJob(suite.folder.name, suite.folder, target, RunOptions(timeout=timeout)), suite, target
    )


def right_code(folder, target):
    suite = with_defaults(folder)
    found = zip(suite.cases, verified(open_checker(suite, target), suite), strict=True)
    return [Outcome(folder.name, "", f"{case.path.name} on {target.name}", passes) for case, (passes, _) in found]


def in_outputs(fault):
    """It changes the first output of every run, that of a run in stretches too."""
    read = ProcessRunner._outputs_after

    def faulty(*arguments):
        outputs = read(*arguments)
        fault(outputs[0])
        return outputs

    return patch.object(ProcessRunner, "_outputs_after", faulty)


def largest_change(sound, faulty):
    """None if no bit differs."""
    if any(outputs is None for outputs in faulty):
        return np.inf
    pairs = [pair for a, b in zip(sound, faulty, strict=True) for pair in zip(a, b, strict=True)]
    with np.errstate(all="ignore"):
        changes = [
            np.abs(b - a.astype(float)).max() / np.abs(a.astype(float)).max() for a, b in pairs if (a != b).any()
        ]
    return float(np.max(changes)) if changes else None


def faulty_code(folder, count, seed):
    suite, target = with_defaults(folder), network.one_target(FAULTY_TARGET)
    checker = open_checker(suite, target)
    sound = [outputs for _, outputs in verified(checker, suite)]
    graph = checker.prepare(suite.cases[0])[0].graph
    files = compile_graph(graph, [target], suite.settings.options()).files

    def tried(group, what, planting, checker):
        try:
            with planting:
                verdicts, outputs = zip(*verified(checker, suite), strict=True)
        except NotRun:  # catching code that does not compile would be no merit
            return []
        if (change := largest_change(sound, outputs)) is None:
            return []
        return [Outcome(folder.name, group, what, tuple(map(all, zip(*verdicts, strict=True))), change)]

    outcomes = [x for kind, fault in OUTPUT_FAULTS.items() for x in tried("outputs", kind, in_outputs(fault), checker)]
    draw, planted_here = random.Random(f"{seed} {folder.name}"), 0
    for kind in draw.sample(list(FAULTS), len(FAULTS)):
        if planted_here < count and (steps := sites(fault := FAULTS[kind], files, target.name)):
            planted_here, step = planted_here + 1, draw.choice(steps)
            group = "weights" if isinstance(fault, InWeights) else "kernels"
            planting = planted(fault, files, target.name, step)
            outcomes += tried(group, f"{kind} in step {step}", planting, open_checker(suite, target, timeout=5))
    return outcomes


def recorded_suites(corpus, folder):
    """The two quantised networks, and three small models for the faults that the corpus has no place for."""
    from huggingface_hub import hf_hub_download

    detector = corpus / "onnx_fastestdet"
    pictures = [[np.load(path)] for path in sorted(detector.glob("*/input_0.npy"))]
    shutil.copyfile(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), folder / "minilm_int8.onnx"
    )
    quantise(detector / "model.onnx", folder / "fastestdet_int8.onnx", pictures)
    for make in (long_product, small_outputs, token_ids):
        make(folder / f"{make.__name__}.onnx")
    for model in sorted(folder.glob("*.onnx")):
        subprocess.run([sys.executable, "-m", "crosskern", "record", model, "-o", model.with_suffix("")], check=True)
        yield model.with_suffix("")


def report(right, faulty):
    def share(outcomes, rule, is_wrong):
        count = sum(outcome.passes[rule] == is_wrong for outcome in outcomes)
        return f"{count} ({100 * count / max(len(outcomes), 1):.1f}%)"

    groups = {
        f"Faults in {group} that pass": [x for x in faulty if x.group == group]
        for group in ("kernels", "weights", "outputs")
    }
    totals = {
        "All faults that pass": faulty,
        "The same, without the slight ones": [x for x in faulty if not x.is_slight],
    }
    rows = [["Cases of right code that fail", len(right), *(share(right, rule, False) for rule in range(len(RULES)))]]
    for title, outcomes in (groups | totals).items():
        rows.append([title, len(outcomes), *(share(outcomes, rule, True) for rule in range(len(RULES)))])
    return table(["", "Of", *RULES], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("--faults", type=int, default=8, help="how many are planted in each suite's code")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(arguments.jobs) as pool:
        suites = [*recorded_suites(arguments.corpus, Path(folder)), *find_suites([arguments.corpus])]
        jobs = [pool.submit(faulty_code, suite, arguments.faults, arguments.seed) for suite in suites]
        jobs += [pool.submit(right_code, suite, target) for target in resolve_targets(["all"]) for suite in suites]
        outcomes = []
        for job in track(jobs, "Verifying"):
            outcomes += job.result()
            for x in (x for x in job.result() if x.is_misjudged):
                change = f"; the change is {x.change:.2g} of the largest value" if x.group else ""
                print(f"{'MISSED' if x.group else 'FALSE ALARM'} {x.suite}: {x.what}{change}", flush=True)
    right, faulty = [x for x in outcomes if not x.group], [x for x in outcomes if x.group]
    counted = [x for x in faulty if not x.is_slight]
    alarms, missed = ([x for x in group if x.is_misjudged] for group in (right, counted))
    print(text := report(right, faulty))
    fill(ROOT / "docs/tolerances.md", {"rates": text})
    return int(bool(alarms) or 100 * len(missed) > (100 - REQUIRED) * len(counted))


if __name__ == "__main__":
    sys.exit(main())
