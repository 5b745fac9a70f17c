"""Finding the known objects in a reworded instruction, so that the robot need not wait for the parser.

An instruction is settled only if every word of it is accounted for. A word that might name or single out another
object, such as "banana" or "left", leaves the instruction to the parser.
"""

import re

from objdream.core.data.phrases import PREPOSITIONS, canonical, split_side
from objdream.vla.inference.vocabulary import Vocabulary

MAX_CHARS = 500  # A longer instruction is not matched, because a server matches on its event loop.
LONGEST_PHRASE = 8  # in words
OBJECT = "<object>"  # stands for an object's phrase among an instruction's words
DETERMINERS = "the|a|an|that|this|it|them"
COMMON_VERBS = (
    "put|place|move|pick|grab|grasp|take|lift|set|drop|bring|carry|push|pull|stack|open|close|go|goes|belongs"
)
CLAUSE_OPENERS = r"and|then|now|first|please|kindly|you|robot|[,;:.!?]"
OTHER_WORDS = "up|down|out|off|of|with|for|me|can|could|would|will|should|carefully|gently|slowly"
PART_OF = "(?:top|middle|centre|center|front) of"
# Any other verb is recognised as the word that opens a clause and takes an object.
_VERB = re.compile(rf"(^|(?<!\S)(?:{CLAUSE_OPENERS}) )\w+(?= (?:up |down )?(?:{DETERMINERS}) )")
_HARMLESS = "|".join([OBJECT, PART_OF, DETERMINERS, COMMON_VERBS, CLAUSE_OPENERS, PREPOSITIONS, OTHER_WORDS])
_SETTLED = re.compile(rf"(?>(?:{_HARMLESS}) )+")


class RewordingMatcher:
    """The matcher of new instructions to the objects that a policy was trained on."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        book = vocabulary.book
        # Training told these objects from their look-alikes by their place in the scene, which needs the first frame.
        self.needs_scene = {
            split_side(phrase)[1]
            for instruction, lists in book.entries.items()
            if book.unambiguous_phrases(instruction) is None
            for phrases in lists
            for phrase in phrases
            if split_side(phrase)[0]
        }
        self.unmentioned: dict[frozenset[str], set[tuple[str, ...]]] = {}
        """For each set of objects that a training instruction mentions, the other objects that its episodes had."""
        for instruction, lists in book.entries.items():
            names = frozenset(map(vocabulary.trained_name, self._find_mentions(instruction)[0]))
            others = tuple(phrase for phrase in lists[0] if canonical(phrase) not in names)
            self.unmentioned.setdefault(names, set()).add(others)

    def __call__(self, instruction: str) -> list[str] | None:
        """Returns the instruction's object phrases in slot order, or None if only the parser can tell."""
        if len(instruction) > MAX_CHARS:
            return None
        mentions, skeleton = self._find_mentions(instruction)
        names = [self.vocabulary.trained_name(phrase) for phrase in mentions]
        is_distinct = len(set(names)) == len(mentions)  # "the block" and "the cube" may be two objects
        is_settled = _SETTLED.fullmatch(_VERB.sub(r"\1put", skeleton))
        if not (mentions and is_distinct and is_settled) or self.needs_scene.intersection(names):
            return None
        others = self.unmentioned.get(frozenset(names), {()})
        if len(others) > 1 or any(split_side(phrase)[1] in self.needs_scene for phrase in min(others)):
            return None
        return self.vocabulary.in_slot_order([*mentions, *min(others)], instruction)

    def _find_mentions(self, instruction: str) -> tuple[list[str], str]:
        """Returns the known objects as the instruction spells them, and its words with `OBJECT` in their place.

        Each word is followed by a space. An object that is mentioned again is listed once.
        """
        words = re.findall(r"\w+(?:['-]\w+)*|\S", canonical(instruction))
        mentions = []
        skeleton = ""
        while words:
            spans = (words[:length] for length in range(min(LONGEST_PHRASE, len(words)), 0, -1))
            span = next((span for span in spans if self._is_known(span, words)), None)
            if span:
                mentions.append(" ".join(span))
            skeleton += f"{OBJECT if span else words[0]} "
            words = words[len(span) if span else 1 :]
        is_compound = f"{OBJECT} {OBJECT}" in skeleton  # "the cup holder" is neither the cup nor the holder
        return list(dict.fromkeys(mentions)), "" if is_compound else skeleton

    def _is_known(self, span: list[str], words: list[str]) -> bool:
        """Returns whether `span`, with which `words` begin, names an object of the training data."""
        is_question = words[:2] == ["can", "you"]
        return not is_question and self.vocabulary.trained_name(" ".join(span)) in self.vocabulary.slots
