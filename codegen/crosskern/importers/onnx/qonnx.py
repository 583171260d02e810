"""QONNX's quantisers, which Brevitas exports."""

from crosskern.importers.model import Converter

CONVERTERS: dict[str, Converter] = {}
