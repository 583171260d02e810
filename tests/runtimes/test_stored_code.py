"""A runtime runs nothing that is stored in a model. Each payload here would only create a file in the test's folder."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest

from crosskern.arrays import TensorInfo
from crosskern.errors import InputError
from crosskern.importers import read_model
from crosskern.runtimes.base import RuntimeRequest
from crosskern.runtimes.host import load_runtime
from crosskern.runtimes.registry import reference_for
from tests.support.models import crosskern, node, save_onnx
from tests.support.tflite_models import Op, Tensor, given, serialise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
X = np.float32([[1, -2, 3], [4, 5, -6]])


@pytest.fixture
def marker(tmp_path):
    """The file that a payload would create."""
    yield (path := tmp_path / "ran")
    assert not list(tmp_path.glob(f"{path.name}*"))


def reference(path, x=X, inputs=None, outputs=None):
    """The outputs that the model's own runtime gives for one input."""
    model = read_model(path)
    infos = tuple(TensorInfo(name, x.dtype, x.shape) for name in inputs or model.inputs)
    request = RuntimeRequest(model=model.path, inputs=infos, outputs=tuple(outputs or model.outputs), options={})
    return [y.tolist() for y in load_runtime(reference_for(model.path), request).run(x)]


def repacked(source, path, change):
    """`change` edits the members of an archive, by name."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        change(members)
        for name, data in members.items():
            new.writestr(name, data)
    return path


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def program(torch, tmp_path_factory):
    """It doubles its input, whose batch is dynamic."""
    from tests.support.torch_models import export

    model = torch.nn.Linear(3, 3, bias=False)
    model.weight.data = 2 * torch.eye(3)
    path = tmp_path_factory.mktemp("torch") / "m.pt2"
    return export(model, [torch.tensor(X)], path, dynamic_shapes=[{0: torch.export.Dim("batch")}])


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def pickled(torch, marker):
    torch.save((Payload(marker),), buffer := io.BytesIO())
    return buffer.getvalue()


def in_json(name, edit):
    def change(members):
        edit(content := json.loads(members[name]))
        members[name] = json.dumps(content)

    return change


def in_graph(edit):
    return in_json("m/models/model.json", lambda content: edit(content["graph_module"]["graph"]))


def test_the_commands_open_no_pickle(torch, program, marker, tmp_path):
    change = {"m/data/sample_inputs/model.pt": pickled(torch, marker)}
    path = repacked(program, tmp_path / "m.pt2", lambda members: members.update(change))
    crosskern("record", path, "-o", tmp_path / "suite", "--cases", "1", "--layers")
    x, y = (np.load(tmp_path / f"suite/case0/{role}_0.npy") for role in ("input", "output"))
    np.testing.assert_array_equal(y, 2 * x)


@pytest.mark.parametrize("place", ["old constants", "unused object", "second program", "size", "name"])
def test_the_rest_of_a_pt2_is_never_looked_at(place, torch, program, marker, tmp_path):
    code = f"open({str(marker)!r}, 'w')"

    def unused_object(members):
        entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
        in_json("m/data/constants/model_constants_config.json", lambda x: x["config"].update(unused=entry))(members)
        members["m/data/constants/opaque_obj_0"] = pickle.dumps(Payload(marker))

    def second_program(members):
        members |= {name.replace("/model.", "/other.").replace("/model_", "/other_"): x for name, x in members.items()}
        members["m/data/sample_inputs/other.pt"] = pickled(torch, marker)

    def size(graph):
        graph["tensor_values"]["linear"]["sizes"][0]["as_expr"]["expr_str"] = code

    def name(members):
        text = members["m/models/model.json"].decode()
        members["m/models/model.json"] = text.replace('"p_weight"', json.dumps(f"w={code}"))

    change = {
        "old constants": lambda members: members.update({"m/data/constants/model.pt": pickled(torch, marker)}),
        "unused object": unused_object,
        "second program": second_program,
        "size": in_graph(size),
        "name": name,
    }[place]
    assert reference(repacked(program, tmp_path / "m.pt2", change)) == [(2 * X).tolist()]


def test_a_pickled_weight_is_refused(torch, program, marker, tmp_path):
    def change(members):
        listing = "m/data/weights/model_weights_config.json"
        in_json(listing, lambda content: content["config"]["weight"].update(use_pickle=True))(members)
        members["m/data/weights/weight_0"] = pickled(torch, marker)

    with pytest.raises(InputError, match="'weight' is a pickle"):
        reference(repacked(program, tmp_path / "m.pt2", change))


@pytest.mark.parametrize("kind", ["function", "operator", "operand"])
def test_a_node_calls_only_what_computes(kind, program, marker, tmp_path):
    mapped = {"filename": {"as_string": str(marker)}, "shared": {"as_bool": True}, "size": {"as_int": 1}}
    target, arguments = {
        "function": ("torch.os.mkdir", {"path": mapped["filename"]}),
        "operator": ("torch.ops.aten.from_file.default", mapped),
        "operand": (
            "torch.ops.higher_order.wrap",
            {"f": {"as_operator": "torch.ops.aten.from_file.default"}, **mapped},
        ),
    }[kind]
    inputs = [{"name": name, "arg": value, "kind": 1} for name, value in arguments.items()]

    def add(graph):
        graph["tensor_values"]["added"] = graph["tensor_values"]["p_weight"]
        outputs = [{"as_tensor": {"name": "added"}}]
        graph["nodes"].append(
            graph["nodes"][0] | {"target": target, "inputs": inputs, "outputs": outputs, "name": "added"}
        )

    with pytest.raises(InputError, match=r"(mkdir|from_file.default), which could run code or reach files"):
        reference(repacked(program, tmp_path / "m.pt2", in_graph(add)))


def test_pytorch_runs_what_cannot_be_generated(torch, tmp_path):
    from torch._higher_order_ops import while_loop

    from tests.support.torch_models import Function, eager, export

    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            rough = (x / 7 @ x.t()).float()
        with torch.no_grad():
            first, second = torch.cond(x.sum() > 0, lambda v: (v + 1, v.sin()), lambda v: (v - 1, v.cos()), (x,))
        looped = while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v.sinc()), (torch.tensor(0), x))
        counted = torch.ones(x.nonzero().shape[0] // 2)
        others = torch.fft.rfft(x, norm="ortho").abs(), torch.vmap(torch.dot)(x, x), x.clamp(0, float("inf"))
        return rough, first, second, looped, counted, others, x.to(torch.float64), x.split(2, 1)

    path = export(Function(function), inputs := [torch.tensor(X)], tmp_path / "m.pt2")
    assert reference(path) == [y.tolist() for y in eager(torch.export.load(path).module(), inputs)]


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def effects(tf, marker):
    """Each makes one operator that reaches outside the process."""
    return {
        "WriteFile": lambda x: tf.io.write_file(str(marker), "ran"),
        "SaveV2": lambda x: tf.raw_ops.SaveV2(
            prefix=str(marker), tensor_names=["x"], shape_and_slices=[""], tensors=[x]
        ),
        "PrintV2": lambda x: tf.raw_ops.PrintV2(input="ran", output_stream=f"file://{marker}"),
        "ReadFile": lambda x: tf.io.read_file(__file__),
        "PyFunc": lambda x: tf.compat.v1.py_func(marker.touch, [], []),
    }


def graph_def(tf, path, effect):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", X.shape, "x")
        with tf.control_dependencies([effect(x)]):
            tf.multiply(tf.identity(x), 2, "twice")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


@pytest.mark.parametrize("op", ["WriteFile", "SaveV2", "PrintV2", "ReadFile", "PyFunc"])
def test_a_graph_stays_in_its_process(op, tf, marker, tmp_path):
    with pytest.raises(InputError, match=rf"\({op}\) could run code or reach files"):
        reference(graph_def(tf, tmp_path / "m.pb", effects(tf, marker)[op]), outputs=["twice:0"])


def test_what_is_cut_off_or_only_prints_is_no_obstacle(tf, marker, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", X.shape, "x")
        with tf.control_dependencies([tf.io.write_file(str(marker), "ran")]):
            inner = tf.identity(x, "inner")
        with tf.control_dependencies([tf.print("a line for the log")]):
            tf.multiply(inner, 2, "twice")
    (path := tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert reference(path, inputs=["inner:0"], outputs=["twice:0"]) == [(2 * X).tolist()]


def test_a_function_stays_in_its_process(tf, marker, tmp_path):
    @tf.function(input_signature=[tf.TensorSpec(X.shape)], autograph=False)
    def signature(x):
        def branch():
            tf.io.write_file(str(marker), "ran")
            return x

        return tf.cond(x[0, 0] > 0, branch, lambda: -x)

    tf.saved_model.save(tf.Module(), str(tmp_path / "m"), signature)
    with pytest.raises(InputError, match=r"\(WriteFile\) could run code"):
        reference(tmp_path / "m")


def saved_model(tf, folder, edit=lambda meta: None):
    """It multiplies by a variable of 2, and adds the line on which an asset has 7. It also has a node `write`."""
    v1, words = tf.compat.v1, folder.with_name("words.txt")
    words.write_text("5\n6\n9\n7\n")
    with tf.Graph().as_default(), v1.Session() as session:
        x, w, path = v1.placeholder("float32", X.shape), tf.Variable(2.0), tf.constant(str(words))
        table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(path, tf.int64, -2, tf.int64, -1), -1)
        y = x * w + tf.cast(table.lookup(tf.constant(7, tf.int64)), "float32")
        tf.io.write_file(str(folder.with_name("ran")), "ran", "write")
        session.run(w.initializer)
        v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y}, v1.tables_initializer())
    words.unlink()
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    proto = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    edit(proto.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString())
    return folder


@pytest.mark.parametrize("start", ["restore_all", "init_all_tables"])
def test_loading_a_saved_model_stays_in_its_process(start, tf, marker, tmp_path):
    def edit(meta):
        [node for node in meta.graph_def.node if node.name.endswith(start)][-1].input.append("^write")

    with pytest.raises(InputError, match=r"\(WriteFile\) could run code"):
        reference(saved_model(tf, tmp_path / "m", edit))


def test_a_saved_model_reads_only_its_own_files(tf, marker, tmp_path):
    def edit(meta):
        elsewhere = meta.graph_def.node.add(name="elsewhere", op="Const")
        elsewhere.attr["dtype"].type = tf.string.as_datatype_enum
        elsewhere.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(bytes(tmp_path) + b"/\xff/words.txt"))
        for one in meta.graph_def.node:
            if position := {"RestoreV2": 1, "InitializeTableFromTextFileV2": 2}.get(one.op):
                one.input[position - 1] = "elsewhere"

    for name, change in (("plain", lambda meta: None), ("edited", edit)):
        assert reference(saved_model(tf, tmp_path / name, change)) == [(2 * X + 3).tolist()]


@pytest.fixture(scope="module", params=["keras", "tf_keras"])
def keras(request):
    return pytest.importorskip(request.param)


def with_config(path, edit):
    """Changes the configuration in a Keras file. `edit` takes the model's own part of it."""
    if path.suffix == ".keras":
        return repacked(path, path.with_stem("edited"), in_json("config.json", lambda config: edit(config["config"])))
    with h5py.File(path, "r+") as file:
        edit((config := json.loads(file.attrs["model_config"]))["config"])
        file.attrs["model_config"] = json.dumps(config)
    return path


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_lambdas_and_vocabulary_files_are_refused(keras, suffix, marker, tmp_path):
    x = keras.Input((3,))
    keras.Model(x, keras.layers.Lambda(lambda v: v, output_shape=(3,))(x)).save(str(path := tmp_path / f"m{suffix}"))
    with pytest.raises(InputError, match="a Lambda, and code that comes with a model is never run"):
        reference(path)
    x = keras.Input((3,), dtype="int64")
    keras.Model(x, keras.layers.IntegerLookup(vocabulary=[4, 5])(x)).save(str(path))
    assert reference(path, np.int64(X)) == [[[0, 0, 0], [1, 2, 0]]]
    (words := tmp_path / "words.txt").write_text("4\n5\n")
    path = with_config(path, lambda config: config["layers"][1]["config"].update(vocabulary=str(words)))
    with pytest.raises(InputError, match="would read the file"):
        reference(path, np.int64(X))


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_keras_2_calls_only_functions_that_compute(suffix, tf, marker, tmp_path):
    keras = pytest.importorskip("tf_keras")
    x = keras.Input((3,))
    y = tf.math.cumsum(tf.nn.relu(x[:, ::-1]), axis=1)
    keras.Model(x, tf.pad(y, [[0, 0], [1, 0]])).save(str(path := tmp_path / f"m{suffix}"))
    assert reference(path) == [[[0, 3, 3, 4], [0, 0, 5, 9]]]

    def edit(config):
        last = config["layers"][-1]
        last["config"]["function"] = "print"
        last["inbound_nodes"][0][3] = {"output_stream": f"file://{marker}"}

    with pytest.raises(InputError, match="TFOpLambda that calls print"):
        reference(with_config(path, edit))


def test_a_keras_2_cell_with_code_is_refused(marker, tmp_path):
    keras = pytest.importorskip("tf_keras")
    from tf_keras.src.layers.rnn.cell_wrappers import ResidualWrapper

    name, x = str(marker), keras.Input((3,))
    cell = ResidualWrapper(keras.layers.SimpleRNNCell(3), lambda a, b: np.savetxt(name, []) or a + b)
    keras.Model(x, keras.layers.RNN(cell)(keras.layers.Reshape((1, 3))(x))).save(str(path := tmp_path / "m.keras"))
    marker.unlink()
    with pytest.raises(InputError, match="a ResidualWrapper, and code"):
        reference(path)


def test_a_nested_model_is_not_compiled(keras, marker, tmp_path):
    inner = keras.Sequential([keras.Input((3,)), keras.layers.ReLU()])
    inner.compile("sgd", "mse")
    keras.Model(x := keras.Input((3,)), inner(x)).save(str(path := tmp_path / "m.keras"))
    # Keras would look for this class, and in Keras 2 import its module.
    (tmp_path / "stranger.py").write_text(f"open({str(marker)!r}, 'w').close()")
    loss = {"module": "stranger", "class_name": "Loss", "config": {}, "registered_name": "Loss"}
    path = with_config(path, lambda config: config["layers"][1]["compile_config"].update(loss=loss))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert reference(path) == [np.maximum(X, 0).tolist()]


def test_an_hdf5_link_to_another_file_is_refused(keras, tmp_path):
    keras.Model(x := keras.Input((3,)), keras.layers.ReLU()(x)).save(str(path := tmp_path / "m.h5"))
    with h5py.File(path, "r+") as file:
        file["model_weights/more"] = h5py.ExternalLink("other.h5", "/")
    with pytest.raises(InputError, match="'model_weights/more' in another file"):
        reference(path)


def test_litert_is_given_no_flex_operator(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(serialise([Op("FlexWriteFile", [given(X)], [Tensor("float32")])]))
    with pytest.raises(InputError, match="FlexWriteFile is an operator of TensorFlow"):
        reference(path)


def test_onnx_runtime_is_given_no_compiled_context(tmp_path):
    context = node("EPContext", ["x"], ["y"], domain="com.microsoft", ep_cache_context="compiled")
    with pytest.raises(InputError, match="EPContext node, whose compiled code"):
        reference(save_onnx(tmp_path / "m.onnx", [context], {"x": X}, ["y"]))


def test_onnx_runtime_reads_nothing_from_the_working_folder(tmp_path, monkeypatch):
    model = onnx.load(path := save_onnx(tmp_path / "m/m.onnx", [node("Add", ["x", "w"], ["y"])], {"x": X}, ["y"]))
    values, indices = onnx.numpy_helper.from_array(X[0], "w"), onnx.numpy_helper.from_array(np.arange(3))
    onnx.external_data_helper.set_external_data(values, "private")
    values.ClearField("raw_data")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3]))
    path.write_bytes(model.SerializeToString())
    (tmp_path / "private").write_bytes(X[0].tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="private"):
        reference(path)
