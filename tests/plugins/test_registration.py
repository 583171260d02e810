"""How operators are registered and found, and what users are told about their mistakes."""

import sys

import numpy as np
import pytest

from crosskern.compiler import compile_graph
from crosskern.errors import EnvironmentFailure, InputError
from crosskern.ir.evaluate import evaluate
from crosskern.plugins import operators, read_plugin
from crosskern.targets import TARGETS
from tests.support.models import RAMP
from tests.support.plugins import graph_of, write_model, write_plugin

SCALE = '@crosskern.operator(onnx="my.Scale")\ndef scale(x, *, gain):\n    return x * gain\n'
GRAPH = "(float[2, 3] x) => (float[2, 3] y) { y = my.Scale <gain = 3.0> (x) }"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the plug-in's text as a package with an entry point."""

    def installed(text, **c_files):
        (info := tmp_path / "site/ops-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: my-ops\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[crosskern.operators]\nmine = ops\n")
        monkeypatch.syspath_prepend(write_plugin(info.parent, text, **c_files).parent)
        operators._import_entry_points.cache_clear()

    monkeypatch.setattr(operators, "_imported", {})
    yield installed
    sys.modules.pop("ops", None)
    operators._import_entry_points.cache_clear()


def test_an_entry_point_needs_no_option(install, tmp_path):
    install(SCALE)
    model = write_model(tmp_path, GRAPH)
    assert np.array_equal(evaluate(graph_of(model, None), [RAMP])[0], 3 * RAMP)
    with pytest.raises(InputError, match=r"my.Scale is registered twice, at .*site/ops.py:3 and .*/ops.py:3"):
        graph_of(model, write_plugin(tmp_path, SCALE))


def test_an_entry_point_that_fails_names_its_package(install, tmp_path):
    install("import absent")
    with pytest.raises(EnvironmentFailure, match=r"No module named 'absent'.*uninstall my-ops"):
        graph_of(write_model(tmp_path, GRAPH), None)


def test_a_plug_in_counts_only_where_it_is_named(tmp_path):
    graph_of(model := write_model(tmp_path, GRAPH), write_plugin(tmp_path, SCALE))
    with pytest.raises(InputError, match=r"(?s)my.Scale: 'y'.*crosskern.operator.*--plugin FILE"):
        graph_of(model, None)
    with pytest.raises(InputError, match=r"registered for this format: my.scale\."):
        graph_of(model, write_plugin(tmp_path, SCALE.replace("my.Scale", "my.scale")))


def test_a_composition_fuses_with_the_layer_before_it(tmp_path):
    graph = "(float[2, 3] x, float[3, 8] w) => (float[2, 8] y) { z = MatMul(x, w) y = my.Scale <gain = 3.0> (z) }"
    graph = graph_of(write_model(tmp_path, graph), write_plugin(tmp_path, SCALE))
    (step,) = compile_graph(graph, [TARGETS["aarch64-neon"]]).plans[0].steps
    assert [source.op for source in step.sources] == ["MatMul", "my.Scale"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCALE + SCALE, r"my.Scale is registered twice, at .*ops.py:3 and .*ops.py:6; keep one"),
        (SCALE.replace('onnx="my.Scale"', ""), "needs the operator's name, as onnx=, tflite= or torch="),
        (SCALE.replace('onnx="my.Scale"', 'torch="scale"'), "give a namespace and a name"),
        (SCALE.replace('e"', 'e", source="absent.c"'), r"ops.py:3: cannot read the C file .*absent.c: No such file"),
    ],
)
def test_a_bad_registration_is_refused_before_any_model_is_read(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_plugin(write_plugin(tmp_path, text))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x * gain", "x * gian", r"node 'y' \(my.Scale\): .*ops.py:5 raised NameError"),
        ("x * gain", "exit()", "ops.py:5 raised SystemExit"),
        ("x * gain", "x @ x", r"ops.py:5: cannot multiply matrices of shapes \[2, 3\] and \[2, 3\]"),
        ("x * gain", "x.T", r"ops.py:3 returns float32\[3x2\] as output 0, but the model declares float32\[2x3\]"),
        ("x * gain", "x > gain", r"returns bool\[2x3\] as output 0, but the model declares float32\[2x3\]"),
        ("x * gain", "None", "ops.py:3: it must return tensors, not None"),
        ("x * gain", "()", r"returns 0 tensor\(s\), but the layer has 1"),
        ("*, gain", "*, factor=1", "ops.py:3 has no parameter for its attribute 'gain'"),
        ("x, *", "x, bias, *", r"does not take 1 operand\(s\) and the attributes \['gain'\]: missing .* 'bias'"),
    ],
)
def test_a_mistake_in_the_function_names_its_line(old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        graph_of(write_model(tmp_path, GRAPH), write_plugin(tmp_path, SCALE.replace(old, new)))


def test_a_name_that_is_built_in_cannot_be_taken(tmp_path):
    model = write_model(tmp_path, "(float[2] x) => (float[2] y) { y = Relu(x) }")
    with pytest.raises(InputError, match=r"ops.py:3 registers Relu, which is built in"):
        graph_of(model, write_plugin(tmp_path, SCALE.replace("my.Scale", "Relu")))
