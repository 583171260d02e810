"""Writes the importers' operators into the manual."""

import re
from pathlib import Path
from textwrap import fill

from crosskern.importers import keras, onnx, tensorflow, tflite, torch, tosa

PAGE = Path(__file__).parents[2] / "docs/supported-operators.md"
FORMATS = {
    "[ONNX](onnx.md)": onnx.CONVERTERS,
    "[TFLite](tflite.md)": tflite.CONVERTERS,
    "[TensorFlow](tensorflow.md)": tensorflow.OPERATORS,
    "[Keras](tensorflow.md#keras)": keras.CONVERTERS,
    "[PyTorch](pytorch.md)": [name for name in torch.CONVERTERS if not name.startswith("__")],
    "[TOSA](tosa.md)": tosa.CONVERTERS,
}


def with_table(page):
    lists = {title: ", ".join(f"`{name}`" for name in sorted(names)) for title, names in FORMATS.items()}
    sections = "".join(f"## {title}\n\n{fill(text, 120)}\n\n" for title, text in lists.items())
    return re.sub(r"(?<=<!-- operators -->\n).*?(?=<!-- end -->)", sections, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
