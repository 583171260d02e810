"""What passes when the user gives no tolerance, and what a given one still means."""

import json

import numpy as np
import pytest

from crosskern import verify
from crosskern.compare.overrides import overrides
from crosskern.compare.standalone import compare_nested
from tests.support.junit import properties, read_junit
from tests.support.models import crosskern, doubling_suite, node, save_case, save_onnx

PLAIN = {"atol": 1e-4, "max_incorrect_percent": 0.1}
RANDOM = np.random.default_rng(0)
FRAMES = RANDOM.standard_normal((1500, 1500), "float32")
SCORES = np.exp(3 * RANDOM.standard_normal(8400, "float32")) / 4e4
CODES = RANDOM.integers(-100, 100, 4000).astype("int8")
TOKENS = RANDOM.integers(0, 50000, 2048)


def judged(actual, expected, **given):
    (comparison,) = compare_nested(actual, expected, overrides(**given), None).comparisons
    return comparison


def changed(array, where, by=0, to=None):
    result = array.copy()
    result[where] = result[where] + by if to is None else to
    return result


_SCATTERED = tuple(RANDOM.integers(0, 1500, (2, 400)))
_NEAR, _PATTERN = "only near misses", "no pattern"
WRONG = {
    "the top class zeroed": (changed(SCORES, SCORES.argmax(), to=0), SCORES, _NEAR),
    "five detections lost": (changed(SCORES, SCORES.argsort()[-5:], to=0), SCORES, _NEAR),
    "wild values": (changed(FRAMES, _SCATTERED, to=1e6), FRAMES, _NEAR),
    "a token off by one": (changed(TOKENS, 77, 1), TOKENS, _NEAR),
    "a code off by two": (changed(CODES, 77, 2), CODES, _NEAR),
    "a flag": (changed(CODES > 0, (CODES > 0).argmax(), to=False), CODES > 0, _NEAR),
    "a column": (changed(FRAMES, (slice(None), 9), 7e-4), FRAMES, _PATTERN),
    "the last frame": (changed(FRAMES, -1, 7e-4), FRAMES, _PATTERN),
    "a block": (changed(FRAMES, np.s_[40:48, 16:32], 7e-4), FRAMES, _PATTERN),
    "a tail of codes": (changed(CODES, np.s_[-3:], 1), CODES, _PATTERN),
    "small values with the wrong sign": (FRAMES[:9] * -1e-6, FRAMES[:9] * 1e-6, "too many values"),
    "small values beside an infinity": (np.float32([np.inf, -1e-6]), np.float32([np.inf, 1e-6]), "too many values"),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_outputs_fail_unless_the_plain_rule_is_asked_for(name):
    actual, expected, rule = WRONG[name]
    comparison = judged(actual, expected)
    assert not comparison.passed and rule in comparison.rule
    assert judged(actual, expected, **PLAIN).passed


@pytest.mark.parametrize(
    ("actual", "expected", "rule"),
    [
        (changed(FRAMES, _SCATTERED, 7e-4), FRAMES, "scattered near misses of the default"),
        (changed(CODES, [5, 900, 3000], 1), CODES, "scattered near misses"),
        (FRAMES[:9] * np.float32(1.00005e-30), FRAMES[:9] * np.float32(1e-30), "every value"),
        (np.float32([5e-5, 0]), np.float32([0, 0]), "every value"),
        (np.float32([1e-6]), 1 - np.float32([1 - 1.04e-6]), "every value"),  # as a runtime's sigmoid gives it
    ],
)
def test_rounding_passes(actual, expected, rule):
    comparison = judged(actual, expected)
    assert comparison.passed and rule in comparison.rule


def test_each_default_holds_until_it_is_replaced():
    wild, small = WRONG["wild values"][:2], WRONG["small values with the wrong sign"][:2]
    assert not judged(*wild, atol=0.5).passed and judged(*wild, max_incorrect_percent=0.1).passed
    assert not judged(*small, max_incorrect_percent=0.1).passed and judged(*small, atol=1e-4).passed
    assert judged(changed(FRAMES, (3, 4), 4), FRAMES, atol=0.5).passed  # a near miss of that tolerance
    assert not judged(*wild, method="ulp").passed and judged(*wild, method="ulp", max_incorrect_percent=0.1).passed
    for by, passes in ((3, True), (4, False)):
        assert judged(changed(CODES, 7, by), CODES, max_steps=2).passed == passes


@pytest.mark.parametrize(
    ("last", "dtype", "step", "passes"),
    [("Identity", "uint8", 1, True), ("DequantizeLinear", "float32", 0.5, True), ("Cast", "uint8", 1, False)],
)
def test_only_a_quantised_output_may_be_a_step_off(last, dtype, step, passes, tmp_path):
    x = (CODES.astype("float32") + 100) / 2
    layers = {
        "Identity": node("Identity", ["codes"], ["y"]),
        "DequantizeLinear": node("DequantizeLinear", ["codes", "scale"], ["y"]),
        "Cast": node("Cast", ["twice"], ["y"], to=2),  # labels
    }
    nodes = [node("QuantizeLinear", ["x", "scale"], ["codes"]), node("Add", ["x", "x"], ["twice"]), layers[last]]
    save_onnx(tmp_path / "model.onnx", nodes, {"x": x}, ["y"], {"scale": np.float32(0.5)})
    for case, steps in (("one", 1), ("two", 2)):
        save_case(tmp_path / case, [x], [changed((2 * x * step).astype(dtype), 77, steps * step)])
    assert [result.passed for result in verify(tmp_path, "generic")] == [passes, False]


@pytest.mark.parametrize("method", ["close", "ulp", "cosine", "exact", "single-benchmark"])
def test_no_advice_would_pass_a_constant(method):
    """Each is tried against constants on a fine grid."""
    random, advised = np.random.default_rng(1), 0
    for spread in np.geomspace(1e-3, 3, 12):
        expected = (5 + random.uniform(-1, 1, 50)).astype("float32")
        actual = (expected + random.uniform(-spread, spread, 50)).astype("float32")
        if advice := judged(actual, expected, method=method).would_pass:
            settings, advised = {"method": method} | advice, advised + 1
            assert judged(actual, expected, **settings).passed
            for constant in np.linspace(4, 6, 21, dtype="float32"):
                assert not judged(np.full_like(expected, constant), expected, **settings).passed, (spread, advice)
    assert 0 < advised < 12


def test_every_report_has_the_rule(tmp_path):
    rule, reports = "too many values are outside the default tolerance", tmp_path / "reports"
    options = [f"--{kind}={reports}/results.{kind}" for kind in ("json", "junit", "html")]
    assert f"rule: {rule}" in crosskern("verify", doubling_suite(tmp_path / "suite", error=0.1), *options, status=1)
    assert json.loads((reports / "results.json").read_text())["results"][0]["outputs"][0]["rule"] == rule
    (suite,) = read_junit((reports / "results.junit").read_bytes())
    assert properties(suite)["case0.y.rule"] == rule
    assert rule in (reports / "results.html").read_text()
