"""suite.toml."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, model_validator

from crosskern.compare.overrides import Amount, Count, ToleranceTable
from crosskern.errors import InputError
from crosskern.options.switches import MAX_THREADS, NO_SWITCHES, Options, Switches
from crosskern.runtimes.registry import runtimes
from crosskern.system.validation import Table, check_version, parse, read_toml
from crosskern.targets import TARGETS

FORMAT_VERSION = 1  # of a suite as a whole; one that states none is 1
_EXAMPLES = {
    "budget": "max_arena = 65536",
    "matrix": "fuse_qdq = [true, false]",
    "skip": 'armv7-neon = "the reason"',
    "expected_failure": 'armv7-neon = "the reason"',
    "expected_refusal": 'no keys, or message = "words that it must hold"',
}
_Axis = Annotated[list[bool], Field(min_length=1)]
_Goal = Literal["speed", "size"]
_Threads = Annotated[int, Field(ge=1, le=MAX_THREADS)]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Budget(Table):
    max_time_ms: Annotated[Amount, Field(gt=0)] | None = None
    max_arena: Count | None = None  # bytes
    max_size: Count | None = None  # bytes of code and weights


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
    winograd: _Axis | None = None
    optimize: Annotated[list[_Goal], Field(min_length=1)] | None = None
    threads: Annotated[list[_Threads], Field(min_length=1)] | None = None


class Condition(Table):
    hard_quantize: bool | None = None
    threshold_skipping: bool | None = None
    fuse_qdq: bool | None = None
    winograd: bool | None = None
    optimize: _Goal | None = None
    threads: _Threads | None = None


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
    invalid: bool = False  # the model must break its format's rules; that crosskern lacks something does not count


class Settings(Table):
    format_version: int = 1
    model: str | None = None
    inputs: list[str] = []
    outputs: list[str] = []
    hard_quantize: bool = True
    threshold_skipping: bool = True
    fuse_qdq: bool = True
    winograd: bool = True
    optimize: _Goal = "speed"
    threads: _Threads = 1
    tolerance: ToleranceTable = ToleranceTable()
    budget: BudgetTable = BudgetTable()
    matrix: Matrix = Matrix()
    skip: dict[str, Mark] = {}  # by target, or under `all`
    expected_failure: dict[str, Mark] = {}
    expected_refusal: Refusal | None = None

    def variants(self, switches: Switches) -> dict[str, Switches]:
        """Each combination in the matrix, by its label. A switch that was given pins its axis."""
        given, listed = switches.given, self.matrix.model_dump(exclude_none=True)
        axes = {name: [given[name]] if name in given else values for name, values in listed.items()}
        variants = {}
        for values in product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            # pytest's -k takes neither `=` nor `,`.
            label = "+".join(f"{name}-{_word(value)}" for name, value in chosen.items())
            variants[label] = switches._replace(**chosen)
        return variants

    def options(self, switches: Switches = NO_SWITCHES) -> Options:
        """The suite's own, but for the switches that were given."""
        return switches.over(Options(**self.model_dump(include=set(Switches._fields))))


def _word(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def budget(**given: object) -> Budget:
    return parse(Budget, given, "the budget")


def read_settings(path: Path) -> Settings:
    if not path.exists():
        return Settings()
    values = read_toml(path)
    check_version(values.get("format_version", 1), FORMAT_VERSION, path)
    for key, example in _EXAMPLES.items():
        if not isinstance(values.get(key, {}), dict):
            raise InputError(f"{path}: {key} = {values[key]!r}; write a table, such as [{key}] with {example}")
    settings = parse(Settings, values, path)
    _check_targets(f"{path}: tolerance.targets", settings.tolerance.targets)
    _check_targets(f"{path}: budget.targets", settings.budget.targets)
    _check_targets(f"{path}: skip", settings.skip, "all")
    _check_targets(f"{path}: expected_failure", settings.expected_failure, "all")
    if "\0" in (settings.model or ""):
        raise InputError(f"{path}: model = {settings.model!r} is not a path")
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
