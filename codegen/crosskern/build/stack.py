"""Follows the calls in a Cortex-M runner's machine code, to bound the stack that a run of its model can take."""

import re
import shutil
import subprocess
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from crosskern.build.cmake import Products

_FUNCTION = re.compile(r"^([0-9a-f]+) <(.+)>:$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t(\S+)\t?(.*)$", re.MULTILINE)
_BRANCH = re.compile(r"b(l|eq|ne|cs|cc|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?(\.[nw])?")
_REALIGNMENT = 16  # bytes: the most that a function can lose by aligning its frame


@dataclass(frozen=True)
class Survey:
    stack: int | None  # bytes; None if the code does something that cannot be followed
    library_code: int  # bytes of the C library's and the compiler's routines that a run can reach


@dataclass
class _Function:
    name: str
    size: int = 0
    frame: int | None = 0  # the sum of all that it takes from the stack, on whichever path
    callees: set[int] = field(default_factory=set)  # addresses, not always of a function's start
    pointer_calls: int = 0


def survey(products: Products) -> Survey | None:
    """Returns None without GNU's disassembler, or for a runner without symbols."""
    if not (objdump := shutil.which("arm-none-eabi-objdump")):
        return None
    functions = _functions(_output(objdump, "-d", "-marmv8.1-m.main", "--no-show-raw-insn", products.runner))
    own = set(re.findall(r"F \.text\S*\s+\S+ (?:\.hidden )?(\S+)", _output(objdump, "-t", products.static_library)))
    entries = [start for start, f in functions.items() if f.name in (f"{products.name}_run", f"{products.name}_reset")]
    # The C interface reaches the steps through a pointer. Any other such call, as with -mlong-calls, is not followed.
    interface = f"{products.name}_run", f"{products.name}_run_steps"
    levels = {start for start, f in functions.items() if re.search(rf"\d{products.name}_run_(?!steps)", f.name)}
    steps = {start for start, f in functions.items() if f.name == interface[1]}

    def called(start: int) -> set[int]:
        function = functions[start]
        starts = {max(s for s in functions if s <= address) for address in function.callees}
        return (starts | (levels | steps if function.pointer_calls else set())) - {start}

    graph, waiting = dict[int, set[int]](), set(entries)
    while waiting:
        graph |= {start: called(start) for start in waiting}
        waiting = set[int]().union(*graph.values()) - graph.keys()
    reached = [functions[start] for start in graph]
    is_followed = all(f.pointer_calls <= (f.name in interface) for f in reached)
    is_bounded = is_followed and all(f.frame is not None for f in reached)
    library = sum(f.size for f in (reached if is_followed else functions.values()) if own and f.name not in own)
    return Survey(_deepest(functions, graph) if is_bounded else None, library) if entries else None


def _deepest(functions: dict[int, _Function], graph: dict[int, set[int]]) -> int:
    """Hand-written routines jump into each other. None is recursive, so a circle of them counts once."""
    graph = {start: set(callees) for start, callees in graph.items()}
    frames = {start: functions[start].frame or 0 for start in graph}
    while True:
        try:
            order = list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            first, *others = circle = set(error.args[1])
            for other in others:
                frames[first] += frames.pop(other)
                graph[first] |= graph.pop(other)
            graph = {s: {first if c in circle else c for c in callees} - {s} for s, callees in graph.items()}
        else:
            for start in order:
                frames[start] += max((frames[callee] for callee in graph[start]), default=0)
            return max(frames.values())


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, check=False, text=True, errors="replace").stdout


def _functions(listing: str) -> dict[int, _Function]:
    _, *parts = _FUNCTION.split(listing)
    starts = [int(start, 16) for start in parts[::3]]
    functions = {}
    for start, following, name, text in zip(starts, [*starts[1:], None], parts[1::3], parts[2::3], strict=False):
        instructions = [(int(at, 16), operation, operands) for at, operation, operands in _INSTRUCTION.findall(text)]
        functions[start] = function = _function(name, instructions)
        function.size = instructions[-1][0] + 4 - start if instructions else 0
        if following and not _ends(instructions):
            function.callees.add(following)
    return functions


def _ends(instructions: list[tuple[int, str, str]]) -> bool:
    """Whether the code cannot run on into the next function, as a hand-written routine with two entries does."""
    code = [(op, text) for _, op, text in instructions if not re.match(r"\.|nop|movs$", op)]
    return not code or bool(re.fullmatch(r"(b|bl|bx|udf)(\.[nw])?", code[-1][0]) or "pc" in code[-1][1])


def _function(name: str, instructions: list[tuple[int, str, str]]) -> _Function:
    function, frame, adjustments = _Function(name), 0, 0
    words = {at: int(text, 16) for at, operation, text in instructions if operation == ".word"}
    loaded: dict[str, int | None] = {}  # the registers that hold a literal
    for _, operation, text in instructions:
        if _BRANCH.fullmatch(operation) and (address := re.match(r"([0-9a-f]+) <", text)):
            function.callees.add(int(address[1], 16))
        elif operation.startswith("blx") or (operation.startswith("bx") and text.strip() != "lr"):
            function.pointer_calls += 1
        elif re.match(r"v?push", operation) or (re.match(r"v?stmdb", operation) and text.startswith("sp!")):
            frame += _register_bytes(text)
        elif below := re.search(r"\[sp, #-(\d+)\]!", text):
            frame += int(below[1])
        elif operation.startswith("ldr") and (literal := re.match(r"(\w+), \[pc.*[@;] \(?([0-9a-f]+)", text)):
            loaded[literal[1]] = words.get(int(literal[2], 16))
        elif operation.startswith("mov") and text.startswith("sp,"):
            frame += _REALIGNMENT
        elif operation.startswith("sub") and (size := re.match(r"sp, (?:sp, )?#(\d+)", text)):
            frame += int(size[1])
        elif moved := re.fullmatch(r"(add|sub)\S* sp, (?:sp, )?([a-z]\w+)", f"{operation} {text}".strip()):
            # ARMv6-M adds a large frame's size from a register. Only the first such addition makes room.
            word, adjustments = loaded.get(moved[2]), adjustments + 1
            if moved[1] == "sub" or (adjustments == 1 and word is None):
                function.frame = None
            frame += 2**32 - word if word and word >= 2**31 else 0
        elif not operation.startswith(("str", "cmp", "tst")):
            loaded.pop(text.partition(",")[0], None)
    function.frame = None if function.frame is None else frame
    return function


def _register_bytes(text: str) -> int:
    """The size of a list such as {r4, r5, lr} or {d8-d15}."""
    total = 0
    for item in text.partition("{")[2].partition("}")[0].split(", "):
        numbers = [int(n) for n in re.findall(r"\d+", item)] or [0]
        total += (numbers[-1] - numbers[0] + 1) * (8 if item.startswith("d") else 4)
    return total
