"""Plug-ins with custom operators, and ONNX models that use them."""

import textwrap

import onnx

from crosskern.importers import convert, read_model, select
from crosskern.options import FIXED
from crosskern.plugins import read_plugin
from tests.support.models import ROOT

EXAMPLE = ROOT / "examples/custom_operators"


def write_plugin(folder, text, **c_files):
    """The text starts at line 3. Each keyword is the stem of a C file."""
    for stem, code in c_files.items():
        (folder / f"{stem}.c").write_text(code)
    (path := folder / "ops.py").write_text(f"import numpy as np\nimport crosskern\n{textwrap.dedent(text).lstrip()}")
    return path


def write_model(folder, graph):
    """From ONNX's text form of a graph, whose custom domain is `my`."""
    folder.mkdir(exist_ok=True)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 19, "my" : 1]> test {graph}')
    onnx.save(model, path := folder / "model.onnx")
    return path


def graph_of(model, plugin, pins=None, **dims):
    return convert(select(read_model(model, read_plugin(plugin)), sizing=FIXED.overridden({"dims": dims})), pins or {})
