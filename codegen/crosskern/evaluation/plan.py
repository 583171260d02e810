"""Checks a request to evaluate, and reads all that can be read before anything is built."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from crosskern.errors import InputError
from crosskern.evaluation.labels import Labels, read_classes, read_labels, squeezed
from crosskern.evaluation.subject import Subject
from crosskern.evaluation.task import Task, choose_task
from crosskern.evaluation.thresholds import check_thresholds
from crosskern.importers import Inputs, Model, Selection, bind, read_model, select
from crosskern.inputs import pictures
from crosskern.inputs.dataset import Dataset, read_dataset
from crosskern.inputs.pictures import Preparation, preparation_of
from crosskern.inputs.slots import Slot, slots_of
from crosskern.inputs.stacks import Source
from crosskern.network import choose_targets, one_target
from crosskern.options import Given, given
from crosskern.options.scoring import SCORING, THRESHOLDS
from crosskern.runtimes.registry import RuntimeTarget, reference_for
from crosskern.targets import Target
from crosskern.verification.run_options import RunOptions


@dataclass(frozen=True)
class Request:
    """The arguments of `crosskern.evaluate` that are no options."""

    model: str | os.PathLike[str]
    data: Source | Sequence[Source]
    targets: Sequence[str] | None = None
    labels: str | os.PathLike[str] | ArrayLike | None = None
    classes: str | os.PathLike[str] | Sequence[str] | None = None
    against: str | os.PathLike[str] | None = None
    inputs: Inputs | None = None
    output: str | None = None
    bind: Mapping[str, ArrayLike] | None = None


@dataclass(frozen=True, eq=False)
class Run:
    """A model on a target."""

    subject: Subject
    target: Target | RuntimeTarget
    options: RunOptions


@dataclass(frozen=True)
class Plan:
    subject: Subject
    task: Task
    runs: Sequence[Run]  # one for each target
    baseline: Run | None  # which may be one of them
    limits: Given
    notes: tuple[str, ...]

    @property
    def dataset(self) -> Dataset:
        return self.subject.dataset

    @property
    def ordered(self) -> list[Run]:
        """Every run, the baseline first."""
        return [*dict.fromkeys(filter(None, (self.baseline, *self.runs)))]


def plan_evaluation(request: Request, options: RunOptions, values: Given) -> Plan:
    """`values` has the options for pictures, the metric and the thresholds."""
    preparation, limits = preparation_of(values), given(THRESHOLDS, values)
    metric, classes = given(SCORING, values).get("metric"), read_classes(request.classes)
    targets = choose_targets(request.targets, options.board_choice, options.runner_options or {}, options.own_targets)
    selection, slots = _selected(read_model(Path(request.model), options.plugin_source), request, options)
    runtimes = [target for target in targets if isinstance(target, RuntimeTarget)]
    for runtime in runtimes:
        runtime.check_format(selection.model.path)
    file = Path(request.labels) if isinstance(request.labels, str | os.PathLike) else None
    data: Any = request.data if isinstance(request.data, list | tuple) else [request.data]
    dataset = read_dataset(data, selection, slots, preparation, file)
    labels, subject = read_labels(request.labels, dataset), Subject(selection, slots, dataset)
    task = choose_task(labels, subject.describe(next(iter(runtimes), None), options), dataset, metric, classes)
    if len(runtimes) < len(targets):
        subject.check_shapes()
    runs, notes = [Run(subject, target, options) for target in targets], [*_notes(subject, labels, task, preparation)]
    baseline: Run | None
    if request.against:
        baseline = _other_model(request, options, subject, task, len(runtimes) < len(targets))
        notes.append(f"other model: {request.against}, output {baseline.subject.selection.outputs[0]!r}")
    else:
        baseline = _same_model(runs, task)
    check_thresholds(limits, task, baseline is not None)
    return Plan(subject, task, runs, baseline, limits, tuple(notes))


def _selected(model: Model, request: Request, options: RunOptions) -> tuple[Selection, list[Slot]]:
    inputs = request.inputs or {}
    selection = select(model, inputs, [request.output] if request.output else [], options.sizing)
    selection = bind(selection, request.bind or {})
    pins = {name: tuple(map(int, x)) for name, x in inputs.items() if x is not None and str not in map(type, x)}
    slots = slots_of(selection, pins)
    return selection, [replace(x, shape=tuple(s)) if (s := selection.shapes.get(x.name)) else x for x in slots]


def _same_model(runs: Sequence[Run], task: Task) -> Run | None:
    """The model's own runtime if it is a target or there are no labels, and otherwise the first of several targets."""
    own = reference_for(runs[0].subject.selection.model.path)
    named = next((run for run in runs if run.target.name == own.name), None)
    if task.figures:
        return (named or runs[0]) if runs[1:] else None
    if named and not runs[1:]:
        raise InputError(f"without labels, {own.name} has nothing to be compared with; give --labels, --against or -t")
    return named or Run(runs[0].subject, own, replace(runs[0].options, board_choice=None))


def _other_model(request: Request, options: RunOptions, subject: Subject, task: Task, may_build: bool) -> Run:
    """It runs on this machine: as generated code if the run builds any, which is quick, or else on its own runtime."""
    assert request.against
    model, own = read_model(Path(request.against), options.plugin_source), subject.selection.model

    def has(name: str) -> bool:
        return model.full_name(name) in (*model.inputs, *model.producers)

    name = task.output.name
    if not has(name) and name in own.outputs and model.outputs:
        alike = [x for x in model.outputs if _is_softmax(model, x) == _is_softmax(own, name)]
        name = (
            model.outputs[own.outputs.index(name)]
            if len(model.outputs) == len(own.outputs)
            else [*alike, *model.outputs][0]
        )
    output_name = None if not request.output and name in model.outputs[:1] else name
    inputs = {x: pin for x, pin in (request.inputs or {}).items() if has(x) or own.full_name(x) not in own.inputs}
    selection, slots = _selected(model, replace(request, inputs=inputs, output=output_name), options)
    if len(slots) != len(subject.slots):
        counts = f"{model.path} has {len(slots)} input(s), and {own.path} has {len(subject.slots)}"
        raise InputError(f"{counts}; give --against another form of the same model")
    other, runtime = Subject(selection, slots, subject.dataset), reference_for(model.path)
    output = other.describe(runtime, options)
    if squeezed(output.shape) != squeezed(task.output.shape):
        raise InputError(
            f"the output {output} of {model.path} does not match {task.output}; choose one that both have with --output"
        )
    target = one_target("native") if may_build and other.is_converted else runtime
    return Run(other, target, replace(options, board_choice=None, switches={}))


def _is_softmax(model: Model, tensor: str) -> bool:
    """Tells probabilities from logits, where a model returns both."""
    while (layer := model.producers.get(tensor)) and re.search("quant|identity|reshape|cast", layer.op.lower()):
        tensor = layer.inputs[0]
    return bool(layer and "softmax" in layer.op.lower())


def _notes(subject: Subject, labels: Labels | None, task: Task, preparation: Preparation) -> Iterator[str]:
    dataset, outputs = subject.dataset, subject.selection.outputs
    for column, first in zip(dataset.columns, dataset.first.arrays, strict=True):
        slot, stacks = column.slot, column.stacks
        parts = [stacks[0].origin if len(stacks) == 1 else f"{stacks[0].origin} to {stacks[-1].origin}"]
        if stacks[0].shape is None:
            parts.append(pictures.describe(slot, preparation))
        if slot.scale:
            parts.append("taken as codes" if first.dtype.kind in "biu" else "quantised")
        if len(column) < len(dataset):
            parts.append("the same for every sample")
        if dataset.batch > 1:
            parts.append(f"{dataset.batch} samples in a run")
        yield f"input {slot.name!r} {list(first.shape[1:])}: {'; '.join(parts)}"
    if ignored := dataset.listing.ignored:
        yield f"left out: {len(ignored):,} file(s) that are neither arrays nor pictures, such as {ignored[0]}"
    yield f"output {task.output}" + (f": the first of {len(outputs)}; --output chooses another" if outputs[1:] else "")
    yield f"labels: {', '.join(filter(None, (labels.origin, labels.reading)))}" if labels else "labels: none"
    yield from task.notes
