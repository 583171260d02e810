"""The reader of Keras models, which needs neither Keras nor TensorFlow."""

from pathlib import Path

from crosskern.errors import InputError
from crosskern.importers.keras.catalogue import CONVERTERS
from crosskern.importers.keras.files import load
from crosskern.importers.keras.wiring import Wiring
from crosskern.importers.model import Model

__all__ = ["CONVERTERS", "read"]


def read(path: Path) -> Model | None:
    try:
        if not (saved := load(path)):
            return None
        wiring = Wiring(saved)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"it does not describe a valid Keras model ({error!r}); save it again") from error
    return Model(
        path,
        wiring.layers,
        wiring.inputs,
        wiring.outputs,
        wiring.declared,
        states=wiring.states,
        positions=wiring.outermost,
        infer_results=wiring.infer_results,
    )
