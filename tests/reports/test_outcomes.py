"""The six outcomes in JUnit and on the terminal."""

from dataclasses import replace

import numpy as np
import pytest

from crosskern import Result, Results
from crosskern.compare import Tolerance, compare
from crosskern.emit import Offload, StepOffload
from crosskern.reports.junit import junit_report
from crosskern.reports.results import progress, show_results
from tests.support.junit import jenkins_schema, properties, read_junit

ODD = 'a\x00\x1b[31m\x7f\ufffe\udc80<&>"]]>\r\n'


def result(case, error=0.0, name="y", **fields):
    output = compare(np.float32([1 + error, 2]), np.float32([1, 2]), Tolerance(), name)
    usual = {"suite": "net", "target": "generic", "stage": "compare", "exit_status": int(not output.passed)}
    return Result(case=case, **usual | {"outputs": (output,), "variant": "fuse_qdq-on"} | fields)


def six(text="why"):
    ran = {"toolchain": text, "board": text, "emulated": True, "seconds": 12345.6789}
    return Results(
        [
            result("passed", **ran),
            result("failed", 0.5, text, **ran),
            result("known", 0.5, exit_status=0, expectation="failure", reason=text, **ran),
            result("mended", exit_status=1, expectation="failure", reason=text, **ran),
            result("error", outputs=(), stage="deploy", exit_status=3, message=text, log=text, **ran),
            result("skipped", outputs=(), stage="import", expectation="skip", reason=text),
        ]
    )


def odd_results():
    return Results(replace(one, suite=ODD, case=ODD + one.case, unchecked=(ODD,)) for one in six(ODD))


def test_junit_has_each_outcome_with_its_stage_and_figures():
    (suite,) = read_junit(junit_report(six()))
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "2", "1", "2"]
    assert suite.get("name") == "net.generic+fuse_qdq-on"
    faults = [(e.tag, e.get("type"), e.get("message")[:16]) for e in suite.iterfind("testcase/*[@type]")]
    assert faults == [
        ("failure", "compare", "output 0 'why': "),
        ("skipped", "compare", "expected failure"),
        ("failure", "compare", "unexpected pass:"),
        ("error", "deploy", "why"),
        ("skipped", "import", "skipped: why"),
    ]
    wanted = {"toolchain": "why", "board": "why", "emulated": "true", "mended.outcome": "unexpected pass"}
    wanted |= {"known.y.max_error": "0.5", "known.y.percent_incorrect": "50"}
    assert wanted.items() <= properties(suite).items()


def test_control_characters_are_spelled_out(capsys):
    assert r"a\x00\x1b[31m" in read_junit(junit_report(odd_results())).find(".//error").text
    show_results(odd_results())
    assert not {"\x00", "\x1b", "\r"} & set(capsys.readouterr().out)


def test_junit_follows_the_schema_that_jenkins_reads():
    schema = jenkins_schema()
    for results in (odd_results(), Results(six()[-1:]), Results()):
        schema.validate(read_junit(junit_report(results)))


def test_a_run_of_only_skips_does_not_look_like_a_pass(capsys):
    skips = Results(six()[-1:])
    assert read_junit(junit_report(skips)).get("errors") == "1"
    show_results(skips)
    assert "nothing was checked" in capsys.readouterr().out


def test_the_terminal_counts_each_outcome(capsys):
    show_results(six())
    shown = capsys.readouterr().out
    assert "1 passed, 1 failed, 1 failed as expected, 1 passed unexpectedly, 1 in error, 1 skipped" in shown
    assert "UNEXPECTED PASS net [fuse_qdq-on] mended on generic" in shown and "Skipped: net on generic: why" in shown


def test_many_failures_stay_readable(capsys):
    wrong = [result(f"case{n}", n + 1) for n in range(1000)]
    unbuilt = result("", target="armv7-neon", outputs=(), stage="build", exit_status=1, log="no such type\n" * 1000)
    results = Results(wrong + [replace(unbuilt, case=f"case{n}") for n in range(1000)])
    show_results(results)
    shown = capsys.readouterr().out
    assert len(shown) < 5000 and "and 987 more" in shown and "no such type" in shown
    assert junit_report(results).count(b"no such type") == 1000


def shown(results, capsys, **options):
    show_results(Results(results), **options)
    return capsys.readouterr().out.splitlines()


def test_a_pass_hides_the_legend_and_the_offload_unless_verbose(capsys):
    offload = Offload("hvx", 10, 10, 100, (StepOffload("conv" * 100, (), "dot", 10, True, ""),))
    passed = result("one", offload=offload, emulated=True)
    header, _, row, note, verdict = shown([passed], capsys, notes=["Left out: z80"])
    assert "generic (emulated)" in header and "passed 0% 0" in row
    assert (note, verdict) == ("Left out: z80", "Cases: 1 passed, 0 failed")
    *details, verdict = shown([passed], capsys, verbose=True)
    assert "Each cell" in str(details) and "conv" * 100 in str(details) and verdict == "Cases: 1 passed, 0 failed"
    assert "on hvx: ...v" in str(shown([replace(passed, exit_status=1, message="too little")], capsys))


@pytest.mark.parametrize("columns", [80, 120])
def test_passes_share_a_row_and_leave_every_doubt_visible(columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    targets = [f"a-long-target-{n}" for n in range(7)]
    results = [result("one", suite=f"net{n}", variant="", target=t, emulated=True) for n in range(40) for t in targets]
    lines = shown(results, capsys)
    assert len(lines) == 2 + 7 + 1 and "40 suites" in lines[0] and lines[-1] == "Cases: 280 passed, 0 failed"
    results[0] = replace(results[0], warnings=("weak: all zeros would pass",))
    results[7] = replace(results[7], unchecked=("scores",))
    results[14] = replace(results[14], outputs=(), expectation="skip", reason="too slow")
    results[21] = replace(results[21], outputs=result("one", 0.5, "y" * 400).outputs, exit_status=1)
    lines = shown(results, capsys)
    for words in ("weak: all zeros", "Not checked in net1: scores", "too slow", "FAILED net3", "37 other suites"):
        assert words in str(lines)
    assert all(f"{target} (emulated)" in str(lines) for target in targets)
    assert max(map(len, lines[:-1])) <= columns and lines[-1].startswith("Cases: 278 passed, 1 failed, 1 skipped")


def test_progress_names_only_the_jobs_that_did_not_pass(capsys):
    for verbose, wanted in ((False, ["[2/2]"]), (True, ["[1/2]", "[2/2]"])):
        with progress(2, verbose) as advance:
            advance(Results([result("one")]))
            advance(Results([result("one", 0.5)]))
        assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == wanted


def test_a_quiet_log_gets_a_line_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr("crosskern.reports.results._QUIET_SECONDS", -1)
    with progress(2) as advance:
        advance(Results([result("one")]))
    assert capsys.readouterr().err.startswith("[1/2] net [fuse_qdq-on] on generic: passed")
