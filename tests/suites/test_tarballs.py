import gzip
import io
import tarfile

import numpy as np
import pytest

from crosskern import verify
from crosskern.suites import tarball
from tests.support.models import RAMP, doubling_model, node, save_onnx


def npy(array):
    np.save(buffer := io.BytesIO(), array, allow_pickle=True)
    return buffer.getvalue()


GOOD = {"set/000_x_0.npy": npy(RAMP), "set/002_y:0.npy": npy(2 * RAMP)}


def tar(members):
    """A member is its content, or the type of one that has none."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            if content in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.DIRTYPE):
                member.type, member.linkname, content = content, "set/002_y:0.npy", b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def packed(members):
    return gzip.compress(tar(members))


@pytest.fixture
def suite(tmp_path):
    return doubling_model(tmp_path / "suite/model.onnx").parent


def test_the_input_is_number_0_and_the_result_the_highest(suite):
    litter = {
        "set": tarfile.DIRTYPE,
        "set/._003_y:0.npy": b"litter",
        "__MACOSX/set/._004_y:0.npy": b"litter",
        "set/raw_image.png": b"picture",
        "set/preprocessed_image.npy": npy(RAMP[0]),
    }
    (suite / "right.tar.gz").write_bytes(
        packed({"set/1000_y:0.npy": npy(2 * RAMP)} | GOOD | {"set/999_z:0.npy": npy(0)})
    )
    (suite / "litter.tgz").write_bytes(packed(litter | GOOD))
    (suite / "wrong.tar.gz").write_bytes(packed(GOOD | {"set/003_z:0.npy": npy(3 * RAMP)}))
    (suite / "SHOUTED.TGZ").write_bytes(packed({name.upper(): content for name, content in GOOD.items()}))
    (suite / "._right.tar.gz").write_bytes(b"litter")
    (suite / "sources.tar.gz").write_bytes(packed({"train.py": b"pass", "link": tarfile.SYMTYPE}))
    (suite.parent / "backup.tar.gz").write_bytes(packed({"case0/input_0.npy": npy(RAMP)}))
    before = sorted(suite.parent.rglob("*"))
    outcomes = [(result.case, result.outcome) for result in verify(suite.parent)]
    assert outcomes.pop(0) == ("SHOUTED.TGZ", "passed")
    assert outcomes == [("litter.tgz", "passed"), ("right.tar.gz", "passed"), ("wrong.tar.gz", "failed")]
    assert sorted(suite.parent.rglob("*")) == before


def test_tensors_that_the_suite_names_are_found_by_name(tmp_path):
    nodes = [node("Neg", ["x"], ["a/b"]), node("Abs", ["a/b"], ["c/d"]), node("Neg", ["c/d"], ["y"])]
    save_onnx(tmp_path / "model.onnx", nodes, {"x": RAMP}, ["y"])
    layers = {"s/000_x_0.npy": npy(0 * RAMP), "s/001_a_b:0.npy": npy(RAMP), "s/002_c_d:0.npy": npy(abs(RAMP))}
    (tmp_path / "s.tar.gz").write_bytes(packed(layers | {"s/003_z:0.npy": npy(-abs(RAMP))}))
    (tmp_path / "suite.toml").write_text('inputs = ["a/b"]\noutputs = ["c/d"]')
    assert verify(tmp_path)
    (tmp_path / "suite.toml").write_text('inputs = ["a/b"]\noutputs = ["c/d", "y"]')
    assert "has no file for the output 'y'" in verify(tmp_path)[0].message


def spoil(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def claiming(size, kind):
    member = tarfile.TarInfo("set/001_big:0.npy")
    member.size, member.type = size, kind
    return gzip.compress(tar(GOOD)[:2048] + member.tobuf(tarfile.GNU_FORMAT) + bytes(1024))


BAD = {
    "parent": (packed(GOOD | {"set/../../001_a:0.npy": npy(RAMP)}), "leads out of it"),
    "absolute": (packed(GOOD | {"/notes.txt": b"text"}), "leads out of it"),
    "symlink": (packed(GOOD | {"set/003_y:0.npy": tarfile.SYMTYPE}), "a link or a special file"),
    "hard link": (packed(GOOD | {"set/003_y:0.npy": tarfile.LNKTYPE}), "a link or a special file"),
    "pipe": (packed(GOOD | {"set/003_y:0.npy": tarfile.FIFOTYPE}), "a link or a special file"),
    "two results": (packed([*GOOD.items(), ("set/002_y:0.npy", npy(RAMP))]), "and set/002_y:0.npy for the output"),
    "no input": (packed({"set/001_y:0.npy": npy(RAMP)}), "no file for the input, number 000"),
    "no result": (packed({"set/000_x:0.npy": npy(0 * RAMP)}), "no file for the output"),
    "pickle": (packed(GOOD | {"set/003_y:0.npy": npy(np.array([{}]))}), "Python objects"),
    "short array": (packed(GOOD | {"set/003_y:0.npy": npy(RAMP)[:-1]}), "truncated"),
    "truncated": (packed(GOOD)[:-9], "truncated"),
    "checksum": (spoil(packed(GOOD), -6), "CRC"),
    "bad header": (gzip.compress(spoil(tar(GOOD | {"set/003_y:0.npy": npy(RAMP)}), 2048)), "data follows"),
    "empty": (b"", "damaged"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "huge file": (claiming(1 << 40, tarfile.REGTYPE), "unpacks to more than"),
    "huge name": (claiming(1 << 31, tarfile.GNUTYPE_LONGNAME), "a header of"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_tarball_is_an_error_beside_a_good_one(kind, suite):
    content, words = BAD[kind]
    (suite / "bad.tar.gz").write_bytes(content)
    (suite / "good.tar.gz").write_bytes(packed(GOOD))
    bad, good = verify(suite)
    assert good.passed and bad.exit_status == 2 and "bad.tar.gz" in bad.message and words in bad.message


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNPACKED", 2000), ("MAX_ARRAY", 100), ("MAX_MEMBERS", 1)])
def test_sizes_are_bounded(limit, value, suite, monkeypatch):
    monkeypatch.setattr(tarball, limit, value)
    (suite / "set.tar.gz").write_bytes(packed(GOOD))
    (result,) = verify(suite)
    assert result.exit_status == 2 and f"more than {value} " in result.message


def test_a_published_tarball_with_an_inner_layer(corpus, tmp_path):
    for path in (corpus / "pb_lmnet_toy_tarball").iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "suite.toml").write_text('outputs = ["output", "conv1/conv2d/Conv2D:0"]')
    (result,) = verify(tmp_path)
    assert result.passed and [output.size for output in result.outputs] == [10, 32 * 32 * 32]
