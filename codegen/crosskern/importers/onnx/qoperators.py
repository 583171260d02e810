"""The integer operators that ONNX Runtime's quantiser writes."""

from crosskern.importers.model import Converter

CONVERTERS: dict[str, Converter] = {}
