"""Blueoil's recipes, typed as its users type them, one after another in one folder."""

import ctypes
import io
import os
import platform
import re
import shutil
import sys
import tarfile

import numpy as np
import pytest

from crosskern import InputError, verify
from crosskern.build.cmake import CMAKE
from crosskern.build.host import launcher
from crosskern.compat.dlk import NNLib, generate_project
from crosskern.targets import TARGETS
from tests.support.models import RAMP, crosskern, doubling_model, node, run, run_onnxruntime, save_case, save_onnx

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the recipes are for an x86-64 host")

ARCHES = {"generic": "x86", "x86-avx2": "x86_avx", "armv7-neon": "arm", "aarch64-neon": "aarch64"}
CMAKE_RECIPES = {
    "generic": ("cmake .", "x86_64"),
    "x86-avx2": ("cmake -DUSE_AVX=1 .", "x86_64"),
    "armv7-neon": ("cmake -DTOOLCHAIN_NAME=linux_arm -DUSE_NEON=1 .", "arm"),
    "aarch64-neon": ("cmake -DTOOLCHAIN_NAME=linux_aarch64 -DUSE_NEON=1 .", "aarch64"),
}
APPLICATION = """
#include "dlk/network.h"
int main(void) {
  static float x[6 * 6 * 3], y[6 * 6 * 32];
  void *network = network_create();
  if (!network_init(network)) return 1;
  network_run(network, x, y);
  network_delete(network);
  network_delete(0);
  return y[3] != 3;  /* its bias */
}
"""


@pytest.fixture(scope="module", autouse=True)
def _compiler_cache(tmp_path_factory):
    """Every recipe has a build folder of its own, and most compile the same files with the same flags."""
    with pytest.MonkeyPatch.context() as patch:
        if ccache := shutil.which("ccache"):
            patch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", ccache)
            patch.setenv("CCACHE_DIR", str(tmp_path_factory.mktemp("ccache")))
            patch.setenv("CCACHE_BASEDIR", str(tmp_path_factory.getbasetemp()))
        yield


def shell(command, folder, **options):
    path = os.pathsep.join([os.path.dirname(CMAKE), os.environ["PATH"]])  # noqa: PTH120
    return run("sh", "-ec", command, cwd=folder, env=os.environ | {"PATH": path}, **options)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """A convolution with 1152 outputs, so that one wrong value is within the rule and two are not."""
    folder, random = tmp_path_factory.mktemp("suite"), np.random.default_rng(0)
    x = random.integers(0, 200, (1, 6, 6, 3)).astype(np.float32)
    nodes = [
        node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
        node("Conv", ["planes", "w", "b"], ["conv/out"], 'conv "1"\n*/', pads=[1] * 4),
        node("Relu", ["conv/out"], ["relu"]),
        node("Transpose", ["relu"], ["y"], perm=[0, 2, 3, 1]),
    ]
    weights = {"w": random.integers(-2, 3, (32, 3, 3, 3)).astype(np.float32), "b": np.arange(32, dtype=np.float32)}
    model = save_onnx(folder / "model.onnx", nodes, {"x": ["n", 6, 6, 3]}, ["y"], weights)
    save_case(folder / "case", [x], run_onnxruntime(model, {"x": x}))
    return folder


@pytest.fixture(scope="module")
def project(suite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dlk")
    generate_project.run(str(suite / "model.onnx"), str(folder / "made"), "my-net", True, True, cache_dma=True)
    return (folder / "made").rename(folder / "moved here") / "my-net.prj"


def arrays(suite):
    return suite / "case/input_0.npy", suite / "case/output_0.npy"


def check_program(path, suite, target):
    output = run(*launcher(target), path, *arrays(suite))
    assert re.fullmatch(r".*succeeded.*\nTotalInitTime \d+\nTotalRunTime \d+\n( +[\d.]+  .*\n)+", output)
    assert 'conv "1"?*/' in output


def check_library(path, suite, target):
    assert verify(suite, target.name, library=path)
    assert (b"x86-avx2\0" in path.read_bytes()) == (target.name == "x86-avx2")
    if not launcher(target):
        network = NNLib()
        assert network.load(str(path)) is True and network.init() is True
        x, y = map(np.load, arrays(suite))
        assert np.array_equal(network.run(x), y)


@pytest.mark.parametrize("target", ARCHES, indirect=True)
def test_the_cmake_recipes(project, suite, target):
    recipe, name = CMAKE_RECIPES[target.name]
    shell(f"{recipe}; make lib; make lm", project)
    check_library(project / f"lib_{name}.so", suite, target)
    check_program(project / f"lm_{name}", suite, target)


@pytest.mark.parametrize("target", ARCHES, indirect=True)
def test_the_make_recipes(project, suite, target, tmp_path):
    arch = ARCHES[target.name]
    for kind in ("dynamic", "static", "executable"):
        shell(f"make build ARCH={arch} TYPE={kind}", project)
    check_library(project / f"libdlk_{arch}.so", suite, target)
    check_program(project / f"lm_{arch}.elf", suite, target)
    gcc = f"{target.architecture.triplet}-gcc" if target.architecture else "cc"
    flags = "-Wall", "-Werror", "-static", "-o", tmp_path / "app"
    run(gcc, *flags, "-xc", "-", "-xnone", f"libdlk_{arch}.a", "-lm", input=APPLICATION, cwd=project)
    run(*launcher(target), tmp_path / "app")

    (project / f"lm_{arch}.elf").unlink()
    shell(f"make lm_{arch}; make lib_{arch}", project)
    check_library(project / f"lib_{arch}.so", suite, target)
    check_program(project / f"lm_{arch}.elf", suite, target)


@pytest.mark.parametrize("target", ["armv7-neon"], indirect=True)
def test_each_cmake_command_stands_alone(project, suite, target):
    shell("cmake -DTOOLCHAIN_NAME=linux_arm .; make lib; cmake -DUSE_AVX=1 .; cmake .; make -j2", project)
    check_library(project / "lib_arm.so", suite, target)
    assert b"armv7-neon\0" not in (project / "lib_arm.so").read_bytes()
    check_library(project / "lib_x86_64.so", suite, TARGETS["generic"])
    with pytest.raises(InputError, match="built for armv7l"):
        NNLib().load(project / "lib_arm.so")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("cmake -DTOOLCHAIN_NAME=linux_arm -DUSE_NEON=1 -DRUN_ON_FPGA=1 . || make lib", "FPGA build is not supported"),
        ("make build ARCH=fpga TYPE=dynamic", "FPGA build is not supported"),
        ("make lm_fpga", "FPGA build is not supported"),
        ("make build ARCH=z80", "There is no ARCH=z80"),
        ("make build TYPE=shared", "There is no TYPE=shared"),
        ("cmake -DUSE_NEON=1 . || make lib", "Cannot build for linux_x86_64"),
    ],
)
def test_builds_that_are_refused(command, words, project):
    assert words in shell(f"cmake .; {command}", project, status=2)


@pytest.fixture(scope="module")
def lm(project, tmp_path_factory):
    """Under the sanitisers, since it reads users' files."""
    folder = tmp_path_factory.mktemp("out-of-source")
    flags = "-Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    shell(f"cmake -DCMAKE_BUILD_TYPE=Debug '-DCMAKE_CXX_FLAGS={flags}' -S '{project}' -B .; make lm", folder)
    assert b"__asan" in (folder / "lm_x86_64").read_bytes()
    return folder / "lm_x86_64"


def changed(array, *values):
    result = array.copy()
    result.flat[5 : 5 + len(values)] += values
    return result


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y * np.float32(1.00009), "succeeded: 0 of 1152"),
        (lambda y: changed(y, 8), "succeeded: 1 of 1152"),
        (lambda y: np.asfortranarray(y).astype(">f4"), "succeeded: 0 of"),
        (lambda y: y * np.float32(1.00012), "failed"),
        (lambda y: changed(y, 1, 8), "failed: 2 of 1152 values incorrect, largest difference 8, first at index 5"),
        (lambda y: changed(y, np.nan, np.inf), "failed: 2 of"),
        (lambda y: y.reshape(1, 32, 6, 6), "failed: the output is f4[1, 6, 6, 32], but f4[1, 32, 6, 6]"),
        (lambda y: y.astype(np.float64), "failed: the output is f4"),
    ],
)
def test_lm_judges_by_the_plain_rule(change, words, lm, suite, tmp_path):
    x, y = arrays(suite)
    np.save(expected := tmp_path / "y.npy", change(np.load(y)))
    status = int(words.startswith("failed"))
    output = run(lm, x, expected, status=status)
    assert words in output and output.count("succeeded") == 1 - status
    crosskern("compare", y, expected, "--atol=1e-4", "--max-incorrect=0.1", status=status)


def test_lm_fails_one_nan_where_a_number_is_expected(tmp_path):
    generate_project.run(doubling_model(tmp_path / "m.onnx", [2000]), tmp_path, "p", False)
    save_case(tmp_path, [changed(np.zeros(2000, np.float32), np.nan)], [np.zeros(2000, np.float32)])
    shell("make lm_x86", tmp_path / "p.prj")
    assert "failed: 1 of 2000" in shell("p.prj/lm_x86.elf input_0.npy output_0.npy", tmp_path, status=1)
    shell("p.prj/lm_x86.elf input_0.npy input_0.npy", tmp_path)


@pytest.mark.parametrize(("dtype", "order", "version"), [(">f8", "F", 1), ("u1", "C", 2), (">i2", "F", 3)])
def test_lm_reads_any_layout_without_its_batch_axis(dtype, order, version, lm, suite, tmp_path):
    x, y = arrays(suite)
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, np.load(x)[0].astype(dtype, order), (version, 0))
    run(lm, tmp_path / "x.npy", y)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "not a .npy file"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data * 2, "several arrays"),
        (lambda data: data[:40], "header is damaged"),
        (lambda data: data[:6] + b"\2\0\xff\xff\xff\xff" + data[10:], "header is damaged"),
        (lambda data: data.replace(b"'<f4'", b"'|O' "), "type is not supported"),
        (lambda data: data.replace(b"'<f4'", b"''   "), "type is not supported"),
        (lambda data: data.replace(b"(1, 6", b"(1,-6"), "header is damaged"),
        (lambda data: data.replace(b"), }" + b" " * 20, b"," + b"9" * 18 + b"), } "), "too large"),
        (lambda data: data.replace(b"6, 6, 3", b"3, 6, 6"), "has the shape [1, 3, 6, 6], but the network takes"),
    ],
)
def test_lm_refuses_bad_files(damage, words, lm, suite, tmp_path):
    x, y = arrays(suite)
    (tmp_path / "x.npy").write_bytes(damage(x.read_bytes()))
    (line,) = run(lm, tmp_path / "x.npy", y, status=2).splitlines()
    assert words in line and "x.npy" in line


def test_nnlib(project, suite):
    shell("make lib_x86", project)
    network, (x, y) = NNLib(), map(np.load, arrays(suite))
    assert network.load(project / "lib_x86.so")
    assert (network.get_input_rank(), network.get_input_shape()) == (4, (1, 6, 6, 3))
    assert (network.get_output_rank(), network.get_output_shape()) == (4, (1, 6, 6, 32))
    with pytest.raises(InputError, match="call init"):
        network.run(x)
    assert network.init()
    for given in (x[0].astype(np.float64), x.ravel(), np.asfortranarray(x), x.tolist()):
        assert network.run(given).dtype == np.float32 and np.array_equal(network.run(given), y)
    with pytest.raises(InputError, match="takes the shape"):
        network.run(x.transpose(0, 3, 1, 2))
    network.delete()
    network.delete()
    with pytest.raises(InputError, match="call load"):
        network.run(x)
    assert not hasattr(ctypes.CDLL(str(project / "lib_x86.so")), "dlk_model_run")


def test_generating_again_gives_the_new_network_and_make_clean_only_the_sources(tmp_path):
    networks, folder = [NNLib(), NNLib()], tmp_path / "p.prj"
    for network, op in zip(networks, ("Add", "Mul"), strict=True):
        model = save_onnx(tmp_path / "m.onnx", [node(op, ["x", "x"], ["y"])], {"x": RAMP}, ["y"])
        generate_project.run(
            model, tmp_path, "p", False, num_pe=16, use_tvm=False, use_onnx=True, use_divide_by_255=True
        )
        sources = {path.name for path in folder.iterdir()} - {"dlk-work", "libdlk_x86.so"}
        shell("make build ARCH=x86 TYPE=dynamic", folder)
        assert network.load(folder / "libdlk_x86.so") and network.init()
    assert [network.run(RAMP)[0, 0] for network in networks] == [-6, 9]
    shell("make clean", folder)
    assert {path.name for path in folder.iterdir()} == sources
    assert "Blueoil's layout" in crosskern("build", folder, status=2)


def test_debug_saves_every_layer(suite, tmp_path):
    module = sys.executable, "-m", "crosskern.compat.dlk.generate_project"
    run(*module, "-i", suite / "model.onnx", "-o", tmp_path, "-p", "p", "-hq", "-ts", "-dbg", "-cache")
    shell("make lm_x86", tmp_path / "p.prj")
    run(tmp_path / "p.prj/lm_x86.elf", *arrays(suite), cwd=tmp_path)
    saved = {path.name: np.load(path) for path in sorted((tmp_path / "debug").iterdir())}
    assert list(saved) == ["000_x.npy", "001_planes.npy", "002_conv_out.npy", "003_relu.npy", "004_y.npy"]
    x, y = map(np.load, arrays(suite))
    assert np.array_equal(saved["001_planes.npy"], x.transpose(0, 3, 1, 2)) and np.array_equal(saved["004_y.npy"], y)
    convolved = saved["002_conv_out.npy"]
    assert convolved.min() < 0 and np.array_equal(convolved.clip(0).transpose(0, 2, 3, 1), y)
    np.save(tmp_path / "debug/004_y.npy", -y)  # as if from a set of expected values
    output = run(tmp_path / "p.prj/lm_x86.elf", *arrays(suite), cwd=tmp_path)
    assert output.count("is not from a debug build") == 1 and np.array_equal(np.load(tmp_path / "debug/004_y.npy"), -y)


def test_what_cannot_be_generated(tmp_path):
    def refused(words, model, name="p"):
        module = sys.executable, "-m", "crosskern.compat.dlk.generate_project"
        (line,) = run(*module, "-i", model, "-o", tmp_path, "-p", name, status=2).splitlines()
        assert words in line

    model, two = tmp_path / "m.onnx", [node("Neg", ["x"], ["y"]), node("ArgMax", ["x"], ["z"])]
    refused("has 2 outputs (y, z)", save_onnx(model, two, {"x": RAMP}, ["y", "z"]))
    refused("'z' is int64", save_onnx(model, two, {"x": RAMP}, ["z"]))
    refused("dynamic in more than its batch axis", doubling_model(model, [1, "n"]))
    refused("cannot name a project", doubling_model(model), "../p")
    assert list(tmp_path.iterdir()) == [model]
    (tmp_path / "p.prj").mkdir()
    (tmp_path / "p.prj/CMakeLists.txt").write_text("mine")
    refused("will not be overwritten", model)
    assert [path.read_text() for path in (tmp_path / "p.prj").iterdir()] == ["mine"]


def test_ordinary_projects_carry_none_of_it(tmp_path):
    crosskern("generate", doubling_model(tmp_path / "m.onnx"), "-o", tmp_path / "p")
    text = b"".join(path.read_bytes() for path in (tmp_path / "p").rglob("*") if path.is_file())
    assert not re.search(rb"(?i)blueoil|network_|dlk", text)


def test_the_switches_reach_the_generator(corpus, tmp_path):
    codes = set()
    for switches in ((False, False), (True, False), (True, True)):
        generate_project.run(corpus / "pb_lmnet_w1a2/model.pb", tmp_path, "p", *switches)
        codes.add((tmp_path / "p.prj/model/src/x86-avx2/model.cpp").read_bytes())
    assert len(codes) == 3


@pytest.mark.parametrize("target", ["armv7-neon"], indirect=True)
def test_a_binary_network_on_arm(corpus, target, tmp_path):
    suite = corpus / "pb_lmnet_w1a2"
    generate_project.run(suite / "model.pb", tmp_path, "lmnet", True, True)
    shell("cmake -DTOOLCHAIN_NAME=linux_arm -DUSE_NEON=1 .; make lib; make lm", tmp_path / "lmnet.prj")
    for expected, status in (("case0", 0), ("case1", 1)):
        files = suite / "case0/input_0.npy", suite / expected / "output_0.npy"
        run(*launcher(target), tmp_path / "lmnet.prj/lm_arm", *files, status=status)
    assert verify(suite, library=tmp_path / "lmnet.prj/lib_arm.so", outputs="output")


def test_debug_agrees_with_a_published_set(corpus, tmp_path):
    suite = corpus / "pb_lmnet_toy_tarball"
    generate_project.run(suite / "minimal_graph_with_shape.pb", tmp_path, "toy", True, True, True)
    with tarfile.open(suite / "1000_dog.png.tar.gz") as archive:
        numbered = [member for member in archive if "/0" in member.name]
        published = {m.name.split("/")[1][4:]: np.load(io.BytesIO(archive.extractfile(m).read())) for m in numbered}
    save_case(tmp_path, [published["images_placeholder_0.npy"]], [published["output:0.npy"]])
    shell("make -C toy.prj lm_x86; toy.prj/lm_x86.elf input_0.npy output_0.npy", tmp_path)
    _, *layers = sorted((tmp_path / "debug").iterdir())
    assert len(layers) == 9
    for path in layers:
        np.testing.assert_allclose(np.load(path), published[path.name[4:]], 1e-4, 1e-4)
