"""Reduces each sample's output to a few numbers, and those to the figures of a result."""

from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.evaluation import statistics
from crosskern.evaluation.results import Change
from crosskern.evaluation.task import Task
from crosskern.inputs.dataset import Block, Dataset
from crosskern.ir.dtypes import Array

_UNCHANGED = 60  # decibels: an output that is this close to the baseline's differs only by rounding
# A sample's record. `answer` is its class or its score, and NaN if it has none. `sure` is right however ties fall.
RECORD = np.dtype(
    [
        *((name, "f8") for name in ("answer", "score", "signal", "noise", "baseline_signal", "baseline_noise")),
        *((name, "?") for name in ("is_answered", "top_1", "top_5", "sure_top_1", "sure_top_5")),
    ]
)


def score_block(task: Task, dataset: Dataset, block: Block, outputs: Array, baseline: Array | None) -> Array:
    """Returns a record for each sample. The outputs have a row of real values for each."""
    records, stop = np.zeros(len(block), RECORD), block.start + len(block)
    wanted = baseline.shape[1] if baseline is not None else outputs.shape[1]
    if (task.figures and not task.rebuilds_input) or task.metric == "top-k":
        wanted = task.output.size
    if outputs.shape[1] != wanted:
        raise InputError(
            f"the output {task.output.name!r} has {outputs.shape[1]:,} values for {dataset.name(block.start)}, "
            f"not {wanted:,}; choose an output of a fixed size with --output"
        )
    with np.errstate(all="ignore"):
        records["is_answered"], records["answer"] = np.isfinite(outputs).all(axis=1), np.nan
        if task.metric == "top-k":
            _classify(records, outputs, None if task.truth is None else task.truth[block.start : stop])
        if "auc" in task.figures:
            scores = _scores(outputs, dataset.real(block) if task.rebuilds_input else None)
            records["score"] = np.where(np.isfinite(outputs).all(axis=1), scores, np.nan)
        if task.metric != "top-k" and (task.metric == "auc" or outputs.shape[1] == 1):
            records["answer"] = records["score"] if task.metric == "auc" else outputs[:, 0]
        if task.targets:
            records["signal"], records["noise"] = _energies(task.targets.read(block.start, stop), outputs)
        if baseline is not None:
            records["baseline_signal"], records["baseline_noise"] = _energies(baseline, outputs)
    return records


def _classify(records: Array, outputs: Array, truth: Array | None) -> None:
    """Ties fall as in scikit-learn: the answer is the first highest score, and the top five favour later classes."""
    if outputs.shape[1] == 1:  # the model has picked the class itself
        answers, is_answered = outputs[:, 0], records["is_answered"]
    else:
        best = outputs.max(axis=1)  # minus infinity is a fair score for another class, as a mask or a logarithm gives
        answers, is_answered = outputs.argmax(axis=1), np.isfinite(best) & (best > outputs.min(axis=1))
    records["answer"], records["is_answered"] = np.where(is_answered, answers, np.nan), is_answered
    if truth is None:
        return
    records["top_1"] = records["sure_top_1"] = records["answer"] == truth
    if outputs.shape[1] > 1:
        own = outputs[np.arange(len(truth)), truth, np.newaxis]
        above, level = (outputs > own).sum(axis=1), outputs == own
        later = (level & (np.arange(outputs.shape[1]) > truth[:, np.newaxis])).sum(axis=1)
        records["top_5"] = is_answered & ((above + later < 5) | records["top_1"])
        for k in (1, 5):
            records[f"sure_top_{k}"] = is_answered & (above + level.sum(axis=1) <= k)


def _scores(outputs: Array, inputs: Array | None) -> Array:
    if inputs is not None:
        return np.asarray(np.square(outputs - inputs.reshape(outputs.shape)).mean(axis=1))
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs[:, 1] - outputs[:, 0]


def _energies(expected: Array, actual: Array) -> tuple[Array, Array]:
    is_masked = np.isneginf(expected) & np.isneginf(actual)
    signal, noise = (np.where(is_masked, 0, x) for x in (expected, actual - expected))
    return np.einsum("ij,ij->i", signal, signal), np.einsum("ij,ij->i", noise, noise)


def summarise(task: Task, dataset: Dataset, records: Array, baseline: Array | None) -> dict[str, Any]:
    """Returns the fields of an `Accuracy`, given its records and the baseline's."""
    estimates, fields = dict[str, statistics.Estimate](), dict[str, Any](lucky={})
    for name in task.figures:
        if name == "auc":
            estimates[name] = statistics.auc(records["score"], np.asarray(task.truth == 1))
        elif name == "snr":
            estimates[name] = statistics.snr(records["signal"], records["noise"])
        else:
            estimates[name] = statistics.proportion(records[name])
            fields["lucky"][name] = int(np.count_nonzero(records[name] & ~records[f"sure_{name}"]))
    if "top_1" in estimates:
        fields["wrong"] = tuple(np.flatnonzero(~records["top_1"]).tolist())
    if baseline is not None:
        if task.metric == "top-k":
            estimates["agreement"] = statistics.proportion(records["answer"] == baseline["answer"])
        estimates["baseline_snr"] = statistics.snr(records["baseline_signal"], records["baseline_noise"])
        fields["changed"] = _changes(task, dataset, records, baseline)
    return {
        **fields,
        **{name: estimate.value for name, estimate in estimates.items()},
        "intervals": {name: (estimate.low, estimate.high) for name, estimate in estimates.items()},
        "unanswered": int(np.count_nonzero(~records["is_answered"])),
    }


def _changes(task: Task, dataset: Dataset, records: Array, baseline: Array) -> tuple[Change, ...]:
    """Those that went from right to wrong come first, and then the noisiest."""
    ratios = statistics.decibels(records["baseline_signal"], records["baseline_noise"])
    has_classes = task.metric == "top-k"
    found = np.flatnonzero(records["answer"] != baseline["answer"] if has_classes else ratios < _UNCHANGED)

    def answer(value: float) -> float | None:
        return None if np.isnan(value) else int(value) if has_classes else float(value)

    return tuple(
        Change(
            n,
            dataset.name(n),
            None if task.truth is None else int(task.truth[n]),
            answer(baseline["answer"][n]),
            answer(records["answer"][n]),
            float(ratios[n]),
        )
        for n in found[np.lexsort((ratios[found], ~baseline["top_1"][found]))].tolist()
    )
