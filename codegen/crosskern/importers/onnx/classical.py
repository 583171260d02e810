"""The classical models of `ai.onnx.ml`."""

from crosskern.importers.model import Converter

CONVERTERS: dict[str, Converter] = {}
