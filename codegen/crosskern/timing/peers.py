"""Runs the other runtimes that a benchmark compares with, each in a worker process, so that a crash costs one peer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from crosskern.errors import CrosskernError, EnvironmentFailure, InputError
from crosskern.importers import Selection
from crosskern.ir.dtypes import Array
from crosskern.runtimes.child import RuntimeRunner, input_infos
from crosskern.runtimes.registry import RuntimeTarget, peers_for, reference_for
from crosskern.timing.turns import pinned, time_turn

# A fast runtime may round differently. On quantised networks that has reached a third of an output's spread.
_GROSS_SHARE = 0.5
_SMALL_STEPS, _SMALL_ERROR = 16, 1e-3  # never gross, for quantised outputs and for others


@dataclass(frozen=True)
class PeerFault:
    """Why a peer is passed over."""

    peer: str
    reason: str  # a few words that follow the peer's name
    detail: str


class Peer:
    """A runtime that has loaded a model and run it once. After any failure it has a `fault`, and is not timed."""

    def __init__(self, target: RuntimeTarget, selection: Selection, arrays: Sequence[Array], threads: int) -> None:
        self.target, self.title, self.outputs = target, target.name, list[Array]()
        self.fault: PeerFault | None = None
        self._runner: RuntimeRunner | None = None
        self._names, self._turn = selection.outputs, partial(time_turn, arrays=arrays, cores=threads)
        try:
            with pinned(threads):  # the worker and all of its threads stay on these cores
                self._runner = RuntimeRunner(target, selection, input_infos(selection, arrays))
            self.title = self._runner.title
            if threads > 1 and "threads" not in dict(target.options):
                self.title += ", one thread"
            self.outputs = self._runner.run(*arrays)
        except CrosskernError as error:
            self._fail(error)

    def _fail(self, error: CrosskernError) -> None:
        if isinstance(error, EnvironmentFailure):
            reason = "is not available"
        else:
            reason = "fails to run the model" if self._runner else "cannot load the model"
        self.fault = PeerFault(self.title, reason, str(error))

    def check(self, expected: Sequence[Array]) -> None:
        """Gives it a fault if an output is grossly wrong, since it then does not compute the model."""
        for name, actual, wanted in zip(self._names, self.outputs, expected, strict=False):
            if is_grossly_wrong(actual, wanted):
                self.fault = PeerFault(self.title, "gives grossly wrong outputs", f"{name!r} is far from the reference")

    def time_turn(self) -> float:
        """The median time of a run in one turn, or infinity once it has a fault."""
        if self._runner and not self.fault:
            try:
                return self._runner.measure(self._turn)
            except CrosskernError as error:
                self._fail(error)
        return math.inf

    def close(self) -> None:
        if self._runner:
            self._runner.close()


def is_grossly_wrong(actual: Array, expected: Array) -> bool:
    """Whether an output's root-mean-square error is over half of the output's own size, and is not small anyway."""
    if actual.shape != expected.shape:
        return True
    is_finite = np.isfinite(expected)
    wanted = expected[is_finite].astype(np.float64)
    with np.errstate(invalid="ignore"):  # a peer's output may have signalling NaNs
        errors = np.abs(actual[is_finite].astype(np.float64) - wanted)
    is_quantised = expected.dtype.kind in "iu" and expected.dtype.itemsize <= 2
    if errors.max(initial=0) <= (_SMALL_STEPS if is_quantised else _SMALL_ERROR):
        return False
    if is_quantised:
        wanted -= wanted.mean()  # or the zero point would count as size
    return not np.linalg.norm(errors) <= _GROSS_SHARE * np.linalg.norm(wanted)  # true for NaN too


def reference_outputs(selection: Selection, arrays: Sequence[Array], peers: Sequence[Peer] = ()) -> list[Array]:
    """The outputs of the format's reference runtime. If its reference kernels refuse the model, its fast ones stand in.

    A runtime that has already run as one of the `peers` is not started again.
    """

    def outputs_of(target: RuntimeTarget) -> list[Array]:
        if known := [peer.outputs for peer in peers if peer.target == target and peer.outputs]:
            return known[0]
        with RuntimeRunner(target, selection, input_infos(selection, arrays)) as runner:
            return runner.run(*arrays)

    try:
        return outputs_of(reference_for(selection.model.path))
    except InputError:
        return outputs_of(peers_for(selection.model.path, 1)[0])
