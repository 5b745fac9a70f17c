"""Gives each object an id, which stays the same when the object is renamed or its neighbours change.

Prompts with equal ids in different episodes stand for the same object.
"""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from objdream.annotate.prompts import Prompt, box_iou
from objdream.core.storage.migration import object_id
from objdream.core.storage.review import ObjectEdit


class ObjectIds:
    """A table of the ids that each phrase has stood for in a run."""

    def __init__(self, prompts: Iterable[Prompt], edits: Iterable[ObjectEdit] = ()) -> None:
        self.by_phrase: defaultdict[str, dict[str, None]] = defaultdict(dict)  # Each value is an ordered set.
        self.used: set[str] = set()
        for prompt in prompts:
            self.register(prompt.phrase, prompt.object_id)
        for edit in edits:
            self.register(edit.phrase, edit.object_id)

    def register(self, phrase: str, identity: str) -> None:
        if identity:
            self.by_phrase[phrase][identity] = None
            self.used.add(identity)

    def choose(self, phrase: str, taken: Container[str]) -> str:
        """Returns the phrase's first id that is not in `taken`, or else a new id."""
        new = (object_id(phrase, number) for number in itertools.count())
        known = (identity for identity in self.by_phrase[phrase] if identity not in taken)
        identity = next(itertools.chain(known, (identity for identity in new if identity not in self.used)))
        self.register(phrase, identity)
        return identity


def identify(
    prompts: Mapping[int, Sequence[Prompt]],
    earlier: Mapping[int, Sequence[Prompt]] | None = None,
    edits: Sequence[ObjectEdit] = (),
) -> dict[int, list[Prompt]]:
    """Returns the prompts of each episode with an id for every object.

    A prompt without an id takes the one that it had in the same episode of `earlier`. Failing that, it takes the id
    that its phrase has in other episodes or in the `edits` made in review.
    """
    earlier = earlier or {}
    ids = ObjectIds(itertools.chain(*earlier.values(), *prompts.values()), edits)
    known_phrases = set(ids.by_phrase)
    inherited = {index: _inherited_ids(prompts[index], earlier.get(index, ()), known_phrases) for index in prompts}
    for index, chosen in inherited.items():
        for n, identity in chosen.items():
            ids.register(prompts[index][n].phrase, identity)
    for index, chosen in inherited.items():
        for n, prompt in enumerate(prompts[index]):
            chosen[n] = chosen.get(n) or ids.choose(prompt.phrase, chosen.values())
    return {
        index: [prompt.model_copy(update={"object_id": chosen[n]}) for n, prompt in enumerate(prompts[index])]
        for index, chosen in inherited.items()
    }


def _inherited_ids(prompts: Sequence[Prompt], earlier: Sequence[Prompt], known_phrases: set[str]) -> dict[int, str]:
    """Returns the ids that one episode's prompts have or inherit from its `earlier` prompts, by position.

    Prompts that share a phrase are told apart by their boxes. A new phrase on an unchanged box is a renaming.
    """
    claims = [(-2.0, n, prompt.object_id) for n, prompt in enumerate(prompts) if prompt.object_id]
    for (n, new), old in itertools.product(enumerate(prompts), earlier):
        is_renamed = new.box and (new.box, new.frame) == (old.box, old.frame) and new.phrase not in known_phrases
        if new.phrase == old.phrase:
            claims.append((-box_iou(new.box, old.box), n, old.object_id))
        elif is_renamed:
            claims.append((1.0, n, old.object_id))
    chosen: dict[int, str] = {}
    for _, n, identity in sorted(claims, key=lambda claim: claim[0]):
        if n not in chosen and identity not in chosen.values():
            chosen[n] = identity
    return chosen
