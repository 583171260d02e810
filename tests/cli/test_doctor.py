"""What `doctor` says of runtimes and devices. Each torch_npu here is a file that fails as the real one would."""

import sys
from importlib.util import find_spec

import pytest

from crosskern import EnvironmentFailure
from tests.support.models import crosskern
from tests.support.recording import command

pytestmark = pytest.mark.skipif(not find_spec("torch") or find_spec("torch_npu"), reason="needs torch, not torch_npu")

NO_DEVICE = """
import torch, types
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", types.SimpleNamespace(is_available=lambda: False))
"""


def test_a_named_runtime_is_tried():
    printed = command("doctor", "-t", "torch:cpu")
    assert "The runtime torch:cpu is ready" in printed and "torch:npu" not in printed


def test_the_package_is_missing():
    assert "pip install 'crosskern[ascend]'" in crosskern("doctor", "-t", "torch:npu", status=3)


@pytest.mark.parametrize(
    ("source", "words"),
    [(NO_DEVICE, "there is no device npu"), ("import os; print('last words', flush=True); os._exit(9)", "last words")],
    ids=["no device", "crash"],
)
def test_a_child_process_finds_out(tmp_path, source, words):
    (tmp_path / "torch_npu.py").write_text(source)
    assert words in crosskern("doctor", "-t", "torch:npu", status=3, cwd=tmp_path)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("ImportError('libhccl.so: cannot open shared object file')", "but CANN is missing"),
        ("Exception('ASCEND_OPP_PATH is not set. Run source set_env.sh')", "but CANN is missing"),
        ("ImportError('libascend_hal.so: cannot open shared object file')", "but the Ascend driver is missing"),
        ("ImportError('undefined symbol: _ZN2at')", "one that fits PyTorch"),
    ],
)
def test_an_import_error_names_what_is_missing(tmp_path, monkeypatch, error, words):
    from crosskern.pytorch import profile

    (tmp_path / "torch_npu.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EnvironmentFailure, match=words):
        profile("npu", tmp_path)
    assert "torch_npu" not in sys.modules
