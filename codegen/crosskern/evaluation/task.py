"""Decides what to measure, and checks that the labels fit the model's output."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from crosskern.errors import InputError
from crosskern.evaluation.label_table import is_number
from crosskern.evaluation.labels import Labels, squeezed
from crosskern.evaluation.results import Metric
from crosskern.evaluation.subject import Output
from crosskern.inputs.dataset import Dataset
from crosskern.ir.dtypes import Array

_SHOWN = 12  # classes, in a note


@dataclass(frozen=True)
class Task:
    metric: Metric
    output: Output
    truth: Array | None = None  # each sample's class
    targets: Labels | None = None  # for a regression
    classes: tuple[str, ...] = ()
    rebuilds_input: bool = False  # the score is the error with which it does that
    notes: tuple[str, ...] = ()

    @property
    def figures(self) -> tuple[str, ...]:
        """Those that the labels give, the main one first."""
        if self.truth is None:
            return ("snr",) if self.targets else ()
        if self.metric == "auc":
            return ("auc",)
        if self.output.size == 2 and self.truth.min() < self.truth.max():
            return "top_1", "auc"
        return ("top_1", "top_5") if self.output.size > 5 else ("top_1",)


def choose_task(
    labels: Labels | None, output: Output, dataset: Dataset, metric: Metric | None, classes: tuple[str, ...]
) -> Task:
    is_like_input = output.size > 2 and squeezed(output.shape) == squeezed(dataset.first.arrays[0].shape)
    has_classes = output.is_vector or (output.size == 1 and output.is_integer)
    if labels is None:
        if metric == "auc":
            raise InputError("AUC needs labels; give --labels, or folders named after the classes")
        task = Task(metric or ("top-k" if has_classes and not is_like_input else "snr"), output)
    elif metric == "snr" or (not metric and not classes and _is_regression(labels, output)):
        task = Task("snr", output, targets=_targets(labels, output, dataset))
    else:
        is_anomaly = is_like_input and (metric == "auc" or (not metric and _has_two_classes(labels, classes)))
        is_score = output.size == 1 and not output.is_integer
        task = Task(metric or ("auc" if is_score or is_anomaly else "top-k"), output, rebuilds_input=is_anomaly)
    _check_output(task := replace(task, classes=classes), has_classes)
    return _with_truth(task, labels, dataset) if labels and not task.targets else task


def _has_two_classes(labels: Labels, classes: Sequence[str]) -> bool:
    if names := classes or labels.folders or [text for text in {*labels.texts} if not is_number(text)]:
        return len(names) <= 2
    return not labels.shape and {*labels.read(0, labels.count)[:, 0]} <= {0, 1}


def _check_output(task: Task, has_classes: bool) -> None:
    output = task.output
    if task.metric == "top-k" and not has_classes:
        raise InputError(
            f"the output {output} is no list of scores for classes; choose another with --output, or another --metric"
        )
    if task.metric == "auc" and output.size > 2 and not task.rebuilds_input:
        raise InputError(
            f"AUC needs two classes, and one score, two scores or a reconstruction of the input, which the output "
            f"{output} is not; choose another with --output, or another --metric"
        )
    if task.metric == "snr" and task.classes:
        raise InputError("--classes is of no use to a signal-to-noise ratio; leave it out, or choose another --metric")
    count = 2 if task.metric == "auc" else output.size
    if task.classes and count > 1 and len(task.classes) != count:
        raise InputError(
            f"--classes has {len(task.classes):,} names, but the output {output} is for {count:,} classes; "
            "name each, a background class too"
        )


def _is_regression(labels: Labels, output: Output) -> bool:
    if labels.folders or not all(map(is_number, labels.texts)):
        return False
    if labels.shape:
        return not (output.is_vector or output.size == 1) or not all(_is_one_hot(x) for _, x in labels.blocks())
    values = np.unique(labels.read(0, labels.count))
    return output.size == 1 and not output.is_integer and (len(values) > 2 or bool((values % 1).any()))


def _is_one_hot(rows: Array) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all())


def _targets(labels: Labels, output: Output, dataset: Dataset) -> Labels:
    if word := next((text for text in labels.texts if not is_number(text)), None):
        raise InputError(f"{labels.origin} has {word!r}, and a signal-to-noise ratio needs numbers; check --metric")
    if labels.shape not in (squeezed(output.shape), (output.size,)):
        raise InputError(
            f"each label in {labels.origin} has the shape {list(labels.shape or [1])}, which is neither one class nor "
            f"the values of the output {output}; check the labels, or choose another output with --output"
        )
    for start, rows in labels.blocks():
        if not (is_finite := np.isfinite(rows).all(axis=1)).all():
            name = dataset.name(start + int(is_finite.argmin()))
            raise InputError(f"{labels.origin} has no finite number for {name}; mend it, or leave that sample out")
    return labels


def _numbers(labels: Labels, output: Output) -> Array:
    """The class of each sample, as the labels number it. A row of scores, one-hot or soft, means its highest."""
    if not labels.shape:
        return labels.read(0, labels.count)[:, 0]
    size, found = math.prod(labels.shape), []
    if labels.shape[1:] or (output.size > 1 and size != output.size):
        raise InputError(
            f"each label in {labels.origin} has the shape {list(labels.shape)}, which does not fit the output "
            f"{output}; give each sample a class, or a value for each of the output's"
        )
    for _, rows in labels.blocks():
        is_clear = (rows == rows.max(axis=1, keepdims=True)).sum(axis=1) == 1
        found.append(np.where(is_clear, rows.argmax(axis=1), np.nan))
    return np.concatenate(found)


def _with_truth(task: Task, labels: Labels, dataset: Dataset) -> Task:
    count = 2 if task.metric == "auc" else task.output.size if task.output.is_vector else None  # of classes
    names, notes = labels.folders or sorted({*labels.texts}), list[str]()
    are_numbers = all(map(is_number, names))
    if are_numbers and not (names and {*labels.texts} <= {*task.classes}):
        numbers = _numbers(labels, task.output)
        if task.classes and not labels.shape and {*(texts := [f"{x:.15g}" for x in numbers])} <= {*task.classes}:
            numbers = _by_name(replace(labels, texts=texts), task.classes)
        elif labels.folders:
            notes.append("classes: the folders' numbers")
            if [*names] != sorted(names, key=float):
                notes[0] += f"; Keras and torchvision sort them as text ({_listed(names)}), which needs --classes"
    else:
        if not task.classes:
            task = replace(task, classes=_sorted_classes(task, labels, names, count))
            notes.append(f"classes: {_listed(task.classes)}, sorted by name; give --classes for another order")
        numbers = _by_name(labels, task.classes)
    _check_range(numbers, labels, count, task, dataset)
    if task.metric == "auc":
        if numbers.min() == numbers.max():
            raise InputError(f"every sample has the same class in {labels.origin}, and AUC needs both; add samples")
        score = "the mean squared error of the reconstruction" if task.rebuilds_input else "the output"
        if task.output.size == 2:
            score = "the second output value less the first"
        notes.append(f"score: {score}, which should be higher for class {repr(task.classes[1]) if task.classes else 1}")
    return replace(task, truth=numbers.astype(np.int64), notes=tuple(notes))


def _sorted_classes(task: Task, labels: Labels, names: Sequence[str], count: int | None) -> tuple[str, ...]:
    """Orders the names as Keras, torchvision and scikit-learn do. That can only be right if every class is there."""
    if not labels.folders and sum(map(is_number, labels.texts)) > labels.count / 2:
        word = next(text for text in labels.texts if not is_number(text))
        raise InputError(f"{labels.origin} has {word!r} among its numbers; mend it, or name the classes with --classes")
    if twice := [name for name, uses in Counter(map(str.casefold, names)).items() if uses > 1]:
        raise InputError(
            f"{labels.origin} spells {twice[0]!r} in two ways; mend it, or name the classes with --classes"
        )
    if task.rebuilds_input:
        raise InputError(f"say which class is the anomaly by naming it last, as in --classes {','.join(names[::-1])}")
    if len(names) != count:
        known = f"is for {count:,}" if count else "does not show how many there are"
        raise InputError(
            f"there are {len(names):,} classes in {labels.origin} ({_listed(names, False)}), and the output "
            f"{task.output} {known}; give all their names in the model's order with --classes"
        )
    return tuple(names)


def _by_name(labels: Labels, classes: Sequence[str]) -> Array:
    """A class may also go by its first word, as in ImageNet's `n01440764 tench`."""
    pairs = [(name, n) for n, title in enumerate(classes) for name in {title, title.split()[0].rstrip(",")}]
    uses, exact = Counter(name for name, _ in pairs), Counter(classes)
    numbers = {name: n for name, n in pairs if uses[name] == 1 or (exact[name] == 1 and classes[n] == name)}
    if unknown := sorted({*labels.texts} - numbers.keys()):
        fault = "is there twice" if exact[unknown[0]] else "is not there"
        raise InputError(
            f"the class {unknown[0]!r} from {labels.origin} {fault} in --classes ({_listed(classes, False)}); mend one"
        )
    return np.array([numbers[text] for text in labels.texts], float)


def _check_range(numbers: Array, labels: Labels, count: int | None, task: Task, dataset: Dataset) -> None:
    is_good = (numbers == np.rint(numbers)) & (numbers >= 0) & (numbers < (count or len(task.classes) or 2**53))
    if is_good.all():
        return
    n = int(is_good.argmin())
    if labels.shape:
        raise InputError(f"{labels.origin} does not mark one class of the model's for {dataset.name(n)}; mend that row")
    classes = f"has the classes 0 to {count - 1}" if count else "numbers its classes from 0"
    hint = "check the labels and --metric"
    if (numbers.min(), numbers.max()) == (1, count):
        hint = "subtract 1 if the labels count from 1"
    raise InputError(
        f"{dataset.name(n)} has the label {numbers[n]:g} in {labels.origin}, but the output {task.output} {classes}; "
        f"{hint}, or list them in the model's order with --classes"
    )


def _listed(names: Sequence[str], with_numbers: bool = True) -> str:
    shown = [f"{n} {name}" if with_numbers else name for n, name in enumerate(names[:_SHOWN])]
    return ", ".join([*shown, "..."] if names[_SHOWN:] else shown)
