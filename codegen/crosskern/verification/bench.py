"""Times generated code beside the model's own runtime: one thread, one core, taking turns."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.arrays import TensorInfo, as_inputs
from crosskern.build.host import runs_natively
from crosskern.errors import CrosskernError, InputError
from crosskern.importers import Binder, Inputs, bind, convert, read_model, select
from crosskern.ir.dtypes import Array
from crosskern.network import Built, build
from crosskern.passes import DEFAULTS
from crosskern.runners.base import Runner, tensor_infos
from crosskern.runners.boards.inventory import BoardChoice, open_place
from crosskern.runners.channel import Place, retried
from crosskern.runners.runtimes.base import Runtime, RuntimeRequest
from crosskern.runners.runtimes.host import load_runtime
from crosskern.runners.runtimes.registry import fastest_for, reference_for
from crosskern.targets import Target
from crosskern.verification.compare import Comparison, compare
from crosskern.verification.generated import select_model
from crosskern.verification.suite import read_suite
from crosskern.verification.tolerances import Overrides, tolerances

_TURN = 0.02  # seconds: long enough to warm the caches, short enough that both sides see the same machine
_MIN_TURNS = 5


@dataclass(frozen=True)
class Benchmark:
    model: str
    target: str
    seconds: list[float]  # for a run, the median of each turn
    peer: str  # or why there is none
    peer_seconds: list[float] | None = None
    agreement: tuple[Comparison, ...] = ()  # our outputs against those of the format's own runtime


def bench(
    path: Path,
    target: Target,
    pins: Inputs,
    duration: float,
    board: BoardChoice | None = None,
    bound: Mapping[str, Any] | None = None,
) -> Benchmark:
    """`path` is a model, which gets seeded random inputs, or a suite, whose first case is used."""
    if not (board or runs_natively(target)):
        raise _emulated(target, "here")
    arrays, options = None, DEFAULTS
    if path.is_dir():
        suite = read_suite(path)
        selection, options = select_model(suite), suite.settings.options()
        if suite.cases:
            arrays = suite.inputs(suite.cases[0], selection.inputs)
    else:
        selection = select(read_model(path), pins)
    selection = bind(selection, bound or {})
    graph = Binder(selection).convert(arrays) if arrays else convert(selection, pins)
    built, model, inputs = build(graph, target, options), selection.model.path, tensor_infos(graph.inputs)
    arrays = arrays or [graph.bound.get(n, x) for n, x in enumerate(_random_inputs(inputs))]
    arrays = [np.array(x) for x in as_inputs(inputs, arrays, graph.bound)]
    request = RuntimeRequest(model=model, inputs=inputs, outputs=selection.outputs, options={})
    if board:
        place, agreement = open_place(board), tuple[Comparison, ...]()
        actual, seconds = retried(partial(_time_on_board, built, place, arrays, duration))
        with suppress(CrosskernError):
            agreement = _agreement(actual, load_runtime(reference_for(model), request), arrays)
        return Benchmark(str(path), f"{target.name} on {place.board}", seconds, "none on a board", None, agreement)
    with built.load() as ours, _pinned():
        try:  # the fastest is no judge: XNNPACK's integers are not the reference's
            peer, judge = (load_runtime(choose(model), request) for choose in (fastest_for, reference_for))
        except CrosskernError as error:
            return Benchmark(str(path), target.name, _take_turns([ours], arrays, duration)[0], f"none: {error}")
        agreement = _agreement(ours.run(*arrays), judge, arrays)
        seconds, peer_seconds = _take_turns([ours, peer], arrays, duration)
        return Benchmark(str(path), target.name, seconds, peer.title, peer_seconds, agreement)


def _emulated(target: Target, where: str) -> InputError:
    return InputError(f"{target.name} would be emulated {where}, and emulated times say nothing; choose another")


def _agreement(actual: Sequence[Array], judge: Runtime, inputs: Sequence[Array]) -> tuple[Comparison, ...]:
    expected, names = map(np.asarray, judge.run(*inputs)), judge.request.outputs
    rules = tolerances([array.dtype for array in actual], [], [None] * len(actual), Overrides())
    return tuple(compare(*each) for each in zip(actual, expected, rules, names, strict=True))


def _time_on_board(
    built: Built, place: Place, arrays: Sequence[Array], duration: float
) -> tuple[list[Array], list[float]]:
    """The outputs, and each turn's median by the board's own clock."""
    with built.start(place=place) as runner:
        if place.is_emulated:
            raise _emulated(built.target, f"on {place.board}")
        outputs, medians = runner.run(*arrays), list[float]()
        repeats, end = math.ceil(_TURN / max(runner.time(1)[0], 1e-6)), time.perf_counter() + duration
        while len(medians) < _MIN_TURNS or time.perf_counter() < end:
            medians.append(float(np.median(runner.time(repeats))))
    return outputs, medians


def _random_inputs(inputs: Sequence[TensorInfo]) -> list[Array]:
    random = np.random.default_rng(0)
    # Integers are 0 or 1, which are valid as indices and as masks.
    return [(random.random(x.shape) * (1 if x.dtype.kind == "f" else 2)).astype(x.dtype) for x in inputs]


@contextmanager
def _pinned() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _take_turns(runners: Sequence[Runner | Runtime], arrays: Sequence[Array], duration: float) -> list[list[float]]:
    turns: list[list[float]] = [[] for _ in runners]
    end = time.perf_counter() + duration
    while len(turns[0]) < _MIN_TURNS or time.perf_counter() < end:
        for runner, medians in zip(runners, turns, strict=True):
            runner.run(*arrays)
            clock = [time.perf_counter()]
            while clock[-1] < clock[0] + _TURN:
                runner.run(*arrays)
                clock.append(time.perf_counter())
            medians.append(float(np.median(np.diff(clock))))
    return turns
