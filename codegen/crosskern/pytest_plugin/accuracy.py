"""The fixture `crosskern_evaluate`."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pytest

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.evaluation.plan import Request, plan_evaluation
from crosskern.evaluation.results import Accuracy
from crosskern.evaluation.session import run_evaluation
from crosskern.inputs.stacks import Source
from crosskern.options import FIXED, OPERATORS, SIZING, SWITCHES, given, keywords
from crosskern.options.pictures import PICTURES
from crosskern.options.scoring import SCORING, THRESHOLDS
from crosskern.plugins import read_plugin
from crosskern.pytest_plugin.lab import Lab
from crosskern.pytest_plugin.properties import record
from crosskern.reports import accuracy
from crosskern.reports.text import printable, shortened


def evaluator(lab: Lab, target: str, item: pytest.Item) -> Callable[..., Accuracy]:
    @keywords(*SCORING, *THRESHOLDS, *PICTURES, OPERATORS, *SIZING, *SWITCHES, overrides=True)
    def evaluate(
        model: str | os.PathLike[str],
        data: Source | Sequence[Source],
        *,
        labels: Any = None,
        classes: Any = None,
        against: Any = None,
        inputs: Any = None,
        output: str | None = None,
        bind: Any = None,
        **values: Any,
    ) -> Accuracy:
        """A switch or a plug-in that the test gives overrides the run's."""
        __tracebackhide__ = True
        options = replace(
            lab.options_for([target]),
            switches={**lab.options.switches, **given(SWITCHES, values)},
            sizing=FIXED.overridden(values),
            plugin_source=read_plugin(values.get("plugin")) or lab.options.plugin_source,
        )
        request = Request(model, data, [target], labels, classes, against, inputs, output, bind)
        evaluation = run_evaluation(plan_evaluation(request, options, values))
        (result,) = evaluation.results
        facts = {name: getattr(result, name) for name in ("target", "toolchain", "board", "level")}
        facts["emulated"] = str(result.emulated).lower()
        facts |= {name: f"{getattr(result, name):.9g}" for name in result.intervals}
        record(item, ((name, printable(value)) for name, value in facts.items() if value))
        for warning in accuracy.warnings(result):
            warnings.warn(warning, stacklevel=3)
        if failed := next((row for row in evaluation.rows if not row.passed), None):
            lines = *accuracy.faults(failed), accuracy.describe_figures(failed), shortened(failed.log)
            text = printable(f"{accuracy.title(evaluation, failed)}: " + "\n".join(filter(None, lines)))
            raise {1: AssertionError, 2: InputError}.get(failed.exit_status, EnvironmentFailure)(text)
        return result

    return evaluate
