"""Reads a case that is a sequence: the steps of one stream, between which the model keeps its state."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.suites.suite import FolderCase

_SAMPLED_STEPS, _SAMPLED_BYTES = 1024, 1 << 22


class Steps:
    def __init__(self, case: FolderCase, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._inputs, self._outputs = case.step_files("input", inputs), case.step_files("output", outputs)
        first, *others = *self._inputs, *self._outputs
        if other := next((file for file in others if file.count != first.count), None):
            raise InputError(
                f"{case.path} is a sequence, but {first.path.name} has {first.count} step(s) and {other.path.name} has "
                f"{other.count}; stack every input and output along its first axis, with a row for each step"
            )
        self.count = first.count

    def inputs(self, first: int = 0, stride: int = 1) -> Iterator[Sequence[Array]]:
        if not self._inputs:
            return repeat((), len(range(first, self.count, stride)))
        return zip(*(file.steps(first, stride) for file in self._inputs), strict=True)

    def outputs(self, first: int = 0, stride: int = 1) -> Iterator[Sequence[Array]]:
        return zip(*(file.steps(first, stride) for file in self._outputs), strict=True)

    def sample(self) -> tuple[list[Array], list[Array]]:
        """Stacks evenly spaced steps of each input and output, as many as fit in a few megabytes."""
        size = sum(file.path.stat().st_size for file in (*self._inputs, *self._outputs))
        stride = max(-(-self.count // _SAMPLED_STEPS), -(-size // _SAMPLED_BYTES))
        first = (self.count - 1) % stride  # so that it has the last
        inputs, outputs = ([_stacked([*x.steps(first, stride)]) for x in xs] for xs in (self._inputs, self._outputs))
        return inputs, outputs


def _stacked(steps: Sequence[Array]) -> Array:
    if len({x.shape for x in steps}) == 1:
        return np.stack(steps)
    return np.concatenate([x.reshape(-1) for x in steps])
