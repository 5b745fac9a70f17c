"""Reading a reworded instruction's phrases as those that the policy was trained on."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from objdream.core.phrases import PhraseBook, canonical, follows_preposition, mention_order
from objdream.encoder.absence import EVERYDAY_THINGS

LEAST_LIKENESS = 0.5  # the cosine between two names of one thing


class Vocabulary:
    """The object phrases of training, and the slots that each had."""

    def __init__(self, book: PhraseBook, embed: Callable[[str], Tensor] | None) -> None:
        self.book = book
        self.embed = embed
        self.slots: defaultdict[str, set[int]] = defaultdict(set)
        for lists in book.entries.values():
            for phrases in lists:
                for slot, phrase in enumerate(phrases):
                    self.slots[canonical(phrase)].add(slot)

    def trained_name(self, phrase: str) -> str:
        """Returns "red cube" for "red block", if training had no other red thing. Any other phrase stays as it is."""
        modifiers, _, noun = canonical(phrase).rpartition(" ")
        if self.embed is None or not modifiers or noun in EVERYDAY_THINGS or canonical(phrase) in self.slots:
            return phrase
        parts = [known.rpartition(" ") for known in self.slots]
        matches = ["".join(known) for known in parts if known[0] == modifiers]
        # A noun that training knows names that other kind of thing: a "red plate" is no red cube.
        if len(matches) != 1 or any(known[2] == noun for known in parts):
            return phrase
        return matches[0] if self.embed(phrase) @ self.embed(matches[0]) >= LEAST_LIKENESS else phrase

    def in_slot_order(self, phrases: Sequence[str], instruction: str) -> list[str]:
        """Returns the phrases in order of mention, unless training shows that each belongs in another slot.

        What the sentence names as a place never goes ahead of what it does not, since that would reverse its meaning.
        """
        ordered = [phrases[at] for at in mention_order(phrases, instruction)]
        slots = {phrase: self.slots.get(canonical(self.trained_name(phrase)), set()) for phrase in ordered}
        if any(len(own) != 1 for own in slots.values()):
            return ordered
        as_trained = sorted(ordered, key=lambda phrase: min(slots[phrase]))
        is_place = [follows_preposition(phrase, instruction) for phrase in as_trained]
        is_known = as_trained in self.book.entries.get(canonical(instruction), [])
        return as_trained if is_known or is_place == sorted(is_place) else ordered
