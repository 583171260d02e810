"""The references of aclnn, torch and torch_npu calls, against NumPy. The kernels behind some have their own tests."""

import math

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from crosskern.optables import kernels
from crosskern.optables.cells import flattened
from crosskern.optables.data import is_inexact
from crosskern.optables.hooks import Hooks
from crosskern.optables.reference import make_inputs, with_expected
from crosskern.optables.table import read_table
from tests.support.catalogue import assert_close, by_differences
from tests.support.products import convolved
from tests.support.tables import assert_all_pass, row, verdicts, write_table

A, B, C = (3, 5), (5, 4), (3, 4)
BATCHES = (2, *A), (2, *B)
WEIGHTED = {"scalar_dtypes": ("fp32",) * 2, "attributes": {"beta": 0.5, "alpha": -3, "cubeMathType": 0}}
WINDOW = {"stride": [2, 1], "dilation": [1, 2], "transposed": False, "outputPadding": [0, 0], "groups": 2}
IMAGE, FILTERS, UNEVEN = (2, 4, 5, 6), (6, 2, 2, 2), [(1, 0), (0, 2)]
POSITIVE = {"input_data_ranges": ((1, 3),)}


def case(operator, *shapes, expected, **cells):
    return pytest.param(row("a", operator, *shapes, **cells), expected, id=operator)


def conv(x, w, pads=UNEVEN):
    return convolved(x, w, np.array([2, 1]), pads, np.array([1, 2]))


def conv_gradients(dy, x, w):
    return by_differences(lambda x: conv(x, w), x, dy), by_differences(lambda w: conv(x, w), w, dy)


def unpacked(scale):
    floats = scale.astype(np.uint32).view(np.float32)
    assert floats.all(), "a scale of zero would let any kernel pass"
    return floats


def swiglu(x):
    gate, linear = np.split(x, 2, -1)
    return gate / (1 + np.exp(-gate)) * linear


def in_float8(x, *_):
    scales = abs(swiglu(x)).max(-1, keepdims=True) / 448
    return (swiglu(x) / scales).astype(float8_e4m3fn), scales, None


def from_tiles(w):
    """FRACTAL_NZ keeps tiles of 16 rows and 32 columns, a column of tiles after another."""
    k, n = np.indices(w.shape)
    return w.ravel()[n // 32 * (w.shape[0] * 32) + k * 32 + n % 32]


def grouped_weights(x, w, scale, offset, *rest):
    return x @ ((w + offset.repeat(2, 0)) * scale.repeat(2, 0)) + rest[2]


def by_token(a, b, scale, _, tokens, bias):
    return (a @ b + bias) * scale * tokens[:, None]


def written(x, index, values):
    result = x.copy()
    result[index] = values
    return result


def in_cache(cache, starts, runs):
    return written(cache, (np.arange(2)[:, None], 0, starts[:, None] + np.arange(2)), runs[:, 0])


def runs_of(x):
    is_first = np.diff(x, prepend=x[0] - 1) != 0
    return x[is_first], is_first.cumsum() - 1, None


def indexed(low, high):
    return {"dtypes": ("fp32", "int32", "fp32"), "input_data_ranges": (None, (low, high), None)}


PAIR, CACHE = (A, B), ((2, 1, 5, 3), (2,), (2, 1, 2, 3))
ONLY_WEIGHTS = (3, 4), (4, 5), (2, 5), (2, 5), None, None, (5,)
CASES = [
    case("aclnnAbs", A, A, expected=abs),
    case("aclnnLogdet", (9, 3, 3), (9,), expected=lambda x: np.log(np.linalg.det(x))),
    case("aclnnNonzeroV2", A, (2, 15), dtypes=("int32", "int64"), expected=lambda x: np.array(np.nonzero(x))),
    *(case(name, A, B, C, expected=np.matmul) for name in ("aclnnMatmul", "aclnnMm")),
    *(case(name, A, B, expected=np.matmul) for name in ("torch.matmul", "torch.mm")),
    case("aclnnBatchMatMul", *BATCHES, (2, *C), dtypes=("fp16", "fp16", "fp32"), expected=np.matmul),
    case("torch.bmm", *BATCHES, expected=np.matmul),
    *(
        case(name, bias, *operands, *out, expected=lambda c, a, b, f=f: 0.5 * c - 3 * f(a @ b), **cells)
        for word, bias, operands, f in [
            ("Addmm", C, (A, B), lambda y: y),
            ("Addbmm", C, BATCHES, sum),
            ("Baddbmm", (2, *C), BATCHES, lambda y: y),
        ]
        for name, out, cells in [
            (f"aclnn{word}", [bias], WEIGHTED),
            (f"aclnnInplace{word}", [], WEIGHTED),
            (f"torch.{word.lower()}", [], {"attributes": {"beta": 0.5, "alpha": -3}}),
        ]
    ),
    case("aclnnBitwiseAndTensorOut", A, A, A, dtypes=("int8",), expected=np.bitwise_and),
    case(
        "aclnnBucketize",
        *(A, (9,), A),
        dtypes=("fp32", "fp32", "int32"),
        attributes={"outInt32": True, "right": False},
        expected=lambda x, bounds: (x[..., None] > bounds).sum(-1),
    ),
    case(
        "aclnnEmbeddingDenseBackward",
        *((2, 3, 4), (6, 1), (5, 4)),
        attributes={"numWeights": 5, "paddingIdx": 1, "scaleGradByFreq": False},
        expected=lambda dy, i: ((i == np.arange(5)) & (i != 1)).T @ dy.reshape(6, 4),
        **indexed(0, 4),
    ),
    case("aclnnGatherNd", A, (4, 2), (4,), expected=lambda x, i: x[i[:, 0], i[:, 1]], **indexed(0, 9)),
    case("aclnnGatherV2", A, (4,), C, attributes={"dim": -1}, expected=lambda x, i: x[:, i], **indexed(0, 4)),
    case(
        "aclnnInplaceIndexCopy",
        *(A, (1,), (3, 1)),
        attributes={"dim": 1},
        expected=lambda x, _, new: written(x, np.s_[:, 2:3], new),
        **indexed(2, 2),
    ),
    case(
        "aclnnIndexFillTensor",
        *(A, A),
        attributes={"dim": -1, "index": [3, 0], "value": 7},
        scalar_dtypes=("fp32",),
        expected=lambda x: written(x, np.s_[:, [0, 3]], 7),
    ),
    case(
        "aclnnMaxV2",
        *(A, (3, 1)),
        attributes={"dims": [-1], "keepDims": True, "noopWithEmptyDims": True},
        expected=lambda x: x.max(1, keepdims=True),
    ),
    case(
        "aclnnRepeatInterleaveWithDim",
        *(A, (3,), (6, 5)),
        attributes={"dim": 0, "outputSize": 6},
        expected=lambda x, _: x.repeat(2, 0),
        **indexed(2, 2),
    ),
    *(
        case(
            "aclnnInplaceScatter",
            *(A, (3, 1), (3, 1)),
            attributes={"dim": 1, "reduce": code},
            expected=lambda x, _, new, join=join: written(x, np.s_[:, 2:3], join(x[:, 2:3], new)),
            **indexed(2, 2),
        )
        for code, join in enumerate([lambda _, new: new, np.add, np.multiply])
    ),
    case("aclnnInplaceScatterUpdate", *CACHE, attributes={"axis": -2}, expected=in_cache, **indexed(0, 3)),
    *(
        case(
            name,
            *(*CACHE, (3,)),
            dtypes=("int8", "int32", "fp32", "fp32"),
            input_data_ranges=(None, (0, 3), None, (0.02, 0.1)),
            attributes={"axis": -2, "quantAxis": -1, "reduction": 1},
            expected=lambda cache, starts, runs, scales: in_cache(cache, starts, np.round(runs / scales)),
        )
        for name in ("aclnnInplaceQuantScatter", "aclnnInplaceQuantScatterV2")
    ),
    case(
        "aclnnUniqueConsecutive",
        *[(20,)] * 4,
        dtypes=("int64",),
        input_data_ranges=((0, 2),),
        attributes={"returnInverse": True, "returnCounts": False, "dim": 1000},
        output_tensor_indexes=(1, 2, 3),
        expected=runs_of,
    ),
    case("aclnnForeachLog1p", PAIR, PAIR, expected=lambda *x: list(map(np.log1p, x)), **POSITIVE),
    case("aclnnForeachSubScalar", PAIR, (1,), PAIR, expected=lambda a, b, s: [a - s, b - s]),
    case(
        "aclnnForeachSubScalarV2",
        *(PAIR, PAIR),
        scalar_dtypes=("fp32",),
        scalar_data_ranges=((3, 3),),
        expected=lambda a, b: [a - 3, b - 3],
    ),
    case(
        "aclnnForeachDivScalarList",
        *(PAIR, PAIR),
        scalar_dtypes=(("fp32", "fp32"),),
        attributes={"scalars": [2, -4]},
        expected=lambda a, b: [a / 2, b / -4],
    ),
    case(
        "aclnnEinsum",
        *(((2, 3, 2, 5), (2, 3, 2, 4, 5)), (2, 3, 2, 4)),
        attributes={"equation": "abcd,abced->abce"},
        expected=lambda x, y: (x[..., None, :] * y).sum(-1),
    ),
    case(
        "aclnnConvolution",
        *(IMAGE, FILTERS, (6,), (2, 6, 3, 6)),
        attributes=WINDOW | {"padding": [1, 0, 0, 2], "enable_hf32": True},
        expected=lambda x, w, b: conv(x, w) + b[:, None, None],
    ),
    case(
        "aclnnConvolution",
        *((1, 1, 4), (1, 1, 3), None, (1, 1, 8)),
        attributes={
            "stride": [2],
            "dilation": [1],
            "groups": 1,
            "transposed": True,
            "padding": [1],
            "outputPadding": [1],
        },
        expected=lambda x, w, _: np.convolve(np.kron(x[0, 0], [1, 0]), w[0, 0])[None, None, 1:9],
    ),
    case(
        "torch.ops.aten.convolution",
        *(IMAGE, FILTERS, None, (2, 6, 3, 4)),
        attributes=WINDOW | {"padding": [1, 0]},
        output_tensor_indexes=(3,),
        expected=lambda x, w, _: conv(x, w, [(1, 1), (0, 0)]),
    ),
    case(
        "aclnnConvDepthwise2d",
        *(IMAGE, (8, 1, 2, 2), (8,), (2, 8, 3, 4)),
        attributes={"kernelSize": [2, 2], "stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]},
        expected=lambda x, w, b: conv(x, w, [(1, 1), (0, 0)]) + b[:, None, None],
    ),
    *(
        case(
            "aclnnConvolutionBackward",
            *((2, 6, 3, 6), IMAGE, FILTERS, IMAGE, FILTERS, (6,)),
            attributes=WINDOW | {"padding": [1, 0, 0, 2], "biasSizes": [6], "outputMask": mask},
            output_tensor_indexes=(3, 4, 5),
            expected=expected,
        )
        for mask, expected in [
            ([True, True, False], lambda dy, x, w: (*conv_gradients(dy, x, w), None)),
            ([False, False, True], lambda dy, *_: (None, None, dy.sum((0, 2, 3)))),
        ]
    ),
    case(
        "aclnnQuantConvolution",
        *(IMAGE, FILTERS, None, (6,), None, (2, 6, 3, 6)),
        dtypes=("int8", "int8", None, "int64", None, "fp16"),
        attributes=WINDOW | {"padding": [1, 0, 0, 2], "offsetx": 3, "roundMode": ""},
        expected=lambda x, w, _, scale, __: (
            conv(np.pad(x, [(0, 0), (0, 0), *UNEVEN], constant_values=3), w, None) * unpacked(scale)[:, None, None]
        ),
    ),
    case(
        "torch_npu.npu_quant_conv2d",
        *(IMAGE, FILTERS, (6,)),
        dtypes=("float8_e4m3fn", "float8_e4m3fn", "int64"),
        attributes={"strides": [2, 1], "pads": [1, 0], "dilations": [1, 2], "groups": 2, "output_dtype": "float32"},
        expected=lambda x, w, scale: conv(x, w, [(1, 1), (0, 0)]) * unpacked(scale)[:, None, None],
    ),
    case(
        "aclnnFusedMatmul",
        *(A, B, (4,), C, C),
        attributes={"fusedOpType": "mul", "cubeMathType": 0},
        expected=lambda a, b, bias, c: (a @ b + bias) * c,
    ),
    case(
        "torch_npu.npu_fused_matmul",
        *(A, B),
        attributes={"fused_op_type": "gelu_erf"},
        expected=lambda a, b: a @ b * (1 + np.vectorize(math.erf)(a @ b / math.sqrt(2))) / 2,
    ),
    case(
        "aclnnQuantMatmulV3",
        *(A, B[::-1], (4,), None, (4,), C),
        dtypes=("int8", "int8", "uint64", None, "int32", "fp16"),
        attributes={"transposeX1": False, "transposeX2": True},
        expected=lambda a, b, scale, _, bias: (a @ b.T + bias) * unpacked(scale),
    ),
    case(
        "aclnnQuantMatmulV4",
        *(A, B, (4,), None, (3,), (4,), C),
        dtypes=("int8", "int8", "fp32", None, "fp32", "int32", "fp16"),
        expected=by_token,
    ),
    case(
        "torch_npu.npu_quant_matmul",
        *(A, B, (4,), None, (3,), (4,)),
        dtypes=("int8", "int8", "fp32", None, "fp32", "int32"),
        attributes={"output_dtype": 15, "scale_dtype": 6, "x1_dtype": 258},
        output_dtypes=("bfloat16",),
        expected=by_token,
    ),
    case(
        "aclnnQuantMatmulV5",
        *(A, B, (3,), (4,), None, None, None, None, (4,), C),
        dtypes=("int8", "int8", "fp32", "fp32", None, None, None, None, "fp32", "fp16"),
        attributes={"groupSize": 0},
        expected=lambda a, b, tokens, scale, *rest: a @ b * scale * tokens[:, None] + rest[-1],
    ),
    *(
        case(
            name,
            *ONLY_WEIGHTS,
            *out,
            dtypes=("fp16", "int8", *["fp16"] * (5 + len(out))),
            attributes=attributes,
            expected=grouped_weights,
        )
        for name, out, attributes in [
            ("aclnnWeightQuantBatchMatmulV2", [(3, 5)], {"antiquantGroupSize": 2, "transposeWeight": True}),
            ("aclnnWeightQuantBatchMatmulV3", [(3, 5)], {"antiquantGroupSize": 2, "innerPrecise": 1}),
            ("torch_npu.npu_weight_quant_batchmatmul", [], {"antiquant_group_size": 2}),
        ]
    ),
    case(
        "aclnnWeightQuantBatchMatmulNz",
        *((3, 32), (32, 64), (64,), None, None, None, None, (3, 64)),
        dtypes=("fp16", "int8", *["fp16"] * 6),
        tensor_formats=("ND", "FRACTAL_NZ"),
        tensor_storage_shapes=(None, (2, 2, 16, 32)),
        expected=lambda x, w, scale, *_: x @ (from_tiles(w) * scale),
    ),
    case(
        "aclnnSwigluGroup",
        *((3, 8), (3, 1), (2,), C),
        dtypes=("fp32", "fp32", "int64", "fp32"),
        attributes={"clampLimit": -1.0, "groupIndex": [1, 1]},
        expected=lambda x, weight, _: swiglu(x) * weight * [[1], [1], [0]],
    ),
    case(
        "aclnnSwigluGroupQuant",
        *((2, 256), None, None, None, (2, 128), (2, 1), (2, 128)),
        dtypes=("fp16", None, None, None, "float8_e4m3fn", "fp32", "fp16"),
        attributes={"dstType": 36, "quantMode": 0, "outputOrigin": False},
        output_tensor_indexes=(4, 5, 6),
        expected=in_float8,
    ),
    case(
        "aclnnFusedCrossEntropyLossWithMaxSum",
        *((3,), (3,), (3,), None, None, A, (3,), A),
        attributes={"labelSmoothing": 0.0},
        output_tensor_indexes=(6, 7),
        expected=lambda most, sums, own, _, __, x: (np.log(sums) - own, np.exp(x - most[:, None]) / sums[:, None]),
        **POSITIVE,
    ),
]


def data_of(cells, folder):
    (parsed,) = read_table(write_table(folder / "cases.csv", cells)).rows
    assert not parsed.fault
    return parsed, with_expected(parsed, Hooks(), make_inputs(parsed, Hooks(), 0))


@pytest.mark.parametrize(("cells", "expected"), CASES)
def test_the_reference_agrees_with_numpy(tmp_path, cells, expected):
    parsed, data = data_of(cells, tmp_path)
    inputs = [x for n, x in enumerate(data.views(parsed)) if n not in parsed.positions(parsed.outs)]
    inputs = [x if x is None else x.astype(float if is_inexact(x.dtype) else np.int64) for x in inputs]
    with np.errstate(invalid="ignore"):
        assert_close(data.expected, flattened(expected(*inputs)), 1e-5, "the reference")
    assert not data.warnings


def test_every_call_with_a_kernel_has_a_case():
    assert set(kernels.KERNELS) <= {x.id for x in CASES}


def test_such_a_call_runs_as_its_kernel_on_other_targets(tmp_path):
    rows = [x.values[0] | {"testcase_name": x.id} for x in CASES if x.id in kernels.KERNELS and "aclnn" in x.id]
    found = verdicts(tmp_path, *(cells | {"absolute_precision": 1e-2} for cells in rows))
    assert_all_pass(found)
    assert "the row ran as torch.bucketize" in found.pop("aclnnBucketize").result.warnings[0]
    assert all("the row ran as CANN's" in x.result.warnings[0] for x in found.values())


def test_rows_that_a_kernel_skips_start_as_the_reference_has_them(tmp_path):
    _, data = data_of(next(x.values[0] for x in CASES if x.id == "aclnnSwigluGroup"), tmp_path)
    assert np.array_equal(data.storages[-1][2], data.expected[0][2])


def test_what_no_reference_computes_is_refused(tmp_path):
    whole = {"dtypes": ("int8", "int8", "fp32")}
    padded = {"tensor_formats": ("ND", "FRACTAL_NZ"), "tensor_storage_shapes": (None, (1, 1, 16, 32))}
    found = verdicts(
        tmp_path,
        row("channels last", "aclnnConvolution", IMAGE, FILTERS, None, IMAGE, tensor_formats=("NHWC",)),
        row("tiles", "aclnnMatmul", A, B, C, tensor_formats=("ND", "FRACTAL_NZ")),
        row("padded tiles", "aclnnWeightQuantBatchMatmulNz", A, B, (4,), C, **padded),
        row("bias", "aclnnQuantConvolution", IMAGE, FILTERS, (6,), (6,), None, IMAGE),
        row("other bytes", "torch_npu.npu_quant_matmul", A, B, (4,), attributes={"x1_dtype": 292}, **whole),
        row("attribute", "aclnnSwigluGroup", (3, 8), None, None, C, attributes={"gluAlpha": 2}),
        row("elementwise", "aclnnAbs", IMAGE, IMAGE, tensor_formats=("NHWC",)),
        prepare=tmp_path,
    )
    assert found.pop("elementwise").status == "MANUAL_DATA_PREPARED"
    assert {x.status for x in found.values()} == {"UNSUPPORTED"}
