"""TOSA graphs written by hand, and Arm's reference model."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import missing

_FILES = {"REF_MODEL": "tosa_reference_model", "FLATC": "flatc", "SCHEMA": "tosa.fbs"}
_TYPES = {"bool": "BOOL", "float16": "FP16", "float32": "FP32", "int64": "INT48"}


@pytest.fixture(scope="module", autouse=True)
def _arms_tools():
    try:
        import tosa_tools.conformance.model_files  # noqa: F401
    except ImportError:
        missing("tosa-tools is missing; run `make setup`")


def arm_file(kind):
    """The package's own file. Its commands are Python scripts, which take longer to start than these take to run."""
    return Path(find_spec("tosa_tools").submodule_search_locations[0], "bin", _FILES[kind])


def run_reference(folder):
    """Writes the test's outputs, and gives them."""
    command = [arm_file("REF_MODEL"), "--test_desc", folder / "desc.json"]
    subprocess.run(command, check=True, timeout=60, stdin=subprocess.DEVNULL, capture_output=True)
    return [np.load(folder / name) for name in json.loads((folder / "desc.json").read_text())["ofm_file"]]


def tensor(name, like, is_stored=False, **fields):
    kind = _TYPES.get(like.dtype.name, like.dtype.name.upper())
    return {"name": name, "shape": like.shape, "type": kind, "data": list(like.tobytes()) * is_stored, **fields}


def operator(op, kind, inputs, outputs, **attributes):
    """`kind` is the name of its table of attributes, less that word."""
    names = {"inputs": inputs.split(), "outputs": outputs.split()}
    return {"op": op, "attribute_type": f"{kind}Attribute", "attribute": attributes, **names}


def block(operators, inputs, outputs, constants=None, inner=(), name="main"):
    """`inputs`, `outputs` and `constants` have arrays by name, and `inner` has further tensors."""
    constants = constants or {}
    tensors = [tensor(key, x, key in constants) for key, x in (inputs | outputs | constants).items()]
    operators = [*(operator("CONST", "Const", "", key) for key in constants), *operators]
    ends = {"inputs": list(inputs), "outputs": list(outputs)}
    return {"name": name, "operators": operators, "tensors": [*tensors, *inner], "shapes": [], **ends}


def save_tosa(path, *blocks, version=(1, 0, 0)):
    """Through the schema's own compiler."""
    path.parent.mkdir(parents=True, exist_ok=True)
    graph = {
        "version": dict(zip(("_major", "_minor", "_patch"), version, strict=True)),
        "regions": [{"name": one["name"], "blocks": [one]} for one in blocks],
    }
    (text := path.with_suffix(".json")).write_text(json.dumps(graph))
    subprocess.run([arm_file("FLATC"), "-b", "-o", path.parent, arm_file("SCHEMA"), text], check=True, timeout=60)
    text.unlink()
    return path


def save_test(folder, inputs, *blocks, **fields):
    """A test's folder, with no expected outputs yet."""
    save_tosa(folder / "test.tosa", *blocks)
    for name, array in inputs.items():
        np.save(folder / f"{name}.npy", array)
    outputs = blocks[0]["outputs"]
    description = {
        "tosa_file": "test.tosa",
        "ifm_name": list(inputs),
        "ifm_file": [f"{name}.npy" for name in inputs],
        "ofm_name": outputs,
        "ofm_file": [f"ref-{name}.npy" for name in outputs],
        "expected_failure": False,
    }
    (folder / "desc.json").write_text(json.dumps(description | fields))
    return folder
