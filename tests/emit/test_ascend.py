"""The kernels of ascend-910b: through Huawei's compiler, lowered to the CPU, and launched on a stand-in for CANN."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from crosskern.build.cmake import Products, build_in_place
from crosskern.compiler import compile_graph
from crosskern.emit import offload, write_project
from crosskern.errors import EnvironmentFailure, GeneratedCodeError
from crosskern.ir import expr
from crosskern.ir.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, UINT8
from crosskern.ir.evaluate import evaluate
from crosskern.network import Built, build, build_project
from crosskern.ops import functions as fn
from crosskern.ops import linear, quantised, reductions
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.rescale import fixed_point, requantise
from crosskern.ops.tables import lookup
from crosskern.targets import ASCEND, TARGETS
from tests.kernels.cases import FAMILIES
from tests.kernels.test_properties import SEEDS, random_batch
from tests.support.ascend_910b import install_stand_in
from tests.support.graphs import Batch, assert_matches
from tests.support.slow import slow

needs_compiler = pytest.mark.usefixtures("ascend_compiler")


def steps_of(graph):
    return json.loads(compile_graph(graph, [ASCEND]).files["manifest.json"])["targets"][ASCEND.name]["steps"]


def check(b, compiler, folder, atol=1e-4, is_all_offloaded=True):
    """Builds a batch, and checks its values. Each routine that its lowered kernels call must be in Huawei's library."""
    project, products = compile_graph(b.graph, [ASCEND]), Products(folder / "build", "model")
    (plan,) = project.plans
    if is_all_offloaded:
        assert [step.reason for step in plan.steps if step.reason] == []
    write_project(project, folder / "project")
    build_in_place(folder / "project", products, ASCEND)
    lowered = [path.read_text() for path in products.folder.glob("kernels/*/lowered.mlir")]
    assert len(lowered) == sum(path.endswith(".mlir") for path in project.files)
    library = b"".join(path.read_bytes() for path in compiler.parent.parent.glob("lib/meta_op.ai?.c220.bc"))
    routines = {name for text in lowered for name in re.findall(r"func\.func private @(\w+)", text)}
    assert [name for name in routines if f"_mlir_ciface_{name}".encode() not in library] == []
    with Built(b.graph, ASCEND, products, None, None).start() as runner:
        for port, actual, expected in zip(b.outputs, runner.run(*b.arrays), evaluate(b.graph, b.arrays), strict=True):
            assert_matches(actual, expected, port.name, atol=atol)
    return routines


def test_products_of_any_size_run_on_the_cube_unit(ascend_compiler, tmp_path):
    b, dilated = Batch(), linear.window([3, 2], [2, 3], [2, 1])
    b.output(linear.matmul(b.input((2, 131, 300)), b.constant((300, 257))), "tiles that overlap, and a short last sum")
    b.output(linear.matmul(b.input((3, 1, 7)), b.input((3, 7, 5))), "single rows, and computed weights")
    b.output(linear.conv(b.input((2, 9, 17, 6)), b.constant((3, 2, 3, 10)), dilated, [(0, 0)] * 2, 2), "groups")
    b.output(linear.matmul(b.input((128, 1100), INT8), b.constant((1100, 128), INT8), INT32), "the largest tile")
    weights = constant(np.arange(-255, 256, dtype=INT16).reshape(1, 73, 7))
    b.output(linear.conv(b.input((1, 5, 73), INT8), weights, linear.window([1]), [(0, 0)], dtype=INT32), "wide weights")
    assert [step["unit"] for step in steps_of(b.graph)] == ["cube"] * 5
    assert {"mma_tile_float_to_float", "mma_tile_int8_t_to_int32_t"} <= check(b, ascend_compiler, tmp_path)


def test_the_other_layers_run_on_the_vector_unit(ascend_compiler, tmp_path):
    b, window, pads = Batch(), linear.window([3, 3], [2, 1], [1, 2]), [(1, 1), (2, 0)]
    planar = mv.channels_last(b.input((2, 5, 9, 70)))
    b.output(apply(fn.hard_swish, linear.conv(planar, b.constant((3, 3, 1, 5)), window, pads, 5)), "depthwise")
    b.output(linear.pool("max", b.input((1, 8, 40, 130), UINT8), window, [(0, 0)] * 2), "maxima of bytes")
    b.output(reductions.softmax(b.input((3, 9001)), [1]), "rows that are longer than a tile")
    sums = quantised.conv(b.input((1, 6, 7, 35), INT8), 3, b.constant((3, 3, 1, 35), INT8), window, [(0, 0)] * 2, 35)
    b.output(
        requantise(sums, fixed_point(b.random.uniform(1e-3, 1e-2, 35)), -5, (-128, 127), INT8, 2**20), "requantised"
    )
    b.output(lookup(b.input((3, 50), INT8), b.values(256)), "a table")
    b.output(cast(apply("high_multiply", b.input((3, 59, 2), INT32), b.input((59, 1), INT32)), INT8), "strided codes")
    assert {step["unit"] for step in steps_of(b.graph)} == {"vector"}
    check(b, ascend_compiler, tmp_path)


def test_expanded_operations_give_the_same_bits(ascend_compiler, tmp_path):
    b = Batch()
    edges = [0, 0.3, 0.49999997, 0.5, 1.5, 2.5, 127.9, 128, 255.5, 4194303.5, 2**31 - 128, 2**31, 1e30, np.inf, np.nan]
    floats = b.feed([edges, np.negative(edges)], FLOAT32)
    words = [0, 1, 2, 3, 127, 128, 255, 256, 32768, 65535, 2**24 + 1, 2**30, 2**31 - 1, *b.between(0, 2**31 - 1, 50)]
    x, y = b.feed([words, np.invert(words)], INT32), b.feed(b.between(1 - 2**31, 2**31 - 1, (2, 63)), INT32)
    b.output(apply(lambda v: 1 / expr.call("rint", v), floats), "rint, with the sign of zero")
    b.output(cast(floats, INT32), "to int32")
    b.output(cast(floats, UINT8), "to uint8")
    b.output(apply(lambda v: expr.cast(expr.cast(v, INT8), INT32) + expr.cast(expr.cast(v, BOOL), INT32), x), "wraps")
    b.output(apply(lambda v, n: expr.call("shift_left", v, n) + expr.call("shift_right", v, n), x, y), "shifts")
    b.output(apply(lambda v: expr.call("leading_zeros", v) - expr.call("abs", v), x), "leading zeros")
    b.output(apply("high_multiply", x, y), "high_multiply")
    small, shifts = b.feed(np.arange(-60, 60).reshape(-1, 1), INT32), b.feed([[-1, -2, -3, -31]], INT32)
    for name in ("rescale_up", "rescale_away"):
        b.output(apply(name, small, constant(2**30, INT32), shifts), f"ties of {name}")
    check(b, ascend_compiler, tmp_path, atol=0)


@needs_compiler
def test_long_sums_keep_their_accuracy():
    b, tenths = Batch(), np.full((3, 200_003), 0.1, FLOAT32)
    b.output(linear.matmul(b.feed(tenths), constant(tenths.T)), "product", np.full((3, 3), 2000.03, FLOAT32))
    b.output(
        reductions.reduce("add", b.feed(np.tile(tenths.T, 12)), [0]), "columns", np.full((1, 36), 20000.3, FLOAT32)
    )
    b.check(ASCEND, rtol=3e-5)


@slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_layers_match_the_evaluator(family, seed, ascend_compiler, tmp_path):
    check(random_batch([family], 10, seed), ascend_compiler, tmp_path, is_all_offloaded=False)


def mixed_batch():
    """Kernels before and after a step of the host, and a tensor that only the device sees."""
    b = Batch()
    hidden = apply(fn.relu, linear.matmul(b.input((200, 6)), b.constant((6, 4))))
    b.output(linear.matmul(apply("sin", reductions.reduce("max", hidden, [0])), b.constant((4, 3))), "y")
    return b


def test_the_manifest_gives_each_steps_unit_and_reason():
    graph = mixed_batch().graph
    assert [(step["unit"], step.get("reason")) for step in steps_of(graph)] == [
        ("cube", None),
        ("vector", None),
        ("host", "the kernels have no sin of float32"),
        ("cube", None),
    ]
    share = offload(compile_graph(graph, [ASCEND]).plans[0])
    assert (share.unit, share.percent, share.multiply_accumulates) == ("ascend", 100, 200 * 6 * 4 + 4 * 3)


def test_a_launch_has_a_bounded_number_of_operands():
    for count, unit in ((63, "vector"), (64, "host")):
        b = Batch()
        b.output(mv.concat([b.input((2, 3)) for _ in range(count)], 1), "y")
        assert [step["unit"] for step in steps_of(b.graph)] == [unit]


def test_a_project_for_several_targets_prefers_any_other():
    lists = compile_graph(mixed_batch().graph, [TARGETS["generic"], ASCEND]).files["CMakeLists.txt"].decode()
    assert re.findall(r"set\(chosen (\w\S*)\)", lists) == [ASCEND.name, "generic"]


@needs_compiler
def test_a_kernel_that_huaweis_compiler_refuses_fails_the_build():
    b = Batch()
    b.output(apply("exp", b.input((1000,))), "y")
    project = compile_graph(b.graph, [ASCEND])
    larger = {x: text.replace(b"1000", b"100000") for x, text in project.files.items() if x.endswith(".mlir")}
    with pytest.raises(GeneratedCodeError) as caught:
        build_project(b.graph, replace(project, files=project.files | larger))
    assert re.search(r"refused by Huawei's compiler.*ub overflow", " ".join(caught.value.log.split()))


@needs_compiler
def test_the_launcher_keeps_to_canns_protocol(tmp_path, monkeypatch):
    b = mixed_batch()
    on_cpu, (expected,) = build(b.graph, ASCEND), evaluate(b.graph, b.arrays)
    monkeypatch.setenv("STAND_IN_KERNELS", str(on_cpu.products.shared_library))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(install_stand_in(tmp_path)))
    built = build(b.graph, ASCEND)
    with built.start() as runner:
        for scale in (0, 1):
            (actual,) = runner.run(scale * b.arrays[0])
        assert_matches(actual, expected)
    calls = "aclInit aclrtCreateContext aclrtSetCurrentContext aclrtCreateStream aclrtMalloc rtGetC2cCtrlAddr"
    for (
        call
    ) in f"{calls} aclrtMemcpy rtDevBinaryRegister rtFunctionRegister rtKernelLaunch aclrtSynchronizeStream".split():
        monkeypatch.setenv("STAND_IN_FAULT", call)
        with built.start() as runner, pytest.raises(EnvironmentFailure, match=f"{call} failed .* 507015: a planted"):
            runner.run(*b.arrays)
