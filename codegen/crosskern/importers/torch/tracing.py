"""Traces a function of tensors into a graph by running it once, in a millisecond where `torch.export` takes a second.

Only this module of the importer needs PyTorch. Shapes are those of the example, and nothing may depend on its values.
"""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from crosskern.errors import InputError
from crosskern.importers.binding import Binder
from crosskern.importers.selection import select
from crosskern.importers.torch import as_model, calls
from crosskern.importers.torch.advice import DECOMPOSE
from crosskern.importers.torch.archive import Stored
from crosskern.importers.torch.program import RENAMED, Call, Meta, Program, Ref
from crosskern.importers.torch.sizes import Constraints
from crosskern.ir.dtypes import Array, DType
from crosskern.ir.graph import Graph

# They hand a tensor's values to Python behind the dispatcher's back.
_EXITS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "__reduce_ex__"}
_DEPENDENT = "it reads a tensor's values outside PyTorch's operators, which no graph can follow"


def trace(name: str, function: Callable[..., Sequence[Any]], tensors: Sequence[Any], arrays: Sequence[Array]) -> Graph:
    """Traces `function`, which may change `tensors`. `arrays` has their values, for an input that decides a shape."""
    recorder = _Recorder()
    with torch.inference_mode():  # in which operators arrive whole, as they do in an export
        inputs = [x.clone() for x in tensors]
        program = recorder.program
        program.inputs += [recorder.name(x, "input") for x in inputs]
        with _Guard(), recorder:
            results = function(*inputs)
        if not all(isinstance(x, torch.Tensor) for x in results):
            raise InputError(f"{name} returns a number, and a graph only tensors")
        program.outputs += [recorder.ref(x).name for x in results]
    program.constraints = Constraints({x: program.metas[x].sizes for x in program.inputs}, {}, {}, [])
    selection = select(as_model(Path(name), program))
    if lacking := [inner.op for layer in selection.layers for inner in layer.unsupported]:
        raise _refusal(lacking[0])
    return Binder(selection).convert(arrays)


def _refusal(reason: str) -> InputError:
    return InputError(f"no code can be generated for {reason.replace(f' ({DECOMPOSE})', '')}")


def _dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def _decompositions() -> Any:
    from torch._decomp import core_aten_decompositions  # slow, and seldom needed

    return dict(core_aten_decompositions().materialize())


class _Guard(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", "") in _EXITS:
            raise InputError(_DEPENDENT)
        return function(*arguments, **keywords or {})


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.program = Program()
        self._names: dict[int, str] = {}
        self._kept: list[Any] = []  # so that no id is used twice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares its import

    def name(self, tensor: Any, stem: str) -> str:
        self._names[id(tensor)] = name = f"{stem}_{len(self._kept)}"
        self._kept.append(tensor)
        layout = tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset()
        self.program.metas[name] = Meta(_dtype(tensor.dtype), *layout, "cpu")
        return name

    def ref(self, tensor: Any) -> Ref:
        """Returns a tensor's reference. One that no operator gave is recorded as a constant."""
        if id(tensor) not in self._names:
            with torch._C.DisableTorchFunction():
                value = np.array(tensor.tolist(), _dtype(tensor.dtype)).reshape(tensor.shape)
            name = self.name(tensor, "constant")
            self.program.weights[name] = Stored(name, value)
        return Ref(self._names[id(tensor)])

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.Tensor):
            return self.ref(value)
        return _dtype(value) if isinstance(value, torch.dtype) else value

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, schema = keywords or {}, op._schema
        given = {**dict(zip((x.name for x in schema.arguments), arguments, strict=False)), **keywords}
        named = {RENAMED.get(name, name): self._argument(value) for name, value in given.items()}
        call = Call("", schema.name.replace("::", "."), named, (), tuple(keywords))
        if reason := calls.refusal(call):
            with self:
                if (result := _simpler(op, arguments, keywords)) is NotImplemented:
                    raise _refusal(reason)
            return result
        result = op(*arguments, **keywords)
        results = result if isinstance(result, list | tuple) else [result]
        if not all(x is None or isinstance(x, torch.Tensor) for x in results):
            raise InputError(_DEPENDENT)
        outputs = tuple("" if x is None else self.name(x, op.overloadpacket.__name__) for x in results)
        self.program.calls.append(Call(next(filter(None, outputs), call.op), call.op, named, outputs, call.keywords))
        return result


def _simpler(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Computes an operator that has no converter by means of others, if it can."""
    name, aten = op.overloadpacket.__name__, torch.ops.aten
    if op.namespace != "aten":
        return op.decompose(*arguments, **keywords)
    if outs := [keywords[x.name] for x in op._schema.arguments if x.is_out]:
        others = {x.name: keywords[x.name] for x in op._schema.arguments if x.name in keywords and not x.is_out}
        results = op.overloadpacket(*arguments, **others)
        pairs = list(zip(outs, results if isinstance(results, tuple) else [results], strict=True))
        if any(not isinstance(out, torch.Tensor) or out.shape != result.shape for out, result in pairs):
            raise InputError(f"an output tensor of aten.{name} does not have the shape of its result")
        written = tuple(out.copy_(result) for out, result in pairs)
        return written if written[1:] else written[0]
    if name.startswith("_foreach_") and hasattr(aten, single := name.removeprefix("_foreach_")):
        rows = zip(*(x if isinstance(x, list | tuple) else [x] * len(arguments[0]) for x in arguments), strict=True)
        results = [_one_of_each(single, row, keywords) for row in rows]
        return results if op._schema.returns else None
    if (result := op.decompose(*arguments, **keywords)) is not NotImplemented:
        return result
    if calls.is_in_place(f"aten.{name}") and hasattr(aten, name[:-1]):
        return arguments[0].copy_(getattr(aten, name[:-1])(*arguments, **keywords))
    return _decompositions()[op](*arguments, **keywords) if op in _decompositions() else NotImplemented


def _one_of_each(name: str, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What a `_foreach_` operator does for one tensor. Some take numbers that the plain operator does not."""
    if name in ("addcmul", "addcdiv") and len(operands) == 4:
        operands, keywords = operands[:3], {"value": operands[3]}
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
    return getattr(torch.ops.aten, name)(*operands, **keywords)
