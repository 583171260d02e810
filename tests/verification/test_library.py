import json
import shutil

import numpy as np
import pytest

from crosskern import InputError, verify
from crosskern.build.host import runs_natively
from crosskern.importers import load_graph
from crosskern.network import build
from crosskern.targets import TARGETS
from tests.support.compilers import before_each_run, wrap_compiler
from tests.support.libraries import GENERIC, blueoils, compiled
from tests.support.models import RAMP, crosskern, doubling_model, node, save_case, save_onnx

_RUNNABLE = [t for t in TARGETS.values() if t.emulated_cpu or runs_natively(t)]
LOADABLE = pytest.mark.parametrize("target", [t.name for t in _RUNNABLE if t.has_shared_library], indirect=True)


def ours(model, target=GENERIC):
    return build(load_graph(model, {}), target).products.shared_library


@pytest.fixture
def suite(tmp_path):
    """It has no model."""
    save_case(tmp_path / "suite/case0", [RAMP], [2 * RAMP])
    save_case(tmp_path / "suite/case1", [-RAMP], [-2 * RAMP])
    return tmp_path / "suite"


def outcomes(results):
    return {(result.exit_status, result.stage) for result in results}


@LOADABLE
def test_our_interface(suite, tmp_path, target):
    library = ours(doubling_model(tmp_path / "m.onnx"), target)
    save_case(suite / "wrong", [RAMP], [RAMP])
    results = verify(suite, "generic" if target.is_portable else None, library=library)
    assert [(r.target, r.outcome) for r in results] == [(target.name, o) for o in ("passed", "passed", "failed")]
    assert results[0].outputs[0].name == "y" and results[0].emulated != runs_natively(target)


@pytest.mark.parametrize(
    ("edit", "status", "words"),
    [
        (before_each_run("__builtin_trap();"), 1, "crashed"),
        (before_each_run("return CROSSKERN_ERROR_TENSOR;"), 1, "refused its arguments"),
        ("s/^    CROSSKERN_ABI_VERSION,/    2,/", 2, "its ABI version is 2, not 1"),
    ],
)
def test_faults_behind_our_interface(edit, status, words, suite, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        wrap_compiler(tmp_path, patch, edit)
        library = ours(doubling_model(tmp_path / "m.onnx"))
    assert [(r.exit_status, words in r.message) for r in verify(suite, library=library)] == [(status, True)] * 2


@pytest.mark.parametrize(
    ("old", "new", "status", "stage"),
    [("", "", 0, "compare"), ("2 * x", "3 * x", 1, "compare"), ("i < 6", "i < 7", 1, "run")],
    ids=["right", "wrong", "crashing"],
)
@LOADABLE
def test_blueoils_interface(old, new, status, stage, suite, tmp_path, target):
    (suite / "model.pb").write_text("not even a model")
    results = verify(suite, target.name, library=blueoils(tmp_path, old, new, target=target))
    assert len(results) == 2 and outcomes(results) == {(status, stage)}


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ("i < 6", "i < 3", 1, ""),
        ("out[0] = 2, out[1] = 3", "out[0] = 3, out[1] = 2", 1, ""),
        ('puts("running");', "exit(0);", 1, "crashed (exit status 0)"),
        ('puts("running");', "for (;;) {}", 1, "no answer in 0.5 s"),
        ('puts("creating");', "abort();", 1, "crashed"),
        ("return true", "return false", 1, "network_init returned false"),
        ("out[0] = 2", "out[0] = -1", 2, "axis 0 of its output has the extent -1"),
        ('puts("running");', "absent();", 2, "uses the symbol absent, which nothing defines"),
    ],
)
def test_faulty_libraries(old, new, status, words, suite, tmp_path):
    results = verify(suite, library=blueoils(tmp_path, old, new), timeout=0.5)
    assert [(r.exit_status, words in r.message) for r in results] == [(status, True)] * 2


@pytest.mark.parametrize("target", ["hexagon-hvx"], indirect=True)
def test_hexagon_loads_no_library(suite, tmp_path, target):
    flags = "-target", "hexagon-linux-musl", "-mcpu=hexagonv62", "-O2", "-nostdlib"
    library = compiled(tmp_path / "lib.so", "void f() {}", *flags, target=target)
    with pytest.raises(InputError, match="built for Hexagon, where the runner cannot load"):
        verify(suite, library=library)
    with pytest.raises(InputError, match="cannot run on hexagon-hvx"):
        verify(suite, target.name, library=blueoils(tmp_path))


def test_a_newer_glibc_is_named_beside_ours(suite, tmp_path):
    (tmp_path / "versions").write_text("GLIBC_2.999 { global: absent; };")
    flags = "-nostdlib", "-Wl,-soname,libc.so.6", f"-Wl,--version-script={tmp_path}/versions"
    future = compiled(tmp_path / "future.so", 'extern "C" void absent() {}', *flags)
    result, _ = verify(suite, library=blueoils(tmp_path, 'puts("running");', "absent();", "-nostdlib", future))
    assert result.exit_status == 3 and "needs glibc 2.999, but glibc 2." in result.message


def test_a_missing_dependency_is_named(suite, tmp_path):
    helper = compiled(tmp_path / "helper.so", 'extern "C" void absent() {}', "-Wl,-soname,libgone.so")
    result, _ = verify(suite, library=blueoils(tmp_path, 'puts("running");', "absent();", helper))
    assert result.exit_status == 3 and "libgone.so" in result.message


@pytest.mark.parametrize("target", ["x86-avx2", "armv7-neon", "aarch64-neon"], indirect=True)
def test_the_header_chooses_the_target(suite, tmp_path, target):
    library = blueoils(tmp_path, target=target)
    assert verify(suite, library=library)[0].target == target.name
    other = next(t for t in TARGETS.values() if t.architecture not in (None, target.architecture))
    with pytest.raises(InputError, match=f"cannot run on {other.name}; .*{target.name}"):
        verify(suite, other.name, library=library)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda lib: lib.unlink(), "cannot read the library"),
        (lambda lib: lib.write_text("!<arch>\n"), "a static library"),
        (lambda lib: lib.write_bytes(lib.read_bytes()[:5000]), "truncated"),
        (lambda lib: lib.write_bytes(lib.read_bytes()[:18] + b"\xf3\0" + lib.read_bytes()[20:]), "RISC-V"),
        (lambda lib: shutil.copy("/bin/sh", lib), "is a program"),
        (lambda lib: blueoils(lib.parent, "network_init", "start"), "does not export network_init"),
        (lambda lib: compiled(lib, 'extern "C" { void a_b_info() {} void a_b_run() {} }'), "not export a_b_reset"),
        (lambda lib: compiled(lib, "int nothing;"), "exports neither"),
    ],
)
def test_files_that_are_no_such_library(make, words, suite, tmp_path):
    make(library := blueoils(tmp_path))
    with pytest.raises(InputError, match=words):
        verify(suite, library=library)


def test_a_library_with_several_networks(suite, tmp_path):
    sources = []
    for name, op in (("twice", "Add"), ("my_square", "Mul")):
        save_onnx(tmp_path / "m.onnx", [node(op, ["x", "x"], ["y"])], {"x": RAMP}, ["y"])
        crosskern("generate", tmp_path / "m.onnx", "-o", tmp_path / name, "--name", name, "-t", "generic")
        folder = tmp_path / name / "src/generic"
        sources += [folder / "model.cpp", folder / "weights.S", f"-I{folder}"]
    library = compiled(tmp_path / "both.so", "", "-std=c++17", *sources)
    assert [verify(suite, library=library, name=name).exit_status for name in ("twice", "my_square")] == [0, 1]
    for name, words in ((None, "my_square, twice; choose one with --name"), ("other", "no interface named other")):
        with pytest.raises(InputError, match=words):
            verify(suite, library=library, name=name)


def test_an_output_that_the_library_lacks_is_left_out_only_on_request(tmp_path):
    save_case(tmp_path / "suite/case", [RAMP], [RAMP, 2 * RAMP + np.float32(0.01)])
    (tmp_path / "suite/suite.toml").write_text('outputs = ["logits:0", "y:0"]\n[tolerance.outputs.y]\natol = 0.1')
    blueoils(tmp_path)
    command = "verify", "suite", "--library", "lib.so"
    assert "to be checked with 2 (logits:0, y:0)" in crosskern(*command, status=2, cwd=tmp_path)
    output = crosskern(*command, "--output", "y", "--json", "r.json", "--junit", "r.xml", cwd=tmp_path)
    assert "Not checked in suite: logits:0" in output
    assert json.loads((tmp_path / "r.json").read_text())["results"][0]["unchecked"] == ["logits:0"]
    assert 'name="unchecked" value="logits:0"' in (tmp_path / "r.xml").read_text()
    statuses = [verify(tmp_path / "suite", library=tmp_path / "lib.so", outputs=k).exit_status for k in ("0", "1", "z")]
    assert statuses == [1, 0, 2]


def test_every_output_of_the_library_is_checked(suite, tmp_path):
    nodes = [node("Add", ["x", "x"], ["y"]), node("ArgMax", ["x"], ["label"], axis=1, keepdims=0)]
    library = ours(save_onnx(tmp_path / "m.onnx", nodes, {"x": RAMP}, ["y", "label"]))
    assert "each needs its expected values" in verify(suite, library=library)[0].message
    save_case(suite / "case0", [RAMP], [2 * RAMP, np.int64([2, 2])])
    assert [result.exit_status for result in verify(suite, library=library)] == [0, 2]


def test_options_that_do_not_apply_are_refused(suite, tmp_path):
    for arguments in ({"library": blueoils(tmp_path), "hard_quantize": False}, {"outputs": ["y"]}, {"name": "a"}):
        with pytest.raises(InputError, match=r"--library|already built"):
            verify(suite, **arguments)
