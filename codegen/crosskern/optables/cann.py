"""Calls an entry of the catalogue with a row's tensors and attributes."""

import inspect
import re
import typing
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.optables import catalogue
from crosskern.optables.catalogue.entries import Declared, Function, typed
from crosskern.optables.cells import flattened, grouped, is_number
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import BLOCKED, Row
from crosskern.optables.sheet import key
from crosskern.optables.tensors import torch, torch_dtype

_SETTINGS = {"implmode", "kernelname", "dynamicshape"}  # they choose a kernel, and not a result
# Families of the catalogue.
_ELEMENTWISE = ("activations", "bits", "comparisons", "division", "elementwise", "optimisers")
# The other operators that take a blocked format.
_BLOCKED_FOR: dict[str, Sequence[str]] = {
    **dict.fromkeys(("avg_pool", "max_pool_grad", "max_pool_v2", "max_pool_v3"), ("NC1HWC0",)),
    **dict.fromkeys(("batch_mat_mul_v3", "fused_mat_mul", "mat_mul", "mat_mul_v3"), ("FRACTAL_NZ",)),
    **dict.fromkeys(("quant_batch_matmul_v3", "quant_batch_matmul_v4"), ("FRACTAL_NZ",)),
    **dict.fromkeys(("ascend_quant", "ascend_quant_v2", "quant_max", "trans_data"), BLOCKED),
    **dict.fromkeys(("sync_batch_norm_backward_elemt", "sync_batch_norm_backward_reduce"), BLOCKED),
    "in_training_update_grad": ("NDC1HWC0",),
    "weight_quant_batch_matmul_v2": ("FRACTAL_NZ",),
}
_SYNONYMS = ({"axis", "axes", "dim", "dims"}, {"keepdim", "keepdims"})


@dataclass(frozen=True)
class _Bound:
    """Where each of an entry's parameters gets its value."""

    inputs: list[int | list[int] | None]  # the positions of the row's arguments
    given: dict[int, Any]  # what attributes say that the inputs hold, by parameter
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    operator: str
    function: Function

    @property
    def name(self) -> str:
        return f"CANN's {self.operator}"

    @property
    def is_type_dependent(self) -> bool:
        return hasattr(self.function, "is_type_dependent")

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in inspect.signature(self.function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        return {p.name: p for p in inspect.signature(self.function).parameters.values() if p.kind == p.KEYWORD_ONLY}

    @cached_property
    def number_inputs(self) -> list[str]:
        return [p.name for p in self.inputs if _form(p.annotation) in ("one", "flat")]

    def tensor_values(self, row: Row) -> dict[int, Any]:
        """What attributes say that the row's own tensors hold, by argument."""
        bound = self._bind(row)
        given = {k: flattened(x) if _form(self.inputs[k].annotation) == "flat" else x for k, x in bound.given.items()}
        return {n: value for k, value in given.items() if isinstance(n := bound.inputs[k], int)}

    def mend(self, row: Row, arrays: Sequence[Any], random: np.random.Generator) -> None:
        """Makes the random values in `arrays` valid for the operator. Those that attributes give stay as they are."""
        if not (mend := getattr(self.function, "mend", None)):
            return
        bound = self._bind(row)
        values = {name: p.default for name, p in self.attributes.items()} | bound.attributes
        values |= {"declared": _declared(row, bound), "random": random}
        with suppress(ValueError, IndexError, TypeError, ZeroDivisionError):  # the call will say what is wrong
            for k, (parameter, source) in enumerate(zip(self.inputs, bound.inputs, strict=True)):
                value = bound.given.get(k) if source is None or k in bound.given else _at(arrays, source)
                if _form(parameter.annotation) == "tensors":
                    values[parameter.name] = [np.array(x) if k in bound.given else x for x in flattened(value)]
                else:
                    values[parameter.name] = np.array(value) if k in bound.given else value
            mend(**{name: values[name] for name in inspect.signature(mend).parameters})

    def call(self, row: Row, arguments: Sequence[Any], arrays: Sequence[Any], device: Any, widens: bool) -> list[Any]:
        """`arrays` has the arguments' values on the host. With `widens`, floats stay in float64."""
        bound, values = self._bind(row), list[Any]()
        floats = next((x.dtype for x in flattened(arguments) if x is not None and x.is_floating_point()), None)
        self._check_formats(row)
        declared = _declared(row, bound)
        attributes = bound.attributes | ({"declared": declared} if "declared" in self.attributes else {})
        with torch.device(device) if device and device.type != "cpu" else nullcontext():
            for k, (parameter, source) in enumerate(zip(self.inputs, bound.inputs, strict=True)):
                form = _form(parameter.annotation)
                if source is None and k not in bound.given:
                    values.append(parameter.default)
                elif form in ("one", "flat"):
                    values.append(self._on_host(parameter, bound.given[k] if source is None else _at(arrays, source)))
                elif source is None:
                    values.append(self._constant(parameter, bound.given[k], floats))
                else:
                    tensors = flattened(_at(arguments, source))
                    values.append(tensors if form else self._only(parameter, tensors))
            try:
                return typed(self.function(*values, **attributes), declared, widens)
            except Unsupported as error:
                raise Unsupported(str(error).replace("it is", f"{self.name} is", 1)) from None

    def _check_formats(self, row: Row) -> None:
        """An entry that took a blocked tensor for a plain one would apply its axes to the wrong values."""
        unread = set(BLOCKED).difference(_BLOCKED_FOR.get(self.operator, ()))
        if not (blocked := next((x.format for x in row.tensors if x and x.format in unread), "")):
            return
        family = next(name for name, entries in catalogue.families().items() if self.operator in entries)
        has_axis = any(re.search("ax[ie]s|dim", name) for name in inspect.signature(self.function).parameters)
        if family not in _ELEMENTWISE or has_axis:
            raise Unsupported(f"{self.name} is not supported in the format {blocked}")

    def _bind(self, row: Row) -> _Bound:
        bound = _Bound(self._sources(row), {}, {})
        names = [*(name for name in self.attributes if name != "declared"), *(p.name for p in self.inputs)]
        chosen: dict[str, Any] = {}
        for given, value in row.attributes.items():
            if key(given) in _SETTINGS:
                continue
            if not (name := _meant(given, names)):
                raise Unsupported(
                    f"{self.name} is not supported with the attribute {given!r}; it has {', '.join(names)}"
                )
            if chosen.setdefault(name, value) != value:
                raise InputError(f"{self.operator} has two attributes that set {name}; remove one")
        bound.attributes.update({name: x for name, x in chosen.items() if name in self.attributes and x is not None})
        bound.given.update({k: chosen[p.name] for k, p in enumerate(self.inputs) if chosen.get(p.name) is not None})
        supplied = {"declared", *bound.attributes, *(self.inputs[k].name for k in bound.given)}
        supplied.update(p.name for p, source in zip(self.inputs, bound.inputs, strict=True) if source is not None)
        for parameter in (*self.inputs, *self.attributes.values()):
            if parameter.default is parameter.empty and parameter.name not in supplied:
                raise InputError(f"{self.name} needs {parameter.name}; its parameters are {', '.join(names)}")
        return bound

    def _sources(self, row: Row) -> list[int | list[int] | None]:
        """If one input is a list, a row may also give its tensors one by one."""
        present = [x is not None for x in grouped(row.tensors, row.layout)]
        sources: list[Any] = [n if is_present else None for n, is_present in enumerate(present)]
        while sources and sources[-1] is None:
            sources.pop()
        lists = [k for k, p in enumerate(self.inputs) if _form(p.annotation) == "tensors"]
        if (surplus := len(sources) - len(self.inputs)) > 0:
            if len(lists) != 1:
                raise Unsupported(f"{self.name} is not supported with more than {len(self.inputs)} input(s)")
            sources[lists[0] : lists[0] + surplus + 1] = [sources[lists[0] : lists[0] + surplus + 1]]
        return sources + [None] * (len(self.inputs) - len(sources))

    def _only(self, parameter: inspect.Parameter, tensors: list[Any]) -> Any:
        """Some tables write a tensor as a list of one."""
        if len(tensors) != 1:
            raise InputError(f"the input {parameter.name} of {self.operator} is one tensor, not {len(tensors)}")
        return tensors[0]

    def _on_host(self, parameter: inspect.Parameter, value: Any) -> Any:
        arrays = (np.asarray(x) for x in flattened(value))
        numbers = [n for x in arrays for n in (x.astype(float) if x.dtype.kind == "V" else x).ravel().tolist()]
        if not all(isinstance(n, int | float | complex) for n in numbers):
            raise InputError(f"the input {parameter.name} of {self.operator} takes numbers, not {value!r:.60}")
        if _form(parameter.annotation) == "flat":
            return numbers
        if len(numbers) != 1:
            raise InputError(f"the input {parameter.name} of {self.operator} is one number, not {len(numbers)}")
        return numbers[0]

    def _constant(self, parameter: inspect.Parameter, value: Any, floats: Any) -> Any:
        if not all(map(is_number, numbers := flattened(value))):
            raise InputError(f"the input {parameter.name} of {self.operator} takes numbers, not {value!r:.60}")
        return torch.tensor(value, dtype=floats if any(isinstance(n, float) for n in numbers) else None)


@cache
def find(operator: str) -> Entry:
    if not (function := catalogue.operators().get(operator)):
        from crosskern.optables.nodes import unknown

        raise unknown(operator, catalogue.operators())
    return Entry(operator, function)


def _meant(given: str, names: Sequence[str]) -> str:
    """The parameter that an attribute names, in any case, or else by another word for the same."""
    words = next((group for group in _SYNONYMS if key(given) in group), ())
    exact = (name for name in names if key(name) == key(given))
    return next(exact, "") or next((name for name in names if key(name) in words), "")


def _form(annotation: Any) -> str:
    """The mark of an annotation such as `Ints` or `Ints | None`, or an empty string for a tensor."""
    marked = (x for x in (annotation, *typing.get_args(annotation)) if hasattr(x, "__metadata__"))
    return next((str(x.__metadata__[0]) for x in marked), "")


def _at(values: Sequence[Any], source: int | list[int]) -> Any:
    return values[source] if isinstance(source, int) else [values[n] for n in source]


def _declared(row: Row, bound: _Bound) -> Declared:
    tensors = grouped(row.tensors, row.layout)
    firsts = [None if source is None else next(iter(flattened(_at(tensors, source))), None) for source in bound.inputs]
    return Declared(
        [x.format if x else "ND" for x in firsts],
        [x and torch_dtype(x.dtype) for x in firsts],
        [y.shape for y in row.outputs],
        [None if y.dtype is None else torch_dtype(y.dtype) for y in row.outputs],
        [y.format for y in row.outputs],
        [y.stands_for for y in row.outputs],
        [x.stands_for if x else "" for x in firsts],
    )
