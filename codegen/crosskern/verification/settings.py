"""suite.toml, and the tolerance that it and the command line give each output."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
from pydantic import AfterValidator, Field, JsonValue, StringConstraints, model_validator
from pydantic_core import PydanticCustomError

from crosskern.errors import InputError
from crosskern.passes import Options
from crosskern.runners.runtimes.registry import runtimes
from crosskern.tables import Table, parse, read_toml
from crosskern.targets import TARGETS
from crosskern.verification.compare import Tolerance
from crosskern.verification.compare.distances import is_float
from crosskern.verification.compare.tolerance import PARAMETERS, PLUGIN, ROUNDING

Switches = tuple[bool | None, bool | None, bool | None]  # in the order of `Options`
_SWITCHES = [switch.name for switch in fields(Options)]
_EXAMPLES = {
    "budget": "max_arena = 65536",
    "matrix": "fuse_qdq = [true, false]",
    "skip": 'armv7-neon = "the reason"',
    "expected_failure": 'armv7-neon = "the reason"',
    "expected_refusal": 'no keys, or message = "words that it must hold"',
}
_EQUAL = {"rtol": 0.0, "atol": 0.0, "max_ulps": 0}
_FOR_ALL = ("max_error", "max_incorrect_percent")  # integers too, whatever the other outputs are
_Axis = Annotated[list[bool], Field(min_length=1)]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Count = Annotated[int, Field(ge=0)]


def _known_method(name: str) -> str:
    kind, _, function = name.partition(":")
    if name in PARAMETERS or (kind == PLUGIN and function.isidentifier()):
        return name
    raise PydanticCustomError("method", f"it should be {', '.join(PARAMETERS)} or {PLUGIN}:FUNCTION")


def _parameters(method: str) -> set[str]:
    return {"method", "max_error", *PARAMETERS[method.partition(":")[0]]}


class Overrides(Table):
    """The parts of a tolerance that were given."""

    rtol: _Amount | None = None
    atol: _Amount | None = None
    max_incorrect_percent: Annotated[_Amount, Field(le=100)] | None = None
    method: Annotated[str, AfterValidator(_known_method)] | None = None
    max_steps: _Count | None = None
    max_ulps: _Count | None = None
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = None
    max_norm_error: _Amount | None = None
    precision: Literal["normal", "high"] | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    arguments: dict[str, JsonValue] | None = None
    max_error: _Amount | None = None

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(Overrides.model_fields), exclude_none=True)

    @property
    def names_plugin(self) -> bool:
        return (self.method or "").startswith(PLUGIN)

    def under(self, later: "Overrides") -> "Overrides":
        """Without what a later choice of method ignores, or a later tolerance replaces."""
        kept = {key: value for key, value in self.given.items() if not later.method or key in _parameters(later.method)}
        for old, new in ((("max_steps",), ("rtol", "atol")), (("rtol", "atol"), ("max_steps",))):
            if later.given.keys() & new:
                kept = {key: value for key, value in kept.items() if key not in old}
        return Overrides(**kept | later.given)


class ToleranceTable(Overrides):
    targets: dict[str, Overrides] = {}
    outputs: dict[str, Overrides] = {}  # by name or position


class Budget(Table):
    max_time_ms: Annotated[_Amount, Field(gt=0)] | None = None
    max_arena: _Count | None = None  # bytes
    max_size: _Count | None = None  # bytes of code and weights


class BudgetTable(Budget):
    targets: dict[str, Budget] = {}

    def on(self, target: str, flags: Budget) -> Budget:
        tables, names = (self, self.targets.get(target, Budget()), flags), set(Budget.model_fields)
        return Budget(
            **{k: v for table in tables for k, v in table.model_dump(include=names, exclude_none=True).items()}
        )


class Matrix(Table):
    hard_quantize: _Axis | None = None
    threshold_skipping: _Axis | None = None
    fuse_qdq: _Axis | None = None


class Condition(Table):
    hard_quantize: bool | None = None
    threshold_skipping: bool | None = None
    fuse_qdq: bool | None = None


class Mark(Table):
    """A skip or an expected failure."""

    reason: _Text
    cases: Annotated[list[str], Field(min_length=1)] = ["*"]  # names or patterns
    when: Condition = Condition()

    @model_validator(mode="before")
    @classmethod
    def _from_reason(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"reason": value}

    def covers(self, case: str, options: Options | None) -> bool:
        """Without `options`, as for a prebuilt library, no condition on them holds."""
        wanted = self.when.model_dump(exclude_none=True)
        return any(is_named(case, pattern) for pattern in self.cases) and all(
            options and getattr(options, switch) == value for switch, value in wanted.items()
        )


def is_named(case: str, pattern: str) -> bool:
    return case == pattern or fnmatchcase(case, pattern)


class Refusal(Table):
    message: _Text | None = None  # text that the refusal must hold


class Settings(Table):
    model: str | None = None
    inputs: list[str] = []
    outputs: list[str] = []
    hard_quantize: bool = True
    threshold_skipping: bool = True
    fuse_qdq: bool = True
    tolerance: ToleranceTable = ToleranceTable()
    budget: BudgetTable = BudgetTable()
    matrix: Matrix = Matrix()
    skip: dict[str, Mark] = {}  # by target, or under `all`
    expected_failure: dict[str, Mark] = {}
    expected_refusal: Refusal | None = None

    def variants(self, switches: Switches) -> dict[str, Switches]:
        """Each combination in the matrix, by its label. A switch that was given pins its axis."""
        given = dict(zip(_SWITCHES, switches, strict=True))
        listed = self.matrix.model_dump(exclude_none=True)
        axes = {name: values if given[name] is None else [given[name]] for name, values in listed.items()}
        variants = {}
        for values in product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            # pytest's -k takes neither `=` nor `,`.
            label = "+".join(f"{name}-{'on' if value else 'off'}" for name, value in chosen.items())
            variants[label] = cast(Switches, tuple((given | chosen).values()))
        return variants

    def options(self, switches: Switches = (None, None, None)) -> Options:
        """The suite's own, but for the switches that were given."""
        own = self.hard_quantize, self.threshold_skipping, self.fuse_qdq
        return Options(*(value if switch is None else switch for value, switch in zip(own, switches, strict=True)))


def overrides(**given: object) -> Overrides:
    flags = parse(Overrides, given, "the tolerance")
    if flags.method:
        _check_read(flags, [flags.method])
    return flags


def budget(**given: object) -> Budget:
    return parse(Budget, given, "the budget")


def read_settings(path: Path) -> Settings:
    if not path.exists():
        return Settings()
    values = read_toml(path)
    for key, example in _EXAMPLES.items():
        if not isinstance(values.get(key, {}), dict):
            raise InputError(f"{path}: {key} = {values[key]!r}; write a table, such as [{key}] with {example}")
    settings = parse(Settings, values, path)
    _check_targets(f"{path}: tolerance.targets", settings.tolerance.targets)
    _check_targets(f"{path}: budget.targets", settings.budget.targets)
    _check_targets(f"{path}: skip", settings.skip, "all")
    _check_targets(f"{path}: expected_failure", settings.expected_failure, "all")
    if twice := sorted(settings.model_fields_set & settings.matrix.model_fields_set):
        raise InputError(f"{path}: {twice[0]} is set both at the top and in [matrix]; keep one")
    if settings.expected_refusal and settings.expected_failure:
        raise InputError(f"{path} has both expected_refusal and expected_failure; a refused model has no code to fail")
    return settings


def _check_targets(origin: str, names: Iterable[str], *others: str) -> None:
    """The one place that knows what suite.toml may call a target."""
    known = [*TARGETS, *runtimes(), *others]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{origin} has {unknown[0]!r}, but the targets installed here are {', '.join(known)}")


def tolerances(
    dtypes: Sequence[np.dtype[Any]],
    general: Sequence[Overrides],
    own: Sequence[Overrides | None],
    flags: Overrides,
    steps: Sequence[float] = (),
) -> list[Tolerance]:
    """For each output: the defaults, overridden by each `general` table, then its `own`, then the `flags`.

    Integers must be equal unless a tolerance or a method is meant for them: in their own table, or where no output is
    a float. `max_steps` is for the quantised outputs: integers of 8 or 16 bits, and floats with one of the `steps`.
    """
    has_floats = any(map(is_float, dtypes))
    steps = [
        step if is_float(dtype) else float(dtype.kind in "iu" and dtype.itemsize <= 2)
        for dtype, step in zip(dtypes, steps or [0.0] * len(dtypes), strict=True)
    ]
    result = []
    readers: dict[int, list[str]] = defaultdict(list)  # for each table, the methods in force at it or after it
    for dtype, table, step in zip(dtypes, own, steps, strict=True):
        values: dict[str, Any] = {"method": "close"} | ({} if is_float(dtype) else _EQUAL)
        layers = list(filter(None, (*general, table, flags)))
        for n, given in enumerate(layers):
            is_meant = is_float(dtype) or given is table or not has_floats
            changes = {key: value for key, value in given.given.items() if is_meant or key in _FOR_ALL}
            changes |= {"method": "exact"} if given.method == "exact" else {}
            changes.pop("max_steps", None)
            values |= changes | ({"max_steps": None} if changes.keys() & {"rtol", "atol"} else {})
            if given.max_steps is not None and step:
                if changes.keys() & {"rtol", "atol"} and (given is table or all(steps)):
                    raise InputError("max_steps takes the place of rtol and atol; give one or the other")
                values |= {"rtol": 0.0, "atol": (given.max_steps + ROUNDING) * step, "max_steps": given.max_steps}
            elif given.max_steps is not None and (given is table or not any(steps)):
                raise InputError("max_steps is for outputs that are quantised with one scale; give these an atol")
            for earlier in layers[: n + 1]:
                if is_meant or earlier.given.keys().isdisjoint({"rtol", "atol"}):
                    readers[id(earlier)].append(values["method"])
        result.append(
            Tolerance(**{key: value for key, value in values.items() if key in _parameters(values["method"])})
        )
    for given in filter(None, (*general, *own, flags)):
        _check_read(given, readers[id(given)])
    return result


def _check_read(table: Overrides, methods: Sequence[str]) -> None:
    """A parameter that none of the methods reads would look like a check, and be none."""
    if methods and (ignored := sorted(table.given.keys() - set().union(*map(_parameters, set(methods))))):
        readers = " or ".join(method for method, names in PARAMETERS.items() if ignored[0] in names)
        raise InputError(
            f"{ignored[0]} is given, but the method {methods[0]} ignores it; remove it, or choose the method {readers}"
        )
