"""The results of a run."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from crosskern.build.sizes import Sizes
from crosskern.compare import Comparison
from crosskern.compare.history import History
from crosskern.emit import Offload
from crosskern.errors import CrosskernError, Refusal, Stage
from crosskern.verification.budget import Spending

Outcome: TypeAlias = Literal["passed", "failed", "expected failure", "unexpected pass", "error", "skipped"]
Expectation: TypeAlias = Literal["pass", "failure", "refusal", "skip"]

_OUTCOMES: dict[tuple[Expectation, int], Outcome] = {
    ("pass", 0): "passed",
    ("pass", 1): "failed",
    ("refusal", 0): "passed",
    ("refusal", 1): "failed",
    ("failure", 0): "expected failure",
    ("failure", 1): "unexpected pass",
    ("skip", 0): "skipped",
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """One case on one target. `case` is empty if the result is for the suite as a whole."""

    suite: str
    target: str
    case: str
    variant: str = ""  # its place in the suite's matrix of switches, if there is one
    stage: Stage  # the last one reached
    exit_status: int  # what it gives the run: 0 for an expected failure, and 1 for an unexpected pass
    expectation: Expectation = "pass"  # what suite.toml asks of it
    reason: str = ""  # for a skip or an expected failure
    message: str = ""
    log: str = ""
    error: str = ""  # the class of the error that ended it, such as Refusal or BoardFailure
    unsupported: tuple[str, ...] = ()  # why its model was refused, each as "operator: kind of reason"
    outputs: tuple[Comparison, ...] = ()  # for a sequence: in its first wrong step, or else in each one's worst
    sequence: History | None = None  # if the case is one
    warnings: tuple[str, ...] = ()  # why a pass would not be worth much: a weak case, patterned errors, rounded files
    flips: int = 0  # ties that were put back as the reference has them, before the outputs were judged
    budget: tuple[Spending, ...] = ()
    sizes: Sizes | None = None  # of generated code
    debug_command: str = ""  # for a shell, where generated code is wrong
    unchecked: tuple[str, ...] = ()  # the suite's outputs that the user left out for a prebuilt library
    board: str = ""  # the one that it ran on, or was meant for
    level: str = ""  # the only one that ran, of a target that has several
    toolchain: str = ""  # the compiler, in its own words
    emulated: bool = False
    offload_percent: float | None = None  # of the multiply-accumulates, where the target has a unit to take them
    offload: Offload | None = None  # by step; only in the first result of each build
    seconds: float = 0.0  # of wall time, building included: no measure of the model's speed

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def outcome(self) -> Outcome:
        """`failed` blames the generated code, and `error` the input or the environment."""
        return _OUTCOMES.get((self.expectation, self.exit_status), "error")


def described(error: CrosskernError) -> dict[str, Any]:
    """The fields of a result that tell of an error."""
    causes = sorted(error.causes) if isinstance(error, Refusal) else []
    unsupported = tuple(f"{cause.operator}: {cause.kind}" for cause in causes)
    return {"message": str(error), "log": error.log, "error": type(error).__name__, "unsupported": unsupported}


def strictly(result: Result) -> Result:
    """Turns a pass that has warnings into a failure, as --strict asks."""
    if result.passed and result.warnings:
        return replace(result, exit_status=1, message="a warning fails a strict run")
    return result


class Results(tuple[Result, ...]):
    """True only if something was checked and all went as expected, so `assert crosskern.verify(...)` can fail."""

    __slots__ = ()

    @property
    def exit_status(self) -> int:
        has_checked = any(result.outcome != "skipped" for result in self)
        return min((result.exit_status for result in self if result.exit_status), default=0 if has_checked else 2)

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed
