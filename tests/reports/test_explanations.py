"""Whatever `debug` finds, it says it in whole sentences."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from crosskern.compare import Tolerance, compare
from crosskern.debugging.findings import Diagnosis, Flip, LayerFinding
from crosskern.reports.debugging import explanation, show_diagnosis

CAUSES = ["wrong kernel", "crashed", "boundary flip", "drift", "undecided", "reference differs"]
WITHOUT_LAYER = ["agrees", "expected differs", "wrong kernel", "crashed", "drift"]


def layer(name, verdict, **fields):
    return LayerFinding(name, "Conv", name, 3, "dot", verdict, True, max_error=0.5, percent_incorrect=1, **fields)


def diagnosis(verdict, culprit, other):
    wrong = (compare(np.float32([1]), np.float32([2]), Tolerance(), "y"),)
    layers = tuple(filter(None, (other, culprit)))
    non_finite = other if other.non_finite else None
    return Diagnosis("net", "one", "generic", "", False, "NumPy", verdict, culprit, non_finite, layers, wrong, False)


@pytest.mark.parametrize(("verdict", "has_layer"), [*product(CAUSES, [True]), *product(WITHOUT_LAYER, [False])])
def test_every_line_is_a_sentence_and_the_conclusion_is_last(verdict, has_layer, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    flips = {"flips": (Flip((0,), 1, 2, 1.4999, 1.5),), "flip_count": 1} if verdict == "boundary flip" else {}
    culprit = layer("b" * 400, verdict, fused_with=("c" * 400,), rerun_max_error=1, **flips) if has_layer else None
    for other, non_finite in product(["agrees", "unchecked", "drift", "wrong kernel"], [0, 2]):
        found = diagnosis(verdict, culprit, layer("a" * 400, other, non_finite=non_finite))
        assert all(re.fullmatch(r" *[A-Z][^\n]+[.:]", line) for line in explanation(found))
        show_diagnosis(found)
        shown = capsys.readouterr().out.splitlines()
        assert max(map(len, shown)) <= 80 and shown[-1].startswith("FAILED: ")


def test_wrong_expected_outputs_beside_a_layer_that_drifts():
    found = diagnosis("expected differs", None, layer("a", "drift"))
    assert explanation(found) == [
        "The suite's expected values differ from the reference.",
        "The first layer that diverges is 'a' (Conv).",
        "No layer is at fault.",
        "Check the expected values and the tolerance of 'y'.",
    ]


def test_layers_that_were_not_compared_are_not_said_to_agree():
    found = replace(diagnosis("agrees", None, layer("a", "unchecked")), case_passed=True)
    assert explanation(found) == [
        "Every layer that was compared agrees with the reference.",
        "The reference has no values for 1 layer, which could not be compared.",
    ]


def test_the_middle_of_a_wide_bound_is_not_given_as_the_value():
    flips = Flip((0,), 14, 13, 13.7132621, 14), Flip((1,), 2, 1, 1.499999, 1.5)
    culprit = layer("b", "boundary flip", flips=flips, flip_count=2)
    assert explanation(diagnosis("boundary flip", culprit, layer("a", "agrees")))[-2:] == [
        "  At [0] it gives 14 instead of 13. The error bound there is wide, and allows both.",
        "  At [1], 1.499999 is 1e-06 from the boundary 1.5, and becomes 2 instead of 1.",
    ]
