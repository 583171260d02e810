"""ONNX's Attention and FlexAttention."""

import math
from collections.abc import Sequence

from crosskern.errors import InputError, NotSupported
from crosskern.importers.bodies import Body
from crosskern.importers.model import choice
from crosskern.importers.onnx.control import separate
from crosskern.importers.onnx.values import element_type
from crosskern.ir.dtypes import BOOL, CARRIERS, FLOAT32, INT64
from crosskern.ir.graph import Node
from crosskern.ir.sizes import is_open
from crosskern.ops.attention import Band, attention, merge_heads, split_heads
from crosskern.ops.basic import apply, broadcast_shapes, cast, constant, counting, reshape
from crosskern.ops.linear import matmul
from crosskern.ops.movement import concat, pad, repeat
from crosskern.ops.precision import narrowed, widened
from crosskern.ops.reductions import rounded_softmax

_STAGES = {0: "scores", 1: "capped_scores", 2: "masked_scores", 3: "weights"}


def convert_attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    nonpad_kv_seqlen: Node | None = None,
    *,
    opset: int,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Node]:
    if opset < 23:
        raise NotSupported(f"ONNX does not define it in opset {opset}; export to opset 23 or later")
    if (past_key is None) != (past_value is None) or (past_key and nonpad_kv_seqlen):
        raise NotSupported("it takes past_key and past_value together, and then no nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1 or softcap < 0 or (scale or 0) < 0:
        raise NotSupported("its window sizes must be -1 or more, and its scale and softcap 0 or more")
    stage, has_merged_heads = choice("qk_matmul_output_mode", qk_matmul_output_mode, _STAGES), query.rank == 3
    query = _by_head(query, "q_num_heads", q_num_heads)
    key, value = (_by_head(x, "kv_num_heads", kv_num_heads) for x in (key, value))
    offset: Node | int = 0
    if past_key and past_value:
        offset, key, value = past_key.shape[2], concat([past_key, key], 2), concat([past_value, value], 2)
    batch, heads, queries, features = query.shape
    keys, masks = key.shape[2], []
    if attn_mask:
        masks.append(_padded(attn_mask, keys) if opset >= 24 else attn_mask)
        if (met := broadcast_shapes(masks[0].shape, full := (batch, heads, queries, keys))) != full and not is_open(
            *met
        ):
            raise InputError(f"its attn_mask of {list(attn_mask.shape)} does not fit scores of {list(full)}")
    if nonpad_kv_seqlen:
        lengths = reshape(cast(nonpad_kv_seqlen, INT64), (batch, 1, 1, 1))
        masks.append(apply("less", counting(keys, INT64), lengths))
        offset = apply("subtract", lengths, queries)
    before, after = (None if size < 0 else size for size in (left_window_size, 0 if is_causal else right_window_size))
    present = [key, value]
    if query.dtype in CARRIERS:  # ONNX scales both factors by the root, so that a narrow product does not overflow
        root = widened(constant(math.sqrt(features**-0.5 if scale is None else scale), query.dtype))
        query, key = (narrowed(apply("multiply", widened(x), root), x.dtype) for x in (query, key))
        scale = 1
    result = attention(
        query,
        key,
        value,
        scale=scale,
        softcap=softcap,
        masks=masks,
        band=None if before is None and after is None else Band(before, after, offset),
        masks_are_added=True,
        softmax_dtype=element_type(softmax_precision) if softmax_precision else None,
    )
    return [merge_heads(result.output) if has_merged_heads else result.output, *present, getattr(result, stage)]


def flex_attention(
    *operands: Node,
    captured: Sequence[str],
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int | None = None,
) -> Node:
    (query, key, value), outer = separate(operands, captured)
    scores = attention(widened(query), key, value, scale=scale).scores
    scores = cast(scores, element_type(softmax_precision)) if softmax_precision else scores
    weights = rounded_softmax(score_mod([scores], outer)[0] if score_mod else scores, [-1])
    weights = prob_mod([weights], outer)[0] if prob_mod else weights
    value = widened(repeat(value, 1, query.shape[1] // value.shape[1]))
    return cast(matmul(cast(weights, value.dtype), value), query.dtype)


def _by_head(x: Node, attribute: str, heads: int | None) -> Node:
    if x.rank == 3 and heads and heads > 0:
        return split_heads(x, heads)
    if x.rank == 4 and heads in (None, x.shape[1]):
        return x
    raise InputError(f"an operand of {list(x.shape)} does not fit {attribute}={heads}")


def _padded(mask: Node, keys: int) -> Node:
    """Extends a mask that is too short, so that it hides the remaining keys."""
    if not mask.rank or is_open(mask.shape[-1]) or mask.shape[-1] >= keys:
        return mask
    pads = [*[(0, 0)] * (mask.rank - 1), (0, keys - mask.shape[-1])]
    if mask.dtype == BOOL:
        return pad(mask, pads, False)
    return pad(cast(mask, FLOAT32) if mask.dtype.kind in "iu" else widened(mask), pads, -math.inf)
