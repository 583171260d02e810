"""Writes the catalogue of CANN's operators into the manual, and a row for each into the examples."""

import csv
import importlib
import inspect
import io
import re
from collections import defaultdict
from pathlib import Path
from textwrap import fill

import numpy as np

from crosskern.optables import cann, catalogue
from tests.support.catalogue import cells_of

ROOT = Path(__file__).parents[2]
PAGE, TABLE = ROOT / "docs/cann-operators.md", ROOT / "examples/operators/cann.csv"


def examples():
    """The examples of each operator, from the tests of its family."""
    found = defaultdict(list)
    for path in sorted((ROOT / "tests/optables/catalogue").glob("test_*.py")):
        for case in getattr(importlib.import_module(f"tests.optables.catalogue.{path.stem}"), "EXAMPLES", ()):
            found[case.operator].append(case)
    return found


def with_list(page):
    eager = {name for name, cases in examples().items() if not any(case.traces for case in cases)}
    total = len(catalogue.operators())
    text = f"There are {total}, and {total - len(eager)} of them can be generated.\n\n"
    for family, names in sorted(catalogue.families().items()):
        description = inspect.getdoc(importlib.import_module(f"{catalogue.__name__}.{family}")).partition("\n")[0]
        listed = ", ".join(f"`{name}`†" if name in eager else f"`{name}`" for name in sorted(names))
        text += f"**{description}**\n{fill(listed, 120)}\n\n"
    return re.sub(r"(?<=<!-- operators -->\n).*?(?=<!-- end -->)", lambda _: text, page, count=1, flags=re.DOTALL)


def _row(case):
    """The example as a row. Its floats are drawn anew from their ranges, and its other values are kept."""
    names, values, ranges = [p.name for p in cann.find(case.operator).inputs], {}, []
    for name, x in zip(names, case.inputs, strict=False):
        if x is not None and not isinstance(x, list) and (np.asarray(x).dtype.kind in "biu" or np.size(x) == 1):
            values[name] = np.asarray(x).tolist()
    for x in case.inputs:
        ranges.append(tuple(map(_range, x)) if isinstance(x, list) else _range(x))
    cells = cells_of(case) | {"testcase_name": case.operator, "attributes": values | case.attributes}
    return cells | {"input_data_ranges": tuple(ranges), "absolute_precision": 1e-5}


def _range(x):
    values = np.real(np.asarray(0 if x is None else x).astype(complex))
    values = values[np.isfinite(values)]
    return tuple(float(f"{end:.2g}") for end in (values.min(), values.max())) if x is not None and values.size else None


def _plainest(cases):
    """The first that can be generated, and has no narrow float."""

    def is_narrow(case):
        return bool(re.search("float16|float8|float4|int4", f"{cells_of(case)}"))

    return min(cases, key=lambda case: (not case.traces, is_narrow(case)))


def table():
    rows = [_row(_plainest(cases)) for _, cases in sorted(examples().items())]
    writer = csv.DictWriter(
        file := io.StringIO(), [*dict.fromkeys(x for row in rows for x in row)], lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({column: re.sub(r"(?<=[,:]) ", "", f"{x}") for column, x in row.items()} for row in rows)
    return file.getvalue()


if __name__ == "__main__":
    PAGE.write_text(with_list(PAGE.read_text()))
    TABLE.write_text(table())
