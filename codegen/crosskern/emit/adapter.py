"""Renders the project that links an adapter and its libraries into a runner."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from crosskern.arrays import TensorInfo
from crosskern.emit.footprint import fenced_bytes
from crosskern.emit.project import foreign_runner_files
from crosskern.emit.templates import read_template, render
from crosskern.ir.dtypes import BOOL, C_TYPES, DType
from crosskern.ir.sizes import bounds
from crosskern.targets import CORTEX_M, Target

NAME = "crosskern_adapted"
USER = "user"  # the folder of the user's sources
REPORT_SIZE = 32  # bytes, as in templates/runner/adapter.cpp
_STACK = 1 << 20  # bytes, on an emulated board: some generators keep their tensors there


@dataclass(frozen=True)
class Sources:
    """The user's part of the project. Paths are those in `files`."""

    files: Mapping[str, bytes]
    adapter: str
    is_cxx: bool = False
    folders: Sequence[str] = ()  # of headers
    archives: Mapping[str, bytes] = field(default_factory=dict)  # by paths in the project
    needs_cxx_library: bool = False
    flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    stamp: str = ""  # whatever else the build depends on


EMPTY = Sources({"empty.c": b"int crosskern_run(const void* const* x, void* const* y) { return 0; }\n"}, "empty.c")


def tensor_size(tensor: TensorInfo) -> int:
    return math.prod(bounds(tensor.shape)) * tensor.dtype.itemsize


def adapter_files(
    sources: Sources, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], target: Target
) -> dict[str, bytes]:
    tensors = {"input": inputs, "output": outputs}
    sizes = {role: list(map(tensor_size, group)) for role, group in tensors.items()}
    folders = [f"{USER}/{folder}" for folder in sources.folders]
    is_cortex_m = target.architecture == CORTEX_M
    definitions = {
        "CROSSKERN_BARE_METAL": target.is_microcontroller,
        "CROSSKERN_NEWLIB": is_cortex_m,
        "CROSSKERN_EMULATED_BOARD": is_cortex_m and not (target.custom and target.custom.port),
    }
    building = vars(sources) | {"folders": folders, "definitions": [name for name, x in definitions.items() if x]}
    includes = f'#include "crosskern_adapter.h"\n#include "../{USER}/{sources.adapter}"\n'
    memory = fenced_bytes([*sizes["input"], *sizes["output"], REPORT_SIZE, 0])
    return {
        "CMakeLists.txt": render("adapter.cmake", name=NAME, target=target, targets=[target], **building),
        "src/adapter.cpp": includes.encode(errors="surrogateescape"),
        "include/crosskern_tensors.h": render("tensors.h", tensors=tensors, sizes=sizes, c_type=_c_type),
        "include/crosskern_adapter.h": read_template("runner/crosskern_adapter.h"),
        **{path: read_template(path) for path in ("runner/adapter.cpp", "runner/system_calls.h")},
        **foreign_runner_files(NAME, target, memory, _STACK),
        **{f"{folder}/.keep": b"" for folder in folders},  # a header may be found by way of an empty one
        **{f"{USER}/{path}": data for path, data in sources.files.items()},
        **sources.archives,
        "stamp": sources.stamp.encode(),
    }


def _c_type(dtype: DType) -> str:
    return "uint8_t" if dtype == BOOL else C_TYPES.get(dtype, "uint8_t")
