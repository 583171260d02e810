"""Keras' attention layers."""

import math
from collections.abc import Sequence
from typing import Any

from crosskern.importers.keras.activations import listed
from crosskern.importers.keras.weights import Weights, biased, expect
from crosskern.importers.model import Converter, choice, require
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.attention import CAUSAL, attention, merge_heads, split_heads
from crosskern.ops.basic import apply, broadcast, cast, constant, reshape
from crosskern.ops.linear import matmul
from crosskern.ops.positional import triangle
from crosskern.ops.reductions import reduce, softmax


def _multi_head(
    query: Node,
    value: Node,
    key: Node | None = None,
    *,
    weights: Weights,
    num_heads: int,
    key_dim: int,
    value_dim: int | None,
    use_bias: bool,
    output_shape: Any = None,
    attention_axes: Any = None,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Node]:
    require("the rank of its query", query.rank, 3)
    require("attention_axes", tuple(listed(attention_axes)), (), (1,))
    sources, depths = (query, key or value, value), (key_dim, key_dim, value_dim or key_dim)
    final = listed(output_shape) or [query.shape[-1]]
    pairs = [([x.shape[-1], num_heads, n], [num_heads, n]) for x, n in zip(sources, depths, strict=True)]
    pairs.append(([num_heads, depths[2], *final], final))
    per_projection = 2 if use_bias else 1
    expect(weights, *(shape for pair in pairs for shape in pair[:per_projection]))

    def project(x: Node, number: int) -> Node:
        w, *bias = weights[number * per_projection : (number + 1) * per_projection]
        return biased(matmul(x, reshape(w, (x.shape[-1], -1))), [reshape(b, (-1,)) for b in bias])

    q, k, v = (split_heads(project(cast(x, FLOAT32), number), num_heads) for number, x in enumerate(sources))
    result = attention(q, k, v, band=CAUSAL if use_causal_mask else None)
    y = reshape(project(merge_heads(result.output), 3), (*query.shape[:2], *final))
    return [y, result.weights] if return_attention_scores else [y]


def _weighted(scores: Node, value: Node, is_causal: bool, returns_weights: bool) -> list[Node]:
    if is_causal:
        is_seen = triangle(broadcast(constant(True), scores.shape[-2:]), is_lower=True)
        scores = apply(select, is_seen, scores, -math.inf)
    weights = softmax(scores, [-1])
    return [matmul(weights, value), weights] if returns_weights else [matmul(weights, value)]


def _pair_sums(query: Node, key: Node) -> Node:
    return apply("add", mv.unsqueeze(query, [-2]), mv.unsqueeze(key, [-3]))


def _luong(
    parts: Sequence[Node],
    *,
    weights: Weights,
    use_scale: bool,
    score_mode: str = "dot",
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Node]:
    """Converts Attention, whose operands are the query, the value, and the key if that is not the value."""
    is_dot = choice("score_mode", score_mode, {"dot": True, "concat": False})
    learnt = expect(weights, *[()] * (use_scale + (not is_dot)))
    query, key, scale = parts[0], parts[-1], learnt[0] if use_scale else 1
    if is_dot:
        scores = apply("multiply", matmul(query, mv.matrix_transpose(key)), scale)
    else:
        terms = apply(lambda x, factor: call("tanh", x * factor), _pair_sums(query, key), scale)
        scores = apply("multiply", reduce("add", terms, [-1], keep=False), learnt[-1])
    return _weighted(scores, parts[1], use_causal_mask, return_attention_scores)


def _additive(
    parts: Sequence[Node],
    *,
    weights: Weights,
    use_scale: bool,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Node]:
    scale = expect(weights, parts[0].shape[-1:])[0] if use_scale else 1
    terms = apply(lambda x, factor: call("tanh", x) * factor, _pair_sums(parts[0], parts[-1]), scale)
    return _weighted(reduce("add", terms, [-1], keep=False), parts[1], use_causal_mask, return_attention_scores)


CONVERTERS: dict[str, Converter] = {
    "AdditiveAttention": _additive,
    "Attention": _luong,
    "MultiHeadAttention": _multi_head,
}
