"""Object phrases, the slots they go into, and looking them up by instruction."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, Self

from objdream.core.config.schema import ROBOT_SLOTS, Strict
from objdream.core.errors import ObjDreamError

GRIPPER = "robot gripper"
MAX_PHRASE_CHARS = 200
PREPOSITIONS = "on|onto|in|into|inside|to|at|from|under|over|above|below|beside|behind|near|next to|between|against"
UNPARSED = "give the phrases"  # ends each message of the parser's about an instruction that it cannot read


class Phrase(Strict):
    text: str
    role: Literal["object", "robot"] = "object"


def canonical(text: str) -> str:
    """Without the differences of case, spacing and closing punctuation that change no meaning."""
    return " ".join(text.casefold().split()).strip(" .!")


def split_side(phrase: str) -> tuple[str, str]:
    """The side that tells look-alikes apart, if there is one, and the rest: "left cup" -> ("left", "cup")."""
    match = re.fullmatch(r"(left|right) (.+)|(.+) on the (left|right)", phrase)
    return (match[1] or match[4], match[2] or match[3]) if match else ("", phrase)


def gripper_phrases(count: int) -> list[str]:
    return [f"left {GRIPPER}", f"right {GRIPPER}"] if count == 2 else [GRIPPER] * count


def mention_order(phrases: Sequence[str], instruction: str) -> list[int]:
    """The order in which the instruction mentions `phrases`. Those it does not mention come last, as given.

    A place that opens the sentence counts as said last: "on the plate, put the cup" mentions the cup first.
    """
    text = unfronted(canonical(instruction))

    def position(index: int) -> int:
        words = canonical(phrases[index]).split()
        # "left red cup" is mentioned where "red cup" is, or failing that "cup".
        tails = (re.search(rf"\b{re.escape(' '.join(words[start:]))}", text) for start in range(len(words)))
        return next((match.start() for match in tails if match), len(text))

    return sorted(range(len(phrases)), key=position)


def unfronted(text: str) -> str:
    """Returns "put the cup on the plate" for "on the plate, put the cup", and any other sentence as it is."""
    match = re.fullmatch(rf"\s*((?:{PREPOSITIONS}) [^,]+), (.+?)[\s.!]*", text, re.IGNORECASE)
    return f"{match[2]} {match[1]}" if match else text


def follows_preposition(phrase: str, instruction: str) -> bool:
    """Returns whether the instruction names the phrase as a place, as in "onto the plate"."""
    pattern = rf"\b(?:{PREPOSITIONS}|of) (?:the |an? )?{re.escape(canonical(phrase))}\b"
    return bool(re.search(pattern, canonical(instruction)))


def slot_indices(objects: Sequence[Phrase], slots: int) -> list[int]:
    """The slot of each phrase: objects fill the first slots, and grippers the last two."""
    room = {"object": range(slots - ROBOT_SLOTS), "robot": range(slots - ROBOT_SLOTS, slots)}
    for role, places in room.items():
        texts = [phrase.text for phrase in objects if phrase.role == role]
        if len(texts) > len(places):
            fix = "name fewer" + (", or train with more encoder.slots" if role == "object" else "")
            raise ObjDreamError(f"{len(texts)} {role} phrases for {len(places)} slots ({', '.join(texts)}): {fix}")
    free = {role: iter(places) for role, places in room.items()}
    return [next(free[phrase.role]) for phrase in objects]


class PhraseBook(Strict):
    """The object phrases of each training instruction, and the robot's gripper count."""

    grippers: int
    entries: dict[str, list[list[str]]]
    """By canonical instruction: each list of phrases that it was given, commonest first."""

    @classmethod
    def collect(cls, episodes: Iterable[tuple[str, Sequence[Phrase]]]) -> Self:
        """From each episode's instruction and phrases."""
        seen: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        grippers = 0
        for instruction, objects in episodes:
            seen[canonical(instruction)][tuple(each.text for each in objects if each.role == "object")] += 1
            grippers = max(grippers, sum(each.role == "robot" for each in objects))
        entries = {text: [list(phrases) for phrases, _ in counts.most_common()] for text, counts in seen.items()}
        return cls(grippers=grippers, entries=entries)

    def commonest(self, instruction: str) -> list[str] | None:
        """Returns None if the instruction is neither a training one, nor one with other training phrases in it."""
        text = canonical(instruction)
        if text in self.entries:
            return list(self.entries[text][0])
        pattern, sentences = self._sentences
        return pattern.findall(text) if tuple(pattern.split(text)[::2]) in sentences else None

    @cached_property
    def _sentences(self) -> tuple[re.Pattern[str], set[tuple[str, ...]]]:
        """A pattern for the training phrases, and the words around them in each instruction that names just its own."""
        known = {canonical(phrase) for lists in self.entries.values() for phrases in lists for phrase in phrases}
        alternatives = "|".join(map(re.escape, sorted(known, key=len, reverse=True))) or "(?!)"
        pattern = re.compile(rf"\b({alternatives})\b")
        literal = [text for text, lists in self.entries.items() if lists == [pattern.findall(text)]]
        return pattern, {tuple(pattern.split(text)[::2]) for text in literal}

    def settled(self, instruction: str) -> list[str] | None:
        """Its commonest phrases. None if it is new, or took a left or right from the scene, which may now differ."""
        entries = self.entries.get(canonical(instruction), [])
        sides = {split_side(phrase)[0] for phrases in entries for phrase in phrases} - {""}
        return self.commonest(instruction) if sides <= set(re.findall(r"\w+", canonical(instruction))) else None

    def with_grippers(self, phrases: Sequence[str]) -> list[Phrase]:
        """The valid slots of an episode: they follow from the phrases and the robot, never from detection."""
        robots = [Phrase(text=text, role="robot") for text in gripper_phrases(self.grippers)]
        return [*(Phrase(text=text) for text in phrases), *robots]
