"""Reads the files of templates/, and renders those in templates/project."""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from crosskern.emit import literals
from crosskern.ir.dtypes import FLOAT32, describe
from crosskern.ir.sizes import bounds


def read_template(path: str) -> bytes:
    return (files("crosskern.templates") / path).read_bytes()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: read_template(f"project/{name}.jinja").decode()),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        c_string=literals.string,
        cmake_string=literals.cmake_string,
        cmake_shell=literals.cmake_shell,
        make_shell=literals.make_shell,
        c_float=lambda value: literals.number(np.asarray(value, FLOAT32)),
        bounds=bounds,
        described=lambda tensor: describe(tensor.dtype, tensor.shape),
    )
    return environment


def render(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(values).encode()
