"""Files as people save them, through each reader of text."""

import sys

import pytest

from crosskern import InputError
from crosskern.optables.sheet import is_table
from crosskern.optables.table import read_table
from crosskern.pytorch import analyse
from crosskern.system.text import decode
from crosskern.system.validation import read_toml
from tests.support.models import run

WESTERN = ["Größe", "café", "Müller", "5 µs", "Prüfung", "São Paulo", "l\u2019entrée", "€"]
CHINESE = ["加法", "备注", "卷积", "正常", "输入为空张量", "空"]
WORDS = {
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"], (*WESTERN, *CHINESE, "🙂")),
    "cp1252": WESTERN,
    "gb18030": [*CHINESE, "测试\U00020000"],
}


def table(*remarks):
    rows = (f'case {n},torch.add,"((2,3),(3,))","(\'fp16\',)",{remark}\n' for n, remark in enumerate(remarks))
    return "testcase_name,api_name,tensor_view_shapes,tensor_dtypes,remark\n" + "".join(rows)


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize(("before", "repeats"), [(0, 1), (50, 1), (0, 30), (6000, 1)])
def test_a_word_is_read_wherever_it_stands_in_a_table(encoding, before, repeats):
    for word in WORDS[encoding]:
        text = table(*["plain"] * before, *[word] * repeats)
        assert decode(text.encode(encoding)).splitlines()[-1] == text.splitlines()[-1]


@pytest.mark.parametrize(
    "text",
    ["", "a", "é", "BM = 'ö'", "%PDF-ö", "# coding: cp1252\nö", "ö\x1a", "a,b\n" + "\0" * 99, "a\n" * 200_000 + "ö"],
    ids=lambda text: ascii(text[:12]),
)
def test_utf8_is_never_taken_for_something_else(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize(("word", "encoding"), [("Größe", "cp1252"), ("备注", "gbk")])
def test_every_reader_knows_the_same_encodings(tmp_path, word, encoding):
    (path := tmp_path / "cases.csv").write_bytes((table(word) + "\x1a").encode(encoding))
    assert read_table(path).rows[0].fields["remark"] == word
    (path := tmp_path / "suite.toml").write_text(f'model = "{word}.onnx"\n', encoding)
    assert read_toml(path) == {"model": f"{word}.onnx"}
    (tmp_path / "kernel_details.csv").write_text(f"Step Id,Name,Duration(us)\n1,{word},6\n", encoding)
    assert analyse(tmp_path)[0].rows[0]["kernel"] == word


def test_a_table_is_recognised_from_a_part_that_ends_inside_a_character(tmp_path):
    for shift in range(3):
        (path := tmp_path / "cases.csv").write_text(table("x" * shift + "加" * 30_000), "utf-8")
        assert is_table(path)


def test_settings_that_are_no_text_are_refused(tmp_path):
    (path := tmp_path / "suite.toml").write_bytes(b'model = "\x81\xff"\n')
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_toml(path)


def test_chardet_is_not_imported_until_a_file_is_read():
    modules = "sys, crosskern.pytest_plugin, crosskern.system.validation, crosskern.optables.sheet"
    run(sys.executable, "-c", f"import {modules}; assert 'chardet' not in sys.modules")
