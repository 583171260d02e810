"""Model files to graphs: `read_model`, then `select` the part to keep, then `convert` it."""

from crosskern.importers.binding import Binder, bind
from crosskern.importers.convert import convert, load_graph, try_convert
from crosskern.importers.formats import read_model
from crosskern.importers.model import Model
from crosskern.importers.selection import Inputs, Selection, select

__all__ = [
    "Binder",
    "Inputs",
    "Model",
    "Selection",
    "bind",
    "convert",
    "load_graph",
    "read_model",
    "select",
    "try_convert",
]
