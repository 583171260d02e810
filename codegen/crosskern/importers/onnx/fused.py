"""The fused operators that ONNX Runtime's optimisers write."""

from crosskern.importers.model import Converter

CONVERTERS: dict[str, Converter] = {}
