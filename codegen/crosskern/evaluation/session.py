"""Runs a data set on each target of a plan."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import IO, Any, TypeVar

import numpy as np

from crosskern.errors import BoardFailure, ConnectionLost, classify
from crosskern.evaluation.noise.dataset import noise_on_dataset
from crosskern.evaluation.plan import Plan, Run
from crosskern.evaluation.results import Accuracy, Evaluation
from crosskern.evaluation.scores import RECORD, score_block, summarise
from crosskern.evaluation.subject import Session
from crosskern.evaluation.thresholds import judged
from crosskern.ir.dtypes import FLOAT64, Array

T = TypeVar("T")


def run_evaluation(plan: Plan, advance: Callable[[int], None] = lambda _: None) -> Evaluation:
    """Every fault of a run becomes a result. `advance` is called with each number of samples that have been run."""
    other = plan.baseline.subject if plan.baseline else plan.subject
    noise, note = (None, "") if other is plan.subject else noise_on_dataset(plan.subject, other)
    results: dict[Run, Accuracy] = {}
    base: tuple[Accuracy, Array] | None = None
    with tempfile.TemporaryFile() as spool:  # for the baseline's outputs
        for run in plan.ordered:
            failed = results.get(plan.baseline) if plan.baseline and not base else None
            if failed and (not plan.task.figures or {"max_drop", "min_agreement"} & plan.limits.keys()):
                results[run] = _not_run(run, failed)
                continue
            result, records = _measure(plan, run, spool, base[1] if base else None, advance)
            if run is plan.baseline and not result.error:
                base = result, records
            if run in plan.runs and not result.error:
                against = base[0] if base and run is not plan.baseline else None
                result = judged(result, against, plan.limits, plan.task, len(plan.dataset))
            results[run] = result
    return Evaluation(
        model=str(plan.subject.selection.model.path),
        samples=len(plan.dataset),
        output=plan.task.output.name,
        metric=plan.task.metric,
        classes=plan.task.classes,
        notes=(*plan.notes, note) if note else plan.notes,
        results=tuple(results[run] for run in plan.runs),
        baseline=results[plan.baseline] if plan.baseline else None,
        noise=noise,
    )


def _measure(
    plan: Plan, run: Run, spool: IO[bytes], baseline: Array | None, advance: Callable[[int], None]
) -> tuple[Accuracy, Array]:
    """`baseline` has the baseline's records, once its outputs are in the spool."""
    dataset, task, started = plan.dataset, plan.task, time.monotonic()
    records = np.zeros(len(dataset), RECORD)
    blocks = ((x, dataset.inputs(x, run.subject.slots)) for x in dataset.blocks(task.output.size * FLOAT64.itemsize))
    with closing(Session(run.subject, run.target, run.options)) as session:
        try:
            spool.seek(0)
            for block, stacks in _read_ahead(blocks):
                outputs = session.run(block, stacks, advance)
                if run is plan.baseline:
                    np.save(spool, outputs)
                expected = None if baseline is None else np.load(spool)
                records[block.start : block.start + len(block)] = score_block(task, dataset, block, outputs, expected)
            fields: dict[str, Any] = summarise(task, dataset, records, baseline)
        except Exception as caught:
            error = classify(caught)
            is_deploying = isinstance(error, BoardFailure) and not isinstance(error, ConnectionLost)
            fields = {"message": str(error), "log": error.log, "error": type(error).__name__}
            fields |= {"exit_status": error.exit_status, "stage": "deploy" if is_deploying else session.stage}
    return replace(_named(run), **session.facts, **fields, seconds=time.monotonic() - started), records


def _named(run: Run) -> Accuracy:
    return Accuracy(model=str(run.subject.selection.model.path), target=run.target.name)


def _not_run(run: Run, baseline: Accuracy) -> Accuracy:
    message = "not run, since the baseline that it must be compared with failed"
    return replace(_named(run), exit_status=baseline.exit_status, stage="import", message=message, error=baseline.error)


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Makes each item while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
