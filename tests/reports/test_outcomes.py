"""The six outcomes in JUnit and on the terminal."""

from dataclasses import replace

import numpy as np

from crosskern import Result, Results
from crosskern.compare import Tolerance, compare
from crosskern.reports.junit import junit_report
from crosskern.reports.results import show_results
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
