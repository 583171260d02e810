"""Lists the kinds of random graph, each with its file format and its generator."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from crosskern.errors import InputError
from crosskern.fuzzing.draw import Draw, RandomModel
from crosskern.runtimes.registry import RuntimeTarget, reference_for
from crosskern.targets import X86_64, Target


@dataclass(frozen=True)
class Kind:
    name: str
    file: Path
    maker: str  # in this package; it may import what only its reference needs
    needs_x86: bool = False  # its reference rounds another way on other processors

    @property
    def obstacle(self) -> str:
        """What keeps its reference from serving on this machine, if anything does."""
        if self.needs_x86 and platform.machine() not in X86_64.machines:
            return "rounds as the generated code does only on x86-64"
        return reference_for(self.file).missing_package

    def suits(self, target: Target | RuntimeTarget) -> bool:
        """Whether the target accepts this format. A runtime plug-in that does not will say so only by refusing it."""
        try:
            if isinstance(target, RuntimeTarget):
                target.check_format(self.file)
        except InputError:
            return False
        return True

    def make(self, seed: int, number: int) -> RandomModel:
        """Generates a model that depends only on the kind, the seed and its number."""
        module, function = self.maker.split(":")
        make: Callable[[Draw], RandomModel] = getattr(import_module(f"{__package__}.{module}"), function)
        return make(Draw(seed, number, *self.name.encode()))


KINDS = {
    kind.name: kind
    for kind in (
        Kind("float", Path("model.onnx"), "onnx_graphs:float_graph"),
        Kind("qdq", Path("model.onnx"), "onnx_graphs:qdq_graph"),
        Kind("qoperator", Path("model.onnx"), "qoperator_graphs:qoperator_graph", needs_x86=True),
        Kind("int8", Path("model.tflite"), "tflite_graphs:int8_graph"),
        Kind("16x8", Path("model.tflite"), "tflite_graphs:int16_graph"),
        Kind("1-bit", Path("model.pb"), "low_bit_graphs:low_bit_graph"),
        Kind("fused", Path("model.onnx"), "fused_graphs:fused_graph"),
        Kind("qonnx", Path("model.onnx"), "onnx_graphs:qonnx_graph"),
        Kind("sequence", Path("model.onnx"), "sequence_graphs:sequence_graph"),
        Kind("algorithm", Path("model.onnx"), "algorithm_graphs:algorithm_graph"),
        Kind("classical", Path("model.onnx"), "classical_graphs:classical_graph"),
    )
}
