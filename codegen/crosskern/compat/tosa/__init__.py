"""Runs generated code as the system under test of Arm's `tosa_verif_run_tests`."""

import threading
from collections.abc import Mapping, Sequence
from functools import cache

from crosskern.arrays import as_inputs, encode_array, read_array
from crosskern.boards.choice import open_place
from crosskern.compiler import compile_graph
from crosskern.errors import EnvironmentFailure, InputError, classify
from crosskern.importers import Model, convert, read_model, select
from crosskern.importers.tosa import InvalidGraph
from crosskern.ir.dtypes import Array
from crosskern.network import build_project, one_generated_target
from crosskern.options import RUNNING, only, parsed
from crosskern.runners.base import tensor_infos
from crosskern.runners.channel import retried
from crosskern.system.files import write_whole
from crosskern.targets import Target
from crosskern.verification.run_options import RunOptions, run_options

try:
    from tosa_tools.runner.tosa_test_runner import TosaTestRunner
except ImportError as error:
    raise EnvironmentFailure(f"{__name__} needs Arm's tools ({error}); run: pip install 'crosskern[tosa]'") from None

__all__ = ["TosaSUTRunner"]

_KEYS = ("target", "board", "boards", "timeout")
_GENERATING = threading.Lock()  # Arm's jobs are threads, and expressions are interned in one table


@cache
def _parse_arguments(*arguments: str) -> tuple[Target, RunOptions]:
    """Parses --sut-module-args. Each argument is KEY=VALUE, or a target's name."""
    given: dict[str, str] = {}
    for argument in arguments:
        key, value = argument.split("=", 1) if "=" in argument else ("target", argument)
        if key not in _KEYS or key in given:
            raise InputError(f"{__name__} takes one each of {', '.join(_KEYS)}, as KEY=VALUE; check --sut-module-args")
        given[key] = value
    options = run_options(**parsed(only(RUNNING, *_KEYS), given))
    return one_generated_target(given.get("target", "native"), options.board_choice), options


class TosaSUTRunner(TosaTestRunner):  # type: ignore[misc]
    def runTestGraph(self) -> tuple[int, str | None]:
        """Runs one test. Only an invalid graph is TOSA_ERROR, which is what a negative test expects."""
        test, folder, verdicts = self.testDesc, self.testDirPath, self.TosaGraphResult
        try:
            target, options = _parse_arguments(*self.runnerArgs)
            model = read_model(folder / test["tosa_file"])
            arrays = {n: read_array(folder / file) for n, file in zip(test["ifm_name"], test["ifm_file"], strict=True)}
            results = _run(model, arrays, test["ofm_name"], target, options)
            for file, result in zip(test["ofm_file"], results, strict=True):
                write_whole(folder / file, encode_array(result))
        except InvalidGraph as error:
            return verdicts.TOSA_ERROR, str(error)
        except Exception as error:
            fault = classify(error)
            return verdicts.OTHER_ERROR, f"{fault}\n{fault.log}".strip()
        return verdicts.TOSA_VALID, None


def _run(
    model: Model, arrays: Mapping[str, Array], outputs: Sequence[str], target: Target, options: RunOptions
) -> list[Array]:
    if missing := [name for name in model.inputs if name not in arrays]:
        raise InputError(f"the test has no file for the input {missing[0]!r}")
    with _GENERATING:
        graph = convert(select(model, outputs=outputs), {})
        project = compile_graph(graph, [target])
    inputs = as_inputs(tensor_infos(graph.inputs), [arrays[port.name] for port in graph.inputs])
    built = build_project(graph, project)

    def attempt() -> list[Array]:
        with built.start(options.timeout, open_place(options.board_choice)) as runner:
            return runner.run(*inputs)

    return retried(attempt)
