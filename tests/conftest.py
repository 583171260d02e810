import gc
import os
import re
import shutil
import subprocess
from contextlib import closing
from ctypes.util import find_library
from pathlib import Path

import platformdirs
import pytest

from crosskern.build import ascend, host
from crosskern.targets import ASCEND, TARGETS

pytest.register_assert_rewrite("tests.support")
from tests.support import bochs  # noqa: E402
from tests.support.models import ROOT, missing  # noqa: E402
from tests.support.slow import SLOW_TESTS  # noqa: E402

# The idle threads of OpenBLAS and OpenMP spin, in every process that the tests start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tests that move the home folder would have Zig build its C library again.
os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", platformdirs.user_cache_dir("zig"))
_CORPUS = os.environ.get("CROSSKERN_CORPUS") and Path(os.environ["CROSSKERN_CORPUS"]).resolve()

# The tests that these targets get in `make test`, unless native. `make test-all` gives each target every test.
_INTEGER_KERNELS = "tests/kernels/.*(integer|quantised|small_cases|for_size)"
_EDGES = (
    "tests/(kernels/test_(numerics|quantised|sequences)|emit/test_(offload|rejections)|importers/test_tflite_corpus)"
)
_SHORT_EDGES = f"(?!.*(a_long_product|a_long_row))(?:{_EDGES})"
_COMPILER = "tests/(kernels|importers|emit|lowering|runners|plugins)/|.*low_bit_networks"
_QUICK_TESTS = {
    "x86-avx512": "tests/kernels/",
    "generic": "tests/(kernels/test_(numerics|quantised|properties.*matches)|emit/test_rejections|lowering/)",
    "x86-avx2": f"(?!.*(node_tests|test_onnx_quantised))(?:{_COMPILER})|tests/(debugging|optables)/",
    **dict.fromkeys(["armv7-neon", "aarch64-neon"], rf"(?!.*test_onnx_quantised.*False\])(?:{_COMPILER})"),
    "hexagon-hvx": f"{_INTEGER_KERNELS}|{_EDGES}|.*(hvx.py|binary|routines|low_bit_networks|tflite.py|lowering/)",
    "aarch64-dotprod": f"(?!.*small_cases)(?:{_INTEGER_KERNELS}|{_SHORT_EDGES}|tests/kernels/test_inner_loops)",
    **dict.fromkeys(["x86-avxvnni", "aarch64-i8mm"], f"(?!.*small_cases){_INTEGER_KERNELS}"),
    **dict.fromkeys(["cortex-m4", "cortex-m55"], f"{_SHORT_EDGES}|tests/kernels/.*integer|.*low_bit_networks"),
    **dict.fromkeys(["cortex-m0", "riscv64-rvv", "wasm-simd128"], _SHORT_EDGES),
}
# Cases that `make test` leaves to `make test-all`, since another case of the same test takes nearly the same path.
_REPEATS = re.compile(
    r"tests/boards/test_(running|trouble).*(dropbear|armv7-neon)"
    r"|.*(a_killed_generate|generate_on_a_full_disk).*\[new\]"
    r"|.*a_cluster_that_goes_away.*\[scheduler"
    r"|.*(fifty_layers.*tflite|the_(cmake|make)_recipes.*(neon|generic)|same_bits\[armv7)"
)
# The tests that start the static runner from their own process. With sanitisers, it is linked dynamically.
_FITS_BOCHS = re.compile("tests/(kernels/|importers/|verification/test_corpus|emit/test_rejections)(?!.*sanitisers)")


def pytest_configure(config):
    config.addinivalue_line("markers", "other_target: runs on another target than the native one; not in `make check`")
    gc.set_threshold(50_000)  # as in the command: imports and graphs make many objects and little garbage


def pytest_sessionstart(session):
    """Output is wrapped to the window, which must not split a phrase that a test looks for."""
    if session.config.pluginmanager.has_plugin("terminalreporter"):
        writer = session.config.get_terminal_writer()
        writer.fullwidth = shutil.get_terminal_size().columns  # pytest's own stays as it is
    os.environ["COLUMNS"] = "500"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    (native,) = host.resolve_targets(["native"])
    items[:] = [item for item in items if not _is_left_out(item, native)]
    others = [name for name in TARGETS if name != native.name]
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("target") in others:
            item.add_marker("other_target")


def _is_left_out(item, native):
    """Whether to drop a repeat, or a test for one of the `target` fixture's own targets."""
    if not SLOW_TESTS and _REPEATS.match(item.nodeid):
        return True
    name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    if name in (None, native.name) or any("target" in mark.args[0] for mark in item.iter_markers("parametrize")):
        return False
    if bochs.is_needed(TARGETS[name]) and not _FITS_BOCHS.match(item.nodeid):
        return True
    return not (SLOW_TESTS or re.match(_QUICK_TESTS.get(name, ""), item.nodeid))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all of TensorFlow and PyTorch


@pytest.fixture(scope="session", autouse=True)
def _strict_builds_in_a_fresh_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("CROSSKERN_CACHE", str(shared / "cache"))
        patch.setenv("CXXFLAGS", "-Werror")
        patch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", str(ROOT / "tests/support/launcher.sh"))
        patch.setenv("TESTS_ALLOCATOR", find_library("tcmalloc_minimal") or "")
        patch.setenv("TESTS_CCACHE", shutil.which("ccache") or "")
        patch.setenv("CCACHE_DIR", str(shared / "ccache"))
        patch.setenv("TESTS_HEADERS", str(shared))
        yield


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Each target in turn. In CI, one that is not installed fails."""
    chosen = TARGETS[request.param]
    if bochs.is_needed(chosen):
        if not (bochs.host_is_x86() and _FITS_BOCHS.match(request.node.nodeid)):
            pytest.skip(f"this needs a processor that runs {chosen.name}")
        monkeypatch.setattr(host, "emulator", bochs.emulator)
    if not host.is_installed(chosen):
        missing(f"the toolchain of {chosen.name} is missing; run `make setup`")
    return chosen


@pytest.fixture
def ascend_compiler(monkeypatch):
    """The path of Huawei's compiler. The kernels then run on the CPU, even where CANN is installed."""
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    if not (path := ascend.programs()["CROSSKERN_BISHENGIR_COMPILE"].path):
        pytest.skip("ascendnpu-ir is not installed; it has wheels only for Linux on x86-64 and AArch64")
    if not (tool := host.compiler(ASCEND)).is_found:
        missing(tool.problem(ASCEND))
    return Path(path)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The home folder and the working folder are the lab's."""
    from tests.support.lab import SERVERS, Lab, server_program

    if not all(map(server_program, SERVERS)) or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        missing("the tests of boards need OpenSSH, Dropbear and the right to make namespaces; run `make setup`")
    with closing(Lab(tmp_path / "lab")) as made:
        monkeypatch.setenv("HOME", str(made.folder))
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        monkeypatch.chdir(made.folder)
        yield made


@pytest.fixture
def corpus():
    if not _CORPUS:
        pytest.skip("CROSSKERN_CORPUS does not name a folder of real models")
    return _CORPUS
