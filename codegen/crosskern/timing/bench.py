"""Times generated code against the fastest installed runtime for the model, in alternating turns on the same cores."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.arrays import TensorInfo
from crosskern.boards.choice import BoardChoice, open_place
from crosskern.build.host import check_runnable, check_timeable, runs_natively
from crosskern.compare import Comparison, compare
from crosskern.compare.overrides import Overrides, tolerances
from crosskern.errors import CrosskernError, InputError
from crosskern.importers import Binder, Inputs, Selection, bind, convert, read_model, select
from crosskern.inputs.slots import sample_shapes
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph
from crosskern.ir.sizes import is_open
from crosskern.network import Built
from crosskern.options import Given, Options
from crosskern.options.sizing import FIXED, Sizing
from crosskern.plugins import Plugin
from crosskern.runners.base import tensor_infos
from crosskern.runners.channel import Place, retried
from crosskern.runners.dims import inputs_for
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.registry import RuntimeTarget, peers_for
from crosskern.sensitivity import chance
from crosskern.suites.fitting import fit_and_warn
from crosskern.suites.model import select_model
from crosskern.suites.suite import read_suite
from crosskern.targets import Target
from crosskern.timing.peers import Peer, PeerFault, reference_outputs
from crosskern.timing.turns import MIN_TURNS, TURN, take_turns, time_turn

_CONTENDER = 1.5  # a peer is timed in full if a short trial puts it within this factor of the fastest


@dataclass(frozen=True)
class Benchmark:
    model: str
    target: str
    seconds: list[float]  # for a run, the median of each turn
    peer: str  # the fastest one's title, or that there is none
    peer_seconds: list[float] | None = None
    agreement: tuple[Comparison, ...] = ()  # our outputs against those of the format's own runtime
    unchecked: str = ""  # why there is no `agreement`
    passed_over: tuple[PeerFault, ...] = ()
    peer_target: RuntimeTarget | None = None


@dataclass(frozen=True)
class Subject:
    graph: Graph
    options: Options
    arrays: list[Array]
    selection: Selection

    @property
    def request(self) -> RuntimeRequest:
        pairs = zip(tensor_infos(self.graph.inputs), self.arrays, strict=True)
        model, inputs = self.selection.model.path, tuple(info._replace(shape=x.shape) for info, x in pairs)
        return RuntimeRequest(model=model, inputs=inputs, outputs=self.selection.outputs, options={})


def load_subject(
    path: Path,
    pins: Inputs,
    bound: Mapping[str, Any],
    switches: Given | None = None,
    sizing: Sizing = FIXED,
    plugin: Plugin | None = None,
) -> Subject:
    """Loads a model with seeded random inputs, or a suite with the inputs of its first case."""
    arrays, options = None, Options(**switches or {})
    if path.is_dir():
        suite = read_suite(path)
        selection, options = select_model(suite, sizing=sizing, plugin=plugin), suite.settings.options(switches)
        if suite.cases:
            arrays = fit_and_warn(selection, suite.inputs(suite.cases[0], selection.inputs))
    else:
        selection = select(read_model(path, plugin), pins, (), sizing)
    if selection.state:
        raise InputError(f"{path} has a [state], which other runtimes do not keep; time it with `crosskern profile`")
    selection = bind(selection, bound)
    graph = Binder(selection).convert(arrays) if arrays else convert(selection, pins)
    if not arrays:
        shapes = sample_shapes(selection, pins)
        inputs = [
            x._replace(shape=shapes.get(x.name, x.shape) if is_open(*x.shape) else x.shape)
            for x in tensor_infos(graph.inputs)
        ]
        arrays = [graph.bound.get(n, x) for n, x in enumerate(_random_inputs(inputs))]
    return Subject(graph, options, [np.array(x) for x in inputs_for(graph, arrays)], selection)


def refuse_emulated(targets: Sequence[Target]) -> None:
    """Refuses a target that this machine does not run natively."""
    for target in targets:
        check_runnable(target)
        check_timeable(target)
        if not (runs_natively(target) or (target.custom and target.custom.serial)):
            raise _emulation_error(target, "here")


def bench(path: Path, subject: Subject, built: Built, duration: float, board: BoardChoice | None = None) -> Benchmark:
    """Checks a build's outputs and times it: beside its peers, or alone on a board."""
    arrays, threads = subject.arrays, subject.options.threads
    name = f"{built.target.name}, {threads} threads" if threads > 1 else built.target.name
    if board or built.target.is_microcontroller:
        place = open_place(board)
        actual, seconds = retried(partial(_time_on_board, built, place, arrays, duration))
        expected, unchecked = _expected(subject)
        checks = _compared(actual, expected, subject)
        return Benchmark(str(path), f"{name} on {place.board}", seconds, "none on a board", None, checks, unchecked)
    with built.load() as ours, ExitStack() as stack:
        peers = [
            stack.enter_context(closing(Peer(target, subject.selection, arrays, threads)))
            for target in peers_for(subject.selection.model.path, threads)
        ]
        expected, unchecked = _expected(subject, peers)
        checks = _compared(ours.run(*arrays), expected, subject)
        for peer in peers:
            peer.check(expected)
        timed = _contenders(peers)
        our_turn = partial(time_turn, ours, arrays, threads)
        seconds, *theirs = take_turns([our_turn, *(peer.time_turn for peer in timed)], duration)
    faults = tuple(peer.fault for peer in peers if peer.fault)
    alone = Benchmark(str(path), name, seconds, "none: each was passed over", None, checks, unchecked, faults)
    if not (finishers := [(peer, turns) for peer, turns in zip(timed, theirs, strict=True) if not peer.fault]):
        return alone
    fastest, peer_seconds = min(finishers, key=lambda pair: np.median(pair[1]))
    return replace(alone, peer=fastest.title, peer_seconds=peer_seconds, peer_target=fastest.target)


def _expected(subject: Subject, peers: Sequence[Peer] = ()) -> tuple[list[Array], str]:
    """Returns the reference's outputs; or none, and the reason."""
    if drawn := chance.spreads(subject.graph, subject.arrays, {x.name: x.node for x in subject.graph.outputs}):
        return [], f"random numbers change {next(iter(drawn))!r}. {chance.ADVICE}"
    try:
        return reference_outputs(subject.selection, subject.arrays, peers), ""
    except CrosskernError as error:
        return [], str(error)


def _contenders(peers: Sequence[Peer]) -> list[Peer]:
    """Drops the peers that are clearly slower than another, so that they take no time from the measurement."""
    working = [peer for peer in peers if not peer.fault]
    if len(working) < 2:
        return working
    times = np.median(take_turns([peer.time_turn for peer in working], 0), axis=1)
    fastest = min((seconds for peer, seconds in zip(working, times, strict=True) if not peer.fault), default=0)
    return [peer for peer, seconds in zip(working, times, strict=True) if seconds <= _CONTENDER * fastest]


def _emulation_error(target: Target, where: str) -> InputError:
    return InputError(f"{target.name} would be emulated {where}, and emulated times say nothing; choose another")


def agreement(actual: Sequence[Array], subject: Subject) -> tuple[Comparison, ...]:
    """Compares outputs with the format's reference runtime. The fastest will not do: XNNPACK's integers differ."""
    return _compared(actual, reference_outputs(subject.selection, subject.arrays), subject)


def _compared(actual: Sequence[Array], expected: Sequence[Array], subject: Subject) -> tuple[Comparison, ...]:
    if not expected:
        return ()
    rules = tolerances([array.dtype for array in actual], [], [None] * len(actual), Overrides())
    return tuple(compare(*each) for each in zip(actual, expected, rules, subject.selection.outputs, strict=True))


def _time_on_board(
    built: Built, place: Place, arrays: Sequence[Array], duration: float
) -> tuple[list[Array], list[float]]:
    """Returns the outputs, and the median time of each turn by the board's own clock."""
    with built.start(place=place) as runner:
        if place.is_emulated:
            raise _emulation_error(built.target, f"on {place.board}")
        outputs, medians = runner.run(*arrays), list[float]()
        repeats, end = math.ceil(TURN / max(runner.time(1)[0], 1e-6)), time.perf_counter() + duration
        while len(medians) < MIN_TURNS or time.perf_counter() < end:
            medians.append(float(np.median(runner.time(repeats))))
    return outputs, medians


def _random_inputs(inputs: Sequence[TensorInfo]) -> list[Array]:
    random = np.random.default_rng(0)
    # Integers are 0 or 1, which are valid as indices and as masks.
    return [(random.random(x.shape) * (1 if x.dtype.kind == "f" else 2)).astype(x.dtype) for x in inputs]
