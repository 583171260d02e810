"""Has Arm's `tosa_verif_run_tests` judge generated code on a seeded sample of generated tests, and prints the figures.

Run it from the project's root, as `python -m benchmarks.tosa`. Each positive test is one C++ build.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from junitparser import JUnitXml

from tests.support.tosa_generator import generate

MODULE = "crosskern.compat.tosa"


def judge(tests: list[Path], folder: Path, target: str, jobs: int) -> dict[Path, str]:
    """What is wrong with each test; nothing if it passed."""
    listing, report = folder / "tests.txt", folder / "results.xml"
    listing.write_text("\n".join(map(str, tests)))
    command = [sys.executable, "-u", "-m", "tosa_tools.runner.tosa_verif_run_tests", "--no-color", "-j", str(jobs)]
    command += ["-T", str(listing), "--xunit-file", str(report)]
    subprocess.run([*command, "--sut-module", MODULE, "--sut-module-args", f"{MODULE}:{target}"], check=True)
    (suite,) = (suite for suite in JUnitXml.fromfile(str(report)) if suite.name == MODULE)
    return {Path(case.name): " ".join(r.text or r.message or "skipped" for r in case.result) for case in suite}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-t", "--target", default="native")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("--per-operator", type=int, default=8, help="at most so many tests of each kind")
    parser.add_argument("--operators", default=".*", help="a regular expression for their names, in lower case")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    lines, has_failed = [], False
    for kind in ("positive", "negative"):
        with tempfile.TemporaryDirectory(prefix="crosskern-") as temporary:
            tests = generate(Path(temporary), options.per_operator, kind, options.operators, options.seed)
            faults = judge(tests, Path(temporary), options.target, options.jobs)
        failed = {test.name: fault for test in tests if (fault := faults.get(test, "no result"))}
        lines.append(f"{kind}: {len(tests) - len(failed)} of {len(tests)} pass on {options.target}")
        lines += [f"  {name}: {' '.join(fault.split())[:300]}" for name, fault in failed.items()]
        has_failed |= bool(failed)
    print(*lines, sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
