"""Times `x86-avx2` code beside each format's fastest runtime, and writes the tables and the chart of the manual."""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from timeit import repeat
from types import SimpleNamespace

import numpy as np

from benchmarks.networks import NETWORKS
from benchmarks.pages import fill, table
from crosskern.build.host import cpu_features, resolve_targets
from crosskern.compiler import compile_graph
from crosskern.network import build, build_project
from crosskern.timing.bench import agreement, load_peers, load_subject, take_turns
from crosskern.verification.trial import toolchain
from tests.support.models import ROOT, save_case

LMNET = "pb_lmnet_w1a2"
LONG = 5e-3  # seconds: a model above this is also timed on two threads
TRIPS = 20_000  # of a cache line between the cores, in one call
NEAR = 200  # nanoseconds: a round trip below this stays within a shared cache


@dataclass(frozen=True)
class Row:
    name: str
    peer: str
    turns: list  # seconds in each turn: ours and the peer's, on one thread and perhaps on two; then of the trips
    plan: dict  # of the manifest
    build_seconds: float
    library_bytes: int
    is_right: bool

    def gain(self, of=0, over=1):
        """The median, with the 10th and the 90th percentile."""
        return np.percentile(np.divide(self.turns[over], self.turns[of]), [50, 10, 90])


def load_processor(folder):
    """Holds the peers to AVX2, for which they have no switch. This must come before they are imported."""
    source, library = Path(__file__).with_name("processor.cpp"), folder / "processor.so"
    flags = "-O2", "-mavx2", "-mfma", "-shared", "-fPIC", "-pthread"
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    processor = ctypes.CDLL(str(library))
    processor.hide_wider_vectors.restype, processor.saturate.restype = ctypes.c_bool, ctypes.c_long
    peak = processor.saturate(10**6) / min(repeat(partial(processor.saturate, 10**6), number=1, repeat=200))
    if not cpu_features() & {"avx512f", "avx_vnni"}:
        return processor, peak, "It has neither AVX-512 nor VNNI."
    state = "hidden from the peers" if processor.hide_wider_vectors() else "used by the peers, and not by crosskern"
    return processor, peak, f"Its AVX-512 or VNNI instructions are {state}."


def minilm(path):
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    save_case(path.parent / "case0", [ids, np.ones_like(ids), np.zeros_like(ids)], [np.zeros(1)])  # only inputs count
    path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return path.parent


def stripped_size(built):
    with tempfile.NamedTemporaryFile() as copy:
        subprocess.run(["strip", "-o", copy.name, built.products.shared_library], check=True)
        return Path(copy.name).stat().st_size


def measure(name, path, target, seconds, processor):
    start = time.perf_counter()
    subject = load_subject(path, {}, {})
    built = build_project(subject.graph, project := compile_graph(subject.graph, [target], subject.options))
    build_seconds, plan = (
        time.perf_counter() - start,
        json.loads(project.files["manifest.json"])["targets"][target.name],
    )
    ours, peers = built.load(), load_peers(subject, 1)
    outputs = ours.run(*subject.arrays)
    is_right = all(output.passed for output in agreement(outputs, subject))
    own, *theirs = np.median(take_turns([(runner, 1) for runner in (ours, *peers)], subject.arrays, 0), 1)
    runners = [(ours, 1), (peers[best := np.argmin(theirs)], 1)]
    if own > LONG:
        threaded = build(subject.graph, target, replace(subject.options, threads=2)).load()
        is_right &= all(map(np.array_equal, threaded.run(*subject.arrays), outputs))
        trips = SimpleNamespace(run=lambda *_: processor.bounce(TRIPS))
        runners += (threaded, 2), (load_peers(subject, 2)[best], 2), (trips, 2)
    turns = take_turns(runners, subject.arrays, seconds * (4 if own > LONG else 1))
    row = Row(name, peers[best].title, turns, plan, build_seconds, stripped_size(built), is_right)
    print(name, *(f"{1e3 * np.median(each):.4g} ms" for each in turns), spread(row.gain()), flush=True)
    return row


def spread(figures):
    return "{:.2f} ({:.2f} to {:.2f})".format(*figures)


def milliseconds(turns):
    return f"{1e3 * np.median(turns):.3g}"


def tables(rows, peak):
    def share(row):
        return f"{row.plan['multiply_accumulates'] / np.median(row.turns[0]) / peak:.0%}"

    def sizes(row):
        figures = (*(row.plan[f"{kind}_bytes"] for kind in ("arena", "live", "scratch")), row.library_bytes)
        return (f"{size / 1000:,.1f}" for size in figures)

    def on_two(row):
        is_near = np.array(row.turns[4]) / TRIPS * 1e9 < NEAR
        gains = np.divide(row.turns[0], row.turns[2])[1:][is_near[:-1] & is_near[1:]]  # both before and after the turn
        near = f"{np.median(gains):.2f} in {len(gains) / (len(is_near) - 1):.0%}" if len(gains) else "never"
        return milliseconds(row.turns[2]), *(spread(row.gain(*pair)) for pair in ((2, 0), (2, 3), (3, 1))), near

    return {
        "speed": table(
            ["Model", "Peer", "Its ms", "Our ms", "Times faster", "Share of peak"],
            [[r.name, r.peer, *map(milliseconds, r.turns[1::-1]), spread(r.gain()), share(r)] for r in rows],
        ),
        "threads": table(
            [
                "Model",
                "Our ms",
                "Times our one thread",
                "Times the peer's two",
                "The peer's own gain",
                "Ours, on near cores",
            ],
            [[r.name, *on_two(r)] for r in rows if r.turns[2:]],
        ),
        "sizes": table(
            ["Model", "Arena, KB", "Live, KB", "Scratch, KB", "Stripped library, KB", "Generate and build, s"],
            [[r.name, *sizes(r), f"{r.build_seconds:.1f}"] for r in rows],
        ),
    }


def draw(rows, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: row.gain()[0])
    middle, low, high = np.transpose([row.gain() for row in rows])
    axes = Figure((7, 5.5), layout="constrained").subplots()
    for peer in dict.fromkeys(row.peer for row in rows):
        own = [n for n, row in enumerate(rows) if row.peer == peer]
        axes.barh(own, middle[own], xerr=[(middle - low)[own], (high - middle)[own]], label=peer, ecolor="0.3")
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xlabel="Times faster than the peer, on one AVX2 core", ymargin=0.01)
    axes.axvline(1, color="black", linewidth=1)
    axes.legend(loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "crosskern"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of suites")
    parser.add_argument("--only", help="a pattern for the models; the manual is then left as it is")
    parser.add_argument("--seconds", type=float, default=3, help="for each model; a long one gets four times that")
    arguments, (target,) = parser.parse_args(), resolve_targets(["x86-avx2"])
    corpus = [path.name for kind in ("onnx", "tflite") for path in sorted(arguments.corpus.glob(f"{kind}_*"))]
    models = {name: lambda _, name=name: arguments.corpus / name for name in (*corpus, LMNET)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CROSSKERN_CACHE"] = f"{folder}/cache"
        processor, peak, wider = load_processor(Path(folder))
        rows = [
            measure(name, make(Path(folder, name, "model.onnx")), target, arguments.seconds, processor)
            for name, make in (models | NETWORKS | {"MiniLM": minilm}).items()
            if re.search(arguments.only or "", name)
        ]
        low_bit = load_subject(arguments.corpus / LMNET, {}, {})
        small = stripped_size(build(low_bit.graph, target, replace(low_bit.options, optimize="size")))
    mean = geometric_mean([row.gain()[0] for row in rows if row.name in corpus] or [np.nan])
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    texts = tables(rows, peak) | {
        "machine": f"The processor: {name}, with a measured peak of {peak / 1e9:.0f} billion "
        f"multiply-accumulates a second on a core.\n{wider} The compiler: {toolchain(target)}.\n",
        "mean": f"Over the {len(corpus)} ONNX and TFLite suites, the geometric mean is {mean:.2f} times faster.\n",
        "small": f"With `--optimize size`, the stripped library of {LMNET} has {small / 1000:.0f} KB.\n",
    }
    print(*texts.values(), sep="\n")
    if wrong := [row.name for row in rows if not row.is_right]:
        sys.exit(f"wrong outputs: {', '.join(wrong)}")
    if not arguments.only:
        fill(ROOT / "docs/performance.md", texts)
        draw([row for row in rows if row.name != LMNET], ROOT / "docs/speed.svg")


if __name__ == "__main__":
    main()
