"""Finding texts that differ for their reader, but not for a model."""

from collections.abc import Mapping, Sequence

from objdream.core.data.phrases import canonical


def find_collision(tokens: Mapping[str, Sequence[int]]) -> tuple[str, str] | None:
    """Returns two texts that have the same tokens and other words, if there are such."""
    first_with: dict[tuple[int, ...], str] = {}
    for text, ids in tokens.items():
        first = first_with.setdefault(tuple(ids), text)
        if _letters(first) != _letters(text):
            return first, text
    return None


def _letters(text: str) -> str:
    """Leaves out the spaces, since "lift,turn" and "lift, turn" may well have the same tokens."""
    return canonical(text).replace(" ", "")
