"""An op_name in CANN's spelling has CANN's meaning. The expected values follow the formulas of its specifications."""

import math

import numpy as np
import pytest

from crosskern.optables import catalogue
from tests.project import cann_table
from tests.support.slow import slow
from tests.support.tables import assert_all_pass, read_csv, row, verdicts

X, INDEXED = (3, 4), ("float32", "int64")
erf = np.vectorize(math.erf)


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def case(name, operator, function, *shapes, low=-4, high=4, **cells):
    cells = {"input_data_ranges": ((low, high),), "absolute_precision": 1e-6} | cells
    return row(name.replace(" ", "_"), operator, *(shapes or [X]), **cells), function


INTEGERS = {"dtypes": ("int32",), "input_data_ranges": ((-9, 9, -7), (3, 3)), "absolute_precision": 0}
SUM = {"axes": [1]}
# Those whose meaning is not that of the ONNX operator of like spelling, and that operator beside them.
DIFFERENT = [
    case("mod", "mod", np.fmod, X, X, **INTEGERS),
    case("mod of floats", "mod", np.fmod, X, X),
    case("onnx mod", "Mod", np.mod, X, X, **INTEGERS),
    case("gelu", "gelu", tanh_gelu),
    case("onnx gelu", "Gelu", lambda x: x / 2 * (1 + erf(x / math.sqrt(2)))),
    case("aclnn gelu", "aclnnGelu", lambda x, _: tanh_gelu(x), X, X),
    case("aclnn swish", "aclnnSwish", lambda x, _, beta: x / (1 + np.exp(-beta * x)), X, X, scalar_dtypes=("fp32",)),
    case("hard_sigmoid", "hard_sigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    case("onnx hard sigmoid", "HardSigmoid", lambda x: np.clip(x / 5 + 0.5, 0, 1)),
    case("leaky_relu", "leaky_relu", lambda x: np.maximum(x, 0)),
    case("slope", "leaky_relu", lambda x: np.maximum(x, x / 4), attributes={"negative_slope": 0.25}),
    case("reduce_min", "reduce_min", lambda x: x.min(1), attributes=SUM),
    case("onnx reduce min", "ReduceMin", lambda x: x.min(1, keepdims=True), attributes=SUM),
    case("kept", "reduce_max", lambda x: x.max(1, keepdims=True), attributes=SUM | {"keep_dims": True}),
    case("declared", "reduce_sum", lambda x: x.sum(1, keepdims=True), attributes=SUM, output_shapes=((3, 1),)),
    case("no axes", "reduce_sum", lambda x: x, attributes={"axes": []}),
    case("all axes", "reduce_mean", lambda x: x.mean()),
    case("log_sum_exp", "reduce_log_sum_exp", lambda x: np.log(np.exp(x).sum(1)), attributes=SUM),
    case("cast", "cast", lambda x: x.astype(np.int32), attributes={"dst_type": 3}),
    case("tile", "tile", lambda x: np.tile(x, (2, 1)), attributes={"multiples": [2, 1]}),
    case("prelu", "prelu", lambda x, w: np.where(x > 0, x, x * w), (2, 3, 3), (3, 1)),
    case("exp", "exp", np.exp, attributes={"base": -1.0, "scale": 1.0, "shift": 0.0}),
    case(
        "gather_elements",
        "gather_elements",
        lambda x, index: np.take_along_axis(x, index.astype(int), 1),
        *(X, X),
        low=0,
        high=3,
        dtypes=INDEXED,
        attributes={"dim": 1},
    ),
]
UNARY = {
    **{name: getattr(np, name) for name in ("abs", "ceil", "cos", "cosh", "expm1", "floor", "log", "log1p", "round")},
    **{name: getattr(np, name) for name in ("reciprocal", "sign", "sin", "sinh", "sqrt", "tan", "tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "erf": erf,
    "is_inf": np.isinf,
    "is_nan": np.isnan,
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "softsign": lambda x: x / (1 + abs(x)),
}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power}
BINARY |= {"equal": np.equal, "greater": np.greater, "less": np.less}
OTHERS = [
    *(case(name, name, function) for name, function in UNARY.items()),
    *(case(name, name, function, X, (4,)) for name, function in BINARY.items()),
    *(case(x, x, getattr(np, x), X, X, **INTEGERS) for x in ("bitwise_and", "bitwise_or", "bitwise_xor")),
    case("swish", "swish", lambda x: x / (1 + np.exp(-2 * x)), attributes={"scale": 2.0}),
    case("pool", "global_lp_pool", lambda x: np.linalg.norm(x, 3, 3, True), (1, 2, 1, 4), attributes={"p": 3.0}),
    case(
        "scatter_elements",
        "scatter_elements",
        lambda x, _, new: np.vstack([x[:2], new]),
        *(X, (1, 4), (1, 4)),
        dtypes=(*INDEXED, "float32"),
        attributes={"indices": 2},
    ),
    case("reduce_prod", "reduce_prod", lambda x: x.prod(1), attributes=SUM),
    case("cumsum", "cumsum", lambda x: x.cumsum(1) - x, attributes={"axis": 1, "exclusive": True}),
    case("transpose", "transpose", lambda x: x.transpose(1, 2, 0), (2, *X), attributes={"perm": [1, 2, 0]}),
    case("expand", "expand", lambda x: np.stack([x, x]), attributes={"shape": [2, *X]}),
    case("range", "range", lambda *_: np.arange(1, 9, 3), (), (), (), attributes={"start": 1, "limit": 9, "delta": 3}),
    case("gather_nd", "gather_nd", lambda x: x[[2, 0], [1, 3]], attributes={"indices": [[2, 1], [0, 3]]}),
]


def test_the_expected_outputs_have_the_meaning_of_the_name(tmp_path):
    cases = DIFFERENT + OTHERS
    found = verdicts(tmp_path, *(cells for cells, _ in cases), prepare=tmp_path, format="npy")
    for cells, function in cases:
        name = cells["testcase_name"]
        assert found[name].status == "MANUAL_DATA_PREPARED", found[name].result.message
        saved, *inputs = map(np.load, sorted((tmp_path / name).iterdir()))
        with np.errstate(invalid="ignore"):
            expected = function(*(x.astype(float) if x.dtype.kind == "f" else x for x in inputs))
        assert saved.shape == np.shape(expected), name
        np.testing.assert_allclose(saved, expected, rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("target", ["torch:cpu", "generic"])
def test_the_targets_compute_that_meaning(tmp_path, target):
    assert_all_pass(verdicts(tmp_path, *(cells for cells, _ in DIFFERENT), target=target))


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        *((row("a", name, X), "for ONNX's operator") for name in ("where", "max_pool")),
        (row("a", "GELU", X), "write gelu for CANN's operator, Gelu for ONNX's"),
        (row("a", "stateless_randperm", X), "nor one of CANN's that crosskern supports"),
        (row("a", "reduce_mean", X, dtypes=("uint8",)), "CANN's reduce_mean is not supported for integers"),
        (row("a", "abs", X, attributes={"scale": 2}), "with the attribute 'scale'"),
        (row("a", "abs", X, X), "more than 1 input(s)"),
        *(
            (row("a", name, (1, 1, 2, 2, 16), tensor_formats=("NC1HWC0",)), "in the format NC1HWC0")
            for name in ("softmax_v2", "tril", "l2_loss", "dynamic_quant")
        ),
    ],
)
def test_a_meaning_that_the_catalogue_lacks_is_refused(tmp_path, cells, words):
    (found,) = verdicts(tmp_path, cells).values()
    assert found.status == "UNSUPPORTED" and words in found.result.message


def test_cells_as_huaweis_tables_write_them(tmp_path):
    margins = {"paddings": [[0, 1], [2, 0]], "constant_values": 7}
    rows = [
        row("blocked", "relu", (1, 1, 2, 2, 16), tensor_formats=("NC1HWC0",)),
        row("unreduced", "mse_loss", X, X, attributes={"reduction": "mean"}, output_shapes=(X,)),
        row("surplus format", "relu", X, output_shapes=(X,), output_formats=("NHWC", "NHWC")),
        row("inferred", "add", X, X, output_shapes="ELEWISE", output_dtypes=("float32",)),
        row("flat list", "concat_d", X, X, X, attributes={"concat_dim": 1, "N": 3}, output_shapes=((3, 12),)),
        row("lists of one", "add", (X,), (X,)),
        row("number as a flag", "pad_v2", X, (4,), (1,), dtypes=("bool", "int32", "bool"), attributes=margins),
        row("no scalars", "torch.abs", X, scalar_dtypes="(None,None)", tensor_formats=("NCW",)),
    ]
    assert_all_pass(verdicts(tmp_path, *rows))


def test_every_entry_has_an_example_and_the_manual_lists_it():
    assert cann_table.examples().keys() == catalogue.operators().keys()
    assert cann_table.PAGE.read_text() == cann_table.with_list(cann_table.PAGE.read_text()), "run `make format`"
    assert cann_table.TABLE.read_text() == cann_table.table(), "run `make format`"


@pytest.mark.parametrize("target", ["torch:cpu", pytest.param("native", marks=slow)])
def test_the_table_of_every_operator(target, tmp_path):
    found = verdicts(tmp_path, *read_csv(cann_table.TABLE), target=target)
    eager = {name for name, cases in cann_table.examples().items() if not any(case.traces for case in cases)}
    for name in eager if target == "native" else ():
        assert found.pop(name).status == "UNSUPPORTED"
    assert_all_pass(found)


def test_a_golden_hook_wins(tmp_path):
    hooks = "class ModTestSpec:\n    golden = lambda x, y: x % y\nclass MyPadTestSpec:\n    golden = lambda x: x"
    found = verdicts(tmp_path, row("a", "mod", X, X, **INTEGERS), hooks=hooks)["a"]
    assert (found.status, found.reference) == ("FAIL", "the golden hook")
    found = verdicts(tmp_path, row("a", "my_pad", X), hooks=hooks, prepare=tmp_path)["a"]
    assert (found.status, found.reference) == ("MANUAL_DATA_PREPARED", "the golden hook")


def test_a_row_names_one_operator(tmp_path):
    found = verdicts(tmp_path, row("both", "torch.abs", X, op_name="neg"), row("one", "neg", X))
    assert [x.status for x in found.values()] == ["INVALID_CASE", "PASS"]
    assert "row 2, column api_name ('torch.abs'): the row has the op_name 'neg' too" in found["both"].result.message


def test_a_golden_api_need_not_have_the_attributes_that_are_switched_off_or_an_output_tensor(tmp_path):
    attributes = {"stride": [2], "padding": [0], "dilation": [1], "output_padding": [0], "groups": 1}
    rows = [
        row(
            *(name, "torch.ops.aten.convolution", (1, 2, 5), (2, 2, 1), (2,), (1, 2, extent)),
            attributes=attributes | {"transposed": name == "transposed"},
            output_tensor_indexes=(3,),
            golden_api="torch.nn.functional.conv1d",
        )
        for name, extent in (("plain", 3), ("transposed", 9))
    ]
    assert [x.status for x in verdicts(tmp_path, *rows).values()] == ["PASS", "GOLDEN_FAILURE"]
