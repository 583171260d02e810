"""Keras' layers that multiply tensors, other than Dense and the convolutions."""

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.keras.activations import Activation, listed
from crosskern.importers.keras.arrays import l2_normalised
from crosskern.importers.keras.weights import Weights, biased
from crosskern.importers.model import Converter
from crosskern.ir.dtypes import FLOAT32
from crosskern.ir.graph import Node
from crosskern.ops.basic import as_axis, cast, reshape
from crosskern.ops.einsum import einsum


def _dot(parts: Sequence[Node], *, major: int, axes: int | Sequence[int], normalize: bool = False) -> Node:
    """Converts Dot, which sums over one axis of each operand for each member of the batch."""
    letters, operands, terms = iter(ascii_lowercase), [], []
    for x, axis in zip(parts, listed(axes) * 2, strict=False):
        terms.append(
            "".join("B" if not a else "S" if a == as_axis(axis, x.rank) else next(letters) for a in range(x.rank))
        )
        operands.append(l2_normalised(x, [axis], 1e-12 if major == 2 else 1e-14) if normalize else x)
    y = einsum(f"{','.join(terms)}->B{''.join(filter(str.islower, ''.join(terms)))}", operands)
    return reshape(y, (*y.shape, 1)) if y.rank == 1 else y


def _einsum_dense(
    x: Node, *, weights: Weights, equation: str, output_shape: Any, activation: Activation, bias_axes: str | None = None
) -> Node:
    """Converts EinsumDense. Its weights already have the shapes that `output_shape` and `bias_axes` call for."""
    if len(weights) != (count := 2 if bias_axes else 1):
        raise InputError(f"it needs {count} weights, but the file has {len(weights)} for it")
    return activation(biased(einsum(equation, [cast(x, FLOAT32), weights[0]]), weights[1:]))


CONVERTERS: dict[str, Converter] = {"Dot": _dot, "EinsumDense": _einsum_dense}
