"""What a row calls, what it is held to, and the hooks."""

import numpy as np
import pytest

from crosskern.optables import eager
from crosskern.optables.functions import find
from crosskern.optables.judging import flags
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.tensors import torch
from tests.support.tables import assert_all_pass, row, verdicts

X = (3, 4)


@pytest.mark.parametrize(
    "name",
    [
        *("os.system", "eval", "torch.os.system", "torch.nn.functional.torch.load", "torch.add.__class__"),
        *("torch.load", "torch.save", "torch.hub.load", "torch.jit.load", "torch.compile", "torch.from_file"),
        *("torch.ops.load_library", "torch.ops.import_module", "torch.ops.aten.save", "torch.ops.aten.from_file"),
        *("torch.ops.aten.from_file.default", "torch.ops.aten._print", "torch.ops.aten.add.__class__"),
        *("torch.ops.debugprims.load_tensor", "torch.ops.higher_order.cond", "torch.ops.prim.PythonOp"),
        *("torch.Tensor.type", "torch.Tensor.apply_", "torch.Tensor.__reduce_ex__", "torch.Tensor.share_memory_"),
        *("torch.set_default_dtype", "torch.manual_seed", "torch._import_dotted_name", "torch.import_ir_module"),
        *("torch.ops.c10d.barrier", "torch.ops.inductor._reinterpret_tensor"),
        *("torch._from_blob", "torch.nn.functional.handle_torch_function", "torch_npu.os.system", "torch.Tensor", ""),
    ],
)
def test_a_table_can_name_only_operators(name):
    with pytest.raises(Unsupported):
        find(name)


def test_arguments_reach_their_parameters(tmp_path):
    """The expected values are NumPy's, from the inputs that were saved."""
    view = {"tensor_storage_shapes": ((3, 6),), "tensor_view_strides": ((4, 1),), "tensor_view_offsets": (5,)}
    scalar = {"scalar_dtypes": ("float32",), "scalar_data_ranges": ((3, 3),)}
    indexed = {"dtypes": ("float32", "int64"), "attributes": {"dim": 1, "index": [3, 0]}}
    cases = [
        (row("view", "torch.neg", (2, 3), **view), lambda x: -x.ravel()[[[5, 6, 7], [9, 10, 11]]]),
        (row("list", "torch.cat", (X, (3, 1)), attributes={"dim": 1}), lambda x, y: np.hstack([x, y])),
        (row("between", "torch.index_select", X, (2,), **indexed), lambda x, _: x[:, [3, 0]]),
        (row("absent", "torch.clamp", X, None, X), lambda x, y: np.minimum(x, y)),
        (row("scalar", "aclnnSub", X, X, X, **scalar), lambda x, y, _: x - 3.0 * y.astype(float)),
        (row("out", "torch.sub", X, X, X, output_tensor_indexes=(0,)), lambda _, x, y: x - y),
        (row("itself", "torch.Tensor.sub_", X, X), lambda x, y: x - y),
        (row("wide", "torch.sum", (9999,), dtypes=("fp16",)), lambda x: x.sum(dtype=float)),
        (row("exact", "torch.mm", (4, 999), (999, 4)), lambda x, y: x.astype(float) @ y),
        (row("onnx", "mat_mul", (4, 999), (999, 4)), lambda x, y: x.astype(float) @ y),
        (row("axes", "ReduceMax", X, attributes={"axes": [0]}), lambda x: x.max(0, keepdims=True)),
    ]
    found = verdicts(tmp_path, *(cells for cells, _ in cases), prepare=tmp_path, format="npy")
    for cells, function in cases:
        files = [path for path in sorted((tmp_path / cells["testcase_name"]).iterdir()) if path.stat().st_size]
        expected, *inputs = (np.load(path) for path in files if not path.name.startswith("scalar"))
        np.testing.assert_array_equal(expected, function(*inputs).astype(inputs[0].dtype), strict=True)
        assert found[cells["testcase_name"]].reference.endswith("in float64")


def test_less_usual_rows_on_both_kinds_of_target(tmp_path):
    conv = {"stride": [1] * 4, "padding": [1] * 4, "outputPadding": [1] * 4, "dilation": [1] * 4, "groups": 1}
    conv |= {"transposed": False, "cubeMathType": 0}
    loose = {"absolute_precision": 1e-5}
    both = [
        row("conv", "aclnnConvolution", (2, 2, 2, 2), (1, 2, 1, 1), None, (2, 1, 4, 4), attributes=conv, **loose),
        row("split", "aclnnSplitTensor", (4, 2), ((2, 2), (2, 2)), attributes={"splitSections": 2, "dim": 0}),
        row("fill", "aclnnInplaceFillTensor", (8,), (), dtypes=("int32", "int64")),
        row("cast", "aclnnCast", X, X, dtypes=("fp32", "fp16"), attributes={"dtype": 1}),
        row("sum", "aclnnReduceSum", (999,), (), dtypes=("fp16", "fp32"), attributes={"dims": [0], "dtype": 0}),
        row("sort", "aclnnSort", X, X, X, dtypes=("fp32", "fp32", "int64"), attributes={"stable": True, "dim": 0}),
        row("eq", "torch.eq", X, attributes={"other": 0.1}, input_data_ranges=((0, 1, 0.1),)),
        row("limit", "torch.nan_to_num", X, input_data_ranges="((0,1,inf),)"),
        row("dtype", "torch.sum", X, attributes="{'dtype': torch.float64}"),
        row("power", "torch.Tensor.__pow__", X, scalar_dtypes=("int64",), scalar_data_ranges=((2, 2),)),
        row(
            "clamp", "aclnnClamp", X, X, scalar_dtypes=("fp32",) * 2, attributes={"clipValueMin": 0, "clipValueMax": 1}
        ),
        row("dunder", "torch.Tensor.__mul__", X, X),
        row("view", "torch.Tensor.view", X, attributes={"shape": [2, 6]}),
        row("overload", "torch.ops.aten.add.out", X, X, X, output_tensor_indexes=(2,)),
        row("ones", "torch.ones", attributes={"size": [2], "dtype": "int8"}),
        row("each", "torch._foreach_neg_", (X, (2,))),
        row("of_ints", "torch.exp", X, dtypes=("int32",)),
    ]
    for target in ("torch:cpu", "generic"):
        assert_all_pass(verdicts(tmp_path, *both, target=target))
    eager_only = [
        row("fft", "torch.fft.fft", X, dtypes=("c128",)),
        row("mask", "aclnnMaskedSelect", X, X, (12,), dtypes=("fp32", "bool", "fp32")),
        row("number", "torch.equal", X, X),
    ]
    assert_all_pass(verdicts(tmp_path, *eager_only))
    assert {x.status for x in verdicts(tmp_path, *eager_only, target="generic").values()} == {"UNSUPPORTED"}


def test_each_onnx_operator_of_a_device_agrees_with_onnx(tmp_path):
    image, whole, flag = (2, 3, 6, 6), ("fp32", "int64"), ("bool",)
    special = {
        **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "PRelu", "Equal"), ([X, X], {})),
        **dict.fromkeys(("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Pow"), ([X, X], {})),
        **dict.fromkeys(("And", "Or", "Xor"), ([X, X], {}, flag)),
        **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), ([X, X], {}, ("int32",))),
        **dict.fromkeys(("MatMul", "Gemm"), ([X, (4, 2)], {})),
        **dict.fromkeys(("MaxPool", "AveragePool"), ([image], {"kernel_shape": [3, 3], "pads": [1] * 4})),
        **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool", "Flatten", "Transpose"), ([image], {})),
        "Not": ([X], {}, flag),
        "BitwiseNot": ([X], {}, ("int32",)),
        "Where": ([X] * 3, {}, (*flag, "fp32", "fp32")),
        "Mod": ([X, X], {"fmod": 1}),
        "Cast": ([X], {"to": "fp16"}),
        "Clip": ([X], {"min": 0, "max": 0.5}),
        "LayerNormalization": ([X, (4,)], {}),
        "InstanceNormalization": ([image, (3,), (3,)], {}),
        "BatchNormalization": ([image, *[(3,)] * 4], {}),
        "Conv": ([image, (3, 1, 2, 2)], {"group": 3}),
        "CumSum": ([X], {"axis": 1}),
        "TopK": ([X], {"K": 2}),
        "Einsum": ([X, X], {"equation": "ij,kj->ik"}),
        "Gather": ([X, (2, 2)], {"axis": -1}, whole),
        "GatherElements": ([X, X], {}, whole),
        "Split": ([X], {"num_outputs": 2}),
        "Unsqueeze": ([X], {"axes": [-1, 0]}),
        "Squeeze": ([(1, 3)], {}),
        "Concat": ([X, X], {"axis": 0}),
        "Reshape": ([X], {"shape": [0, 2, -1]}),
        "Trilu": ([X], {"k": 1}),
        "Expand": ([(3, 1)], {"shape": [2, 1, 4]}),
        "Tile": ([X], {"repeats": [2, 1]}),
    }
    positive = {"Acosh": (1, 3), **dict.fromkeys(("Log", "Sqrt", "Pow", "BatchNormalization"), (0.1, 2))}
    rows = []
    for op in eager._FUNCTIONS:
        shapes, attributes, *dtypes = special.get(op, ([X], {}))
        cells = {"attributes": attributes, "input_data_ranges": positive.get(op, (-1, 1)), "absolute_precision": 1e-5}
        rows.append(row(op, op, *shapes, dtypes=dtypes[0] if dtypes else ("fp32",), **cells))
    assert_all_pass(verdicts(tmp_path, *rows))


@pytest.mark.parametrize(
    ("cells", "status", "words"),
    [
        (row("a", "aclnnFusedThing", X, X), "UNSUPPORTED", "aclnnFusedThing corresponds to no PyTorch function"),
        (row("a", "torch.abs", X, golden_api="torch.save"), "UNSUPPORTED", "torch.save is not an operator"),
        (row("a", "torch_npu.npu_abs", X, golden_api="torch.abs"), "UNSUPPORTED", "torch:npu"),
        (row("a", "torch.rand_like", X), "UNSUPPORTED", "random"),
        (row("a", "torch.empty_like", X), "UNSUPPORTED", "unset"),
        (row("a", "mat_mul_v9", X, X), "UNSUPPORTED", "not an operator of ONNX"),
        (row("a", "Det", (2, 2)), "UNSUPPORTED", "no counterpart"),
        (row("a", "ArgMax", X, attributes={"select_last_index": 1}), "UNSUPPORTED", "select_last_index"),
        (row("a", "Relu", X, attributes={"alpha": 1}), "INPUT_GEN_FAILURE", "no attribute or input 'alpha'"),
        (row("a", "Relu", X, output_shapes=((4, 3),)), "GOLDEN_FAILURE", "output_shapes has (4, 3)"),
        (row("a", "Relu", X, output_dtypes=("fp16",)), "GOLDEN_FAILURE", "float16 for output 0"),
        (row("a", "torch.abs", X, output_shapes=(None,)), "GOLDEN_FAILURE", "nothing to compare"),
        (row("a", "torch.mm", X, X), "GOLDEN_FAILURE", "cannot be multiplied"),
        (row("a", "torch.abs", X, attributes={"alpha": 1}), "GOLDEN_FAILURE", "alpha"),
        (row("a", "aclnnAbs", X, (4, 3)), "GOLDEN_FAILURE", "output tensor has [4, 3]"),
        (row("a", "torch.abs", X, golden_api="torch.neg"), "FAIL", ""),
        (row("a", "torch.abs", X, golden_api="torch.frexp"), "FAIL", "no output 1"),
        (row("a", "torch.abs", X, golden_api="disable"), "SKIPPED", ""),
    ],
)
def test_what_does_not_pass(tmp_path, cells, status, words):
    (found,) = verdicts(tmp_path, cells).values()
    assert found.status == status and words in found.result.message and not found.result.passed


@pytest.mark.parametrize(
    ("actual", "expected", "cells", "method", "outcome"),
    [
        ([0, 1], [0, 0], {"precision_tolerances": ((0, 0.5),)}, None, ("PASS", "50.0%")),
        ([0, 1], [0, 0], {"precision_tolerances": ((0, 0.4999),)}, None, ("FAIL", "50.0%")),
        ([0] * 93 + [1] * 7, [0] * 100, {"precision_tolerances": ((0, 0.07),)}, None, ("PASS", "93.0%")),
        ([1.00009], [1], {}, None, ("PASS", "100.0%")),
        ([1.00011], [1], {}, None, ("FAIL", "0.0%")),
        ([1025], [1024], {"dtypes": ("fp16",)}, None, ("PASS", "100.0%")),
        ([1026], [1024], {"dtypes": ("fp16",)}, None, ("FAIL", "0.0%")),
        ([2e-8], [0], {}, None, ("FAIL", "0.0%")),
        ([0.5], [0], {"absolute_precision": 0.5}, None, ("PASS", "100.0%")),
        ([100001], [100000], {"dtypes": ("int32",)}, None, ("FAIL", "0.0%")),
        ([2, 0], [1, 0.1], {}, "cosine", ("PASS", "99.5037%")),
        ([1, 0], [1, 0.2], {}, "cosine", ("FAIL", "98.0581%")),
        ([9], [8], {"dtypes": ("int32",), "absolute_precision": 1}, None, ("PASS", "100.0%")),
        ([9], [8], {"dtypes": ("int32",), "absolute_precision": 1}, "binary", ("FAIL", "0.0%")),
        ([-0.0], [0.0], {}, "binary", ("FAIL", "0.0%")),
        ([np.nan, 1], [np.nan, 1], {}, "binary", ("PASS", "100.0%")),
    ],
)
def test_the_rule(tmp_path, actual, expected, cells, method, outcome):
    hooks = f"""
from math import nan
class TorchCloneTestSpec:
    customize_inputs = lambda x: x.new_tensor({actual})
    golden = lambda x: x.new_tensor({expected})
"""
    cells = row("a", "torch.clone", (len(actual),), **cells)
    (found,) = verdicts(tmp_path, cells, hooks=hooks, flags=flags(method, None, None, None)).values()
    assert (found.status, found.precision) == outcome


HOOKS = """
import numpy as np, torch
__spec__ = {"aclnnTwice": "Twice", "aclnnInNumpy": "InNumpy", "torch.topk": "Unordered", "torch.neg": "Judge"}
class Twice:
    def golden(selfT, factor, out=None, *, shift=0, **others):
        return [selfT * factor + shift]
class InNumpy:
    def golden(x):
        return torch.from_numpy(np.abs(x.numpy()))
class Unordered:
    def golden(x, k):
        return [np.sort(x.numpy())[-k:], np.argsort(x.numpy())[-k:]]
    def pre_compare(values, indices, wanted_values, wanted_indices):
        values[:], indices[:] = values[::-1].copy(), indices[::-1].copy()
class Judge:
    def compare(output, expected, *, compare_context):
        is_right = (output == -compare_context.input_tensors[0]).all() and compare_context.attributes == {}
        return {"pass": bool(is_right) and compare_context.csv_fields["wish"] == "pass", "precision": "mine"}
class ReluTestSpec:
    def customize_inputs(x):
        return (-np.abs(x) - 1,)
    def golden(x):
        return np.zeros(x.shape, np.float64)
class AbsTestSpec:
    golden = "numpy.abs"
    def compare(output, expected):
        return "fine"
class TorchExpTestSpec:
    def golden(x):
        raise SystemExit(0)
"""


@pytest.mark.parametrize("target", ["torch:cpu", "generic"])
def test_the_hooks(tmp_path, target):
    rows = [
        row("stand-in", "aclnnTwice", X, X, scalar_dtypes=("fp32",), attributes={"shift": 9, "mode": 1}),
        row("numpy", "aclnnInNumpy", X, X),
        row("reordered", "torch.topk", (9,), attributes={"k": 3}),
        *(row(wish, "torch.neg", X, wish=wish) for wish in ("pass", "fail")),
        *(row(op, op, X) for op in ("Relu", "Abs", "torch.exp")),
    ]
    found = verdicts(tmp_path, *rows, hooks=HOOKS, target=target)
    assert {name: x.status for name, x in found.items()} == {
        **dict.fromkeys(("stand-in", "reordered", "pass", "Relu"), "PASS"),
        "numpy": "PASS" if target == "torch:cpu" else "UNSUPPORTED",  # or its answer would be compiled in
        "fail": "FAIL",
        "Abs": "COMPARE_FAILURE",
        "torch.exp": "GOLDEN_FAILURE",
    }
    assert found["stand-in"].result.warnings == ("aclnnTwice itself was not called: the row ran as its golden hook",)
    assert found["pass"].precision == found["fail"].precision == "mine"
    assert verdicts(tmp_path, rows[0], hooks=HOOKS, strict=True)["stand-in"].status == "FAIL"


def test_a_write_beside_a_view_fails(tmp_path):
    def spill(x):
        x.as_strided((1,), (1,), 1).fill_(9)
        return x.zero_()

    library = torch.library.Library("crosskern_test", "DEF")
    library.define("spill_(Tensor(a!) x) -> Tensor(a!)")
    library.impl("spill_", spill, "CPU")
    cells = row("a", "torch.ops.crosskern_test.spill_", (3,), tensor_view_strides=((2,),), golden_api="torch.zero_")
    (found,) = verdicts(tmp_path, cells).values()
    assert found.status == "FAIL" and "outside the view" in found.result.message


def test_a_write_that_the_row_does_not_list_is_a_warning_where_the_cpu_makes_it_too(tmp_path):
    cells = row("a", "torch.nn.functional.batch_norm", X, (4,), (4,), attributes={"training": True})
    rows = cells, cells | {"testcase_name": "b", "inplace_input_indexes": (1, 2)}
    found = verdicts(tmp_path, *rows)
    assert_all_pass(found)
    assert [text[:19] for text in found["a"].result.warnings] == ["it changed tensor 1", "it changed tensor 2"]
    assert not found["b"].result.warnings and len(found["b"].result.outputs) == 3


@pytest.mark.parametrize(
    ("cells", "is_weak"),
    [
        (row("a", "torch.neg", X, precision_tolerances=((0.001, 1),)), True),
        (row("a", "torch.neg", X, dtypes=("complex64",), absolute_precision=2), True),
        (row("a", "torch.sum", X, dtypes=("bf16",), input_data_ranges=((0, 1e-12),)), True),
        (row("a", "torch.neg", X, precision_tolerances=((0.001, 0.01),)), False),
        (row("a", "torch.zeros_like", X), False),
        (row("a", "torch.zeros_like", ()), False),
        (row("a", "torch.neg", (0, 2)), False),
    ],
)
def test_a_rule_that_a_constant_would_meet_is_a_warning(tmp_path, cells, is_weak):
    found = verdicts(tmp_path, cells, strict=True)["a"]
    assert [text[:5] for text in found.result.warnings] == ["weak:"] * is_weak
    assert found.status == ("FAIL" if is_weak else "PASS")


def test_a_misspelt_hook_is_a_warning(tmp_path):
    hooks = "class NegTestSpec:\n    customise_inputs = helper = lambda x: x"
    (warning,) = verdicts(tmp_path, row("a", "Neg", X), hooks=hooks)["a"].result.warnings
    assert "customise_inputs for Neg is not read; was customize_inputs meant?" in warning


def test_a_hook_that_leaves_nothing_to_compare(tmp_path):
    hooks = "class NegTestSpec:\n    pre_compare = lambda got, wanted: (got[wanted > 9], wanted[wanted > 9])"
    found = verdicts(tmp_path, row("a", "Neg", X), row("empty", "Neg", (0,)), hooks=hooks)
    assert [x.status for x in found.values()] == ["COMPARE_FAILURE", "PASS"]
