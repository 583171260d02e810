"""The processors and platforms that code is generated for, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

HVX_BYTES = 128
INSTRUCTION_NANOSECONDS = 128  # of an emulated microcontroller's clock, as `-icount shift=7` has it


@dataclass(frozen=True)
class Platform:
    """What a program runs on, apart from its processor."""

    name: str
    port: str  # of the runner: a header under templates/runner
    has_threads: bool = False
    has_shared_libraries: bool = False

    @property
    def is_linux(self) -> bool:
        return self.name == "linux"


LINUX = Platform("linux", "posix.h", has_threads=True, has_shared_libraries=True)
BARE_METAL = Platform("bare-metal", "bare_metal.h")
WASI = Platform("wasi", "wasi.h")
_STATIC_LINUX = replace(LINUX, has_shared_libraries=False)  # Zig's C library comes without a dynamic linker


@dataclass(frozen=True)
class Architecture:
    """An instruction set, with what builds and emulates it on a host of another kind."""

    machines: tuple[str, ...]  # what `uname -m` and CMake call it
    triplet: str
    emulator: str  # a command, in which {} stands for a target's `emulated_cpu`. A program's path follows it.
    emulator_package: str = "qemu-user"  # Debian's
    compiler_packages: str = ""  # Debian's, if they are not g++-TRIPLET
    needs_zig: bool = False  # Debian's GCC cannot compile for it


X86_64 = Architecture(("x86_64", "AMD64", "amd64"), "x86_64-linux-gnu", "qemu-x86_64 -cpu {}")
AARCH64 = Architecture(("aarch64", "arm64", "ARM64"), "aarch64-linux-gnu", "qemu-aarch64 -cpu {}")
ARMV7 = Architecture(("armv7l", "armv8l", "armv7-a", "armv7", "arm"), "arm-linux-gnueabihf", "qemu-arm -cpu {}")
HEXAGON = Architecture(("hexagon", "Hexagon"), "hexagon-linux-musl", "qemu-hexagon -cpu {}", needs_zig=True)
RISCV64 = Architecture(("riscv64",), "riscv64-linux-musl", "qemu-riscv64 -cpu {}", needs_zig=True)
WASM32 = Architecture(("wasm32",), "wasm32-wasi", "node --no-warnings {}", "nodejs", needs_zig=True)
CORTEX_M = Architecture(
    ("cortex-m",),
    "arm-none-eabi",
    "qemu-system-arm -M {} -nodefaults -display none -semihosting -icount shift=7,sleep=off -kernel",
    "qemu-system-arm",
    "gcc-arm-none-eabi libnewlib-arm-none-eabi",
)


@dataclass(frozen=True)
class Memory:
    """A microcontroller's flash and RAM. Only the emulated boards' linker script needs the addresses."""

    flash: int | None  # bytes; None if it is not known
    ram: int | None
    flash_start: int = 0
    ram_start: int = 0x2000_0000


@dataclass(frozen=True)
class Custom:
    """What a target of the user's own adds to its base. `crosskern.build.target_file` reads it."""

    base: str
    file: Path
    reading: str  # differs each time that the file is read: a build may depend on files that crosskern never sees
    settings: str  # its keys that a build depends on, as they were typed
    toolchain: Path | None = None
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    port: tuple[Path, ...] = ()
    linker_script: Path | None = None
    emulator: tuple[str, ...] = ()
    flash: tuple[str, ...] = ()
    serial: str = ""
    baud: int = 0
    wait: float = 0  # seconds, for a serial board that is in use

    @property
    def compiles_its_own_way(self) -> bool:
        return bool(self.toolchain or self.flags)

    @property
    def runs_its_own_way(self) -> bool:
        return bool(self.emulator or self.serial)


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


_UNKNOWN = Memory(None, None)
_FLOATS = Multiplier(("float32",), "float32")
_WORDS = Multiplier(("int16", "int8", "uint8"), "int16")


@dataclass(frozen=True)
class Target:
    """A kind of processor on a platform. Its toolchain file is `toolchains/<name>.cmake`."""

    name: str
    simd: str  # the header under templates/simd
    lanes: int  # 32-bit values in a vector
    registers: int  # vector registers that a tile may fill
    floats: Multiplier = _FLOATS
    words: Multiplier = _WORDS  # `WordProducts` in the SIMD header
    bytes: Multiplier | None = None  # `ByteProducts`
    byte_matrices: Multiplier | None = None  # for kernels/matrix_dot.h
    byte_kernel: Literal["", "dsp_dot", "helium_dot"] = ""  # one of its own that takes `bytes`, in templates/kernels
    integer_registers: int = 0  # that a tile may fill, on a core that keeps integers apart from floats
    low_bit: Literal["Lookup", "Popcount", "Vlut"] = "Popcount"  # the method for 1-bit weights
    architecture: Architecture | None = None  # None is the host's, whichever that is
    flags: tuple[str, ...] = ()
    oldest_compilers: str = ""  # that know its flags, where some C++17 compilers do not
    features: tuple[str, ...] = ()  # as /proc/cpuinfo names them
    emulated_cpu: str = ""  # the oldest core that qualifies, so that a newer instruction faults; or qemu has none
    alignment: int = 64  # of the arena, the weights and each tensor in them: a cache line, or a vector if that is more
    unit: str = "cpu"  # what the manifest calls the part of the processor that this record describes
    scalar_core: Target | None = None  # beside a vector unit for integers: what runs everything else
    has_device: bool = False  # Ascend's units run what they can as kernels, and this record describes their host
    levels: tuple[Target, ...] = ()  # if the library picks among these when it runs; from least to most preferred
    platform: Platform = LINUX
    memory: Memory = _UNKNOWN  # of the board that it runs on
    custom: Custom | None = None

    @property
    def settings(self) -> str:
        return self.custom.settings if self.custom else ""

    @property
    def base_name(self) -> str:
        """The name under which suite.toml and the inventory of boards know it."""
        return self.custom.base if self.custom else self.name

    @property
    def is_microcontroller(self) -> bool:
        """Memory then comes before speed, and integer layers use no floats."""
        return self.platform == BARE_METAL

    @property
    def counts_instructions(self) -> bool:
        """Whether its runner's clock advances by `INSTRUCTION_NANOSECONDS` for each one."""
        return self.architecture == CORTEX_M and not (self.custom and self.custom.runs_its_own_way)

    @property
    def has_hvx(self) -> bool:
        return self.unit == "hvx"

    @property
    def can_offload(self) -> bool:
        return self.has_device or self.scalar_core is not None

    @property
    def has_byte_dot(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane."""
        return self.bytes is not None and self.bytes.instructions == 1 and not self.byte_kernel

    @property
    def has_shared_library(self) -> bool:
        return self.platform.has_shared_libraries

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
_BOARD = Memory(4 << 20, 4 << 20)
_CORTEX_M0 = Target(
    "cortex-m0",
    "scalar.h",
    lanes=1,
    registers=7,
    architecture=CORTEX_M,
    flags=("-mthumb", "-mcpu=cortex-m0"),
    emulated_cpu=f"microbit -global nrf51-soc.flash-size={_BOARD.flash} -global nrf51-soc.sram-size={_BOARD.ram}",
    alignment=8,
    platform=BARE_METAL,
    memory=_BOARD,
)
_SIGNED_BYTES = Multiplier(("int8",), "int8")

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
            platform=replace(_STATIC_LINUX, has_threads=False),
        ),
        Target(
            "riscv64-rvv",
            "rvv.h",
            lanes=4,
            registers=30,
            architecture=RISCV64,
            flags=("-march=rv64gcv", "-fno-tree-vectorize", "-fno-tree-slp-vectorize"),  # see `truncated` in its header
            features=("v",),
            emulated_cpu="rv64,v=true,vext_spec=v1.0,vlen=128",
            platform=_STATIC_LINUX,
        ),
        Target(
            "wasm-simd128",
            "wasm.h",
            lanes=4,
            registers=14,
            words=Multiplier(("int16",), "int16", group=2, instructions=2),
            architecture=WASM32,
            flags=("-msimd128",),
            emulated_cpu="{templates}/runner/wasi.mjs",
            platform=WASI,
        ),
        _CORTEX_M0,
        replace(
            _CORTEX_M0,
            name="cortex-m4",
            simd="dsp.h",
            registers=28,
            integer_registers=11,
            bytes=_SIGNED_BYTES,
            byte_kernel="dsp_dot",
            flags=("-mthumb", "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
            emulated_cpu="mps2-an386",
        ),
        replace(
            _CORTEX_M0,
            name="cortex-m55",
            simd="helium.h",
            lanes=4,
            registers=8,
            bytes=_SIGNED_BYTES,
            byte_kernel="helium_dot",
            flags=("-mthumb", "-mcpu=cortex-m55", "-mfloat-abi=hard"),
            emulated_cpu="mps3-an547",
            alignment=16,
            memory=replace(_BOARD, flash_start=0x6000_0000, ram_start=0x2100_0000),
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
ASCEND = replace(
    TARGETS["generic"], name="ascend-910b", unit="ascend", has_device=True, platform=replace(LINUX, has_threads=False)
)
NAMED = TARGETS | ANY_LEVEL | {ASCEND.name: ASCEND}
