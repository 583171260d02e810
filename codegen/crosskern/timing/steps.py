"""Times each step of a run, and counts the work that it does for the inputs at hand."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crosskern.ir.dtypes import Array, Shape
from crosskern.ir.fixing import fixed_shape
from crosskern.ir.sizes import bounds, highest, resolved
from crosskern.lowering.plan import Plan
from crosskern.lowering.work import bytes_read, bytes_written
from crosskern.network.course import Course
from crosskern.runners.process import ProcessRunner
from crosskern.targets import INSTRUCTION_NANOSECONDS


@dataclass(frozen=True)
class Work:
    """Of one step in a whole run."""

    shape: Shape  # at its last call
    calls: int
    multiply_accumulates: int
    read_bytes: int
    written_bytes: int


class StepTimer:
    """A long loop's later trips are timed together, and its steps share that time and work as in its first trips."""

    def __init__(self, runner: ProcessRunner, plan: Plan, inputs: Sequence[Array]) -> None:
        self._runner, self._plan = runner, plan
        self._varies = bool(plan.sizes) or any(step.guards for step in plan.steps)  # only a run shows its course
        self._stretches: list[tuple[range, range]] = []  # calls, and the steps that they are for
        amounts, shapes = np.zeros((len(plan.steps), 4), np.int64), [bounds(step.shape) for step in plan.steps]
        runner.begin(*inputs)
        course, number = Course(runner, plan, self._run_loop, {}), 0
        while number < len(plan.steps):
            step, sizes = plan.steps[number], course.sizes
            if course.holds(step.guards):
                products = highest(resolved(step.products, sizes))
                amounts[number] += 1, products, bytes_read(step, sizes), bytes_written(step, sizes)
                shapes[number] = bounds(fixed_shape(step.shape, sizes))
            if not (chain := plan.chain_of(number)) or number == chain.steps[-1]:
                self._run(chain.steps if chain else range(number, number + 1))
            number = course.after(number)
        for loop, trips in course.unfollowed.items():
            amounts[loop] += np.rint(amounts[loop] * (trips / course.followed[loop])).astype(np.int64)
        self.work = [Work(shape, *row) for shape, row in zip(shapes, amounts.tolist(), strict=True)]

    def round(self) -> list[int]:
        """Returns the nanoseconds of every step, and then of a whole run.

        It times each call once and in order, so that it sees the data and the caches that the earlier ones leave.
        """
        runner, calls = self._runner, [calls for calls, _ in self._stretches]
        runner.reset()
        (whole,) = self._times([range(runner.step_count)])
        runner.reset()
        each = self._times(calls)
        if self._plan.target.counts_instructions and runner.step_count > 1:  # less the checks of the arguments
            each -= self._times([range(own.start, own.start) for own in calls])
        totals = np.zeros(len(self._plan.steps))
        for (_, steps), time in zip(self._stretches, each, strict=True):
            weights = totals[steps.start : steps.stop] + 1
            totals[steps.start : steps.stop] += time * (weights / weights.sum())
        return [*np.rint(totals).astype(np.int64).tolist(), int(whole)]

    def _run(self, steps: range) -> None:
        calls = range(self._plan.call(steps.start), self._plan.call(steps.stop))
        if self._varies:
            self._runner.run_steps(calls.start, calls.stop)
        own = (steps[n % len(steps)] for n in range(len(calls)))
        self._stretches += [(range(call, call + 1), range(n, n + 1)) for call, n in zip(calls, own, strict=True)]

    def _run_loop(self, steps: range) -> None:
        calls = range(self._plan.call(steps.start), self._plan.call(steps.stop))
        self._runner.run_steps(calls.start, calls.stop)
        self._stretches.append((calls, steps))

    def _times(self, stretches: Sequence[range]) -> Array:
        found = np.array(self._runner.nanoseconds(stretches), np.int64)
        if not self._plan.target.counts_instructions:
            return found
        return np.asarray((found + INSTRUCTION_NANOSECONDS // 2) // INSTRUCTION_NANOSECONDS * INSTRUCTION_NANOSECONDS)
