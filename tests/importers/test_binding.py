"""Inputs that decide a shape: by hand, from a suite's cases, and through onnx.backend."""

import ctypes
import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import crosskern
from crosskern import InputError, backend
from crosskern.cli.options import parse_bindings
from crosskern.importers import Binder, bind, convert, read_model, select
from crosskern.network import build, one_target
from tests.support import models
from tests.support.models import RAMP, node, save_case, save_onnx

TALL, FLAT = np.int64([3, 2]), np.int64([1, 6])


def reshaping_model(path):
    nodes = [node("Add", ["x", "x"], ["twice"]), node("Reshape", ["twice", "shape"], ["y"])]
    return save_onnx(path, nodes, {"shape": TALL, "x": RAMP}, ["y"])


@pytest.fixture
def model(tmp_path):
    return reshaping_model(tmp_path / "suite/model.onnx")


def test_compile(model):
    with pytest.raises(InputError, match=r"its shape must be constant.*bind=\{'shape': VALUE}"):
        crosskern.compile(model)
    with crosskern.compile(model, bind={"shape": [3, 2]}) as net:
        for arrays in ([TALL, RAMP], [RAMP]):
            assert np.array_equal(*net.run(*arrays), 2 * RAMP.reshape(3, 2))
        with pytest.raises(InputError, match=r"bound to \[3, 2\], but got \[1, 6\]"):
            net.run(FLAT, RAMP)


@pytest.mark.parametrize(
    ("values", "words"),
    [({"size": 1}, "no input 'size' to bind"), ({"shape": [1, 2, 3]}, r"shape \[3\]"), ({"shape": [1.5, 4]}, "hold")],
)
def test_values_that_do_not_fit(model, values, words):
    with pytest.raises(InputError, match=words):
        crosskern.compile(model, bind=values)


def test_the_c_interface_checks_too(model):
    built = build(convert(bind(select(read_model(model)), {"shape": TALL}), {}), one_target("native"))
    arena, y = np.zeros(4096, np.uint8), np.zeros(6, np.float32)
    context = (ctypes.c_size_t * 5)(40, arena.ctypes.data + -arena.ctypes.data % 128)

    def status(shape):
        inputs, outputs = (ctypes.c_void_p * 2)(shape, RAMP.ctypes.data), (ctypes.c_void_p * 1)(y.ctypes.data)
        return ctypes.CDLL(str(built.products.shared_library)).model_run(inputs, outputs, context)

    assert (status(FLAT.ctypes.data), y.any()) == (4, False)
    assert (status(TALL.ctypes.data), status(None), y.tolist()) == (0, 0, (2 * RAMP).ravel().tolist())


def test_each_case_gets_the_code_for_its_values(model, tmp_path):
    for name, shape in enumerate([TALL, np.int64([4, 4]), FLAT, TALL]):
        save_case(
            model.parent / f"case{name}", [shape, RAMP + name], [2 * (RAMP + name).reshape(-1, 6 if name == 2 else 2)]
        )
    assert [result.exit_status for result in crosskern.verify(model.parent)] == [0, 2, 0, 0]
    models.crosskern("verify", model.parent, "--export", tmp_path / "export", status=2)
    assert [result.exit_status for result in crosskern.verify(tmp_path / "export")] == [0, 2, 0, 0]


def test_data_is_never_bound(tmp_path):
    x, nodes = np.arange(100) % 3, [node("ReduceMax", ["x"], ["n"]), node("ConstantOfShape", ["n"], ["y"])]
    selection = select(read_model(save_onnx(tmp_path / "m.onnx", nodes, {"x": x}, ["y"])))
    with pytest.raises(InputError, match=r"depends on the model's input; if that is a length, give its bounds"):
        Binder(selection).convert([x])


def test_commands(model, tmp_path):
    for name, array in {"x": RAMP, "flat": FLAT}.items():
        np.save(tmp_path / name, array)
    tall, out = ("--bind", "shape=3,2"), ("-o", tmp_path / "out")
    assert "bound to [3, 2]" in models.crosskern("generate", model, *tall, "-o", tmp_path / "project")
    assert json.loads((tmp_path / "project/manifest.json").read_text())["inputs"][0]["bound"] == [3, 2]
    models.crosskern("run", model, tmp_path / "x.npy", *tall, *out)
    assert np.array_equal(np.load(tmp_path / "out/output_0.npy"), 2 * RAMP.reshape(3, 2))
    arrays = tmp_path / "flat.npy", tmp_path / "x.npy"
    assert "but got [1, 6]" in models.crosskern("run", model, *arrays, *tall, *out, status=2)
    assert "bound to [3, 2]" in models.crosskern("profile", model, *tall, "--repeats", "1")


def test_record_debug_and_a_runtime(model, tmp_path):
    models.crosskern("record", model, "--bind", "shape=3,2", "-o", suite := tmp_path / "recorded")
    assert np.array_equal(np.load(suite / "case1/input_0.npy"), TALL)
    assert crosskern.verify(suite)
    assert "the case passes. Its layers are compared with ONNX Runtime" in models.crosskern("debug", suite)
    with crosskern.compile(model, "onnxruntime", bind={"shape": TALL}) as net:
        assert np.array_equal(*net.run(RAMP), 2 * RAMP.reshape(3, 2))


def test_values_as_people_type_them():
    texts = {
        "3,2": [3, 2],
        "[3, 2]": [3, 2],
        "(3,)": [3],
        "1x3X2": [1, 3, 2],
        "-1": -1,
        "True": True,
        "0.5, 2": [0.5, 2],
    }
    assert {text: parse_bindings([f"a:0={text}"])["a:0"].tolist() for text in texts} == texts
    for text in ("", "three", "1,,2", '"1"', "[[1],[1,2]]", "null"):
        with pytest.raises(InputError, match="is not a value"):
            parse_bindings([f"a={text}"])


def test_the_onnx_backend(model):
    prepared = backend.prepare(proto := onnx.load(model))
    assert np.array_equal(prepared.run([TALL, RAMP])["y"], 2 * RAMP.reshape(3, 2))
    assert np.array_equal(prepared.run({"x": RAMP, "shape": FLAT})[0], 2 * RAMP.reshape(1, 6))
    assert np.array_equal(*backend.run_node(node("Abs", ["x"], ["y"]), [RAMP], target="generic"), abs(RAMP))
    assert backend.is_compatible(proto) and backend.supports_device("CPU") and not backend.supports_device("CUDA")
    proto.graph.node[0].op_type = "Frobnicate"
    assert not backend.is_compatible(proto)
    with pytest.raises(InputError, match="Frobnicate"):
        backend.prepare(proto)


def test_suites_keep_one_byte_types_as_wider_ones(tmp_path):
    x, half = np.float32([0.5, -448, 1.125]), np.float16([0.53, -1000, 1.0625])
    nodes = [node("Cast", ["x"], ["y"], to=onnx.TensorProto.FLOAT16), node("CastLike", ["h", "x"], ["z"])]
    save_onnx(tmp_path / "model.onnx", nodes, {"x": x.astype(ml_dtypes.float8_e4m3fn), "h": half}, ["y", "z"])
    save_case(tmp_path / "case0", [x, half], [np.float16(x), np.float32([0.5, -448, 1])])
    save_case(tmp_path / "case1", [x, half], [np.float16(x), x])
    save_case(tmp_path / "case2", [x.astype(ml_dtypes.float8_e4m3fn), half], [np.float16(x), x])
    right, wrong, unnamed = crosskern.verify(tmp_path)
    assert (right.exit_status, wrong.exit_status) == (0, 1) and "save narrow floats as float32" in unnamed.message
