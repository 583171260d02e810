"""`-t aclnn`, through the C interface of a stand-in for CANN. Nothing here has run on Ascend hardware."""

import os
import shutil

import pytest

from crosskern.errors import EnvironmentFailure
from crosskern.runtimes.acl import installation
from crosskern.runtimes.acl.headers import read_prototypes
from tests.support.cann import VENDOR, cann_environment, fault_lengths, install
from tests.support.models import ROOT, crosskern, doubling_suite, run_module
from tests.support.npu import npu_environment
from tests.support.slow import slow
from tests.support.tables import read_csv, row, verdicts, write_table

EXAMPLE = ROOT / "examples/operators/aclnn.csv"
X = (3, 4)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return install(tmp_path_factory.mktemp("cann"))


class Machine:
    """Runs commands with the stand-in, and checks that none breaks its protocol or leaks."""

    def __init__(self, home, folder):
        self.home, self.folder = home, folder

    def environment(self, **settings):
        return os.environ | cann_environment(self.home, self.folder / "log", **settings)

    @property
    def log(self):
        return (self.folder / "log").read_text().splitlines()

    def ops(self, table, *arguments, status=0, variables=None, **settings):
        environment = self.environment(**settings) | (variables or {})
        targets = [] if "-t" in arguments else ["-t", "aclnn"]
        crosskern("ops", table, *targets, *arguments, "-o", "r.csv", cwd=self.folder, env=environment, status=status)
        assert not (self.folder / "log").exists() or [x for x in self.log if x.startswith("breach")] == []
        return {line["testcase_name"]: line for line in read_csv(self.folder / "r.csv")}

    def replay(self, rows, *arguments, variables=None, **settings):
        """Prepares here, which saves each worker the import of PyTorch. In those, that import would fail."""
        (self.folder / "data").mkdir(exist_ok=True)
        verdicts(self.folder, *rows, prepare=self.folder / "data")
        (self.folder / "shadow").mkdir(exist_ok=True)
        (self.folder / "shadow/torch.py").write_text("raise ImportError('a replay has imported PyTorch')")
        variables = {"PYTHONPATH": str(self.folder / "shadow")} | (variables or {})
        return self.ops("cases.csv", "--replay", "data", *arguments, variables=variables, **settings)


@pytest.fixture
def machine(home, tmp_path):
    return Machine(home, tmp_path)


def assert_outcomes(lines, wanted):
    """Each row has its status, and some words in its message."""
    for name, (status, words) in wanted.items():
        assert (lines[name]["precision_status"], words in lines[name]["message"]) == (status, True), lines[name]
    assert lines.keys() == wanted.keys()


def test_the_example_goes_through_the_c_interface(machine):
    lines = machine.ops(EXAMPLE, "--strict")
    assert len(lines) >= 50 and {x["precision_status"] for x in lines.values()} == {"PASS"}
    calls = [entry for x in lines.values() for entry in (f"launch: {x['api_name']} on 0", "released")]
    assert machine.log == ["initialised", *calls, "finalised"]


FAULTS = {
    "None": ("PASS", ""),
    "Refused": ("RUN_FAILURE", "aclnnAbsGetWorkspaceSize returned 161002 (an invalid argument): EZ1001: 不支持 this"),
    "WrongValue": ("FAIL", ""),
    "LastUnwritten": ("FAIL", ""),
    "StridesIgnored": ("FAIL", ""),
    "InputChanged": ("FAIL", "it changed tensor 0, which is only an input"),
    "WriteBesideView": ("FAIL", "outside the view of tensor 1"),
    "WriteBeforeStorage": ("FAIL", "outside the storage of tensor 1"),
    "CopyPastStorage": ("FAIL", "outside the storage of tensor 1"),
    "WritePastWorkspace": ("FAIL", "outside its workspace"),
    "UnsetWorkspaceRead": ("FAIL", ""),
    "WrongShape": ("FAIL", "shape"),
    "ShapeTooLarge": ("RUN_FAILURE", "the shape [29], beyond its 28 values"),
    "NoKernel": ("UNSUPPORTED", "no binary has this key"),
    "NotInstalled": ("ENVIRONMENT_FAILURE", "the package of kernels is not installed"),
    "NoExecutor": ("RUN_FAILURE", "no executor"),
    "HugeWorkspace": ("ENVIRONMENT_FAILURE", "not that much memory"),
    "LaunchFails": ("RUN_FAILURE", "aclnnAbs returned 361001 (an error of the runtime): EE1001"),
    "Exception": ("RUN_FAILURE", "507015 (an exception on an AI Core): EZ9999: the address of a read"),
    "Crash": ("CRASH", "the operator crashed"),
    "Hang": ("TIMEOUT", "the operator gave no answer"),
    "WriteInPadding": ("PASS", ""),
}


def planted_rows():
    views = {"StridesIgnored": ((2,), None), "WriteBesideView": (None, (2,))}
    lengths = fault_lengths()
    assert lengths.keys() == FAULTS.keys()
    return [row(x, "aclnnAbs", (lengths[x],), (lengths[x],), tensor_view_strides=views.get(x, "")) for x in FAULTS]


def test_each_planted_fault_gets_its_status_and_costs_one_row(machine):
    lines = machine.replay(planted_rows(), "--timeout", 5, "--json", "r.json", is_planted=True, status=1)
    assert_outcomes(lines, FAULTS)
    report = (machine.folder / "r.json").read_text()
    assert "in the stand-in" in report and "libcust_opapi.so on StandIn" in report and "EZ0000" not in report
    assert machine.log.count("released") == len(FAULTS) - 2  # all but the crash and the hang


def test_those_rows_pass_without_the_faults(machine):
    assert {x["precision_status"] for x in machine.replay(planted_rows()).values()} == {"PASS"}


def test_rows_that_do_not_fit_their_call(machine):
    pair, sums = (X, X), {"dims": [0], "keepDims": False}
    cases = {
        "torch": (("torch.abs", X), {}, "UNSUPPORTED", "not an aclnn call"),
        "kernel": (("abs", X), {}, "UNSUPPORTED", "not an aclnn call"),
        "misspelt": (("aclnnSoftMax", *pair), {}, "UNSUPPORTED", "was aclnnSoftmax meant?"),
        "unknown": (("aclnnPolynomial2000", *pair), {}, "UNSUPPORTED", "ASCEND_CUSTOM_OPP_PATH"),
        "pointer": (("aclnnOpaque", *pair), {"attributes": {"handle": 1}}, "UNSUPPORTED", "the type void*"),
        "undefined": (("aclnnUndefined", *pair), {}, "ENVIRONMENT_FAILURE", "no library with it"),
        "format": (("aclnnNeg", *pair), {"tensor_formats": ("CHWN",)}, "UNSUPPORTED", "no format CHWN"),
        "no output": (("aclnnNeg", X), {}, "INVALID_CASE", "aclnnNeg(aclTensor* self, aclTensor* out)"),
        "no list": (("aclnnCat", *pair), {"attributes": {"dim": 0}}, "INVALID_CASE", "tensors is a list"),
        "list": (("aclnnNeg", (X, X), X), {}, "INVALID_CASE", "self is not a list"),
        "no scalar": (("aclnnAdd", X, X, X), {}, "INVALID_CASE", "alpha has no value"),
        "scalars": (("aclnnNeg", *pair), {"scalar_dtypes": ("fp32",)}, "INVALID_CASE", "has 1 scalar(s)"),
        "no attribute": (("aclnnSoftmax", *pair), {}, "INVALID_CASE", "dim has no value"),
        "fraction": (("aclnnSoftmax", *pair), {"attributes": {"dim": 0.5}}, "INVALID_CASE", "cannot hold 0.5"),
        "wraps": (("aclnnMatmul", X, X, X), {"attributes": {"cubeMathType": 256}}, "INVALID_CASE", "cannot hold 256"),
        "twice": (("aclnnReduceSum", *pair), {"attributes": sums | {"dim": 1}}, "INVALID_CASE", "both set dims"),
        "type": (("aclnnCast", *pair), {"attributes": {"dtype": "real"}}, "INVALID_CASE", "'real' is not a type"),
        "text": (("aclnnEinsum", (X, X), X), {"attributes": {"equation": 1}}, "INVALID_CASE", "takes text"),
        "synonyms": (("aclnnReduceSum", X, (4,)), {"attributes": {"dim": 0, "keepdim": False}}, "PASS", ""),
        "extra": (("aclnnNeg", *pair), {"attributes": {"deterministic": 1}}, "PASS", "no parameter deterministic"),
    }
    rows = [row(name, *call, **cells) for name, (call, cells, _, _) in cases.items()]
    lines = machine.replay(rows, is_planted=True, status=2)
    assert_outcomes(lines, {name: case[2:] for name, case in cases.items()})
    assert [x for x in machine.log if "launch" in x] == ["launch: aclnnReduceSum on 0", "launch: aclnnNeg on 0"]


HOOKS = """
import numpy as np

class AclnnPolynomialTestSpec:
    def golden(x, *, coefficients, shift, sign=None):
        return np.polyval(coefficients, x.double().numpy() + shift) * (-1 if sign else 1)
"""


def test_a_vendor_s_call_with_a_golden_hook_in_pytest(machine):
    """The package is found through config.ini. Its call takes a float array, a float and optional text."""
    shutil.copytree(machine.home / VENDOR, machine.folder / "opp" / VENDOR)
    (machine.folder / "opp/vendors/config.ini").write_text("load_priority=absent, planted\r\n")
    (machine.folder / "hooks.py").write_text(HOOKS)
    terms = {"coefficients": [0.5, -2, 3], "shift": 0.25}
    write_table(
        machine.folder / "cases.csv",
        row("plain", "aclnnPolynomial", X, X, attributes=terms),
        row("negated", "aclnnPolynomial", X, X, attributes=terms | {"sign": "负"}),
        row("wrong", "aclnnAbs", *[(fault_lengths()["WrongValue"],)] * 2),
    )
    environment = machine.environment() | {"ASCEND_OPP_PATH": str(machine.folder / "opp")}
    options = "--crosskern-target", "aclnn", "--crosskern-plugin", "hooks.py", "-q"
    printed = run_module("pytest", "cases.csv", *options, cwd=machine.folder, env=environment, status=1)
    assert "1 failed, 2 passed" in printed and "FAILED cases.csv::aclnn::wrong" in printed
    assert [x.partition(":")[0] for x in machine.log] == ["initialised", *["launch", "released"] * 3, "finalised"]


@slow
def test_rows_spread_over_the_devices_or_stay_on_the_one_named(machine):
    rows = [row(f"row{n}", "aclnnNeg", X, X) for n in range(6)]
    cache = {"CROSSKERN_CACHE": str(machine.folder / "cache")}
    machine.replay(rows, "-t", "aclnn:2", "-j", 2, devices=3, variables=cache)
    assert {x for x in machine.log if "launch" in x} == {"launch: aclnnNeg on 2"}
    assert [x.name for x in (machine.folder / "cache/devices").iterdir()] == ["npu-2.lock"]  # as for torch:npu:2
    (machine.folder / "log").unlink()
    machine.replay(rows, "-j", 2, devices=2)
    assert {x for x in machine.log if "launch" in x} == {"launch: aclnnNeg on 0", "launch: aclnnNeg on 1"}


@slow
def test_one_run_may_have_both_aclnn_and_torch_npu(machine):
    table = write_table(machine.folder / "cases.csv", row("neg", "aclnnNeg", X, X))
    machine.ops(table, "-t", "aclnn", "-t", "torch:npu", variables=npu_environment())
    lines = read_csv(machine.folder / "r.csv")
    assert [(x["target"], "was not called" in x["message"]) for x in lines] == [("aclnn", False), ("torch:npu", True)]


@pytest.mark.parametrize(
    ("files", "devices", "words"),
    [
        ([], 1, "has no lib64/libascendcl.so; source the set_env.sh"),
        pytest.param(["libascendcl.so"], 1, "install CANN's operator package", marks=slow),
        pytest.param(["libascendcl.so", "libopapi.so"], 1, "check that the driver is installed", marks=slow),
        pytest.param(None, 0, "CANN finds 0 device(s)", marks=slow),
        (None, -1, "507899: EL0003: the driver does not answer"),
    ],
)
def test_a_machine_that_is_not_ready_says_what_to_do(machine, files, devices, words):
    if files is not None:
        machine.home = machine.folder / "broken"
        (machine.home / "lib64").mkdir(parents=True)
        for name in files:
            (machine.home / "lib64" / name).write_text("no library")
    lines = machine.replay([row("neg", "aclnnNeg", X, X)], status=3, devices=devices)
    assert_outcomes(lines, {"neg": ("ENVIRONMENT_FAILURE", words)})


@slow
def test_the_doctor_tries_it_and_a_model_is_refused(machine):
    assert "The runtime aclnn is ready" in crosskern("doctor", "-t", "aclnn", env=machine.environment())
    assert machine.log == ["initialised", "released", "finalised"]
    assert "no aclnn:1" in crosskern("doctor", "-t", "aclnn:1", env=machine.environment(), status=3)
    suite = doubling_suite(machine.folder / "suite")
    assert "use it with crosskern ops" in crosskern("verify", suite, "-t", "aclnn", env=machine.environment(), status=2)


def test_where_cann_is_looked_for(home, tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "_ROOTS", ("~/Ascend",))
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(EnvironmentFailure, match=r"install its toolkit.*set_env\.sh"):
        installation.find_cann()
    (usual := tmp_path / "Ascend/ascend-toolkit/latest").parent.mkdir(parents=True)
    usual.symlink_to(home)
    assert installation.find_cann() == usual
    monkeypatch.setenv("ASCEND_TOOLKIT_HOME", str(home))
    assert installation.find_cann() == home


HEADER = """
/** @brief 第一段接口; aclnnOldGetWorkspaceSize(int a, uint64_t *workspaceSize, aclOpExecutor **executor); */
// aclnnStatus aclnnGoneGetWorkspaceSize(int a, uint64_t *workspaceSize, aclOpExecutor **executor);
__attribute__((visibility("default")))
aclnnStatus aclnnSpacedGetWorkspaceSize (
    const aclTensor   *x,  // the input (any shape), on the device
    aclTensor const* y, const int64_t groups, /* text */ char *modeOptional,
    const  aclDataType  dtype = ACL_FLOAT, std::int8_t cubeMathType,
    uint64_t * workspace_size,
    aclOpExecutor* *executor) ;
ACLNN_API aclnnStatus aclnnSpaced(void* workspace, const uint64_t size, aclOpExecutor* executor, aclrtStream stream);
ACLNN_API aclnnStatus aclnnUnnamedGetWorkspaceSize(const aclTensor*, bool, uint64_t*, aclOpExecutor**);
ACLNN_API aclnnStatus aclnnOddGetWorkspaceSize(const aclTensor* x, uint64_t* workspaceSize);
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("gbk", "\r\n")])
def test_headers_as_they_are_written(tmp_path, encoding, newline):
    (tmp_path / "a.h").write_text(HEADER, encoding, newline=newline)
    assert [str(x) for x in read_prototypes([tmp_path / "a.h"]).values()] == [
        "aclnnSpaced(aclTensor* x, aclTensor* y, int64_t groups, char* modeOptional, aclDataType dtype, int8_t "
        "cubeMathType)",
        "aclnnUnnamed(aclTensor* , bool )",
    ]
