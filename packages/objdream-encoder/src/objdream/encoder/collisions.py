"""Finds different texts that a tokenizer turns into the same tokens, so that a model cannot tell them apart."""

from collections.abc import Mapping, Sequence

from objdream.core.data.phrases import canonical


def find_collision(tokens: Mapping[str, Sequence[int]]) -> tuple[str, str] | None:
    """Returns two different texts that have the same token ids, or None. `tokens` maps each text to its ids.

    Texts count as the same if their canonical forms differ only in spaces.
    """
    text_by_ids: dict[tuple[int, ...], str] = {}
    for text, ids in tokens.items():
        first = text_by_ids.setdefault(tuple(ids), text)
        if _letters(first) != _letters(text):
            return first, text
    return None


def _letters(text: str) -> str:
    """Returns the canonical text without spaces, because "lift,turn" and "lift, turn" may rightly share their ids."""
    return canonical(text).replace(" ", "")
