"""The noise of a quantised model's layers, as plain data. Ratios of signal to noise are in dB, and may be infinite."""

from dataclasses import dataclass

NOISELESS = 100  # dB, which leaves only the rounding of floats


@dataclass(frozen=True)
class LayerNoise:
    """A layer of the quantised model, with the quantisers and activations that go with it."""

    name: str
    operator: str
    position: int  # in the model's order, from 0
    tensor: str  # the result that was compared
    float_layer: str  # which gives that result in the float model
    includes: tuple[str, ...]  # the other layers that its figures cover
    own_snr: float  # against the float layer, when both get the same inputs
    inherited_snr: float  # the float layer's, on the inputs that the quantised model gives it
    total_snr: float  # in a run of the whole model
    output_snr: float | None  # the float model's, with only this layer's own noise; measured for the noisiest layers
    scale: float | None  # this and the next two are None if the result is not quantised
    clipped: float | None  # the share of the float layer's values that lie more than a step beyond the codes
    range_used: float | None  # the extent of the float layer's values, over that of the codes
    cause: str | None  # the earlier layer whose scale its own noise comes from
    remark: str  # why that is so, as a sentence


@dataclass(frozen=True)
class Unmatched:
    """A layer whose result has no counterpart in the float model."""

    name: str
    operator: str
    measured_with: str | None  # the layer whose figures cover it


@dataclass(frozen=True)
class Noise:
    model: str
    float_model: str
    runs: int  # that were measured. Each is one sample, unless the model takes a fixed batch.
    available: int
    layers: tuple[LayerNoise, ...]  # the noisiest first
    unmatched: tuple[Unmatched, ...]
    float_only: tuple[str, ...]  # the float model's layers that no figure covers
