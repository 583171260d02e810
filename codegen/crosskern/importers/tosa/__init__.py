from pathlib import Path

from crosskern.importers.model import Converter, Model

CONVERTERS: dict[str, Converter] = {}


def read(path: Path) -> Model | None:
    return None
