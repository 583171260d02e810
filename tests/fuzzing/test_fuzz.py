import re
from contextlib import closing

import numpy as np
import pytest
from typer.testing import CliRunner

from crosskern import verify
from crosskern.cli import app
from crosskern.compare.overrides import Overrides
from crosskern.fuzzing.kinds import KINDS
from crosskern.fuzzing.reducing.model_case import RuntimePool, make_model_case
from crosskern.fuzzing.tally import Tally
from crosskern.importers import Binder, read_model, select
from crosskern.lowering import lower
from crosskern.options.switches import Options
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.support.bochs import host_is_x86
from tests.support.models import crosskern, node, save_onnx
from tests.support.planted import plant
from tests.support.slow import slow, slow_unless_native

VENDOR = """
import os, onnx
from crosskern.runtimes.onnxruntime import OnnxRuntime

class Npu(OnnxRuntime):
    formats = (".onnx",)

    def run(self, *arrays):
        if any(node.op_type == "Conv" for node in onnx.load(self.request.model).graph.node):
            os.abort()
        return super().run(*arrays)
"""


def verdicts(output):
    """By kind: passed, failed, ill-conditioned, refused."""
    rows = re.findall(rf" ({'|'.join(KINDS)}) +(\d+) +(\d+) +(\d+) +(\d+)", output)
    return {kind: tuple(map(int, counts)) for kind, *counts in rows}


def test_a_seeded_slice_is_clean(target, tmp_path):
    slow_unless_native(target)
    kinds = [name for name in KINDS if name != "qoperator" or host_is_x86()]
    output = crosskern("fuzz", "-t", target.name, "--seed", 7, "--count", len(kinds), "--vary-switches", cwd=tmp_path)
    assert verdicts(output) == dict.fromkeys(kinds, (1, 0, 0, 0)) and not any(tmp_path.iterdir())


def test_the_help_names_every_kind():
    output = crosskern("fuzz", "--help")
    assert all(name in output for name in KINDS)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_seed_gives_the_same_graph(kind):
    first, again, other = kind.make(1, 2), kind.make(1, 2), kind.make(2, 2)
    assert first.content == again.content != other.content
    assert [x.tobytes() for x in first.inputs] == [x.tobytes() for x in again.inputs]


@slow
def test_the_graphs_reach_every_kernel(tmp_path):
    tally, options = Tally(), Options(threads=2)
    for kind in KINDS.values():
        for number in range(40):
            (path := tmp_path / kind.file).write_bytes((drawn := kind.make(0, number)).content)
            graph = Binder(select(read_model(path), (), drawn.outputs, drawn.sizing)).convert(drawn.inputs)
            tally.note(lower(optimise(graph, options), TARGETS["x86-avx2"], options).steps)
    wanted = {
        "dot Packed",
        "dot Exact",
        "inner",
        "transposed",
        "depthwise Packed",
        "pool Max",
        "pool Add",
        "binary Lookup",
    }
    wanted |= {f"integer_dot {method}" for method in ("ByteProducts", "WordProducts", "Widening")}
    wanted |= {"winograd_output FloatPoints", "winograd_output IntegerPoints"}
    assert wanted <= tally.kernels.keys() and tally.kernels["winograd_output FloatPoints"].divided


@slow
def test_a_planted_fault_is_found_and_written_once(tmp_path, monkeypatch):
    plant(monkeypatch, "if (Last::kExtent > 1) return;")
    arguments = ["fuzz", "--kind", "int8", "--seed", "3", "--count", "6", "-o", str(tmp_path)]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    suites = [*tmp_path.iterdir()]
    assert done.exit_code == 1 and verdicts(done.output)["int8"][1] > len(suites) > 0
    for suite in suites:
        assert sum(bool(layer.inputs) for layer in read_model(suite / "model.tflite").layers) == 1
        assert verify(suite).exit_status == 1


def test_a_runtime_gets_only_the_kinds_that_it_takes(tmp_path):
    output = crosskern("fuzz", "-t", "litert", "--count", 5, "--max-steps", 1, cwd=tmp_path)
    assert verdicts(output) == {"int8": (3, 0, 0, 0), "16x8": (2, 0, 0, 0)}


@slow
def test_a_plug_in_that_crashes_and_refuses(tmp_path, monkeypatch):
    (tmp_path / "npu.py").write_text(VENDOR)
    (info := tmp_path / "npu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: npu\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[crosskern.runners]\nnpu = npu:Npu\n")
    output = crosskern("fuzz", "-t", "npu", "--count", 4, "--kind", "float", "--kind", "int8", status=1, cwd=tmp_path)
    assert verdicts(output)["int8"] == (0, 0, 0, 2) and "1 layer (Conv)" in output and "npu crashed" in output
    assert len([*(tmp_path / "fuzz-failures").iterdir()]) == 1
    assert "no graph was checked" in crosskern(
        "fuzz", "-t", "npu", "--count", 1, "--kind", "int8", status=2, cwd=tmp_path
    )


def test_rounding_is_no_fault_but_hides_no_larger_error(tmp_path):
    nodes = [node("Mul", ["x", "gain"], ["angle"]), node("Sin", ["angle"], ["y"]), node("Neg", ["x"], ["z"])]
    model = save_onnx(tmp_path / "model.onnx", nodes, {"x": (64,)}, ["y", "z"], {"gain": np.float32(1000)})
    with closing(RuntimePool(60)) as runtimes:
        x = make_model_case(model, [np.linspace(1, 2, 64, dtype=np.float32)], runtimes, Overrides())

        def is_excused(*errors):
            comparisons = x.judge([y + np.float32(error) for y, error in zip(x.expected, errors, strict=True)])
            assert not all(comparison.passed for comparison in comparisons)
            return x.is_rounding(comparisons, runtimes)

        assert is_excused(1e-3, 0)
        assert not (is_excused(0.1, 0) or is_excused(1e-3, 1e-3) or is_excused(np.nan, 0))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--kind", "int4"], "choose from float"),
        (["-t", "litert", "--kind", "float"], "litert takes none"),
        (["-t", "litert", "--kind", "int8", "--kind", "qdq"], "leave out --kind qdq"),
        (["--threads", "0"], "threads cannot be"),
    ],
)
def test_bad_usage(arguments, words, tmp_path):
    assert words in crosskern("fuzz", *arguments, status=2, cwd=tmp_path)
