"""Counts the instructions, flash and RAM of MLPerf Tiny's four int8 models on the Cortex-M4 and M55, under qemu.

The peers are not run here. Their figures were measured once, with the same emulator and the same kind of count.
"""

import argparse
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from benchmarks.pages import fill, table
from crosskern import verify
from crosskern.build import host
from crosskern.emit.footprint import tensor_bytes
from crosskern.importers import load_graph
from crosskern.targets import TARGETS
from tests.support.models import ROOT

CORES = "cortex-m4", "cortex-m55"
_SPARE_FLASH = 16_000  # bytes beyond the model's file


@dataclass(frozen=True)
class Model:
    title: str
    suite: str
    cmsis_nn: tuple[int, int]  # instructions, on each of the cores
    tflite_micro: int  # bytes of its arena, which holds the input and the output too
    share: float = 1  # of that, which our RAM may take


MODELS = (
    Model("Keyword spotting", "tflite_kws_int8", (7_840_000, 1_750_000), 24_272),
    Model("Visual wake words", "tflite_vww_int8", (24_700_000, 6_250_000), 103_680, 0.5),
    Model("ResNet-8", "tflite_resnet8_int8", (29_900_000, 4_570_000), 55_984),
    Model("Anomaly detection", "tflite_ad01_int8", (579_000, 61_800), 3_984),
)


@dataclass(frozen=True)
class Row:
    model: Model
    core: str
    instructions: int  # of the costliest case
    flash: int
    file: int
    arena: int
    ram: int  # with the input, the output and the stack

    @property
    def peer(self) -> int:
        return self.model.cmsis_nn[CORES.index(self.core)]

    @property
    def ratio(self) -> float:
        return self.peer / self.instructions

    @property
    def misses(self) -> list[str]:
        goals = {
            "the instructions": self.ratio >= 1.1,
            "the flash": self.flash <= self.file + _SPARE_FLASH,
            "the RAM": self.ram <= self.model.share * self.model.tflite_micro,
        }
        return [f"{goal} of {self.model.title} on {self.core}" for goal, is_met in goals.items() if not is_met]

    def cells(self, *figures: float) -> list[str]:
        texts = (f"{x:,}" if isinstance(x, int) else f"{x:.2f}" for x in figures)
        return [f"`{self.core}`", self.model.title, *texts]


def measure(corpus: Path, model: Model, core: str) -> Row:
    results, file = verify(corpus / model.suite, core, max_instructions=2**60), corpus / model.suite / "model.tflite"
    if not results or any(output.incorrect for result in results for output in result.outputs):
        sys.exit(f"{model.suite} is not exact on {core}")
    sizes, tensors = next(iter(results)).sizes, sum(tensor_bytes(load_graph(file, {})))
    instructions, ram = max(result.budget[0].value for result in results), sizes.arena + tensors + sizes.stack
    return Row(model, core, instructions, sizes.code + sizes.weights, file.stat().st_size, sizes.arena, ram)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.microcontrollers", description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of suites")
    corpus = parser.parse_args().corpus
    rows = [measure(corpus, model, core) for core in CORES for model in MODELS]
    gcc = host.compiler_title(TARGETS[CORES[0]])
    for core in CORES:
        os.environ[host.compiler_variable(TARGETS[core])] = shlex.join(host.compiler(TARGETS["wasm-simd128"]).command)
    counts = [x.cells(x.peer, x.instructions, x.ratio, measure(corpus, x.model, x.core).ratio) for x in rows]
    memory = [x.cells(x.file, x.flash, x.model.tflite_micro, x.arena, x.ram) for x in rows]
    means = {core: geometric_mean(row.ratio for row in rows if row.core == core) for core in CORES}
    text = "\n".join(
        [
            f"The compilers: {gcc}, and Zig's {host.compiler_title(TARGETS[CORES[0]])}.\n",
            table(["Target", "Model", "CMSIS-NN", "Ours, with GCC", "Ratio", "Ratio with Clang"], counts),
            f"The geometric means with GCC are {' and '.join(f'{x:.2f} on `{core}`' for core, x in means.items())}.\n",
            table(["Target", "Model", "Its file", "Our flash", "TFLite Micro's arena", "Our arena", "Our RAM"], memory),
        ]
    )
    print(text)
    fill(ROOT / "docs/performance.md", {"microcontrollers": text})
    misses = [miss for row in rows for miss in row.misses] + [f"the mean on {c}" for c, x in means.items() if x < 1.5]
    if misses:
        sys.exit(f"missed: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
