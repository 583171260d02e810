"""Follows a run whose steps are made one by one: its sizes, the sides of its branches, and the trips of its loops."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from crosskern.ir.evaluate import scalar_value
from crosskern.ir.expr import Expr
from crosskern.ir.sizes import Symbol, resolved
from crosskern.lowering.memory import Buffer
from crosskern.lowering.plan import Plan
from crosskern.runners.process import ProcessRunner

FOLLOWED_TRIPS = 64  # of each loop. Its later ones run without a pause.


class Course:
    """`run` makes the calls of some steps. `sizes` has the symbols' values so far, and starts with the inputs'."""

    def __init__(
        self, runner: ProcessRunner, plan: Plan, run: Callable[[range], None], sizes: Mapping[Symbol, int]
    ) -> None:
        self._runner, self._plan, self._run, self.sizes = runner, plan, run, dict(sizes)
        self._symbols = {view.buffer: symbol for symbol, view in plan.sizes.items()}
        self._loops = {plan.steps[loop[-1]].goes_on: loop for loop in plan.loops}
        self.followed: Counter[range] = Counter()  # trips, by loop
        self.unfollowed: Counter[range] = Counter()

    def after(self, step: int) -> int:
        """Returns the step that is due when this one has run."""
        written = self._read_sizes(step)
        if not (verdict := self._plan.steps[step].goes_on):
            return step + 1
        loop = self._loops[verdict]
        if self._element(verdict, 0):
            if self.followed[loop] < FOLLOWED_TRIPS:
                self.followed[loop] += 1
                return loop.start
            self._run(loop)
            self.unfollowed[loop] += sum(self._read_sizes(step)) - sum(written)
        return loop.stop

    def holds(self, guards: Sequence[Expr]) -> bool:
        return all(self._value(guard) for guard in guards)

    def _read_sizes(self, step: int) -> list[int]:
        buffers = (nest.destination.value for nest in self._plan.steps[step].nests)
        found = {self._symbols[x]: int(self._element(x, 0)) for x in buffers if x in self._symbols}
        self.sizes |= found
        return list(found.values())

    def _element(self, buffer: Buffer, position: int) -> Any:
        if buffer.space == "weights":
            return buffer.data[position]
        where = self._plan.address(buffer, position, len(self._runner.inputs), len(self._runner.outputs))
        return np.frombuffer(self._runner.read(*where, buffer.dtype.itemsize), buffer.dtype)[0]

    def _value(self, e: Expr) -> Any:
        if e.op in ("size", "open"):
            return np.asarray(resolved(e.value, self.sizes), e.dtype)
        args = [self._value(arg) for arg in e.args]
        return np.asarray(self._element(e.value, int(args[0])) if e.op == "load" else scalar_value(e, args, []))
