"""Fused attention by its plain formula, softmax(scale · Q Kᵀ + bias) V, for the kernels that only a device has."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from crosskern.pytorch.dispatch.records import NotComparable, Tensor

_Arguments = Mapping[str, Any]  # with the defaults filled in
GRADIENTS = ("grad_out", "grad_out_", "dy")  # what the kernels call the gradient of the output
_DROPOUT = "it is attention with dropout, which is random; call eval(), or set the dropout to 0"


@dataclass(frozen=True)
class _Problem:
    """A call in one form. Its tensors are [..., heads, positions, features], and may have fewer heads than others."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    bias: Tensor | None = None
    hidden: Tensor | None = None  # true where a query does not see a key
    gradient: Tensor | None = None  # of the output, in a backward call
    output: Tensor | None = None  # what the forward call gave, in a backward call
    restore: Callable[[Tensor], Tensor] = lambda x: x  # to the call's own layout

    @property
    def heads(self) -> int:
        return int(max(x.shape[-3] for x in (self.query, self.key, self.value)))


def _outside_band(query: Tensor, key: Tensor, from_end: bool, before: float = math.inf, after: float = 0) -> Tensor:
    """Masks the keys outside a band, by default causally. The diagonal starts at the first key, or ends at the last."""
    rows, columns = (torch.arange(x.shape[-2], device="cpu") for x in (query, key))
    distance = columns - rows[:, None]
    if from_end:
        distance -= len(columns) - len(rows)
    return (distance < -before) | (distance > after)


def _of_aten(given: _Arguments, is_causal_from_end: bool = False) -> _Problem:
    if given["dropout_p"]:
        raise NotComparable(_DROPOUT)
    if given.get("cum_seq_q") is not None and given["query"].dim() != 4:
        raise NotComparable("it is attention over packed sequences")
    query, key, value = (x[None] if x.dim() == 2 else x for x in (given["query"], given["key"], given["value"]))
    bias, hidden = given.get("attn_bias", given.get("attn_mask")), None
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -math.inf)
    if given["is_causal"]:
        hidden = _outside_band(query, key, is_causal_from_end)
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    gradient = next((given[name] for name in GRADIENTS if name in given), None)
    rank = max(given[name].dim() for name in ("query", "key", "value"))
    return _Problem(
        query, key, value, scale, bias, hidden, gradient, given.get("out"), lambda x: x[0] if rank == 2 else x
    )


# For each of torch_npu's layouts, the order of the axes once H, the hidden size, is split into heads and features.
_NPU_LAYOUTS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}
_NPU_EXTRAS = ("pse", "padding_mask", "sink", "dropout_mask")


def _of_npu(given: _Arguments) -> _Problem:
    layout = given["input_layout"].upper()
    if given["keep_prob"] != 1:
        raise NotComparable(_DROPOUT)
    if layout not in _NPU_LAYOUTS:
        raise NotComparable(f"it is attention in the layout {layout}, for which there is no formula here")
    if extra := next((name for name in _NPU_EXTRAS if given.get(name) is not None), None):
        raise NotComparable(f"it is attention with `{extra}`, for which there is no formula here")
    order, is_joined = _NPU_LAYOUTS[layout], layout.endswith("H")

    def split(x: Tensor | None, heads: int = given["head_num"]) -> Tensor:
        if x is None:
            return None
        return (x.unflatten(-1, (heads, -1)) if is_joined else x).permute(order)

    def restore(x: Tensor) -> Tensor:
        x = x.movedim((0, 1, 2, 3), order)
        return x.flatten(-2) if is_joined else x

    shared = given["head_num"] * given["key"].shape[-1] // given["query"].shape[-1]
    query, key, value = split(given["query"]), split(given["key"], shared), split(given["value"], shared)
    scale, hidden = given.get("scale", given.get("scale_value")), _hidden_by_npu(given, query, key)
    if hidden is not None and hidden.all(-1).any():
        raise NotComparable("its mask hides every key from a query, and torch_npu leaves that result open")
    gradient, output = split(given.get("dy")), split(given.get("attention_in"))
    return _Problem(query, key, value, scale, None, hidden, gradient, output, restore)


def _hidden_by_npu(given: _Arguments, query: Tensor, key: Tensor) -> Tensor | None:
    """The mask that torch_npu applies. In modes 2 to 4 it is a fixed triangle, and only its presence counts."""
    mask, mode, band = given["atten_mask"], given["sparse_mode"], (given["pre_tockens"], given["next_tockens"])
    if mask is None:
        return None
    if mode == 0 and (_outside_band(query, key, False, *band) & ~mask.bool()).any():
        raise NotComparable("its mask shows keys beyond pre_tockens or next_tockens, which torch_npu forbids")
    if mode in (0, 1, 5):
        return mask.bool()
    if mode in (2, 3):
        return _outside_band(query, key, from_end=mode == 3)
    if mode == 4:
        return _outside_band(query, key, True, *band)
    raise NotComparable(f"it is attention with sparse_mode {mode}, for which there is no formula here")


_Form = Callable[[_Arguments], _Problem]
_ATEN_KERNELS: dict[str, _Form] = {
    "flash_attention": partial(_of_aten, is_causal_from_end=True),
    "flash_attention_for_cpu": _of_aten,
    "efficient_attention": _of_aten,
    "cudnn_attention": _of_aten,
    "fused_attention_overrideable": _of_aten,
}
_FORMS: dict[str, _Form] = {
    "aten.scaled_dot_product_attention.default": _of_aten,
    **{f"aten._scaled_dot_product_{kernel}.default": form for kernel, form in _ATEN_KERNELS.items()},
    **{f"aten._scaled_dot_product_{kernel}_backward.default": form for kernel, form in _ATEN_KERNELS.items()},
    **{f"npu.npu_fusion_attention{form}.default": _of_npu for form in ("", "_grad", "_v3", "_grad_v3")},
}


def has_formula(op: Any) -> bool:
    return str(op) in _FORMS


def unspecified_positions(op: Any, given: _Arguments) -> set[int]:
    """The outputs that hold row statistics, in each kernel's own layout. A fault in them shows in the gradients."""
    if "grad_input_mask" in given:
        return set()
    is_backward = any(name in given for name in GRADIENTS)
    return set(range(3 if is_backward else 1, len(op._schema.returns)))


def by_formula(op: Any, given: _Arguments) -> Any:
    """Computes the specified outputs in float32 or wider, a head at a time since the scores are large."""
    problem = _FORMS[str(op)](given)
    if problem.gradient is None:
        heads = [weights @ head(problem.value) for head, weights in _heads(problem)]
        results = [torch.stack(heads, -3)]
    else:
        results = _gradients(problem, given.get("grad_input_mask", [False])[-1] and problem.bias is not None)
    results = [problem.restore(x).to(problem.query.dtype) for x in results]
    return results[0] if len(op._schema.returns) == 1 else results


def _heads(problem: _Problem) -> Iterator[tuple[Callable[[Tensor], Tensor], Tensor]]:
    """For each head, a function that takes its part of a tensor, and its attention weights."""
    dtype = torch.promote_types(problem.query.dtype, torch.float32)

    def part(number: int, x: Tensor) -> Tensor:
        x = x.select(-3, number * x.shape[-3] // problem.heads) if x.dim() > 2 else x
        return x.to(dtype) if x.is_floating_point() else x

    for number in range(problem.heads):
        head = partial(part, number)
        scores = problem.scale * head(problem.query) @ head(problem.key).mT
        if problem.bias is not None:
            scores = scores + head(problem.bias)
        if problem.hidden is not None:
            scores = scores.masked_fill(head(problem.hidden), -math.inf)
        yield head, scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _gradients(problem: _Problem, wants_bias: bool) -> list[Tensor]:
    """Computes gradients by hand, as autograd is off in a dispatch mode. Like the kernels, it uses the saved output."""
    operands = [problem.query, problem.key, problem.value]
    if wants_bias:
        operands.append(problem.bias)
    heads = []
    for head, weights in _heads(problem):
        query, key, value, gradient = map(head, (problem.query, problem.key, problem.value, problem.gradient))
        output = weights @ value if problem.output is None else head(problem.output)
        of_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, keepdim=True))
        found = problem.scale * of_scores @ key, problem.scale * of_scores.mT @ query, weights.mT @ gradient, of_scores
        heads.append(found[: len(operands)])
    return [_summed(torch.stack(parts, -3), x) for parts, x in zip(zip(*heads, strict=True), operands, strict=True)]


def _summed(gradient: Tensor, operand: Tensor) -> Tensor:
    """Sums a gradient over the heads that share the operand, and over the axes that it was broadcast along."""
    if operand.dim() > 2:
        gradient = gradient.unflatten(-3, (operand.shape[-3], -1)).sum(-3)
    return gradient.sum_to_size(operand.shape)
