"""Writes the importers' operators into the manual."""

import re
from pathlib import Path
from textwrap import fill

from crosskern.importers import keras, onnx, tensorflow, tflite, torch, tosa

PAGE = Path(__file__).parents[2] / "docs/supported-operators.md"
FORMATS = {
    "[ONNX](models.md#onnx)": onnx.CONVERTERS,
    "[TFLite](models.md#tflite)": tflite.CONVERTERS,
    "[TensorFlow](models.md#tensorflow)": tensorflow.OPERATORS,
    "[Keras](models.md#keras)": keras.CONVERTERS,
    "[PyTorch](models.md#pytorch)": [name for name in torch.CONVERTERS if not name.startswith("__")],
    "[TOSA](models.md#tosa)": tosa.CONVERTERS,
}


def with_table(page):
    lists = {title: ", ".join(f"`{name}`" for name in sorted(names)) for title, names in FORMATS.items()}
    sections = "".join(f"## {title}\n\n{fill(text, 120)}\n\n" for title, text in lists.items())
    return re.sub(r"(?<=<!-- operators -->\n).*?(?=<!-- end -->)", sections, page, count=1, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
