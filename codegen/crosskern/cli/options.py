"""The arguments that several commands share and no other interface has. The rest are in `crosskern.options`."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from crosskern.errors import InputError
from crosskern.options.sizing import parse_shape
from crosskern.targets import NAMED

_GENERATED = ", ".join(NAMED)
_RUNTIMES = "a runtime: onnxruntime, litert, openvino, tensorflow, torch:DEVICE, tosa-ref, qnn-htp or a plug-in"


def target_option(text: str, default: str = "native", metavar: str = "TARGET") -> Any:
    """Declares -t. It is always a list, so that a command which takes one target can refuse a second."""
    return Option("-t", "--target", metavar=metavar, help=f"{text}  [default: {default}]")


def cases_option(default: str) -> Any:
    return Option("--case", metavar="NAME", help=f"Only this case, or pattern. Repeatable.  [default: {default}]")


Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX, TFLite, Keras, TensorFlow, PyTorch or TOSA model.")]
Suite = Annotated[Path, Argument(metavar="SUITE", help="The folder of one suite.")]
Folder = Annotated[Path, Option("-o", "--out", metavar="DIR", help="The folder to write into.")]
Targets = Annotated[list[str] | None, target_option(f"native, all, {_GENERATED}. Repeatable.")]
TargetsOrRuntimes = Annotated[
    list[str] | None, target_option(f"native, all, {_GENERATED}; or {_RUNTIMES}. Repeatable.")
]
OneTarget = Annotated[list[str] | None, target_option(f"One of native, {_GENERATED}.")]
OneTargetOrRuntime = Annotated[list[str] | None, target_option(f"One of native, {_GENERATED}; or {_RUNTIMES}.")]
Seed = Annotated[int, Option(metavar="N", min=0, help="The same seed gives the same random values.")]
Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="NAME[=1x3x224x224]", help="Pin an input's shape, or cut the graph there. Repeatable."),
]
Outputs = Annotated[
    list[str] | None,
    Option("--output", metavar="NAME", help="A tensor to return, in place of the model's own. Repeatable."),
]
Bind = Annotated[
    list[str] | None,
    Option("--bind", metavar="NAME=VALUE", help="Fix an input that decides a shape: 3, 1,3,224 or a file. Repeatable."),
]


def parse_inputs(arguments: list[str] | None) -> dict[str, tuple[int | str, ...] | None]:
    """Parses --input, which is `NAME`, `NAME=2x3`, `NAME=1xN` with an open dimension, or `NAME=` for a scalar."""
    pins: dict[str, tuple[int | str, ...] | None] = {}
    for argument in arguments or ():
        name, equals, shape = argument.rpartition("=") if "=" in argument else (argument, "", "")
        if (extents := parse_shape(shape)) is None:
            raise InputError(f"--input {argument}: {shape!r} is not a shape; write it like {name}=1x3x224x224")
        if name in pins:
            raise InputError(f"--input names {name!r} twice; keep one")
        pins[name] = extents if equals else None
    return pins


def parse_bindings(arguments: list[str] | None) -> dict[str, Any]:
    """A value is a .npy or .pb file, or numbers and booleans with commas or `x` between, in brackets or not."""
    from crosskern.arrays import read_array

    values: dict[str, Any] = {}
    for argument in arguments or ():
        name, _, text = argument.partition("=")
        if name in values:
            raise InputError(f"--bind names {name!r} twice; keep one")
        values[name] = read_array(Path(text)) if text.lower().endswith((".npy", ".pb")) else _literal(name, text)
    return values


def _literal(name: str, text: str) -> Any:
    import numpy as np

    plain = re.sub(r",\s*(?=]|$)", "", text.lower().translate(str.maketrans("x()", ",[]")))
    with suppress(ValueError, RecursionError):
        value = np.array(json.loads(f"[{plain}]" if "," in plain and "[" not in plain else plain))
        if value.dtype.kind in "biuf":
            return value
    raise InputError(f"--bind {name}: {text!r} is not a value; write it like {name}=1,3,224 or {name}=value.npy")


def one_name(targets: list[str] | None) -> str | None:
    if targets and len(targets) > 1:
        raise InputError(f"this command takes one target, but got {', '.join(targets)}")
    return targets[0] if targets else None
