"""Graph rewrites that know no target."""

from crosskern.ir.graph import Graph
from crosskern.options.switches import DEFAULTS, Options
from crosskern.passes.carriers import use_carriers
from crosskern.passes.constants import fold_constants, merge_duplicates
from crosskern.passes.dynamic import sum_dynamic_codes
from crosskern.passes.fusion import fuse_elementwise
from crosskern.passes.integers import keep_integers, merge_offsets
from crosskern.passes.layout import settle_layout
from crosskern.passes.loops import drop_unread_rows
from crosskern.passes.narrow_weights import keep_narrow
from crosskern.passes.one_hot import look_up_rows
from crosskern.passes.scales import fold_scales
from crosskern.passes.tables import use_tables
from crosskern.passes.thresholds import skip_to_thresholds


def optimise(graph: Graph, options: Options = DEFAULTS) -> Graph:
    graph = use_carriers(drop_unread_rows(graph))
    graph = sum_dynamic_codes(graph) if options.fuse_qdq else graph
    graph = fold_constants(keep_narrow(keep_integers(graph, options)))  # later, the weights would be plain floats
    graph = fold_constants(settle_layout(look_up_rows(graph)))
    graph = fold_constants(merge_offsets(fold_scales(graph)))
    graph = fuse_elementwise(use_tables(merge_duplicates(graph)))
    return fold_constants(skip_to_thresholds(graph)) if options.threshold_skipping else graph
