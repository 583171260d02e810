"""A model as a data set sees it, and the running of blocks of samples on a target."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from crosskern.boards.choice import open_place
from crosskern.compiler import compile_graph
from crosskern.errors import CrosskernError, GeneratedCodeError, InputError, RejectedInput, Stage
from crosskern.importers import Binder, Selection
from crosskern.inputs.dataset import Block, Dataset, packed
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import FLOAT64, Array, Shape
from crosskern.ir.graph import Graph
from crosskern.network import Built, build_project
from crosskern.options import Options
from crosskern.runners.base import tensor_infos
from crosskern.runners.channel import Program, RunTimeout, retried
from crosskern.runners.dims import Dims
from crosskern.runners.stacked import StackRunner
from crosskern.runtimes.child import RuntimeRunner, input_infos
from crosskern.runtimes.registry import RuntimeTarget
from crosskern.targets import Target
from crosskern.verification.run_options import RunOptions
from crosskern.verification.trial import toolchain

_MAX_BUILDS = 8
_PACE = 0.1  # seconds for one exchange with a runner, which keeps the progress bar and the timeout true


@dataclass(frozen=True)
class Output:
    """The output that is scored, for the first sample."""

    name: str
    shape: Shape
    is_integer: bool  # and not quantised

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return self.size > 1 and self.size == max(self.shape)

    def __str__(self) -> str:
        return f"{self.name!r} {list(self.shape)}"


class Subject:
    """It converts the model once for each shape of inputs, however many targets run it."""

    def __init__(self, selection: Selection, slots: Sequence[Slot], dataset: Dataset) -> None:
        self.selection, self.slots, self.dataset = selection, slots, dataset
        self._binder, self._graphs = Binder(selection), dict[Hashable, Graph]()

    @property
    def is_converted(self) -> bool:
        return bool(self._graphs)

    def graph(self, arrays: Sequence[Array]) -> Graph:
        if not (graph := self._graphs.get(self._binder.key(arrays))):
            self._check_builds(len(self._graphs) + 1)
            graph = self._binder.convert(arrays)
            self._graphs[self._binder.key(arrays)] = graph
        return graph

    def check_shapes(self) -> None:
        """Refuses arrays of too many shapes, before any is built. A picture's shape is known only once it is read."""
        columns, axes = self.dataset.columns, self._binder.open_axes
        for n, column in enumerate(columns):
            fixed = {tuple(e for a, e in enumerate(x) if (n, a) not in axes) for x in column.shapes if x is not None}
            self._check_builds(len(fixed))

    @staticmethod
    def _check_builds(count: int) -> None:
        if count > _MAX_BUILDS:
            raise InputError(
                f"the samples have more than {_MAX_BUILDS} shapes, and each needs a build; leave a dimension open "
                "with --dim, or have pictures resized to one shape with --input"
            )

    def describe(self, runtime: RuntimeTarget | None, options: RunOptions) -> Output:
        """Describes the first output. Only a model that crosskern cannot convert is run for that, on `runtime`."""
        stacks = self.dataset.inputs(self.dataset.first, self.slots)
        arrays, name = [stack[0] for stack in packed(stacks, self.slots)], self.selection.outputs[0]
        try:
            graph = self.graph(arrays)
        except InputError:
            if not runtime:
                raise
            with closing(
                RuntimeRunner(runtime, self.selection, input_infos(self.selection, arrays), options.timeout)
            ) as r:
                shape, dtype = (first := r.run(*arrays)[0]).shape, first.dtype
        else:
            _, call = Dims(tensor_infos(graph.inputs), tensor_infos(graph.outputs)).fitted(arrays, graph.bound)
            shape, dtype = call.room[0], graph.outputs[0].node.dtype
        if arrays[0].size > stacks[0].size:
            if shape[:1] != arrays[0].shape[:1]:
                raise InputError(f"{self.selection.model.path} takes a batch, but its output {name!r} has none")
            shape = (1, *shape[1:])
        if not math.prod(shape):
            raise InputError(f"the output {name!r} is empty; choose another with --output")
        return Output(name, tuple(map(int, shape)), dtype.kind in "biu" and not self._quantisation[0])

    def real(self, outputs: Array) -> Array:
        scale, zero_point = self._quantisation
        return (outputs.astype(FLOAT64) - zero_point) * scale if scale else outputs.astype(FLOAT64)

    @property
    def _quantisation(self) -> tuple[float, int]:
        declared = self.selection.model.declared.get(self.selection.outputs[0])
        return (declared.scale, declared.zero_point) if declared else (0.0, 0)


class Session:
    """A subject on a target. A runner, and so a board, is held from the first block until `close`."""

    def __init__(self, subject: Subject, target: Target | RuntimeTarget, options: RunOptions) -> None:
        self._subject, self._target, self._options = subject, target, options
        self._place = open_place(options.board_choice)
        self._builds: dict[Graph, Built] = {}
        self._runner: StackRunner | RuntimeRunner | None = None
        self._loaded: object = None
        self._count = 1  # runs in the next exchange
        self.stage: Stage = "import"
        self.facts: dict[str, Any] = {"board": options.board_choice.name} if options.board_choice else {}

    def run(self, block: Block, stacks: Sequence[Array], advance: Callable[[int], None]) -> Array:
        """Returns the samples' first outputs as real values. `stacks` is the block in the types of the inputs."""
        runs = packed(stacks, self._subject.slots)
        batch, done, parts = runs[0][0].size // stacks[0][0].size, 0, list[Array]()
        while done < len(runs[0]):
            parts += retried(partial(self._run_some, [x[done:] for x in runs], block.start + done * batch, batch))
            before, done = done, sum(map(len, parts))
            advance(min(done * batch, len(block)) - before * batch)
        if len({part.shape[1:] for part in parts}) > 1:
            name = self._subject.selection.outputs[0]
            raise InputError(f"the shape of the output {name!r} depends on the values; choose another with --output")
        return self._subject.real(np.concatenate(parts).reshape(done * batch, -1)[: len(block)])

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

    def _run_some(self, runs: Sequence[Array], sample: int, batch: int) -> list[Array]:
        """Does as many of the runs as take a moment. The first is for the sample with this number."""
        runner, started = self._started([x[0] for x in runs]), time.monotonic()
        if isinstance(runner, RuntimeRunner):
            return [self._run_one(runs, n, sample + n * batch) for n in range(min(len(runs[0]), 8))]
        if (count := min(self._count, len(runs[0]), runner.most_at_once(runs))) == 1:
            parts = [self._run_one(runs, 0, sample)]
        else:
            try:
                parts = [runner.run_stacked([x[:count] for x in runs])]
            except CrosskernError as error:
                self.close()
                if not isinstance(error, GeneratedCodeError):
                    raise
                parts = [self._run_one(runs, n, sample + n * batch) for n in range(count)]  # which names the sample
                if not isinstance(error, RunTimeout):
                    raise  # a crash that does not come again is still one
        each = (time.monotonic() - started) / count
        self._count = max(min(int(min(_PACE, self._options.timeout / 4) / each), 4 * self._count), 1)
        return parts

    def _run_one(self, runs: Sequence[Array], n: int, sample: int) -> Array:
        runner = self._started(arrays := [x[n] for x in runs])
        try:
            runner.reset()
            return runner.run(*arrays)[0][np.newaxis]
        except CrosskernError as error:
            self.close()
            if isinstance(error, GeneratedCodeError | RejectedInput):
                error.args = (f"{self._subject.dataset.name(sample)}: {error}",)
            raise

    def _started(self, arrays: Sequence[Array]) -> StackRunner | RuntimeRunner:
        if isinstance(self._target, RuntimeTarget):
            return self._runtime(self._target, arrays)
        self.stage = "import"
        graph = self._subject.graph(arrays)
        if not isinstance(self._runner, StackRunner) or self._loaded is not graph:
            self.close()  # nobody should wait for a board while this builds
            built, self.stage = self._built(self._target, graph), "run"
            channel = self._place.open(Program(built.target, built.products.runner), self._options.timeout)
            self._runner = StackRunner(channel, tensor_infos(graph.inputs), tensor_infos(graph.outputs), graph.bound)
            self._loaded, level = graph, self._runner.level() if built.target.levels else ""
            self.facts |= {"board": self._place.board, "emulated": self._place.is_emulated, "level": level}
        self.stage = "run"
        return self._runner

    def _built(self, target: Target, graph: Graph) -> Built:
        if graph not in self._builds:
            self.stage = "run"
            self._place.check(target)
            self.stage = "generate"
            project = compile_graph(graph, [target], Options(**self._options.switches))
            self.stage, self.facts["toolchain"] = "build", toolchain(target)
            self._builds[graph] = build_project(graph, project)
        return self._builds[graph]

    def _runtime(self, target: RuntimeTarget, arrays: Sequence[Array]) -> RuntimeRunner:
        selection, shapes = self._subject.selection, [x.shape for x in arrays]
        if not isinstance(self._runner, RuntimeRunner):
            self.stage = "build"
            self._runner = RuntimeRunner(target, selection, input_infos(selection, arrays), self._options.timeout)
            self.facts |= {"toolchain": self._runner.title, "emulated": self._runner.is_emulated}
        elif shapes != self._loaded:
            self._runner.load(selection, input_infos(selection, arrays))
        self._loaded, self.stage = shapes, "run"
        return self._runner
