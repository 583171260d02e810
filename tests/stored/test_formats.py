"""What users have stored must open whole in every later release.

The folders here are frozen. Never edit or regenerate one: a new version of a format gets a folder of its own.
Their model gives `y` = 2 `x` + 1 and `squares` = `n` * `n`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from crosskern import InputError, verify
from crosskern.boards.choice import choose_board
from crosskern.boards.inventory import read_inventory
from crosskern.build.target_file import read_target_file
from crosskern.reports.json import read_report
from crosskern.suites.suite import read_suite
from crosskern.verification.pinning import read_pins
from tests.support.models import ROOT, crosskern, run

HERE = Path(__file__).parent
MODEL = HERE / "suite-1/plain/model.onnx"
ON, OFF = "fuse_qdq-on+threads-1", "fuse_qdq-off+threads-1"
TUNED = [
    ("refused", "", "", "passed"),
    ("tuned", OFF, "near", "skipped"),
    ("tuned", OFF, "wrong", "skipped"),
    ("tuned", ON, "near", "passed"),
    ("tuned", ON, "wrong", "expected failure"),
]


def outcomes(results):
    return sorted((r.suite, r.variant, r.case, r.outcome) for r in results)


def near(results):
    return next(result for result in results if result.case == "near" and result.passed)


def missing(old, new, same=lambda old, new: old == new, path=""):
    """The places in old JSON that the new lacks, or has otherwise. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in missing(old[key], new.get(key, ...), same, f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [place for pair in zip(old, new, strict=True) for place in missing(*pair, same, f"{path}[]")]
    return [] if same(old, new) else [path]


def test_suites():
    results = verify(HERE / "suite-1", "generic")
    plain = [("plain", "", case, "passed") for case in ("case0", "set.tar.gz", "test_data_set_0")]
    assert outcomes(results) == [*plain, *TUNED]
    squares, y = near(results).outputs
    assert (squares.name, squares.tolerance.atol, y.name, y.max_error) == ("squares", 0, "y", 0.125)
    rule = y.tolerance
    assert (rule.rtol, rule.atol, rule.max_incorrect_percent, rule.max_error) == (2e-3, 0.25, 1, 0.5)
    limits = {"max_time_ms": 1000, "max_arena": 65536, "max_size": 1000000}
    assert {spent.name: spent.limit for spent in near(results).budget} == limits
    options = read_suite(HERE / "suite-1/tuned").settings.options()
    assert (options.hard_quantize, options.winograd, options.optimize) == (False, False, "size")


def test_a_suite_that_states_nothing_keeps_its_rule():
    rules = [output.tolerance for output in verify(HERE / "suite-1/plain", "generic")[0].outputs]
    found = [(rule.method, rule.rtol, rule.atol, rule.max_incorrect_percent) for rule in rules]
    assert found == [("close", 1e-4, 1e-4, 0.1), ("close", 0, 0, 0.1)]


def test_a_recorded_suite(tmp_path):
    suite = shutil.copytree(HERE / "record-1", tmp_path / "suite")
    assert [result.outcome for result in verify(suite, "generic")] == ["passed"] * 2
    assert re.search(r"raise +Add +0 .* agrees", crosskern("debug", suite, "-tgeneric", "--against", "files"))
    shutil.copyfile(suite / "case0/input_0.npy", suite / "case1/input_0.npy")
    assert "has changed since it was recorded" in verify(suite, "generic")[1].message


def test_a_suite_of_sequences():
    """The model adds up what it has been given. One case has steps of several lengths, and one a wrong third step."""
    found = {r.case: r.sequence and (r.sequence.steps, r.sequence.first_wrong_step) for r in verify(HERE / "suite-2")}
    assert found == {"single": None, "stream_even": (4, None), "stream_ragged": (3, None), "stream_wrong": (4, 2)}


def test_a_recorded_sequence():
    assert [(r.outcome, r.sequence.steps) for r in verify(HERE / "record-2", "generic", strict=True)] == [("passed", 5)]
    output = crosskern("debug", HERE / "record-2", "-tgeneric", "--against", "files")
    assert "in step 4 of the sequence" in output and re.search(r"remember +Add +0 .* agrees", output)


def test_the_result_of_a_sequence():
    history = read_report(HERE / "results-1-sequence/results.json").results[-1].sequence
    assert (history.steps, history.first_wrong_step, history.trend, history.errors) == (4, 2, "fades", ((0, 0, 1, 0),))


def test_recorded_tolerances_and_ties(tmp_path):
    """This sample's model is two quantised products. Half of the first one's sums lie on a rounding boundary."""
    suite = shutil.copytree(HERE / "ties-1/suite", tmp_path / "suite")
    results = verify(suite, "generic")
    assert results and all("put back" in result.outputs[0].rule for result in results)
    assert [result.outputs[0].tolerance.atol for result in results] == [2e-4, 3e-4]
    flips = read_suite(suite).recorded_tolerances[0].after_flips
    assert (flips.atol, flips.max_incorrect_percent, flips.max_error) == (1.5, 0.1, 2.9)
    (pin,) = read_pins(HERE / "ties-1/exported-ties.npz")
    assert (pin.steps, pin.buffer, pin.ties.positions[:3].tolist(), pin.ties.values[:, 0].tolist()) == (
        2,
        2,
        [0, 2, 4],
        [-6, -6, -5],
    )


def test_an_export():
    results = verify(HERE / "export-1")
    assert outcomes(results) == TUNED
    result, rule = near(results), near(results).outputs[1].tolerance
    assert (rule.atol, rule.max_incorrect_percent) == (0.25, 2)  # from suite.toml, and from the command that made it
    assert (result.target, result.sizes.code, result.budget[0].value) == ("generic", 940, pytest.approx(1e-3))


def test_results_are_read_and_keep_their_keys(tmp_path):
    paths = sorted((HERE / "results-1").iterdir())
    assert "2 passed, 0 failed, 2 failed as expected, 4 skipped" in crosskern("merge", *paths, "--json", tmp_path / "r")
    old = [json.loads(path.read_text()) for path in paths]
    new = json.loads((tmp_path / "r").read_text())
    assert old[0].keys() <= new.keys()
    stored = [result for report in old for result in report["results"]]
    stored.sort(key=lambda result: (result["variant"], result["target"]))
    assert missing(stored, new["results"]) == []


def test_an_inventory():
    choice = choose_board("arm", HERE / "boards-1/boards.toml")
    assert [(board.name, [target.name for target in board.targets]) for board in choice.boards] == [
        ("pi4", ["armv7-neon", "aarch64-neon"]),
        ("nano", ["armv7-neon"]),
    ]
    pi = choice.boards[0].keys
    assert (pi.host, pi.user, pi.port, pi.workdir, pi.launcher) == ("pi4.example", "pi", 2222, "/data", "taskset -c 3")
    assert (pi.max_size_mb, pi.patience, pi.known_hosts) == (64, 30, "~/known")
    assert pi.identity_file == str(HERE / "boards-1/keys/pi")


def test_a_target_file():
    tuned, nucleo = read_target_file(HERE / "targets-1/targets.toml").values()
    sdk, board = HERE / "targets-1/sdk", nucleo.custom
    assert (tuned.name, tuned.base_name, tuned.custom.toolchain) == ("tuned", "aarch64-neon", sdk / "toolchain.cmake")
    assert tuned.custom.flags == ("-mcpu=cortex-a72", "-DNAME=a b")
    assert tuned.custom.emulator == ("qemu-aarch64", "-cpu", "cortex-a72", "{program}")
    assert (board.port, board.linker_script) == ((sdk / "port.c",), sdk / "board.ld")
    assert (board.flash, board.link_flags) == ((str(sdk / "flash"), "--image={program}"), ("-nostartfiles",))
    assert (board.serial, board.baud, nucleo.memory.flash, nucleo.memory.ram) == ("/dev/ttyACM0", 921600, 2**19, 2**17)


def test_a_trace_keeps_its_keys(tmp_path):
    crosskern("profile", HERE / "record-1", "-tgeneric", "--trace", tmp_path / "trace.json", "--metadata", "run=7")
    old, new = (json.loads((folder / "trace.json").read_text()) for folder in (HERE / "trace-1", tmp_path))
    for trace in (old, new):  # how many steps there are is the generator's business
        trace["traceEvents"] = {f"{event['ph']} {event.get('cat')}": event for event in trace["traceEvents"]}
        del trace["otherData"]["notes"], trace["traceEvents"]["X run"]["args"]["notes"]
    assert missing(old, new, lambda _, new: new is not ...) == []


def test_the_manual_lists_every_sample():
    page = (ROOT / "docs/compatibility.md").read_text()
    assert [folder.name for folder in HERE.glob("*-[0-9]*") if f"{folder.name}`" not in page] == []


@pytest.fixture
def project(tmp_path):
    run("tar", "-xzf", HERE / "project-1/net.tar.gz", "-C", tmp_path)
    return tmp_path / "net"


def test_a_project_is_built_and_its_library_checked(project):
    crosskern("build", project, "-t", "generic")
    (library,) = project.rglob("libnet.so")
    assert [result.outcome for result in verify(HERE / "record-1", "generic", library=library)] == ["passed"] * 2


def test_a_project_is_generated_over_and_its_manifest_keeps_its_keys(project):
    old = json.loads((project / "manifest.json").read_text())
    crosskern("generate", MODEL, "--name", "net", "-t", "generic", "-o", project)
    new = json.loads((project / "manifest.json").read_text())
    for manifest in (old, new):  # which files and steps there are is the generator's business
        manifest["files"] = [*manifest["files"].values()][:1]
        del manifest["targets"]["generic"]["steps"][1:]
    assert missing(old, new, lambda old, new: type(old) is type(new)) == []
    assert missing({key: old[key] for key in ("name", "inputs", "outputs")}, new) == []


def test_a_c_program_works_with_the_old_header_and_with_the_new(tmp_path):
    crosskern("generate", MODEL, "--name", "net", "-t", "generic", "-o", tmp_path)
    crosskern("build", tmp_path, "-t", "generic")
    (library,) = tmp_path.rglob("libnet.a")
    printed = []
    for headers in (HERE / "c-abi-1", tmp_path / "include"):
        flags = "-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{headers}"
        run("cc", *flags, HERE / "c-abi-1/main.c", library, "-lm", "-o", tmp_path / "program")
        printed.append(run(tmp_path / "program").splitlines())
    assert printed[0] == printed[1] and printed[0][:6] == [
        "net for generic",
        "x: type 1, 24 bytes, scale 0, zero 0, shape 2 3",
        "n: type 6, 12 bytes, scale 0, zero 0, shape 3",
        "y: type 1, 24 bytes, scale 0, zero 0, shape 2 3",
        "squares: type 6, 12 bytes, scale 0, zero 0, shape 3",
        "1 3 5 7 9 11, 1 4 9",
    ]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("suite-1/tuned/suite.toml", lambda path: read_suite(path.parent)),
        ("record-1/crosskern-record.json", lambda path: read_suite(path.parent)),
        ("export-1/crosskern-export.json", lambda path: verify(path.parent)),
        ("results-1/1.json", read_report),
        ("boards-1/boards.toml", read_inventory),
        ("targets-1/targets.toml", read_target_file),
    ],
)
def test_a_later_version_is_refused_whatever_else_it_has(name, read, tmp_path):
    path = shutil.copytree((HERE / name).parent, tmp_path / "copy") / Path(name).name
    is_toml = path.suffix == ".toml"
    path.write_text("format_version = 99\nbudget = 1" if is_toml else '{"format_version": 99}')
    with pytest.raises(InputError, match=rf"{path.name} has format_version 99, .*; upgrade crosskern"):
        read(path)
    path.write_text('format_version = "1"' if is_toml else '{"format_version": 0}')
    with pytest.raises(InputError, match="names no format"):
        read(path)


def test_a_later_project_is_neither_built_nor_overwritten(project):
    (project / "manifest.json").write_text('{"generator": "crosskern", "format_version": 99}')
    for command in (("build", project), ("generate", MODEL, "-o", project)):
        assert "upgrade" in crosskern(*command, status=2)
