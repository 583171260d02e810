"""Which converter an operator gets, which depends on the types of its tensors."""

from crosskern.importers.model import Converter
from crosskern.importers.tflite import arithmetic, codes, images, lstm, networks, reductions, tensors
from crosskern.importers.tflite.schema import Operator
from crosskern.ir.dtypes import FLOAT32, INT16

_FOR_BOTH = {**tensors.CONVERTERS, **networks.CONVERTERS, **images.CONVERTERS, **lstm.CONVERTERS}

# For floats, plain integers and booleans; and for operators that have an int8 or uint8 tensor.
PLAIN: dict[str, Converter] = {**_FOR_BOTH, **tensors.PLAIN, **arithmetic.CONVERTERS, **reductions.PLAIN}
QUANTISED: dict[str, Converter] = {**_FOR_BOTH, **codes.CONVERTERS, **reductions.QUANTISED}


def choose(op: Operator) -> tuple[str, Converter | None]:
    """The operator's name, with what is unusual about it if that rules it out, and its converter."""
    used = [tensor for tensor in (*op.inputs, *op.outputs) if tensor]
    if op.name not in PLAIN and op.name not in QUANTISED:
        return op.name, None
    if obstacle := next((tensor.obstacle for tensor in used if tensor.obstacle), ""):
        return f"{op.name} on {obstacle} tensors", None
    first_and_last = [tensor.encoding for tensor in (*op.inputs[:1], *op.outputs) if tensor]
    if any(e.dtype == INT16 and e.scales.size for e in first_and_last):
        return f"{op.name} on int16 activations", None
    narrow = [tensor.encoding.dtype for tensor in used if tensor.encoding.is_8_bit]
    converter = (QUANTISED if narrow else PLAIN).get(op.name)
    kind = narrow[0] if narrow else first_and_last[-1].dtype if first_and_last else FLOAT32
    return op.name if converter else f"{op.name} on {kind} tensors", converter
