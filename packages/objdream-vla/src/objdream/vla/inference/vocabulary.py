"""Reading a reworded instruction's phrases as those that the policy was trained on."""

from collections import defaultdict
from collections.abc import Sequence

from objdream.core.data.phrases import PhraseBook, canonical, follows_preposition, mention_order, split_side

# These are listed, since phrase embeddings put a "green turtle" nearer to a "green cylinder" than a "green can".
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
    """The object phrases of training, and the slots that each had."""

    def __init__(self, book: PhraseBook) -> None:
        self.book = book
        self.slots: defaultdict[str, set[int]] = defaultdict(set)
        for lists in book.entries.values():
            for phrases in lists:
                for slot, phrase in enumerate(phrases):
                    self.slots[canonical(phrase)].add(slot)

    def trained_name(self, phrase: str) -> str:
        """Returns "red cube" for "red block", if that is the one training phrase which it is a synonym of."""
        modifiers, _, noun = canonical(phrase).rpartition(" ")
        known_nouns = {known.rpartition(" ")[2] for known in self.slots}
        if noun in known_nouns:  # training tells that kind of thing from its synonyms
            return phrase
        names = {f"{modifiers} {other}".strip() for group in SYNONYMS if noun in group for other in group}
        matches = names & self.slots.keys()
        return matches.pop() if len(matches) == 1 else phrase

    def knows(self, phrase: str) -> bool:
        """Returns whether training had this object, under these words, or with some more or fewer before its noun."""
        words = split_side(canonical(self.trained_name(phrase)))[1].split()
        for known in (split_side(known)[1].split() for known in self.slots):
            if words[-1:] == known[-1:] and ({*words} <= {*known} or {*known} <= {*words}):
                return True
        return False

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
