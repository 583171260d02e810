"""Data and labels as people save them. Nothing here is built or run."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from crosskern import InputError
from tests.support.models import node, normal, save_onnx
from tests.support.scores import echo_model, giving, planned

TRUTH = [2, 0, 1, 1]
SAMPLES = giving(normal(4, 3))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return echo_model("m.onnx", 3)


def save_files(tmp_path, *names, size=3):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, giving(normal(1, size)))


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n1",
        "label\r\n2\r\n0\r\n1\r\n1\r\n\r\n",
        "# digit\n2.000e+00\n0.000e+00\n1.000e+00\n1.000e+00\n",
        "Digits, second set\nTaken in May\nlabel\n2\n0\n1\n1\n",
        ",0\n0,2\n1,0\n2,1\n3,1\n",
        "Test set;;\n\nId;Class;Weight\n1;2;0,5\n2;0;1\n3;1;1\n4;1;1\n",
        "0,2\n1,0\n2,1\n3,1\n",
        "0 0 1\n1 0 0\n0 1 0\n0 1 0\n",
        "sea lion\ncat\ndog\ndog\n",
        "animal\nsea lion\ncat\ndog\ndog\n",
        'class_name,class_id\n"z, y",2\nb,0\na,1\na,1\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_in_the_order_of_the_samples(text, encoding, model, tmp_path):
    (tmp_path / "y.csv").write_bytes(text.encode(encoding))
    assert planned(model, SAMPLES, "y.csv").task.truth.tolist() == TRUTH


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n10.npy,1\n0.npy,2\n2.npy,1\n1.npy,0\nother.npy,0\n",
        "10.npy 1\n0.npy 2\n2.npy 1\n1.npy 0\n",
        "train/0.npy,1\ndata/10.npy,1\ndata/0.npy,2\ndata/2.npy,1\ndata/1.npy,0\n",
        "id,label\n10,1\n0,2\n2,1\n1,0\n",
        "dog\tC:\\set\\data\\10.npy\nfox\tdata/0.npy\ndog\t2.npy\ncat\t./data/1.npy\n",
    ],
)
def test_a_table_by_file_name(text, model, tmp_path):
    save_files(tmp_path, "data/0.npy", "data/1.npy", "data/2.npy", "data/10.npy")
    (tmp_path / "data/y.csv").write_text(text)
    assert planned(model, "data", "data/y.csv").task.truth.tolist() == TRUTH


@pytest.mark.parametrize(
    "labels",
    [np.array(TRUTH, ">i2"), np.array([TRUTH], float).T, np.array([TRUTH]), np.eye(3)[TRUTH], np.array([*"cabb"])],
)
def test_an_array(labels, model):
    np.save("y.npy", labels)
    assert planned(model, SAMPLES, "y.npy").task.truth.tolist() == TRUTH


def test_labels_may_lie_with_the_samples(model, tmp_path):
    np.savez_compressed("set.npz", images=SAMPLES, labels=TRUTH)
    assert planned(model, "set.npz", "set.npz").task.truth.tolist() == TRUTH
    save_files(tmp_path, *(f"data/{n}.npy" for n in range(4)))
    np.save("data/labels.npy", TRUTH)
    assert planned(model, "data", "data/labels.npy").task.truth.tolist() == TRUTH


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([0, 1, 2], "has 3 labels, but there are 4 samples"),
        ([3, 1, 2, 2], r"x\[0\] has the label 3 .* classes 0 to 2; subtract 1"),
        ([0, -1, 2, 2], r"x\[1\] has the label -1"),
        ([0, 1, 1.5, 2], "has the label 1.5"),
        ([0, 1, np.nan, 2], "has the label nan"),
        (np.eye(4), r"has the shape \[4\], which does not fit"),
        (np.full((4, 3), np.inf), r"no finite number for x\[0\]"),
        ([*"abab"], r"2 classes in .*\(a, b\).* is for 3; .* --classes"),
        ("0\n2\n0\n1\n1\n", "has 5 labels.*if its first line is a header"),
        ("label\n0\n1\n1\n", "has 3 labels"),
        ("id,label\n0,1\n1,\n2,1\n3,0\n", "line 3: the label is missing"),
        ("id,label\n2,1\n1,1\n0,1\n3,0\n", "out of order"),
        ("a,b\n" + "x,y\nz,w\n" * 2, "which column"),
        ('label\n"1\n0\n1\n1\n', "double quotes"),
        ("\n", "holds no labels"),
        ("0\n1\nn/a\n1\n", "'n/a' among its numbers"),
        ("cat\nCat\ndog\ndog\n", "spells 'cat' in two ways"),
        ("5\n1,250\n7\n8\n", "may be a decimal one"),
    ],
)
def test_labels_that_do_not_fit(labels, words, model, tmp_path):
    if isinstance(labels, str):
        (tmp_path / "y.csv").write_text(labels)
    with pytest.raises(InputError, match=words):
        planned(model, SAMPLES, "y.csv" if isinstance(labels, str) else labels)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a/x.npy,0\n", "no label for 1 sample.*b/x.npy"),
        ("x.npy,0\nx.npy,1\n", "could be data/a/x.npy or data/b/x.npy"),
        ("a/x.npy,0\nb/x.npy,1\na/x.npy,2\n", "lines 1 and 3 give data/a/x.npy two labels"),
        ("a/x.png,0\nb/x.png,1\n", "no label for 2 sample"),
    ],
)
def test_file_names_that_do_not_fit(text, words, model, tmp_path):
    save_files(tmp_path, "data/a/x.npy", "data/b/x.npy")
    (tmp_path / "y.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        planned(model, "data", "y.csv")


def test_class_folders(model, tmp_path):
    save_files(tmp_path, "data/cat/1.npy", "data/fox/more/2.npy", "data/.cache/3.npy", "data/__MACOSX/4.npy")
    with pytest.raises(InputError, match="2 classes"):
        planned(model, "data")
    (tmp_path / "names.txt").write_text("0 fox\n1 dog\n2 cat\n")
    for classes in ("fox, dog, cat", "names.txt", ["fox (red)", "dog", "cat"]):
        assert planned(model, "data", classes=classes).task.truth.tolist() == [2, 0]
    for classes, words in (("fox,cat", "has 2 names"), ("a,b,cat", "'fox' .* is not there"), ("fox,cat,cat", "twice")):
        with pytest.raises(InputError, match=words):
            planned(model, "data", classes=classes)
    (tmp_path / "data/dog").mkdir()
    plan = planned(model, "data")
    assert plan.task.truth.tolist() == [0, 2] and "classes: 0 cat, 1 dog, 2 fox" in plan.notes[-1]
    save_files(tmp_path, "data/stray.npy")
    with pytest.raises(InputError, match=r"stray\.npy lies in no class's folder"):
        planned(model, "data")


def test_numbered_folders(tmp_path):
    save_files(tmp_path, *(f"data/{n}/x.npy" for n in range(11)), size=11)
    plan = planned(model := echo_model("m.onnx", 11), "data")
    assert plan.task.truth.tolist() == [*range(11)] and "sort them as text (0 0, 1 1, 2 10, " in plan.notes[-1]
    as_text = planned(model, "data", classes=sorted(map(str, range(11))))
    assert as_text.task.truth.tolist() == [0, 1, *range(3, 11), 2]


def test_which_of_two_classes_is_meant_is_not_guessed():
    score = echo_model("m.onnx", 1)
    with pytest.raises(InputError, match="has the label -1"):
        planned(score, giving(normal(4, 1)), [1, -1, 1, -1])
    assert planned(score, giving(normal(4, 1)), [1, -1, 1, -1], "1,-1").task.truth.tolist() == [0, 1, 0, 1]
    with pytest.raises(InputError, match="AUC needs both"):
        planned(score, giving(normal(4, 1)), [1, 1, 1, 1])
    autoencoder = save_onnx(score, [node("Tanh", ["x"], ["y"])], {"x": (1, 4)}, ["y"])
    with pytest.raises(InputError, match="--classes normal,anomaly"):
        planned(autoencoder, SAMPLES, ["normal", "anomaly"] * 2)


@pytest.mark.parametrize(
    ("labels", "values", "words"),
    [
        (TRUTH, {"min_top_5": 0.5}, "more than five"),
        (TRUTH, {"min_auc": 0.5}, "--min-auc cannot be judged"),
        (TRUTH, {"min_snr": 5}, "--min-snr cannot be judged"),
        (TRUTH, {"min_agreement": 0.5}, "needs a baseline"),
        (TRUTH, {"max_drop": 0.5}, "needs a baseline"),
        (TRUTH, {"min_top_1": 90}, "from 0 to 1"),
        (TRUTH, {"metric": "auc"}, "AUC needs two classes"),
        (TRUTH, {"scale": (0, 1)}, "are for pictures"),
        (None, {"min_top_1": 0.5}, "--min-top-1 cannot be judged"),
        (None, {"max_drop": 0.5}, "--max-drop cannot be judged"),
    ],
)
def test_an_option_that_cannot_apply(labels, values, words, model):
    with pytest.raises(InputError, match=words):
        planned(model, SAMPLES, labels, **values)


def test_pictures_are_prepared_as_for_record(tmp_path):
    model = save_onnx(tmp_path / "m.onnx", [node("GlobalMaxPool", ["x"], ["y"])], {"x": (1, 3, 4, 4)}, ["y"])
    for name, colour in {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255)}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (9, 7), colour).save(tmp_path / "data" / name / "x.png")
    (tmp_path / "data/r/x.heic").touch()
    plan = planned(model, "data", scale=(-1, 1), channels="bgr")
    assert [x[0, :, 0, 0].tolist() for (x,) in plan.dataset.runs()] == (2 * np.eye(3) - 1).tolist()
    assert plan.task.truth.tolist() == [0, 1, 2] and any("left out: 1 file" in note for note in plan.notes)


def test_several_inputs(tmp_path):
    shapes = {"a": ("n", 3), "b": ("n", 3), "c": (1,)}
    model = save_onnx(tmp_path / "m.onnx", [node("Sum", [*shapes], ["y"])], shapes, ["y"])
    a, b = normal(2500, 3), normal(2500, 3, seed=1)
    np.savez("first.npz", a=a[:700], b=b[:700].astype(">f8"))
    np.savez("second.npz", b=np.asfortranarray(b[700:]), a=a[700:])
    np.save("c.npy", np.float32([5]))
    runs = [
        np.concatenate(x)
        for x in zip(*planned(model, ["first.npz", "second.npz", "c=c.npy"]).dataset.runs(), strict=True)
    ]
    assert np.array_equal(runs[0], a) and np.array_equal(runs[1], b) and runs[2].tolist() == [5] * 2500
    with pytest.raises(InputError, match="no data for the input 'c'"):
        planned(model, "first.npz")
    with pytest.raises(InputError, match="different numbers"):
        planned(model, {"a": a, "b": b[:9], "c": "c.npy"})
    with pytest.raises(InputError, match="no sample for the input 'a'"):
        planned(model, {"a": a.T, "b": b, "c": "c.npy"})


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_large_file_is_never_in_memory(name):
    psutil = pytest.importorskip("psutil")
    (np.save if name == "x.npy" else np.savez)(name, np.ones((2000, 10_000), np.float32))
    dataset, process = planned(echo_model("m.onnx", 9999), name).dataset, psutil.Process()
    before, most = process.memory_info().shared, 0
    tracemalloc.start()
    for _ in dataset.blocks():
        most = max(most, process.memory_info().shared - before)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset) == 2000 and most + peak < 25e6


def test_an_archive_for_one_input_gives_all_its_arrays(model):
    np.savez("parts.npz", SAMPLES[:2], SAMPLES[2:3], SAMPLES[3:])
    np.save("labels.npy", TRUTH)
    assert planned(model, "0=parts.npz", "labels.npy").task.truth.tolist() == TRUTH
