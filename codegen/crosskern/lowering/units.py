"""For a target with a vector unit beside a scalar core: what each can run, and what the vector unit may read."""

from collections.abc import Iterable

from crosskern.ir.dtypes import LANE_TYPES, DType
from crosskern.ir.expr import walk
from crosskern.ir.graph import Node
from crosskern.ir.scalars import SCALAR_OPS
from crosskern.lowering.loops import has_vector_form
from crosskern.lowering.memory import Buffer, address
from crosskern.lowering.plan import Nest
from crosskern.targets import Target


def unit_for(node: Node, target: Target) -> Target:
    """The unit whose kernels may compute a node."""
    return target.scalar_core if target.scalar_core and scalar_reason_for_types([node.dtype]) else target


def scalar_reason_for_types(dtypes: Iterable[DType]) -> str:
    """Says why values of these types keep a step off the vector unit, or returns "" if they do not."""
    misfits = sorted({dtype.name for dtype in dtypes if dtype.kind == "f" or dtype not in LANE_TYPES})
    return f"it works on {' and '.join(misfits)}, and the vector kernels take integers up to int32" if misfits else ""


def scalar_reason(nest: Nest) -> str:
    """Says why a nest cannot run wholly on the vector unit, or returns "" if it can."""
    parts = list(walk(nest.destination, nest.value))
    if reason := scalar_reason_for_types(e.dtype for e in parts):
        return reason
    if nest.value.op == "load" and is_caller_owned(nest.value.value):
        return "it only copies from the caller's memory, which vector loads would overrun"
    if nest.lane is None:
        if any(e.op == "clamp" for e in parts):
            return "it picks elements by a computed index"
        if scalars := [e for e in parts if e.op in SCALAR_OPS and not has_vector_form(e)]:
            return f"{scalars[0].op} of {scalars[0].args[0].dtype} has no vector form"
    elif all(address(e).stride(nest.lane) in (0, 1) for e in parts if e.op == "load"):
        return ""
    return "it has no run of neighbouring elements to fill a vector"


def is_caller_owned(buffer: Buffer) -> bool:
    """Whether the caller owns the buffer. It may then end anywhere, unlike the arena and the weights."""
    return buffer.space not in ("arena", "weights")
