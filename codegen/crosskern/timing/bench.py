"""Times generated code against the model's own runtime, alternating between them on the same cores."""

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
from crosskern.boards.choice import BoardChoice, open_place
from crosskern.build.host import runs_natively
from crosskern.compare import Comparison, compare
from crosskern.compare.overrides import Overrides, tolerances
from crosskern.errors import CrosskernError, InputError
from crosskern.importers import Binder, Inputs, bind, convert, read_model, select
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph
from crosskern.network import Built, build
from crosskern.options import Given, Options
from crosskern.runners.base import Runner, tensor_infos
from crosskern.runners.channel import Place, retried
from crosskern.runtimes.base import Runtime, RuntimeRequest
from crosskern.runtimes.host import load_runtime
from crosskern.runtimes.registry import fastest_for, reference_for
from crosskern.suites.fitting import fit_and_warn
from crosskern.suites.model import select_model
from crosskern.suites.suite import read_suite
from crosskern.targets import Target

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


@dataclass(frozen=True)
class Subject:
    graph: Graph
    options: Options
    arrays: list[Array]
    request: RuntimeRequest  # for a peer


def load_subject(path: Path, pins: Inputs, bound: Mapping[str, Any], switches: Given | None = None) -> Subject:
    """Loads a model with seeded random inputs, or a suite with the inputs of its first case."""
    arrays, options = None, Options(**switches or {})
    if path.is_dir():
        suite = read_suite(path)
        selection, options = select_model(suite), suite.settings.options(switches)
        if suite.cases:
            arrays = fit_and_warn(selection, suite.inputs(suite.cases[0], selection.inputs))
    else:
        selection = select(read_model(path), pins)
    selection = bind(selection, bound)
    graph = Binder(selection).convert(arrays) if arrays else convert(selection, pins)
    inputs = tensor_infos(graph.inputs)
    arrays = arrays or [graph.bound.get(n, x) for n, x in enumerate(_random_inputs(inputs))]
    request = RuntimeRequest(model=selection.model.path, inputs=inputs, outputs=selection.outputs, options={})
    return Subject(graph, options, [np.array(x) for x in as_inputs(inputs, arrays, graph.bound)], request)


def refuse_emulated(targets: Sequence[Target]) -> None:
    if emulated := [target for target in targets if not runs_natively(target)]:
        raise _emulation_error(emulated[0], "here")


def bench(path: Path, subject: Subject, target: Target, duration: float, board: BoardChoice | None) -> Benchmark:
    built, arrays, threads = build(subject.graph, target, subject.options), subject.arrays, subject.options.threads
    name = f"{target.name}, {threads} threads" if threads > 1 else target.name
    if board:
        place, checks = open_place(board), tuple[Comparison, ...]()
        actual, seconds = retried(partial(_time_on_board, built, place, arrays, duration))
        with suppress(CrosskernError):
            checks = agreement(actual, subject)
        return Benchmark(str(path), f"{name} on {place.board}", seconds, "none on a board", None, checks)
    with built.load() as ours:
        try:
            peers = load_peers(subject, threads)
            checks = agreement(ours.run(*arrays), subject)
        except CrosskernError as error:
            return Benchmark(str(path), name, take_turns([(ours, threads)], arrays, duration)[0], f"none: {error}")
        seconds, *theirs = take_turns([(ours, threads), *((peer, threads) for peer in peers)], arrays, duration)
    peer_seconds, peer = min(zip(theirs, peers, strict=True), key=lambda pair: np.median(pair[0]))
    title = f"{peer.title}, one thread" if threads > 1 and "threads" not in peer.request.options else peer.title
    return Benchmark(str(path), name, seconds, title, peer_seconds, checks)


def load_peers(subject: Subject, threads: int) -> list[Runtime]:
    """Loads each runtime that may be the fastest for the model's format, and that accepts the model."""
    peers, errors = [], []
    for peer in fastest_for(subject.request.model, threads):
        try:
            with _pinned(threads):  # its threads keep the cores that they start with
                peers.append(load_runtime(peer, subject.request))
        except CrosskernError as error:
            errors.append(error)
    if not peers:
        raise errors[0]
    return peers


def _emulation_error(target: Target, where: str) -> InputError:
    return InputError(f"{target.name} would be emulated {where}, and emulated times say nothing; choose another")


def agreement(actual: Sequence[Array], subject: Subject) -> tuple[Comparison, ...]:
    """Compares outputs with the format's reference runtime. The fastest will not do: XNNPACK's integers differ."""
    try:
        judge = load_runtime(reference_for(subject.request.model), subject.request)
    except InputError:  # it lacks an operator that a peer may have
        judge = load_peers(subject, 1)[0]
    expected, names = map(np.asarray, judge.run(*subject.arrays)), judge.request.outputs
    rules = tolerances([array.dtype for array in actual], [], [None] * len(actual), Overrides())
    return tuple(compare(*each) for each in zip(actual, expected, rules, names, strict=True))


def _time_on_board(
    built: Built, place: Place, arrays: Sequence[Array], duration: float
) -> tuple[list[Array], list[float]]:
    """Returns the outputs, and the median time of each turn by the board's own clock."""
    with built.start(place=place) as runner:
        if place.is_emulated:
            raise _emulation_error(built.target, f"on {place.board}")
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
def _pinned(count: int) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def take_turns(
    runners: Sequence[tuple[Runner | Runtime, int]], arrays: Sequence[Array], duration: float
) -> list[list[float]]:
    """Times the runners in turns, each pinned to its number of cores. Returns each one's median for every turn."""
    turns: list[list[float]] = [[] for _ in runners]
    end = time.perf_counter() + duration
    while len(turns[0]) < _MIN_TURNS or time.perf_counter() < end:
        for (runner, cores), medians in zip(runners, turns, strict=True):
            with _pinned(cores):
                runner.run(*arrays)
                clock = [time.perf_counter()]
                while clock[-1] < clock[0] + _TURN:
                    runner.run(*arrays)
                    clock.append(time.perf_counter())
            medians.append(float(np.median(np.diff(clock))))
    return turns
