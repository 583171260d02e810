"""Makes the installed Keras 3 run a model as the Keras that saved it did."""

from typing import Any

from crosskern.importers.keras.activations import plain
from crosskern.importers.keras.augmentation import saves_default_training
from crosskern.importers.keras.catalogue import is_operation
from crosskern.importers.keras.files import Version
from crosskern.importers.keras.masks import outlives

_OPERATION_MODULES = ("numpy", "nn", "core", "math", "linalg", "image")
_ELLIPSIS = {"class_name": "__ellipsis__", "config": {}}
_WHOLE_AXIS = {"class_name": "__slice__", "config": {"start": None, "stop": None, "step": None}}


def loadable(value: Any, version: Version, keras: Any) -> Any:
    """Copies a configuration, and mends what the installed Keras would not load, or would run otherwise."""
    if isinstance(value, list):
        return [loadable(item, version, keras) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: loadable(plain(item), version, keras) for key, item in value.items()}
    if version[0] != 3 or "inbound_nodes" not in copy:
        return copy
    kind = copy["class_name"]
    if saves_default_training(kind, version):
        for call in copy["inbound_nodes"]:
            call["kwargs"].pop("training", None)
    if "module" not in copy and is_operation(copy, 3):  # in an .h5 file, Keras would look for a layer of that name
        modules = (getattr(keras.src.ops, name) for name in _OPERATION_MODULES)
        if module := next((x for x in modules if isinstance(getattr(x, kind, None), type)), None):
            copy["module"] = getattr(module, kind).__module__
    if kind == "GetItem":
        for call in copy["inbound_nodes"]:
            call["args"] = _without_ellipsis(call["args"])
    return copy


def _without_ellipsis(arguments: Any) -> Any:
    """Spells the ellipsis of a subscript out in slices, since Keras cannot read one from an .h5 file."""
    match arguments:
        case [{"config": {"shape": list(shape)}} as x, list(key)] if _ELLIPSIS in key:
            place, named = key.index(_ELLIPSIS), sum(entry is not None for entry in key) - 1
            return [x, [*key[:place], *[_WHOLE_AXIS] * (len(shape) - named), *key[place + 1 :]]]
    return arguments


def restore_masks(model: Any, version: Version, keras: Any) -> None:
    """Lets recurrent layers and their wrappers hand on masks, if they did where the model was saved."""
    if version[0] == 3 and (hands_on := outlives("RNN", version)) is not None:
        for layer in model._flatten_layers():
            if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional | keras.layers.TimeDistributed):
                layer.supports_masking = hands_on
