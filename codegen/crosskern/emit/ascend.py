"""The files of `ascend-910b` beside its host code: the kernels, the table that launches them, and their build."""

from dataclasses import dataclass

from crosskern.emit.mlir import Kernel, kernel
from crosskern.emit.templates import read_template, render
from crosskern.lowering.arena import aligned
from crosskern.lowering.memory import Buffer, address
from crosskern.lowering.plan import Plan, Step

_PAGE = 512  # bytes of device memory between its parts, and after the last: a transfer may read whole blocks


@dataclass(frozen=True)
class Operand:
    """The bytes of a buffer that a kernel touches."""

    memory: str  # on the host, as C++
    offset: int  # into that
    size: int
    device_offset: int
    is_written: bool
    is_shared: bool  # the host uses it too


def ascend_files(name: str, plan: Plan) -> dict[str, bytes]:
    folder, steps = f"src/{plan.target.name}", {n: x for n, x in enumerate(plan.steps) if x.is_offloaded}
    kernels = {n: kernel(step) for n, step in steps.items()}
    names: dict[Kernel, str] = {}
    for n, step in steps.items():
        names.setdefault(kernels[n], f"{name}_{step.name}_{n}")
    weights_offset = aligned(plan.arena_size, _PAGE)
    places, size = _device_places(plan, weights_offset)
    on_host = {buffer for step in plan.steps if not step.is_offloaded for buffer in step.buffers}
    launches = [
        (n, step, names[kernels[n]], [_operand(plan, step, x, places[x], x in on_host) for x in step.buffers])
        for n, step in steps.items()
    ]
    values = {"name": name, "kernels": names}
    memory = {"weights_offset": weights_offset, "weights_size": len(plan.weights), "device_size": size}
    return {
        **{f"{folder}/{title}.mlir": render("kernel.mlir", title=title, kernel=x) for x, title in names.items()},
        f"{folder}/launch.cpp": render("launch.cpp", **values, **memory, launches=launches),
        f"{folder}/kernels.cmake": render("kernels.cmake", **values),
        f"{folder}/binaries.S": render("binaries.S", **values),
        "cmake/ascend_kernel.cmake": read_template("kernels/ascend_kernel.cmake"),
        "runner/own_streams.h": read_template("runner/own_streams.h"),
        **{f"src/kernels/{x}": read_template(f"kernels/{x}") for x in ("ascend.h", "ascend_cpu.h", "ascend_device.h")},
    }


def _device_places(plan: Plan, weights_offset: int) -> tuple[dict[Buffer, int], int]:
    """Lays out the device's memory: the arena, the weights, and then the caller's tensors. Also returns its size."""
    places, size = {}, aligned(weights_offset + len(plan.weights), _PAGE)
    starts = {"arena": 0, "weights": weights_offset}
    for buffer in dict.fromkeys(buffer for step in plan.steps if step.is_offloaded for buffer in step.buffers):
        if buffer.space in starts:
            places[buffer] = starts[buffer.space] + plan.offsets[buffer]
        else:
            places[buffer], size = size, aligned(size + buffer.nbytes, _PAGE)
    return places, size + _PAGE


def _operand(plan: Plan, step: Step, buffer: Buffer, place: int, is_used_on_host: bool) -> Operand:
    addresses = [address(e) for e in step.loads if e.value is buffer]
    start, stop = min(x.low for x in addresses), max(x.high for x in addresses) + 1
    skipped, size = start * buffer.dtype.itemsize, (stop - start) * buffer.dtype.itemsize
    memory = buffer.space if buffer in plan.offsets else f"{buffer.space}[{buffer.port}]"
    is_shared = {"weights": False, "arena": is_used_on_host}.get(buffer.space, True)
    return Operand(memory, plan.offsets.get(buffer, 0) + skipped, size, place + skipped, step.writes(buffer), is_shared)
