"""Counts the verdicts, failures and kernels of a fuzzing run on one target."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from crosskern.lowering.plan import Nest, Step
from crosskern.verification.results import Result

GraphStatus: TypeAlias = Literal["passed", "failed", "ill-conditioned", "refused"]


@dataclass
class Finding:
    """A distinct failure."""

    symptom: str
    result: Result
    folder: Path
    operators: tuple[str, ...]  # that remain after reducing; empty if it could not be reduced
    graphs: list[str]  # the first is the one that was kept


@dataclass
class KernelUse:
    """How often the random graphs used a kernel, and for which operators."""

    steps: int = 0
    divided: int = 0  # the steps that were divided among threads
    operators: set[str] = field(default_factory=set)  # of the model, which those steps compute


@dataclass
class Tally:
    verdicts: Counter[tuple[str, GraphStatus]] = field(default_factory=Counter)  # by kind
    findings: list[Finding] = field(default_factory=list)
    kernels: defaultdict[str, KernelUse] = field(default_factory=lambda: defaultdict(KernelUse))
    refusal: str = ""  # the first
    is_emulated: bool = False

    def count(self, verdict: GraphStatus) -> int:
        return sum(count for (_, own), count in self.verdicts.items() if own == verdict)

    def note(self, steps: Iterable[Step]) -> None:
        """Counts the kernels that a build's steps use."""
        for step in steps:
            for name in set(map(_title, step.nests)):
                use = self.kernels[name]
                use.steps += 1
                if step.part is not None:
                    use.divided += 1
                use.operators.update(source.op for source in step.sources)


def _title(nest: Nest) -> str:
    """Returns the name of its kernel, with the first template argument if that picks a method."""
    if not (kernel := nest.kernel):
        return nest.routine.name.partition("<")[0] if nest.routine else "loops"
    method = next(iter(kernel.parameters), "").partition("<")[0]
    return f"{kernel.name} {method}" if method.isalpha() else kernel.name
