"""A Keras model as a TensorFlow function, loaded by the generation of Keras that wrote it."""

import importlib
import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import tensorflow

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.importers.keras.catalogue import is_built_in
from crosskern.importers.keras.files import load
from crosskern.importers.keras.wiring import tensor_name
from crosskern.ir.traversal import postorder
from crosskern.runners.runtimes.base import RuntimeRequest
from crosskern.scratch import Scratch

_HOLDS_CODE = ("Lambda", "__lambda__", "function", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")


def keras_function(request: RuntimeRequest) -> Callable[..., Any]:
    if not (saved := load(request.model)):
        raise InputError("it is not a Keras model")
    if code := next(_code(saved.config), None):
        raise InputError(f"it has a {code}, and code that comes with a model is never run")
    package = "tf_keras" if saved.major == 2 else "keras"
    if not find_spec(package):
        version = f"~={tensorflow.__version__.rpartition('.')[0]}.0" * (saved.major == 2)
        raise EnvironmentFailure(f"it needs the package {package}; run: pip install --no-deps '{package}{version}'")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    keras = importlib.import_module(package)
    with Scratch() as folder:  # Keras knows its formats by their extensions, in lower case only
        (link := folder / f"model{request.model.suffix.lower()}").symlink_to(request.model.resolve())
        model = keras.models.load_model(str(link), compile=False)
    tensors, inputs = _tensors(model), [x.name for x in request.inputs]
    if inner := [name for name in (*inputs, *request.outputs) if name not in tensors]:
        raise InputError(f"Keras does not give {inner[0]!r}, which lies inside a nested model")
    part = keras.Model([tensors[name] for name in inputs], [tensors[name] for name in request.outputs])
    function = tensorflow.function(lambda *xs: tensorflow.nest.flatten(part(list(xs), training=False)), autograph=False)
    return function.get_concrete_function(*(tensorflow.TensorSpec(x.shape, x.dtype) for x in request.inputs))  # type: ignore[no-any-return]


def _code(value: Any) -> Iterator[str]:
    """The objects that loading would run or import. Nothing that was compiled is loaded."""
    if isinstance(value, dict):
        if "class_name" in value and (value["class_name"] in _HOLDS_CODE or not is_built_in(value)):
            yield value["class_name"]
        value = [item for key, item in value.items() if key != "compile_config"]
    for item in value if isinstance(value, list) else ():
        yield from _code(item)


def _tensors(model: Any) -> dict[str, Any]:
    """By the importer's names. Keras has no public way to the calls of a layer."""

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
