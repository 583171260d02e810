"""Records a suite: runs a model on its own runtime, and stores the inputs, outputs and tolerances."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crosskern.arrays import TensorInfo
from crosskern.errors import GeneratedCodeError, InputError
from crosskern.importers import Inputs, Model, Selection, bind, read_model
from crosskern.inputs import pictures
from crosskern.inputs.feed import Feed, Values, feeds
from crosskern.inputs.slots import OpenShapes, Shapes, slots_of, state_shapes
from crosskern.ir.dtypes import Array, Shape
from crosskern.options.sizing import FIXED, Sizing
from crosskern.plugins import Plugin
from crosskern.recording.advice import for_weak_cases, idle_ties
from crosskern.recording.cases import CaseWriter, Digests
from crosskern.recording.derivation import Derivation
from crosskern.recording.destination import (
    back_up_user_files,
    check_case_names,
    check_inputs_are_kept,
    open_destination,
    place_model,
)
from crosskern.recording.reference import Reference, check_repeats, choose_feed, draw_cases, infos, run_case
from crosskern.recording.sequences import Streams
from crosskern.recording.settings_edit import with_keys
from crosskern.runtimes.registry import RuntimeTarget, reference_for
from crosskern.suites import layer_files
from crosskern.suites.model import select_model
from crosskern.suites.record_file import FORMAT_VERSION, RECORD, Record
from crosskern.suites.settings import FORMAT_VERSION as SUITE_VERSION
from crosskern.suites.settings import is_named
from crosskern.suites.staging import staged
from crosskern.suites.suite import Suite, case_names, read_suite
from crosskern.suites.tolerance_file import TOLERANCES, RecordedOutput, encode_tolerances
from crosskern.system.files import digest
from crosskern.verification.audit import audit_suite
from crosskern.version import __version__

_UNSTABLE = (
    "rounding alone can move output {!r} further than a useful tolerance allows, so correct code may fail; "
    "choose other inputs, or set a tolerance in suite.toml"
)


@dataclass(frozen=True)
class Request:
    model: Path
    folder: Path
    runtime: RuntimeTarget | None  # None is the model's own
    pins: Inputs
    outputs: Sequence[str]
    bound: Mapping[str, Array]
    values: Values
    with_layers: bool
    timeout: float
    sizing: Sizing = FIXED


@dataclass(frozen=True)
class Recording:
    record: Record
    inputs: tuple[TensorInfo, ...]  # of the first case
    outputs: tuple[TensorInfo, ...]
    tolerances: tuple[RecordedOutput, ...]
    layer_count: int
    notes: tuple[str, ...]  # what was chosen for the user
    warnings: tuple[str, ...]
    weak: Mapping[str, tuple[str, ...]]  # the reasons, by case
    advice: str  # on making weak cases stronger


def record(request: Request, plugin: Plugin | None = None) -> Recording:
    """Records a suite. A request that names no inputs or outputs keeps those of the existing suite.toml."""
    model = read_model(request.model, plugin)
    old = open_destination(request.folder, model.path)
    selection, named, states = _select(request, model, old)
    target = request.runtime or reference_for(model.path)
    pins = _pins(request, old.record, selection)
    values, shapes = _values(request.values, selection), OpenShapes(selection, {**request.pins, **pins})
    stated = {slot.name: slot.shape for slot in slots_of(selection, pins)} | named
    sampled = shapes.of(0, chosen=stated) if selection.dims and not values.files else {}
    candidates, refusal = feeds(selection, slots_of(selection, pins | sampled), values)
    with closing(Reference(target, selection, request.timeout)) as reference, staged(request.folder) as draft:
        old = open_destination(request.folder, model.path)  # now that nobody else is writing it
        feed = choose_feed((_opened(each, shapes, selection) for each in candidates), reference)
        check_inputs_are_kept(old, feed.given, feed.recipes)
        check_case_names(old, (f"case{n}" for n in range(feed.count)))
        placed, first = place_model(model.path, old, draft), feed.case(0)
        results = run_case(reference, feed, 0, first)
        warnings = [*_warnings(reference, first, results, refusal), *idle_ties(selection, feed, first, results)]
        with closing(Reference(target, selection, request.timeout)) as inner:
            derivation = Derivation(selection, inner)
            writer = CaseWriter(draft, selection, derivation)
            may_shorten = not values.steps and all(len(each) == 1 for each in feed.given.values())
            cases = _write_cases(writer, Streams(feed, shapes, reference, inner, may_shorten, writer.note))
        warnings += (_in_cases(where, problem) for problem, where in writer.problems.items())
        tolerances = _write_tolerances(draft, derivation, warnings.append)
        layers = _layers(selection, reference, first, warnings.append) if request.with_layers else {}
        for n, digests in enumerate(cases.values() if layers else ()):
            digests |= writer.layers(n, layers, reference, feed)
        keys = {"model": placed.path, **_requested_keys(request, selection, named)}
        _write_settings(old, draft, keys | _sequence_keys(old, [*cases], bool(feed.spans)))
        made = Record(
            format_version=FORMAT_VERSION if feed.spans else 1,
            crosskern_version=__version__,
            runtime=reference.title,
            runtime_options=dict(target.options),
            seed=feed.seed,
            inputs={slot.name: _origin(feed, slot.name) for slot in feed.slots},
            pins=pins,
            outputs=selection.outputs,
            model=placed.digests,
            is_model_copied=placed.is_copied,
            cases=cases,
            tolerances=digest(draft / TOLERANCES),
        )
        if kept := back_up_user_files(old, made, draft):
            warnings.append(f"some files that you had given or changed are now kept in {request.folder / kept}")
        (draft / RECORD).write_bytes(made.encoded())
    weak: Mapping[str, tuple[str, ...]] = {}
    try:
        weak = audit_suite(read_suite(request.folder))
    except InputError as error:
        warnings.append(f"verify will refuse this suite: {error}")
    tensors = infos(selection.inputs, first), infos(selection.outputs, results)
    notes = *_lengths(writer.lengths), *feed.notes, *(f"the state {x!r} is {[*y]}" for x, y in states.items())
    advice = for_weak_cases(selection, weak)
    return Recording(made, *tensors, tolerances, len(layers), notes, tuple(warnings), weak, advice)


def _select(request: Request, model: Model, old: Suite) -> tuple[Selection, dict[str, Any], Shapes]:
    """Returns the part of the model to record, the shapes for suite.toml, and those of them chosen for states."""
    chosen = {"inputs": [*request.pins] or old.settings.inputs, "outputs": [*request.outputs] or old.settings.outputs}
    named = {name: [*shape] for name, shape in request.pins.items() if shape and str in map(type, shape)}
    wanted = old.settings.model_copy(update={**chosen, "shapes": old.settings.shapes | named})
    selection = bind(select_model(replace(old, settings=wanted), model, request.sizing), request.bound)
    states = state_shapes(selection, request.pins)
    named |= {name: [*shape] for name, shape in states.items()}
    return replace(selection, shapes={**selection.shapes, **states}), named, states


def _write_cases(writer: CaseWriter, streams: Streams) -> dict[str, Digests]:
    if (feed := streams.feed).spans:
        return dict(writer.sequence(n, streams.steps(n)) for n in range(feed.count))
    return dict(writer.case(n, drawn) for n, drawn in enumerate(draw_cases(streams.reference, feed)))


def _write_settings(old: Suite, draft: Path, keys: Mapping[str, Any]) -> None:
    settings = with_keys(old.settings_file, keys)
    if not (old.settings_file.exists() and old.settings_file.read_bytes() == settings):
        if old.settings_file.is_symlink():
            raise InputError(f"{old.settings_file} is a link, and recording must change it; make it a file")
        (draft / old.settings_file.name).write_bytes(settings)


def _requested_keys(request: Request, selection: Selection, shapes: Mapping[str, Any]) -> dict[str, Any]:
    keys = {
        "inputs": [*selection.inputs] if request.pins else [],
        "outputs": [*request.outputs],
        "dims": {name: [*bounds] for name, bounds in (request.sizing.dims or {}).items()},
        "state": request.sizing.state,
        "shapes": shapes,
    }
    return {key: value for key, value in keys.items() if value}


def _values(values: Values, selection: Selection) -> Values:
    if values.are_sequences is None:
        return replace(values, are_sequences=bool(selection.updates or values.steps))
    if values.steps and not values.are_sequences:
        raise InputError("--steps is the length of a sequence, so it cannot go with --no-sequence; drop one")
    return values


def _opened(alternatives: list[Feed], shapes: OpenShapes, selection: Selection) -> list[Feed]:
    return [replace(feed, open_shapes=shapes) for feed in alternatives] if selection.dims else alternatives


def _sequence_keys(old: Suite, cases: Sequence[str], are_sequences: bool) -> dict[str, Any]:
    """Says in suite.toml which cases are sequences. The user's own stay what they were."""
    ours = {*cases, *(old.record.cases if old.record else ())}
    theirs = [name for name in case_names(old.folder) if name not in ours]
    kept = [name for name in theirs if any(is_named(name, pattern) for pattern in old.settings.sequences)]
    if are_sequences:
        return {"format_version": SUITE_VERSION, "sequences": True if kept == theirs else [*cases, *kept]}
    return {"sequences": kept or False} if old.settings.sequences else {}


def _lengths(lengths: Sequence[int]) -> Iterator[str]:
    if lengths:
        ends = " to ".join(map(str, dict.fromkeys((min(lengths), max(lengths)))))
        yield f"each case is a sequence of {ends} step(s), and the shapes are those of its first"


def _pins(request: Request, before: Record | None, selection: Selection) -> dict[str, Shape]:
    """The input shapes: the last recording's, unless shapes or files are given, or the model no longer takes them."""
    if before and not (request.pins or request.values.files):
        with suppress(InputError):
            slots_of(selection, before.pins)
            return {name: shape for name, shape in before.pins.items() if name in selection.inputs}
    numbers: dict[str, Any] = {name: shape for name, shape in request.pins.items() if str not in map(type, shape or ())}
    return {selection.model.full_name(name): (*shape,) for name, shape in numbers.items() if shape is not None}


def _write_tolerances(draft: Path, derivation: Derivation, warn: Callable[[str], None]) -> tuple[RecordedOutput, ...]:
    derived = list(derivation.tolerances())
    for name, short in {table.name: short for table, short in derived if short}.items():
        warn(_in_cases(short, _UNSTABLE.format(name)))
    tables = tuple(table for table, _ in derived)
    (draft / TOLERANCES).write_bytes(encode_tolerances(tables))
    return tables


def _in_cases(cases: Sequence[str], problem: str) -> str:
    return f"in {len(cases)} case(s), first in {cases[0]}, {problem}"


def _warnings(reference: Reference, inputs: Sequence[Array], outputs: Sequence[Array], refusal: str) -> Iterator[str]:
    if refusal:
        yield f"crosskern cannot generate code for this suite, so only a runtime can be verified with it: {refusal}"
    if reference.is_emulated:
        yield f"the expected values come from an emulation ({reference.title}), not from hardware"
    for name in check_repeats(reference, inputs, outputs):
        yield f"output {name!r} differs a little from one run to the next, and its tolerance may allow for that"


def _layers(
    selection: Selection, reference: Reference, inputs: Sequence[Array], warn: Callable[[str], None]
) -> dict[str, str]:
    wanted = layer_files.layer_tensors(selection)
    if inner := [name for name in wanted if name not in selection.outputs]:
        with suppress(GeneratedCodeError):
            reference.run(inputs, inner[:1])  # a runtime that shows no layer says so once
    names = layer_files.obtainable(wanted, lambda part: reference.run(inputs, part))
    if lacking := [name for name in wanted if name not in names]:
        warn(f"{reference.title} gives no array for {len(lacking)} layer(s), such as {lacking[0]!r}; they have no file")
    return layer_files.file_names(names)


def _origin(feed: Feed, name: str) -> str:
    if not (given := feed.given.get(name)):
        return feed.origin(name, 0)
    slot = next(slot for slot in feed.slots if slot.name == name)
    origin = Path(given[0].origin).name
    if len(given) > 1:
        origin += f" and {len(given) - 1} more"
    if any(value.is_picture for value in given):
        origin += f" ({pictures.describe(slot, feed.preparation)})"
    return origin
