"""Matching the object phrases of a reworded instruction to the phrases that the policy was trained on."""

from collections import defaultdict
from collections.abc import Sequence

from objdream.core.data.phrases import PhraseBook, canonical, follows_preposition, mention_order, split_side

LISTED_OBJECTS = 10  # how many known objects a message gives as examples
# Synonyms are listed because embeddings cannot find them: "green turtle" is nearer to "green cylinder" than
# "green can" is.
SYNONYMS = (
    {"cube", "block", "brick", "box"},
    {"ball", "sphere", "orb"},
    {"cylinder", "can", "tin", "tube"},
    {"plate", "dish", "saucer"},
    {"tray", "platter"},
    {"cup", "mug", "tumbler"},
    {"bottle", "flask"},
    {"bowl", "basin"},
    {"bin", "basket", "container"},
    {"cloth", "towel", "rag"},
    {"pen", "marker"},
    {"pot", "pan", "saucepan"},
)


class Vocabulary:
    """The object phrases that the policy was trained on, with the slots in which each phrase appeared."""

    def __init__(self, book: PhraseBook) -> None:
        self.book = book
        self.slots: defaultdict[str, set[int]] = defaultdict(set)
        for lists in book.entries.values():
            for phrases in lists:
                for slot, phrase in enumerate(phrases):
                    self.slots[canonical(phrase)].add(slot)
        self._by_noun: dict[str, list[str]] = {}
        for phrase in self.slots:
            self._by_noun.setdefault(phrase.rpartition(" ")[2], []).append(phrase)

    def trained_name(self, phrase: str) -> str:
        """Returns the training phrase that `phrase` stands for, such as "red cube" for "red block" or for "cube".

        `phrase` is returned unchanged unless exactly one training phrase matches.
        """
        modifiers, _, noun = canonical(phrase).rpartition(" ")
        # If training used this noun, it may mean another object than its synonyms do.
        synonyms = {other for group in SYNONYMS if noun in group for other in group}
        nouns = {noun} if noun in self._by_noun else synonyms
        matches = [known for other in nouns for known in self._by_noun.get(other, ())]
        exact = [known for known in matches if known.rpartition(" ")[0] == modifiers]
        if len(exact) == 1:
            return exact[0]
        is_abbreviated = not modifiers and matches == self._by_noun.get(noun) and len(matches) == 1
        return matches[0] if is_abbreviated and not split_side(matches[0])[0] else phrase

    def knows(self, phrase: str) -> bool:
        """Returns whether training had this object. Words before the noun may have been added or left out."""
        words = split_side(canonical(self.trained_name(phrase)))[1].split()
        for known in (split_side(known)[1].split() for known in self.slots):
            if words[-1:] == known[-1:] and ({*words} <= {*known} or {*known} <= {*words}):
                return True
        return False

    def explain_unknown(self, phrases: Sequence[str]) -> str | None:
        """Returns a message that names the first phrase which `knows` rejects, or None if there is no such phrase.

        An empty list also gets a message, if every training episode had an object.
        """
        examples = ", ".join(sorted(self.slots)[:LISTED_OBJECTS])
        if unknown := [phrase for phrase in phrases if not self.knows(phrase)]:
            return f"the policy was never trained on {unknown[0]!r}: it was trained on objects such as {examples}"
        if not phrases and all(all(lists) for lists in self.book.entries.values()):
            return f"the instruction names no object, but the policy was trained on objects such as {examples}"
        return None

    def in_slot_order(self, phrases: Sequence[str], instruction: str) -> list[str]:
        """Returns the phrases in the order that training always gave them, or else in their order of mention.

        A phrase that follows a preposition ("on the plate") is never moved ahead of one that does not, because that
        would reverse the meaning of the instruction.
        """
        ordered = [phrases[index] for index in mention_order(phrases, instruction)]
        slots = {phrase: self.slots.get(canonical(self.trained_name(phrase)), set()) for phrase in ordered}
        if any(len(indices) != 1 for indices in slots.values()):
            return ordered
        as_trained = sorted(ordered, key=lambda phrase: min(slots[phrase]))
        is_place = [follows_preposition(phrase, instruction) for phrase in as_trained]
        is_known = as_trained in self.book.entries.get(canonical(instruction), [])
        return as_trained if is_known or is_place == sorted(is_place) else ordered
