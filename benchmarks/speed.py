"""Times generated code beside the fastest installed runtime, and writes the tables and the chart of the manual."""

import argparse
import ctypes
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from timeit import repeat
from types import SimpleNamespace

import numpy as np

from benchmarks.networks import MODERN, NETWORKS, model_file
from benchmarks.pages import fill, table
from crosskern import verify
from crosskern.build.host import cpu_features, resolve_targets
from crosskern.compiler import compile_graph
from crosskern.network import build, build_project
from crosskern.reports.bench import notes
from crosskern.runtimes.registry import peers_for
from crosskern.timing.bench import Benchmark, bench, load_subject, refuse_emulated
from crosskern.timing.peers import Peer
from crosskern.timing.turns import take_turns, time_turn
from crosskern.verification.trial import toolchain
from tests.support.models import ROOT, run, save_case

LMNET = "pb_lmnet_w1a2"
LONG = 5e-3  # seconds: a model above this is also timed on two threads
TRIPS = 20_000  # of a cache line between the cores, in one call
NEAR = 200  # nanoseconds: a round trip below this stays within a shared cache
PEERS = {"onnxruntime": "ONNX Runtime", "ai-edge-litert": "LiteRT", "openvino": "OpenVINO"}  # by distribution
EXTENSIONS = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512f": "AVX-512",
    "avx512_vnni": "AVX-512 VNNI",
    "amx_int8": "AMX",
    "asimddp": "dotprod",
    "i8mm": "i8mm",
}


@dataclass(frozen=True)
class TwoThreads:
    """The seconds in each turn of a second measurement, which has both sides on one thread and on two."""

    ours_on_one: list
    peer_on_one: list
    ours: list
    peer: list
    trips: list


@dataclass(frozen=True)
class Row:
    name: str
    result: Benchmark
    two_threads: TwoThreads | None
    plan: dict  # of the manifest
    build_seconds: float
    library_bytes: int
    is_right: bool

    @property
    def gain(self):
        return ratio(self.result.peer_seconds, self.result.seconds)


def ratio(slower, faster):
    """The median over pairs of turns, with the 10th and the 90th percentile."""
    return np.percentile(np.divide(slower, faster), [50, 10, 90])


def load_processor(folder):
    source, library = Path(__file__).with_name("processor.cpp"), folder / "processor.so"
    flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread"
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    processor = ctypes.CDLL(str(library))
    processor.saturate.restype = ctypes.c_long
    return processor


def peak_rate(processor):
    """Float32 multiply-accumulates a second, on one core."""
    return processor.saturate(10**6) / min(repeat(partial(processor.saturate, 10**6), number=1, repeat=200))


def minilm(folder):
    """Returns a suite in `folder` whose case has 128 tokens, and downloads its model unless it is there."""
    suite = folder / "MiniLM"
    if not (suite / "model.onnx").exists():
        from huggingface_hub import hf_hub_download

        ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
        save_case(suite / "case0", [ids, np.ones_like(ids), np.zeros_like(ids)], [np.zeros(1)])  # only inputs count
        (suite / "model.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return suite


def stripped_size(built):
    with tempfile.NamedTemporaryFile() as copy:
        subprocess.run(["strip", "-o", copy.name, built.products.shared_library], check=True)
        return Path(copy.name).stat().st_size


def passes_verify(subject, target):
    """Records the same inputs as a suite and verifies it, which allows for flipped ties where `bench` cannot."""
    with tempfile.TemporaryDirectory() as scratch:
        files, suite = [f"{scratch}/{n}.npy" for n in range(len(subject.arrays))], f"{scratch}/suite"
        for file, array in zip(files, subject.arrays, strict=True):
            np.save(file, array)
        run(sys.executable, "-m", "crosskern", "record", subject.selection.model.path, *files, "-o", suite)
        return bool(verify(suite, target.name))


def measure(name, path, target, seconds, processor):
    start = time.perf_counter()
    subject = load_subject(path, {}, {})
    built = build_project(subject.graph, project := compile_graph(subject.graph, [target], subject.options))
    build_seconds = time.perf_counter() - start
    result = bench(path, subject, built, seconds)
    for note in notes(result):
        print(f"{name}: {note}")
    if not result.peer_seconds or not result.agreement:
        sys.exit(f"{name} needs a peer and a reference runtime")
    two_threads = None
    if np.median(result.seconds) > LONG and name not in MODERN:
        two_threads = measure_two_threads(subject, built, result.peer_target, 3 * seconds, processor)
    is_right = all(output.passed for output in result.agreement) or passes_verify(subject, target)
    plan = json.loads(project.files["manifest.json"])["targets"][target.name]
    row = Row(name, result, two_threads, plan, build_seconds, stripped_size(built), is_right)
    print(f"{name}: {milliseconds(result.seconds)} ms, {spread(row.gain)} times {result.peer}", flush=True)
    return row


def measure_two_threads(subject, built, peer, seconds, processor):
    selection, arrays, model = subject.selection, subject.arrays, subject.selection.model.path
    threaded_peer = peers_for(model, 2)[peers_for(model, 1).index(peer)]
    trips = SimpleNamespace(run=partial(processor.bounce, TRIPS))
    with (
        built.load() as on_one,
        build(subject.graph, built.target, replace(subject.options, threads=2)).load() as on_two,
        closing(Peer(peer, selection, arrays, 1)) as peer_on_one,
        closing(Peer(threaded_peer, selection, arrays, 2)) as peer_on_two,
    ):
        if not all(map(np.array_equal, on_one.run(*arrays), on_two.run(*arrays))):
            sys.exit(f"{model} has other outputs on two threads")
        timers = (
            partial(time_turn, on_one, arrays, 1),
            peer_on_one.time_turn,
            partial(time_turn, on_two, arrays, 2),
            peer_on_two.time_turn,
            partial(time_turn, trips, [], 2),
        )
        turns = take_turns(timers, seconds)
    if fault := peer_on_one.fault or peer_on_two.fault:
        sys.exit(f"{fault.peer} {fault.reason}: {fault.detail}")
    return TwoThreads(*turns)


def spread(figures):
    return "{:.2f} ({:.2f} to {:.2f})".format(*figures)


def milliseconds(turns):
    return f"{1e3 * np.median(turns):.3g}"


def tables(rows, peak):
    def speed(row):
        result = row.result
        share = row.plan["multiply_accumulates"] / np.median(result.seconds) / peak
        times = map(milliseconds, (result.peer_seconds, result.seconds))
        return row.name, result.peer, *times, spread(row.gain), f"{share:.0%}"

    def sizes(row):
        figures = (*(row.plan[f"{kind}_bytes"] for kind in ("arena", "live", "scratch")), row.library_bytes)
        return row.name, *(f"{size / 1000:,.1f}" for size in figures), f"{row.build_seconds:.1f}"

    def threads(row):
        turns = row.two_threads
        is_near = np.array(turns.trips) / TRIPS * 1e9 < NEAR
        gains = np.divide(turns.ours_on_one, turns.ours)[1:][is_near[:-1] & is_near[1:]]  # before and after the turn
        near = f"{np.median(gains):.2f} in {len(gains) / (len(is_near) - 1):.0%}" if len(gains) else "never"
        pairs = (turns.ours_on_one, turns.ours), (turns.peer, turns.ours), (turns.peer_on_one, turns.peer)
        return row.name, milliseconds(turns.ours), *(spread(ratio(*pair)) for pair in pairs), near

    return {
        "speed": table(["Model", "Peer", "Its ms", "Our ms", "Times faster", "Share of peak"], map(speed, rows)),
        "threads": table(
            [
                "Model",
                "Our ms",
                "Times our one thread",
                "Times the peer's two",
                "The peer's own gain",
                "Ours, on near cores",
            ],
            [threads(row) for row in rows if row.two_threads],
        ),
        "sizes": table(
            ["Model", "Arena, KB", "Live, KB", "Scratch, KB", "Stripped library, KB", "Generate and build, s"],
            map(sizes, rows),
        ),
    }


def describe_machine(target, peak, vector_bits):
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    extensions = ", ".join(name for feature, name in EXTENSIONS.items() if feature in cpu_features())
    versions = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    peers = ", ".join(f"{title} {versions[name]}" for name, title in PEERS.items() if name in versions)
    return (
        f"- Processor: {found[1] if found else platform.machine()}, with {extensions or 'no vector extensions'}.\n"
        f"- Measured peak of a core: {peak / 1e9:.0f} billion float32 multiply-accumulates a second, "
        f"in {vector_bits}-bit vectors.\n"
        f"- Target: `{target.name}`, built with {toolchain(target)}.\n"
        f"- Peers for ONNX and TFLite, each free to use the whole instruction set: {peers}.\n"
    )


def describe_means(rows, corpus):
    """Gives the mean and the lowest ratio of each group of models, and names the peers that were passed over."""
    lines = []
    for names, group in (corpus, "ONNX and TFLite suites"), (MODERN, "MobileNetV3, EfficientNet, YOLO and ViT models"):
        if gains := {row.name: row.gain[0] for row in rows if row.name in names}:
            lowest = min(gains, key=gains.get)
            lines.append(
                f"- Over the {len(gains)} {group}, the geometric mean is {geometric_mean(gains.values()):.2f} times "
                f"the fastest peer.\n  The lowest ratio is {gains[lowest]:.2f}, for {lowest}.\n"
            )
    for row in rows:
        lines += [
            f"- For {row.name}, {each.peer} is passed over: it {each.reason}.\n" for each in row.result.passed_over
        ]
    return "".join(lines)


def draw(rows, target, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: row.gain[0])
    middle, low, high = np.transpose([row.gain for row in rows])
    axes = Figure((7, 7), layout="constrained").subplots()
    for peer in dict.fromkeys(row.result.peer for row in rows):
        own = [n for n, row in enumerate(rows) if row.result.peer == peer]
        axes.barh(own, middle[own], xerr=[(middle - low)[own], (high - middle)[own]], label=peer, ecolor="0.3")
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xlabel=f"Times faster than the fastest peer, with {target.name} on one core", ymargin=0.01)
    axes.axvline(1, color="black", linewidth=1)
    axes.legend(loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "crosskern"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of suites")
    parser.add_argument("-t", "--target", default="native")
    parser.add_argument("--only", help="a pattern for the models; the manual is then left as it is")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each model; two threads get three times that")
    parser.add_argument("--networks", type=Path, help="a folder that keeps the generated networks between runs")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    (target,) = resolve_targets([arguments.target])
    refuse_emulated([target])
    corpus = [path.name for kind in ("onnx", "tflite") for path in sorted(arguments.corpus.glob(f"{kind}_*"))]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CROSSKERN_CACHE"] = f"{scratch}/cache"  # so that the build times are real
        networks = arguments.networks or Path(scratch)
        sources = {name: partial(arguments.corpus.joinpath, name) for name in (*corpus, LMNET)}
        sources |= {name: partial(model_file, name, networks) for name in NETWORKS}
        sources["MiniLM"] = partial(minilm, networks)
        paths = {name: source() for name, source in sources.items() if re.search(arguments.only or "", name)}
        if not paths:
            sys.exit(f"--only matches none of {', '.join(sources)}")
        processor = load_processor(Path(scratch))
        peak = peak_rate(processor)
        rows = [measure(name, path, target, arguments.seconds, processor) for name, path in paths.items()]
        texts = tables(rows, peak)
        texts["machine"] = describe_machine(target, peak, processor.vector_bits())
        texts["mean"] = describe_means(rows, corpus)
        if LMNET in paths:
            low_bit = load_subject(paths[LMNET], {}, {})
            size = stripped_size(build(low_bit.graph, target, replace(low_bit.options, optimize="size")))
            texts["small"] = f"With `--optimize size`, the stripped library of {LMNET} has {size / 1000:.0f} KB.\n"
    print(*texts.values(), sep="\n")
    if wrong := [row.name for row in rows if not row.is_right]:
        sys.exit(f"wrong outputs: {', '.join(wrong)}")
    if not arguments.only:
        fill(ROOT / "docs/performance.md", texts)
        draw([row for row in rows if row.name != LMNET], target, ROOT / "docs/speed.svg")


if __name__ == "__main__":
    main()
