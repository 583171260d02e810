"""The processors that code is generated for, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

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
class Target:
    """A kind of processor. Its toolchain file is `toolchains/<name>.cmake`."""

    name: str
    simd: str  # the header under templates/simd
    lanes: int  # 32-bit values in a vector
    registers: int  # vector registers that a tile may fill
    multiplies_by_lane: bool = False  # a multiply can take one operand from a lane of a register
    multiplies_pairs: bool = False  # integers are multiplied as pairs of int16, so the data is stored as that
    has_byte_dot: bool = False  # four int8 products to a lane
    has_byte_lookup: bool = False  # a full vector of lookups in a 16-byte table
    architecture: Architecture | None = None  # None is the host's, whichever that is
    flags: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # as /proc/cpuinfo names them
    emulated_cpu: str = ""  # the oldest core that qualifies, so that a newer instruction faults
    alignment: int = 64  # of the arena, the weights and each tensor in them: a cache line, or a vector if that is more
    unit: str = "cpu"  # what the manifest calls the part of the processor that this record describes
    scalar_core: Target | None = None  # beside a vector unit for integers: what runs everything else

    @property
    def has_hvx(self) -> bool:
        return self.unit == "hvx"

    @property
    def has_shared_library(self) -> bool:
        """Hexagon's toolchain has no dynamic linker to load one."""
        return self.architecture != HEXAGON

    @property
    def is_portable(self) -> bool:
        return self.architecture is None


# From least to most preferred.
TARGETS = {
    target.name: target
    for target in (
        Target("generic", "generic.h", lanes=4, registers=15),
        Target(
            "x86-avx2",
            "avx2.h",
            lanes=8,
            registers=16,
            multiplies_pairs=True,
            has_byte_lookup=True,
            architecture=X86_64,
            flags=("-mavx2", "-mfma", "-mprfchw"),  # a core with AVX2 and no PREFETCHW takes it as a no-op
            features=("avx2", "fma"),
            emulated_cpu="max",
        ),
        Target(
            "armv7-neon",
            "neon32.h",
            lanes=4,
            registers=16,
            multiplies_by_lane=True,
            architecture=ARMV7,
            flags=("-march=armv7-a", "-mfpu=neon"),
            features=("neon",),
            emulated_cpu="cortex-a9",
        ),
        Target(
            "aarch64-neon",
            "neon64.h",
            lanes=4,
            registers=32,
            multiplies_by_lane=True,
            has_byte_lookup=True,
            architecture=AARCH64,
            emulated_cpu="cortex-a53",
        ),
        Target(
            "aarch64-dotprod",
            "neon64.h",
            lanes=4,
            registers=32,
            multiplies_by_lane=True,
            has_byte_dot=True,
            has_byte_lookup=True,
            architecture=AARCH64,
            flags=("-march=armv8.2-a+dotprod",),
            features=("asimddp",),
            emulated_cpu="cortex-a76",
        ),
        Target(
            "hexagon-hvx",
            "hvx.h",
            lanes=HVX_BYTES // 4,
            registers=32,
            has_byte_lookup=True,
            architecture=HEXAGON,
            flags=("-mhvx", "-mhvx-length=128b"),
            emulated_cpu="v67",
            alignment=HVX_BYTES,
            unit="hvx",
            scalar_core=Target("hexagon", "hexagon.h", lanes=1, registers=21, architecture=HEXAGON, unit="scalar"),
        ),
    )
}
