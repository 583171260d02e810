"""ONNX's own tests: each passes through compiled C++ at its own tolerance, or is refused."""

import numpy as np
import pytest

from crosskern.build.host import resolve_targets
from tests.support.conformance import PYTORCH_SETS, imported, is_wrong, node_tests, outcomes, stored_tests
from tests.support.models import missing
from tests.support.slow import slow_when_emulated

SHARDS = 4


def assert_right_or_refused(cases, target):
    done = list(outcomes(cases, target))
    assert {outcome.case.name: outcome.fault for outcome in done if is_wrong(outcome)} == {}
    return sum(not outcome.fault for outcome in done)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_node_test_on_this_machine(shard):
    cases = node_tests()
    own = cases[len(cases) * shard // SHARDS : len(cases) * (shard + 1) // SHARDS]
    assert assert_right_or_refused(own, *resolve_targets(["native"])) > 0.8 * len(own)


def test_nine_in_ten_are_taken_and_no_data_is_bound():
    taken = [outcome for outcome in imported(node_tests()) if outcome.graph]
    assert len(taken) >= 0.91 * len(node_tests())
    folded = {o.case.name.split("_")[1] for o in taken if o.graph.bound and len(o.graph.bound) == len(o.graph.inputs)}
    assert folded <= {"blackmanwindow", "constantofshape", "hammingwindow", "hannwindow", "range"}  # they have no data


def test_a_sample_of_the_node_tests(target):
    if target.has_hvx:
        slow_when_emulated(target)
    cases, random = node_tests(), np.random.default_rng(list(target.name.encode()))
    sample = [cases[n] for n in sorted(random.choice(len(cases), 100, replace=False))]
    assert assert_right_or_refused(sample, target) > 80


def test_the_sets_from_pytorch():
    if not PYTORCH_SETS.is_dir():
        missing("ONNX's tests from PyTorch are missing; run `make setup`")
    cases = [case for name in ("converted", "operator") for case in stored_tests(PYTORCH_SETS / f"pytorch-{name}")]
    assert assert_right_or_refused(cases, *resolve_targets(["native"])) == len(cases) == 117
