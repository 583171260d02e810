"""Functionalisation: turns calls that change tensors in place into layers that do not.

A call that writes gives its tensor a new version, and so the tensors that it is a view of. Their other views are taken
again when they are next read. Where it is not certain what shares memory, or what a call writes, the new version is an
unsupported layer, so the program is refused only if an output depends on the answer.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crosskern.importers.bodies import Body, all_supported, layers_of
from crosskern.importers.model import Converter, Layer
from crosskern.importers.torch import assertions, calls, custom, loops
from crosskern.importers.torch.advice import DECOMPOSE
from crosskern.importers.torch.program import Call, Meta, Ref, refs_in
from crosskern.ir.dtypes import INT32
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant
from crosskern.ops.placing import place

_RESHAPES = {"reshape", "reshape_as", "flatten", "ravel"}  # views if the strides allow it
_CONVERSIONS = {"to", "type_as", "contiguous"}  # they return their operand if it needs no change
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_OF_SEVERAL = {"meshgrid", "broadcast_tensors"}  # each result is a view of its own operand
_DOUBT = f"a write to memory that may be shared ({DECOMPOSE})"


@dataclass(frozen=True)
class _View:
    parent: str
    call: Call | None  # whose first reference is the parent; None if they only may share memory
    position: int = 0  # among the call's results


class Versions:
    """Tracks the versions of tensors and their views through a program's calls, in their order."""

    def __init__(self, metas: Mapping[str, Meta], checks: Mapping[str, str]) -> None:
        """A layer that reads one of `checks` also depends on the tensor that it names."""
        self.layers: list[Layer] = []
        self.assertions: list[Layer] = []
        self._metas, self._checks = metas, checks
        self._same: dict[str, str] = {}  # the result of a write is the tensor that it wrote
        self._views: dict[str, _View] = {}
        self._children: dict[str, list[str]] = defaultdict(list)
        self._latest: dict[str, str] = {}
        self._stale: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._spoilt_by: dict[str, tuple[str, str]] = {}  # by root tensor: an unsupported call's name and its refusal

    def read(self, name: str) -> str:
        """The name of a tensor's present value."""
        name = self._same.get(name, name)
        if name in self._stale:
            view = self._views[name]
            operands = self._operands(view.call) if view.call else [self.read(view.parent)]
            self._stale.remove(name)
            self._advance(name, operands, _view_again, view)
        return self._latest.get(name, name)

    def add(self, call: Call) -> None:
        if call.bodies:
            self._add_loop(call)
            return
        operator = custom.find(call)
        convert = partial(custom.convert, operator=operator) if operator else calls.convert
        refusal, name = "" if operator else calls.refusal(call), calls.function_name(call.op)
        writes = calls.is_in_place(call.op) and name not in calls.VIEW_NAMES  # `squeeze_` and the like change no value
        target = self._tensor(call.refs[0]) if call.refs else ""
        if writes and not self._root(target).startswith(call.branch.scope):
            refusal = f"{call.op} (it changes an operand of cond)"
        operands = self._operands(call)
        if any(call.outputs) or name in assertions.NAMES:
            converter, facts = None if refusal else convert, {"call": call, "metas": self._metas}
            checks = {self._checks[ref.name] for ref in call.refs if ref.name in self._checks}
            inputs = (*operands, *(self.read(ref.name) for ref in call.conditions), *checks)
            layer = Layer(call.name, refusal or call.op, inputs, call.outputs or ("",), converter, facts=facts)
            (self.layers if any(call.outputs) else self.assertions).append(layer)
        for ref in _hidden_writes(call, bool(refusal)):
            tensor = self._tensor(ref)
            self._spoilt_by[self._root(tensor)] = call.name, refusal or f"{call.op} in training mode"
            self._written(tensor, self._unsupported_version(tensor, [self.read(tensor)]))
        if writes and not refusal:
            self._same[call.outputs[0]] = target
            self._written(target, call.outputs[0])
            return
        for position, output in enumerate(call.outputs):
            if output in self._metas and (view := self._view(call, position, bool(refusal))):
                self._views[output] = view
                self._children[view.parent].append(output)

    def _add_loop(self, call: Call) -> None:
        """PyTorch lets a loop's graphs neither change their operands nor return views of them."""
        bodies = []
        for program in call.bodies:
            inner = Versions(program.metas, {})
            for own in program.calls:
                inner.add(own)
            bodies.append(Body(inner.layers, program.inputs, [*map(inner.read, program.outputs)]))
        checks = {self._checks[ref.name] for ref in call.refs if ref.name in self._checks}
        inputs, facts = (
            (*self._operands(call), *(self.read(x.name) for x in call.conditions), *checks),
            {"call": call, "bodies": bodies},
        )
        converter, inner_layers = _loop if all_supported(*bodies) else None, partial(layers_of, *bodies)
        self.layers.append(Layer(call.name, call.op, inputs, call.outputs, converter, facts=facts, inner=inner_layers))

    def _tensor(self, ref: Ref) -> str:
        return self._same.get(ref.name, ref.name)

    def _root(self, name: str) -> str:
        return self._root(self._views[name].parent) if name in self._views else name

    def _operands(self, call: Call) -> list[str]:
        return [self.read(ref.name) for ref in call.refs]

    def _view(self, call: Call, position: int, is_unknown: bool) -> _View | None:
        name, sources = calls.function_name(call.op), [ref for ref in call.refs if ref.name in self._metas]
        if not sources:
            return None
        source = sources[position if name in _OF_SEVERAL else 0]
        parent, before, after = self._tensor(source), self._metas[source.name], self._metas[call.outputs[position]]
        itself = _View(parent, replace(call, op="aten.alias", arguments={"x": source}))
        if is_unknown or name in _OF_SEVERAL or (name == "einsum" and len(sources) == 1):
            return _View(parent, None)
        if name in calls.VIEW_NAMES or (name in _RESHAPES and before.is_contiguous):
            return _View(parent, call, position)
        if name in _CONVERSIONS:
            is_rearranged = "memory_format" in call.arguments or name == "contiguous"
            if before.dtype != after.dtype or call.arguments.get("copy"):
                return None
            if is_rearranged and before.is_contiguous != after.is_contiguous:
                return None
            return itself if before == after else _View(parent, None)
        return itself if name in _DROPOUTS else _View(parent, None) if name in _RESHAPES else None

    def _written(self, name: str, value: str) -> None:
        """Makes `value` a tensor's new version. Its ancestors are up to date, since it has just been read."""
        self._latest[name] = value
        changed = [name]
        while view := self._views.get(changed[-1]):
            operands = self._operands(view.call) if view.call else [self.read(view.parent)]
            value = self._advance(view.parent, [value, *operands], _write_back, view)
            changed.append(view.parent)
        family = [changed[-1]]
        for member in family:
            family += self._children[member]
        self._stale |= set(family).difference(changed)

    def _advance(self, name: str, operands: Sequence[str], converter: Converter, view: _View) -> str:
        if not view.call:
            return self._unsupported_version(name, operands)
        version, facts = self._next_version(name), {"view": view, "metas": self._metas}
        self.layers.append(Layer(version, view.call.op, tuple(operands), (version,), converter, facts=facts))
        return version

    def _unsupported_version(self, name: str, operands: Sequence[str]) -> str:
        """If an unsupported call is the reason, the layer is named after it, so that a refusal lists that call once."""
        version = self._next_version(name)
        layer, reason = self._spoilt_by.get(self._root(name), (version, _DOUBT))
        self.layers.append(Layer(layer, reason, tuple(operands), (version,), None))
        return version

    def _next_version(self, name: str) -> str:
        self._counts[name] += 1
        self._latest[name] = f"{name}.{self._counts[name]}"
        return self._latest[name]


def _hidden_writes(call: Call, is_unknown: bool) -> list[Ref]:
    """The tensors that a call may change in a way that no converter follows."""
    arguments = call.arguments
    if arguments.get("training") or arguments.get("use_input_stats"):
        suspects = [arguments.get("running_mean"), arguments.get("running_var")]
    elif not is_unknown:
        suspects = []
    elif call.op.startswith("aten."):  # a tensor that is given by name is an `out`
        changed = list(arguments.values())[:1] if calls.is_in_place(call.op) else []
        suspects = [*changed, *(arguments[key] for key in call.keywords)]
    else:
        suspects = list(arguments.values())
    return [ref for ref in refs_in(suspects) if ref.is_tensor]


def _view_again(*operands: Node, view: _View, metas: Mapping[str, Meta]) -> Node:
    assert view.call
    return calls.run(view.call, operands, metas)[view.position]


def _write_back(value: Node, parent: Node, *others: Node, view: _View, metas: Mapping[str, Meta]) -> Node:
    """Writes a view's new value into its parent.

    The same view of the element numbers tells where each value belongs.
    """
    numbers = constant(np.arange(parent.size, dtype=INT32).reshape(parent.shape))
    return place(parent, static_value(_view_again(numbers, *others, view=view, metas=metas)), value)


def _loop(*operands: Node, call: Call, bodies: Sequence[Body]) -> Sequence[Node]:
    with calls.in_its_branch(call, operands):
        return loops.convert(*operands, call=call, bodies=bodies)
