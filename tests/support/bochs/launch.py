"""Runs a statically linked x86-64 program on Bochs's Tiger Lake, as `qemu-x86_64` would on a processor of its own.

The PC boots rom.cpp, which leaves each request at the start of the disk and stops in Bochs's debugger. This script
answers it there and continues. The program has its standard streams and 512 MiB of memory, but no files or threads.
"""

import argparse
import io
import mmap
import os
import re
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path

MEMORY = 512 << 20  # as in rom.cpp; Bochs's start-up time grows with its square
PAGE = 4096
COPIES = 0x300000  # of instructions; it lies between the page tables and the program
ET_EXEC, PT_LOAD, PT_INTERP, PF_X, PF_W = 2, 1, 3, 1, 2
READ, WRITE, KILL, EXIT, LOAD = 0, 1, 62, 231, 1000
HEADER = struct.Struct("3Q")  # the call, its first argument and the size of the data
SETTINGS = """
cpu: model=tigerlake, ips=10000000, reset_on_triple_fault=0
memory: guest={mebibytes}, host={mebibytes}
romimage: file="{rom}"
vgaromimage: file="{rom}"
ata0-master: type=disk, path=/dev/fd/{disk}, mode=flat, cylinders=1, heads=16, spt=63
display_library: term
magic_break: enabled=1
pci: enabled=0
plugin_ctrl: speaker=0, serial=0, parallel=0, biosdev=0, gameport=0, iodebug=0
sound: driver=dummy
info: action=ignore
panic: action=fatal
"""
# The EVEX forms of VPEXTRW and VPINSRB with a displacement of one byte, up to their ModRM byte.
MISREAD = re.compile(
    b"\x62[%s](?:\x7d\x08\x15|[%s][\0\x08]\x20)[\x40-\x7f]"
    % (re.escape(bytes(range(3, 256, 16))), re.escape(bytes(range(5, 128, 8))))
)


def words(*values):
    return struct.pack(f"{len(values)}Q", *values)


def jump(origin, destination):
    return struct.pack("<Bi", 0xE9, destination - origin - 5)


def redirect_misread(code, address, copies):
    """Bochs 2.7 scales the displacements of MISREAD wrongly, so each becomes a jump to a copy that has four bytes."""
    for match in list(MISREAD.finditer(code)):
        start, (*head, modrm) = match.start(), match[0]
        end = match.end() + (3 if modrm & 7 == 4 else 2)
        *sib, displacement, lane = struct.unpack(f"{end - match.end()}b", code[match.end() : end])
        displacement *= 2 if head[4] == 0x15 else 1
        code[start : start + 5] = jump(address + start, COPIES + len(copies))
        copies += struct.pack(f"<5sB{len(sib)}bib", bytes(head), modrm + 0x40, *sib, displacement, lane)
        copies += jump(COPIES + len(copies), address + end)


def feature_caches(program):
    """The addresses at which templates/kernels/processor.h keeps what cpuid has told it."""
    symbols = subprocess.run(["nm", "--demangle", program], capture_output=True, check=True).stdout.splitlines()
    return [int(line[:16], 16) for line in symbols if line.endswith(b"processor::has(unsigned int)::answer")]


def image(command, stack_size, claims_every_feature):
    """Lays a process out for `boot` in rom.cpp: a header, then the ELF file's segments and the stack's."""
    elf = Path(command[0]).read_bytes()
    kind, entry, table, count = struct.unpack_from("<16xH6xQQ16xH", elf)
    headers = [struct.unpack_from("<IIQQ8xQQ", elf, table + 56 * n) for n in range(count)]
    if kind != ET_EXEC or any(header[0] == PT_INTERP for header in headers):
        sys.exit(f"{command[0]} is not statically linked")
    segments, copies = [], bytearray()
    for kind, flags, offset, address, stored, size in headers:
        if kind == PT_LOAD:
            data = bytearray(elf[offset : offset + stored])
            if flags & PF_X:
                redirect_misread(data, address, copies)
            segments.append((address, size, data, mmap.PROT_WRITE if flags & PF_W else mmap.PROT_READ))
    end = -(-max(address + size for address, size, *_ in segments) // PAGE) * PAGE
    segments.append((COPIES, len(copies), copies, mmap.PROT_READ))
    if claims_every_feature:
        segments += [(address, 4, b"\xff" * 4, mmap.PROT_WRITE) for address in feature_caches(command[0])]

    top = MEMORY - 2 * PAGE
    strings = [os.fsencode(word) + b"\0" for word in command]
    pointers = [top + PAGE + sum(map(len, strings[:n])) for n in range(len(strings))]
    auxiliary = (3, segments[0][0] + table, 5, count, 6, PAGE, 25, top, 0, 0)  # AT_PHDR, AT_PHNUM, AT_PAGESZ, AT_RANDOM
    start = words(len(command), *pointers, 0, 0, *auxiliary).ljust(PAGE, b"\0") + b"".join(strings)
    segments += [(top - stack_size, stack_size, b"", mmap.PROT_WRITE), (top, 2 * PAGE, start, mmap.PROT_WRITE)]

    parts = [words(address, size, len(data), access) + data for address, size, data, access in segments]
    return io.BytesIO(words(entry, top, end, top - stack_size - 256 * PAGE, len(parts)) + b"".join(parts))


def run(rom, process):
    """Returns the exit status, which is negative for a signal."""
    disk = os.memfd_create("disk")
    os.truncate(disk, 16 * 63 * 512)
    settings = SETTINGS.format(rom=rom, disk=disk, mebibytes=MEMORY >> 20).strip().splitlines()
    bochs = subprocess.Popen(
        ["setpriv", "--pdeathsig", "KILL", "bochs-bin", "-q", "-f", "/dev/null", *settings],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[disk],
        env={"PATH": os.environ["PATH"], "TERM": "dumb"},
    )
    while True:
        os.write(bochs.stdin.fileno(), b"continue\n")
        log = b""
        while b"Magic breakpoint" not in (line := bochs.stdout.readline()):
            log += line
            if not line or b"PANIC" in line:
                sys.exit(f"Bochs stopped:\n{log.decode(errors='replace')}")
        call, argument, size = HEADER.unpack(os.pread(disk, HEADER.size, 0))
        if call == EXIT:
            return argument & 255
        if call == KILL:
            return -argument
        if call == WRITE:
            with open(argument, "wb", closefd=False) as stream:
                stream.write(os.pread(disk, size, HEADER.size))
        else:
            data = process.read(size) if call == LOAD else os.read(argument, size)
            os.pwrite(disk, HEADER.pack(call, argument, len(data)) + data, 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rom", required=True)
    parser.add_argument("-s", type=int, default=8 << 20, help="the size of the stack in bytes")
    parser.add_argument("--claim-every-feature", action="store_true", help="for AVX-VNNI, which cpuid denies")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    status = run(arguments.rom, image(arguments.command, arguments.s, arguments.claim_every_feature))
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(-status)
    sys.exit(status)
