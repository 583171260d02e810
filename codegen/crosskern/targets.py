"""The processors that code is generated for, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

HVX_BYTES = 128


@dataclass(frozen=True)
class Architecture:
    """An instruction set, with what builds and emulates it on a host of another kind."""

    machines: tuple[str, ...]  # what `uname -m` and CMake call it
    triplet: str
    emulator: str


X86_64 = Architecture(("x86_64", "AMD64", "amd64"), "x86_64-linux-gnu", "qemu-x86_64")
AARCH64 = Architecture(("aarch64", "arm64", "ARM64"), "aarch64-linux-gnu", "qemu-aarch64")
ARMV7 = Architecture(("armv7l", "armv8l", "armv7-a", "armv7", "arm"), "arm-linux-gnueabihf", "qemu-arm")
HEXAGON = Architecture(("hexagon", "Hexagon"), "hexagon-linux-musl", "qemu-hexagon")


@dataclass(frozen=True)
class Multiplier:
    """The instructions that add products to a vector of sums."""

    data: tuple[str, ...]  # the element types that it takes as they are; others are converted to the first
    weights: str
    group: int = 1  # neighbouring products that it adds to each sum at once
    rows: int = 1  # rows of data that it takes at once
    by_lane: bool = False  # it takes the data from a lane of a register, so one load serves several products
    instructions: int = 1  # each one beyond the first needs a spare register
    avoids_lowest: bool = False  # no weight may be the lowest value of its type


_FLOATS = Multiplier(("float32",), "float32")
_WORDS = Multiplier(("int16", "int8", "uint8"), "int16")


@dataclass(frozen=True)
class Target:
    """A kind of processor. Its toolchain file is `toolchains/<name>.cmake`."""

    name: str
    simd: str  # the header under templates/simd
    lanes: int  # 32-bit values in a vector
    registers: int  # vector registers that a tile may fill
    floats: Multiplier = _FLOATS
    words: Multiplier = _WORDS  # `WordProducts` in the SIMD header
    bytes: Multiplier | None = None  # `ByteProducts`
    byte_matrices: Multiplier | None = None  # for kernels/matrix_dot.h
    low_bit: Literal["Lookup", "Popcount", "Vlut"] = "Popcount"  # the method for 1-bit weights
    architecture: Architecture | None = None  # None is the host's, whichever that is
    flags: tuple[str, ...] = ()
    oldest_compilers: str = ""  # that know its flags, where some C++17 compilers do not
    features: tuple[str, ...] = ()  # as /proc/cpuinfo names them
    emulated_cpu: str = ""  # the oldest core that qualifies, so that a newer instruction faults; or qemu has none
    alignment: int = 64  # of the arena, the weights and each tensor in them: a cache line, or a vector if that is more
    unit: str = "cpu"  # what the manifest calls the part of the processor that this record describes
    scalar_core: Target | None = None  # beside a vector unit for integers: what runs everything else
    levels: tuple[Target, ...] = ()  # if the library picks among these when it runs; from least to most preferred

    @property
    def has_hvx(self) -> bool:
        return self.unit == "hvx"

    @property
    def has_byte_dot(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane."""
        return self.bytes is not None and self.bytes.instructions == 1

    @property
    def has_shared_library(self) -> bool:
        """Hexagon's toolchain has no dynamic linker to load one."""
        return self.architecture != HEXAGON

    @property
    def is_portable(self) -> bool:
        return self.architecture is None


_AVX2 = Target(
    "x86-avx2",
    "avx2.h",
    lanes=8,
    registers=16,
    words=Multiplier(("int16",), "int16", group=2, instructions=2),
    bytes=Multiplier(("int8",), "int8", group=4, instructions=4, avoids_lowest=True),
    low_bit="Lookup",
    architecture=X86_64,
    flags=("-mavx2", "-mfma", "-mprfchw"),  # a core with AVX2 and no PREFETCHW takes it as a no-op
    features=("avx2", "fma"),
    emulated_cpu="max",
)
_VNNI = replace(
    _AVX2,
    words=Multiplier(("int16",), "int16", group=2),
    bytes=Multiplier(("uint8",), "int8", group=4),
    emulated_cpu="",
)
_ARMV7 = Target(
    "armv7-neon",
    "neon32.h",
    lanes=4,
    registers=16,
    floats=replace(_FLOATS, by_lane=True),
    words=replace(_WORDS, by_lane=True),
    architecture=ARMV7,
    flags=("-march=armv7-a", "-mfpu=neon"),
    features=("neon",),
    emulated_cpu="cortex-a9",
)
_NEON = Target(
    "aarch64-neon",
    "neon64.h",
    lanes=4,
    registers=32,
    floats=_ARMV7.floats,
    words=_ARMV7.words,
    low_bit="Lookup",
    architecture=AARCH64,
    emulated_cpu="cortex-a53",
)
_DOTPROD = replace(
    _NEON,
    name="aarch64-dotprod",
    bytes=Multiplier(("int8",), "int8", group=4, by_lane=True),
    flags=("-march=armv8.2-a+dotprod",),
    features=("asimddp",),
    emulated_cpu="cortex-a76",
)

# From least to most preferred.
TARGETS = {
    target.name: target
    for target in (
        Target("generic", "generic.h", lanes=4, registers=15),
        _AVX2,
        replace(
            _VNNI,
            name="x86-avxvnni",
            flags=(*_AVX2.flags, "-mavxvnni"),
            oldest_compilers="GCC 11 or Clang 12",
            features=(*_AVX2.features, "avx_vnni"),
        ),
        replace(
            _VNNI,
            name="x86-avx512",
            simd="avx512.h",
            lanes=16,
            registers=32,
            flags=(*_AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"),
            oldest_compilers="GCC 9 or Clang 14",
            features=(*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"),
        ),
        _ARMV7,
        _NEON,
        _DOTPROD,
        replace(
            _DOTPROD,
            name="aarch64-i8mm",
            byte_matrices=Multiplier(("int8",), "int8", group=8, rows=2, by_lane=True),
            flags=("-march=armv8.2-a+dotprod+i8mm",),
            oldest_compilers="GCC 10 or Clang 11",
            features=("asimddp", "i8mm"),
            emulated_cpu="max",
        ),
        Target(
            "hexagon-hvx",
            "hvx.h",
            lanes=HVX_BYTES // 4,
            registers=32,
            low_bit="Vlut",
            architecture=HEXAGON,
            flags=("-mhvx", "-mhvx-length=128b"),
            emulated_cpu="v67",
            alignment=HVX_BYTES,
            unit="hvx",
            scalar_core=Target("hexagon", "hexagon.h", lanes=1, registers=21, architecture=HEXAGON, unit="scalar"),
        ),
    )
}


def _any_level(name: str, architecture: Architecture, emulated_cpu: str, *names: str) -> Target:
    levels = tuple(TARGETS[level] for level in names)
    return replace(levels[0], name=name, architecture=architecture, emulated_cpu=emulated_cpu, levels=levels)


# These are chosen only by name, never by `native` or `all`.
ANY_LEVEL = {
    target.name: target
    for target in (
        _any_level("x86-any", X86_64, "qemu64", "generic", "x86-avx2", "x86-avxvnni", "x86-avx512"),
        _any_level("aarch64-any", AARCH64, "cortex-a53", "aarch64-neon", "aarch64-dotprod", "aarch64-i8mm"),
    )
}
NAMED = TARGETS | ANY_LEVEL
