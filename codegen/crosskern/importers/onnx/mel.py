"""ONNX's MelWeightMatrix, which is a constant."""

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.onnx.values import element_type
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant, known

_OPERANDS = "num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"


def mel_weight_matrix(*operands: Node, output_datatype: int = 1) -> Node:
    """Each column is a triangle, whose corners are whole bins of the spectrum."""
    bands, length, rate, *edges = (known(x, role).item() for x, role in zip(operands, _OPERANDS, strict=True))
    if not all(0 <= (length + 1) * edge // rate <= length // 2 for edge in edges):
        raise InputError(f"its edges of {edges} Hz are outside the spectrum")
    low, high = 2595 * np.log10(1 + np.array(edges) / 700)
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    corners = np.floor((length + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate)
    left, centre, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    return constant(weights, element_type(output_datatype))
