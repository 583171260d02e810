"""Gives a selection's inputs their types and shapes, and converts it. Dynamic inputs get example shapes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from crosskern.arrays import TensorInfo, as_inputs
from crosskern.errors import InputError
from crosskern.importers.conversion import Conversion, check_interface
from crosskern.importers.dimensions import Dimensions, formula, names_in
from crosskern.importers.model import Declared
from crosskern.importers.selection import Inputs, Selection, select
from crosskern.importers.shapes import DynamicShape, example_shapes, named_extents, with_extents
from crosskern.ir.dtypes import FLOAT32, Array, Shape
from crosskern.ir.graph import Node
from crosskern.ir.sizes import Size, bounds, highest, is_open, symbols_of
from crosskern.ops.basic import constant, placeholder

_UNDECLARED = Declared(None, None)
_SEARCH_NODES = 20_000  # converted in the search for example shapes, which is a few seconds' work


@dataclass(frozen=True)
class Attempt:
    conversion: Conversion
    bound: Mapping[str, Array]  # in their inputs' own types and shapes
    dynamic: Mapping[str, Declared]  # the inputs that still need a shape
    input_errors: Sequence[InputError]

    @property
    def converts(self) -> bool:
        """Whether nothing stands in the way, other than shapes that have not been pinned."""
        done = self.conversion
        return not (self.input_errors or done.problems or done.misfits) and all(x.converter for x in done.skipped)

    @property
    def succeeded(self) -> bool:
        return self.converts and not self.dynamic


def attempt(selection: Selection, pins: Inputs, *, with_examples: bool = True) -> Attempt:
    """Never raises for a layer or an input. Without examples, the layers after a dynamic input are skipped."""
    model = selection.model
    shapes = {model.full_name(name): shape for name, shape in pins.items() if shape is not None}
    shapes |= {name: _bound_shape(model.declared.get(name), x, shapes.get(name)) for name, x in selection.bound.items()}
    declared = {name: model.declared.get(name, _UNDECLARED) for name in (*selection.inputs, *selection.state)}
    declared |= _cut_inputs(selection, shapes)
    named = {name: _named(name, x, shapes.get(name), selection) for name, x in declared.items()}
    dimensions = _dimensions(selection, named)
    if dimensions.guessed or len(symbols_of(dimensions.sizes.values())) > 1:
        while dimensions.learn(_attempt(selection, declared, shapes, named, dimensions, False).conversion.assumed):
            pass
        dimensions.drop_guesses()
    tried = _attempt(selection, declared, shapes, named, dimensions, with_examples)
    dimensions.learn(tried.conversion.assumed)  # it refuses a dimension that can have only one size
    return tried


def _named(name: str, declared: Declared, pinned: Sequence[int | str] | None, selection: Selection) -> DynamicShape:
    """An input's shape with the names of its dimensions: the user's, or else the model's."""
    stated = tuple(selection.shapes.get(name) or declared.shape or ["?"] * len(pinned or ()))
    if pinned is None or len(pinned) != len(stated):
        return stated
    for text in pinned:
        if isinstance(text, str) and formula(text, dict.fromkeys(selection.dims, 1)) is None:
            raise InputError(
                f"input {name!r} has the dimension {text!r}, which has no bounds; give them, as in --dim {text}=1..256"
            )
    return tuple(own if isinstance(own, str) else theirs for own, theirs in zip(pinned, stated, strict=True))


def _dimensions(selection: Selection, named: Mapping[str, DynamicShape]) -> Dimensions:
    free = [named[name] for name in selection.inputs if name not in selection.bound]
    found = Dimensions.of(selection.dims, free, (named[name] for name in selection.state))
    known = {*found.sizes, *selection.loop_bounds.values(), *selection.length_bounds.values()}
    if strangers := [name for name in selection.dims if name not in known]:
        own = dict.fromkeys(text for shape in named.values() for text in shape if isinstance(text, str) and text != "?")
        hint = (
            f"it has {', '.join(map(repr, own))}" if own else "name one in the shape of an input, as in --input x=1xN"
        )
        raise InputError(f"{selection.model.path} has no dimension {strangers[0]!r}; {hint}")
    if is_open(*found.sizes.values()):
        others = (text for shape in free for text in shape[1 if shape[1:] else 0 :] if isinstance(text, str))
        for text in dict.fromkeys(text for text in others if text != "?" and text not in found.sizes):
            if len(names_in(text) & found.sizes.keys()) != 1 or names_in(text) & {x.name for x in found.lengths}:
                found.guess(text)
    return found


def _attempt(
    selection: Selection,
    declared: Mapping[str, Declared],
    shapes: Mapping[str, Sequence[int | str]],
    named: Mapping[str, DynamicShape],
    dimensions: Dimensions,
    with_examples: bool,
) -> Attempt:
    inputs: dict[str, Node] = {}
    bound, dynamic, partly_open, errors = {}, {}, {}, []
    numbers = {name: [n if isinstance(n, int) else 0 for n in shape] for name, shape in shapes.items()}
    for name, stated in declared.items():
        try:
            if stated.obstacle:
                raise InputError(f"the input {name!r} is {stated.obstacle}, which is not supported")
            sizes = {} if name in selection.bound else dimensions.sizes
            if name in selection.state:  # no array gives its shape
                sizes = named_extents(named, numbers) | sizes
            opened = [n if isinstance(n, int) or (size := formula(n, sizes)) is None else size for n in named[name]]
            if (shape := _input_shape(name, stated, shapes.get(name), opened)) is None:
                dynamic[name], partly_open[name] = stated, opened
                continue
            node = _placeholder(stated, shape)
            check_interface(f"input {name!r}", node)
            if name in selection.bound:
                bound[name] = _fitted(name, selection.bound[name], node)
            inputs[name] = node
        except InputError as error:
            errors.append(error)
    constants = {name: constant(value) for name, value in bound.items()}

    def with_shapes(examples: Mapping[str, Shape]) -> Conversion:
        chosen = {name: _placeholder(dynamic[name], _kept_open(x, partly_open[name])) for name, x in examples.items()}
        return Conversion(selection, inputs | chosen, constants, dimensions, chosen).run()

    extents = named_extents({name: x.shape for name, x in declared.items()}, {n: x.shape for n, x in inputs.items()})
    candidates = _candidates(dynamic, extents, inputs.values()) if with_examples else [{}]
    return Attempt(_first_that_fits(map(with_shapes, candidates)), bound, dynamic, errors)


def shape_text(shape: DynamicShape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _input_shape(
    name: str, declared: Declared, pinned: Sequence[int | str] | None, opened: Sequence[int | str]
) -> Sequence[int] | None:
    """None if the input is dynamic, and has not been pinned. `opened` has the sizes of the dimensions that have one."""
    usual = declared.default_shape if pinned is None else pinned
    if usual is None or len(usual) == len(opened):
        is_taken = [
            is_open(n) or (not isinstance(n, str) and (pinned is None or isinstance(p, str)))
            for n, p in zip(opened, usual or opened, strict=True)
        ]
        usual = [n if taken else p for n, p, taken in zip(opened, usual or opened, is_taken, strict=True)]
    if (pinned is None and declared.shape is None and not opened) or any(isinstance(n, str) for n in usual):
        return None
    if (stated := declared.shape) is not None and (
        len(stated) != len(usual) or any(isinstance(n, int) and n != p for n, p in zip(stated, usual, strict=True))
    ):
        raise InputError(f"input {name!r} has shape {shape_text(stated)}, so {list(usual)} does not fit")
    return usual  # type: ignore[return-value]


def _kept_open(example: Shape, opened: Sequence[int | str]) -> Shape:
    if len(example) != len(opened):
        return example
    return tuple(n if isinstance(n, Size) else size for size, n in zip(example, opened, strict=True))


def _placeholder(declared: Declared, shape: Sequence[int]) -> Node:
    return placeholder(shape, FLOAT32 if declared.dtype is None else declared.dtype)


def _bound_shape(declared: Declared | None, value: Array, pinned: Sequence[int | str] | None) -> Sequence[int | str]:
    """A scalar or a plain list fills whatever shape has been pinned or declared."""
    if pinned is not None:
        return pinned
    if value.ndim > 1 or not declared or declared.shape is None:
        return value.shape
    last = len(declared.shape) - 1
    return [n if isinstance(n, int) else value.size if axis == last else 1 for axis, n in enumerate(declared.shape)]


def _fitted(name: str, value: Array, node: Node) -> Array:
    if value.ndim < 2 and value.size == node.size:
        value = value.reshape(node.shape)
    if value.dtype == float and node.dtype.kind == "f":  # a typed decimal has no exact form anyway
        value = value.astype(node.dtype)
    try:
        return as_inputs([TensorInfo(name, node.dtype, node.shape)], [value])[0]
    except InputError as error:
        raise InputError(f"the bound {error}") from None


def _candidates(
    dynamic: Mapping[str, Declared], extents: Mapping[str, int], others: Iterable[Node]
) -> list[dict[str, Shape]]:
    """Example shapes for the dynamic inputs of known rank. Those that the file suggests come first."""
    extents = {name: highest(n) for name, n in extents.items()}
    ranked = {name: with_extents(x.shape, extents) for name, x in dynamic.items() if x.shape is not None}
    ranked = {name: shape for name, shape in ranked.items() if all(isinstance(n, str) or n >= 0 for n in shape)}
    candidates = example_shapes(ranked, (bounds(x.shape) for x in others))
    suggested = {
        name: tuple(n if isinstance(n, int) else example for n, example in zip(shape, hint, strict=True))
        for name, shape in ranked.items()
        if (hint := dynamic[name].example_shape) is not None
    }
    return [candidates[0] | suggested, *candidates] if suggested else candidates


def _first_that_fits(conversions: Iterable[Conversion]) -> Conversion:
    """The first whose example shapes suit every layer and leave no output empty; failing that, the very first."""
    rejected: list[Conversion] = []
    for conversion in conversions:
        outputs = (conversion.tensors.get(name) for name in conversion.selection.outputs)
        if not conversion.misfits and all(x.size for x in outputs if x):
            return conversion
        rejected.append(conversion)
        if sum(x.node_count for x in rejected) > _SEARCH_NODES:
            break
    return rejected[0]


def _cut_inputs(selection: Selection, shapes: Inputs) -> dict[str, Declared]:
    """Types for the inputs that are inner tensors. Files seldom state them, so the layers before the cut are asked."""
    model = selection.model
    if not (names := [name for name in (*selection.inputs, *selection.state) if name not in model.inputs]):
        return {}
    try:
        before = select(model, outputs=names)
    except InputError:  # the part that is cut off may be damaged
        return {}
    fixed = {name: shape for name, shape in shapes.items() if shape is None or str not in map(type, shape)}
    earlier = attempt(before, {name: fixed[name] for name in model.inputs if name in fixed}).conversion
    return {name: _cut_input(name, earlier, is_pinned=name in shapes) for name in names}


def _cut_input(name: str, earlier: Conversion, is_pinned: bool) -> Declared:
    stated = earlier.selection.model.declared.get(name, _UNDECLARED)
    node, is_example = earlier.tensors.get(name), name in earlier.from_examples
    if node and not is_example and earlier.is_computed(name):
        return Declared(node.dtype, None if is_pinned else node.shape)
    found = Declared(node.dtype, node.shape) if node else earlier.inferred.get(name, stated)
    stated = replace(stated, dtype=found.dtype)
    if is_pinned or found.shape is None or stated.static_shape is not None:
        return stated
    if not is_example:
        return replace(stated, shape=found.shape)
    if stated.shape is None or len(stated.shape) != len(found.shape):
        stated = replace(stated, shape=("?",) * len(found.shape))
    return replace(stated, example_shape=found.static_shape)
