"""The kinds of graph that are made."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from crosskern.errors import InputError
from crosskern.fuzzing.draw import Draw, Drawn
from crosskern.runtimes.registry import RuntimeTarget, reference_for
from crosskern.targets import Target


@dataclass(frozen=True)
class Kind:
    name: str
    file: Path
    maker: str  # in this package; it may import what only its reference needs

    @property
    def lack(self) -> str:
        return reference_for(self.file).lack

    def suits(self, target: Target | RuntimeTarget) -> bool:
        """A plug-in tells only by refusing."""
        try:
            if isinstance(target, RuntimeTarget):
                target.check_format(self.file)
        except InputError:
            return False
        return True

    def make(self, seed: int, number: int) -> Drawn:
        """The same whatever else a run makes."""
        module, function = self.maker.split(":")
        drawn: Drawn = getattr(import_module(f"{__package__}.{module}"), function)(
            Draw(seed, number, *self.name.encode())
        )
        return drawn


KINDS = {
    kind.name: kind
    for kind in (
        Kind("float", Path("model.onnx"), "onnx_graphs:float_graph"),
        Kind("qdq", Path("model.onnx"), "onnx_graphs:qdq_graph"),
        Kind("int8", Path("model.tflite"), "tflite_graphs:int8_graph"),
        Kind("1-bit", Path("model.pb"), "low_bit_graphs:low_bit_graph"),
    )
}
