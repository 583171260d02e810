"""Records a suite: runs a model on its own runtime, and stores the inputs, outputs and tolerances."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.arrays import TensorInfo, encode_array, storable
from crosskern.errors import GeneratedCodeError, InputError
from crosskern.importers import Inputs, Selection, bind, read_model
from crosskern.inputs import pictures, ranges
from crosskern.inputs.feed import Feed, Values, feeds
from crosskern.inputs.slots import sample_shapes, slots_of
from crosskern.ir.dtypes import Array, Shape
from crosskern.options.sizing import FIXED, Sizing
from crosskern.plugins import Plugin
from crosskern.recording.derivation import Derivation
from crosskern.recording.destination import (
    back_up_user_files,
    check_case_names,
    check_inputs_are_kept,
    open_destination,
    place_model,
)
from crosskern.recording.reference import Drawn, Reference, check_repeats, choose_feed, draw_cases, infos, run_case
from crosskern.recording.settings_edit import with_keys
from crosskern.runtimes.registry import RuntimeTarget, reference_for
from crosskern.suites import layer_files
from crosskern.suites.model import select_model
from crosskern.suites.record_file import FORMAT_VERSION, RECORD, Record
from crosskern.suites.staging import staged
from crosskern.suites.suite import read_suite
from crosskern.suites.ties import TIES, encode_ties
from crosskern.suites.tolerance_file import TOLERANCES, RecordedOutput, encode_tolerances
from crosskern.system.files import digest
from crosskern.verification.audit import audit_suite
from crosskern.version import __version__

_SATURATING = {"softmax", "sigmoid", "logistic", "argmax"}
_PASS_THROUGH = ranges.MOVES | {"quantize", "dequantize", "quantizelinear", "dequantizelinear"}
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
    chosen = {"inputs": [*request.pins] or old.settings.inputs, "outputs": [*request.outputs] or old.settings.outputs}
    named = {name: [*shape] for name, shape in request.pins.items() if shape and str in map(type, shape)}
    wanted = old.settings.model_copy(update={**chosen, "shapes": old.settings.shapes | named})
    selection = select_model(replace(old, settings=wanted), model, request.sizing)
    selection = bind(selection, request.bound)
    target = request.runtime or reference_for(model.path)
    pins = _pins(request, old.record, selection)
    is_sampled = bool(selection.dims) and not request.values.files
    open_shapes = cache(partial(sample_shapes, selection, {**request.pins, **pins}) if is_sampled else lambda _: {})
    candidates, refusal = feeds(selection, slots_of(selection, pins | open_shapes(0)), request.values)
    with closing(Reference(target, selection, request.timeout)) as reference, staged(request.folder) as draft:
        old = open_destination(request.folder, model.path)  # now that nobody else is writing it
        feed = replace(choose_feed(candidates, reference), open_shapes=open_shapes)
        check_inputs_are_kept(old, feed.given, feed.recipes)
        check_case_names(old, (f"case{n}" for n in range(feed.count)))
        placed, first = place_model(model.path, old, draft), feed.case(0)
        results = run_case(reference, feed, 0, first)
        warnings = [*_warnings(reference, first, results, refusal)]
        with closing(Reference(target, selection, request.timeout)) as inner:
            derivation = Derivation(selection, inner)
            cases = _write_cases(draft, selection, draw_cases(reference, feed), derivation, warnings.append)
        tolerances = _write_tolerances(draft, derivation, warnings.append)
        layers = _layers(selection, reference, first, warnings.append) if request.with_layers else {}
        for n, (case, digests) in enumerate(cases.items() if layers else ()):
            inputs = [np.load(draft / case / f"input_{k}.npy") for k in range(len(first))]
            digests |= _write_layers(draft / case, layers, run_case(reference, feed, n, inputs, [*layers.values()]))
        listed = {"inputs": [*selection.inputs] if request.pins else [], "outputs": [*request.outputs]}
        dims = {name: [*bounds] for name, bounds in (request.sizing.dims or {}).items()}
        keys = {"model": placed.path, **listed, "dims": dims, "state": request.sizing.state, "shapes": named}
        settings = with_keys(old.settings_file, {key: value for key, value in keys.items() if value})
        if not (old.settings_file.exists() and old.settings_file.read_bytes() == settings):
            if old.settings_file.is_symlink():
                raise InputError(f"{old.settings_file} is a link, and recording must change it; make it a file")
            (draft / old.settings_file.name).write_bytes(settings)
        made = Record(
            format_version=FORMAT_VERSION,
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
    return Recording(made, *tensors, tolerances, len(layers), feed.notes, tuple(warnings), weak, _advice(selection))


def _pins(request: Request, before: Record | None, selection: Selection) -> dict[str, Shape]:
    """The input shapes: the last recording's, unless shapes or files are given, or the model no longer takes them."""
    if before and not (request.pins or request.values.files):
        with suppress(InputError):
            slots_of(selection, before.pins)
            return {name: shape for name, shape in before.pins.items() if name in selection.inputs}
    numbers: dict[str, Any] = {name: shape for name, shape in request.pins.items() if str not in map(type, shape or ())}
    return {selection.model.full_name(name): (*shape,) for name, shape in numbers.items() if shape is not None}


def _write_cases(
    draft: Path, selection: Selection, drawing: Iterable[Drawn], derivation: Derivation, warn: Callable[[str], None]
) -> dict[str, dict[str, str]]:
    """Writes the cases, and returns the checksums of each one's files."""
    cases, problems = {}, defaultdict[str, list[str]](list)
    for n, drawn in enumerate(drawing):
        outputs, ties = derivation.add(case := f"case{n}", drawn)
        arrays = {f"input_{k}.npy": x for k, x in enumerate(drawn.inputs)}
        arrays |= {f"output_{k}.npy": y for k, y in enumerate(outputs)}
        cases[case] = _write(draft / case, arrays)
        if ties:
            (draft / case / TIES).write_bytes(encode_ties(ties))
            cases[case][TIES] = digest(draft / case / TIES)
        for name, y in zip(selection.outputs, outputs, strict=True):
            if not np.isfinite(y).all():
                problems[f"output {name!r} expects NaN or infinity, which tests little; check the inputs"].append(case)
    for problem, where in problems.items():
        warn(_in_cases(where, problem))
    return cases


def _write_tolerances(draft: Path, derivation: Derivation, warn: Callable[[str], None]) -> tuple[RecordedOutput, ...]:
    derived = list(derivation.tolerances())
    for name, short in {table.name: short for table, short in derived if short}.items():
        warn(_in_cases(short, _UNSTABLE.format(name)))
    tables = tuple(table for table, _ in derived)
    (draft / TOLERANCES).write_bytes(encode_tolerances(tables))
    return tables


def _in_cases(cases: Sequence[str], problem: str) -> str:
    return f"in {len(cases)} case(s), first in {cases[0]}, {problem}"


def _write_layers(folder: Path, names: dict[str, str], values: Sequence[Array]) -> dict[str, str]:
    digests = _write(folder, {f"layers/{name}": value for name, value in zip(names, values, strict=True)})
    (folder / layer_files.NAMES).write_bytes(layer_files.encode_names(names))
    return digests | {layer_files.NAMES: digest(folder / layer_files.NAMES)}


def _write(folder: Path, arrays: Mapping[str, Array]) -> dict[str, str]:
    for name, array in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode_array(storable(array)))
    return {name: digest(folder / name) for name in arrays}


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


def _advice(selection: Selection) -> str:
    model, logits = selection.model, []
    for name in selection.outputs:
        layer = model.producers.get(name)
        while layer and layer.inputs and ranges.plain_op(layer) in _PASS_THROUGH:
            layer = model.producers.get(layer.inputs[0])
        if layer and ranges.plain_op(layer) in _SATURATING and layer.inputs[0] not in selection.outputs:
            logits.append(layer.inputs[0])
    if not logits:
        return "Give real inputs as files, change --range, or add an earlier tensor with --output."
    flags = " ".join(f"--output {shlex.quote(name)}" for name in dict.fromkeys([*selection.outputs, *logits]))
    return f"A final softmax, sigmoid or argmax hides errors. To check what comes before it too, record with: {flags}"
