"""Builds generated code through the cache, and starts or loads the result."""

from dataclasses import dataclass

from crosskern.build import host
from crosskern.build.cache import cached_build
from crosskern.build.cmake import Products
from crosskern.build.sizes import Sizes
from crosskern.compiler import compile_graph
from crosskern.emit import Offload, Project, offload
from crosskern.emit.footprint import shortage, stored_bytes
from crosskern.errors import TooLarge
from crosskern.ir.graph import Graph
from crosskern.options.running import DEFAULT_TIMEOUT
from crosskern.options.switches import DEFAULTS, Options
from crosskern.runners.base import Runner, tensor_infos
from crosskern.runners.channel import Place, Program
from crosskern.runners.library import LibraryRunner
from crosskern.runners.local import Local
from crosskern.runners.process import ProcessRunner
from crosskern.targets import Target


@dataclass(frozen=True)
class Built:
    """A graph that has been built for a target.

    It leaves the plan with its `Project`: a plan holds the packed weights, and a suite may keep many builds.
    """

    graph: Graph
    target: Target
    products: Products
    offload: Offload | None
    sizes: Sizes

    def start(self, timeout: float = DEFAULT_TIMEOUT, place: Place | None = None) -> ProcessRunner:
        """Starts it in a process of its own, by default on this machine."""
        channel = (place or Local()).open(Program(self.target, self.products.runner), timeout)
        return ProcessRunner(
            channel, tensor_infos(self.graph.inputs), tensor_infos(self.graph.outputs), self.graph.bound
        )

    def load(self) -> LibraryRunner:
        """Loads its shared library into this process."""
        tensors = tensor_infos(self.graph.inputs), tensor_infos(self.graph.outputs)
        return LibraryRunner(self.products.shared_library, self.products.name, *tensors, self.graph.bound)

    def open(self) -> Runner:
        """Loads it if this machine runs it natively, and starts it under an emulator otherwise."""
        return (
            self.load() if self.products.shared_library.exists() and host.runs_natively(self.target) else self.start()
        )


def build(graph: Graph, target: Target, options: Options = DEFAULTS) -> Built:
    return build_project(graph, compile_graph(graph, [target], options))


def build_project(graph: Graph, project: Project) -> Built:
    """Builds a project that was compiled from the graph for one target."""
    (plan,) = project.plans
    _require_room(shortage(graph, plan))
    products = cached_build(project.name, project.files, plan.target)
    code, stack = products.measured
    _require_room(shortage(graph, plan, code, stack or 0))
    sizes = Sizes(code, stored_bytes(plan), plan.arena_size, plan.state_size, stack)
    return Built(graph, plan.target, products, offload(plan), sizes)


def _require_room(lack: str) -> None:
    if lack:
        raise TooLarge(f"{lack}; use a smaller model, or describe a larger board and its port in a --target-file")
