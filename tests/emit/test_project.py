"""The generated project, used as its users would: without crosskern."""

import hashlib
import json
import os
import shutil
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from crosskern.emit import default_name, write_project
from crosskern.emit.manifest import MANIFEST_FORMAT
from crosskern.emit.project import Project
from crosskern.runners.channel import Program
from crosskern.runners.local import Local
from crosskern.runners.process import receive_reply
from tests.support.models import ROOT, crosskern, doubling_model, node, run, save_onnx

CNN, MLP = ROOT / "examples/digits_cnn", ROOT / "examples/digits_mlp"
PROGRAM = r"""
#include <stdio.h>
#include "first.h"
#include "second.h"

#define LARGER(a, b) ((a) > (b) ? (a) : (b))
static _Alignas(FIRST_ALIGNMENT) char arena[LARGER(FIRST_ARENA_SIZE, SECOND_ARENA_SIZE)];

int main(void) {
  float image[FIRST_INPUT_0_SIZE / sizeof(float)], scores[4][10];
  const void *inputs[] = {image};
  void *outputs[] = {scores[0], scores[1], scores[2], scores[3]}, *none[] = {NULL, NULL};
  crosskern_context context = {.size = sizeof context, .arena = arena}, unset = {0}, odd = context;
  odd.arena = arena + 1;
  if (fread(image, sizeof image, 1, stdin) != 1) return 1;
  if (first_run(inputs, outputs, NULL) != CROSSKERN_ERROR_CONTEXT) return 2;
  if (first_run(inputs, outputs, &unset) != CROSSKERN_ERROR_CONTEXT) return 3;
  if (first_run(inputs, outputs, &odd) != CROSSKERN_ERROR_MEMORY) return 4;
  if (first_run(inputs, none, &context) != CROSSKERN_ERROR_TENSOR) return 5;
  if (first_reset(&context) || first_run(inputs, outputs, &context)) return 6;
  if (second_run(inputs, outputs + 2, &context)) return 7;
  const crosskern_tensor *tensor = first_info()->inputs;
  printf("%s %d %d %d\n", tensor->name, tensor->dtype == CROSSKERN_FLOAT32, tensor->rank, (int)tensor->shape[3]);
  for (int i = 0; i < 10; ++i) printf("%.9g %.9g\n", scores[0][i], scores[2][i]);
  return 0;
}
"""


def test_a_c_program_links_two_relocated_models(tmp_path):
    app = tmp_path / "an app, elsewhere"
    for name, model, pin, target in (
        ("first", CNN / "model.onnx", "image=1x1x8x8", "native"),
        ("second", MLP / "model.pb", "pixels=1x64", "generic"),
    ):
        options = "--name", name, "--input", pin, "-t", target, "--output", "logits", "--output", "probabilities"
        crosskern("generate", model, "-o", tmp_path / name, *options)
        shutil.move(tmp_path / name, app / name)
    (app / "main.c").write_text(PROGRAM)
    (app / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_subdirectory(first)\nadd_subdirectory(second)\n"
        "add_executable(app main.c)\ntarget_link_libraries(app first second)\n"
    )
    run("cmake", "-S", app, "-B", app / "build", "-DCROSSKERN_WERROR=ON")
    run("cmake", "--build", app / "build")
    # The C compiler alone can link them too: they need no C++ library.
    flags = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Ifirst/include", "-Isecond/include"]
    run("cc", *flags, "main.c", "build/first/libfirst.a", "build/second/libsecond.a", "-lm", "-o", "plain", cwd=app)
    np.load(CNN / "one/input_0.npy").tofile(tmp_path / "image")
    expected = np.concatenate([np.load(suite / "one/output_0.npy") for suite in (CNN, MLP)]).T
    for program in ("build/app", "plain"):
        with (tmp_path / "image").open() as image:
            head, *rows = run(app / program, stdin=image).splitlines()
        assert head == "image 1 4 8"
        np.testing.assert_allclose(np.loadtxt(rows), expected, 1e-4, 1e-4)


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together") / "project"
    crosskern("generate", CNN / "model.onnx", "--input", "image=1x1x8x8", "--name", "net", "-o", folder, "-t", "all")
    return folder


def test_plain_cmake_builds_every_target(together, tmp_path, target):
    nodes, alone = [node("Neg", ["x"], ["y"]), node("Exp", ["x"], ["z"])], tmp_path / "alone"
    crosskern("generate", save_onnx(tmp_path / "net.onnx", nodes, {"x": [9]}, "yz"), "-o", alone, "-t", target.name)
    run("cmake", "-S", alone, "-B", alone / "build")
    run("cmake", "--preset", target.name, cwd=together)
    for build in (alone / "build", together / "build" / target.name):
        run("cmake", "--build", build)
        with closing(Local().open(Program(target, build / "net_runner"), 60)) as channel:
            channel.send(b"\x08" + bytes(15))
            assert struct.unpack_from("<4Q", receive_reply(channel)[1])[2:] == (1, 2)
        assert (build / "libnet.so").exists() == target.has_shared_library
        if target.name == "wasm-simd128":  # the rest reads ELF
            continue
        linked = build / ("libnet.so" if target.has_shared_library else "net_runner")
        assert "libstdc++" not in run("readelf", "-d", linked)
        assert "RWE" not in run("readelf", "-lW", linked)
        needed = [
            line.split()[-1] for line in run("readelf", "-sW", build / "libnet.a").splitlines() if " UND " in line
        ]
        assert not {"malloc", "calloc", "free"}.intersection(needed)
        assert not [symbol for symbol in needed if symbol.startswith(("_Z", "__cxa", "__gxx"))]


@pytest.mark.parametrize("target", ["hexagon-hvx"], indirect=True)
def test_new_weights_get_past_the_compilers_own_cache(tmp_path, target):
    for first in (1.25, 2.75):
        weights = np.arange(first, 64, dtype=np.float32)
        nodes = [node("Mul", ["x", "w"], ["y"])]
        model = save_onnx(tmp_path / "net.onnx", nodes, {"x": weights.shape}, ["y"], {"w": weights})
        crosskern("generate", model, "-o", tmp_path / "out", "-t", target.name)
        crosskern("build", tmp_path / "out")
        assert weights.tobytes() in (tmp_path / "out/build/hexagon-hvx/net_runner").read_bytes()


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_is_deterministic_to_the_byte(tmp_path):
    for seed in "12":
        model = shutil.copytree(CNN, tmp_path / f"copy{seed}") / "model.onnx"
        arguments = "-o", tmp_path / seed, "-t", "all", "--input", "image=3x1x8x8"
        crosskern("generate", model, *arguments, env=os.environ | {"PYTHONHASHSEED": seed})
    assert tree(tmp_path / "1") == tree(tmp_path / "2")


def test_holds_only_what_it_uses(tmp_path):
    crosskern("generate", doubling_model(tmp_path / "m.onnx"), "-o", tmp_path / "out", "-t", "armv7-neon")
    names = {path.name for path in (tmp_path / "out").rglob("*")}
    assert "neon32.h" in names and not names & {"dot.h", "window.h", "avx2.h", "x86-avx2.cmake"}


def test_names_from_the_model_stay_text(tmp_path):
    names = ["a.b", "a_b", "1234", "int", "x:0", "*/ #error", 'q"\\', "line\nbreak\\", "??/", "输入\u202e", "{{ 7*7 }}"]
    nodes = [node("Sum", names, ["*/\n#error y"], names[7])]
    model = save_onnx(tmp_path / "9 lives.onnx", nodes, dict.fromkeys(names, (2,)), nodes[0].output)
    crosskern("generate", model, "-o", tmp_path / "out", "-t", "generic")
    crosskern("build", tmp_path / "out")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert [tensor["name"] for tensor in manifest["inputs"]] == names
    assert manifest["targets"]["generic"]["steps"][0]["sources"][0]["layer"] == names[7]
    library = (tmp_path / "out/build/generic/libmodel_9_lives.so").read_bytes()
    assert all(name.encode() + b"\0" in library for name in names)


@pytest.mark.parametrize(
    ("stem", "name"), [("my-net.v2", "my_net_v2"), ("features", "model_features"), ("模型", "model")]
)
def test_default_names(stem, name):
    assert default_name(ROOT / f"{stem}.onnx") == name


def test_never_destroys_what_it_did_not_write(tmp_path):
    model, out = doubling_model(tmp_path / "m.onnx"), tmp_path / "out"
    out.mkdir()
    (out / "manifest.json").write_text('{"name": "mine"}')
    assert "will not be overwritten" in crosskern("generate", model, "-o", out, status=2)
    assert tree(out) == {"manifest.json": b'{"name": "mine"}'}
    (out / "manifest.json").unlink()
    crosskern("generate", model, "-o", out, "-t", "armv7-neon")
    (out / "notes.txt").write_text("mine")
    crosskern("generate", model, "-o", out, "-t", "generic")
    assert (out / "notes.txt").exists() and not (out / "src/armv7-neon/model.cpp").exists()
    (out / "CMakeLists.txt").write_text("edited")
    before = tree(out)
    assert "CMakeLists.txt has changes" in crosskern("generate", model, "-o", out, status=2)
    assert tree(out) == before
    assert "C identifier" in crosskern("generate", model, "-o", tmp_path / "new", "--name", "a;b", status=2)


@pytest.mark.parametrize("last", ["b", "manifest.json"])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_write_that_is_cut_short_leaves_nothing_to_build(is_new, last, tmp_path, monkeypatch):
    def project(text):
        files = dict.fromkeys(("CMakeLists.txt", "a", "b"), text)
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        manifest = {**MANIFEST_FORMAT, "name": "net", "targets": {}, "files": digests}
        return Project("net", files | {"manifest.json": json.dumps(manifest).encode()})

    def fails_at_last(draft, path, replace=Path.replace):
        if path.name == last:
            raise OSError("No space left on device")
        return replace(draft, path)

    if not is_new:
        write_project(project(b"old"), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", fails_at_last)
        write_project(project(b"new"), tmp_path)
    assert not (tmp_path / "CMakeLists.txt").exists()
    write_project(project(b"new"), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == project(b"new").files
