"""Reading tables, and the data that their rows describe."""

import codecs
import math

import numpy as np
import pytest

from crosskern import InputError
from crosskern.optables.data import generate
from crosskern.optables.plan import Selection
from crosskern.optables.table import read_table
from tests.support.tables import row, write_table

PLAIN = """testcase_name,api_name,tensor_view_shapes,tensor_dtypes,absolute_precision,is_enabled,remark
加法,torch.add,"((2,3),(3,))","('fp16',)",0.5,True,备注
off,torch.abs,"((2,),)","('float32',)",,False,
"""
SEMICOLONS = """testcase_name;api_name;tensor_view_shapes;tensor_dtypes;absolute_precision;is_enabled;remark
加法;torch.add;((2,3),(3,));('fp16',);0,5;TRUE;备注
off;torch.abs;((2,),);('float32',);;FALSE;
"""
SAVED = {
    "plain": PLAIN.encode(),
    "bom": codecs.BOM_UTF8 + PLAIN.replace("\n", "\r\n").encode(),
    "gbk": PLAIN.encode("gbk"),
    "semicolons": f"sep=;\n{SEMICOLONS}".encode(),
    "utf-16 with tabs": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "header": PLAIN.replace("testcase_name,api_name", " TestCase Name , API_NAME").encode(),
    "title and empty rows": ('Operators, 5" board,,\n,,,\n' + PLAIN.replace("\noff", "\n\n,,,,,,\noff")).encode(),
    "typography": PLAIN.replace("('fp16',)", "\uff08\u2018fp16\u2019\uff0c\uff09").encode(),
}


def read(tmp_path, *rows):
    return read_table(write_table(tmp_path / "cases.csv", *rows)).rows


@pytest.mark.parametrize("form", SAVED)
def test_as_a_spreadsheet_saves_it(tmp_path, form):
    (path := tmp_path / "cases.csv").write_bytes(SAVED[form])
    first, second = read_table(path).rows
    assert (first.name, first.operator, first.atols, first.fields["remark"]) == ("加法", "torch.add", (0.5,), "备注")
    assert [(x.shape, x.dtype) for x in first.tensors] == [((2, 3), np.float16), ((3,), np.float16)]
    assert second.skip and not first.skip


@pytest.mark.parametrize(
    ("column", "text", "words"),
    [
        ("tensor_view_shapes", "((2,3),", "brackets"),
        ("tensor_view_shapes", "((2,-3),)", "at least 0"),
        ("tensor_view_shapes", "((2**3,),)", "never evaluated"),
        ("tensor_view_shapes", "((99999999,99999999),)", "no memory"),
        ("tensor_view_shapes", "(" * 5000, "brackets"),
        ("tensor_dtypes", "('float33',)", "not a type"),
        ("tensor_dtypes", "('int8','int8')", "2 items for 1"),
        ("tensor_dtypes", "", "no type"),
        ("tensor_formats", "('FRACTAL_NZ',)", "not supported"),
        ("tensor_view_strides", "((1,),)", "1 strides"),
        ("tensor_storage_shapes", "((5,),)", "needs a storage of 6"),
        ("attributes", "{'x': open('planted', 'w')}", "never evaluated"),
        ("attributes", "[1]", "not a dict"),
        ("input_data_ranges", "(('low',1),)", "not a range"),
        ("precision_tolerances", "((0.1,50),)", "fraction"),
        ("absolute_precision", "-1", "at least 0"),
        ("output_tensor_indexes", "(1,)", "only 1"),
        ("is_enabled", "perhaps", "neither"),
        *(("priority", text, "whole number") for text in ("high", "1,000", "1.000", "(2)")),
        ("manual_golden_binaries", "('y.bin',)", "--replay"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_cell_is_named_and_spoils_only_its_row(tmp_path, monkeypatch, column, text, words):
    monkeypatch.chdir(tmp_path)
    good, bad = (row(name, "torch.abs", (2, 3), dtypes=("int8",)) for name in ("good", "bad"))
    good, bad = read(tmp_path, good, bad | {column: text})
    assert f"row 3, column {column} " in bad.fault and words in bad.fault
    assert not good.fault and not (tmp_path / "planted").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAIN.replace("off,", "加法,"), "rows 2 and 3"),
        (PLAIN.replace("备注", '"open'), "row 2.*quotes"),
        (PLAIN.replace("remark", "API name"), "two columns"),
        (PLAIN.partition("\n")[0], "no row"),
        ("a,b\n1,2\n", "no column api_name"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused(tmp_path, content, words):
    (path := tmp_path / "cases.csv").write_text(content, "utf-8")
    with pytest.raises(InputError, match=words):
        read_table(path)


def test_lists_absent_tensors_and_items_for_all(tmp_path):
    shapes, dtypes = (((2,), (3,)), None, ()), (("int8",), None, "bf16")
    cells = {"dtypes": dtypes, "input_data_ranges": (((0, 1), (4, 5)),), "tensor_view_stride": "((1,),)"}
    (found,) = read(tmp_path, row("a", "torch.f", *shapes, **cells))
    assert found.layout == (2, None, None)
    described = [x and (x.shape, x.dtype.name, x.low, x.high) for x in found.tensors]
    assert described == [((2,), "int8", 0, 1), ((3,), "int8", 4, 5), None, ((), "bfloat16", -2, 2)]
    assert "was tensor_view_strides meant" in found.warnings[0]


def test_inputs_keep_to_their_ranges_and_their_seed(tmp_path):
    ranges = "((1,3,nan,-7),(-inf,inf),(9223372036854775807,),None,(0,1,5))"
    dtypes = ("fp32", "fp16", "int64", "uint8", "int32")
    cells = {"dtypes": dtypes, "input_data_ranges": ranges, "tensor_view_strides": (None,) * 4 + ((50,),)}
    a, b = read(tmp_path, *(row(name, "torch.f", *[(99,)] * 4, (2,), **cells) for name in "ab"))
    floats, halves, longs, bytes_, strided = generate(a, 0).views(a)
    assert np.isnan(floats).sum() == (floats == -7).sum() == 1 and ((floats >= 1) & (floats <= 3)).sum() == 97
    assert sorted(halves[np.isinf(halves)]) == [-math.inf, math.inf] and np.abs(halves).min() > 0
    assert {*longs.tolist()} == {2**63 - 1} and {*bytes_.tolist()} == {0, 1, 2} and 5 in strided
    first, again, reseeded, other = (generate(*pair).storages[1].tobytes() for pair in ((a, 0), (a, 0), (a, 1), (b, 0)))
    assert first == again and len({first, reseeded, other}) == 3


@pytest.mark.parametrize(
    ("dtype", "text", "expected"),
    [
        ("int8", "(3,1)", (1, 3)),
        ("int8", "(0.1,0.9)", (0, 0)),
        ("int32", "(-0.9,-0.1)", (0, 0)),
        ("int8", "(0,1,300,nan,1.5)", (0, 1, 44, 0, 1)),
        ("int8", "(-inf,inf)", (-128, 127)),
        ("int32", "(nan,nan)", (0, 0)),
        ("uint8", "(-10,-2)", (246, 254)),
        ("uint8", "(-1000,-10)", (0, 255)),
        ("bool", "(-10,-2)", (1, 1)),
        ("int4", "(-100,100)", (-8, 7)),
        ("float8_e8m0", "(None,None)", (0.125, 128)),
    ],
)
def test_a_range_is_fitted_to_the_type_as_a_cast_would(tmp_path, dtype, text, expected):
    (found,) = read(tmp_path, row("a", "abs", (40,), dtypes=(dtype,), input_data_ranges=f"({text},)"))
    (tensor,), (values,) = found.tensors, generate(found, 0).storages
    assert (tensor.low, tensor.high, *tensor.required) == expected
    assert all(expected[0] <= x <= expected[1] or x in expected for x in values.astype(float))


def test_the_columns_of_huaweis_own_tables(tmp_path):
    kernel = {"op_name": "add", "input_shapes": "((1,2,2,3),(3,))", "input_dtypes": "('complex32','int4')"}
    kernel |= {"input_ori_formats": "('NHWC','ND')", "output_shapes": "ELEWISE", "output_dtypes": "('c32',)"}
    kernel |= {"output_inplace_indexes": "()", "network_name": "UNKNOWN", "manual_input_binaries": "()"}
    first, second = read(tmp_path, kernel, row("b", "aclnnAbs", (2,), (2,), output_tensor_indexes="(-1,)"))
    assert [(x.dtype.name, x.format) for x in first.tensors] == [("complex64", "NHWC"), ("int8", "ND")]
    assert [(y.shape, y.dtype) for y in first.outputs] == [(None, np.complex64)] and second.outs == (1,)
    assert [warning.split(", ")[1] for warning in first.warnings] == [
        f"so the row ran with {x}" for x in ("complex64", "int8")
    ]


def test_selection(tmp_path):
    rows = [("a1", "torch.add", 0), ("a2", "torch.abs", 1), ("b[1],x", "Add", "3,0")]
    table = read_table(write_table(tmp_path / "c.csv", *(row(n, op, (1,), priority=p) for n, op, p in rows)))

    def chosen(**selection):
        return [one.name for one in Selection(**selection).rows(table)]

    assert chosen(names=["a*"]) == chosen(names=["a1,a2"]) == chosen(priorities=["0-2"]) == ["a1", "a2"]
    assert chosen(names=["b[1],x"]) == chosen(operators=["Add"]) == chosen(priorities=["2,3"]) == ["b[1],x"]
    assert chosen(operators=["add", "abs"], priorities=["1"]) == ["a2"]
    for selection in ({"names": ["a1", "typo"]}, {"names": ["a1"], "priorities": ["3"]}, {"priorities": ["x"]}):
        with pytest.raises(InputError):
            chosen(**selection)


def test_strides_that_reach_beyond_any_memory(tmp_path):
    (found,) = read(tmp_path, row("a", "torch.abs", (2,), tensor_view_strides=((10**30,),)))
    assert "no memory" in found.fault
