"""Resolves the checks that a suite's outputs must pass on one target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import TypeAlias

from crosskern.compare import Check, Tolerance
from crosskern.compare.defaults import scaled_atol
from crosskern.compare.overrides import Overrides, TargetTable, tolerances
from crosskern.compare.plugin import check_for
from crosskern.compare.weakness import Expectations, find_weak
from crosskern.errors import InputError
from crosskern.importers.model import Declared
from crosskern.ir.dtypes import Array, DType
from crosskern.plugins import Plugin
from crosskern.suites.fitting import Fitted, fit
from crosskern.suites.sequences import Steps
from crosskern.suites.suite import SETTINGS, Case, FolderCase, Suite, sequence_of
from crosskern.suites.tolerance_file import RecordedOutput

_Pair: TypeAlias = tuple[float, float]  # an `rtol` and an `atol`
IDLE_STATE = (
    "weak: the model has a state, and no case runs it for three steps or more, so a wrong update of it could pass; "
    "record a sequence, with `crosskern record --sequence`"
)


@dataclass(frozen=True)
class Tensors:
    """Describes the inputs and outputs that each case of a suite holds."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    returned: Sequence[int]  # for each output of the runner, its position in `outputs`
    full_name: Callable[[str], str]  # a tensor's name, from a form that users may type
    steps: Mapping[str, float] = field(default_factory=dict)  # of the outputs, 0 unless quantised; none without a model
    is_static: bool = True  # all cases have the same shapes
    declared: Mapping[str, Declared] = field(default_factory=dict)  # by the model's file
    is_stateful: bool | None = None  # None if only the code can tell

    @property
    def unchecked(self) -> tuple[str, ...]:
        return tuple(name for position, name in enumerate(self.outputs) if position not in self.returned)

    def position(self, key: str) -> int | None:
        """Finds the position of an output that a user gave by name or by number."""
        if (name := self.full_name(key)) in self.outputs:
            return self.outputs.index(name)
        return int(key) if key in map(str, range(len(self.outputs))) else None


class Rules:
    def __init__(
        self, suite: Suite, tensors: Tensors, target: str, flags: Overrides, plugin: Plugin | None = None
    ) -> None:
        self._suite, self._tensors, self._flags, self._plugin = suite, tensors, flags, plugin
        table = suite.settings.tolerance
        self._general = [table, table.targets.get(target, TargetTable())]
        self._own = self._output_tables(self._general)
        recorded = dict(enumerate(suite.recorded_tolerances))
        self._recorded = [recorded.get(position, RecordedOutput()) for position in tensors.returned]
        self._checks, self._atols = cache(self._resolve), cache(self._default_atols)

    def expectations(self, case: Case, expected: Sequence[Array]) -> Expectations:
        """Pairs each output of the runner with its check and its expected array. `expected` has all of a case's."""
        wanted = [expected[position] for position in self._tensors.returned]
        recorded = tuple(output.for_case(case.path.name) for output in self._recorded)
        checks = self._checks(tuple(array.dtype for array in wanted), recorded)
        if sequence := sequence_of(case):
            checks = list(map(_for_sequence, checks, self._atols(sequence)))
        return list(zip(checks, wanted, strict=True))

    def after_flips(self, expectations: Expectations) -> Expectations:
        """Applies the looser tolerances that were recorded for code whose rounding ties cannot be put back."""
        loosened = []
        for (check, expected), output in zip(expectations, self._recorded, strict=True):
            if output.after_flips and check.tolerance.origin != "given":
                check = replace(check, tolerance=output.after_flips.over(check.tolerance))
            loosened.append((check, expected))
        return loosened

    def inputs(self, case: Case) -> Fitted:
        return self.fitted_inputs(self._suite.inputs(case, self._tensors.inputs))

    def fitted_inputs(self, arrays: Sequence[Array]) -> Fitted:
        return fit(self._tensors.inputs, self._tensors.declared, arrays)

    def steps(self, case: FolderCase) -> Steps:
        return Steps(case, self._tensors.inputs, self._tensors.outputs)

    def arrays(self, case: Case, step: int = 0) -> tuple[Fitted, list[Array]]:
        """The inputs and the expected outputs of a case, or of one step of a sequence."""
        if sequence := sequence_of(case):
            steps = self.steps(sequence)
            return self.fitted_inputs(next(steps.inputs(step))), list(next(steps.outputs(step)))
        return self.inputs(case), self._suite.outputs(case, self._tensors.outputs)

    def each_step(self, case: Case, first: int = 0) -> Iterator[list[Array]]:
        """Yields the inputs of each step. A case that is no sequence has one."""
        if sequence := sequence_of(case):
            yield from (self.fitted_inputs(arrays).arrays for arrays in self.steps(sequence).inputs(first))
        else:
            yield self.inputs(case).arrays

    def fitted(
        self, case: Case, inputs: Fitted, expected: Sequence[Array], actual: Sequence[Array]
    ) -> tuple[Expectations, list[str]]:
        """Adapts the expected arrays to the outputs. Returns the expectations, and a warning for each changed array."""
        arrays, warnings = list(expected), list(inputs.warnings)
        for position, output in zip(self._tensors.returned, actual, strict=True):
            name = self._tensors.outputs[position]
            arrays[position], warning = inputs.expected(
                name, arrays[position], output, self._tensors.declared.get(name)
            )
            if warning:
                warnings.append(warning)
        return self.expectations(case, arrays), warnings

    @cached_property
    def weak_cases(self) -> dict[str, tuple[str, ...]]:
        """The warnings of the whole suite's weak cases, so that no verdict depends on which cases were selected."""
        weak = find_weak({case.path.name: partial(self._read, case) for case in self._suite.cases})
        if self._tensors.is_stateful and self.idle_state:
            return {case.path.name: (*weak.get(case.path.name, ()), *self.idle_state) for case in self._suite.cases}
        return weak

    @cached_property
    def idle_state(self) -> tuple[str, ...]:
        """The warning for a model that has a state, unless some case runs it for three steps.

        The second step is the first to update a state that is not the initial one, and only the third reads that.
        """
        for case in filter(None, map(sequence_of, self._suite.cases)):
            with suppress(InputError):  # its own run reports that
                if self.steps(case).count > 2:
                    return ()
        return (IDLE_STATE,)

    def _default_atols(self, case: FolderCase) -> list[float]:
        """A quiet step of a sequence has the errors of its loud ones, so the default is scaled to them all."""
        outputs = self.steps(case).sample()[1]
        return [scaled_atol(Tolerance.atol, outputs[position]) for position in self._tensors.returned]

    def _read(self, case: Case) -> tuple[list[Array], Expectations]:
        if sequence := sequence_of(case):
            inputs, outputs = self.steps(sequence).sample()
            return inputs, self.expectations(case, outputs)
        fitted, outputs = self.arrays(case)
        return fitted.arrays, self.expectations(case, outputs)

    def _resolve(self, dtypes: tuple[DType, ...], recorded: tuple[_Pair | None, ...]) -> list[Check]:
        names = [self._tensors.outputs[position] for position in self._tensors.returned]
        steps = [self._tensors.steps.get(name) for name in names]
        rules = tolerances(dtypes, self._general, self._own, self._flags, steps)
        rules = list(map(_with_recorded, rules, recorded))
        return [check_for(rule, name, self._plugin) for rule, name in zip(rules, names, strict=True)]

    def _output_tables(self, levels: Sequence[TargetTable]) -> list[Overrides | None]:
        """Merges each output's tolerance tables. The target's overrides the general one."""
        origin = f"{self._suite.folder / SETTINGS}: tolerance.outputs"
        tables: dict[int, Overrides] = {}
        for level in levels:
            keys: dict[int, str] = {}
            for key, table in level.outputs.items():
                if (position := self._tensors.position(key)) is None:
                    raise InputError(f"{origin} has {key!r}, but the outputs are {list(self._tensors.outputs)}")
                if keys.setdefault(position, key) != key:
                    raise InputError(f"{origin} has {keys[position]!r} and {key!r}, which are one output; join them")
                tables[position] = tables[position].under(table) if position in tables else table
        return [tables.get(position) for position in self._tensors.returned]


def _for_sequence(check: Check, atol: float) -> Check:
    rule = check.tolerance
    if not rule.scales_atol:
        return check
    return replace(check, tolerance=replace(rule, atol=atol if atol < Tolerance.atol else rule.atol, scales_atol=False))


def _with_recorded(rule: Tolerance, recorded: _Pair | None) -> Tolerance:
    """Replaces a float's default tolerance with the recorded one, unless the user gave `rtol` or `atol`."""
    if not (recorded and rule.scales_atol and rule.origin == "default"):
        return rule
    return replace(rule, rtol=recorded[0], atol=recorded[1], scales_atol=False, origin="recorded")
