"""The operators that PT2E quantisation writes."""

from crosskern.importers.model import Converter

CONVERTERS: dict[str, Converter] = {}
