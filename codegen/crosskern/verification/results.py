"""What verifying finds."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from crosskern.verification.compare import Comparison

Stage: TypeAlias = Literal["import", "generate", "build", "deploy", "run", "compare"]


@dataclass(frozen=True, kw_only=True)
class Result:
    """One case on one target. `case` is empty if the suite could not be read as far as its cases."""

    suite: str
    target: str
    case: str
    stage: Stage  # the last one reached
    exit_status: int
    message: str = ""
    log: str = ""
    outputs: tuple[Comparison, ...] = ()
    unchecked: tuple[str, ...] = ()  # the suite's outputs that the user left out for a prebuilt library
    board: str = ""  # the one that it ran on, or was meant for
    emulated: bool = False
    seconds: float = 0.0  # of wall time, building included: no measure of the model's speed

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    @property
    def outcome(self) -> str:
        """`failed` blames the generated code, and `error` the input or the environment."""
        return {0: "passed", 1: "failed"}.get(self.exit_status, "error")


class Results(tuple[Result, ...]):
    """True only if there are results and all of them passed, so `assert crosskern.verify(...)` is a real check."""

    __slots__ = ()

    @property
    def exit_status(self) -> int:
        return min((result.exit_status for result in self if not result.passed), default=0 if len(self) else 2)

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def __bool__(self) -> bool:
        return self.passed
