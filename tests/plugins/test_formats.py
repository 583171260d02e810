"""How each format's operands and attributes reach an operator's function."""

import struct

import numpy as np
import pytest
import torch

from crosskern.errors import InputError
from crosskern.ir.evaluate import evaluate
from tests.support.models import RAMP, normal
from tests.support.plugins import graph_of, write_model, write_plugin
from tests.support.tflite_models import Op, Tensor, fixed, given
from tests.support.tflite_rare_cases import serialise_custom
from tests.support.torch_models import Function, eager, export


def assert_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, strict=True)


def test_onnx_with_absent_and_constant_operands_in_a_branch_and_an_open_dimension(tmp_path):
    plugin = write_plugin(
        tmp_path,
        """
        @crosskern.operator(onnx="my::Mix")
        def mix(x, bias, axis, *, mode, weights, spare=2):
            assert bias is None and mode == "mean"
            return x.sum(int(axis)) / x.shape[0] * np.array(weights) * spare, x
        """,
    )
    model = write_model(
        tmp_path,
        """(float16[n, 3] x, bool flag) => (float16[3] y) <int64 axis = {0}, int64[1] first = {0}> {
            y = If(flag) <
                then_branch = a () => (float16[3] u) {
                    u = my.Mix <mode = "mean", weights = [1.0, 2.0, 4.0]> (x, , axis)
                },
                else_branch = b () => (float16[3] v) { v = ReduceMax <keepdims = 0> (x, first) }
            >
        }""",
    )
    graph = graph_of(model, plugin, n=(1, 5))
    assert_equal(evaluate(graph, [RAMP.astype(np.float16), np.array(True)]), [np.float16([-3, -2, 4])])


def tflite_graph(folder, op, text):
    (model := folder / "model.tflite").write_bytes(serialise_custom(op))
    return graph_of(model, write_plugin(folder, f'@crosskern.operator(tflite="Mine")\n{text}'))


def test_tflite_options_are_attributes_and_codes_have_their_scales(tmp_path):
    codes = np.int8([[-8, 0, 12]])
    options = {"gain": 1.5, "steps": [1, 2], "name": "é", "on": True, "more": {"a": 1}, "_note": 0}
    inputs = [given(codes, scale=0.5, zero_point=4), fixed([1, 2, 3], "float32")]
    graph = tflite_graph(
        tmp_path,
        Op("Mine", inputs, [Tensor("int8", (1, 3), scale=0.25, zero_point=-1), Tensor("float32")], options),
        """def mine(x, bias, *, gain, declared, **others):
            assert others == {"steps": [1, 2], "name": "é", "on": True, "more": {"a": 1}}
            y = (x.astype(np.float32) - x.zero_point) * x.scale * gain + bias
            return (np.rint(y / declared[0].scale) + declared[0].zero_point).astype(declared[0].dtype), y
        """,
    )
    assert_equal(evaluate(graph, [codes]), [np.int8([[-33, -5, 35]]), np.float32([[-8, -1, 9]])])


def test_tflite_options_that_are_a_struct_come_as_bytes(tmp_path):
    op = Op("Mine", [given(RAMP)], [Tensor("float32", (2, 3))], struct.pack("<2i", 5, 7))
    graph = tflite_graph(
        tmp_path, op, "def mine(x, custom_options):\n return x + np.frombuffer(custom_options, 'i4')[1]"
    )
    assert_equal(evaluate(graph, [RAMP]), [RAMP + 7])
    with pytest.raises(InputError, match="no FlexBuffers map; take their bytes in a parameter custom_options"):
        tflite_graph(tmp_path, op, "def mine(x):\n return x")
    with pytest.raises(InputError, match=r"(?s)CUSTOM Mine.*crosskern.operator"):
        graph_of(tmp_path / "model.tflite", None)


@torch.library.custom_op("plugins::blend", mutates_args=())
def blend(
    x: torch.Tensor,
    share: float,
    input: torch.Tensor,
    bias: torch.Tensor | None,
    more: list[torch.Tensor],
    rows: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.lerp(x, input, share) + sum(more), x.amax(0) * rows


@torch.library.custom_op("plugins::clear", mutates_args=("x",))
def clear(x: torch.Tensor) -> torch.Tensor:
    return x.zero_() + 1


blend.register_fake(lambda x, *_: (torch.empty_like(x), x.new_empty(x.shape[1:])))
clear.register_fake(torch.empty_like)
TORCH = """
    @crosskern.operator(torch="plugins::blend")
    def blend(a, b, bias, more, *, share, rows=1):
        assert bias is None
        return a + share * (b - a) + sum(more), a.max(0) * rows

    @crosskern.operator(torch="plugins::clear")
    def clear(x):
        return x * 0 + 1
"""


def test_torch_gives_tensors_in_order_and_the_rest_by_name(tmp_path):
    def function(x, y):
        first, _ = blend(x, 0.25, y, None, [x, y * y])
        return blend(first, 0.5, x, None, [y], rows=x.shape[0])

    rows = {0: torch.export.Dim("rows", max=9)}
    traced, inputs = ([torch.from_numpy(normal(n, 3, seed=seed)) for seed in range(2)] for n in (2, 5))
    model = export(Function(function), traced, tmp_path / "m.pt2", dynamic_shapes=[(rows, rows)])
    with pytest.raises(InputError, match=r"(?s)plugins.blend \(a custom operator.*crosskern.operator"):
        graph_of(model, None)
    graph = graph_of(model, write_plugin(tmp_path, TORCH), {"xs_0": (5, 3), "xs_1": (5, 3)})
    assert_equal(evaluate(graph, [x.numpy() for x in inputs]), eager(Function(function), inputs))


def test_torch_refuses_an_operator_that_changes_its_arguments(tmp_path):
    function = Function(lambda x: clear(y := x + 1) + y)
    with pytest.raises(InputError, match=r"plugins.clear changes its arguments, which .*ops.py:8 cannot"):
        graph_of(export(function, [torch.ones(2)], tmp_path / "m.pt2", True), write_plugin(tmp_path, TORCH))
