"""From a model to something that runs: generate, build through the cache, and start or load."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from crosskern import importers
from crosskern.boards.choice import BoardChoice
from crosskern.build import host
from crosskern.build.cache import cached_build
from crosskern.build.cmake import Products
from crosskern.build.sizes import Sizes, read_sizes
from crosskern.emit import Offload, generate, offload
from crosskern.emit.project import MANIFEST
from crosskern.errors import InputError
from crosskern.importers import Inputs, Selection, convert, read_model, select
from crosskern.ir.graph import Graph
from crosskern.options.switches import DEFAULTS, Options, switches_among
from crosskern.runners.base import Runner, tensor_infos
from crosskern.runners.channel import Place, Program
from crosskern.runners.library import LibraryRunner
from crosskern.runners.local import Local
from crosskern.runners.process import ProcessRunner
from crosskern.runtimes.child import RuntimeRunner
from crosskern.runtimes.registry import RunnerOptions, RuntimeTarget, choose_runtimes, runtimes
from crosskern.targets import DEFAULT_TIMEOUT, TARGETS, Target

Network = Runner  # what `compile` returns, under its public name

BUILD_NAME = "model"  # whatever the file is called, so that a copy of a model finds its build


@dataclass(frozen=True)
class Built:
    graph: Graph
    target: Target
    products: Products
    offload: Offload | None
    sizes: Sizes

    def start(self, timeout: float = DEFAULT_TIMEOUT, place: Place | None = None) -> ProcessRunner:
        """In a process of its own, by default on this machine."""
        channel = (place or Local()).open(Program(self.target, self.products.runner), timeout)
        return ProcessRunner(
            channel, tensor_infos(self.graph.inputs), tensor_infos(self.graph.outputs), self.graph.bound
        )

    def load(self) -> LibraryRunner:
        tensors = tensor_infos(self.graph.inputs), tensor_infos(self.graph.outputs)
        return LibraryRunner(self.products.shared_library, BUILD_NAME, *tensors, self.graph.bound)

    def open(self) -> Network:
        """In this process where that can be."""
        return self.load() if host.runs_natively(self.target) else self.start()


def project_files(graph: Graph, target: Target, options: Options) -> dict[str, bytes]:
    return generate(graph, BUILD_NAME, [target], options).files


def build_files(graph: Graph, target: Target, files: dict[str, bytes]) -> Built:
    products = cached_build(BUILD_NAME, files, target)
    sizes = read_sizes(products, files[MANIFEST], target.name)
    return Built(graph, target, products, offload(files, target.name), sizes)


def build(graph: Graph, target: Target, options: Options = DEFAULTS) -> Built:
    return build_files(graph, target, project_files(graph, target, options))


def start_runtime(
    target: RuntimeTarget, selection: Selection, pins: Inputs, timeout: float = DEFAULT_TIMEOUT
) -> RuntimeRunner:
    """The model's layers need not be ones that we support."""
    bare = convert(replace(selection, layers=(), outputs=()), pins)
    return RuntimeRunner(target, selection, tensor_infos(bare.inputs), timeout, bare.bound)


def choose_targets(
    names: Sequence[str] | None, board: BoardChoice | None, options: RunnerOptions
) -> list[Target | RuntimeTarget]:
    """What -t names, in its order. `all` is only the generated targets."""
    names = ["native"] if names is None else names
    foreign = choose_runtimes(names, options)
    if board and foreign:
        raise InputError(f"{next(iter(foreign))} runs on this machine, not on a board; leave --board out")
    if unknown := [name for name in names if name not in (*foreign, *TARGETS, "native", "all")]:
        choices = ", ".join(("native", "all", *TARGETS, *runtimes()))
        raise InputError(f"there is no target {unknown[0]!r}; choose from {choices}")
    resolve = board.targets if board else host.resolve_targets
    chosen = [one for name in names for one in ([foreign[name]] if name in foreign else resolve([name]))]
    return list(dict.fromkeys(chosen or resolve([])))


def one_target(
    name: str, board: BoardChoice | None = None, options: RunnerOptions | None = None
) -> Target | RuntimeTarget:
    if name == "all":
        raise InputError("this takes one target, not all")
    return choose_targets([name], board, options or {})[0]


@contextmanager
def selected(
    model: str | os.PathLike[str] | Any,
    inputs: Inputs,
    outputs: Iterable[str] | None,
    bind: Mapping[str, ArrayLike] | None,
) -> Iterator[Selection]:
    """What the arguments of `compile` come to. The model's file may last only as long as the context."""
    with ExitStack() as files:
        if not isinstance(model, str | os.PathLike):
            from crosskern.importers.torch.saving import saved

            model = files.enter_context(saved(model))
        selection = select(read_model(Path(model)), inputs, [outputs] if isinstance(outputs, str) else outputs or ())
        yield importers.bind(selection, bind or {})


def compile(
    model: str | os.PathLike[str] | Any,
    target: str = "native",
    *,
    inputs: Mapping[str, Sequence[int] | None] | None = None,
    outputs: Iterable[str] | None = None,
    bind: Mapping[str, ArrayLike] | None = None,
    hard_quantize: bool = True,
    threshold_skipping: bool = True,
    fuse_qdq: bool = True,
    winograd: bool = True,
    optimize: str = "speed",
    threads: int = 1,
    runner_options: RunnerOptions | None = None,
) -> Network:
    """Build a model and load it into this process; a target of another kind runs under qemu instead.

    The model is a path or a `torch.export.ExportedProgram`. The target may be another runtime, such as
    `onnxruntime`, which gets a child process.

    `inputs` pins dynamic shapes. It and `outputs` may name tensors inside the graph, which cuts it there. `run`
    takes the model's own inputs in the model's order, and then the cut ones in the order given.

    `bind` fixes inputs that decide a shape. `run` then takes them with those values, or does without them all.
    """
    options = switches_among(locals()).over()
    chosen, pins = one_target(target, None, runner_options), inputs or {}
    with ExitStack() as files:
        selection = files.enter_context(selected(model, pins, outputs, bind))
        if isinstance(chosen, RuntimeTarget):
            runtime = start_runtime(chosen, selection, pins)
            weakref.finalize(runtime, files.pop_all().close)  # it reads the file again at each reset
            return runtime
    return build(convert(selection, pins), chosen, options).open()
