"""The layers that add noise or distort images while a model is trained, as they are at inference."""

from typing import Any

from crosskern.errors import NotSupported
from crosskern.importers.keras.files import Version
from crosskern.importers.keras.images import aspect_crop, either_format, resized
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Node
from crosskern.ops import movement as mv
from crosskern.ops.basic import cast

_RANDOM = """Brightness ColorDegeneration ColorJitter Contrast ElasticTransform Erasing Flip GaussianBlur Grayscale Hue
    Invert Perspective Posterization Rotation Saturation Sharpness Shear Translation Zoom"""
_PASSING = (*(f"Random{name}" for name in _RANDOM.split()), "AugMix", "CutMix", "MixUp", "RandAugment", "Solarization")
_DROPOUTS = ("Dropout", "AlphaDropout", "GaussianDropout", *(f"SpatialDropout{n}D" for n in (1, 2, 3)))

NOISE = {*_DROPOUTS, "GaussianNoise"}
DISTORTIONS = {*_PASSING, "RandomCrop", "RandomHeight", "RandomWidth"}


def saves_default_training(kind: str, version: Version) -> bool:
    """Whether Keras saved `training=True` with each call of such a layer, unasked. Its `predict` overrode that."""
    return kind in (*DISTORTIONS, "CenterCrop", "Pipeline", "Resizing") and (3, 0) <= version < (3, 16)


def _images(x: Any) -> Node:
    if not isinstance(x, Node):
        raise NotSupported("it is supported only for a tensor of images, without labels or boxes")
    return cast(x, FLOAT32)


def _undisturbed(x: Node, *, rate: float = 0, noise_shape: Any = None, data_format: Any = None) -> Node:
    return x


def _passed(x: Any, **settings: Any) -> Node:
    return _images(x)


def _stretched(x: Node, *, major: int, **settings: Any) -> Node:
    return x if major == 2 else _images(x)


def _random_crop(x: Node, *, version: Version, height: int, width: int) -> Node:
    """Converts RandomCrop, which at first kept as much of the image as it could, and now does nothing."""
    x = _images(x)
    if version >= (3, 8):
        return x
    if version < (3, 6):
        return resized(x, (height, width), "bilinear", keeps_aspect=True)
    rows, columns = aspect_crop(x, (height, width))
    corner = mv.take(x, {-3: slice(rows.start, rows.start + height), -2: slice(columns.start, columns.start + width)})
    return resized(corner, (height, width), "bilinear")


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_PASSING, _passed),
    **dict.fromkeys(_DROPOUTS, _undisturbed),
    "GaussianNoise": lambda x, stddev=0: x,
    "RandomCrop": either_format(_random_crop),
    "RandomHeight": _stretched,
    "RandomWidth": _stretched,
}
