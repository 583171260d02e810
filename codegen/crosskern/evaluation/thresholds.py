"""Judges a result by the user's thresholds."""

from dataclasses import replace

from crosskern.errors import InputError
from crosskern.evaluation.results import Accuracy, Threshold
from crosskern.evaluation.task import Task
from crosskern.options import Given

_ROUNDING = 1e-12  # so that a drop from 0.97 to 0.96 is within 0.01
_LACKS = {
    "top_1": "labels that are classes, and an output with a score for each",
    "top_5": "labels that are classes, and an output with scores for more than five",
    "auc": "labels of two classes, and an output with one or two scores",
    "snr": "labels that are the output's values, or no labels",
    "agreement": "an output with a score for each class",
    "drop": "labels",
}


def check_thresholds(limits: Given, task: Task, has_baseline: bool) -> None:
    """Refuses a threshold that could not be judged, since it would never fail."""
    for name, limit in limits.items():
        flag, figure = f"--{name.replace('_', '-')}", name[4:]
        possible = {*task.figures, "drop"} if task.figures else {"snr"}
        if figure not in possible and not (figure == "agreement" and task.metric == "top-k"):
            raise InputError(f"{flag} cannot be judged: it needs {_LACKS[figure]}; leave it out, or check --metric")
        if _is_relative(name, task) and not has_baseline:
            raise InputError(f"{flag} needs a baseline; give --against, or a second target such as the model's runtime")
        if figure == "drop" and task.metric != "snr" and limit >= 1:
            raise InputError(f"{flag} {limit:g} could never fail; give a fraction, such as 0.01 for one point")


def judged(result: Accuracy, baseline: Accuracy | None, limits: Given, task: Task, samples: int) -> Accuracy:
    """Without a `baseline`, as for the baseline itself, only the thresholds that need none apply."""

    def sure(one: Accuracy, figure: str) -> float:
        value: float = getattr(one, figure)
        return (round(value * samples) - one.lucky[figure]) / samples if figure in one.lucky else value

    found = []
    for name, limit in limits.items():
        if _is_relative(name, task) and not baseline:
            continue
        if name == "max_drop":
            assert baseline
            before, after = (sure(one, task.figures[0]) for one in (baseline, result))
            drop = 0.0 if before == after == float("inf") else before - after
            found.append(Threshold(name, limit, drop, drop <= limit + _ROUNDING))
        else:
            value = sure(result, "baseline_snr" if name == "min_snr" and not task.figures else name[4:])
            found.append(Threshold(name, limit, value, value >= limit - _ROUNDING))
    return replace(result, thresholds=tuple(found), exit_status=int(not all(one.passed for one in found)))


def _is_relative(name: str, task: Task) -> bool:
    return name in ("min_agreement", "max_drop") or not task.figures
