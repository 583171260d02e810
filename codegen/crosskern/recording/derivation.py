"""Measures, case by case, how far rounding moves a model's outputs, and which of its values are ties."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from crosskern.arrays import storable
from crosskern.compare.distances import is_float
from crosskern.errors import GeneratedCodeError, InputError
from crosskern.importers import Binder, Selection
from crosskern.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from crosskern.recording import needs
from crosskern.recording.reference import Drawn, Reference
from crosskern.sensitivity import streams
from crosskern.sensitivity.probe import Probe, Sensitivity, largest_finite
from crosskern.suites.layer_files import obtainable
from crosskern.suites.ties import Ties
from crosskern.suites.tolerance_file import RecordedOutput

_PROBED = 4  # cases; a later one is probed only if a quick test gives cause
_DRIFT_MARGIN = 6  # times the largest error that simulated rounding gave
_NUDGE_MARGIN = 12  # times how far the runtime moved, which leaves many of its roundings as they were


@dataclass
class _Output:
    """The measurements of one output over the cases so far."""

    dtype: DType = FLOAT32
    by_case: dict[str, needs.Need] = field(default_factory=dict)
    spreads: list[Array] = field(default_factory=list)
    drift: float = 0.0  # the largest of any probed case
    relative_drift: float = 0.0  # the same, as a share of that case's largest value

    def add(self, case: str, values: Array, drift: Array, nudged: Array) -> None:
        """Adds a case, or a further step of it."""
        self.dtype = values.dtype
        if is_float(values.dtype):
            drift = drift.reshape(values.shape) if drift.size == values.size else np.zeros(())
            need = needs.need(values, np.maximum(_DRIFT_MARGIN * drift, _moved(values, nudged)))
            self.by_case[case] = self.by_case.get(case, need) | need
            self.drift = max(self.drift, most := float(drift.max(initial=0)))
            self.relative_drift = max(self.relative_drift, most / (largest_finite(values) or np.inf))

    def likely_drift(self, values: Array) -> Array:
        """For a step that was not simulated: as large a share of its largest value as in those that were."""
        return np.full(values.shape, min(self.drift, self.relative_drift * largest_finite(values)))

    def may_need_more(self, values: Array) -> bool:
        """Whether errors like those of the probed cases would exceed the default tolerance of these values."""
        if not is_float(values.dtype):
            return False
        guess = needs.need(
            values, np.array(_DRIFT_MARGIN * max(self.drift, self.relative_drift * largest_finite(values)))
        )
        return guess.atols[0] > guess.default


def _moved(values: Array, nudged: Array) -> Array:
    """The error to allow for how far the inputs' last bits have moved an output."""
    if nudged.shape != values.shape:
        return np.zeros(())
    return np.asarray(_NUDGE_MARGIN * np.abs(nudged.astype(FLOAT64) - values.astype(FLOAT64)))


def has_run_away(drawn: Drawn) -> bool:
    """Whether rounding has grown so far in this step of a sequence that only a loose tolerance would cover it."""
    pairs = zip(map(storable, drawn.outputs), drawn.nudged or drawn.outputs, strict=True)
    with np.errstate(all="ignore"):
        return any(is_float(y.dtype) and not needs.need(y, _moved(y, nudged)).is_modest for y, nudged in pairs)


class Derivation:
    """Derives tolerances and ties. `inner` is a second instance of the runtime, for the tensors that may flip."""

    def __init__(self, selection: Selection, inner: Reference) -> None:
        self._selection, self._inner, self._binder = selection, inner, Binder(selection)
        self._current: tuple[Hashable, Probe | None, list[str]] | None = None
        self._outputs = [_Output() for _ in selection.outputs]
        self._cases = self._cases_with_ties = 0

    def add(self, case: str, drawn: Drawn) -> tuple[list[Array], dict[str, Ties]]:
        """Measures a case. Returns its outputs and ties from one run, since another run may round differently."""
        (probe, names), found = self._probe(drawn.inputs), None
        values = dict(zip(names, self._inner.run(drawn.inputs, names), strict=True)) if names else {}
        outputs = [values.get(name, y) for name, y in zip(self._selection.outputs, drawn.outputs, strict=True)]
        nudged = drawn.nudged if _nudge_shows_rounding(drawn, probe) else None
        with np.errstate(all="ignore"):
            if probe and self._needs_probing(probe, drawn, values, is_nudged=nudged is not None):
                found = probe.measure(drawn.inputs, values, with_spreads=self._cases_with_ties < _PROBED)
            self._add_measurements(case, outputs, found, nudged or outputs)
        return outputs, found.ties if found else {}

    def add_sequence(self, case: str, steps: Iterator[Drawn]) -> Iterator[Drawn]:
        """Measures each step of a sequence as it passes through."""
        start = list(islice(steps, streams.MOST_STEPS))
        inputs, probe = [drawn.inputs for drawn in start], self._probe(start[0].inputs, with_layers=False)[0]
        is_probed = probe and not probe.is_exact and self._cases < _PROBED
        drifts: list[list[Array]] = []
        if probe and is_probed:
            with suppress(InputError):  # the later steps have other shapes
                drifts += (
                    [probe.measure(inputs[0], {}, False).drift]
                    if probe.flipping
                    else streams.drifts(probe.graph, inputs)
                )
        count = 0
        for count, drawn in enumerate(chain(start, steps), 1):
            nudged = drawn.nudged if _nudge_shows_rounding(drawn, probe) else None
            for n, (output, values) in enumerate(zip(self._outputs, map(storable, drawn.outputs), strict=True)):
                drift = drifts[count - 1][n] if count <= len(drifts) else output.likely_drift(values)
                with np.errstate(all="ignore"):
                    output.add(case, values, drift, (nudged or drawn.outputs)[n])
            yield drawn
        self._cases += 1
        if probe and is_probed and probe.flipping:
            with suppress(InputError):
                for spreads in streams.spreads(probe.graph, inputs, count):
                    for output, spread in zip(self._outputs, spreads, strict=True):
                        output.spreads.append(spread)

    def tolerances(self) -> Iterator[tuple[RecordedOutput, list[str]]]:
        """Yields each output's tolerance, with the cases in which rounding can exceed it."""
        for name, output in zip(self._selection.outputs, self._outputs, strict=True):
            table, short = needs.tolerance(name, output.by_case)
            yield table.model_copy(update={"after_flips": needs.after_flips(output.spreads, output.dtype)}), short

    def _needs_probing(self, probe: Probe, drawn: Drawn, values: dict[str, Array], is_nudged: bool) -> bool:
        if self._cases < _PROBED or drawn.is_unstable:
            return True
        if not is_nudged and any(
            x.may_need_more(storable(y)) for x, y in zip(self._outputs, drawn.outputs, strict=True)
        ):
            return True
        return probe.may_have_ties(dict(zip(self._selection.inputs, drawn.inputs, strict=True)) | values)

    def _probe(self, inputs: Sequence[Array], with_layers: bool = True) -> tuple[Probe | None, list[str]]:
        """Returns the probe, or None if the model cannot be evaluated, and the tensors to ask the runtime for."""
        if not self._current or self._current[0] != self._binder.key(inputs):
            probe, names = None, list[str]()
            pins = self._binder.shapes(inputs)
            with suppress(InputError):
                probe = self._binder.attempt(inputs, lambda bound: Probe(bound, pins))
            if probe and probe.flipping and with_layers:
                names = self._obtainable(inputs, [*probe.flipping, *probe.deciding])
            self._current = self._binder.key(inputs), probe, names
        return self._current[1:]

    def _obtainable(self, inputs: Sequence[Array], wanted: Sequence[str]) -> list[str]:
        selection, positions = self._selection, self._selection.model.positions
        outputs, at_hand = list(dict.fromkeys(selection.outputs)), {*selection.inputs, *selection.outputs}
        inner = [name for name in dict.fromkeys(wanted) if name not in at_hand and (not positions or name in positions)]
        with suppress(InputError, GeneratedCodeError):  # a runtime may show no layer at all
            self._inner.run(inputs, [*outputs, *inner[:1]])
            return [*outputs, *obtainable(inner, lambda part: self._inner.run(inputs, [*outputs, *part]))]
        return outputs

    def _add_measurements(
        self, case: str, outputs: list[Array], found: Sensitivity | None, nudged: list[Array]
    ) -> None:
        self._cases += 1
        if found and found.ties:
            self._cases_with_ties += 1
        for n, output in enumerate(self._outputs):
            output.add(case, storable(outputs[n]), found.drift[n] if found else np.zeros(()), nudged[n])
            if found and found.ties:
                output.spreads += [spreads[n] for spreads in found.spreads]


def _nudge_shows_rounding(drawn: Drawn, probe: Probe | None) -> bool:
    """Whether the inputs' last bits moved the outputs as rounding would: at all, with no flip, and in float32."""
    if not drawn.nudged or all(a.tobytes() == b.tobytes() for a, b in zip(drawn.nudged, drawn.outputs, strict=True)):
        return False
    is_coarse = any(is_float(x.dtype) and x.itemsize < 4 for x in drawn.inputs)
    return not probe or not (probe.flipping or probe.is_exact or is_coarse)
