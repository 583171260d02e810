"""The arguments that several commands share."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from crosskern.errors import InputError
from crosskern.targets import TARGETS

_GENERATED = ", ".join(TARGETS)
_RUNTIMES = "a runtime: onnxruntime, litert, tensorflow, torch:DEVICE, tosa-ref, qnn-htp or a plug-in"


def target_option(text: str, default: str = "native", metavar: str = "TARGET") -> Any:
    """Always a list, so that a command which takes one target can refuse a second."""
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
RunnerOptions = Annotated[
    list[str] | None,
    Option("--runner-option", metavar="NAME:KEY=VALUE", help="A setting of the runtime NAME. Repeatable."),
]
Board = Annotated[
    str | None, Option("--board", metavar="BOARD", help="Run on a board: its name, a tag, or ssh://USER@HOST:PORT.")
]
Boards = Annotated[Path | None, Option("--boards", metavar="FILE", help="The inventory.  [default: boards.toml]")]
BoardWait = Annotated[float, Option(metavar="SECONDS", help="How long to wait for a board that is in use.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="How long one run of the model may take.")]
Rtol = Annotated[float | None, Option(metavar="NUMBER", help="Relative tolerance.  [default: 1e-4]")]
Atol = Annotated[float | None, Option(metavar="NUMBER", help="Absolute tolerance.  [default: 1e-4]")]
MaxIncorrect = Annotated[
    float | None, Option(metavar="PERCENT", help="The share of incorrect values must be below this.  [default: 0.1]")
]
MaxSteps = Annotated[int | None, Option(metavar="N", help="For quantised outputs: how many steps a value may be off.")]
Method = Annotated[
    str | None,
    Option(
        metavar="NAME", help="close, exact, ulp, cosine, single-benchmark, top-k or plugin:FUNCTION.  [default: close]"
    ),
]
MaxUlps = Annotated[int | None, Option(metavar="N", help="For ulp: units in the last place.  [default: 4]")]
MinCosine = Annotated[float | None, Option(metavar="NUMBER", help="For cosine: the least similarity.  [default: 0.99]")]
MaxNormError = Annotated[
    float | None,
    Option(metavar="NUMBER", help="For cosine: how far the ratio of the norms may be from 1.  [default: 0.05]"),
]
Precision = Annotated[str | None, Option(metavar="normal|high", help="For single-benchmark.  [default: normal]")]
TopK = Annotated[int | None, Option(metavar="N", help="For top-k: how many ranks must agree.  [default: 1]")]
MaxError = Annotated[
    float | None, Option(metavar="NUMBER", help="A cap on the largest absolute error, under any method.")
]
Plugin = Annotated[Path | None, Option(metavar="FILE", help="A Python file with your own methods. It is run.")]
Strict = Annotated[bool, Option("--strict", help="Fail a weak case, and one whose errors have a pattern.")]
HardQuantize = Annotated[bool | None, Option(help="Run layers with binary weights in packed integers.  [default: on]")]
ThresholdSkipping = Annotated[bool | None, Option(help="Follow such layers with integer thresholds.  [default: on]")]
FuseQdq = Annotated[bool | None, Option(help="Run the layers of an ONNX QDQ graph in integers.  [default: on]")]
Winograd = Annotated[
    bool | None,
    Option(help="Convolve with fewer products and larger weights.  [default: on]"),
]
Optimize = Annotated[
    str | None, Option(metavar="speed|size", help="With size, nothing enlarges the weights.  [default: speed]")
]
Threads = Annotated[int | None, Option(metavar="N", help="Divide the larger steps among N threads.  [default: 1]")]


def parse_inputs(arguments: list[str] | None) -> dict[str, tuple[int, ...] | None]:
    """`NAME` or `NAME=2x3`; `NAME=` is a scalar."""
    pins: dict[str, tuple[int, ...] | None] = {}
    for argument in arguments or ():
        name, equals, shape = argument.rpartition("=") if "=" in argument else (argument, "", "")
        if not re.fullmatch(r"([0-9]+([xX,][0-9]+)*)?", shape):
            raise InputError(f"--input {argument}: {shape!r} is not a shape; write it like {name}=1x3x224x224")
        if name in pins:
            raise InputError(f"--input names {name!r} twice; keep one")
        pins[name] = tuple(map(int, re.findall("[0-9]+", shape))) if equals else None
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


def one_name(targets: list[str] | None) -> str:
    if targets and len(targets) > 1:
        raise InputError(f"this command takes one target, but got {', '.join(targets)}")
    return targets[0] if targets else "native"


def generated(targets: list[str] | None) -> list[str]:
    """For a command that takes no runtime."""
    from crosskern.runtimes.registry import runtimes

    if foreign := [name for name in targets or () if name in runtimes()]:
        raise InputError(
            f"{foreign[0]} is a runtime, which this command does not take; choose from native, {_GENERATED}"
        )
    return targets or ["native"]
