"""`record` derives tolerances and ties that pass right code, and still fail a small fault."""

import re
import shutil
import sys

import numpy as np
import pytest

from crosskern import verify
from crosskern.errors import InputError
from crosskern.network import one_target
from crosskern.runners.process import ProcessRunner
from crosskern.sensitivity import probe
from crosskern.suites.ties import TIES
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.validation import read_toml
from tests.support import planted
from tests.support.models import crosskern, node, run, save_onnx
from tests.support.recording import command, contents
from tests.support.sensitive_models import long_product, quantise, small_outputs, tied_convolutions, tied_layers
from tests.support.tflite_models import Op, Tensor, fixed, given, serialise

PLAIN = {"atol": 1e-4, "max_incorrect_percent": 0.1}
_OPTIONS = "--range=-1:1", "--cases=2"
PUT_BACK = "put back as the reference has them"


def recorded(model, *options):
    command("record", model, "-o", suite := model.with_suffix(""), *options)
    return suite


def with_model(suite, model):
    """Another model is held to the recorded outputs."""
    (suite / "suite.toml").write_text(f'model = "../{model.name}"\n')
    return suite


def verdicts(results):
    return {result.outcome for result in results}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return recorded(tied_layers(tmp_path_factory.mktemp("tied") / "tied.onnx"), *_OPTIONS)


@pytest.fixture
def tied(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tied")


def test_a_long_product_gets_the_tolerance_that_its_rounding_needs(tmp_path):
    suite = recorded(long_product(tmp_path / "long.onnx"))
    (results,) = {result.outputs[0].rule for result in verify(suite, strict=True) if result.passed}
    assert results == "every value is within the recorded tolerance" and verify(suite, ["native", "generic"])
    assert not verify(suite, "generic", **PLAIN)
    (table,) = read_toml(suite / TOLERANCES)["outputs"]
    assert table["atol"] < 1e-4 * np.load(suite / "case0/output_0.npy").std()


def test_the_file_is_the_users_to_edit(tmp_path):
    suite = recorded(model := long_product(tmp_path / "long.onnx"), "--cases", 1)
    edited = re.sub(r"atol = .*", "atol = 1e-9", (suite / TOLERANCES).read_text())
    (suite / TOLERANCES).write_text(edited)
    assert verify(suite, "generic")[0].outputs[0].tolerance.atol == 1e-9
    assert verify(suite, "generic", atol=7)[0].outputs[0].tolerance.atol == 7
    assert verify(suite, "generic", rtol=7)[0].outputs[0].tolerance.atol == 1e-4
    assert ".replaced-1" in command("record", model, "-o", suite, "--cases", 1)
    assert (suite / ".replaced-1" / TOLERANCES).read_text() == edited
    (suite / TOLERANCES).write_text(edited.replace("atol", "atoll"))
    assert "did you mean 'atol'" in verify(suite, "generic")[0].message


def test_cases_of_different_scales_get_their_own(tmp_path):
    scales = np.float32([1, 1, 1, 1, 1e-3, 1e7]).reshape(-1, 1, 1)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).uniform(-1, 1, (6, 8, 32)).astype("float32") * scales)
    suite = recorded(small_outputs(tmp_path / "small.onnx"), tmp_path / "x.npy")
    assert verify(suite, strict=True)
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    negated = {"w": -1e-6 * np.random.default_rng(0).standard_normal((32, 64)).astype("float32")}
    with_model(suite, save_onnx(tmp_path / "negated.onnx", nodes, {"x": (8, 32)}, ["y"], negated))
    assert verdicts(verify(suite)) == {"failed"}


def test_flips_are_put_back_on_every_target(target, tmp_path):
    """Hexagon computes the tied codes straight into their padded tensor."""
    results = verify(recorded(tied_convolutions(tmp_path / "padded.onnx"), *_OPTIONS), target.name, strict=True)
    assert results and all(result.flips for result in results)


@pytest.mark.parametrize("switches", [{"fuse_qdq": False}, {"threads": 2}, {"optimize": "size"}])
def test_flips_are_put_back_under_each_switch(tied, switches):
    assert verify(tied, **switches)


def test_a_given_tolerance_is_for_the_ordinary_run(tied):
    assert verdicts(verify(tied, **PLAIN)) == verdicts(verify(tied, rtol=1e-4)) == {"failed"}
    assert verify(tied, max_incorrect_percent=0)
    assert verify(tied, max_error=9) and not verify(tied, max_error=1e-3)


def test_a_fault_that_flips_could_hide_fails(tied, tmp_path):
    flips = read_toml(tied / TOLERANCES)["outputs"][0]["after_flips"]["max_error"]
    results = verify(with_model(tied, tied_layers(tmp_path / "changed.onnx", change=1)))
    assert verdicts(results) == {"failed"}
    assert max(result.outputs[0].max_error for result in results) < flips


def test_a_faulty_kernel_fails(tied, monkeypatch):
    planted.plant(monkeypatch, "return;")
    assert verdicts(verify(tied)) == {"failed"}


def test_a_fault_that_only_a_whole_run_has_fails(tied, monkeypatch):
    whole = ProcessRunner.run
    monkeypatch.setattr(ProcessRunner, "run", lambda *arguments: [y + 9 for y in whole(*arguments)])
    assert all("differ between a whole run" in result.message and not result.passed for result in verify(tied))


def test_the_importer_has_no_say_in_the_tolerance(tmp_path, monkeypatch):
    """Here it reads one weight wrongly, both for `record` and for `verify`."""
    wrong = tied_layers(tmp_path / "wrong.onnx", change=50)
    convert = probe.convert_with_tensors

    def misread(selection, pins):
        from crosskern.importers import read_model, select

        return convert(select(read_model(wrong)), pins)

    monkeypatch.setattr(probe, "convert_with_tensors", misread)
    suite = recorded(tied_layers(tmp_path / "right.onnx"), *_OPTIONS)
    assert read_toml(suite / TOLERANCES)["outputs"][0]["atol"] < 2e-4
    assert verdicts(verify(with_model(suite, wrong))) == {"failed"}


def test_code_that_cannot_be_stepped_gets_the_looser_tolerance_and_a_warning(tied, tmp_path):
    for name, model, outcome in (
        ("a", tied / "tied.onnx", "passed"),
        ("b", tied_layers(tmp_path / "b.onnx", 99), "failed"),
    ):
        crosskern("generate", model, "-o", tmp_path / name, "--name", "net", "-t", "native")
        crosskern("build", tmp_path / name)
        results = verify(tied, library=tmp_path / name / "build" / one_target("native").name / "libnet.so")
        assert verdicts(results) == {outcome}
        assert all("allows for flips" in result.outputs[0].rule for result in results)
        assert all(result.warnings[0].startswith("loose: ") for result in results if result.passed)
    assert verify(tied, "onnxruntime", runner_options={"onnxruntime": {"optimization": "all"}})


def test_ties_need_no_runtime_and_go_into_exports(tied, tmp_path):
    without = "import sys, crosskern; sys.modules['onnxruntime'] = None; assert crosskern.verify('tied', strict=True)"
    run(sys.executable, "-c", without, cwd=tmp_path)
    assert PUT_BACK in crosskern("verify", tied)
    crosskern("verify", tied, "--export", tmp_path / "export")
    shutil.rmtree(tied)
    assert all(PUT_BACK in result.outputs[0].rule and result.passed for result in verify(tmp_path / "export"))


def test_damaged_ties_are_an_error(tied):
    (tied / "case0" / TIES).write_bytes(b"PK")
    assert "has changed since it was recorded" in verify(tied)[0].message
    command("record", "--accept", tied)
    first, *others = verify(tied)
    assert first.outcome == "error" and "damaged" in first.message and verdicts(others) == {"passed"}
    assert "ERROR tied case0 on" in crosskern("verify", tied, "--export", tied.parent / "export", status=2)
    shutil.copyfile(tied / "case1/input_0.npy", tied / "case0/input_0.npy")
    command("record", "--accept", tied)
    assert [path.parent.name for path in tied.glob(f"*/{TIES}")] == ["case1"]


def test_recording_is_repeatable_and_spares_a_file_of_the_users(tied, tmp_path):
    before = contents(tied)
    command("record", tied / "tied.onnx", "-o", tied, *_OPTIONS)
    assert contents(tied) == before
    model = tied_layers(tmp_path / "own/model.onnx")
    (model.parent / TOLERANCES).write_text("# mine")
    with pytest.raises(InputError, match="would overwrite it"):
        command("record", model, "-o", model.parent)


def test_a_label_may_flip_only_where_two_scores_tie(tmp_path):
    """The first two columns sum the same terms in opposite orders."""
    random = np.random.default_rng(0)
    w, half = random.standard_normal((256, 5), "float32"), random.standard_normal((200, 128), "float32")
    w[:, 1] = w[::-1, 0]
    np.save(tmp_path / "x.npy", np.hstack([half, half[:, ::-1]]))

    def model(name, w):
        nodes = [node("MatMul", ["x", "w"], ["scores"]), node("ArgMax", ["scores"], ["y"], axis=1)]
        return save_onnx(tmp_path / name, nodes, {"x": (200, 256)}, ["y"], {"w": w})

    suite = recorded(model("labels.onnx", w), tmp_path / "x.npy")
    assert verify(suite, ["native", "generic"])
    assert not verify(suite, ["native", "generic"], method="exact")
    assert not verify(with_model(suite, model("changed.onnx", w * np.float32([1, 1, 1.2, 1, 1]))))


@pytest.mark.parametrize("is_static", [False, True])
def test_what_onnxruntimes_quantiser_makes(is_static, tmp_path):
    """Wide enough that some value flips."""
    random, nodes, weights = np.random.default_rng(0), [], {}
    for n in range(4):
        weights[f"w{n}"] = random.standard_normal((64, 64), "float32") / 6
        nodes += [node("MatMul", [f"x{n}", f"w{n}"], [f"sums{n}"]), node("Tanh", [f"sums{n}"], [f"x{n + 1}"])]
    source = save_onnx(tmp_path / "float.onnx", nodes, {"x0": (2000, 64)}, ["x4"], weights)
    cases = [[random.uniform(-1, 1, (2000, 64)).astype("float32")]] if is_static else None
    results = verify(recorded(quantise(source, tmp_path / "int8.onnx", cases), "--cases=2"), max_incorrect_percent=0)
    assert results and any(PUT_BACK in result.outputs[0].rule for result in results)


def test_a_layer_that_quantises_inside(tmp_path):
    """A dynamic-range product after a tanh, whose last bits differ from LiteRT's."""
    random = np.random.default_rng(0)
    weights = fixed(random.integers(-127, 128, (8, 256)), "int8", scale=0.01)
    x, squashed = given(np.zeros((2000, 256), "float32")), Tensor("float32")
    layers = [Op("TANH", [x], [squashed]), Op("FULLY_CONNECTED", [squashed, weights, None], [Tensor("float32")])]
    (model := tmp_path / "hybrid.tflite").write_bytes(serialise(layers))
    results = verify(recorded(model, "--cases=2"), max_incorrect_percent=0)
    assert results and any(PUT_BACK in result.outputs[0].rule for result in results)


@pytest.mark.parametrize(
    ("op", "data", "weights"),
    [("MatMulInteger", "uint8", "int8"), ("ConvInteger", "int8", "uint8"), ("QLinearConv", "uint8", "int8")],
)
def test_the_references_integer_products_do_not_saturate(op, data, weights, tmp_path):
    """ONNX Runtime's do, on an x86 processor without VNNI."""
    shapes = ((16, 64), (64, 16)) if op == "MatMulInteger" else ((1, 64, 4, 4), (16, 64, 1, 1))
    x, w = (np.full(shape, np.iinfo(dtype).max, dtype) for shape, dtype in zip(shapes, (data, weights), strict=True))
    total, is_requantised = 64 * 255 * 127, op == "QLinearConv"
    constants = {"w": w, "one": np.float32(1), "xz": x.flat[0] * 0, "wz": w.flat[0] * 0, "step": np.float32(total / 99)}
    operands = ["x", "one", "xz", "w", "one", "wz", "step", "xz"] if is_requantised else ["x", "w"]
    np.save(tmp_path / "x.npy", x)
    model = save_onnx(tmp_path / "model.onnx", [node(op, operands, ["y"])], {"x": x}, ["y"], constants)
    suite = recorded(model, tmp_path / "x.npy")
    assert (np.load(suite / "case0/output_0.npy") == (99 if is_requantised else total)).all()


def test_large_float16_values_do_not_hide_small_ones(tmp_path):
    """A detector's boxes and scores, in one output."""
    random = np.random.default_rng(0)
    w = {"w": random.uniform(0, 80, (16, 4)).astype("float16"), "v": random.normal(0, 0.5, (16, 2)).astype("float16")}

    def model(name, factor):
        nodes = [
            node("MatMul", ["x", "w"], ["boxes"]),
            node("MatMul", ["x", "v"], ["a"]),
            node("Sigmoid", ["a"], ["b"]),
        ]
        nodes += [node("Mul", ["b", "factor"], ["scores"]), node("Concat", ["boxes", "scores"], ["y"], axis=1)]
        x, constants = np.zeros((200, 16), "float16"), w | {"factor": np.float16(factor)}
        return save_onnx(tmp_path / name, nodes, {"x": x}, ["y"], constants)

    suite = recorded(model("right.onnx", 1), "--range=0:1", "--cases=2")
    assert verify(suite, strict=True)
    assert verdicts(verify(with_model(suite, model("wrong.onnx", 0.5)))) == {"failed"}


def test_a_mask_does_not_make_ties_of_the_scores_beside_it(tmp_path):
    random = np.random.default_rng(0)
    constants = {"w": random.standard_normal((32, 100), "float32"), "mask": np.float32([0] * 10 + [-1e9] * 90)}
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "mask"], ["b"]), node("ArgMax", ["b"], ["y"], axis=1)]
    suite = recorded(save_onnx(tmp_path / "masked.onnx", nodes, {"x": (64, 32)}, ["y"], constants), "--cases=2")
    assert not list(suite.glob(f"*/{TIES}"))


def test_a_sign_has_ties(tmp_path):
    """As in a binarised network, where some sums of pixels cancel."""
    random = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", np.float32(random.integers(0, 8, (256, 300)) / 255))
    nodes, w = (
        [node("MatMul", ["x", "w"], ["a"]), node("Sign", ["a"], ["y"])],
        random.choice(np.float32([-1, 1]), (300, 64)),
    )
    suite = recorded(save_onnx(tmp_path / "sign.onnx", nodes, {"x": (256, 300)}, ["y"], {"w": w}), tmp_path / "x.npy")
    results = verify(suite, ["native", "generic"])
    assert results and any(result.flips for result in results)


def test_a_later_case_is_probed_if_it_has_cause(tmp_path):
    """Only in the last case do the terms nearly cancel, and the two scores tie. Integers cannot be nudged."""
    random = np.random.default_rng(0)
    w = 30 * random.standard_normal((6000, 2), "float32")
    w[:, 1] = w[::-1, 0]
    x = random.integers(0, 100, (5, 1, 6000), "int8") * np.sign(w[:, 0] * 2 + w[:, 1]).astype("int8")
    halves = random.integers(-100, 100, (2000, 3000), "int8")
    mirrored = np.hstack([halves, halves[:, ::-1]])
    x[4] = mirrored[np.abs(np.abs(mirrored @ w[:, 0]) - 300).argmin()]
    np.save(tmp_path / "x.npy", x)
    for last, has_ties in ((node("Identity", ["a"], ["y"]), False), (node("ArgMax", ["a"], ["y"], axis=1), True)):
        nodes = [node("Cast", ["x"], ["real"], to=1), node("MatMul", ["real", "w"], ["a"]), last]
        suite = recorded(
            save_onnx(tmp_path / f"{has_ties}.onnx", nodes, {"x": x[0]}, ["y"], {"w": w}), tmp_path / "x.npy"
        )
        assert verify(suite, ["native", "generic"])
        assert [path.parent.name for path in suite.glob(f"*/{TIES}")] == (["case4"] if has_ties else [])
