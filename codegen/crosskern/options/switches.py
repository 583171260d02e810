"""The generator's switches."""

from dataclasses import dataclass
from typing import Literal

from crosskern.options.declaration import declared, option


@dataclass(frozen=True)
class Options:
    """How code is generated. A new switch goes at the end, since an export stores them by position."""

    hard_quantize: bool = option(True, "Run layers with binary weights in packed integers.")
    threshold_skipping: bool = option(True, "Follow such layers with integer thresholds.")
    fuse_qdq: bool = option(True, "Run quantised ONNX and PyTorch layers in integers.")
    winograd: bool = option(True, "Convolve with fewer products and larger weights.")
    optimize: Literal["speed", "size"] = option("speed", "With size, nothing enlarges the weights.")
    threads: int = option(1, "Divide the larger steps among N threads.", least=1, most=64)
    banding: Literal["auto", "on", "off"] = option(
        "auto", "Run chains of layers a row at a time, for a smaller arena. With auto, on microcontrollers."
    )


SWITCHES = declared(Options, "The generator's switches", overrides_suite=True)
DEFAULTS = Options()
