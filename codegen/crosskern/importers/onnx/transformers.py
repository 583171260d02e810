"""The attention, embedding and residual layers that ONNX Runtime's optimisers make of a transformer.

They have the meaning that its CPU kernels give them.
"""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, refuse_setting, require
from crosskern.importers.onnx.networks import biased, layer_normalization
from crosskern.ir.dtypes import FLOAT32, INT32
from crosskern.ir.expr import const, select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import agreed
from crosskern.ops import linear, reductions
from crosskern.ops.attention import Attention, attention, merge_heads, split_heads
from crosskern.ops.basic import apply, broadcast, cast, constant, counting, length, reshape
from crosskern.ops.checks import reject_outside
from crosskern.ops.movement import concat, gather, overwritten, span, split, stack, take, transpose, unsqueeze
from crosskern.ops.precision import in_float32

MASK_FILTER_VALUE = -10000.0
_HIDDEN = float(np.finfo(FLOAT32).min)  # what a causal mask adds to the score of a later key


def _attention(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_sequence_length: Node | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    if do_rotary or past_present_share_buffer:
        refuse_setting(
            "its do_rotary and past_present_share_buffer are for GPUs only; "
            "optimise the model with use_multi_head_attention"
        )
    return self_attention(
        biased(linear.matmul(x, weights), bias),
        mask,
        past,
        attention_bias,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        qkv_hidden_sizes=qkv_hidden_sizes,
        scale=scale,
        unidirectional=unidirectional,
    )


def self_attention(
    projected: Node,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER_VALUE,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    """Attention after its projection, which has the queries, keys and values side by side in its last axis.

    It returns the output and, if the keys and values have one shape, the two stacked as the next `past`.
    """
    parts = split(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    query, key, value = (split_heads(x, num_heads) for x in parts)
    if past:
        key, value = (concat([gather(past, constant(n), 0), x], 2) for n, x in enumerate((key, value)))
    padding = mask and _padding(mask, query.shape[0], key.shape[2], mask_filter_value)
    output = merge_heads(_attend(query, key, value, padding, attention_bias, scale, unidirectional).output)
    return [output, stack([key, value], 0)] if key.shape == value.shape else [output]


def _multi_head_attention(
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    past_sequence_length: Node | None = None,
    cache_indirection: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    """With `past_sequence_length`, the caches keep their length, and the new rows are written at that position."""
    if cache_indirection:
        raise NotSupported("its cache_indirection is not supported; export the decoder without beam search")
    query, *new = _projections(query, key, value, bias, num_heads)
    tokens, seen, present = new[0].shape[2], new, new
    if unidirectional and query.shape[2] != 1 and agreed(query.shape[2], tokens) is None:
        raise NotSupported("it is unidirectional, but its queries and new keys differ in number; use attention_bias")
    if past_key and past_value:
        pairs = list(zip((past_key, past_value), new, strict=True))
        if past_sequence_length:
            reject_outside(past_sequence_length, 0, most := past_key.shape[2] - tokens, "past_sequence_length")
            start = length(past_sequence_length, 0, most)
            present = [overwritten(past, x, 2, start) for past, x in pairs]
            seen = [take(x, {2: slice(start + tokens)}) for x in present]
        else:
            seen = present = [concat(pair, 2) for pair in pairs]
    padding = mask and _padding(mask, query.shape[0], seen[0].shape[2], mask_filter_value)
    result = _attend(query, seen[0], seen[1], padding, attention_bias, scale, unidirectional)
    return [merge_heads(result.output), *present, result.masked_scores]


def _projections(query: Node, key: Node | None, value: Node | None, bias: Node | None, heads: int) -> list[Node]:
    """The queries, keys and values by head, with their biases. Keys and values that came by head have theirs."""
    parts = [x for given in (query, key, value) if given for x in _unpacked(given)]
    if len(parts) != 3:
        raise InputError("it needs queries, keys and values, either apart or packed")
    if bias:
        widths = [x.shape[2] if x.rank == 3 else heads * x.shape[3] for x in parts]
        parts = [biased(x, b) if x.rank == 3 else x for x, b in zip(parts, split(bias, 0, widths), strict=True)]
    return [split_heads(x, heads) if x.rank == 3 else x for x in parts]


def _unpacked(x: Node) -> list[Node]:
    """Takes `[batch, positions, heads, parts, features]` apart. A tensor of another rank is a single part."""
    if x.rank != 5:
        return [x]
    by_part = transpose(x, (3, 0, 1, 2, 4))
    return [reshape(part, (*x.shape[:2], -1)) for part in split(by_part, 0, [1] * x.shape[3])]


def _padding(mask: Node, batch: int, keys: int, filter_value: float) -> Node | None:
    """What a mask adds to the scores. It has a flag for each key or score, or else each sequence's end and start."""
    require("the rank of its mask", mask.rank, 1, 2, 3)
    if mask.rank == 2 and mask.shape[1] == 1 != keys:  # all the scores would move alike
        return None
    if mask.rank == 1:
        if mask.size not in (2 * batch, 3 * batch + 2) and agreed(mask.size, batch) is None:
            raise InputError(f"its mask of {mask.size} positions does not fit a batch of {batch}")
        places, bounds = counting(keys, INT32), reshape(cast(mask, INT32), (-1, 1))
        is_seen = apply("less", places, take(bounds, {0: span(0, batch, mask.size)}))
        if mask.size == 2 * batch:
            is_seen = apply(
                lambda seen, n, start: seen & (n >= start), is_seen, places, take(bounds, {0: slice(batch, None)})
            )
    else:
        is_seen = apply("less", 0, mask)
    added = apply(lambda seen: select(seen, const(0, FLOAT32), filter_value), is_seen)
    return unsqueeze(added, range(1, 5 - added.rank))


def _attend(
    query: Node, key: Node, value: Node, padding: Node | None, bias: Node | None, scale: float, is_causal: int
) -> Attention:
    """Every mask is finite, so a query that sees only padding still averages over its keys."""
    require("unidirectional", is_causal, 0, 1)
    queries, keys = query.shape[2], key.shape[2]
    if is_causal and queries != 1:
        latest = reshape(apply("add", counting(queries, INT32), keys - queries), (-1, 1))
        added = padding or constant(0, FLOAT32)
        padding = apply(lambda n, last, x: select(n <= last, x, _HIDDEN), counting(keys, INT32), latest, added)
    masks = [x for x in (padding, bias) if x]
    return attention(query, key, value, scale=scale or None, masks=[reduce(biased, masks)] if masks else [])


def embed_layer_normalization(
    words: Node,
    segments: Node | None,
    word_table: Node,
    position_table: Node,
    segment_table: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    """Returns the normalised sum of the embeddings, the number of ones in each row of `mask`, and the sum itself."""
    batch, tokens = words.shape
    rows = partial(gather, axis=0, wraps=False)
    placed = (
        rows(position_table, positions)
        if positions
        else take(position_table, {0: span(0, tokens, position_table.shape[0])})
    )
    total = apply("add", rows(word_table, words), placed)
    if segments and segment_table:
        total = apply("add", total, rows(segment_table, segments))
    ones = cast(apply("equal", mask, 1), INT32) if mask else broadcast(constant(0, INT32), (batch, 1))
    counts = reductions.reduce("add", ones, [1], keep=False)
    return [layer_normalization(total, gamma, beta, epsilon=epsilon)[0], counts, total]


def _skip_layer_normalization(
    x: Node, skip: Node, gamma: Node, beta: Node | None = None, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    total = apply("add", biased(x, bias), skip)
    return [*layer_normalization(total, gamma, beta, epsilon=epsilon), total]


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.Attention": in_float32(_attention),
    "com.microsoft.EmbedLayerNormalization": in_float32(embed_layer_normalization, typed_by=2),
    "com.microsoft.MultiHeadAttention": in_float32(_multi_head_attention),
    "com.microsoft.SkipLayerNormalization": in_float32(_skip_layer_normalization),
}
