"""What docs/limits.md states. Each refusal is made under a cap on memory and time."""

import struct
import sys
import zipfile

import h5py
import numpy as np
import onnx
import pytest
from onnx import helper

from crosskern import InputError
from crosskern.compiler import compile_graph
from crosskern.importers import limits, load_graph, loops
from crosskern.importers.isolation import isolated
from crosskern.importers.tensorflow.schema import GraphDef
from crosskern.network import one_target
from crosskern.ops import control, fourier
from tests.support.models import RAMP, ROOT, node, run, save_onnx
from tests.support.slow import slow

_CAPPED = """
import sys
from pathlib import Path
import h5py, onnx
from crosskern import InputError
from crosskern.importers import load_graph
from tests.support.damage import cap
for path in sys.argv[2:]:
    cap(int(sys.argv[1]))
    try:
        print(load_graph(Path(path), {}) and "imported")
    except InputError as error:
        print(repr(str(error)))
"""


def refusals(paths, seconds=20):
    return run(sys.executable, "-c", _CAPPED, seconds, *paths, cwd=ROOT).splitlines()


def chain(path, length):
    nodes = [node("Add" if n % 2 else "MatMul", [f"t{n}", "w"], [f"t{n + 1}"]) for n in range(length)]
    return save_onnx(path, nodes, {"t0": (2, 2)}, [f"t{length}"], {"w": np.float32([[1, 2], [3, 4]])})


def functions(path, depth, calls=1):
    """Each calls the next so many times."""
    model = onnx.load(save_onnx(path, [node("f0", ["x"], ["y"], domain="own")], {"x": RAMP}, ["y"]))
    model.opset_import.append(helper.make_opsetid("own", 1))
    for level in range(depth):
        op, domain = (f"f{level + 1}", "own") if level + 1 < depth else ("Neg", "")
        body = [node(op, [f"t{n}"], [f"t{n + 1}"], domain=domain) for n in range(calls)]
        model.functions.append(
            helper.make_function("own", f"f{level}", ["t0"], [f"t{calls}"], body, model.opset_import)
        )
    onnx.save(model, path)
    return path


def endless_loop(path):
    values = [helper.make_empty_tensor_value_info(name) for name in ("i", "on", "v", "w")]
    body = helper.make_graph([node("Neg", ["v"], ["w"])], "body", values[:3], [values[1], values[3]])
    return save_onnx(path, [node("Loop", ["n", "", "x"], ["y"], body=body)], {"x": RAMP}, ["y"], {"n": 2**62})


def filled_constant(path):
    graph = GraphDef()
    tensor = graph.node.add(name="c", op="Const").attr.add(key="value").value.tensor
    tensor.dtype = 1
    tensor.tensor_shape.dim.add(size=2**32)
    graph.node.add(name="y", op="Neg", input=["c"])
    path.write_bytes(graph.SerializeToString())
    return path


def bomb(path, stated=None, method=zipfile.ZIP_DEFLATED, megabytes=100):
    """Of zeros. `stated` is the size that its directory gives."""
    with zipfile.ZipFile(path, "w", method) as archive, archive.open("config.json", "w") as member:
        for _ in range(megabytes):
            member.write(bytes(2**20))
    if stated:
        data = bytearray(path.read_bytes())
        struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, stated)
        path.write_bytes(data)
    return path


def hdf5(path, shape=(1,)):
    with h5py.File(path, "w") as file:
        file.attrs.update(model_config="{}", keras_version="3.0.0")
        file.create_dataset("weights", shape, "f4", chunks=True)
    return path


def changed(path, mark, offset):
    data = bytearray(path.read_bytes())
    data[data.index(mark) + offset] = 0x4F
    path.write_bytes(data)
    return path


def test_small_files_that_ask_for_too_much(tmp_path):
    def model(name, nodes, constants=None, shape=(2, 3)):
        return save_onnx(tmp_path / f"{name}.onnx", nodes, {"x": shape}, ["y"], constants)

    filled = [node("ConstantOfShape", ["n"], ["c"]), node("Cast", ["c"], ["s"], to=7), node("Tile", ["x", "s"], ["y"])]
    counted = [node("Range", ["zero", "n", "one"], ["y"])]
    elements, nesting, packing = "more than 2147483647 elements", "more than 32 deep", "more than 100 times its size"
    cases = {
        model("input", [node("Neg", ["x"], ["y"])], shape=(2**16, 2**15)): elements,
        model("expanded", [node("Expand", ["x", "n"], ["y"])], {"n": [2**40, 2, 3]}): elements,
        model("filled", filled, {"n": [2**32]}): elements,
        model("counted", counted, {"zero": 0, "n": 2**32, "one": 1}): elements,
        filled_constant(tmp_path / "filled.pb"): elements,
        functions(tmp_path / "deep.onnx", 32): "imported",
        functions(tmp_path / "deeper.onnx", 33): nesting,
        functions(tmp_path / "deepest.onnx", 1000): nesting,
        endless_loop(tmp_path / "loop.onnx"): "takes 2147483647 trips or more",
        bomb(tmp_path / "bomb.keras"): packing,
        bomb(tmp_path / "bomb.pt2", 2**32 - 2, megabytes=1): packing,
        bomb(tmp_path / "liar.keras", 10, megabytes=1): "damaged",
        bomb(tmp_path / "bzip2.pt2", method=zipfile.ZIP_BZIP2, megabytes=1): "other than deflate",
        hdf5(tmp_path / "sparse.h5", (2**20, 2**10)): packing,
        changed(hdf5(tmp_path / "crashes.h5"), b"model_config", 17): "damaged",
    }
    for (path, words), message in zip(cases.items(), refusals(cases), strict=True):
        assert words in message and (path.name in message or words == "imported"), message


def test_layers_are_counted_as_they_are_written_out(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LAYERS", 500)
    load_graph(chain(tmp_path / "short.onnx", 499), {})
    for path in (
        chain(tmp_path / "a.onnx", 500),
        functions(tmp_path / "b.onnx", 30, 2),
    ):
        with pytest.raises(InputError, match="more than 500 layers"):
            load_graph(path, {})


@slow
def test_a_billion_calls(tmp_path):
    assert "more than 200000 layers" in refusals([functions(tmp_path / "m.onnx", 30, 2)], 60)[0]


def test_work_that_never_ends_is_ended():
    assert isolated(lambda: sum(iter(int, 1)), 0.05) is None and isolated(lambda: 7, 5) == 7


@pytest.mark.parametrize("length", [200, pytest.param(5000, marks=slow)])
def test_a_long_chain_needs_no_stack_and_work_in_proportion(length, tmp_path):
    """Work is counted in calls, which unlike time do not vary."""

    def calls(path):
        count = 0

        def counter(*_):
            nonlocal count
            count += 1

        sys.setprofile(counter)
        try:
            compile_graph(load_graph(path, {}), [one_target("generic")])
        finally:
            sys.setprofile(None)
        return count

    compile_graph(load_graph(chain(tmp_path / "warm.onnx", 4), {}), [one_target("generic")])
    assert calls(chain(tmp_path / "long.onnx", 2 * length)) < 8.5 * calls(chain(tmp_path / "short.onnx", length // 4))


@pytest.mark.parametrize(
    "location", ["../secret.bin", "inner/../../secret.bin", "{}/secret.bin", "link", "up/secret.bin"]
)
def test_external_data_cannot_leave_the_folder(location, tmp_path):
    (tmp_path / "secret.bin").write_bytes(RAMP.tobytes())
    path = save_onnx(tmp_path / "model/m.onnx", [node("Add", ["x", "w"], ["y"])], {"x": RAMP}, ["y"], {"w": RAMP})
    (path.parent / "inner").mkdir()
    (path.parent / "link").symlink_to("../secret.bin")
    (path.parent / "up").symlink_to("..")
    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "x")
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        load_graph(path, {})


def test_the_page_has_the_figures():
    page = (ROOT / "docs/limits.md").read_text()
    figures = limits.MAX_ELEMENTS, limits.MAX_LAYERS, limits.MAX_DEPTH, control.MAX_TRIPS - 1, loops.MAX_UNROLLED
    figures += (fourier.MAX_LENGTH,)
    assert [figure for figure in figures if f"| {figure:,} " not in page] == []
