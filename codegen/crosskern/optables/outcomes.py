"""The outcome of one row of an operator table, and the status of a failure in each step."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from crosskern.errors import GeneratedCodeError, InputError, Stage, classify
from crosskern.optables.rows import Row
from crosskern.verification.results import Result, described

Step: TypeAlias = Literal[
    "start", "wait", "load", "table", "data", "inputs", "golden", "convert", "build", "run", "compare"
]

PASS, SKIPPED, PREPARED = "PASS", "SKIPPED", "MANUAL_DATA_PREPARED"
# torch_npu's variable. If it is 1, an operator that has no kernel at all raises, and does not run on the CPU.
NO_FALLBACK = "TORCH_NPU_FALLBACK_CPU_DISABLE"
# For each step: its stage, the status if it fails, and what to call it in a message about a crash or a timeout.
STEPS: dict[Step, tuple[Stage, str, str]] = {
    "start": ("deploy", "START_FAILURE", "the worker"),
    "wait": ("deploy", "START_FAILURE", "the worker"),
    "load": ("deploy", "START_FAILURE", "the loading of the operator"),
    "table": ("import", "INVALID_CASE", "the table"),
    "data": ("import", "MANUAL_DATA_FAILURE", "the reading or writing of the data"),
    "inputs": ("import", "INPUT_GEN_FAILURE", "the making of the inputs"),
    "golden": ("import", "GOLDEN_FAILURE", "the reference"),
    "convert": ("generate", "UNSUPPORTED", "the making of the graph"),
    "build": ("build", "BUILD_FAILURE", "the worker"),
    "run": ("run", "RUN_FAILURE", "the operator"),
    "compare": ("compare", "COMPARE_FAILURE", "the comparison"),
}


class Unsupported(InputError):
    """There is no such operator, or not on this target."""


@dataclass(frozen=True)
class RowResult:
    """A row's result, with the extra columns of a table's report."""

    result: Result
    status: str
    precision: str = ""
    reference: str = ""

    @property
    def key(self) -> tuple[str, str]:
        return self.result.case, self.result.target

    def where(self, **details: Any) -> "RowResult":
        return replace(self, result=replace(self.result, **details))


def result(row: Row, target: str, stage: Stage, exit_status: int, **details: Any) -> Result:
    """Makes a row's result. Its operator takes the place of the suite, so that reports group rows by operator."""
    return Result(suite=row.operator, target=target, case=row.name, stage=stage, exit_status=exit_status, **details)


def fault(row: Row, target: str, step: Step, caught: Exception, status: str = "") -> RowResult:
    """Turns an exception in a step into the row's verdict."""
    error, (stage, usual, _) = classify(caught), STEPS[step]
    if isinstance(error, Unsupported):
        usual = "UNSUPPORTED"
    elif not isinstance(error, InputError | GeneratedCodeError):
        usual = "ENVIRONMENT_FAILURE"
    return RowResult(result(row, target, stage, error.exit_status, **described(error)), status or usual)


def settled(row: Row, target: str) -> RowResult | None:
    """Returns the verdict of a row that is skipped or invalid, and None for one that has to run."""
    if row.skip:
        return RowResult(result(row, target, "import", 0, expectation="skip", reason=row.skip), SKIPPED)
    return fault(row, target, "table", InputError(row.fault)) if row.fault else None
