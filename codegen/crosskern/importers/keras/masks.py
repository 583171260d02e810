"""The masks that mark the padding of sequences, and that Keras hands from layer to layer beside the tensors."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial, reduce
from typing import Any

from crosskern.errors import NotSupported
from crosskern.importers.keras import augmentation, recurrent
from crosskern.importers.keras.calls import Call, named, names
from crosskern.importers.keras.files import Version
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import BOOL, FLOAT32
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops import reductions
from crosskern.ops.basic import apply, cast
from crosskern.ops.movement import unsqueeze


class _Role(Enum):
    """What a layer does with the masks of its operands."""

    PASSES = auto()  # its result has the same mask
    DROPS = auto()
    MERGES = auto()
    TAKES = auto()  # its converter is given the mask, and its result has none
    SCANS = auto()  # its converter is given the mask, and a sequence that it returns has the same


_PASSING = """Activation ActivityRegularization BatchNormalization Dense ELU LayerNormalization LeakyReLU PReLU ReLU
    ThresholdedReLU UnitNormalization"""
_DROPPING = """AveragePooling1D Conv1D Conv1DTranspose Conv2D Cropping1D DepthwiseConv1D Embedding Flatten
    GlobalMaxPooling1D Masking MaxPooling1D Permute RepeatVector Reshape SeparableConv1D UpSampling1D ZeroPadding1D"""
_ROLES = {
    **dict.fromkeys((*_PASSING.split(), *augmentation.NOISE), _Role.PASSES),
    **dict.fromkeys(_DROPPING.split(), _Role.DROPS),
    **dict.fromkeys(("Add", "Average", "Concatenate", "Subtract"), _Role.MERGES),
    **dict.fromkeys((*recurrent.LAYERS, "Bidirectional", "RNN"), _Role.SCANS),
    "GlobalAveragePooling1D": _Role.TAKES,
}


class Masks(dict[str, str | None]):
    """The name of each tensor's mask. `add_layer` takes a name, an operator, inputs and a converter."""

    def __init__(self, version: Version, add_layer: Callable[[str, str, Sequence[str], Converter], str]) -> None:
        super().__init__()
        self._version, self._add_layer = version, add_layer

    def of(self, call: Call) -> list[str | None]:
        """The masks of a call's positional tensors. Keras 3 saves most of them as an argument."""
        if (stated := call[1].get("mask")) is None:
            return [self.get(name) for name in names(call[0])]
        return [x and x.layer for x in (stated if isinstance(stated, list) else [stated])]

    def follow(self, op: str, config: Any, call: Call, outputs: Sequence[str]) -> Call:
        """Notes the masks of a layer's results, and returns its call with the mask that its converter must take."""
        if op.startswith(("ops.", "tf.", "TensorFlowOpLayer")):
            return call
        found, role, name = self.of(call), _role(op, config), f"{outputs[0]}.mask"
        if op == "Masking":
            self[outputs[0]] = self._add_layer(name, op, names(call[0]), partial(_real_steps, config.get("mask_value")))
        elif op == "Embedding" and config.get("mask_zero"):
            self[outputs[0]] = self._add_layer(name, op, names(call[0]), partial(cast, dtype=BOOL))
        if not (present := list(filter(None, found))):
            return call
        if role == _Role.MERGES and (self._version[0] == 2 or None not in found):
            join = partial(apply, "bit_and" if self._version[0] == 2 else "bit_or")
            self[outputs[0]] = self._add_layer(name, op, present, lambda *parts: reduce(join, parts))
        if role in (_Role.PASSES, _Role.SCANS) and found[0] and (is_kept := outlives(op, self._version)) is not False:
            mask = found[0] if is_kept else self._add_layer(name, op, present, _unknown)
            self.update(dict.fromkeys(outputs[: 1 if role == _Role.PASSES else _sequence_count(config)], mask))
        keywords = {key: x for key, x in call[1].items() if key != "mask"}
        # Keras 3 gives no mask unasked to a layer that is also given initial states.
        is_given = self._version[0] == 2 or "mask" in call[1] or len(names(call)) == 1
        if not role or (role in (_Role.TAKES, _Role.SCANS) and found[0] and is_given):
            keywords["mask"] = named(present[0])
        return call[0], keywords


def _role(op: str, config: Any) -> _Role | None:
    """Returns None for a layer that is not supported with a mask."""
    if op == "TimeDistributed":
        return _Role.PASSES if _ROLES.get(config["layer"]["class_name"]) == _Role.PASSES else None
    return None if op == "Concatenate" and config["axis"] not in (-1, 2) else _ROLES.get(op)


def outlives(op: str, version: Version) -> bool | None:
    """Whether this Keras hands on a mask that the layer's role says it should, or None if that is not known.

    Keras 3.16.0 drops it after a recurrent layer and TimeDistributed, and its models were trained that way.
    """
    if version < (3, 16) or (op != "TimeDistributed" and _ROLES.get(op) != _Role.SCANS):
        return True
    return False if version == (3, 16, 0) else None


def _unknown(*masks: Node) -> Node:
    raise NotSupported("this version of Keras may or may not hand its mask on; pass the mask as an argument")


def _sequence_count(config: Any) -> int:
    """How many of a recurrent layer's first results are sequences."""
    if not config.get("layer", {"config": config})["config"].get("return_sequences"):
        return 0
    return 1 if config.get("merge_mode", "concat") else 2


def _real_steps(mask_value: float, x: Node) -> Node:
    return reductions.reduce("max", apply(lambda v: ~call("equal", v, mask_value), cast(x, FLOAT32)), [-1], keep=False)


def _masking(x: Node, *, mask_value: float) -> Node:
    return apply(select, unsqueeze(_real_steps(mask_value, x), [-1]), x, 0)


CONVERTERS: dict[str, Converter] = {"Masking": _masking}
