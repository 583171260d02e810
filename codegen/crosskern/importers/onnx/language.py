"""ONNX Runtime's own operators for language models, with the meaning that its CPU kernels give them."""

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.onnx.quantised import dequantize
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT32, UINT8
from crosskern.ir.expr import Expr, const, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ir.sizes import agreed, highest, is_open, lowest, maximum, minimum
from crosskern.ops import linear
from crosskern.ops.attention import Band, attention, merge_heads, rotated, split_heads
from crosskern.ops.basic import (
    apply,
    as_axis,
    broadcast,
    cast,
    compute,
    constant,
    counting,
    known,
    known_ints,
    length,
    reshape,
    simplified,
)
from crosskern.ops.checks import reject
from crosskern.ops.movement import concat, gather, matrix_transpose, pick, split, stack, take, unsqueeze
from crosskern.ops.precision import in_float32, widened
from crosskern.ops.reductions import inverse_rms


def _matmul_nbits(
    x: Node,
    weights: Node,
    scales: Node,
    zero_points: Node | None = None,
    g_idx: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:
    """`accuracy_level` only permits rounding `x`, which stays float32 here."""
    require("bits", bits, 2, 4, 8)
    require("weight_prepacked", weight_prepacked, 0)
    if g_idx:
        raise NotSupported("its g_idx is not supported; quantise without reordering the activations")
    if (
        block_size < 1
        or weights.dtype != UINT8
        or weights.size * 8 != N * (blocks := -(-K // block_size)) * block_size * bits
    ):
        raise InputError(f"its weights do not hold {N} by {K} codes of {bits} bits in blocks of {block_size}")
    codes, scales = _unpacked(reshape(weights, (N, -1)), bits), reshape(scales, (N, blocks))
    if zero_points and zero_points.dtype != UINT8:
        by_block = (
            reshape(cast(codes, FLOAT32), (N, blocks, -1)),
            *(reshape(v, (N, blocks, 1)) for v in (zero_points, scales)),
        )
        real = reshape(apply(lambda q, z, s: (q - z) * s, *by_block), codes.shape)
    else:
        real = _from_bytes(codes, scales, zero_points and reshape(zero_points, (N, -1)), bits, block_size)
    product = linear.matmul(x, matrix_transpose(take(real, {1: slice(K)})))
    return apply("add", product, bias) if bias else product


def _gather_block_quantized(
    data: Node,
    indices: Node,
    scales: Node,
    zero_points: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """An index that is out of range gives zeros."""
    require("the type of its data", data.dtype.name, "int4", "uint4", "uint8")
    if data.dtype == UINT8:
        require("bits", bits, 2, 4, 8)
        require("quantize_axis", quantize_axis, -1, data.rank - 1)
        table = _from_bytes(_unpacked(data, bits), widened(scales), zero_points, bits, block_size)
    else:
        table = dequantize(data, widened(scales), zero_points, axis=quantize_axis, block_size=block_size)
    extent = table.shape[axis := as_axis(gather_axis, table.rank)]
    places = apply(lambda i: select(i < 0, i + extent, i), indices)
    beside = reshape(places, (*places.shape, *[1] * (table.rank - axis - 1)))
    rows = apply(lambda i, row: select((i >= 0) & (i < extent), row, 0), beside, pick(table, places, axis))
    return cast(rows, scales.dtype)


def _from_bytes(codes: Node, scales: Node, zero_points: Node | None, bits: int, block_size: int) -> Node:
    """Dequantises blocks along the last axis. The zero points are still packed, and default to the middle code."""
    if zero_points:
        zero_points = take(_unpacked(zero_points, bits), {-1: slice(scales.shape[-1])})
    return dequantize(codes, scales, zero_points or constant(1 << bits - 1, UINT8), axis=-1, block_size=block_size)


def _unpacked(packed: Node, bits: int) -> Node:
    """Each byte has neighbours along the last axis, with the first in its lowest bits."""
    data = constant(known(packed, "quantised weights"))  # unpacked only when asked for, since that takes more memory
    fields = [apply(lambda byte, unit: byte / unit & (1 << bits) - 1, data, 1 << n) for n in range(0, 8, bits)]
    codes = stack(fields, -1)
    return reshape(codes, (*packed.shape[:-1], -1))


def _rms_normalization(x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Node:
    require("stash_type", stash_type, 1)
    factor = inverse_rms(x, range(as_axis(axis, x.rank), x.rank), epsilon)
    return apply(lambda v, f, s: v * f * s, x, factor, scale)


def _skip_rms_normalization(
    x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    total = apply("add", apply("add", x, skip), bias) if bias else apply("add", x, skip)
    factor = inverse_rms(total, [-1], epsilon)
    result = apply(lambda v, f, s: v * f * s, total, factor, scale)
    return [result, broadcast(constant(0, x.dtype), factor.shape), factor, total]


def _rotary_embedding(
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Node:
    require("is_packed_batching", is_packed_batching, 0)
    require("scale", scale, 1.0)
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cosines.shape[-1])) if x.rank == 3 else x
    if positions.size == 1:  # of the first token
        positions = apply("add", reshape(positions, (1, 1)), counting(heads.shape[2], positions.dtype))
    pairs = {1: slice((rotary_embedding_dim or heads.shape[-1]) // 2)}
    result = _rotated_at(heads, positions, take(cosines, pairs), take(sines, pairs), interleaved)
    return merge_heads(result) if x.rank == 3 else result


def _rotated_at(x: Node, positions: Node, cosines: Node, sines: Node, interleaved: int) -> Node:
    cosines, sines = (unsqueeze(gather(table, positions, 0, wraps=False), [1]) for table in (cosines, sines))
    return rotated(x, cosines, sines, bool(interleaved))


def _group_query_attention(
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_positions: Node,
    total_length: Node,
    cosines: Node | None = None,
    sines: Node | None = None,
    *others: Node | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Node]:
    """The caches keep their length if it is enough for `total_length`, and otherwise grow to that."""
    require("causal", causal, 1)
    require("smooth_softmax", smooth_softmax, -1, 0)
    if any(others):
        raise NotSupported("it takes no input after sin_cache, such as position_ids, attention_bias or head_sink")
    if not (key and value):
        features = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = split(query, 2, [n * features for n in (num_heads, kv_num_heads, kv_num_heads)])
    query, key, value = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    (batch, _, tokens, _), held = query.shape, past_key.shape[2] if past_key else 0
    if is_open(held) and total_length.is_data:
        stated, total_length = total_length, constant(held + tokens, total_length.dtype)
        reject(
            apply(lambda a, b: ~expr.call("equal", a, b), stated, total_length),
            f"total_sequence_length is not {held + tokens}",
        )
    (total,) = known_ints(total_length, "total_sequence_length")
    if is_open(held):  # a cache that grows is as long as what it holds
        total = agreed(total, held + tokens) or 0
    if highest(total - tokens) < 0 or key.shape[2] != tokens:
        raise InputError(f"its {tokens} queries do not fit {key.shape[2]} new keys in a total length of {total}")
    room, last = maximum(total, held), reshape(cast(last_positions, INT32), (batch, 1))
    # A prompt starts at 0, and may be padded after its last position.
    before = simplified(apply(lambda past: select(past > 0, const(tokens - 1, INT32), 0), constant(total - tokens)))
    most = minimum(total if is_open(total) else room, held + tokens) - 1
    reject(
        apply(lambda n, least: (n < least) | (n > most), last, before),
        f"a value of seqlens_k is not within {'0' if total == tokens else tokens - 1} to {most}",
    )
    first = apply(lambda n, past: select(past > 0, n - (tokens - 1), 0), last, constant(total - tokens))
    first = broadcast(constant(0, INT32), (batch, 1)) if total == tokens else first
    if do_rotary:
        if not (cosines and sines):
            raise InputError("do_rotary needs cos_cache and sin_cache")
        positions = apply("add", first, counting(tokens, INT32))
        query, key = (_rotated_at(x, positions, cosines, sines, rotary_interleaved) for x in (query, key))
    key, value = (_appended(past, new, first, room) for past, new in ((past_key, key), (past_value, value)))
    band = Band(local_window_size - 1 if local_window_size > 0 else None, 0, reshape(first, (batch, 1, 1, 1)))
    seen = [take(x, {2: slice(most + 1)}) for x in (key, value)]
    is_real = apply("less_equal", counting(seen[0].shape[2], INT32), reshape(last, (batch, 1, 1, 1)))
    masks = [is_real] if lowest(total - tokens) <= 0 else []
    result = attention(query, *seen, scale=scale or None, softcap=softcap, masks=masks, band=band)
    return [merge_heads(result.output), key, value]


def _appended(past: Node | None, new: Node, first: Node, room: int) -> Node:
    """A cache of this length: the past up to each sequence's `first` position, then the new rows, then zeros."""
    tokens, places = new.shape[2], apply("subtract", counting(room, INT32), first)
    if past and new.shape[0] == 1 and lowest(room - tokens) >= 0:  # in a form that a state can take in place
        start = length(first, 0, minimum(past.shape[2], room - tokens))
        zeros = broadcast(constant(0, new.dtype), (*new.shape[:2], room - tokens - start, new.shape[3]))
        return concat([take(past, {2: slice(start)}), new, zeros], 2)

    def element(sequence: Index, head: Index, position: Index, feature: Index) -> Expr:
        place = places.at(sequence, position)
        later = select(place < tokens, new.at(sequence, head, clamp(place, tokens), feature), 0)
        if not (past and past.size):
            return later
        return select(place < 0, past.at(sequence, head, clamp(position, past.shape[2]), feature), later)

    return compute((*new.shape[:2], room, new.shape[3]), element)


CONVERTERS: dict[str, Converter] = {
    "SimplifiedLayerNormalization": in_float32(_rms_normalization, typed_by=1),
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
    "com.microsoft.GroupQueryAttention": in_float32(_group_query_attention),
    "com.microsoft.MatMulNBits": in_float32(_matmul_nbits),
    "com.microsoft.RotaryEmbedding": in_float32(_rotary_embedding),
    "com.microsoft.SkipSimplifiedLayerNormalization": in_float32(_skip_rms_normalization),
}
