"""Reads and checks suite.toml."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, StringConstraints, model_validator

from crosskern.compare.overrides import ToleranceTable
from crosskern.errors import InputError
from crosskern.options import BUDGET, SWITCHES, Budget, Given, Options
from crosskern.options.declaration import spelled
from crosskern.options.sizing import checked_dims, parse_dims
from crosskern.options.tables import table_of
from crosskern.runtimes.registry import runtimes
from crosskern.system.validation import Table, check_version, parse, read_toml
from crosskern.targets import NAMED

FORMAT_VERSION = 2  # of a suite as a whole; one that states none is 1
_EXAMPLES = {
    "budget": "max_arena = 65536",
    "dims": "sequence_length = [1, 256]",
    "state": '"past.*" = "present.*"',
    "shapes": 'x = [1, "N"]',
    "matrix": "fuse_qdq = [true, false]",
    "skip": 'armv7-neon = "the reason"',
    "expected_failure": 'armv7-neon = "the reason"',
    "expected_refusal": 'no keys, or message = "words that it must hold"',
}
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class BudgetLimits(table_of(BUDGET)):  # type: ignore[misc]
    pass


class BudgetTable(BudgetLimits):
    targets: dict[str, BudgetLimits] = {}

    def on(self, target: str, flags: Given) -> Budget:
        """The limits for all targets, overridden by the target's own and then by the flags."""
        return Budget(**{**self.given, **self.targets.get(target, BudgetLimits()).given, **flags})


class Switches(table_of(SWITCHES)):  # type: ignore[misc]
    pass


class Matrix(table_of(SWITCHES, as_lists=True)):  # type: ignore[misc]
    pass


class Mark(Table):
    """A skip or an expected failure."""

    reason: _Text
    cases: Annotated[list[str], Field(min_length=1)] = ["*"]  # names or patterns
    when: Switches = Switches()

    @model_validator(mode="before")
    @classmethod
    def _from_reason(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"reason": value}

    def covers(self, case: str, options: Options | None) -> bool:
        """Whether the mark applies. Without `options`, as for a prebuilt library, no condition on a switch holds."""
        return any(is_named(case, pattern) for pattern in self.cases) and all(
            options and getattr(options, switch) == value for switch, value in self.when.given.items()
        )


def is_named(case: str, pattern: str) -> bool:
    return case == pattern or fnmatchcase(case, pattern)


class Refusal(Table):
    message: _Text | None = None  # text that the refusal must hold
    invalid: bool = False  # the model must break its format's rules; that crosskern lacks something does not count


def _bounds(value: Any) -> tuple[int, int]:
    """A dimension is `[1, 256]`, or as on the command line."""
    try:
        dims = checked_dims({"": value}) if isinstance(value, list) else parse_dims([f"n={value}"])
    except InputError:
        raise ValueError("give its least and its most size, as in [1, 256]") from None
    return next(iter(dims.values()))


def _patterns(value: Any) -> Any:
    """`true` means every case, and `false` none."""
    if isinstance(value, bool):
        return ["*"] if value else []
    return value


class Settings(Switches):
    format_version: int = 1
    model: str | None = None
    inputs: list[str] = []
    outputs: list[str] = []
    sequences: Annotated[list[str], BeforeValidator(_patterns)] = []  # the names or patterns of those cases
    dims: dict[str, Annotated[tuple[int, int], BeforeValidator(_bounds)]] = {}
    state: dict[str, _Text] = {}
    shapes: dict[str, list[NonNegativeInt | _Text]] = {}  # by input, to name dimensions that the model does not
    tolerance: ToleranceTable = ToleranceTable()
    budget: BudgetTable = BudgetTable()
    matrix: Matrix = Matrix()
    skip: dict[str, Mark] = {}  # by target, or under `all`
    expected_failure: dict[str, Mark] = {}
    expected_refusal: Refusal | None = None

    def variants(self, switches: Given) -> dict[str, Given]:
        """Gives the switches of each combination in the matrix, by its label. A switch that was given pins its axis."""
        axes = {name: [switches[name]] if name in switches else values for name, values in self.matrix.given.items()}
        variants: dict[str, Given] = {}
        for values in product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            # pytest's -k takes neither `=` nor `,`.
            label = "+".join(f"{name}-{spelled(value)}" for name, value in chosen.items())
            variants[label] = {**switches, **chosen}
        return variants

    def options(self, switches: Given | None = None) -> Options:
        """The suite's own switches, overridden by those that were given."""
        return Options(**{**self.given, **(switches or {})})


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
    """Refuses a name that is neither a target nor an installed runtime."""
    known = [*NAMED, *runtimes(), *others]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{origin} has {unknown[0]!r}, but the targets installed here are {', '.join(known)}")
