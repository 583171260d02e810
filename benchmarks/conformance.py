"""Runs ONNX's tests through compiled C++ on three targets, and writes the tables of docs/supported-operators.md."""

import re
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import onnx

from benchmarks.pages import fill, table
from crosskern.targets import TARGETS
from tests.support.conformance import PYTORCH_SETS, is_wrong, node_tests, outcomes, stored_tests
from tests.support.models import ROOT

PAGE = ROOT / "docs/supported-operators.md"
NAMES = "x86-avx2", "aarch64-neon", "armv7-neon"
SETS = "node", "pytorch-converted", "pytorch-operator"


def cases_of(kind):
    return node_tests() if kind == "node" else stored_tests(PYTORCH_SETS / kind)


def verdicts(name):
    """By set and test: free or bound if it passes, and otherwise refused, noise or wrong."""

    def verdict(outcome):
        if not outcome.fault:
            return "bound" if outcome.graph.bound else "free"
        return "wrong" if is_wrong(outcome) else "noise" if outcome.graph else "refused"

    return {kind: {o.case.name: verdict(o) for o in outcomes(cases_of(kind), TARGETS[name])} for kind in SETS}


def counts(words):
    return len(words), words.count("free"), words.count("free") + words.count("bound")


def operators():
    """The operator of each node test. An expanded test belongs to the one that it writes out."""
    plain = {case.name: case.model.graph.node for case in node_tests()}
    nodes = {name: plain.get(re.sub(r"_expanded(_ver\d+)?$", "", name), own) for name, own in plain.items()}
    return {name: own[-1].op_type for name, own in nodes.items()}


def tables(results):
    rows = []
    for name, sets in results.items():
        for kind, found in sets.items():
            total, free, passed = counts(words := list(found.values()))
            shares = (f"{count} ({100 * count / total:.1f}%)" for count in (free, passed))
            rows.append([f"`{name}`", kind, total, *shares, *map(words.count, ("refused", "noise", "wrong"))])
    summary = table(["Target", "Set", "Tests", "Pass unbound", "Pass with binding", "Refused", "Noise", "Wrong"], rows)
    grouped = defaultdict(list)
    for test, operator in operators().items():
        grouped[operator].append(results[NAMES[0]]["node"][test])
    rows = [[operator, *counts(words)] for operator, words in sorted(grouped.items())]
    return {
        "conformance": f"With onnx {onnx.__version__}:\n\n{summary}",
        "conformance_by_operator": table(["Operator", "Tests", "Pass unbound", "Pass with binding"], rows),
    }


def main():
    with ProcessPoolExecutor(2) as pool:
        results = dict(zip(NAMES, pool.map(verdicts, NAMES), strict=True))
    fill(PAGE, tables(results))
    print(tables(results)["conformance"])
    wrong = [f"{name}: {t}" for name, s in results.items() for kind in SETS for t, v in s[kind].items() if v == "wrong"]
    sys.exit("\n".join(wrong) or 0)


if __name__ == "__main__":
    main()
