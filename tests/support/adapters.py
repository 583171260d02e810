"""Small static libraries in the manner of other generators, and adapters for them."""

import importlib.util
from pathlib import Path

from crosskern.build.host import compiler
from crosskern.targets import TARGETS
from tests.support.models import run

_ZIG_FLAGS = {
    "hexagon-hvx": ("-target", "hexagon-linux-musl", "-mcpu=hexagonv62"),
    "riscv64-rvv": ("-target", "riscv64-linux-musl"),
    "wasm-simd128": ("-target", "wasm32-wasi"),
}
DOUBLING = "void net(const float* x, float* y) { for (int i = 0; i < 6; i++) y[i] = 2 * x[i]; }"
CALLING = """
void net(const float* x, float* y);
int crosskern_run(const void* const* inputs, void* const* outputs) { net(inputs[0], outputs[0]); return 0; }
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def archive(path, text=DOUBLING, target=TARGETS["generic"], flags=None, language="c"):
    """Compiles one source as a user would, with none of crosskern's build."""
    source, code = write(path.with_suffix(".source"), text), path.with_suffix(".o")
    flags = _ZIG_FLAGS.get(target.name, target.flags) if flags is None else flags
    run(*compiler(target).command, *flags, "-O1", "-x", language, "-c", source, "-o", code)
    is_wasm = target.name == "wasm-simd128"  # which GNU's ar cannot index
    tool = (Path(importlib.util.find_spec("ziglang").origin).with_name("zig"), "ar") if is_wasm else ("ar",)
    path.unlink(missing_ok=True)
    run(*tool, "rcs", path, code)
    return path


def doubling_code(folder, target=TARGETS["generic"]):
    """The keywords of `verify` for a library, and for an adapter that includes a header from another folder."""
    write(folder / "include/net/net.h", '#include "../types.h"\nvoid net(const real* x, real* y);')
    write(folder / "include/types.h", "typedef float real;")
    adapter = write(folder / "src/adapter.c", "#include <net/net.h>\n" + CALLING.split("\n", 2)[2])
    library = archive(folder / "lib/libnet.a", target=target)
    return {"library": library, "adapter": adapter, "adapter_flags": f"-I '{folder / 'include'}'"}
