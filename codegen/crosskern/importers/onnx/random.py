"""ONNX's random operators."""

from crosskern.importers.model import Converter

CONVERTERS: dict[str, Converter] = {}
