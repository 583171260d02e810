"""Runs a prebuilt shared library in a child process, through templates/runner/loader.cpp."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from crosskern.arrays import TensorInfo
from crosskern.build.cache import cached_build
from crosskern.build.cmake import Products
from crosskern.build.elf import SharedLibrary
from crosskern.emit.project import LOADER, loader_files
from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.runners.channel import Channel, Place, Program
from crosskern.runners.dims import extent_from
from crosskern.runners.process import ProcessRunner, receive_reply
from crosskern.targets import Target

# By their numbers in the C interface.
_DTYPES = dict(enumerate(("float32", "uint8", "int8", "uint16", "int16", "int32", "int64"), 1))
_DTYPES |= dict(enumerate(("bool", "float16", "float64", "uint32", "uint64"), 9))
_DTYPES |= dict(enumerate(("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 16))
_DTYPES |= dict(enumerate(("uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"), 21))
_DTYPES |= {27: "float6_e2m3fn", 28: "float6_e3m2fn"}


def build_loader(target: Target) -> Products:
    return cached_build(LOADER, loader_files(target), target)


def start_library(loader: Path, library: SharedLibrary, target: Target, timeout: float, place: Place) -> ProcessRunner:
    interface = ["blueoil"] if library.is_blueoils else ["crosskern", library.prefix]
    channel = place.open(Program(target, loader, (library.path, *interface), is_dynamic=True), timeout)
    try:
        libc = _libc_version(channel)
        is_refused, answer = receive_reply(channel, is_model=True)  # from here on, the library's own code runs
        if is_refused:
            raise _refusal(library, answer.decode(errors="replace"), libc)
        inputs, outputs = _tensors(library, answer)
    except BaseException:
        channel.close()
        raise
    return ProcessRunner(channel, inputs, outputs)


def _libc_version(channel: Channel) -> str:
    """Waits for the loader to start, and returns the version of the C library that it runs on."""
    try:
        return receive_reply(channel)[1].decode(errors="replace")
    except GeneratedCodeError as error:
        raise EnvironmentFailure(f"the loader did not start: {error}; see `crosskern doctor`", error.log) from None


def _refusal(library: SharedLibrary, reason: str, libc: str) -> CrosskernError:
    path = library.path
    kind, _, reason = reason.partition(": ")
    if kind == "init":
        return GeneratedCodeError(f"{path} did not start: {reason}")
    if version := re.search(r"version `GLIBC_([0-9.]+)' not found", reason):
        return EnvironmentFailure(
            f"{path} needs glibc {version[1]}, but {libc} is what it would run on; build it with an older toolchain"
        )
    if symbol := re.search(r"undefined symbol: (\S+)", reason):
        return InputError(f"{path} uses the symbol {symbol[1].rstrip(',')}, which nothing defines; link it in")
    if kind == "dlopen":
        return EnvironmentFailure(
            f"cannot load {path}: {reason}; install what it needs, or name its folder in LD_LIBRARY_PATH"
        )
    return InputError(f"{path} cannot be used: {reason}")


def _tensors(library: SharedLibrary, description: bytearray) -> list[list[TensorInfo]]:
    """Parses the loader's description of the inputs and the outputs. loader.cpp defines the format."""
    fields = iter(description.decode(errors="replace").split("\0"))
    dims: dict[str, int] = {}
    groups = [[_tensor(library, fields, dims) for _ in range(int(next(fields)))] for _ in ("inputs", "outputs")]
    if not groups[1]:
        raise InputError(f"{library.path} has no outputs, so there is nothing to check")
    return groups


def _tensor(library: SharedLibrary, fields: Iterator[str], dims: dict[str, int]) -> TensorInfo:
    name, dtype, rank = next(fields), int(next(fields)), int(next(fields))
    shape = tuple(extent_from(next(fields), dims) for _ in range(rank))
    if dtype not in _DTYPES:
        raise InputError(f"{library.path}: {name!r} has the unknown type {dtype}; upgrade crosskern")
    return TensorInfo(name, np.dtype(_DTYPES[dtype]), shape)
