"""How each source of a target must be compiled. CMakeLists.txt, the Makefile fragment and the manifest all say it."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from crosskern.emit import c_calls
from crosskern.emit.levels import levels_of
from crosskern.lowering.plan import Plan

COMMON_FLAGS = (
    *("-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing"),
    # On ARM, GCC would start all of a tile's loads at once, and then spill them. Clang ignores the flag.
    *("-fno-schedule-insns", "-Wno-ignored-optimization-argument"),
)
MACHINE_FLAG = "^(-m[a-z-]+=|-mthumb|--target=)"  # those of a target file's flags that the assembler gets
ARITHMETIC_FLAGS = ("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno")
# For the user's C, which the C++ compiler builds, so that no toolchain needs another. Its warnings are the user's.
C_FLAGS = ("-xc", "-std=gnu11", "-fno-strict-aliasing", "-fvisibility=hidden", "-Wno-error")
HEXAGON_FLAGS = (
    # Clang's `flatten` goes one call deep, and a tile that is not inlined leaves its registers.
    "-mllvm -inline-threshold=100000",
    # Both passes recompute which registers are live, and LLVM 22's analysis (RDF) can miss one that only a later trip
    # of a loop reads. Its scheduler then gives that register to another value.
    "-mllvm -rdf-opt=false",
    "-mllvm -disable-hexagon-amodeopt",
    # That pass takes a 32-bit product that is shifted right for a fixed-point one, which does not wrap.
    "-mllvm -hexagon-vector-combine=false",
)


@dataclass(frozen=True)
class SourceFile:
    path: str  # from the project's folder, as is any path in the flags
    flags: tuple[str, ...]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.path).stem


def source_files(plan: Plan) -> list[SourceFile]:
    """A microcontroller's flags are left to the firmware, all of which must agree on the core and the float ABI."""
    target, folder = plan.target, f"src/{plan.target.name}"
    common, own = ("-std=c++17", "-O2", *COMMON_FLAGS), target.custom.flags if target.custom else ()
    if target.has_device:  # only CMake builds its kernels
        return []
    if target.scalar_core:
        core = tuple(word for flag in HEXAGON_FLAGS for word in flag.split())
        units = {"model": core, "vector": (*core, *target.flags)}
    else:
        units = {"model": () if target.is_microcontroller else target.flags}
        units |= {level.target.name: level.target.flags for level in levels_of(plan) if level is not plan}
    code = [SourceFile(f"{folder}/{unit}.cpp", (*common, *units[unit], *own, *ARITHMETIC_FLAGS)) for unit in units]
    c_flags = (*C_FLAGS, "-O2", *units["model"], *own, *ARITHMETIC_FLAGS)
    code += [SourceFile(unit.path, c_flags) for unit in c_calls.units(plan)]
    machine = (flag for flag in own if re.match(MACHINE_FLAG, flag))
    return [*code, SourceFile(f"{folder}/weights.S", (f"-I{folder}", *machine))]
