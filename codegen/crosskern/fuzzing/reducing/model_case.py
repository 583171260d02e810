"""Pairs a model with one test case, whose expected outputs come from its format's own runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.arrays import encode_array
from crosskern.compare import Comparison, Tolerance, compare
from crosskern.compare.distances import absolute_errors, is_float
from crosskern.compare.overrides import Overrides, tolerances
from crosskern.errors import CrosskernError, InputError
from crosskern.importers import Selection, read_model, select
from crosskern.importers.steps import quantisation_step
from crosskern.ir.dtypes import Array
from crosskern.options.sizing import FIXED, Sizing
from crosskern.options.switches import DEFAULTS, Options
from crosskern.recording.reference import infos
from crosskern.runtimes.child import RuntimeRunner
from crosskern.runtimes.registry import RuntimeTarget, reference_for
from crosskern.suites.suite import SETTINGS
from crosskern.system.validation import encode_toml

_NUDGE, _NUDGES = 2.0**-20, 4  # a share of each input, and how many times it is tried
_REACH = 8  # an error of up to so many times what the nudges do is rounding


class RuntimePool:
    """Runs one model after another, in one child process for each runtime."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._runners = timeout, dict[RuntimeTarget, RuntimeRunner]()

    def run(self, target: RuntimeTarget, selection: Selection, *cases: Sequence[Array]) -> list[list[Array]]:
        inputs = infos(selection.inputs, cases[0])
        try:
            if runner := self._runners.get(target):
                runner.load(selection, inputs)
            else:
                runner = self._runners[target] = RuntimeRunner(target, selection, inputs, self._timeout)
            outputs = []
            for case in cases:
                runner.reset()
                outputs.append(runner.run(*case))
        except CrosskernError as error:
            if not isinstance(error, InputError) and target in self._runners:  # a refusal leaves the process sound
                self._runners.pop(target).close()
            raise
        return outputs

    def expected(self, selection: Selection, *cases: Sequence[Array]) -> list[list[Array]]:
        return self.run(reference_for(selection.model.path), selection, *cases)

    def is_emulated(self, target: RuntimeTarget) -> bool:
        """Whether a runtime that has just run a model was emulated."""
        return bool(self._runners[target].is_emulated)

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()


@dataclass(frozen=True)
class ModelCase:
    selection: Selection
    inputs: Sequence[Array]
    expected: Sequence[Array]
    tables: Sequence[Overrides]  # the tolerance of each output

    @property
    def folder(self) -> Path:
        return self.selection.model.path.parent

    def judge(self, outputs: Sequence[Array]) -> list[Comparison]:
        names = self.selection.outputs
        steps = [quantisation_step(self.selection.model, name) for name in names]
        rules = tolerances([y.dtype for y in self.expected], (), self.tables, Overrides(), steps)
        return [compare(*each) for each in zip(outputs, self.expected, rules, names, strict=True)]

    def is_rounding(self, comparisons: Sequence[Comparison], runtimes: RuntimePool) -> bool:
        """Whether the reference itself moves about as far as each wrong output, when the inputs' last bits change."""
        random = np.random.default_rng(0)

        def nudged(x: Array) -> Array:
            return np.asarray(x * (1 + random.uniform(-_NUDGE, _NUDGE, x.shape)), x.dtype) if is_float(x.dtype) else x

        with np.errstate(all="ignore"):
            runs = runtimes.expected(self.selection, *([*map(nudged, self.inputs)] for _ in range(_NUDGES)))
            for comparison, y, *others in zip(comparisons, self.expected, *runs, strict=True):
                moves = [absolute_errors(z.ravel(), y.ravel()).max(initial=0) for z in others if z.shape == y.shape]
                is_near = not comparison.problem and 0 < comparison.max_error <= _REACH * float(max(moves, default=0))
                if not (comparison.passed or is_near):
                    return False
        return True

    def save(self, options: Options) -> None:
        """Writes the case and a suite.toml, which makes the model's folder a suite."""
        (case := self.folder / "case0").mkdir(exist_ok=True)
        for role, arrays in (("input", self.inputs), ("output", self.expected)):
            for n, array in enumerate(arrays):
                (case / f"{role}_{n}.npy").write_bytes(encode_array(array))
        settings: dict[str, Any] = {}
        if [*self.selection.outputs] != self.selection.model.outputs:
            settings["outputs"] = self.selection.outputs
        settings |= {key: value for key, value in asdict(options).items() if value != getattr(DEFAULTS, key)}
        if dims := {name: [*bounds] for name, bounds in self.selection.dims.items()}:
            settings["dims"] = dims
        if tables := {str(n): table.given for n, table in enumerate(self.tables) if table.given}:
            settings["tolerance"] = {"outputs": tables}
        (self.folder / SETTINGS).write_bytes(encode_toml(settings))


def make_model_case(
    model: Path,
    inputs: Sequence[Array],
    runtimes: RuntimePool,
    allowed: Overrides,
    outputs: Sequence[str] = (),
    own: Mapping[str, Overrides] | None = None,
    sizing: Sizing = FIXED,
) -> ModelCase:
    """Runs the reference. An output gets its `own` tolerance, or else the parts of `allowed` that suit its type."""
    selection = select(read_model(model), (), outputs, sizing)
    (expected,) = runtimes.expected(selection, inputs)

    def table(name: str, y: Array) -> Overrides:
        is_code = y.dtype.kind in "iu" and y.dtype.itemsize <= 2
        has_steps = allowed.max_steps is not None and (is_code or quantisation_step(selection.model, name))
        keys = ["max_steps"] if has_steps else ["rtol", "atol"] if is_float(y.dtype) else []
        # A random graph's small outputs may be nothing but rounding, so the default does not follow their scale.
        given: dict[str, Any] = {"atol": Tolerance.atol} | allowed.given
        return Overrides(**{key: given.get(key) for key in (*keys, "max_incorrect_percent")})

    tables = [(own or {}).get(name) or table(name, y) for name, y in zip(selection.outputs, expected, strict=True)]
    return ModelCase(selection, inputs, expected, tables)
