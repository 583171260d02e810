"""Resolves each output's tolerance from the defaults, suite.toml and the command line."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import JsonValue

from crosskern.compare import Tolerance
from crosskern.compare.distances import is_float
from crosskern.compare.tolerance import ROUNDING
from crosskern.errors import InputError
from crosskern.options import TOLERANCE, given
from crosskern.options.tables import table_of
from crosskern.options.tolerance import PARAMETERS, PLUGIN

_EQUAL = {"rtol": 0.0, "atol": 0.0, "max_ulps": 0}
_EQUAL_INTEGERS = ("exact", "single-benchmark")  # methods that are for integers whatever the other outputs are
_FOR_ALL = ("max_error", "max_incorrect_percent")  # integers too, whatever the other outputs are


def _parameters(method: str) -> set[str]:
    return {"method", "max_error", *PARAMETERS[method.partition(":")[0]]}


class Overrides(table_of(TOLERANCE)):  # type: ignore[misc]
    """The parts of a tolerance that the user gave."""

    option_names = frozenset({"arguments", *(option.name for option in TOLERANCE)})
    arguments: dict[str, JsonValue] | None = None  # for a user's function; only suite.toml has them

    @property
    def names_plugin(self) -> bool:
        return (self.method or "").startswith(PLUGIN)

    def under(self, later: "Overrides") -> "Overrides":
        """Merges `later` over this, dropping the settings that its method ignores or its tolerance replaces."""
        kept = {key: value for key, value in self.given.items() if not later.method or key in _parameters(later.method)}
        for old, new in ((("max_steps",), ("rtol", "atol")), (("rtol", "atol"), ("max_steps",))):
            if later.given.keys() & new:
                kept = {key: value for key, value in kept.items() if key not in old}
        return Overrides(**kept | later.given)


class TargetTable(Overrides):
    outputs: dict[str, Overrides] = {}  # by name or position


class ToleranceTable(TargetTable):
    targets: dict[str, TargetTable] = {}

    @property
    def levels(self) -> list[TargetTable]:
        return [self, *self.targets.values()]


def overrides(**values: object) -> Overrides:
    """Picks the tolerance settings out of a set of option values, and checks them."""
    flags = Overrides(**given(TOLERANCE, values))
    if flags.method:
        _check_used(flags.model_copy(update={"max_incorrect_percent": None}), [flags.method])  # integers may read it
    return flags


def tolerances(
    dtypes: Sequence[np.dtype[Any]],
    general: Sequence[Overrides],
    own: Sequence[Overrides | None],
    flags: Overrides,
    steps: Sequence[float | None] = (),
) -> list[Tolerance]:
    """Returns each output's tolerance: the defaults, then each `general` table, then its `own`, then the `flags`.

    Integers must be equal unless a tolerance or a method is meant for them: in their own table, or where no output is
    a float. `max_steps` is for the quantised outputs: integers of 8 or 16 bits, and floats with one of the `steps`.
    The default share excuses an integer that is one step off, unless the model is known to give it no step.
    """
    has_floats, stated = any(map(is_float, dtypes)), steps or [None] * len(dtypes)
    units = [
        (step or 0.0) if is_float(dtype) else float(dtype.kind in "iu" and dtype.itemsize <= 2)
        for dtype, step in zip(dtypes, stated, strict=True)
    ]
    result = []
    readers: dict[int, list[str]] = defaultdict(list)  # for each table, the methods in force at it or after it
    for dtype, table, step, known in zip(dtypes, own, units, stated, strict=True):
        start: dict[str, Any] = {"method": "close"} | ({} if is_float(dtype) else _EQUAL)
        values, is_given = dict(start), False
        is_loosened = bool(table and table.given.keys() - _FOR_ALL)
        layers = list(filter(None, (*general, table, flags)))
        for n, layer in enumerate(layers):
            is_meant = is_float(dtype) or layer is table or not has_floats or (layer is flags and is_loosened)
            changes = {key: value for key, value in layer.given.items() if is_meant or key in _FOR_ALL}
            changes |= {"method": layer.method} if layer.method in _EQUAL_INTEGERS else {}
            changes.pop("max_steps", None)
            if "max_steps" in values and changes.keys() & {"rtol", "atol"}:
                values = start | {key: x for key, x in values.items() if key not in ("max_steps", "rtol", "atol")}
            if values["method"] == "top-k" != changes.get("method", "top-k"):
                values.pop("max_incorrect_percent", None)  # a share of rows is no share of values
            values |= changes
            is_given |= bool(layer.given.keys() & {"rtol", "atol"})
            if layer.max_steps is not None and step:
                if changes.keys() & {"rtol", "atol"} and (layer is table or all(units)):
                    raise InputError("max_steps takes the place of rtol and atol; give one or the other")
                values |= {"rtol": 0.0, "atol": (layer.max_steps + ROUNDING) * step, "max_steps": layer.max_steps}
            elif layer.max_steps is not None and (layer is table or not any(units)):
                raise InputError("max_steps is for outputs that are quantised with one scale; give these an atol")
            for earlier in layers[: n + 1]:
                if is_meant or earlier.given.keys().isdisjoint({"rtol", "atol"}):
                    readers[id(earlier)].append(values["method"])
        is_stepped = known != 0 or "max_steps" in values
        result.append(_tolerance(values, is_given, is_float(dtype), step if is_stepped else 0.0))
    for layer in filter(None, (*general, *own, flags)):
        _check_used(layer, readers[id(layer)])
    return result


def _tolerance(values: dict[str, Any], is_given: bool, is_float: bool, step: float) -> Tolerance:
    """Builds a tolerance from merged settings. `is_given` says that the user set `rtol` or `atol`."""
    method = values["method"]
    return Tolerance(
        **{key: value for key, value in values.items() if key in _parameters(method)},
        origin="given" if is_given or method != "close" or "max_steps" in values else "default",
        scales_atol=method == "close" and is_float and "atol" not in values,
        has_default_share=method in ("close", "ulp") and "max_incorrect_percent" not in values,
        step=step,
    )


def _check_used(table: Overrides, methods: Sequence[str]) -> None:
    """Refuses a parameter that none of the methods reads, since it would look like a check and do nothing."""
    if methods and (ignored := sorted(table.given.keys() - set().union(*map(_parameters, set(methods))))):
        readers = " or ".join(method for method, names in PARAMETERS.items() if ignored[0] in names)
        raise InputError(
            f"{ignored[0]} is given, but the method {methods[0]} ignores it; remove it, or choose the method {readers}"
        )
