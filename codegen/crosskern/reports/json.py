"""Results as JSON. docs/verify.md describes the format."""

import json
import math
from dataclasses import asdict
from typing import Any

from crosskern.verification.results import Result, Results
from crosskern.version import __version__

FORMAT_VERSION = 1


def json_report(results: Results) -> bytes:
    report = {
        "format_version": FORMAT_VERSION,
        "crosskern_version": __version__,
        "passed": results.passed,
        "exit_status": results.exit_status,
        "results": [_result(result) for result in results],
    }
    return f"{json.dumps(_strict(report), indent=1, allow_nan=False)}\n".encode()


def _result(result: Result) -> dict[str, Any]:
    outputs = [asdict(c) | {"passed": c.passed, "percent_incorrect": c.percent_incorrect} for c in result.outputs]
    return asdict(result) | {"outcome": result.outcome, "outputs": outputs}


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
