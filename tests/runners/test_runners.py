import random
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

import crosskern
from crosskern.importers import load_graph
from crosskern.network import build, one_target
from crosskern.runners.base import tensor_infos
from crosskern.runners.channel import Channel, ended
from crosskern.runners.local import LocalChannel
from crosskern.runners.process import Command, ProcessRunner
from tests.support.damage import damaged
from tests.support.models import RAMP, doubling_model, node, save_onnx


@pytest.fixture
def built(tmp_path):
    return build(load_graph(doubling_model(tmp_path / "m.onnx"), {}), one_target("native"))


def test_the_runner_checks_every_range_and_carries_on(built):
    requests = [
        (99,),
        (Command.READ, 0),
        (Command.RESET, 1),
        (Command.READ, 4, 0, 0),
        (Command.READ, 0, 1, 24),
        (Command.READ, 0, 8, 2**64 - 4),
        (Command.WRITE, 0, 20, 0),
        (Command.FILL, 2**32, 0),
        (Command.RUN, 0, 2),
        (Command.RUN, 1, 0),
        (Command.TIME, 0, 1, 2**40),
    ]
    frames = b"".join(
        struct.pack(f"<{len(words) + 1}Q", 8 * len(words), *words) for words in [*requests, (Command.RESET,)]
    )
    replies, statuses = subprocess.run(built.products.runner, input=frames, capture_output=True, check=True).stdout, []
    while replies:
        length, status = struct.unpack_from("<2Q", replies)
        replies, statuses = replies[8 + length :], [*statuses, status]
    assert statuses == [1] * len(requests) + [0]


def test_steps_can_be_timed(built):
    with built.start() as runner:
        assert np.frombuffer(runner.request(Command.TIME, 0, 1, 7), "<u8").shape == (7,)


def test_compile_on_every_target(tmp_path, target):
    with crosskern.compile(doubling_model(tmp_path / "m.onnx", ["n", 3]), target.name, inputs={"x": (2, 3)}) as net:
        assert net.inputs == (("x", np.float32, (2, 3)),)
        (first,), (second,) = net.run(RAMP), net.run(-RAMP)
    assert first.tolist() == (2 * RAMP).tolist() == (-second).tolist()


def test_inputs_keep_the_models_order_and_cuts_work(tmp_path):
    nodes = [node("Sub", ["a", "b"], ["difference"]), node("Neg", ["difference"], ["y"])]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"a": ["n"], "b": ["n"]}, ["y"])
    with crosskern.compile(path, inputs={"b": [1], "a": [1]}, outputs=["difference", "y"]) as net:
        assert np.concatenate(net.run([5], [3])).tolist() == [2, -2]
    with crosskern.compile(path, inputs={"difference": [2]}) as net:
        assert net.run([1, 2])[0].tolist() == [-1, -2]


def test_arrays_in_any_memory_layout(built):
    unaligned = np.frombuffer(b"\0" + RAMP.tobytes(), np.float32, offset=1).reshape(2, 3)
    with built.load() as net:
        for x in (np.asfortranarray(RAMP), RAMP.astype(">f4"), RAMP.astype(int), RAMP.repeat(2, 1)[:, ::2], unaligned):
            assert net.run(x)[0].tolist() == (2 * RAMP).tolist()


def test_wrong_arrays_are_refused(built):
    with built.load() as net:
        for arrays, words in (((), "has 1 input"), ((RAMP.T,), r"shape \[3, 2\]"), ((np.full((2, 3), 0.1),), "astype")):
            with pytest.raises(crosskern.InputError, match=words):
                net.run(*arrays)
    with pytest.raises(crosskern.InputError, match="closed"):
        net.run(RAMP)


def test_threads_can_share_a_network(tmp_path, target):
    nodes = [node("MatMul", ["x", "x"], ["square"]), node("MatMul", ["square", "x"], ["y"])]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": (64, 64)}, ["y"])
    with crosskern.compile(path, target.name) as net, ThreadPoolExecutor(4) as pool:
        cubes = pool.map(lambda n: net.run(n * np.eye(64))[0].trace() / 64, range(40))
        assert list(cubes) == [n**3 for n in range(40)]


def test_damaged_frames_get_whole_replies_and_crash_nothing(built):
    requests = [(Command.DESCRIBE,), (Command.WRITE, 0, 8, 1, 2), (Command.FILL, 1, 255), (Command.RUN, 0, 1)]
    requests += [(Command.TIME, 0, 1, 2), (Command.READ, 1, 0, 24), (Command.RESET,)]
    frames = b"".join(struct.pack(f"<{len(words) + 1}Q", 8 * len(words), *words) for words in requests)
    statuses = set()
    for seed in range(200):
        given = damaged(frames, random.Random(seed))
        replies = subprocess.run(built.products.runner, input=given, capture_output=True, check=True, timeout=60).stdout
        while replies:
            length, status = struct.unpack_from("<2Q", replies)
            assert 8 <= length <= len(replies) - 8
            replies = replies[8 + length :]
            statuses.add(status)
    assert statuses == {0, 1}


class Playback(Channel):
    """A runner that gives these bytes whatever it is asked, and then ends."""

    def __init__(self, replies):
        super().__init__(60)
        self._replies = replies

    def _write(self, data, seconds):
        return len(data)

    def _read(self, size, seconds):
        assert size <= 2**20
        if not self._replies:
            raise ended(0, "")
        data, self._replies = self._replies[:size], self._replies[size:]
        return data

    def _close(self):
        pass


def test_damaged_replies_are_a_fault_of_the_runner_and_never_an_exception_of_ours(built):
    def session(replies):
        runner = ProcessRunner(Playback(replies), tensor_infos(built.graph.inputs), tensor_infos(built.graph.outputs))
        return runner.run(RAMP)[0], runner.time(2)

    def frames(*answers):
        return b"".join(struct.pack("<2Q", 8 + len(answer), 0) + answer for answer in answers)

    answers = [struct.pack("<8Q", 1, 1, 1, 1, 24, 24, 64, 0), *[b""] * 5, RAMP.tobytes(), bytes(16)]
    assert np.array_equal(session(frames(*answers))[0], RAMP)
    for n, answer in enumerate(answers):  # whole frames, of the wrong length
        for other in {answer[:8], answer[:-1], answer + bytes(8)} - {answer}:
            with pytest.raises(crosskern.CrosskernError, match=r"garbled|do not match"):
                session(frames(*answers[:n], other, *answers[n + 1 :]))
    for seed in range(1000):
        with suppress(crosskern.CrosskernError):
            assert [x.shape for x in session(damaged(frames(*answers), random.Random(seed)))] == [(2, 3), (2,)]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 3), (signal.SIGKILL, 3), (signal.SIGUSR1, 1)])
def test_a_runner_that_is_stopped_from_outside_is_not_wrong_code(number, status):
    with closing(LocalChannel([sys.executable, "-Sc", f"import os; os.kill(os.getpid(), {int(number)})"], 60)) as child:
        child.start_clock(is_model=True)
        with pytest.raises(crosskern.CrosskernError) as caught:
            child.receive(1)
    assert caught.value.exit_status == status
