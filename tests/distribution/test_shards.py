import json
import math
import os
import re
import shutil
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from junitparser import JUnitXml

from crosskern import InputError, Result, Results
from crosskern.build.host import is_installed
from crosskern.compare import Comparison, Mismatch, Tolerance
from crosskern.distribution.shards import parse_shard, take_shard
from crosskern.reports.json import json_report, read_report
from crosskern.reports.merge import merge_reports
from crosskern.targets import TARGETS
from crosskern.verification.plan import plan_jobs
from crosskern.verification.run_options import RunOptions
from tests.support.models import ROOT, crosskern, doubling_suite, run


def dealt(paths, names, count, planned_for=None):
    jobs = plan_jobs(paths, planned_for or names, RunOptions(timeout=1))
    shards = [take_shard(jobs, names, index, count) for index in range(1, count + 1)]
    return [({(job.folder.parts[-2:], job.variant, job.target.name) for job in own}, part) for own, part in shards]


@pytest.fixture
def many(tmp_path):
    """Six jobs for each target: two suites share a name, and one has a matrix."""
    folders = [doubling_suite(tmp_path / "checkout" / name) for name in ("a/x", "b/x", "a/y", "b/z")]
    return [*folders, doubling_suite(tmp_path / "checkout/a/w", "matrix.fuse_qdq = [true, false]")]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 40])
def test_shards_are_even_and_make_the_whole(many, count):
    shares = [own for own, _ in dealt(many, list(TARGETS), count)]
    assert Counter(Counter(job for own in shares for job in own).values()) == {1: 6 * len(TARGETS)}
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_shards_do_not_depend_on_order_or_place(many, tmp_path):
    moved = shutil.copytree(tmp_path / "checkout", tmp_path / "node2/workspace")
    others = [moved.joinpath(*folder.parts[-2:]) for folder in reversed(many)]
    assert dealt(many, ["generic", "armv7-neon"], 4) == dealt(others, ["armv7-neon", "generic"], 4)


def test_no_job_moves_with_what_is_installed(many):
    few = ["generic", "aarch64-neon"]
    pairs = zip(dealt(many, ["all"], 4, list(TARGETS)), dealt(many, ["all"], 4, few), strict=True)
    for (full, full_part), (own, part) in pairs:
        assert own == {job for job in full if job[2] in few}
        assert part.plan != full_part.plan


@pytest.mark.parametrize("text", ["0/2", "3/2", "1/0", "1", "a/b", "-1/2", "1/2/3", ""])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(InputError, match="I/N"):
        parse_shard(text)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """One passing suite and one failing, in three shards, and a shard of a run with another tolerance."""
    folder = tmp_path_factory.mktemp("sharded")
    doubling_suite(folder / "suites/a")
    doubling_suite(folder / "suites/b", error=1)
    for index, status in enumerate([0, 1, 0], 1):
        crosskern("verify", "suites", "--shard", f"{index}/3", "--json", f"{index}.json", cwd=folder, status=status)
    crosskern("verify", "suites", "--shard", "2/3", "--atol", "2", "--json", "lax.json", cwd=folder)
    return folder


def test_merged_shards_equal_one_run(sharded):
    alone = crosskern("verify", "suites", "--json", "whole.json", cwd=sharded, status=1)
    merged = crosskern(
        "merge", "3.json", "2.json", "1.json", "--json", "m.json", "--junit", "m.xml", cwd=sharded, status=1
    )
    assert alone.endswith(merged)
    whole, joined = (re.sub(r'"seconds": .*', "", (sharded / name).read_text()) for name in ("whole.json", "m.json"))
    assert whole == joined
    junit = JUnitXml.fromfile(str(sharded / "m.xml"))
    assert (junit.tests, junit.failures) == (2, 1)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["1", "3"], "shard 2/3 is missing"),
        (["1", "2"], "shard 3/3 is missing"),
        (["1", "1", "2", "3"], "both shard 1/3"),
        (["1", "lax", "3"], r"(?s)different runs.*lax.json \(2/3\)"),
        (["1", "2", "3", "lax"], r"lax.json \(2/3\)"),
        (["1", "gone", "3"], "cannot read the report .*gone.json"),
    ],
)
def test_a_lost_shard_is_no_pass(sharded, names, words):
    with pytest.raises(InputError, match=words):
        merge_reports([sharded / f"{name}.json" for name in names])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "did not finish"),
        (lambda text: text[:-40], "cut short"),
        (lambda text: "[1]", "not a report"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "upgrade crosskern"),
        (lambda text: text.replace('"stage": "compare"', '"stage": 7'), "results.0.stage"),
        (lambda text: text.replace('"index": 2', '"index": 4'), "no shard 4/3"),
        (lambda text: json.dumps(json.loads(text) | {"results": []}), "do not come to its exit status"),
    ],
)
def test_a_damaged_report_is_named(sharded, tmp_path, damage, words):
    (tmp_path / "bad.json").write_text(damage((sharded / "2.json").read_text()))
    with pytest.raises(InputError, match=f"bad.json.*{words}"):
        merge_reports([sharded / "1.json", tmp_path / "bad.json", sharded / "3.json"])


def test_merge_keeps_its_inputs_and_no_stale_verdict(sharded, tmp_path):
    before = (sharded / "1.json").read_bytes()
    crosskern("merge", "1.json", "2.json", "3.json", "--json", "./1.json", cwd=sharded, status=2)
    assert (sharded / "1.json").read_bytes() == before
    crosskern("merge", "1.json", "2.json", "3.json", "--junit", tmp_path / "old.xml", cwd=sharded, status=1)
    assert "2/3" in crosskern("merge", "1.json", "3.json", "--junit", tmp_path / "old.xml", cwd=sharded, status=2)
    assert not (tmp_path / "old.xml").read_text()


def test_a_report_is_read_back_whole(tmp_path):
    worst = (Mismatch((0, 1), 2**63 - 1, True, 1.0), Mismatch((), -math.inf, 0.5, math.inf))
    output = Comparison("y", Tolerance(rtol=0.5), 4, 2, math.inf, 1, worst)
    results = [
        Result(suite="é\udcff", target=target, case="c", stage="compare", exit_status=1, log="\0", outputs=(output,))
        for target in ("generic", "armv7-neon")
    ]
    for result in results:
        stored = json.loads(json_report(Results([result])))
        stored["later"] = stored["results"][0]["later"] = stored["results"][0]["outputs"][0]["later"] = 1
        (tmp_path / result.target).write_text(json.dumps(stored))
    assert repr(read_report(tmp_path / "generic").results) == repr((results[0],))
    assert list(merge_reports([tmp_path / "armv7-neon", tmp_path / "generic"])) == results
    with pytest.raises(InputError, match="both have"):
        merge_reports([tmp_path / "generic"] * 2)


def test_only_the_whole_must_have_checked_something(tmp_path):
    doubling_suite(tmp_path / "suite", 'skip.all = "too slow"')
    for index in (1, 2):
        reports = "--json", f"{index}.json", "--junit", f"{index}.xml"
        crosskern("verify", "suite", "--shard", f"{index}/2", *reports, cwd=tmp_path)
    crosskern("merge", "1.json", "2.json", "--junit", "all.xml", cwd=tmp_path, status=2)
    junits = [JUnitXml.fromfile(str(tmp_path / f"{name}.xml")) for name in (1, 2, "all")]
    assert [(junit.tests, sum(suite.errors for suite in junit)) for junit in junits] == [(1, 0), (0, 0), (2, 1)]


def test_the_commands_of_the_jenkinsfile(tmp_path):
    """Each `sh` step as Jenkins would call it: a workspace for each cell, and the stashes brought together."""
    text = (ROOT / "Jenkinsfile").read_text()
    axes = {name: re.findall("'(.*?)'", values) for name, values in re.findall(r"name '(\w+)'\s+values (.*)", text)}
    assert axes["TARGET"] == [name for name, target in TARGETS.items() if target.emulated_cpu or target.is_portable]
    assert [re.findall("'(.*?)'", values) for values in re.findall(r"for \(\w+ in \[(.*)\]", text)] == [*axes.values()]
    assert (ROOT / re.search("defaultValue: '(.*?)'", text)[1]).is_dir()
    in_cells, afterwards = (re.findall(r"\bsh '(.*)'", part) for part in text.split("stage('Merge')"))
    assert len(in_cells + afterwards) == len(re.findall(r"\bsh\b", text))
    suites = str(doubling_suite(tmp_path / "my suites/a").parent)
    doubling_suite(tmp_path / "my suites/b")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "SUITES": suites}
    targets, stashes = [name for name in axes["TARGET"][::3] if is_installed(TARGETS[name])], {}  # the cells are alike
    for target, shard in product(targets, axes["SHARD"]):
        (workspace := tmp_path / f"{target}-{shard}").mkdir()
        for command in in_cells:
            run("sh", "-ec", command, cwd=workspace, env=environment | {"TARGET": target, "SHARD": shard})
        stashed = re.search('includes: "(.*)"', text)[1].replace("${TARGET}", target).replace("${SHARD}", shard)
        stashes[stashed] = (workspace / stashed).read_bytes()
    clean, merge = afterwards
    run("sh", "-ec", clean, cwd=tmp_path)
    for name, data in stashes.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    run("sh", "-ec", merge, cwd=tmp_path, env=environment)
    junit = JUnitXml.fromfile(str(tmp_path / re.search("junit '(.*)'", text)[1]))
    assert (junit.tests, junit.failures, junit.errors) == (2 * len(targets), 0, 0)
    assert all(list(tmp_path.glob(pattern)) for pattern in re.search("artifacts: '(.*?)'", text)[1].split(", "))
