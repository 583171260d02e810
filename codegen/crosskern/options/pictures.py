"""The options that turn a picture into the value of an input. `inputs.pictures.preparation_of` reads them."""

from dataclasses import dataclass

from crosskern.options.declaration import declared, option


@dataclass(frozen=True)
class PictureOptions:
    resize: str = option("stretch", "How a picture is fitted to the input.", metavar="stretch|crop|pad|none")
    scale: str | None = option(
        None, "What black and white become.  [default: 0:1, or an integer's range]", metavar="LOW:HIGH"
    )
    mean: str | None = option(None, "Subtracted from the channels after --scale.", metavar="M,M,M")
    std: str | None = option(None, "What they are then divided by.", metavar="S,S,S")
    channels: str = option("rgb", "The order of the input's channels.", metavar="rgb|bgr")
    layout: str | None = option(None, "The order of its axes.  [default: from its shape]", metavar="nchw|nhwc")


PICTURES = declared(PictureOptions, "Pictures")
