"""Says which ATen operators to skip, and which of their outputs a device may fill as it likes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from crosskern.errors import InputError
from crosskern.pytorch.dispatch import attention

Arguments = Mapping[str, Any]

_UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_quantized", "empty_strided", "new_empty", "new_empty_strided"),
    *("_empty_affine_quantized", "_empty_per_channel_affine_quantized", "_efficientzerotensor"),
    *("resize", "resize_", "resize_as", "resize_as_", "_resize_output", "_resize_output_"),
}
_VIEWS = {"_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "set_", "as_strided_scatter"}
_COPIES = {
    *("clone", "copy", "copy_", "_to_copy", "_copy_from", "_copy_from_and_resize", "_foreach_copy", "_foreach_copy_"),
    *("_reshape_copy", "lift", "_pin_memory", "_to_cpu", "_local_scalar_dense", "item", "to"),
}
_PREDICATES = {"equal", "allclose"}  # the others that give no tensor ask about layout or the back end


def _in_training(arguments: Arguments) -> set[int]:
    return set() if arguments.get("training") else {1, 2}


# By position: workspaces, what one back end saves for its own backward pass, and vectors of either sign.
_UNSPECIFIED: dict[str, Callable[[Arguments], set[int]]] = {
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit"), _in_training),
    "_native_batch_norm_legit_no_training": _in_training,
    "cudnn_batch_norm": lambda arguments: _in_training(arguments) | {3},
    "_batch_norm_with_update": lambda _: {3},
    **dict.fromkeys(("_batch_norm_no_update", "_embedding_bag", "_embedding_bag_forward_only"), lambda _: {1, 2, 3}),
    **dict.fromkeys(("log_sigmoid_forward", "_ctc_loss", "_linalg_eigh", "linalg_eigh"), lambda _: {1}),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), lambda given: set() if given["reduction"] else {1}),
    **dict.fromkeys(("_linalg_svd", "linalg_svd", "svd"), lambda _: {0, 2}),
    **dict.fromkeys(("_linalg_det", "_linalg_solve_ex"), lambda _: {1, 2}),
    "_linalg_slogdet": lambda _: {2, 3},
}


def name_of(op: Any) -> str:
    """`mm` for any overload of aten.mm; an operator of another namespace keeps that."""
    name = op.overloadpacket.__name__ if hasattr(op, "overloadpacket") else op.name()
    return str(name if op.namespace == "aten" else f"{op.namespace}.{name}")


def resolve(overload: str) -> Any:
    namespace, name, form = overload.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), form)


def chosen(option: str, given: Iterable[object]) -> frozenset[str]:
    """Validates a user's list of operators, and returns their names as `name_of` gives them."""
    names = set()
    for item in [given] if isinstance(given, str) or not isinstance(given, Iterable) or callable(given) else given:
        text = str(item).replace("::", ".").removeprefix("torch.ops.")
        namespace, _, name = text.rpartition(".")
        packet = getattr(getattr(torch.ops, namespace or "aten", None), name, None) if name.isidentifier() else None
        if not hasattr(packet, "overloads"):
            raise InputError(f"`{option}` names {item!r}, which is no operator; write one like mm or aten.mm")
        names.add(text.removeprefix("aten."))
    return frozenset(names)


def by_name(op: Any, args: Iterable[Any], kwargs: Arguments) -> dict[str, Any]:
    return {parameter.name: x for parameter, x in zip(op._schema.arguments, args, strict=False)} | dict(kwargs)


def with_defaults(op: Any, arguments: Arguments) -> dict[str, Any]:
    return {
        parameter.name: arguments.get(parameter.name, parameter.default_value) for parameter in op._schema.arguments
    }


def written(op: Any) -> set[str]:
    """The arguments that its schema says it writes. Batch normalisation writes more than it says."""
    return {x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write}


def is_skipped(op: Any, arguments: Arguments) -> bool:
    """Whether the call is random, uninitialised, a view, a copy that converts nothing, or computes no values."""
    name = name_of(op)
    if name in _COPIES:
        return not _converts(name, arguments)
    if name in _UNINITIALISED or name in _VIEWS or op.is_view:
        return True
    if torch.Tag.inplace_view in op.tags or torch.Tag.view_copy in op.tags:
        return True
    if "attention" in name:  # with dropout it is random, but too much of a model to leave out unsaid
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or "generator" in arguments:
        given = with_defaults(op, arguments)
        switches = [given.get(key) for key in ("dropout_p", "dropout", "train", "training")]
        return all(switch is None or switch for switch in switches)
    gives_tensors = any("Tensor" in str(x.type) for x in op._schema.returns)
    return name == "record_stream" or not (gives_tensors or written(op) or name in _PREDICATES)


def _converts(name: str, arguments: Arguments) -> bool:
    if arguments.get("non_blocking"):  # its result may not be there yet
        return False
    if name == "copy_":
        return isinstance(arguments["src"], torch.Tensor) and arguments["src"].dtype != arguments["self"].dtype
    wanted = arguments["other"].dtype if "other" in arguments else arguments.get("dtype")
    return name in ("_to_copy", "to") and wanted not in (None, arguments["self"].dtype)  # inference mode has `to`


def unspecified(op: Any, arguments: Arguments) -> set[str]:
    """Names the outputs whose values the operator does not specify."""
    given, name = with_defaults(op, arguments), name_of(op)
    wanted = given.get("output_mask") or given.get("grad_input_mask") or ()
    positions = {n for n, is_wanted in enumerate(wanted) if not is_wanted}
    if attention.has_formula(op):
        positions |= attention.unspecified_positions(op, given)
    return {f"output.{n}" for n in positions | (_UNSPECIFIED[name](given) if name in _UNSPECIFIED else set())}
