"""The error type for mistakes that a user can mend, and the codes by which a program tells them apart."""

import difflib
from collections.abc import Iterable
from enum import StrEnum


class ErrorCode(StrEnum):
    """The kind of an error. A code keeps its meaning from release to release, and a message may be reworded."""

    INVALID_INPUT = "invalid_input"
    INVALID_SETTING = "invalid_setting"
    INVALID_DATASET = "invalid_dataset"
    INVALID_OBSERVATION = "invalid_observation"
    INVALID_INSTRUCTION = "invalid_instruction"
    INVALID_REQUEST = "invalid_request"
    NOT_FOUND = "not_found"
    NOT_INSTALLED = "not_installed"
    NOT_TRAINED = "not_trained"
    OUT_OF_DATE = "out_of_date"
    DAMAGED_FILE = "damaged_file"
    WRITE_FAILED = "write_failed"
    OUT_OF_RESOURCES = "out_of_resources"
    BUSY = "busy"
    INTERRUPTED = "interrupted"
    NOT_FINITE = "not_finite"
    SIMULATOR_FAILED = "simulator_failed"


class ObjDreamError(ValueError):
    """An error that a user can mend. Its message is one line that names the cause and the fix."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INVALID_INPUT) -> None:
        super().__init__(message)
        self.code = code


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the closest choice, or else all the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error message, to quote it in ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
