"""Graph rewrites that know no target."""

from crosskern.ir.graph import Graph
from crosskern.passes.constants import fold_constants, merge_duplicates
from crosskern.passes.fusion import fuse_elementwise
from crosskern.passes.layout import settle_layout
from crosskern.passes.options import DEFAULTS, Options
from crosskern.passes.scales import fold_scales

__all__ = ["DEFAULTS", "Options", "optimise"]

_PASSES = (
    fold_constants,
    settle_layout,
    fold_constants,
    fold_scales,
    fold_constants,
    merge_duplicates,
    fuse_elementwise,
)


def optimise(graph: Graph, options: Options = DEFAULTS) -> Graph:
    for run in _PASSES:
        graph = run(graph)
    return graph
