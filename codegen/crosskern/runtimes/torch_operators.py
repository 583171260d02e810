"""Lists the operators that a `.pt2` may call: those that only compute with tensors and numbers."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # it defines the operators that convert_pt2e writes
from torch._functorch import predispatch
from torch.fx.experimental.symbolic_shapes import cast_symbool_to_symint_guardless

from crosskern.errors import InputError
from crosskern.runtimes import torch_affine

# The Python functions that torch.export records: arithmetic on sizes, and the steps of vmap and jvp.
_FUNCTION_NAMES = {
    operator: "abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg not_ or_ pos pow rshift sub truediv",
    math: "ceil floor trunc",
    torch: "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum",
    predispatch: (
        "_add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting lazy_load_decompositions "
        "_make_dual _unpack_dual _jvp_increment_nesting _jvp_decrement_nesting _unwrap_for_grad _enter_dual_level "
        "_exit_dual_level"
    ),
}
_FUNCTIONS = {
    f"{function.__module__}.{function.__name__}": function
    for function in (
        *(getattr(module, name) for module, names in _FUNCTION_NAMES.items() for name in names.split()),
        cast_symbool_to_symint_guardless,
        round,
    )
} | torch_affine.OPERATORS
# The operators that only call the graphs and the operators that they are given.
_HIGHER_ORDER = {
    *("associative_scan", "cond", "map_impl", "scan", "while_loop", "while_loop_stack_output"),
    *("auto_functionalized", "auto_functionalized_v2", "out_dtype", "with_effects"),
    *("hints_wrapper", "invoke_subgraph", "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}
# The parameters whose text chooses a mode or is a message. Any other text could name a file, a module or a host.
_TEXT_PARAMETERS = {
    *("UPLO", "activation", "algorithm", "approximate", "driver", "equation", "indexing", "interpolation", "mode"),
    *("norm", "ord", "p", "pad_mode", "padding", "padding_side", "reduce", "rounding_mode", "side"),
    *("api_name", "assert_msg", "s"),
}


def operator_named(target: str) -> Callable[..., Any]:
    """Resolves a node's target, such as `torch.ops.aten.add.Tensor`, and refuses one that is not allowed."""
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    match target.split("."):
        case ["torch", "ops", "higher_order", name] if name in _HIGHER_ORDER:
            return getattr(torch.ops.higher_order, name)  # type: ignore[no-any-return]
        case ["torch", "ops", namespace, name, overload]:
            if not torch._C._dispatch_has_kernel(f"{namespace}::{name}.{overload}".removesuffix(".default")):
                raise InputError(f"it calls {target}, which this PyTorch does not have as an operator on tensors")
            found = getattr(getattr(getattr(torch.ops, namespace), name), overload)
            if not any(map(_takes_free_text, found._schema.arguments)):
                return found  # type: ignore[no-any-return]
    raise InputError(
        f"it calls {target}, which could run code or reach files, and so is never called; export the model without it"
    )


def _takes_free_text(parameter: Any) -> bool:
    return bool(re.search(r"\b(str|Any|PyObject)\b", str(parameter.type))) and parameter.name not in _TEXT_PARAMETERS
