"""`crosskern ops` and the pytest plugin, with their workers."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from crosskern.build.host import is_installed
from crosskern.targets import TARGETS
from tests.support.compilers import wrap_compiler
from tests.support.junit import read_junit
from tests.support.models import ROOT, crosskern, doubling_suite, missing, run, run_module
from tests.support.npu import npu_environment
from tests.support.slow import slow
from tests.support.tables import read_csv, row, statuses, write_table

EXAMPLE = ROOT / "examples/operators/cases.csv"


@pytest.mark.parametrize("other", ["x86-avx2", pytest.param("aarch64-neon", marks=slow)])
def test_the_example_by_prepare_and_replay(tmp_path, other):
    targets = ["torch:cpu", other]
    if not is_installed(TARGETS[other]):
        missing("a toolchain is missing; run `make setup`")
    (tmp_path / "empty").mkdir()
    crosskern("ops", EXAMPLE, "--prepare", "data", cwd=tmp_path)
    crosskern("ops", EXAMPLE, "--replay", "empty", "data", *(f"-t{t}" for t in targets), "-o", "r.csv", cwd=tmp_path)
    lines = read_csv(tmp_path / "r.csv")
    assert len(lines) >= 200 and all(x["precision_status"] == "PASS" and "replayed" in x["reference"] for x in lines)


@slow
def test_the_example_on_every_target(target):
    assert re.search(r"Rows: 2\d\d PASS\n", crosskern("ops", EXAMPLE, "-t", "torch:cpu", "-t", target.name, "-j", 2))


@pytest.mark.parametrize(
    ("faults", "operators"),
    [
        ("", set()),
        ("matmul,stride,nan,gradient", {"mm", "addmm", "relu", "threshold_backward"}),
        pytest.param("matmul", {"mm"}, marks=slow),
        pytest.param("stride", {"addmm"}, marks=slow),
        pytest.param("nan", {"relu"}, marks=slow),
        pytest.param("gradient", {"threshold_backward"}, marks=slow),
    ],
)
def test_it_names_exactly_the_faulty_operators_of_a_training_step(tmp_path, faults, operators):
    table, environment = ROOT / "tests/support/training_step.csv", os.environ | npu_environment(faults)
    crosskern("ops", table, "-t", "torch:npu", "-o", tmp_path / "r.csv", env=environment, status=int(bool(faults)))
    lines = read_csv(tmp_path / "r.csv")
    wanted = ["FAIL" if x["api_name"].rpartition(".")[2] in operators else "PASS" for x in lines]
    assert [x["precision_status"] for x in lines] == wanted and len(lines) > 30


def test_reports_and_rerun(tmp_path):
    hooks = "class NegTestSpec:\n    golden = lambda x: x"
    (tmp_path / "hooks.py").write_text(hooks)
    rows = [
        row("fine", "Relu", (2,), owner="@me", target="Q3"),
        row("=1+<b>", "Neg", (2,)),
        row("off", "Neg", is_enabled=False),
    ]
    write_table(tmp_path / "c.csv", *rows)
    reports = ["-o", "r.csv", "--junit", "r.xml", "--json", "r.json", "--html", "r.html"]
    crosskern("ops", "c.csv", "-t", "generic", "--plugin", "hooks.py", "--seed", 5, *reports, cwd=tmp_path, status=1)
    assert statuses(tmp_path / "r.csv") == {"fine": "PASS", "'=1+<b>": "FAIL", "off": "SKIPPED"}
    assert {"owner": "'@me", "table_target": "Q3"}.items() <= read_csv(tmp_path / "r.csv")[0].items()
    suites = {x.get("name"): (x.get("tests"), x.get("failures")) for x in read_junit((tmp_path / "r.xml").read_bytes())}
    assert suites == {"Relu.generic": ("1", "0"), "Neg.generic": ("2", "1")}
    assert json.loads((tmp_path / "r.json").read_text())["exit_status"] == 1
    assert "=1+&lt;b&gt;" in (tmp_path / "r.html").read_text()
    assert "1 failed" in crosskern("merge", "r.json", cwd=tmp_path, status=1)
    crosskern("ops", "c.csv", "--rerun", "r.csv", "-o", "r.csv", cwd=tmp_path)
    (line,) = read_csv(tmp_path / "r.csv")
    assert [line[key] for key in ("op_name", "precision_status", "target", "seed")] == ["Neg", "PASS", "generic", "5"]
    assert "nothing to run again" in crosskern("ops", "c.csv", "--rerun", "r.csv", cwd=tmp_path)


@pytest.mark.parametrize(
    ("earlier", "arguments", "words"),
    [
        ({}, "--case a -o r.csv", "'b' failed on generic"),
        ({}, "-t torch:cpu -o r.csv", "'a' failed on generic"),
        ({"board": "pi"}, "", "failed on the board pi"),
        ({"target": "prepare", "precision_status": "MANUAL_DATA_PREPARED"}, "-t generic", "ran no row"),
        ({"seed": "1.23457E+11"}, "", "the seed '1.23457E+11'"),
        ({"format_version": 2, "precision_status": "PASS"}, "", "upgrade crosskern"),
    ],
)
def test_a_rerun_that_would_hide_a_failure_is_refused(tmp_path, earlier, arguments, words):
    write_table(tmp_path / "c.csv", *(rows := [row(name, "Relu", (2,)) for name in "ab"]))
    earlier = {"target": "generic", "precision_status": "FAIL"} | earlier
    before = write_table(tmp_path / "r.csv", *(cells | earlier for cells in rows)).read_bytes()
    assert words in crosskern("ops", "c.csv", "--rerun", "r.csv", *arguments.split(), cwd=tmp_path, status=2)
    assert (tmp_path / "r.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("-o c.csv", 2, "a file of its own"),
        ("--html c.csv", 2, "a file of its own"),
        ("other.csv", 2, "one table"),
        ("--replay nowhere", 2, "not a folder"),
        ("--prepare d --replay .", 2, "two runs"),
        ("-t onnxruntime", 2, "not tables"),
        ("--method top-k", 2, "no method"),
        ("--plugin idle.py", 2, "has no hooks"),
        ("--rerun c.csv", 2, "what -o wrote"),
        ("--case off", 2, "nothing was checked"),
        ("-t torch:npu", 3, "needs the package torch_npu"),
    ],
)
def test_bad_usage(tmp_path, arguments, status, words):
    before = write_table(tmp_path / "c.csv", row("a", "Relu", (2,)), row("off", "Relu", is_enabled=False)).read_bytes()
    (tmp_path / "idle.py").write_text("def golden(x): return x")
    assert words in crosskern("ops", "c.csv", *arguments.split(), cwd=tmp_path, status=status)
    assert (tmp_path / "c.csv").read_bytes() == before


OPERATORS = """
import os, time
def define(name, kernel, kept=[]):
    import torch
    kept.append(torch.library.Library("mine", "FRAGMENT"))
    kept[-1].define(f"{name}(Tensor x) -> Tensor")
    kept[-1].impl(name, kernel, "CompositeExplicitAutograd")
"""


def test_a_crash_or_a_hang_of_a_device_costs_one_row(tmp_path):
    (tmp_path / "ops.py").write_text(
        f"{OPERATORS}define('crash', lambda x: os.abort())\ndefine('hang', lambda x: time.sleep(999))"
    )
    names = {"before": "torch.abs", "crash": "torch.ops.mine.crash", "after": "Abs", "hang": "torch.ops.mine.hang"}
    write_table(tmp_path / "c.csv", *(row(name, op, (2,), golden_api="torch.abs") for name, op in names.items()))
    crosskern(
        "ops", "c.csv", "-t", "torch:cpu", "--plugin", "ops.py", "--timeout", 2, "-o", "r.csv", cwd=tmp_path, status=1
    )
    assert statuses(tmp_path / "r.csv") == {"before": "PASS", "crash": "CRASH", "hang": "TIMEOUT", "after": "PASS"}


FAULTY_DEVICE = """
import torch, torch_npu
def stick(x):
    torch_npu.watchers.append(lambda: 1 / 0)
    return x.abs()
def clobber(x):
    y = x.abs()
    x.mul_(1 if x.is_cpu else 2)
    return y
define("stick", stick)
define("clobber", clobber)
define("rounds", lambda x: x.abs() + (not x.is_cpu and torch.npu.conv.allow_hf32))
"""


@slow
def test_a_device_that_overwrites_an_input_lacks_a_kernel_or_refuses_all_further_work(tmp_path):
    """The row that stops the device is the last of its batch of 26, as every row is under pytest."""
    (tmp_path / "ops.py").write_text(OPERATORS + FAULTY_DEVICE)
    rows = [row(str(n), "torch.abs", (2,)) for n in range(48)]
    rows.append(row("lacking", "torch.fmax", (2,), (2,)))
    rows += [row(name, "torch.logit", (2,), input_data_ranges="((0.1, 0.9),)") for name in ("warned", "warned_before")]
    rows.insert(25, row("stick", "torch.ops.mine.stick", (2,), golden_api="torch.abs"))
    write_table(tmp_path / "c.csv", *rows, *(row(op, f"torch.ops.mine.{op}", (2,)) for op in ("clobber", "rounds")))
    arguments, environment = ("-t", "torch:npu", "--plugin", "ops.py", "-o", "r.csv"), os.environ | npu_environment()
    assert "which is only an input" in crosskern("ops", "c.csv", *arguments, cwd=tmp_path, env=environment, status=1)
    faults = {name: status for name, status in statuses(tmp_path / "r.csv").items() if status != "PASS"}
    on_the_cpu = dict.fromkeys(("lacking", "warned", "warned_before"), "UNSUPPORTED")
    assert faults == {"stick": "RUN_FAILURE", "clobber": "FAIL"} | on_the_cpu


def test_generated_code_that_crashes_hangs_or_does_not_compile_costs_one_row(tmp_path, monkeypatch):
    """Each fault is planted in any project that has a certain operator."""
    faults = {"Sin": "__builtin_trap();", "Cos": "for (volatile int spin = 1; spin;) {}", "Tan": "not C++;"}
    edits = (f"/{op}/s|^  for (int step = first;|  {text}\\n&|M" for op, text in faults.items())
    wrap_compiler(tmp_path, monkeypatch, ";".join([":a;N;$!ba", *edits]))
    (tmp_path / "hooks.py").write_text("import os\nclass NegTestSpec:\n    golden = lambda x: os._exit(0)")
    write_table(tmp_path / "c.csv", *(row(op, op, (2,)) for op in ("Abs", "Neg", *faults)))
    arguments = "-t", "generic", "--plugin", "hooks.py", "--timeout", 1, "-o", "r.csv"
    crosskern("ops", "c.csv", *arguments, cwd=tmp_path, status=1)
    wanted = {"Abs": "PASS", "Neg": "CRASH", "Sin": "CRASH", "Cos": "TIMEOUT", "Tan": "BUILD_FAILURE"}
    assert statuses(tmp_path / "r.csv") == wanted


@slow
def test_workers_share_devices_one_job_each(tmp_path):
    """A row holds a file for its device while it runs, and the first waits until another device has had one."""
    (tmp_path / "ops.py").write_text(
        OPERATORS
        + """
import torch, torch_npu
chosen = []
torch_npu.npu.device_count, torch_npu.npu.set_device = lambda: 2, lambda device: chosen.append(device.index)
def hold(x):
    open(f"used{chosen[-1]}", "w").close()
    open(f"busy{chosen[-1]}", "x").close()
    while not (os.path.exists("used0") and os.path.exists("used1")):
        time.sleep(0.05)
    os.remove(f"busy{chosen[-1]}")
    return x.abs()
define("hold", hold)
"""
    )
    write_table(tmp_path / "c.csv", *(row(n, "torch.ops.mine.hold", (2,), golden_api="torch.abs") for n in "abcdef"))
    arguments = "-t", "torch:npu", "-j", 3, "--plugin", "ops.py", "--timeout", 60
    assert "6 PASS" in crosskern("ops", "c.csv", *arguments, cwd=tmp_path, env=os.environ | npu_environment())


def test_on_a_board(lab, tmp_path):
    lab.enter("b", lab.board(), ["generic"])
    crosskern("ops", write_table(tmp_path / "c.csv", row("a", "Relu", (2,))), "--board", "b", "-o", tmp_path / "r.csv")
    assert [(x["precision_status"], x["board"]) for x in read_csv(tmp_path / "r.csv")] == [("PASS", "b")]


def test_pytest_collects_tables(tmp_path):
    def outcomes(*arguments, status):
        output = run_module("pytest", "-v", *arguments, cwd=tmp_path, status=status)
        return dict(re.findall(r"^(\S+::\S+) (PASSED|FAILED|ERROR|SKIPPED)", output, re.MULTILINE))

    (tmp_path / "pytest.ini").write_text("[pytest]\ncrosskern_plugin = hooks.py\ncrosskern_targets = generic")
    (tmp_path / "hooks.py").write_text("class NegTestSpec:\n    golden = lambda x: x")
    doubling_suite(tmp_path / "t/suite")
    rows = [row("a", "Relu", (2,)), row("b", "Neg", (2,)), row("c", "Neg", 2.5), row("d", "Neg", is_enabled="no")]
    write_table(tmp_path / "t/c.csv", *rows)
    write_table(tmp_path / "t/results.csv", rows[0] | {"precision_status": "PASS"})
    (tmp_path / "t/prices.csv").write_text("a,b\n1,2\n")
    wanted = zip("abcd", ("PASSED", "FAILED", "ERROR", "SKIPPED"), strict=True)
    wanted = {f"t/c.csv::generic::{name}": outcome for name, outcome in wanted}
    assert outcomes("--crosskern=t", status=1) == wanted | {"t/suite::generic::case0": "PASSED"}
    chosen = outcomes("t/c.csv::generic::a", "t/c.csv::generic::c", "-k", "Neg", status=1)
    assert chosen == {"t/c.csv::generic::c": "ERROR"}


def test_the_check_of_an_ascend_machine_tries_every_part_and_passes_none_without_the_device(tmp_path):
    script, path = ROOT / "examples/check-ascend.sh", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "ASCEND_HOME_PATH": ""}
    assert "set_env.sh" in run(script, tmp_path, status=3, env=environment)
    output = run(script, tmp_path / "my reports", status=3, env=environment | {"ASCEND_HOME_PATH": str(tmp_path)})
    assert output.endswith("operators exited with 3, aclnn exited with 3, kernels exited with 3\n")
