"""Times each step of a build, here or on a board."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.boards.choice import open_place
from crosskern.build.host import check_timeable
from crosskern.compiler import compile_graph
from crosskern.errors import InputError, RejectedInput
from crosskern.importers import Binder, Inputs, Selection, bind, read_model, select
from crosskern.inputs.feed import Values, feeds
from crosskern.inputs.slots import sample_shapes, slots_of
from crosskern.ir.dtypes import Array
from crosskern.ir.evaluate import evaluate
from crosskern.lowering.plan import Plan, Step
from crosskern.network import Built, build_project, require_one_level
from crosskern.runners.base import tensor_infos
from crosskern.runners.channel import Place, retried
from crosskern.runners.dims import inputs_for
from crosskern.suites.fitting import fit_and_warn
from crosskern.suites.settings import Settings
from crosskern.suites.suite import read_suite
from crosskern.targets import INSTRUCTION_NANOSECONDS, Target
from crosskern.timing.profile import Profile, StepProfile, Timing
from crosskern.timing.steps import StepTimer, Work
from crosskern.verification.run_options import RunOptions

_ROUNDS, _EMULATED_ROUNDS = (3, 20), (1, 3)  # to warm up and to measure


@dataclass(frozen=True)
class Request:
    path: Path  # a model, which gets seeded inputs, or a suite
    target: Target
    options: RunOptions
    pins: Inputs = field(default_factory=dict)
    outputs: Sequence[str] = ()
    bound: Mapping[str, Any] = field(default_factory=dict)
    case: str | None = None  # None is the first
    warmup: int | None = None
    repeats: int | None = None
    trace_id: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)


def profile(request: Request) -> Profile:
    require_one_level(request.target)
    check_timeable(request.target)
    selection, arrays, origins, settings = (_from_suite if request.path.is_dir() else _from_model)(request)
    graph = Binder(selection).convert(arrays, request.pins)
    arrays = inputs_for(graph, arrays)
    inputs = [info._replace(shape=x.shape) for info, x in zip(tensor_infos(graph.inputs), arrays, strict=True)]
    project = compile_graph(graph, [request.target], settings.options(request.options.switches))
    built, place = build_project(graph, project), open_place(request.options.board_choice)
    plan = project.plans[0]
    warmup, nanoseconds, work = retried(partial(_measure, built, plan, place, arrays, request))
    *steps, whole = map(Timing.of, nanoseconds.T * 1e-9)
    is_counted = request.target.counts_instructions
    *counts, total = (int(n) // INSTRUCTION_NANOSECONDS if is_counted else None for n in nanoseconds[-1])
    return Profile(
        model=str(request.path),
        target=request.target.name,
        board=place.board,
        is_emulated=place.is_emulated,
        inputs=tuple(f"{tensor}: {origin}" for tensor, origin in zip(inputs, origins, strict=True)),
        warmup=warmup,
        repeats=len(nanoseconds),
        steps=tuple(_step(*row, len(nanoseconds)) for row in zip(plan.steps, work, steps, counts, strict=True)),
        whole=whole,
        instructions=total,
        sizes=built.sizes,
        trace_id=request.trace_id or uuid.uuid4().hex,
        metadata=dict(request.metadata),
    )


_Subject = tuple[Selection, list[Array], list[str], Settings]  # with where each input is from


def _from_model(request: Request) -> _Subject:
    if request.case is not None:
        raise InputError(f"--case is for a suite, which {request.path} is not")
    model = read_model(request.path, request.options.plugin_source)
    selection = bind(select(model, request.pins, request.outputs, request.options.sizing), request.bound)
    candidates, refusal = feeds(selection, slots_of(selection, sample_shapes(selection, request.pins)), Values())
    if refusal:
        raise InputError(refusal)
    alternatives = next(candidates)
    feed = next((feed for feed in alternatives[:-1] if _passes_checks(selection, feed.case(0))), alternatives[-1])
    hint = "; the shape is dynamic, and --input pins it"
    origins = [feed.origin(x.name, 0) + (hint if x.is_open else "") for x in feed.slots]
    return selection, feed.case(0), origins, Settings()


def _passes_checks(selection: Selection, arrays: Sequence[Array]) -> bool:
    try:
        evaluate(replace(Binder(selection).convert(arrays), outputs=()), arrays)
    except InputError as error:  # any other is from a C function that NumPy cannot compute
        return not isinstance(error, RejectedInput)
    return True


def _from_suite(request: Request) -> _Subject:
    if request.pins or request.outputs or request.bound:
        raise InputError(
            "--input, --output and --bind are for a model; a suite has them in its suite.toml and its cases"
        )
    suite = read_suite(request.path)
    if not (case := next((case for case in suite.cases if request.case in (None, case.path.name)), None)):
        first = f"; its first is {suite.cases[0].path.name}" if suite.cases else ""
        raise InputError(f"{request.path} has no case {request.case or 'to run'}{first}")
    selection = request.options.select(suite)
    arrays = fit_and_warn(selection, suite.inputs(case, selection.inputs))
    return selection, arrays, [case.path.name] * len(selection.inputs), suite.settings


def _measure(
    built: Built, plan: Plan, place: Place, arrays: Sequence[Array], request: Request
) -> tuple[int, Array, list[Work]]:
    """Returns the warm-up rounds, a row of nanoseconds for each repeat (every step, then the whole), and the work."""
    with built.start(request.options.timeout, place) as runner:
        warmup, repeats = _EMULATED_ROUNDS if place.is_emulated else _ROUNDS
        if plan.target.is_microcontroller:  # its counts are exact, and its clock nearly so
            warmup, repeats = 0, 1
        warmup = warmup if request.warmup is None else request.warmup
        timer = StepTimer(runner, plan, arrays)
        rounds = np.array([timer.round() for _ in range(warmup + (request.repeats or repeats))][warmup:])
    if plan.target.is_microcontroller and not rounds.any():
        raise InputError(f"the port of {plan.target.name} has no timer; define crosskern_port_start_timer and its pair")
    return warmup, rounds, timer.work


def _step(step: Step, work: Work, time: Timing, instructions: int | None, rounds: int) -> StepProfile:
    return StepProfile(
        sources=step.sources,
        kernel=step.name,
        unit=step.unit.unit,
        dtype=step.dtype.name,
        shape=work.shape,
        multiply_accumulates=work.multiply_accumulates,
        read_bytes=work.read_bytes,
        written_bytes=work.written_bytes,
        time=time,
        instructions=instructions,
        calls=rounds * work.calls,
        rounds=rounds,
    )
