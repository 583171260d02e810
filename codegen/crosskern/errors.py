"""The errors that crosskern reports. Callers tell them apart by class, never by the words of the message."""

import traceback
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

# Where the user gives options: the command line, suite.toml, or a call of crosskern.compile.
Interface: TypeAlias = Literal["command", "suite", "python"]
Stage: TypeAlias = Literal["import", "generate", "build", "deploy", "run", "compare"]  # at which a case can end


class CrosskernError(Exception):
    """An error with a message for the user. `log` holds the output of the tool that failed, if one did."""

    exit_status = 3  # for an error that blames neither the generated code nor the input

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class GeneratedCodeError(CrosskernError):
    """Generated code crashed, hung, or did not compile on a working toolchain."""

    exit_status = 1


class InputError(CrosskernError):
    """A model, suite, array or argument cannot be used."""

    exit_status = 2


class NotSupported(InputError):
    """A layer has an attribute, a value or a type that crosskern lacks, whatever the sizes of its operands."""


class TooLarge(InputError):
    """A model does not fit the flash or the RAM of a microcontroller."""


class Cause(NamedTuple):
    """One reason for a refusal, without the names and sizes that change when a model is cut down."""

    operator: str
    kind: Literal["operator", "setting", "not constant", "operands"]  # what is wrong with it


class Refusal(InputError):
    """A model was read, but cannot be converted. The message lists every reason that could be found.

    `causes` is empty if only the inputs are at fault, as when a dynamic shape has not been pinned.
    """

    def __init__(
        self, message: str, causes: Iterable[Cause] = (), wordings: Mapping[Interface, str] | None = None
    ) -> None:
        super().__init__(message)
        self.causes = frozenset(causes)
        self.wordings = dict(wordings or {})

    def reword(self, interface: Interface) -> None:
        """Makes the message give its advice in the syntax of that interface."""
        self.args = (self.wordings.get(interface, str(self)),)


class RejectedInput(InputError):
    """A run ended at a layer whose operands the model's format calls an error, such as an index out of range."""


class EnvironmentFailure(CrosskernError):
    """A toolchain, an emulator, the disk or a board failed."""

    exit_status = 3


class InternalError(EnvironmentFailure):
    """crosskern itself raised an exception that nothing expected. `log` holds the traceback."""


class BoardFailure(EnvironmentFailure):
    """A board could not be reached, held or prepared."""


class ConnectionLost(BoardFailure):
    """The connection broke, so the work is worth trying again."""


def classify(error: Exception) -> CrosskernError:
    """Wraps any exception in one of these classes. A bug in crosskern never gets status 1, which blames the numbers."""
    if isinstance(error, CrosskernError):
        return error
    if isinstance(error, OSError | MemoryError):
        return EnvironmentFailure(str(error) or "out of memory")
    log = "".join(traceback.format_exception(error))
    return InternalError(f"crosskern itself failed with {error!r}; please report it", log)
