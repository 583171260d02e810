"""compare_dispatch, in processes that have the stand-in device."""

import csv
import os
import sys
import sysconfig

from tests.support.models import ROOT, run
from tests.support.npu import npu_environment
from tests.support.slow import slow

PYTEST = sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"
ON_DEVICE = ROOT / "tests/pytorch/dispatch_on_device.py"
ON_STAND_IN = sorted(ROOT.glob("tests/pytorch/*_on_stand_in.py"))
COMMANDS = ROOT / "tests/pytorch/commands_on_device.py"
STEP = """
import torch_npu
from crosskern.pytorch import compare_dispatch
from tests.support.training import cnn, training_step

with compare_dispatch({options}) as summary:
    training_step(cnn, "npu")()
"""


def test_on_the_stand_in(tmp_path):
    environment = os.environ | npu_environment() | {"CROSSKERN_DEVICE": "npu"}
    chosen = ON_DEVICE, *ON_STAND_IN, f"{COMMANDS}::test_the_profiler"
    output = run(
        *PYTEST, "-p", "tests.support.npu.kernels", "--basetemp", tmp_path / "runs", *chosen, env=environment, cwd=ROOT
    )
    assert "skipped" not in output


def test_the_check_for_hardware_fails_without_it(tmp_path):
    environment = os.environ | {"CROSSKERN_DEVICE": "cuda:99"}
    output = run(*PYTEST, "-x", "--basetemp", tmp_path / "runs", ON_DEVICE, env=environment, cwd=ROOT, status=1)
    assert "1 error" in output


def test_it_needs_only_torch_and_numpy(tmp_path):
    absent = "ml_dtypes", "onnx", "pydantic", "rich", "typer", "h5py", "tflite", "paramiko", "platformdirs", "elftools"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))" + STEP.format(options=repr(str(tmp_path)))
    output = run(sys.executable, "-c", script, env=os.environ | npu_environment("gradient"), cwd=ROOT)
    assert "The first bad operator is threshold_backward" in output and " error" not in output.splitlines()[-1]


@slow
def test_msprobe_reports_the_planted_error(tmp_path):
    """It is installed in an environment of its own, which borrows PyTorch from this one."""
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    site = sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"})
    with open(f"{site}/borrowed.pth", "w") as file:  # noqa: PTH123
        print(*(path for path in sys.path if path.endswith("site-packages")), sep="\n", file=file)
    run(python, "-m", "pip", "install", "--no-compile", "mindstudio-probe==26.2.0")
    script = STEP.format(options=f"{str(tmp_path / 'run')!r}, dump='all', msprobe=True")
    script = f"import torch, torch_npu\ntorch.npu.conv.allow_hf32 = False  # or convolutions would differ too\n{script}"
    run(sys.executable, "-c", script, env=os.environ | npu_environment("matmul"), cwd=ROOT)
    dumps = "-tp", "run/npu/dump.json", "-gp", "run/cpu/dump.json"
    run(tmp_path / "venv/bin/msprobe", "compare", *dumps, "-o", "compared", cwd=tmp_path)
    (table,) = (tmp_path / "compared").glob("compare_result*.csv")
    with table.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    errors = {row["NPU Name"]: float(row["MaxAbsErr"]) for row in rows}
    planted = {f"Module.aten.mm.forward.{n}.output.0" for n in (1, 2)}
    assert len(errors) > 100 and {name for name, error in errors.items() if error} == planted
    assert all(abs(errors[name] - 1 / 16) < 1e-6 for name in planted)
    assert {row["NPU Name"] for row in rows if row["Result"] != "pass"} == planted


@slow
def test_the_rest_of_the_check_for_hardware_on_the_stand_in(tmp_path):
    environment = os.environ | npu_environment() | {"CROSSKERN_DEVICE": "npu"}
    assert "3 passed" in run(*PYTEST, COMMANDS, "--basetemp", tmp_path / "runs", env=environment, cwd=ROOT)
