"""Writes the importers' operators into the manual."""

import re
from pathlib import Path

from crosskern.importers import keras, onnx, tensorflow, tflite, torch, tosa

PAGE = Path(__file__).parents[2] / "docs/models.md"
FORMATS = {
    "ONNX": onnx.CONVERTERS,
    "TensorFlow": tensorflow.OPERATORS,
    "TFLite": tflite.CONVERTERS,
    "Keras": keras.CONVERTERS,
    "PyTorch": [name for name in torch.CONVERTERS if not name.startswith("__")],
    "TOSA": tosa.CONVERTERS,
}


def with_table(page):
    rows = "".join(f"| {name} | {', '.join(sorted(operators))} |\n" for name, operators in FORMATS.items())
    table = f"| Format | Operators |\n|---|---|\n{rows}"
    return re.sub(r"(?<=<!-- operators -->\n).*?(?=<!-- end -->)", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
