"""Loads a Keras model as a TensorFlow function, with the major version of Keras that wrote it."""

import importlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import tensorflow

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.importers.keras.files import load
from crosskern.importers.keras.wiring import tensor_name
from crosskern.importers.limits import Zip
from crosskern.ir.traversal import postorder
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.keras_config import checked_config
from crosskern.runtimes.keras_repairs import loadable, restore_masks
from crosskern.system.scratch import Scratch


def keras_function(request: RuntimeRequest) -> Callable[..., Any]:
    if not (saved := load(request.model)):
        raise InputError("it is not a Keras model")
    package = "tf_keras" if (is_old := saved.version[0] == 2) else "keras"
    if not find_spec(package):
        version = f"~={tensorflow.__version__.rpartition('.')[0]}.0" if is_old else ""
        raise EnvironmentFailure(f"it needs the package {package}; run: pip install --no-deps '{package}{version}'")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    keras = importlib.import_module(package)
    config = checked_config(loadable(saved.config, saved.version, keras), keras)
    with Scratch() as folder:
        model = keras.models.load_model(str(_copy(request.model, config, saved.is_archive, folder)), compile=False)
    restore_masks(model, saved.version, keras)
    for layer in () if is_old else model._flatten_layers():
        # Once traced, it would turn integers into floats first, and so not round as it does in a direct call.
        if isinstance(layer, keras.layers.Resizing) and layer._inbound_nodes and "int" in layer.input.dtype:
            layer.dtype_policy = layer.input.dtype
    tensors, inputs = _tensors(model), [x.name for x in request.inputs]
    if inner := [name for name in (*inputs, *request.outputs) if name not in tensors]:
        raise InputError(f"Keras does not give {inner[0]!r}, which lies inside a nested model")
    # The model's own outputs decide the order in which a shared stateful layer is called.
    is_stateful = any(getattr(layer, "stateful", False) for layer in model._flatten_layers())
    leading = model.outputs if is_stateful and {x._keras_history[0].name for x in model.inputs} == set(inputs) else []
    part = keras.Model([tensors[name] for name in inputs], [*leading, *(tensors[name] for name in request.outputs)])

    def run(*xs: Any) -> Any:
        return tensorflow.nest.flatten(part(list(xs), training=False))[len(leading) :]

    function = tensorflow.function(run, autograph=False)
    return function.get_concrete_function(*(tensorflow.TensorSpec(x.shape, x.dtype) for x in request.inputs))  # type: ignore[no-any-return]


def _copy(source: Path, config: Any, is_archive: bool, folder: Path) -> Path:
    """Copies the model with the checked configuration, so that Keras cannot find another in the file."""
    if not is_archive:
        with h5py.File(path := shutil.copyfile(source, folder / "model.h5"), "r+", locking=False) as file:
            file.attrs["model_config"] = json.dumps(config)
        return path
    with Zip(source) as old, zipfile.ZipFile(path := folder / "model.keras", "w") as new:
        new.writestr("config.json", json.dumps(config))
        for name in dict.fromkeys(old.namelist()):
            if re.fullmatch(r"metadata\.json|model\.weights\.h5|assets(/\w[\w.-]*)+", name):
                new.writestr(name, old.read(name))
    return path


def _tensors(model: Any) -> dict[str, Any]:
    """Maps the importer's names to the model's tensors. Keras has no public access to a layer's calls."""

    def call_of(tensor: Any) -> Any:
        layer, number, _ = tensor._keras_history
        return layer._inbound_nodes[number]

    calls = set(postorder(map(call_of, model.outputs), lambda call: call.parent_nodes))
    return {
        tensor_name(layer.name, number, output): tensor
        for layer in {getattr(call, "operation", None) or call.layer for call in calls}
        for number, call in enumerate(filter(calls.__contains__, layer._inbound_nodes))
        for output, tensor in enumerate(tensorflow.nest.flatten(call.outputs))
    }
