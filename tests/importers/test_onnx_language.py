"""ONNX Runtime's operators for language models, against ONNX Runtime itself."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import crosskern
from crosskern.errors import RejectedInput
from crosskern.importers import load_graph
from crosskern.ir.evaluate import evaluate
from crosskern.lowering import lower
from crosskern.passes import optimise
from crosskern.targets import TARGETS
from tests.support.graphs import Batch, assert_matches
from tests.support.models import node, run_onnxruntime, save_onnx


def saved(folder, op, operands, outputs=("y",), fed=(0,), **attributes):
    """A model of one node, and its feeds. The operands that are not `fed` are constants; None is left out."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    feeds = {names[n]: operands[n] for n in fed if names[n]}
    constants = {name: x for name, x in zip(names, operands, strict=True) if name and name not in feeds}
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    nodes = [node(op, names, list(outputs), domain=domain, **attributes)]
    path = save_onnx(folder / "model.onnx", nodes, feeds, [name for name in outputs if name], constants)
    (proto := onnx.load(path)).opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, path)
    return path, feeds


def check(path, feeds, tolerance=1e-4):
    results = evaluate(load_graph(path, {}), list(feeds.values()))
    for actual, expected in zip(results, run_onnxruntime(path, feeds), strict=True):
        assert_matches(actual, expected, rtol=tolerance, atol=tolerance)


def nbits(folder, bits=4, zero_points=None, depth=80, channels=7, rows=3, dtype="float32"):
    b, blocks = Batch(), -(-depth // 32)
    zeros = {
        None: None,
        "packed": b.values((channels, -(-blocks * bits // 8)), "uint8"),
        "float": b.values((channels, blocks), dtype) + 8,
    }[zero_points]
    weights, scales = b.values((channels, blocks, 4 * bits), "uint8"), b.values((channels, blocks), dtype) / 2**bits
    operands = [b.values((1, rows, depth), dtype), weights, scales, zeros, None, b.values(channels, dtype)]
    return saved(folder, "MatMulNBits", operands, K=depth, N=channels, bits=bits, block_size=32)


@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, None), (2, "packed")],
)
def test_matmul_nbits(bits, zero_points, tmp_path):
    check(*nbits(tmp_path, bits, zero_points))


def test_matmul_nbits_in_float16(tmp_path):
    check(*nbits(tmp_path, dtype="float16"), tolerance=2e-3)


@pytest.mark.parametrize("rows", [1, 20])
def test_matmul_nbits_stays_as_small_as_its_file(rows, tmp_path):
    path, feeds = nbits(tmp_path, zero_points="packed", depth=256, channels=256, rows=rows)
    with crosskern.compile(path) as network:
        assert_matches(network.run(*feeds.values())[0], run_onnxruntime(path, feeds)[0])
    assert len(lower(optimise(load_graph(path, {})), TARGETS["x86-avx2"]).weights) < 1.05 * path.stat().st_size


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("kind", ["int4", "uint4", "4 bits", "8 bits"])
def test_gather_block_quantized(kind, has_zero_points, tmp_path):
    b, bits = Batch(), 8 if kind == "8 bits" else 4

    def codes(*shape):
        if kind.endswith("bits"):
            return b.values((shape[0], -(-shape[1] * bits // 8)), "uint8")
        return (b.values(shape, "uint8") % 16).astype(getattr(ml_dtypes, kind))

    indices, zeros = np.array([[0, 69, -1], [3, 70, -71]]), codes(70, 3) if has_zero_points else None
    operands = [codes(70, 80), indices, b.values((70, 3)), zeros]
    path, feeds = saved(tmp_path, "GatherBlockQuantized", operands, fed=[1], bits=bits, block_size=32)
    check(path, feeds)
    assert len(lower(optimise(load_graph(path, {})), TARGETS["generic"]).weights) < 1.4 * path.stat().st_size


def test_rms_normalization(tmp_path):
    b = Batch()
    x, skip = b.values((2, 2, 3, 8))
    check(*saved(tmp_path, "SimplifiedLayerNormalization", [x, b.values((3, 8))], axis=1, epsilon=0.5))
    for bias in (None, b.values(8)):
        operands = [x, skip, b.values(8), bias]
        check(*saved(tmp_path, "SkipSimplifiedLayerNormalization", operands, ("y", "", "", "sum"), (0, 1), epsilon=0.5))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "pairs", "attributes"),
    [
        ((2, 3, 16), [[4, 0, 9], [1, 1, 2]], 4, {}),
        ((2, 5, 3, 8), [6], 4, {}),
        ((1, 3, 16), [[2, 3, 4]], 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(shape, positions, pairs, attributes, interleaved, tmp_path):
    b = Batch()
    operands = [b.values(shape), np.array(positions), *b.values((2, 10, pairs))]
    check(*saved(tmp_path, "RotaryEmbedding", operands, fed=(0, 1), interleaved=interleaved, **attributes))


def attending(folder, tokens, held, last, total, is_packed=False, **attributes):
    b, batch = Batch(), len(last)
    new = [b.values((batch, tokens, heads * 16)) for heads in (4, 2, 2)]
    past = [None, None] if held is None else b.values((2, batch, 2, held, 16))
    tables = b.values((2, 12, 8)) if attributes.get("do_rotary") else []
    new = [np.concatenate(new, -1), None, None] if is_packed else new
    operands = [*new, *past, np.array(last, np.int32), np.array(total, np.int32), *tables]
    outputs = "y", "keys", "values"
    return saved(folder, "GroupQueryAttention", operands, outputs, range(6), num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1, "scale": 0.1},
        {"do_rotary": 1, "rotary_interleaved": 1, "is_packed": True},
        {"local_window_size": 2},
        {"softcap": 1.5},
    ],
    ids=["plain", "rotary", "packed", "window", "softcap"],
)
@pytest.mark.parametrize(
    ("tokens", "held", "last", "total"),
    [
        (4, None, [3], 4),
        (4, 0, [3, 3], 4),
        (4, 0, [3, 1], 4),
        (4, 9, [3], 4),
        (1, 5, [5, 2], 6),
        (1, 9, [3, 6], 7),
        (3, 5, [7], 8),
        (3, 9, [4], 5),
    ],
    ids=[
        "no past",
        "prompt",
        "padded prompt",
        "prompt in a buffer",
        "token",
        "token in a buffer",
        "chunk",
        "chunk in a buffer",
    ],
)
def test_group_query_attention(tokens, held, last, total, attributes, tmp_path):
    check(*attending(tmp_path, tokens, held, last, total, **attributes))


def test_attention_beyond_its_cache_is_rejected(tmp_path):
    path, feeds = attending(tmp_path, 1, 5, [5, 2], 6, do_rotary=1)
    with crosskern.compile(path) as network:
        for actual, expected in zip(network.run(*feeds.values()), run_onnxruntime(path, feeds), strict=True):
            assert_matches(actual, expected)
        with pytest.raises(RejectedInput, match="seqlens_k is not within 0 to 5"):
            network.run(*(feeds | {"x5": np.array([6, 2], np.int32)}).values())
