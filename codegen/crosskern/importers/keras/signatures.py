"""Lets one converter add settings to another."""

import inspect
from collections.abc import Callable
from typing import Any

from crosskern.importers.model import Converter


def with_settings_of(body: Callable[..., Any]) -> Callable[[Converter], Converter]:
    """Decorates a converter that passes its `**` settings on to `body`, so that its signature names them all."""

    def decorate(converter: Converter) -> Converter:
        inner = [p for p in inspect.signature(body).parameters.values() if p.kind == p.KEYWORD_ONLY]
        own = [p for p in inspect.signature(converter).parameters.values() if p.kind != p.VAR_KEYWORD]
        converter.__signature__ = inspect.Signature([*own, *inner])  # type: ignore[attr-defined]
        return converter

    return decorate
