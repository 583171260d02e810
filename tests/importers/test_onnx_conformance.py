"""ONNX's own tests. Those in onnx_passing.txt pass through compiled C++, and all the others are refused."""

import numpy as np
import pytest

from crosskern.build.host import resolve_targets
from tests.support.conformance import PYTORCH_SETS, is_wrong, node_tests, outcomes, read_passing, stored_tests
from tests.support.models import missing
from tests.support.slow import slow_on_hexagon

SHARDS = 4
WITHOUT_DATA = {"blackmanwindow", "constantofshape", "hammingwindow", "hannwindow", "melweightmatrix", "range"}
ADVICE = "if that is intended, run `make conformance-list`"


def assert_as_listed(cases, target):
    done, listed = list(outcomes(cases, target)), read_passing()
    assert {o.case.name: o.fault for o in done if is_wrong(o)} == {}
    assert {o.case.name: o.fault for o in done if not o.graph and o.case.name in listed} == {}, f"refused; {ADVICE}"
    assert [o.case.name for o in done if o.graph and o.case.name not in listed] == [], f"newly passing; {ADVICE}"
    return done


def test_every_listed_test_exists():
    assert read_passing() - {case.name for case in node_tests()} == set()


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_node_test_on_this_machine(shard):
    """Binding every input would fold a test into a constant, so only operators that take no data may do that."""
    cases = node_tests()
    own = cases[len(cases) * shard // SHARDS : len(cases) * (shard + 1) // SHARDS]
    taken = [outcome for outcome in assert_as_listed(own, *resolve_targets(["native"])) if outcome.graph]
    folded = {o.case.name.split("_")[1] for o in taken if o.graph.bound and len(o.graph.bound) == len(o.graph.inputs)}
    assert folded <= WITHOUT_DATA


def test_a_sample_of_the_node_tests(target):
    slow_on_hexagon(target)
    cases, random = node_tests(), np.random.default_rng(list(target.name.encode()))
    assert_as_listed([cases[n] for n in sorted(random.choice(len(cases), 100, replace=False))], target)


def test_the_sets_from_pytorch():
    if not PYTORCH_SETS.is_dir():
        missing("ONNX's tests from PyTorch are missing; run `make setup`")
    cases = [case for name in ("converted", "operator") for case in stored_tests(PYTORCH_SETS / f"pytorch-{name}")]
    done = list(outcomes(cases, *resolve_targets(["native"])))
    assert {outcome.case.name: outcome.fault for outcome in done if outcome.fault} == {}
    assert len(done) == 117
