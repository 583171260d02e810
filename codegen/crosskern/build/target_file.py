"""Reads a --target-file: targets of the user's own, each a built-in one with another toolchain or way to run."""

import re
import shlex
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from crosskern.errors import InputError
from crosskern.system.validation import Table, check_version, parse, read_toml
from crosskern.targets import BARE_METAL, CORTEX_M, NAMED, TARGETS, Custom, Memory, Target

FORMAT_VERSION = 1
_Words = str | list[str]  # text is split as a shell would split it
_Size = Annotated[int, Field(ge=1)] | None


class _Keys(Table):
    base: str
    platform: Literal["bare-metal"] | None = None
    toolchain: str | None = None
    flags: _Words = ""
    link_flags: _Words = ""
    port: str | list[str] = Field(default_factory=list)
    linker_script: str | None = None
    flash_size: _Size = None
    ram_size: _Size = None
    emulator: _Words = ""
    flash: _Words = ""
    serial: str = ""
    baud: Annotated[int, Field(ge=1, le=2**31 - 1)] = 115200


def read_target_file(path: Path | None, wait: float = 0) -> dict[str, Target]:
    """`wait` is how many seconds to wait for a serial board that is in use."""
    if path is None:
        return {}
    tables = read_toml(path)
    check_version(tables.pop("format_version", 1), FORMAT_VERSION, path)
    if loose := [name for name, table in tables.items() if not isinstance(table, dict)]:
        raise InputError(f"{path}: {loose[0]} is outside any target; put a line such as [my-board] above it")
    if not tables:
        raise InputError(f'{path} has no target; add a table such as [my-board] with base = "cortex-m4"')
    return {name: _target(name, table, path, wait) for name, table in tables.items()}


def _target(name: str, table: object, path: Path, wait: float) -> Target:
    origin, file = f"{path}: [{name}]", path.absolute()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise InputError(f"{origin}: start a target's name with a letter, and use only letters, digits, - and _")
    if name.lower() in (*NAMED, "native", "all", "compiler", "cortex-m", "kernels", "simd"):
        raise InputError(f"{origin}: that name is taken; choose one of your own, and give a built-in target as base")
    keys = parse(_Keys, table, origin)
    if not (base := TARGETS.get(keys.base)):
        raise InputError(f"{origin}: there is no base {keys.base!r}; choose from {', '.join(TARGETS)}")

    def words(key: str) -> tuple[str, ...]:
        value = getattr(keys, key)
        try:
            found = tuple(shlex.split(value) if isinstance(value, str) else value)
        except ValueError as error:
            raise InputError(f"{origin}: cannot split {key} ({error}); write it as a list of words") from None
        found = tuple(word.replace("{folder}", str(file.parent)) for word in found)
        return tuple(checked(key, word) for word in found) if key.endswith("flags") else found

    def checked(key: str, text: str) -> str:
        if bad := re.search(r"[;\0\n\r]|\$<", text):
            raise InputError(f"{origin}: {key} has {bad[0]!r} in it, which CMake cannot pass on; do without it")
        return text

    def existing(key: str, given: str) -> Path:
        if not (found := Path(checked(key, str(file.parent / Path(given).expanduser())))).is_file():
            raise InputError(f"{origin}: {key} names {found}, which is not a file; a path starts at {file.parent}")
        return found

    def command(key: str) -> tuple[str, ...]:
        if not (given := words(key)):
            return ()
        if key == "flash" and not any("{program}" in word for word in given):
            raise InputError(f"{origin}: flash does not say where the image goes; put {{program}} in its place")
        program = str(file.parent / Path(given[0]).expanduser()) if "/" in given[0] else given[0]
        return (program, *given[1:], *([] if any("{program}" in word for word in given) else ["{program}"]))

    custom = Custom(
        base.name,
        file,
        uuid.uuid4().hex,
        keys.model_dump_json(exclude_defaults=True, exclude={"emulator", "flash", "serial", "baud"}),
        toolchain=None if keys.toolchain is None else existing("toolchain", keys.toolchain),
        flags=words("flags"),
        link_flags=words("link_flags"),
        port=tuple(existing("port", x) for x in ([keys.port] if isinstance(keys.port, str) else keys.port)),
        linker_script=None if keys.linker_script is None else existing("linker_script", keys.linker_script),
        emulator=command("emulator"),
        flash=command("flash"),
        serial=keys.serial and str(file.parent / Path(keys.serial).expanduser()),
        baud=keys.baud,
        wait=wait,
    )
    own = Memory(None, None) if custom.port else base.memory
    memory = replace(own, flash=keys.flash_size or own.flash, ram=keys.ram_size or own.ram)
    target = replace(base, name=name, custom=custom, memory=memory)
    target = replace(target, platform=BARE_METAL) if keys.platform else target
    if base.name == "cortex-m4" and any(re.match(r"-mcpu=cortex[-_]m(7|33)", flag) for flag in custom.flags):
        target = replace(target, emulated_cpu="mps2-an500")  # the same board with an M7, whose FPU both have
    if "baud" in keys.model_fields_set and not keys.serial:
        raise InputError(f"{origin}: baud is for a board on a serial line; add serial and flash, or leave baud out")
    if problem := _contradiction(target, custom, base):
        raise InputError(f"{origin}: {problem}")
    return target


def _contradiction(target: Target, custom: Custom, base: Target) -> str:
    if custom.emulator and (custom.serial or custom.flash):
        return "it has both an emulator and a board; keep one, or make two targets"
    if bool(custom.serial) != bool(custom.flash):
        return "a board needs both flash, the command that programs it, and serial, its port"
    if not target.is_microcontroller and (custom.serial or custom.port or custom.linker_script):
        return 'serial, port and linker_script are for bare metal; choose a Cortex-M, or add platform = "bare-metal"'
    if target.platform != base.platform and base.scalar_core:
        return f"{base.name} cannot be moved to bare metal; leave platform out"
    if target.platform != base.platform and not (custom.toolchain and custom.port and custom.runs_its_own_way):
        return f"on bare metal, {base.name} needs a toolchain, a port, and an emulator or a serial board"
    if base.architecture == CORTEX_M and not custom.port and (custom.serial or custom.linker_script):
        return "a board of your own needs port, the sources of its start-up code and of its serial line"
    if custom.port and not custom.runs_its_own_way:
        return "a port needs a way to run: emulator, or flash and serial"
    sizes = {"flash_size": (target.memory.flash, base.memory.flash), "ram_size": (target.memory.ram, base.memory.ram)}
    for key, (size, emulated) in sizes.items():
        if size and emulated and size > emulated and not custom.port:
            return f"{key} is more than the emulated board's {emulated:,}; a larger board needs a port of its own"
    return ""


def change_since(settings: str, target: Target) -> str:
    """Says so if a project or an export was made with other settings than its target has now."""
    if not target.custom or settings == target.settings:
        return ""
    return f"was made with {settings}, which is not what {target.custom.file} now says of {target.name}"
