"""Object phrases such as "red cup": their normalisation, their order, their slots and their lookup by instruction."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, Self

from objdream.core.config.schema import ROBOT_SLOTS, Strict
from objdream.core.errors import ObjDreamError

GRIPPER = "robot gripper"
MAX_PHRASE_CHARS = 200
TWO_ARM_ACTION_WIDTH = 12  # A robot with fewer action dimensions is assumed to have one gripper.
PREPOSITIONS = "on|onto|in|into|inside|to|at|from|under|over|above|below|beside|behind|near|next to|between|against"


class Phrase(Strict):
    """The text that names one object, or one of the robot's grippers, in a scene."""

    text: str
    role: Literal["object", "robot"] = "object"


def canonical(text: str) -> str:
    """Normalises text for comparison: lower case, single spaces, and no "." or "!" at either end."""
    return " ".join(text.casefold().split()).strip(" .!")


def split_side(phrase: str) -> tuple[str, str]:
    """Splits a phrase into its side and the rest. "left cup" gives ("left", "cup"), and "cup" gives ("", "cup")."""
    match = re.fullmatch(r"(left|right) (.+)|(.+) on the (left|right)", phrase)
    return (match[1] or match[4], match[2] or match[3]) if match else ("", phrase)


def gripper_count(action_width: int) -> int:
    """Returns how many grippers a robot is assumed to have, where nothing but the width of its actions is known."""
    return 2 if action_width >= TWO_ARM_ACTION_WIDTH else 1


def gripper_phrases(count: int) -> list[str]:
    """Returns the phrases that name the grippers of a robot that has `count` of them."""
    return [f"left {GRIPPER}", f"right {GRIPPER}"] if count == 2 else [GRIPPER] * count


def mention_order(phrases: Sequence[str], instruction: str) -> list[int]:
    """Returns the indices of `phrases` in the order in which the instruction mentions them.

    Phrases that are not mentioned come last, in their given order. A place that opens the sentence counts as mentioned
    last, so "on the plate, put the cup" mentions the cup first.
    """
    text = move_place_to_end(canonical(instruction))

    def position(index: int) -> int:
        words = canonical(phrases[index]).split()
        # "left red cup" is mentioned where "red cup" is, or else where "cup" is.
        tails = (re.search(rf"\b{re.escape(' '.join(words[start:]))}", text) for start in range(len(words)))
        return next((match.start() for match in tails if match), len(text))

    return sorted(range(len(phrases)), key=position)


def move_place_to_end(text: str) -> str:
    """Moves an opening place to the end: "on the plate, put the cup" becomes "put the cup on the plate".

    Any other sentence is returned unchanged.
    """
    match = re.fullmatch(rf"\s*((?:{PREPOSITIONS}) [^,]+), (.+?)[\s.!]*", text, re.IGNORECASE)
    return f"{match[2]} {match[1]}" if match else text


def follows_preposition(phrase: str, instruction: str) -> bool:
    """Returns whether the instruction names the phrase as a place, as in "onto the plate"."""
    pattern = rf"\b(?:{PREPOSITIONS}|of) (?:the |an? )?{re.escape(canonical(phrase))}\b"
    return bool(re.search(pattern, canonical(instruction)))


def slot_indices(objects: Sequence[Phrase], slots: int) -> list[int]:
    """Returns the slot of each phrase. Objects fill the first slots, and grippers fill the last two.

    `slots` is the total number of slots.
    """
    slots_by_role = {"object": range(slots - ROBOT_SLOTS), "robot": range(slots - ROBOT_SLOTS, slots)}
    for role, available in slots_by_role.items():
        texts = [phrase.text for phrase in objects if phrase.role == role]
        if len(texts) > len(available):
            fix = "name fewer phrases" + (", or train with a larger encoder.slots" if role == "object" else "")
            raise ObjDreamError(
                f"there are {len(texts)} {role} phrases for {len(available)} slots, which is too many "
                f"({', '.join(texts)}): {fix}"
            )
    free = {role: iter(available) for role, available in slots_by_role.items()}
    return [next(free[phrase.role]) for phrase in objects]


class PhraseBook(Strict):
    """A table of the object phrases of each training instruction, with the number of the robot's grippers."""

    grippers: int
    entries: dict[str, list[list[str]]]
    """Maps each canonical instruction to the lists of phrases that its episodes have, most common first."""

    @classmethod
    def collect(cls, episodes: Iterable[tuple[str, Sequence[Phrase]]]) -> Self:
        """Builds the table from each episode's instruction and phrases."""
        phrase_counts: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        grippers = 0
        for instruction, objects in episodes:
            phrase_counts[canonical(instruction)][
                tuple(phrase.text for phrase in objects if phrase.role == "object")
            ] += 1
            grippers = max(grippers, sum(phrase.role == "robot" for phrase in objects))
        entries = {
            text: [list(phrases) for phrases, _ in counts.most_common()] for text, counts in phrase_counts.items()
        }
        return cls(grippers=grippers, entries=entries)

    def most_common_phrases(self, instruction: str) -> list[str] | None:
        """Returns the object phrases that most training episodes with this instruction have.

        A new instruction is also understood if it is a training instruction with other training phrases filled in.
        After training on "lift the cup" and "push the box", "lift the box" gives ["box"]. Any other gives None.
        """
        text = canonical(instruction)
        if text in self.entries:
            return list(self.entries[text][0])
        pattern, sentences = self._sentences
        return pattern.findall(text) if tuple(pattern.split(text)[::2]) in sentences else None

    @cached_property
    def _sentences(self) -> tuple[re.Pattern[str], set[tuple[str, ...]]]:
        """A pattern that matches any training phrase, and the templates of the training instructions.

        A template is the text around the phrases. An instruction gives one only if the pattern finds exactly that
        instruction's phrases in it.
        """
        known = {canonical(phrase) for lists in self.entries.values() for phrases in lists for phrase in phrases}
        alternatives = "|".join(map(re.escape, sorted(known, key=len, reverse=True))) or "(?!)"
        pattern = re.compile(rf"\b({alternatives})\b")
        literal = [text for text, lists in self.entries.items() if lists == [pattern.findall(text)]]
        return pattern, {tuple(pattern.split(text)[::2]) for text in literal}

    def unambiguous_phrases(self, instruction: str) -> list[str] | None:
        """Returns the result of `most_common_phrases`, or None if the phrases depend on the scene.

        They depend on the scene if any training phrase of this instruction has a "left" or "right" that the
        instruction lacks.
        """
        entries = self.entries.get(canonical(instruction), [])
        sides = {split_side(phrase)[0] for phrases in entries for phrase in phrases} - {""}
        return (
            self.most_common_phrases(instruction) if sides <= set(re.findall(r"\w+", canonical(instruction))) else None
        )

    def with_grippers(self, phrases: Sequence[str]) -> list[Phrase]:
        """Returns the phrases of an episode's valid slots: the given objects, followed by the robot's grippers.

        Which slots are valid never depends on what a detector finds.
        """
        robots = [Phrase(text=text, role="robot") for text in gripper_phrases(self.grippers)]
        return [*(Phrase(text=text) for text in phrases), *robots]
