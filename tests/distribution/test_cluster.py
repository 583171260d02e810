import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from crosskern import EnvironmentFailure, InputError, verify
from crosskern.build.host import is_installed
from crosskern.distribution.job_archive import CHUNK, JobArchive, unpack
from crosskern.importers import load_graph
from crosskern.network import build
from crosskern.targets import TARGETS
from crosskern.verification.abilities import Abilities
from crosskern.verification.plan import plan_jobs
from crosskern.verification.run_options import RunOptions
from tests.support.adapters import doubling_code
from tests.support.cluster import DaskCluster
from tests.support.lab import USER, make_key
from tests.support.models import RAMP, ROOT, crosskern, doubling_model, doubling_suite, node, run, save_case, save_onnx
from tests.support.processes import is_alive, until
from tests.support.slow import slow

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")

HERE = Path("/proc/self/cwd")  # absolute, and yet another folder in each process
# The real compiler. While there is a gate, it waits at a model with a layer named `stall`, and says who it is.
COMPILER = """#!/bin/sh
for argument; do
  case $argument in */model.cpp)
    if [ -e "$GATE" ] && grep -q stall "$argument"; then
      touch "$GATE/$$"
      while [ -e "$GATE" ]; do sleep 0.1; done
    fi ;;
  esac
done
exec c++ "$@"
"""


@pytest.fixture(scope="module")
def client_root(tmp_path_factory):
    return tmp_path_factory.mktemp("client")


@pytest.fixture(autouse=True)
def _in_a_folder_of_the_client(client_root, tmp_path, monkeypatch):
    (folder := client_root / tmp_path.name).mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, client_root):
    """Only `two` has the toolchain of aarch64-neon, and neither has that of another ARM target."""
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "c++").write_text(COMPILER)
    (folder / "c++").chmod(0o755)
    lacking = {f"CROSSKERN_CXX_{name}": "absent" for name in ("ARMV7_NEON", "AARCH64_DOTPROD", "AARCH64_I8MM")}
    both = {"CXX": str(folder / "c++"), "GATE": str(folder / "gate"), **lacking}
    with DaskCluster(folder, client_root) as cluster:
        cluster.add_worker("one", **both, CROSSKERN_CXX_AARCH64_NEON="absent")
        cluster.add_worker("two", **both)
        cluster.wait_for("one", "two")
        yield cluster


@pytest.fixture
def gate(cluster):
    (cluster.folder / "gate").mkdir()
    yield cluster.folder / "gate"
    shutil.rmtree(cluster.folder / "gate", ignore_errors=True)


@pytest.fixture
def impatient():
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        yield


def timeless(results):
    return [replace(result, seconds=0) for result in results]


def stalling_suite(name):
    save_onnx(Path(name, "model.onnx"), [node("Neg", ["x"], ["y"], f"stall_{name}")], {"x": RAMP}, ["y"])
    save_case(Path(name, "case0"), [RAMP], [-RAMP])


def stalled(gate):
    """The compiler that has come to the gate."""
    (note,) = until(lambda: list(gate.iterdir()))
    note.unlink()
    return psutil.Process(int(note.name))


def worker_of(cluster, process):
    nannies = [started.pid for started in cluster.processes.values()]
    return next(parent for parent in process.parents() if parent.ppid() in nannies)


def leftovers(cluster):
    return [path for pattern in ("*/crosskern-*", "*/local/*/*/.crosskern-*") for path in cluster.folder.glob(pattern)]


def test_it_listens_on_loopback_only(cluster):
    sockets = [connection for process in cluster.family() for connection in process.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_the_results_are_those_of_a_local_run(cluster):
    suites = Path("suites")
    doubling_suite(suites / "wrong", "matrix.fuse_qdq = [true, false]", error=1)
    (doubling_suite(suites / "junk") / "model.onnx").write_bytes(b"junk")
    (doubling_suite(suites / "no model") / "model.onnx").unlink()
    doubling_suite(suites / "bad settings", "rtol = 1")

    mixed = doubling_suite(suites / "mixed")
    with tarfile.open(mixed / "set.tar.gz", "w:gz") as archive:
        archive.add(mixed / "case0/input_0.npy", "set/000_x:0.npy")
        archive.add(mixed / "case0/output_0.npy", "set/001_y:0.npy")
    (shutil.copytree(mixed / "case0", mixed / "empty") / "input_0.npy").write_bytes(b"")
    (shutil.copytree(mixed / "case0", mixed / "link") / "input_1.npy").symlink_to("nowhere")

    model = save_onnx(Path("models/m.onnx"), [node("Add", ["x", "w"], ["y"])], {"x": RAMP}, ["y"], {"w": RAMP})
    Path("models/data").mkdir()
    onnx.save(onnx.load(model), model, save_as_external_data=True, location=f"data/{'w' * 130}", size_threshold=0)
    Path("models/junk.onnx").write_bytes(b"junk")
    for name, path in {"relative": f"../../{model}", "absolute": HERE / model, "far": "../../models/junk.onnx"}.items():
        doubling_suite(suites / name, f'model = "{path}"\n[tolerance.outputs."y"]\natol = 0.5', error=0.25)

    local = verify([suites, "missing"])
    assert [r.suite for r in local if r.passed] == ["absolute", "mixed", "mixed", "relative"]
    assert timeless(verify([suites, "missing"], scheduler=cluster.address)) == timeless(local)
    assert not leftovers(cluster)


def test_a_library_is_sent(cluster):
    suite = doubling_suite(Path("suite"))
    shutil.copy(build(load_graph(suite / "model.onnx", {}), TARGETS["generic"]).products.shared_library, "lib.so")
    save_case(Path("other/case0"), [RAMP], [RAMP, RAMP])
    local = verify([suite, "other"], "generic", library="lib.so")
    assert local[0].passed and os.path.realpath("lib.so") in local[1].message
    remote = verify([suite, "other"], "generic", library="lib.so", scheduler=cluster.address)
    assert timeless(remote) == timeless(local)


def test_an_adapter_is_sent_with_its_headers_and_libraries(cluster):
    suite, code = doubling_suite(Path("suite")), doubling_code(Path("code"))
    save_case(Path("other/case0"), [RAMP], [RAMP])
    remote = verify([suite, "other"], "generic", scheduler=cluster.address, **code)
    assert [(r.exit_status, r.outputs[0].name) for r in remote] == [(0, "y"), (1, "0")]
    Path("code/include/types.h").write_text("#error changed")
    assert f" {Path.cwd()}/code/include/" in verify(suite, "generic", scheduler=cluster.address, **code)[0].message


def test_exports_runtimes_and_recorded_suites_are_sent(cluster):
    crosskern("record", doubling_model(Path("m.onnx")), "-o", "suite")
    crosskern("verify", "suite", "-tgeneric", "-tarmv7-neon", "--export", "export")
    np.save(min(Path("suite").glob("*/input_0.npy")), RAMP)
    for path, targets, statuses in (("export", None, {0}), ("suite", "onnxruntime", {0, 2})):
        local, remote = (verify(path, targets, scheduler=address) for address in (None, cluster.address))
        assert timeless(remote) == timeless(local) and {result.exit_status for result in remote} == statuses


def test_ties_and_recorded_tolerances_are_sent(cluster):
    shutil.copytree(ROOT / "tests/stored/ties-1/suite", "suite")
    results = verify("suite", "generic", scheduler=cluster.address)
    assert results and [(bool(r.flips), r.outputs[0].tolerance.atol) for r in results] == [(True, 2e-4), (True, 3e-4)]


def test_jobs_go_where_their_toolchain_is(cluster, monkeypatch):
    if not is_installed(TARGETS["aarch64-neon"]):
        pytest.skip("the toolchain of aarch64-neon is missing; run `make setup`")
    for name in "abc":
        doubling_suite(Path(name))
    monkeypatch.setenv("CROSSKERN_CXX_AARCH64_NEON", "absent")  # the client needs none
    results = verify(".", ["aarch64-neon", "armv7-neon"], scheduler=cluster.address)
    assert [result.exit_status for result in results] == [0, 3] * 3
    assert "no worker has the toolchain of armv7-neon" in results[1].message
    assert [r.level for r in verify("a", "aarch64-any", scheduler=cluster.address)] == ["aarch64-neon"]
    output = crosskern("verify", "a", "-v", "-t", "all", "--scheduler", cluster.address)
    assert "a on aarch64-neon: passed" in output
    assert "armv7-neon, aarch64-dotprod, aarch64-i8mm" in output.partition("not installed: ")[2]


def test_a_suite_is_sent_once(cluster):
    doubling_suite(Path("suite"), "matrix.fuse_qdq = [true, false]\nmatrix.hard_quantize = [true, false]")
    with distributed.Client(cluster.address, set_as_default=False) as client:

        def transfers():
            return sum(event.get("action") == "scatter" for _, event in client.get_events("all"))

        before = transfers()
        assert [result.passed for result in verify("suite", scheduler=cluster.address)] == [True] * 4
        assert transfers() == before + 1
        until(lambda: not any(client.has_what().values()), 30)


@slow
def test_jobs_go_where_their_board_is_reached(lab, tmp_path, monkeypatch):
    """Only one worker has the key, and the client has none."""
    board = lab.board()
    lab.enter("pi", board)
    lab.enter("locked", lab.board(key=make_key(tmp_path / "other_key")))
    suites = [doubling_suite(Path(name)) for name in "abc"]
    monkeypatch.setenv("HOME", str(tmp_path))
    with DaskCluster(tmp_path / "cluster") as cluster:
        cluster.add_worker("outside", "--no-nanny")
        cluster.add_worker("inside", "--no-nanny", HOME=str(lab.folder))
        cluster.wait_for("outside", "inside")
        results = verify(suites, board="pi", scheduler=cluster.address)
        assert [(result.passed, result.board) for result in results] == [(True, "pi")] * 3
        assert verify("a", board=f"ssh://{USER}@127.0.0.1:{board.port}", scheduler=cluster.address)
        (result,) = verify("a", board="locked", scheduler=cluster.address)
    assert result.exit_status == 3 and "no worker has the toolchain of generic and reaches locked" in result.message


def test_native_is_preferred_to_emulated():
    (job,) = plan_jobs([Path("suite")], ["aarch64-neon"], RunOptions(timeout=1))
    arm = ["aarch64-neon"]
    kinds = [("x86_64", arm, [], []), ("x86_64", arm, arm, []), ("aarch64", arm, arm, arm)]
    assert [job.fitness(Abilities(*kind, runtimes=[], boards={})) for kind in kinds] == [0, 1, 2]


def test_the_job_of_a_killed_worker_runs_again(cluster, gate):
    stalling_suite("once")
    doubling_suite(Path("wrong"), error=1)
    with ThreadPoolExecutor() as pool:
        remote = pool.submit(verify, ".", scheduler=cluster.address)
        try:
            worker = worker_of(cluster, stalled(gate))
            family = worker.children(recursive=True)
            worker.kill()
            until(lambda: not any(map(is_alive, family)), 30)
        finally:
            shutil.rmtree(gate)
    assert timeless(remote.result()) == timeless(verify("."))
    assert [result.outcome for result in remote.result()] == ["passed", "failed"]
    assert not leftovers(cluster)


@slow
def test_a_job_that_kills_every_worker_costs_only_itself(cluster, gate):
    stalling_suite("always")
    for name in "bcd":
        doubling_suite(Path(name))
    with ThreadPoolExecutor() as pool:
        remote = pool.submit(verify, ".", scheduler=cluster.address)
        try:
            for _ in range(3):
                worker_of(cluster, stalled(gate)).kill()
            results = remote.result(120)
        finally:
            shutil.rmtree(gate)
    assert [result.exit_status for result in results] == [3, 0, 0, 0]
    assert "given up after 3 attempts" in results[0].message


@slow
def test_a_killed_client_leaves_nothing_on_the_workers(cluster, gate):
    stalling_suite("abandoned")
    with subprocess.Popen([sys.executable, "-m", "crosskern", "verify", ".", "--scheduler", cluster.address]) as client:
        try:
            compiler = stalled(gate)
            assert leftovers(cluster)
        finally:
            client.kill()
    until(lambda: not is_alive(compiler) and not leftovers(cluster), 30)


@pytest.mark.parametrize("is_listening", [False, True])
def test_an_unreachable_scheduler(monkeypatch, is_listening):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "1s")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if is_listening:
            deaf.listen()
        output = crosskern("verify", ".", "--scheduler", f"127.0.0.1:{deaf.getsockname()[1]}", status=3, timeout=40)
    assert "cannot reach a Dask scheduler" in output


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:x", "127.0.0.1:99999", "foo://127.0.0.1:1"])
def test_a_malformed_address(address):
    with pytest.raises(InputError, match="tcp://HOST:8786"):
        verify(".", scheduler=address)


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['distributed'] = None; from crosskern.cli import main; main()"
    assert "crosskern[cluster]" in run(sys.executable, "-c", program, "verify", ".", "--scheduler", "", status=3)


def test_no_workers_and_then_one_of_another_version(tmp_path, impatient):
    suite = doubling_suite(Path("a"))
    (tmp_path / "old.py").write_text("import crosskern.version\ncrosskern.version.__version__ = '0.0.1'")
    with DaskCluster(tmp_path) as cluster:
        with pytest.raises(EnvironmentFailure, match="no worker joined"):
            verify(suite, scheduler=cluster.address)
        cluster.add_worker("old", "--no-nanny", "--preload", tmp_path / "old.py")
        cluster.wait_for("old")
        assert "has crosskern 0.0.1" in crosskern("verify", suite, "--scheduler", cluster.address, status=3)


@pytest.mark.parametrize(
    ("victim", "number", "words"),
    [
        ("worker", signal.SIGKILL, "every worker has left"),
        ("scheduler", signal.SIGKILL, "the cluster at"),
        ("scheduler", signal.SIGSTOP, "the cluster at"),
    ],
)
def test_a_cluster_that_goes_away_is_no_hang(cluster, gate, tmp_path, victim, number, words):
    stalling_suite("lost")
    with DaskCluster(tmp_path) as own, ThreadPoolExecutor() as pool:
        own.add_worker("worker", "--no-nanny", CXX=str(cluster.folder / "c++"), GATE=str(gate))
        own.wait_for("worker")
        with dask.config.set({"distributed.comm.timeouts.connect": "4s"}):
            remote = pool.submit(verify, "lost", scheduler=own.address)
            stalled(gate)
            own.processes[victim].send_signal(number)
            (result,) = remote.result(120)
    assert result.exit_status == 3 and words in result.message


def test_a_large_suite_is_sent_in_pieces_and_alone():
    suite = doubling_suite(Path("suite"))
    large = np.random.default_rng(0).bytes(8 * CHUNK + 1)
    (suite / "case0/input_0.npy").write_bytes(large)
    (suite / "notes.txt").write_text("private")
    doubling_suite(suite / "inner")
    job = plan_jobs([suite], None, RunOptions(timeout=1))[0]
    tracemalloc.start()
    try:
        copy = unpack(job, JobArchive(job).chunks(), Path("there")).folder
        assert tracemalloc.get_traced_memory()[1] < len(large)
    finally:
        tracemalloc.stop()
    assert (copy / "case0/input_0.npy").read_bytes() == large
    assert sorted(path.name for path in copy.iterdir()) == ["case0", "model.onnx"]


def test_a_plugin_travels_to_the_workers_and_the_debug_command_has_the_users_path(cluster):
    Path("mine.py").write_text("def compare(actual, expected):\n    return {'pass': False, 'precision': 'mine'}")
    doubling_suite(Path("my suite"))
    (result,) = verify("my suite", "generic", method="plugin", plugin="mine.py", scheduler=cluster.address)
    assert (result.outcome, result.outputs[0].remark) == ("failed", "mine")
    assert result.debug_command == "crosskern debug 'my suite' -t generic --case case0 --method plugin --plugin mine.py"
