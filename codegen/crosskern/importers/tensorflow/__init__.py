"""The reader of TensorFlow's frozen GraphDefs and SavedModels."""

from pathlib import Path

from crosskern.importers.model import Model
from crosskern.importers.protobuf import parse
from crosskern.importers.tensorflow.functions import Library
from crosskern.importers.tensorflow.graph import read_graph
from crosskern.importers.tensorflow.layers import CONVERTERS
from crosskern.importers.tensorflow.saved_model import read_saved_model
from crosskern.importers.tensorflow.schema import GraphDef

__all__ = ["CONVERTERS", "OPERATORS", "read"]

# With those that call functions, and that make up loops and variables.
OPERATORS = {
    *Library(GraphDef().library).converters,
    *("Enter", "Exit", "LoopCond", "NextIteration", "VarHandleOp", "Variable", "VariableV2"),
}


def read(path: Path) -> Model | None:
    """Reads a frozen GraphDef, or the saved_model.pb of a SavedModel."""
    proto = parse(GraphDef, path.read_bytes())
    return read_graph(path, proto) if proto and proto.node else read_saved_model(path)
