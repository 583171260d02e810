"""The operators that ONNX Runtime's optimisers write, against ONNX Runtime itself."""

import numpy as np
import onnx
import onnxruntime
import pytest

import crosskern
from crosskern.errors import InputError, RejectedInput
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from tests.importers.test_onnx_language import check, saved
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx

LOWEST = float(np.finfo(np.float32).min)


def ints(values):
    return np.array(values, np.int32)


def results(path, feeds):
    return evaluate(load_graph(path, {}), list(feeds.values()))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, []) for name in ("Relu", "Tanh", "Sigmoid", "HardSwish")),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, parameters, tmp_path):
    v = Batch().values
    operands = [v((2, 4, 7, 6)), v((6, 2, 3, 2)) / 3, v(6), v((2, 6, 4, 4))]
    geometry = {"group": 2, "pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2]}
    attributes = {"activation": activation, **({"activation_params": parameters} if parameters else {}), **geometry}
    for count in (2, 4):
        check(*saved(tmp_path, "FusedConv", operands[:count], **attributes))


@pytest.mark.parametrize(
    "activation",
    [
        "Celu",
        "Elu",
        "HardSigmoid",
        "LeakyRelu",
        "ParametricSoftplus",
        "Relu",
        "ScaledTanh",
        "Selu",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Tanh",
        "ThresholdedRelu",
    ],
)
def test_fused_gemm(activation, tmp_path):
    v, parameters = Batch().values, {"activation_alpha": 0.3, "activation_beta": 0.6, "activation_gamma": 1.5}
    scales = {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    check(*saved(tmp_path, "FusedGemm", [v((5, 3)), v((4, 5)), v(4)], activation=activation, **parameters, **scales))


@pytest.mark.parametrize(
    ("a", "b", "flags"),
    [
        ((2, 5, 3), (5, 4), ["transA"]),
        ((5,), (2, 4, 5), ["transA", "transB"]),
        ((3, 2, 6, 5), (5, 2, 6, 4), ["transBatchA", "transBatchB"]),
        ((5, 2, 6, 3), (4, 2, 6, 5), ["transBatchA", "transBatchB", "transA", "transB"]),
    ],
)
def test_fused_matmul(a, b, flags, tmp_path):
    check(*saved(tmp_path, "FusedMatMul", [*map(Batch().values, (a, b))], alpha=0.3, **dict.fromkeys(flags, 1)))


@pytest.mark.parametrize(
    ("op", "count", "attributes"),
    [
        ("Gelu", 1, {}),
        ("BiasGelu", 2, {}),
        ("FastGelu", 1, {}),
        ("FastGelu", 2, {}),
        ("QuickGelu", 1, {"alpha": 1.0}),
        ("QuickGelu", 1, {}),
    ],
)
def test_gelus(op, count, attributes, tmp_path):
    v = Batch().values
    check(*saved(tmp_path, op, [2 * v((2, 3, 16)), v(16)][:count], **attributes), tolerance=1e-5)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("count", [3, 5])
def test_skip_layer_normalization(skip, count, tmp_path):
    operands = [*map(Batch().values, [(2, 3, 8), skip, 8, 8, 8])][:count]
    check(*saved(tmp_path, "SkipLayerNormalization", operands, ("y", "mean", "inverse", "sum"), epsilon=0.5))


def embedding(folder, words, segments=None, mask=None, positions=None):
    v = Batch().values
    tables = [v((9, 8)), v((5, 8)), None if segments is None else v((2, 8))]
    operands = [words, segments, *tables, v(8), v(8), mask, positions]
    return saved(folder, "EmbedLayerNormalization", operands, ("y", "lengths", "sum"), (0, 1, 7, 8), epsilon=0.5)


def test_embed_layer_normalization(tmp_path):
    words, flags = ints([[0, 8, 3], [2, 2, 7]]), ints([[1, 1, 0], [0, 1, 0]])
    check(*embedding(tmp_path, words))
    check(*embedding(tmp_path, words, flags, flags, words % 5))
    check(*embedding(tmp_path, words, positions=ints([[4, 0, 2]])))
    with pytest.raises(RejectedInput, match="an index is not within 0 to 8"):
        results(*embedding(tmp_path, words - 1))


def masks(keys):
    flags = Batch().values((2, 3, keys), "bool").astype(np.int32)
    flags[0, :, 0] = 0  # so the first query of a causal layer sees only padding
    return {
        "none": None,
        "ends": ints([2, 0]),
        "ends and starts": ints([keys, 2, 1, 0]),
        "ends and offsets": ints([2, 3, 0, 3, 6, 0, keys, 2 * keys]),
        "keys": flags[:, 0],
        "scores": flags,
        "one flag": ints([[1], [1]]),
    }


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("held", [0, 2])
@pytest.mark.parametrize("mask", masks(1))
def test_attention(mask, held, unidirectional, tmp_path):
    v = Batch().values
    past, added = (v((2, 2, 2, held, 4)), None) if held else (None, v((1, 2, 3, 3)))
    operands = [v((2, 3, 6)), v((6, 24)) / 2, v(24), masks(held + 3)[mask], past, added]
    for filter_value in (-3.0, LOWEST):
        attributes = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": filter_value}
        check(*saved(tmp_path, "Attention", operands, ("y", "present"), (0, 3, 4), **attributes))


def test_a_mask_for_another_batch_is_refused(tmp_path):
    operands = [*map(Batch().values, [(2, 3, 6), (6, 24), 24]), ints([1, 2, 3])]
    with pytest.raises(InputError, match="its mask of 3 positions does not fit a batch of 2"):
        results(*saved(tmp_path, "Attention", operands, num_heads=2))


def test_attention_with_narrower_values(tmp_path):
    v = Batch().values
    check(*saved(tmp_path, "Attention", [v((2, 3, 6)), v((6, 20))], num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.1))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", ["none", "ends", "ends and offsets", "keys", "scores"])
def test_multi_head_attention(mask, unidirectional, tmp_path):
    v = Batch().values
    operands = [*v((3, 2, 3, 8)), v(24), masks(5)[mask], v((2, 1, 3, 5)), *v((2, 2, 2, 2, 4))]
    attributes = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    check(*saved(tmp_path, "MultiHeadAttention", operands, ("y", "keys", "values"), range(8), **attributes))


def test_cross_attention(tmp_path):
    v = Batch().values
    for operands in ([v((2, 5, 8)), v((2, 5, 6)), v(22)], [*v((2, 2, 2, 5, 4)), v(24)]):
        check(*saved(tmp_path, "MultiHeadAttention", [v((2, 3, 8)), *operands], num_heads=2, scale=0.7))
    with pytest.raises(InputError, match="its queries and new keys differ in number"):
        results(*saved(tmp_path, "MultiHeadAttention", [v((2, 3, 8)), *operands], num_heads=2, unidirectional=1))


def test_multi_head_attention_with_a_cache_of_fixed_length(tmp_path):
    v = Batch().values
    operands = [*v((3, 2, 1, 8)), None, None, None, *v((2, 2, 2, 6, 4)), ints([3])]
    check(*saved(tmp_path, "MultiHeadAttention", operands, ("y", "keys", "values"), range(9), num_heads=2))


def test_packed_attention_equals_unpacked(tmp_path):
    v = Batch().values
    parts, bias = v((3, 2, 5, 2, 4)), v(24)
    apart = [x.reshape(2, 5, 8) for x in parts]
    (expected,) = run_onnxruntime(*saved(tmp_path, "MultiHeadAttention", [*apart, bias], num_heads=2))
    for packed in ([np.stack(parts, 3), None], [apart[0], np.stack(parts[1:], 3)]):
        assert_matches(*results(*saved(tmp_path, "MultiHeadAttention", [*packed, None, bias], num_heads=2)), expected)


# ONNX Runtime runs these only on GPUs, so each is compared with the standard operators that the optimiser replaces.
NHWC, NCHW = {"perm": [0, 2, 3, 1]}, {"perm": [0, 3, 1, 2]}
GPU_ONLY = {
    "BiasAdd": ([(2, 3, 4), 4, (2, 3, 4)], {}, [node("Sum", ["x0", "x1", "x2"], ["y"])]),
    "BiasSplitGelu": (
        [(2, 3, 8), 8],
        {},
        [
            node("Add", ["x0", "x1"], ["sum"]),
            node("Split", ["sum"], ["a", "b"], axis=-1, num_outputs=2),
            node("Gelu", ["b"], ["gate"]),
            node("Mul", ["a", "gate"], ["y"]),
        ],
    ),
    "GemmFastGelu": (
        [(3, 4), (4, 5), 5],
        {},
        [node("Gemm", ["x0", "x1", "x2"], ["sum"]), node("Gelu", ["sum"], ["y"], approximate="tanh")],
    ),
    **{
        f"BiasSoftmax {inner}": (
            [(2, 2, 3, 4), bias],
            {"axis": -1, "is_inner_broadcast": inner},
            [node("Add", ["x0", "x1"], ["sum"]), node("Softmax", ["sum"], ["y"])],
        )
        for inner, bias in enumerate([(3, 4), (2, 1, 1, 4)])
    },
    "NhwcConv": (
        [(1, 5, 6, 4), (3, 2, 3, 4), 3],
        {"strides": [2, 1]},
        [
            *(node("Transpose", [f"x{n}"], [f"t{n}"], **NCHW) for n in range(2)),
            node("Conv", ["t0", "t1", "x2"], ["z"], strides=[2, 1]),
            node("Transpose", ["z"], ["y"], **NHWC),
        ],
    ),
    "GroupNorm": (
        [(2, 6, 3, 4), 6, 6],
        {"groups": 2, "activation": 0, "channels_last": 0},
        [node("GroupNormalization", ["x0", "x1", "x2"], ["y"], num_groups=2)],
    ),
    "SkipGroupNorm": (
        [(2, 3, 4, 6), 6, 6, (2, 1, 1, 6), 6],
        {"groups": 3, "activation": 1, "epsilon": 0.5},
        [
            node("Sum", ["x0", "x3", "x4"], ["sum"]),
            node("Transpose", ["sum"], ["t"], **NCHW),
            node("GroupNormalization", ["t", "x1", "x2"], ["normal"], num_groups=3, epsilon=0.5),
            node("Sigmoid", ["normal"], ["gate"]),
            node("Mul", ["normal", "gate"], ["z"]),
            node("Transpose", ["z"], ["y"], **NHWC),
        ],
    ),
}


@pytest.mark.parametrize("name", GPU_ONLY)
def test_operators_for_gpus(name, tmp_path):
    shapes, attributes, nodes = GPU_ONLY[name]
    path, feeds = saved(tmp_path, name.split()[0], [*map(Batch().values, shapes)], fed=range(len(shapes)), **attributes)
    plain = save_onnx(tmp_path / "plain.onnx", nodes, feeds, ["y"], opset=21)
    assert_matches(*results(path, feeds), *run_onnxruntime(plain, feeds))


def test_a_fused_encoder_with_open_sizes(tmp_path):
    v, fused = Batch().values, {"domain": "com.microsoft"}
    weights = {
        "words": v((9, 16)),
        "places": v((8, 16)),
        "gamma": v(16),
        "beta": v(16),
        "qkv": v((16, 48)) / 4,
        "b": v(48),
    }
    nodes = [
        node(
            "EmbedLayerNormalization",
            ["ids", "", "words", "places", "", "gamma", "beta", "mask"],
            ["x", "ends"],
            **fused,
        ),
        node("Attention", ["x", "qkv", "b", "ends"], ["a"], num_heads=2, **fused),
        node("SkipLayerNormalization", ["a", "x", "gamma", "beta"], ["n"], **fused),
        node("MultiHeadAttention", ["n", "x", "a", "b", "mask"], ["y"], num_heads=2, unidirectional=1, **fused),
    ]
    path = save_onnx(
        tmp_path / "model.onnx", nodes, dict.fromkeys(["ids", "mask"], ("batch", "length")), ["y"], weights
    )
    (proto := onnx.load(path)).opset_import.add(version=1, **fused)
    for value in proto.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.INT32
    onnx.save(proto, path)
    with crosskern.compile(path, dims={"batch": (1, 3), "length": (1, 8)}) as network:
        for ends, count in (([1], 1), ([5, 2], 5), ([3, 8, 1], 8)):
            mask = ints(np.arange(count) < np.array(ends)[:, None])
            feeds = {"ids": ints(v(mask.shape, "uint8") % 9), "mask": mask}
            assert_matches(*network.run(*feeds.values()), *run_onnxruntime(path, feeds))


def test_a_graph_for_one_processor_is_refused_with_the_level_to_use(tmp_path):
    x, weights = np.ones((1, 16, 5, 5), np.float32), {"w": Batch().values((16, 16, 3, 3))}
    plain = save_onnx(
        tmp_path / "plain.onnx", [node("Conv", ["x", "w"], ["c"]), node("Relu", ["c"], ["y"])], {"x": x}, ["y"], weights
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path := tmp_path / "optimised.onnx"), 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(plain, options)
    assert [layer.op_type for layer in onnx.load(path).graph.node] == ["FusedConv"]
    assert_matches(*results(path, {"x": x}), *run_onnxruntime(plain, {"x": x}))

    # Whether the highest level writes this depends on the host's processor.
    save_onnx(path, [node("Conv", ["x", "w"], ["y"], domain="com.microsoft.nchwc")], {"x": x}, ["y"], weights)
    with pytest.raises(InputError, match="ORT_ENABLE_EXTENDED"):
        load_graph(path, {})
