"""A model file in the terms that all formats share: layers that read and write named tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeAlias

from crosskern.errors import NotSupported
from crosskern.importers.limits import count_layer, nested
from crosskern.ir.dtypes import DType, Shape
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node, Source
from crosskern.ops.basic import apply, as_extent, simplified
from crosskern.ops.checks import checking_sizes
from crosskern.plugins import Plugin

# Takes a layer's operands by position (None for an absent one) and its attributes by keyword.
Converter: TypeAlias = Callable[..., Node | Sequence[Node]]

_refused_settings: ContextVar[list[NotSupported] | None] = ContextVar("refused settings", default=None)


@dataclass(frozen=True)
class Declared:
    """A tensor's type and shape as the file states them. An extent that is a string is dynamic; None is unknown."""

    dtype: DType | None
    shape: tuple[int | str, ...] | None
    default_shape: Shape | None = None  # used unless the dynamic extents are pinned
    scale: float = 0.0
    zero_point: int = 0
    example_shape: Shape | None = None  # only suggested, when a refusal asks for the dynamic extents
    obstacle: str = ""  # why it cannot be an input, such as "sparse"

    @property
    def static_shape(self) -> Shape | None:
        """The shape, if no part of it is dynamic or unknown."""
        if self.shape is None or any(isinstance(extent, str) for extent in self.shape):
            return None
        return tuple(map(as_extent, self.shape))


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    op: str
    inputs: tuple[str, ...]  # "" is an absent optional input
    outputs: tuple[str, ...]
    converter: Converter | None  # None if the operator is not supported, or one in its subgraphs
    attributes: Callable[[], dict[str, Any]] = dict  # decoded only for the layers that are kept
    facts: Mapping[str, Any] | None = None  # keywords for the converters that ask for them, such as the opset
    inner: Callable[[], Sequence["Layer"]] = field(default=tuple, kw_only=True)  # of its subgraphs and functions

    def __post_init__(self) -> None:
        count_layer()

    @property
    def source(self) -> Source:
        return Source(self.name, self.op, next(filter(None, self.outputs), ""))

    @property
    def unsupported(self) -> tuple["Layer", ...]:
        """The layers that it lacks a converter for: itself, or some in its subgraphs."""
        if self.converter:
            return ()
        return tuple(found for layer in self.inner() for found in layer.unsupported) or (self,)

    def convert(self, operands: Sequence[Node | None]) -> Sequence[Node]:
        """Calls the converter. An attribute that it does not name is refused: ignoring it could change the result."""
        assert self.converter
        accepted, attributes = parameter_names(self.converter), self.attributes()
        if unknown := [name for name in attributes if name not in accepted]:
            refuse_setting(f"its attribute {', '.join(map(repr, unknown))} is not supported")
        keywords = {name: x for name, x in {**attributes, **(self.facts or {})}.items() if name in accepted}
        count_layer()
        with nested(), checking_sizes():
            return [*map(simplified, as_results(self.converter(*operands, **keywords)))]


@dataclass(frozen=True)
class Model:
    path: Path
    layers: Sequence[Layer]
    inputs: Sequence[str]
    outputs: Sequence[str]
    declared: Mapping[str, Declared]
    full_name: Callable[[str], str] = str  # a tensor's name, from a form that users may type
    # For each tensor that survives between runs, the tensor that it becomes. Its own layer gives its initial value.
    states: Mapping[str, str] = field(default_factory=dict)
    positions: Mapping[str, int] = field(default_factory=dict)  # where the format numbers its tensors
    assertions: Sequence[Layer] = ()  # layers that are run for their checks, though no output needs them
    # What the format knows, beyond `declared`, of the results of a layer that cannot be converted, by their names.
    # It is given the layer's operands, with None for those that are unknown.
    infer_results: Callable[[Layer, Sequence[Node | None]], Mapping[str, Declared]] | None = None
    plugin: Plugin | None = None  # with which it was read, if that has custom operators

    @cached_property
    def producers(self) -> dict[str, Layer]:
        return {name: layer for layer in self.layers for name in layer.outputs if name}


@cache
def parameter_names(converter: Converter) -> frozenset[str]:
    return frozenset(inspect.signature(converter).parameters)


def as_results(result: Node | Sequence[Node]) -> Sequence[Node]:
    """A converter's one result, or its several, as a sequence."""
    return [result] if isinstance(result, Node) else result


def elementwise(body: str | Callable[..., Expr]) -> Converter:
    """The converter of an elementwise operator that has no attributes."""
    return lambda *operands: apply(body, *operands)


def choice(subject: str, value: Any, options: Mapping[Any, Any]) -> Any:
    """Looks a value up in `options`, and refuses any other.

    `subject` is an attribute's name, or else a phrase about the operands, such as "the type of its input".
    """
    if value in options:
        return options[value]
    reason = f"{subject}={value!r} is not supported, only {', '.join(map(repr, options))}"
    if not subject.isidentifier():
        raise NotSupported(reason)
    refuse_setting(reason)
    return next(iter(options.values()))


def require(subject: str, value: Any, *allowed: Any) -> None:
    choice(subject, value, dict.fromkeys(allowed))


def refuse_setting(reason: str) -> None:
    """Refuses something that the file says of a layer, whatever its operands are.

    It raises, except within `collecting_settings`, where the converter goes on so that its other refusals show too.
    """
    if (refused := _refused_settings.get()) is None:
        raise NotSupported(reason)
    refused.append(NotSupported(reason))


@contextmanager
def collecting_settings() -> Iterator[list[NotSupported]]:
    """Gives the list that `refuse_setting` adds to. Nodes that are made meanwhile are wrong, and must be dropped."""
    refused: list[NotSupported] = []
    token = _refused_settings.set(refused)
    try:
        yield refused
    finally:
        _refused_settings.reset(token)
