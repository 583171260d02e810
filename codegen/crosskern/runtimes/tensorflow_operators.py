"""Lists the TensorFlow operators that a model may run: those that touch only the memory of this process."""

from typing import Any

import tensorflow

# By the module that TensorFlow generates for each, `gen_<family>_ops`. Among those left out are the families that call
# Python, read and write files, make datasets and summaries, or talk to other machines.
_FAMILIES = {
    *("array", "audio", "batch", "bitwise", "boosted_trees", "composite_tensor", "control_flow", "count", "ctc"),
    *("data_flow", "functional", "image", "linalg", "list", "logging", "lookup", "manip", "map", "math", "nn"),
    *("optional", "parsing", "ragged_array", "ragged_conversion", "ragged_math", "random", "resource_variable", "rnn"),
    *("set", "sparse", "special_math", "spectral", "state", "stateful_random", "stateless_random"),
    *("string", "training", "uniform_quant"),
}
_MODULES = {
    *(f"tensorflow.python.ops.gen_{family}_ops" for family in _FAMILIES),
    "tensorflow.python.ops.gen_stateless_random_ops_v2",
    "tensorflow.python.ops.linalg.sparse.gen_sparse_csr_matrix_ops",
}
# The members of those families that do reach outside.
_EXCEPTIONS = {
    *("Abort", "ImmutableConst", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2"),
    *("RecordInput", "RemoteCall"),
}
_FUSED = {"_FusedBatchNormEx", "_FusedConv2D", "_FusedDepthwiseConv2dNative", "_FusedMatMul"}  # from its optimiser
_LOGS = (b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")


def is_contained(node: Any) -> bool:
    """Whether a NodeDef touches only this process's memory. An operator that TensorFlow lacks does not count."""
    if node.op == "PrintV2":
        return "output_stream" not in node.attr or node.attr["output_stream"].s in _LOGS
    module = getattr(getattr(tensorflow.raw_ops, node.op, None), "__module__", "")
    return node.op in _FUSED or (module in _MODULES and node.op not in _EXCEPTIONS)
