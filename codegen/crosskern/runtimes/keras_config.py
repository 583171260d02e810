"""Restricts the configuration of a Keras model to Keras's own layers and their parts.

Keras looks up whatever class or function a configuration names, and some of those run code or open files.
"""

import sys
from collections.abc import Collection
from typing import Any

import tensorflow
from tensorflow.python.util.tf_export import get_symbol_from_name

from crosskern.errors import InputError
from crosskern.importers.keras.catalogue import is_built_in
from crosskern.runtimes.tensorflow_operators import is_contained

_PLAIN_VALUES = {
    *("__bytes__", "__ellipsis__", "__keras_tensor__", "__numpy__", "__slice__", "__tensor__", "__tuple__"),
    "TensorShape",
}
# The packages, in the sources of either Keras, whose classes describe a network.
_PACKAGES = {
    *("activations", "applications", "constraints", "dtype_policies", "engine", "initializers", "layers", "legacy"),
    *("mixed_precision", "models", "ops", "quantizers", "regularizers"),
}
# The modules in those packages whose layers hold code, and the layers that call whatever method they name.
_HOLD_CODE = {"cell_wrappers", "experimental", "lambda_layer", "legacy_cell_wrappers"}
_CALL_METHODS = {"ClassMethod", "InstanceMethod", "InstanceProperty"}
# The modules of tensorflow.python.ops whose functions only compute. Keras 2 records calls of them between layers.
_COMPUTING = {
    *("array_ops", "array_ops_stack", "bincount_ops", "check_ops", "clip_ops", "embedding_ops", "image_ops_impl"),
    *("linalg", "linalg_ops", "manip_ops", "math_ops", "nn_impl", "nn_ops", "random_ops", "signal", "sort_ops"),
    *("special_math_ops", "stateless_random_ops", "tensor_getitem_override", "ctc_ops", "histogram_ops"),
    *(f"gen_{family}_ops" for family in ("array", "bitwise", "image", "linalg", "manip", "math", "nn", "spectral")),
}
_OTHER_COMPUTING = {
    "tensorflow.python.framework.tensor_conversion",
    *(f"tf_keras.src.{module}" for module in ("activations", "backend", "losses")),
}


def checked_config(config: Any, keras: Any) -> Any:
    """Copies a configuration without its training settings, at any depth. Refuses objects that are not Keras's own."""
    return _checked(config, _classes(keras))


def _checked(value: Any, classes: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_checked(item, classes) for item in value]
    if not isinstance(value, dict):
        return value
    if "class_name" in value and (fault := _fault(value, classes)):
        raise InputError(f"it has a {fault}, and code that comes with a model is never run")
    if isinstance(value.get("vocabulary"), str):
        raise InputError(f"it would read the file {value['vocabulary']!r}; give the layer its vocabulary as a list")
    return {key: _checked(item, classes) for key, item in value.items() if key != "compile_config"}


def _fault(described: Any, classes: Collection[str]) -> str:
    """Returns the object's name if it may not be built, and otherwise an empty string."""
    name, config = str(described["class_name"]), described.get("config")
    if name in _PLAIN_VALUES:
        return ""
    # Keras 2 looks for the registered name where it does not find the class.
    registered = str(described.get("registered_name") or name).rpartition(">")[2]
    if name not in classes or not is_built_in(described):
        return name
    if registered not in classes:
        return registered
    if "function" in (config or ()) and not _only_computes(config["function"]):
        return f"{name} that calls {config['function']}"
    if "node_def" in (config or ()) and not _is_plain_node(config["node_def"]):
        return f"{name} that runs {config['node_def']['op']}"
    return ""


def _classes(keras: Any) -> set[str]:
    """The names and aliases of the classes that may be built."""
    prefix, allowed = f"{keras.__name__}.src.", set[type]()
    for name, module in list(sys.modules.items()):
        parts = name.removeprefix(prefix).split(".")
        if name.startswith(prefix) and parts[0] in _PACKAGES and _HOLD_CODE.isdisjoint(parts):
            own = (x for x in vars(module).values() if isinstance(x, type) and x.__module__ == name)
            allowed |= {cls for cls in own if hasattr(cls, "from_config") and cls.__name__ not in _CALL_METHODS}
    public = keras.constraints, keras.initializers, keras.layers, keras.regularizers
    aliases = {name for module in public for name, x in vars(module).items() if isinstance(x, type) and x in allowed}
    return {cls.__name__ for cls in allowed} | aliases


def _only_computes(name: str) -> bool:
    if "raw_ops." in name:
        return _is_plain_node({"op": name.rpartition(".")[2]})
    module = getattr(get_symbol_from_name(name), "__module__", "")
    return module in _OTHER_COMPUTING or module.removeprefix("tensorflow.python.ops.").partition(".")[0] in _COMPUTING


def _is_plain_node(described: Any) -> bool:
    """Whether a raw operator is safe without reading its attributes, which rules out those that may name a file."""
    return described["op"] != "PrintV2" and is_contained(tensorflow.compat.v1.NodeDef(op=described["op"]))
