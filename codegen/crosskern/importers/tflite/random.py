"""TFLite's random operators, which are TensorFlow's."""

from crosskern.importers.model import Converter
from crosskern.importers.tensorflow.random import multinomial, normal, uniform

CONVERTERS: dict[str, Converter] = {
    "MULTINOMIAL": lambda logits, count, *, out, seed=0, seed2=0: multinomial(
        logits, count, output_dtype=out.dtype, seed=seed, seed2=seed2
    ),
    "RANDOM_STANDARD_NORMAL": normal,
    "RANDOM_UNIFORM": uniform,
}
