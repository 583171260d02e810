"""Converts a selection's layers in order. It goes on past a layer that fails, so that one run finds every problem."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from crosskern.errors import InputError, NotSupported
from crosskern.importers.bodies import InnerLayerError, MissingConverter
from crosskern.importers.dimensions import Dimensions
from crosskern.importers.lengths import bounded, sources_of_length
from crosskern.importers.limits import TOO_DEEP, TooManyLayers, check_size, counting_layers
from crosskern.importers.loops import at_most
from crosskern.importers.model import Declared, Layer, collecting_settings
from crosskern.importers.selection import Selection
from crosskern.importers.shapes import named_extents, with_extents
from crosskern.ir import kinds
from crosskern.ir.dtypes import C_TYPES, CARRIERS, FLOAT32, Array, describe
from crosskern.ir.graph import Node, State, ancestry, needs, standing_for
from crosskern.ir.sizes import assuming, symbols_of
from crosskern.ir.traversal import postorder
from crosskern.ops.basic import NotKnown, known, placeholder
from crosskern.ops.checks import collecting_checks
from crosskern.ops.random import Generator, drawing_from

_MAX_BINDABLE = 64  # values in a list of extents, axes or scales; anything larger is data
_RANDOM = re.compile(r"random|\.rand|poisson|binomial", re.IGNORECASE)  # in an operator's name, in any format
# Converters take a valid model for granted, so this is how an invalid one shows.
_SIGNS_OF_DAMAGE = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


class InvalidLayer(InputError):
    """A converter raised an exception, which is this error's cause."""


@dataclass(frozen=True)
class Problem:
    """Why a layer cannot be converted."""

    layers: tuple[Layer, ...]  # from the selection's own layer to the inner one that failed; none for an output
    error: InputError
    bindable: tuple[str, ...] = ()  # the inputs that would mend it if they were bound


class Conversion:
    """The tensors that a selection's layers give for these inputs, and the problems that they met.

    The results of a layer that fails are replaced by placeholders if their types are known, and are otherwise unknown,
    like an input that is missing from `inputs`. An error that may only be due to such a placeholder is dropped.
    `examples` names the inputs whose shapes are only a suggestion.
    """

    def __init__(
        self,
        selection: Selection,
        inputs: Mapping[str, Node],
        constants: Mapping[str, Node],
        dimensions: Dimensions,
        examples: Iterable[str] = (),
    ) -> None:
        self.selection, self.inputs, self._dimensions = selection, inputs, dimensions
        self._given = {*selection.inputs, *selection.state}
        self.assumed: list[tuple[int, int]] = []  # sizes that a layer needs to be equal
        self.given, self.checks = dimensions.given(x for name, x in inputs.items() if name not in selection.state)
        self.tensors: dict[str, Node] = {**inputs, **constants}
        self.states: list[State] = []
        self.problems: list[Problem] = []
        self.misfits: list[Problem] = []  # errors that other example shapes may not have
        self.skipped: list[Layer] = []  # the layers that were not converted, for any reason
        self.inferred: dict[str, Declared] = {}  # what is known of their results
        self.from_examples = set(examples)  # the tensors whose shapes follow from an example
        self._from_placeholders: set[str] = set()
        self._from_data = {name for name, x in inputs.items() if not _is_bindable(x)}
        self._maybe_constant: set[Node] = set()  # placeholders for results that no data is known to reach
        self._unknown = {name for name in self._given if name not in inputs}
        self._initial: dict[str, Array] = {}
        self._checked: set[Node] = set()
        self._is_too_large = False
        self._generator = Generator()
        declared = {name: stated.shape for name in inputs if (stated := selection.model.declared.get(name))}
        self._extents = named_extents(declared, {name: x.shape for name, x in inputs.items()})
        real = named_extents(declared, {name: x.shape for name, x in inputs.items() if name not in self.from_examples})
        self._example_extents = self._extents.keys() - real.keys()  # the named dimensions that only an example gives

    @counting_layers()
    def run(self) -> "Conversion":
        for layer in self.selection.layers:
            results = [name for name in layer.outputs if name and name not in self._given]
            for derived in (self.from_examples, self._from_placeholders):
                if not derived.isdisjoint(layer.inputs):
                    derived.update(results)
            if any(name in self._from_data and self._varies(name) for name in layer.inputs):
                self._from_data.update(results)
            if not self._try_layer(layer):
                self._skip(layer, results)
        self._finish()
        return self

    @property
    def node_count(self) -> int:
        return len(self._checked)

    def is_computed(self, name: str) -> bool:
        """Whether the tensor comes from layers that have all been converted."""
        return name not in self._unknown and name not in self._from_placeholders

    def _varies(self, name: str) -> bool:
        return name in self.tensors and not self.tensors[name].is_static

    def _try_layer(self, layer: Layer) -> bool:
        if not layer.converter or self._is_too_large or not self._unknown.isdisjoint(layer.inputs):
            return False
        try:
            self._convert(layer)
        except InnerLayerError as error:
            self._record((layer, *error.layers), error.error)
        except InputError as error:
            self._record((layer,), error)
        except RecursionError:
            self._record((layer,), InputError(TOO_DEEP))
        except _SIGNS_OF_DAMAGE as error:
            invalid = InvalidLayer(f"is not valid for operands {list(map(self.tensors.get, layer.inputs))}: {error}")
            invalid.__cause__ = error
            self._record((layer,), invalid)
        else:
            return True
        return False

    def _convert(self, layer: Layer) -> None:
        source = layer.source
        bound = self.selection.dims[name][1] if (name := self.selection.loop_bounds.get(layer)) else None
        with standing_for([source]), collecting_checks() as checks, at_most(bound), assuming() as assumed:
            with drawing_from(self._generator):
                results = layer.convert([self._tensor(name) if name else None for name in layer.inputs])
            if name := self.selection.length_bounds.get(layer):
                results = [bounded(results[0], name, *self.selection.dims[name]), *results[1:]]
        self.assumed += assumed
        if layer.outputs[0] in self.selection.model.states:
            self._initial[layer.outputs[0]] = value = known(results[0], "initial value")
            results = [placeholder(value.shape, value.dtype)]
        self._check_nodes([*results, *(check.fails for check in checks)])
        self.checks += checks
        named = zip(layer.outputs, results, strict=False)
        self.tensors.update((name, node) for name, node in named if name and name not in self._given)

    def _tensor(self, name: str) -> Node:
        if name not in self.tensors:
            layer = self.selection.model.producers[name]
            raise InputError(f"{name!r}, output {layer.outputs.index(name)} of a {layer.op}, is not available")
        return self.tensors[name]

    def _check_nodes(self, results: Sequence[Node]) -> None:
        """Refuses what generated code would have to hold and cannot."""
        for node in postorder(results, lambda node: () if node in self._checked else needs(node)):
            check_size(node.shape)  # even a constant, before a later layer asks for its value
            if node not in self._checked and not node.is_static:
                for x in (node, *node.operands):
                    _check_tensor(x)
                    if x.dtype in CARRIERS and isinstance(node.kind, kinds.Arithmetic):
                        raise NotSupported(f"it is not supported for {x.dtype}; convert the model to float32")
            self._checked.add(node)

    def _record(self, layers: tuple[Layer, ...], error: InputError) -> None:
        self._is_too_large |= isinstance(error, TooManyLayers)
        operands = (self.tensors[name] for name in layers[0].inputs if name in self.tensors)
        lengths = [symbol.source for symbol in symbols_of(n for x in operands for n in x.shape)]
        deciding = {node for node in ancestry(lengths) if isinstance(node.kind, kinds.Input)}
        small = {name: x for name, x in self.inputs.items() if x in deciding and _is_bindable(x)}
        if small and len(small) == len(deciding):  # with those bound, its operands have fixed shapes
            self.problems.append(Problem(layers, error, tuple(small)))
        elif isinstance(error, NotKnown):
            roots = {node for node in ancestry([error.operand]) if isinstance(node.kind, kinds.Input)}
            small = {name: x for name, x in self.inputs.items() if x in roots and _is_bindable(x)}
            if roots - self._maybe_constant - set(small.values()):
                self.problems.append(Problem(layers, self._with_advice(error)))
            elif roots.isdisjoint(self._maybe_constant):
                self.problems.append(Problem(layers, error, tuple(small)))
        elif isinstance(error, NotSupported | MissingConverter | TooManyLayers):
            self.problems.append(Problem(layers, error))
        elif self._from_placeholders.isdisjoint(layers[0].inputs):
            found = self.problems if self.from_examples.isdisjoint(layers[0].inputs) else self.misfits
            found.append(Problem(layers, error))

    def _with_advice(self, error: NotKnown) -> InputError:
        if not (names := sources_of_length(error.operand, self.selection.layers, self.tensors)):
            return error
        flags = " ".join(f"--dim {shlex.quote(f'{name}=1..MAX')}" for name in names)
        return InputError(f"{error}; if that is a length, give its bounds with {flags}")

    def _skip(self, layer: Layer, results: Sequence[str]) -> None:
        self.skipped.append(layer)
        model, inferred = self.selection.model, {}
        if model.infer_results and not self._is_too_large:
            with suppress(InputError, *_SIGNS_OF_DAMAGE):
                inferred = dict(model.infer_results(layer, [self.tensors.get(name) for name in layer.inputs]))
        for name in results:
            sources = [x for x in (model.declared.get(name), inferred.get(name)) if x]
            dtype = next((x.dtype for x in sources if x.dtype is not None), None)
            if any(extent in self._example_extents for x in sources for extent in x.shape or ()):
                self.from_examples.add(name)
            options = [Declared(dtype, with_extents(x.shape, self._extents)) for x in sources if x.shape is not None]
            static = [x for x in options if x.static_shape is not None]
            self.inferred[name] = best = next(iter(static or options), Declared(dtype, None))
            if dtype is None or best.static_shape is None or any(n < 0 for n in best.static_shape):
                self._unknown.add(name)
                continue
            self.tensors[name] = placeholder(best.static_shape, dtype)
            self._from_placeholders.add(name)
            if _RANDOM.search(layer.op):
                self._from_data.add(name)
            if name not in self._from_data:
                self._maybe_constant.add(self.tensors[name])

    def _finish(self) -> None:
        """Checks the outputs and ties the states to their updates, as far as they have been computed."""
        steps = [partial(self._check_output, name) for name in self.selection.outputs if self.is_computed(name)]
        updates = self.selection.model.states
        steps += [partial(self._add_state, name) for name in self._initial if self.is_computed(updates[name])]
        tied = [name for pair in self.selection.state.items() for name in pair]
        if all(map(self.is_computed, tied)) and self.from_examples.isdisjoint(tied):
            steps.append(partial(self._add_tied_states))
        for step in steps:
            try:
                step()
            except InputError as error:
                self.problems.append(Problem((), error))
        if self._generator.draws:
            outputs = filter(None, map(self.tensors.get, self.selection.outputs))
            results = (*outputs, *(state.update for state in self.states), *(check.fails for check in self.checks))
            if self._generator.seed in ancestry(results):
                self.states.append(self._generator.state)

    def _check_output(self, name: str) -> None:
        if name not in self.inputs:
            check_interface(f"output {name!r}", self._tensor(name))
            if (declared := self.selection.model.declared.get(name)) and declared.obstacle:
                raise InputError(f"the output {name!r} is {declared.obstacle}, which is not supported")

    def _add_tied_states(self) -> None:
        tied = {name: (self.inputs[name], self._tensor(output)) for name, output in self.selection.state.items()}
        states, checks = self._dimensions.states(tied)
        self.states += states
        self.checks += checks

    def _add_state(self, name: str) -> None:
        node, update = self._tensor(name), self._tensor(self.selection.model.states[name])
        if (node.dtype, node.shape) != (update.dtype, update.shape):
            before, after = (describe(x.dtype, x.shape) for x in (node, update))
            raise InputError(f"the state {name!r} is {before}, but a run would make it {after}")
        self.states.append(State(node, update, self._initial[name]))


def _is_bindable(x: Node) -> bool:
    return x.rank < 2 and not x.symbols and x.size <= _MAX_BINDABLE


def check_interface(title: str, node: Node) -> None:
    """Checks an input or an output of the model, and names it in the error."""
    try:
        _check_tensor(node)
    except InputError as error:
        raise InputError(f"{title}: {error}") from None


def _check_tensor(node: Node) -> None:
    """Refuses a type or a size that generated code cannot hold."""
    if node.dtype == object:
        raise NotSupported("strings are not supported, and sequences only within a model")
    if node.dtype not in C_TYPES:
        raise NotSupported(f"tensors of type {node.dtype} are not supported; convert the model to float32")
    check_size(node.shape)


@counting_layers()
def static_problems(layers: Sequence[Layer], tensors: Mapping[str, Node]) -> list[Problem]:
    """The unsupported operators and settings of these layers and their subgraphs, which need no operands to be found.

    A converter gets float tensors in place of the operands that are not in `tensors`.
    """
    problems: list[Problem] = []
    pending: list[tuple[Layer, ...]] = [(layer,) for layer in reversed(layers)]
    seen: set[Layer] = set()
    while pending:
        path = pending.pop()
        if (layer := path[-1]) in seen:
            continue
        seen.add(layer)
        inner: Sequence[Layer] = ()
        with suppress(InputError, *_SIGNS_OF_DAMAGE):
            inner = layer.inner()
        if inner:
            pending += [(*path, x) for x in reversed(inner)]
        elif layer.converter:
            problems += [Problem(path, error) for error in _refused_settings(layer, {} if path[1:] else tensors)]
        else:
            problems.append(Problem(path, MissingConverter(f"{layer.op} is not supported")))
    return problems


def _refused_settings(layer: Layer, tensors: Mapping[str, Node]) -> list[NotSupported]:
    guess = placeholder((1, 1, 1), FLOAT32)
    with collecting_settings() as refused, suppress(Exception):  # with guessed operands, no other error means anything
        layer.convert([tensors.get(name, guess) if name else None for name in layer.inputs])
    return refused
