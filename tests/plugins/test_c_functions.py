"""Operators that call the user's C, built and run."""

import pickle
import shutil

import numpy as np
import pytest

import crosskern
from crosskern.compiler import compile_graph
from crosskern.emit import write_project
from crosskern.errors import InputError
from crosskern.importers import convert, read_model, select
from crosskern.ir.evaluate import evaluate
from crosskern.plugins import read_plugin
from crosskern.targets import TARGETS
from tests.support.models import RAMP, normal, run
from tests.support.plugins import graph_of, write_model, write_plugin
from tests.support.slow import slow

# It is C that C++ would refuse, and it has every kind of argument.
SOURCE = r"""
#include <math.h>
#include <stdint.h>
#include <string.h>
#include "parts/offset.h"

void keep(const float* restrict x, const int64_t* shape, const float* absent, float least, float* kept, int8_t* count) {
  const void* data = x;
  const float* new = data;
  *count = 0;
  for (int i = 0; i < shape[0] * shape[1]; ++i) {
    if (new[i] > least && !absent) kept[(*count)++] = sqrtf(new[i]) + OFFSET;
  }
}
static void spell(const char* text, int length, uint8_t* bytes) { memcpy(bytes, text, length); }
static void scale(const float* x, long count, const float* gains, _Bool is_negated, float* y) {
  while (count--) y[count] = (is_negated ? -x[count] : x[count]) * gains[count % 3];
}
"""
PLUGIN = """
    @crosskern.operator(onnx="my.Keep", source="code.c")
    def keep(c, x, *, least):
        kept, count = np.empty_like(x, shape=x.size), np.empty_like(x, np.int8, shape=())
        c.keep(x.T, x.shape, None, least, kept, count, twin=keep_in_numpy)
        return kept[:count], count

    def keep_in_numpy(x, shape, absent, least, kept, count):
        count[...] = (x > least).sum()
        kept[:count] = np.sqrt(x[x > least]) + 10

    @crosskern.operator(onnx="my.Spell", source="code.c")
    def spell(c, x, *, text):
        length = len(text.encode())
        c.spell(text, length, y := np.empty_like(x, np.uint8, shape=length))
        return y

    @crosskern.operator(onnx="my.Scale", source="code.c")
    def scale(c, x, *, gains):
        c.scale(x, x.size, gains, True, y := np.empty_like(x))
        return y
"""
TEXT = '"); abort(); /* \\ ??/ \n#error é %s \\'
GRAPH = f"""(float[n, 3] x) => (float[k] kept, int8 count, uint8[m] bytes, float[n, 3] y) <float[3] w = {{1, 2, 3}}> {{
    kept, count = my.Keep <least = 0.25> (x)
    bytes = my.Spell <text = "{TEXT.replace(chr(92), chr(92) * 2).replace('"', chr(92) + '"')}"> (x)
    fixed = my.Scale <gains = [2.0, 2.0, 2.0]> (w)
    scaled = my.Scale <gains = [1.0, 0.5, 4.0]> (x)
    y = Add(scaled, fixed)
}}"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/offset.h").write_text("#define OFFSET 10\n")
    return write_model(tmp_path, GRAPH), write_plugin(tmp_path, PLUGIN, code=SOURCE)


def kept(x):
    return np.sqrt(x.T[x.T > 0.25]) + 10


_ALWAYS = ("native", "armv7-neon", "cortex-m4")
_OTHERS = ("generic", "x86-any", "aarch64-neon", "cortex-m0", "hexagon-hvx", "riscv64-rvv", "wasm-simd128")


@pytest.mark.parametrize("name", [*_ALWAYS, *(pytest.param(name, marks=slow) for name in _OTHERS)])
def test_c_functions_run_on_the_target(name, files):
    with crosskern.compile(files[0], name, plugin=files[1], dims={"n": (1, 6)}) as network:
        for x in (normal(2, 3), normal(6, 3), -np.ones((1, 3), np.float32)):
            values, count, spelled, y = network.run(x)
            np.testing.assert_allclose(values, kept(x), rtol=1e-6, strict=True)
            assert count == len(values) and spelled.tobytes() == TEXT.encode()
            np.testing.assert_allclose(y, -x * [1, 0.5, 4] - [2, 4, 6], rtol=1e-6)


def test_numpy_computes_only_a_call_with_a_twin(files):
    model = read_model(files[0], read_plugin(files[1]))
    (values,) = evaluate(convert(select(model, (), ["kept"]), {"x": (2, 3)}), [RAMP])
    np.testing.assert_array_equal(values, kept(RAMP), strict=True)
    with pytest.raises(InputError, match="NumPy cannot compute the C function scale; give its call a twin"):
        evaluate(convert(select(model, (), ["y"]), {"x": (2, 3)}), [RAMP])


def project_files(model, plugin):
    graph = convert(select(read_model(model, plugin)), {"x": (2, 3)})
    return compile_graph(graph, [TARGETS["generic"]]).files


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_project_follows_each_file_and_a_worker_needs_none_of_them(encoding, files, tmp_path):
    """The build cache goes by a project's files, and the shards of a run by the plug-in's digest."""
    before = project_files(files[0], first := read_plugin(files[1]))
    (tmp_path / "parts/offset.h").write_bytes("#define OFFSET 11\r\n".encode(encoding))
    after = project_files(files[0], second := read_plugin(files[1]))
    assert after["src/custom/0/parts/offset.h"] == b"#define OFFSET 11\r\n" and first.digest != second.digest
    shutil.rmtree(tmp_path / "parts")
    (tmp_path / "code.c").unlink()
    assert project_files(files[0], pickle.loads(pickle.dumps(first))) == before


SMALL = '@crosskern.operator(onnx="my.F", source="f.c")\ndef f(c, x):\n c.f(x, y := np.empty_like(x))\n return y'


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("void f(const double* x, float* y) { *y = *x; }", "calls_0.c:.* error: .*incompatible pointer type"),
        pytest.param("\nvoid f(const float* x, float* y) { *y = z; }", r"f.c:2:\d+: error: .*z", marks=slow),
        pytest.param("void f(float* x, float* y) { *y = ++*x; }", "error: .*discards", marks=slow),
        pytest.param("void g(void) {}", "error: .*declar.* function", marks=slow),
        pytest.param("float g(void); void f(const float* x, float* y) { *y = g(); }", "undefined ref", marks=slow),
    ],
)
def test_c_that_does_not_build_is_the_users_error(code, message, tmp_path):
    model = write_model(tmp_path, "(float[1] x) => (float[1] y) { y = my.F(x) }")
    with pytest.raises(InputError, match=f"the C file of a custom operator does not build for generic: .*{message}"):
        crosskern.compile(model, "generic", plugin=write_plugin(tmp_path, SMALL, f=code))


def build_with_number(number, c_type, folder, target="generic"):
    model = write_model(folder, "(float[n] x) => (float[n] y) { y = my.F(x) }")
    code = f"void f({c_type} n, const float* x, float* y) {{ *y = n; }}"
    plugin = write_plugin(folder, SMALL.replace("c.f(", f"c.f({number}, "), f=code)
    return crosskern.compile(model, target, plugin=plugin, dims={"n": (1, 200)})


_MISFITS = [(200, "signed char"), (-1, "unsigned"), (2**31, "int"), (3e9, "int"), ("x.size", "signed char")]


@pytest.mark.parametrize(("number", "c_type"), [(2.5, "int"), *(pytest.param(*x, marks=slow) for x in _MISFITS)])
def test_a_number_must_fit_its_parameter(number, c_type, tmp_path):
    with pytest.raises(InputError, match=r"does not build for generic: .*conversion"):
        build_with_number(number, c_type, tmp_path)


@slow
@pytest.mark.parametrize(("number", "c_type"), [(0.1, "float"), (1e15, "float"), (3.0, "int"), (200, "unsigned char")])
def test_a_number_that_fits_arrives(number, c_type, tmp_path):
    with build_with_number(number, c_type, tmp_path) as network:
        assert network.run(np.zeros(1, np.float32))[0] == np.float32(number)


@slow
def test_two_networks_with_one_c_file_link_from_a_makefile(tmp_path):
    plugin = write_plugin(tmp_path, SMALL, f="void f(const float* x, float* y) { *y = -*x; }")
    graph = graph_of(write_model(tmp_path, "(float[1] x) => (float[1] y) { y = my.F(x) }"), plugin)
    for name in ("one", "two"):
        write_project(compile_graph(graph, [TARGETS["generic"]], name=name), tmp_path / name)
    (tmp_path / "Makefile").write_text(
        "include one/src/generic/sources.mk two/src/generic/sources.mk\n"
        "both.so: $(one_OBJECTS) $(two_OBJECTS)\n\t$(CXX) -shared -Wl,--no-undefined $^ -lm -o $@\n"
    )
    run("make", "CXXFLAGS=-fPIC", cwd=tmp_path)
