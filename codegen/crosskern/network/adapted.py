"""Builds an adapter and its libraries through the cache, and words what goes wrong."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from crosskern.arrays import TensorInfo
from crosskern.build.adapter import Adapter, source_text
from crosskern.build.cache import cached_build
from crosskern.build.cmake import Products
from crosskern.build.sizes import Sizes, growth
from crosskern.emit.adapter import EMPTY, NAME, USER, Sources, adapter_files, tensor_size
from crosskern.errors import CrosskernError, EnvironmentFailure, GeneratedCodeError, InputError, TooLarge
from crosskern.runners.adapter import AdapterRunner
from crosskern.runners.channel import Channel, Place, Program
from crosskern.system.files import read_file
from crosskern.targets import Target

_COMPILER_ERROR = re.compile(r"^.+:\d+(:\d+)?: (fatal )?error: .*", re.MULTILINE)
_MISSING_HEADER = re.compile(r"error: '?(\S+?)(: No such file|' file not found)")
_UNDEFINED = re.compile(r"undefined reference to [`'](.+)'|undefined symbol: (.+)")
_FLOAT_ABI = re.compile(r"uses VFP register arguments|different floating-point ABI")
_OTHER_ERROR = re.compile(r"(multiple definition of|archive has no index|error adding symbols:|error:).*")
_CXX_LIBRARY = re.compile(r"std::|__cxa_|__gxx_|__cxxabiv1")
_INSTALL_CXX = "install a C++ library with: sudo apt-get install libstdc++-arm-none-eabi-newlib"


@dataclass(frozen=True)
class Adapted:
    """An adapter that has been built for a target, and for tensors of these types and shapes."""

    target: Target
    products: Products
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    sizes: Sizes  # that the adapter adds to a runner, without its heap and its stack

    def start(self, timeout: float, place: Place, has_state: bool) -> AdapterRunner:
        return AdapterRunner(partial(self._open, timeout, place), self.inputs, self.outputs, has_state)

    def _open(self, timeout: float, place: Place) -> Channel:
        channel = place.open(Program(self.target, self.products.runner), timeout)
        channel.advice = f"check the library's static constructors, and {channel.advice}"
        return channel


def build_adapter(
    adapter: Adapter, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], target: Target
) -> Adapted:
    """An empty adapter is built first. It shows that the toolchain works, and what the runner takes by itself."""
    baseline = cached_build(NAME, adapter_files(EMPTY, inputs, outputs, target), target)
    sources = _sources(adapter)
    try:
        products = cached_build(NAME, adapter_files(sources, inputs, outputs, target), target)
    except (GeneratedCodeError, EnvironmentFailure) as error:
        raise _explained(error, adapter, target) from None
    sizes = growth(products.runner, baseline.runner)
    flash, ram = sizes.code + sizes.weights, sizes.arena + sum(map(tensor_size, (*inputs, *outputs)))
    for kind, needed, size in (("flash", flash, target.memory.flash), ("RAM", ram, target.memory.ram)):
        if size is not None and needed > size:
            raise TooLarge(f"the code needs {needed:,} bytes of {kind}, but {target.name} has {size:,}")
    return Adapted(target, products, inputs, outputs, sizes)


def _sources(adapter: Adapter) -> Sources:
    return Sources(
        {str(path): source_text(adapter.root / path) for path in (adapter.source, *adapter.headers)},
        str(adapter.source),
        adapter.is_cxx,
        list(map(str, adapter.folders)),
        {f"libraries/{n}.a": read_file(adapter.root / path) for n, path in enumerate(adapter.libraries)},
        adapter.is_cxx or any(archive.is_cxx for archive in adapter.archives),
        adapter.flags,
        adapter.link_flags,
        adapter.reading,
    )


def _explained(error: CrosskernError, adapter: Adapter, target: Target) -> CrosskernError:
    """Finds the cause in the log of a build, where the user's own paths replace those of the copies."""
    log = re.sub(rf"/\S*/source/(src/\.\./)?{USER}/", lambda _: f"{adapter.root}/".replace("//", "/"), error.log)
    log = re.sub(r"/\S*/source/libraries/(\d+)\.a", lambda copy: str(adapter.archives[int(copy[1])].path), log)
    source = adapter.root / adapter.source
    if fault := _COMPILER_ERROR.search(log):
        mend = ""
        if header := _MISSING_HEADER.search(fault[0]):
            is_standard = target.is_microcontroller and header[1].isidentifier()
            mend = f"; {_INSTALL_CXX}" if is_standard else "; name its folder, as with --adapter-flags '-I DIR'"
        return InputError(f"the adapter does not compile for {target.name}: {fault[0]}{mend}", log)
    if _FLOAT_ABI.search(log):
        return InputError(f"a library has another float ABI than {target.name}; build both with the same", log)
    if symbols := list(dict.fromkeys(gnu or llvm for gnu, llvm in _UNDEFINED.findall(log))):
        if "crosskern_run" in symbols:
            declaration = "int crosskern_run(const void* const* inputs, void* const* outputs)"
            return InputError(f"{source} does not define `{declaration}`", log)
        shown = ", ".join(symbols[:3]) + (f" and {len(symbols) - 3} more" if len(symbols) > 3 else "")
        return InputError(f"nothing defines {shown} for {target.name}; {_supply(symbols, target)}", log)
    if isinstance(error, GeneratedCodeError) or (target.custom and "FAILED: " in log):
        cause = _OTHER_ERROR.search(log)
        return InputError(f"the adapter does not build for {target.name}: {cause[0] if cause else 'see the log'}", log)
    return error


def _supply(symbols: Sequence[str], target: Target) -> str:
    if target.is_microcontroller and "_sbrk" in symbols:
        return "the code uses a heap, so define _sbrk in the board's port"
    if not any(map(_CXX_LIBRARY.search, symbols)):
        return 'add its library with --library; between C and C++, declare it extern "C"'
    if target.is_microcontroller:
        return _INSTALL_CXX
    return "build the code with the compiler that `crosskern doctor` shows, since the C++ libraries differ"
