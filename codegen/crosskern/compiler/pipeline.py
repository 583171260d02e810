"""The compiler's stages in order: import, optimise, lower and emit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from crosskern.emit import Project, check_name, emit_project, join_levels
from crosskern.importers import Inputs, bind, convert, read_model, select
from crosskern.ir.graph import Graph
from crosskern.lowering import Plan, lower
from crosskern.options.sizing import FIXED, Sizing
from crosskern.options.switches import DEFAULTS, Options
from crosskern.passes import optimise
from crosskern.plugins import Plugin
from crosskern.targets import Target


def compile_model(
    path: Path,
    targets: Sequence[Target],
    options: Options,
    name: str,
    inputs: Inputs,
    outputs: Sequence[str],
    bindings: Mapping[str, ArrayLike],
    sizing: Sizing = FIXED,
    plugin: Plugin | None = None,
) -> tuple[Graph, Project]:
    """Compiles a model file, with its input shapes pinned, its outputs chosen and some inputs bound to values."""
    selection = bind(select(read_model(path, plugin), inputs, outputs, sizing), bindings)
    graph = convert(selection, inputs)
    return graph, compile_graph(graph, targets, options, name)


def compile_graph(graph: Graph, targets: Sequence[Target], options: Options = DEFAULTS, name: str = "model") -> Project:
    """Compiles a graph into one project for all the targets. The same arguments always give the same bytes.

    The default name does not depend on the model's file, so that a copy of a model finds its build in the cache.
    """
    check_name(name)
    optimised = optimise(graph, options)
    plans = [_plan(optimised, target, options) for target in targets]
    return emit_project(name, optimised, plans, options)


def _plan(graph: Graph, target: Target, options: Options) -> Plan:
    if target.levels:
        return join_levels(target, [lower(graph, level, options) for level in target.levels])
    return lower(graph, target, options)
