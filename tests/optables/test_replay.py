"""The rules of preparing and replaying."""

import json
import shutil

import numpy as np
import pytest

from tests.support.models import crosskern
from tests.support.tables import assert_all_pass, row, verdicts, write_table

ADD = row("a", "torch.add", (2, 3), (3,), attributes={"alpha": 2}, absolute_precision=1e-6)
GOLDEN = "golden_0_float32__shape_2x3.bin"


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    assert verdicts(tmp_path, ADD, prepare=folder)["a"].status == "MANUAL_DATA_PREPARED"
    return folder


def replay(*folders, cells=ADD, **settings):
    return verdicts(folders[0].parent, cells, replay=folders, **settings)["a"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def by_another_tool(data, error=0.0):
    """Which writes no checksums."""
    (data / "a+checksums.json").unlink(missing_ok=True)
    (np.fromfile(data / "a" / GOLDEN, np.float32) + np.float32(error)).tofile(data / "a" / GOLDEN)


@pytest.mark.parametrize("suffix", ["bin", "npy"])
def test_the_names_of_the_files(tmp_path, suffix):
    rows = [
        row("linear", "torch.nn.functional.linear", (2, 4), (8, 4), None),
        row("../sum of", "torch.sum", (2, 0), dtypes=("bf16",)),
        row("add", "aclnnAdd", (2,), (2,), (2,), dtypes=("int8",), scalar_dtypes=("int64",)),
        row("fp8", "torch.clone", (2,), dtypes=("float8_e5m2",)),
    ]
    (data := tmp_path / "data").mkdir()
    verdicts(tmp_path, *rows, prepare=data, format=suffix)
    wanted = {
        "linear": "golden_0_float32__shape_2x8 input_0_float32 input_1_float32 input_2_none",
        "sum_of-8a536a26ca9f": "golden_0_bfloat16__shape_scalar input_0_bfloat16",
        "add": "golden_0_int8__shape_2 input_0_int8 input_1_int8 input_2_int8 scalar_0_int64",
        "fp8": "golden_0_float8_e5m2__shape_2 input_0_float8_e5m2",
    }
    assert names(data) == sorted(name + ending for name in wanted for ending in ("", "+checksums.json"))
    for case, files in wanted.items():
        stems = [stem if suffix == "bin" else stem.partition("__")[0] for stem in files.split()]
        assert names(data / case) == [f"{stem}.{suffix}" for stem in stems]
    assert (data / "linear" / f"input_2_none.{suffix}").read_bytes() == b""
    assert_all_pass(verdicts(tmp_path, *rows, replay=(data.rename(tmp_path / "moved"),)))


def test_prepare_neither_resolves_nor_runs_the_operator(tmp_path):
    hooks = "class TorchNothingTestSpec:\n    golden = lambda x, k: x + k"
    rows = (
        row("a", "torch_npu.npu_abs", (2,), golden_api="torch.abs"),
        row("b", "torch.nothing", (2,), attributes={"k": 1}),
    )
    assert {x.status for x in verdicts(tmp_path, *rows, hooks=hooks, prepare=tmp_path).values()} == {
        "MANUAL_DATA_PREPARED"
    }


def test_inputs_are_saved_as_they_were_before_the_reference(tmp_path):
    hooks = "class NegTestSpec:\n    def golden(x):\n        x *= -1\n        return x"
    rows = [row(op.rstrip("_"), op, (4,), input_data_ranges=((1, 2),)) for op in ("Neg", "torch.Tensor.neg_")]
    verdicts(tmp_path, *rows, hooks=hooks, prepare=tmp_path)
    for op in ("Neg", "torch.Tensor.neg"):
        expected, given = (np.fromfile(path, np.float32) for path in sorted((tmp_path / op).iterdir()))
        assert (given >= 1).all() and (expected == -given).all()


def test_a_prepare_that_fails_removes_the_earlier_data_and_nothing_else(tmp_path):
    rows = [row(name, "Relu", (2,)) for name in ("cell", "golden", "kept", "notes")]
    verdicts(tmp_path, *rows[:3], prepare=tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()
    changes = {"tensor_dtypes": "?"}, {"op_name": "Add"}, {}, {}
    write_table(tmp_path / "cases.csv", *(cells | change for cells, change in zip(rows, changes, strict=True)))
    output = crosskern("ops", "cases.csv", "--prepare", ".", cwd=tmp_path, status=2)
    assert "1 MANUAL_DATA_PREPARED" in output and "something other than prepared data" in output
    assert names(tmp_path) == ["cases.csv", "kept", "kept+checksums.json", "notes"]
    assert names(tmp_path / "notes") == ["mine.txt"]


def test_replay_generates_nothing_and_applies_the_hooks_of_today(data):
    hooks = """
import numpy as np
class TorchAddTestSpec:
    golden = customize_inputs = lambda *_: 1 / 0
    pre_compare = lambda output, expected: (output + 1, expected)
    def compare(output, expected, *, compare_context):
        x, y = compare_context.input_tensors
        return {"pass": np.allclose(output, x + 2 * y + 1), "precision": "today's"}
"""
    found = replay(data, hooks=hooks, seed=7)
    assert (found.status, found.precision) == ("PASS", "today's")
    assert found.reference == "torch.add on the CPU in float64, replayed"


def test_replay_applies_the_tolerances_of_today(data):
    assert replay(data, cells=ADD | {"absolute_precision": 1, "remark": "x", "tensor_dtypes": "fp32"}).result.passed
    by_another_tool(data, error=0.01)
    assert replay(data).status == "FAIL"
    loosened = replay(data, cells=ADD | {"absolute_precision": 0.02})
    assert loosened.status == "PASS" and any("no checksums" in text for text in loosened.result.warnings)


def test_the_first_folder_that_has_the_case_wins(data, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    by_another_tool(wrong := shutil.copytree(data, tmp_path / "wrong"), error=1)
    assert [replay(empty, *order).status for order in ((data, wrong), (wrong, data))] == ["PASS", "FAIL"]
    (wrong / "a" / GOLDEN).unlink()
    assert replay(wrong, data).status == replay(empty).status == "MANUAL_DATA_FAILURE"


def test_a_provider_chooses_the_folder_and_so_selects_replay(data, tmp_path):
    by_another_tool(wrong := shutil.copytree(data, tmp_path / "wrong"), error=1)
    hooks, rows = (
        "def data_folder(fields): return fields['data']",
        [ADD | {"data": wrong}, ADD | {"testcase_name": "b"}],
    )
    assert [x.status for x in verdicts(tmp_path, *rows, hooks=hooks).values()] == ["FAIL", "PASS"]
    assert replay(data, cells=rows[0], hooks=hooks).status == "FAIL"


DAMAGE = {
    "cut short": lambda case: (case / "input_1_float32.bin").write_bytes(bytes(8)),
    "lost": lambda case: (case / "input_0_float32.bin").unlink(),
    "no golden": lambda case: (case / GOLDEN).unlink(),
    "no shape": lambda case: (case / GOLDEN).rename(case / "golden_0_float32.bin"),
    "retyped": lambda case: (case / "input_1_float32.bin").rename(case / "input_1_int32.bin"),
    "one more": lambda case: (case / "input_2_none.bin").touch(),
    "stray": lambda case: (case / "notes.txt").touch(),
    "pickles": lambda case: [path.rename(path.with_suffix(".pt")) for path in list(case.iterdir())],
}


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_an_error(data, damage, has_checksums):
    if not has_checksums:
        by_another_tool(data)
    DAMAGE[damage](data / "a")
    found = replay(data)
    assert (found.status, found.result.exit_status) == ("MANUAL_DATA_FAILURE", 2)


def test_checksums_find_a_changed_value(data):
    record = (data / "a+checksums.json").read_text()
    (data / "a/input_1_float32.bin").write_bytes(bytes(12))
    assert "input_1_float32.bin does not have its checksum" in replay(data).result.message
    for text, words in ((record[:-9], "damaged"), (json.dumps({"format_version": 2}), "upgrade")):
        (data / "a+checksums.json").write_text(text)
        assert words in replay(data).result.message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"api_name": "torch.sub"}, "operator"),
        ({"attributes": {"alpha": 3}}, "attributes"),
        ({"tensor_view_shapes": ((3, 2), (3,))}, "shapes"),
        ({"tensor_view_strides": ((1, 2), None)}, "views"),
        ({"input_data_ranges": ((0, 1),)}, "input_data_ranges"),
    ],
)
def test_a_changed_row_is_refused(data, change, words):
    message = replay(data, cells=ADD | change).result.message
    assert "the row has changed" in message and f"its {words}" in message


def test_data_that_leaves_out_the_output_tensor(tmp_path):
    (case := tmp_path / "data/a").mkdir(parents=True)
    np.float32([-1, 2]).tofile(case / "input_0_float32.bin")
    np.float32([1, 2]).tofile(case / "golden_0_float32__shape_2.bin")
    assert replay(case.parent, cells=row("a", "aclnnAbs", (2,), (2,))).status == "PASS"


def test_what_a_desktop_leaves_in_a_folder_is_no_damage(data, tmp_path):
    for name in (".DS_Store", "._input_0_float32.bin", "Thumbs.db"):
        (data / "a" / name).write_bytes(b"litter")
    assert replay(data).status == "PASS"
    assert verdicts(tmp_path, ADD, prepare=data)["a"].status == "MANUAL_DATA_PREPARED"
