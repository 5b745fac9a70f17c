"""The one error type for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class ObjDreamError(ValueError):
    """Its message is one line that names the cause and the fix."""


class WriteError(ObjDreamError):
    """A result could not be stored, which says nothing against what it was made from."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest choice, or else all of them."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
