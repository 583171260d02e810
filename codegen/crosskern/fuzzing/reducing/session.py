"""Searches for the fewest layers that fail. Each candidate is verified as a suite, so the result fails for anyone."""

import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from crosskern.compare import Tolerance
from crosskern.compare.overrides import Overrides
from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError, InternalError
from crosskern.fuzzing.reducing.formats import check_format, split_model
from crosskern.fuzzing.reducing.model_case import RuntimePool, make_model_case
from crosskern.fuzzing.reducing.parts import ModelParts, Part
from crosskern.importers import Model, Selection, read_model
from crosskern.options.sizing import FIXED, Sizing
from crosskern.suites.settings import is_named
from crosskern.suites.suite import Case, Suite, read_suite
from crosskern.system.outputs import check_folder
from crosskern.system.scratch import Scratch, copy_whole, is_empty
from crosskern.verification.job import Job
from crosskern.verification.results import Result

T = TypeVar("T")

_CAUSE = re.compile(r"error: .*|Sanitizer: [\w-]+")
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\u2018.*?\u2019|\[[^]]*]|\S*/\S*|0x[0-9a-f]+|\d+""")


@dataclass(frozen=True)
class Reduced:
    folder: Path
    result: Result  # of verifying it
    operators: tuple[str, ...]


def symptom(result: Result, model: Path) -> str:
    """Describes a failure without names and numbers; empty for a pass. A failure of the environment is raised."""
    if result.exit_status == 3 and result.error != InternalError.__name__:
        raise EnvironmentFailure(result.message, result.log)
    if wrong := [output for output in result.outputs if not output.passed]:
        return "a wrong shape or type" if any(output.problem for output in wrong) else "wrong values"
    if result.outputs or not result.exit_status:  # a budget is no property of a layer
        return ""
    if result.unsupported:
        return f"refused: {', '.join(result.unsupported)}"
    cause, headline = _CAUSE.search(result.log), result.message.replace(str(model), "the model").partition("\n")[0]
    return _PARTICULARS.sub("_", headline + (f": {cause[0]}" if cause else ""))


def _fails_alike(small: Result, small_model: Path, whole: Result, whole_model: Path) -> bool:
    """Whether both fail in the same way. If the model has several unsupported operators, any of them will do."""
    if whole.unsupported:
        return bool(small.unsupported) and set(small.unsupported) <= set(whole.unsupported)
    return symptom(small, small_model) == symptom(whole, whole_model)


def minimise(items: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Removes ever shorter runs of items until no single one can go. One faulty item takes about 2 log2(n) trials."""
    kept, size = list(items), len(items)
    while len(kept) > 1:
        size, before = -(-min(size, len(kept)) // 2), len(kept)
        for start in reversed(range(0, len(kept), size)):
            if (rest := kept[:start] + kept[start + size :]) and fails(rest):
                kept = rest
        if size == 1 and len(kept) == before:
            break
    return kept


def reduce(
    job: Job, out: Path, cases: Sequence[str] = (), on_progress: Callable[[int], None] = lambda _: None
) -> Reduced:
    """Reduces a failing suite into `out`. `on_progress` gets the number of layers whenever it falls."""
    check_folder("-o", out)
    if not is_empty(out):
        raise InputError(f"{out} exists and is not an empty folder; remove it, or give -o another")
    suite = read_suite(job.folder)
    check_format(job.options.select(suite).model)
    chosen = [case for case in suite.cases if not cases or any(is_named(case.path.name, name) for name in cases)]
    if not chosen:
        raise InputError(f"{job.folder} has no such case; it has {', '.join(c.path.name for c in suite.cases)}")
    for switches in suite.settings.variants(job.options.switches).values():
        variant = replace(job, options=replace(job.options, switches=switches))
        if found := first_failure(variant, suite, chosen):
            with closing(RuntimePool(job.options.timeout)) as runtimes:
                return shrink(variant, suite, *found, runtimes, out, on_progress)
    raise InputError(f"{job.folder} does not fail on {job.target.name}, so there is nothing to reduce")


def first_failure(job: Job, suite: Suite, cases: Sequence[Case]) -> tuple[Case, Result] | None:
    """Finds the first case that fails, even if suite.toml expects it to."""
    checker = job.open(suite)
    try:
        return next(((case, result) for case in cases if symptom(result := checker.check(case), suite.model)), None)
    finally:
        checker.stop()


def shrink(
    job: Job,
    suite: Suite,
    case: Case,
    failure: Result,
    runtimes: RuntimePool,
    out: Path,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Reduced:
    selection, options = job.options.select(suite), suite.settings.options(job.options.switches)
    if selection.state:
        raise InputError(f"{suite.folder} has a [state], which cannot be reduced; record it without one")
    if failure.sequence and failure.sequence.first_wrong_step:
        step = failure.sequence.first_wrong_step
        raise InputError(f"{case.path} fails only in step {step} of its sequence, which cannot be reduced; debug it")
    parts, write = split_model(selection.model)
    whole, given = ModelParts(parts, selection.inputs, selection.outputs), suite.inputs(case, selection.inputs)
    own = {output.name: _as_overrides(output.tolerance) for output in failure.outputs}
    allowed, suffix = _for_inner_tensors(failure, job.options.tolerance), suite.model.suffix.lower()
    numbers, best = count(), list[Reduced]()

    def verified(kept: Sequence[Part], folder: Path) -> tuple[Result | None, bool]:
        """Verifies these layers. Returns the failure if it matches the suite's, and whether rounding explains it."""
        cut, values = whole.cut(kept), dict(zip(selection.inputs, given, strict=True))
        if inner := tuple(name for name in cut.inputs if name not in values):
            values |= zip(inner, runtimes.expected(replace(selection, outputs=inner), given)[0], strict=True)
        inputs = {name: values[name] for name in cut.inputs}
        folder.mkdir()
        (model := folder / f"model{suffix}").write_bytes(write(cut.parts, inputs, cut.outputs))
        named = cut.outputs if suffix == ".pb" else ()  # a GraphDef does not list its outputs
        sizing = _sizing(selection, read_model(model), inputs)
        (made := make_model_case(model, [*inputs.values()], runtimes, allowed, named, own, sizing)).save(options)
        small = read_suite(folder)
        plain = replace(job.options, tolerance=Overrides(), switches={}, sizing=FIXED)  # suite.toml has them now
        found = first_failure(replace(job, folder=folder, options=plain), small, small.cases)
        if not found or not _fails_alike(result := found[1], model, failure, suite.model):
            return None, False
        return result, bool(result.outputs) and made.is_rounding(result.outputs, runtimes)

    def keep(kept: Sequence[Part], folder: Path, result: Result) -> None:
        best[:] = [Reduced(folder, result, tuple(part.op for part in kept))]
        on_progress(len(kept))

    def fails(kept: list[Part]) -> bool:
        if frozenset(kept) in passing:
            return False
        try:
            result, is_rounding = verified(kept, folder := work / str(next(numbers)))
        except (GeneratedCodeError, InputError):  # the model cannot be cut there
            result = None
        # Rounding shows in some inner tensor of most large models, and would lead the search away from a fault.
        if not result or (is_rounding and not was_rounding):
            passing.add(frozenset(kept))
            shutil.rmtree(folder, ignore_errors=True)
            return False
        shutil.rmtree(best[0].folder)
        keep(kept, folder, result)
        return True

    if not whole.layers:
        raise InputError(f"no layer of {suite.model} depends on its inputs, so there is nothing to reduce")
    with Scratch() as work:
        passing: set[frozenset[Part]] = set()
        try:
            result, was_rounding = verified(whole.layers, first := work / "whole")
        except GeneratedCodeError as error:
            raise InputError(f"{suite.model} has no reference to be reduced against: {error}", error.log) from None
        if not result:
            raise _not_reproduced_error(job, case, failure)
        keep(whole.layers, first, result)
        minimise(whole.layers, fails)
        copy_whole(best[0].folder, out)
    return replace(best[0], folder=out)


def _sizing(whole: Selection, part: Model, inputs: Iterable[str]) -> Sizing:
    """The open dimensions that a part of the model still has."""
    shapes = (part.declared[name].shape or () for name in inputs if name in part.declared)
    names = {extent for shape in shapes for extent in shape} | {layer.name for layer in part.layers}
    return Sizing({name: bounds for name, bounds in whole.dims.items() if name in names})


def _as_overrides(tolerance: Tolerance) -> Overrides:
    implied = ["rtol", "atol"] if tolerance.max_steps is not None else []
    if tolerance.has_default_share:
        implied.append("max_incorrect_percent")
    return Overrides(**{key: value for key, value in tolerance.in_force.items() if key not in implied})


def _for_inner_tensors(failure: Result, flags: Overrides) -> Overrides:
    """Returns the parts of the wrong output's tolerance that also make sense for an inner tensor."""
    rule = next((output.tolerance for output in failure.outputs if not output.passed), None)
    if not rule or rule.method != "close":
        return flags
    # Zeros are for integers, and a tolerance that nobody gave is for that output's scale.
    floats = {"rtol": rule.rtol, "atol": rule.atol} if rule.origin == "given" and (rule.rtol or rule.atol) else {}
    share = None if rule.has_default_share else rule.max_incorrect_percent
    return Overrides(**floats, max_steps=rule.max_steps, max_incorrect_percent=share)


def _not_reproduced_error(job: Job, case: Case, failure: Result) -> CrosskernError:
    if not failure.outputs:
        return InputError(f"{case.path} fails for a reason that is not in the model's layers: {failure.message}")
    return InputError(
        f"{job.target.name} agrees with the model's own runtime on {case.path}, so it is the expected outputs that "
        "differ; record them again with `crosskern record`"
    )
