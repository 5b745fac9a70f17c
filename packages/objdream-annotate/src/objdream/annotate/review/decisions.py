"""Checks the decisions that the review page sends, saves them in the run's `review.json`, and undoes them."""

import secrets
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import NonNegativeInt, StringConstraints

from objdream.annotate.corrections import corrected
from objdream.annotate.identity import ObjectIds
from objdream.annotate.prompts import Prompt, box_fits
from objdream.annotate.review.snapshot import Snapshot
from objdream.core.config.schema import Strict
from objdream.core.data.phrases import MAX_PHRASE_CHARS, canonical, slot_indices
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.artifacts import read_header
from objdream.core.storage.quality import Box
from objdream.core.storage.review import ObjectEdit, PlacedBox, Review, TrackId
from objdream.core.storage.run import Run

MAX_UNDO = 1000  # This many decisions can be undone, over all tabs.


class Decision(Strict):
    """One decision that the user makes on the review page, about an episode or about one object in it.

    - "accept" trusts a track whatever its score, and "doubt" withdraws that.
    - "exclude" leaves an episode out of training, and "include" withdraws that.
    - "draw" adds `box` in `frame`, and "erase" removes that box, wherever it came from.
    - "absent" says that the object is never seen in the episode, and "present" withdraws that.
    - "add", "rename" and "remove" change the episode's objects, or those of every episode.
    """

    action: Literal[
        "accept", "doubt", "exclude", "include", "draw", "erase", "absent", "present", "add", "rename", "remove"
    ]
    episode: NonNegativeInt
    object_id: str = ""
    frame: NonNegativeInt = 0
    box: Box | None = None
    replaces: Box | None = None
    """The drawn box that the user saw in `frame`, which "draw" replaces."""
    masks: str = ""
    """The hash of the annotation that the user saw, which "accept" needs."""
    phrase: Annotated[str, StringConstraints(max_length=MAX_PHRASE_CHARS)] = ""
    role: Literal["object", "robot"] = "object"
    everywhere: bool = False


class Change(NamedTuple):
    """The entries that one decision adds to and removes from the lists of a `Review`, by the list's name."""

    added: dict[str, list[Any]]
    removed: dict[str, list[Any]]

    def applied_to(self, review: Review) -> Review:
        lists = {name: list(getattr(review, name)) for name in (*self.added, *self.removed)}
        for name, entries in self.removed.items():
            for entry in entries:  # The last of equal edits is the one that was made most recently.
                del lists[name][-1 - lists[name][::-1].index(entry)]
        for name, entries in self.added.items():
            lists[name] += entries
        return review.model_copy(update=lists)


class Decisions:
    """The editor of a run's `review.json`. Several editors may work on one run, each seeing the others' decisions."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._undoable: dict[str, Change] = {}

    def decide(self, decision: Decision) -> str | None:
        """Saves a decision, and returns the token with which to undo it, or None if it changes nothing."""
        with Review.locked(self.run.folder):
            snapshot = Snapshot(self.run.folder)
            change = self._change(decision, snapshot)
            if not any((*change.added.values(), *change.removed.values())):
                return None
            self._save(change, snapshot)
            token = secrets.token_hex(8)
            self._undoable[token] = Change(change.removed, change.added)
            if len(self._undoable) > MAX_UNDO:
                del self._undoable[next(iter(self._undoable))]
            return token

    def undo(self, token: str) -> None:
        """Takes back one decision, and keeps every decision that was made since."""
        with Review.locked(self.run.folder):
            snapshot = Snapshot(self.run.folder)
            review = snapshot.status.review
            change = self._undoable.get(token)
            if not (
                change
                and all(entry in getattr(review, name) for name in change.removed for entry in change.removed[name])
                and not any(entry in getattr(review, name) for name in change.added for entry in change.added[name])
            ):
                raise _outdated("this decision cannot be undone, because it has been changed since")
            self._save(change, snapshot)
            del self._undoable[token]

    def _save(self, change: Change, snapshot: Snapshot) -> None:
        review = change.applied_to(snapshot.status.review)
        if len({(box.episode, box.object_id, box.frame) for box in review.boxes}) < len(review.boxes):
            raise _outdated("another tab has drawn a box in this frame, so look at that box first")
        if review.edits != snapshot.status.review.edits:
            for index, prompts in corrected(snapshot.given, review).items():
                self._check_objects(index, prompts, snapshot.objects[index])
        review.save(self.run.folder)

    def _check_objects(self, index: int, prompts: list[Prompt], before: list[Prompt]) -> None:
        """Raises an error if an episode's objects could not be told apart or trained on."""
        counts = Counter(prompt.phrase for prompt in before)
        for phrase, count in Counter(prompt.phrase for prompt in prompts).items():
            if count > max(1, counts[phrase]):
                raise _invalid(f"episode {index} already has an object called {phrase!r}: choose another name")
        if "robot" in {prompt.role for prompt in before} - {prompt.role for prompt in prompts}:
            raise _invalid("the robot needs a gripper: if it is never in view, mark it as not in the episode")
        try:
            slot_indices([prompt.as_phrase() for prompt in prompts], self.run.config.encoder.slots)
        except ObjDreamError as error:
            raise _invalid(f"episode {index}: {error}") from None

    def _change(self, decision: Decision, snapshot: Snapshot) -> Change:
        review = snapshot.status.review
        episode = decision.episode
        if episode not in snapshot.objects:
            raise _outdated(f"the run has no episode {episode}")
        match decision.action:
            case "exclude" | "include":
                return _marking(review, "excluded", episode, decision.action == "exclude")
            case "add" | "rename" | "remove":
                return Change({"edits": [_edit(decision, snapshot)]}, {})
        prompt = snapshot.prompt(episode, decision.object_id)
        track = snapshot.track(episode, decision.object_id)
        match decision.action:
            case "accept":
                return _marking(review, "accepted", self._key_to_accept(decision, snapshot), True)
            case "doubt":
                return _marking(review, "accepted", track.key if track else "", False)
            case "draw":
                return self._drawing(decision, review)
            case "erase":
                return _erasing(decision, snapshot.boxes(episode, prompt))
        mark = TrackId(episode=episode, object_id=decision.object_id)
        return _marking(review, "absent", mark, decision.action == "absent")

    def _key_to_accept(self, decision: Decision, snapshot: Snapshot) -> str:
        """Returns the key of the track, provided that it has masks and that those are the masks which the user saw."""
        path = annotation_path(self.run.folder, decision.episode)
        quality = snapshot.status.quality
        if not (decision.masks == read_header(path).hash and quality.describes(decision.episode, decision.masks)):
            raise _outdated("this episode has been tracked again, so look at its new masks before you accept them")
        track = snapshot.track(decision.episode, decision.object_id)
        if track is None or snapshot.status.is_outdated(decision.episode, track):
            raise _outdated("this track has been corrected, so track again and look at its new masks")
        if not Annotation.load(path).visible[:, quality.episodes[decision.episode].index(track)].any():
            raise _invalid("this track has no masks to accept: draw a box, or mark the object as not in the episode")
        return track.key

    def _drawing(self, decision: Decision, review: Review) -> Change:
        annotation = Annotation.load(annotation_path(self.run.folder, decision.episode))
        if not (decision.box and box_fits(decision.box, annotation.size) and decision.frame < len(annotation.labelled)):
            raise _invalid("a box must lie within a frame of the episode, and be more than one pixel wide and high")
        box = _placed(decision)
        replaced = [box.model_copy(update={"box": decision.replaces})]
        marks = [TrackId(episode=decision.episode, object_id=decision.object_id)]
        if (
            marks[0] in review.absent
        ):  # The boxes of an absent object are not shown, so the user could not see this one.
            replaced = [old for old in review.boxes if old.model_copy(update={"box": box.box}) == box]
        removed: dict[str, list[Any]] = {
            "boxes": [old for old in replaced if old in review.boxes],
            "absent": [mark for mark in marks if mark in review.absent],
        }
        return Change({"boxes": [box]}, removed)


def _marking(review: Review, name: str, entry: object, is_marked: bool) -> Change:
    """Returns the change that puts `entry` into the review's list `name`, or takes it out."""
    entries = {name: [entry] if (entry in getattr(review, name)) != is_marked else []}
    return Change(entries, {}) if is_marked else Change({}, entries)


def _placed(decision: Decision) -> PlacedBox:
    return PlacedBox(**decision.model_dump(include=set(PlacedBox.model_fields)))


def _erasing(decision: Decision, boxes: list[dict[str, Any]]) -> Change:
    for box in boxes:
        if (box["frame"], box["box"]) == (decision.frame, decision.box):
            entries = [_placed(decision)]
            return Change({}, {"boxes": entries}) if box["origin"] == "drawn" else Change({"discarded": entries}, {})
    raise _outdated("this box has already been removed or replaced")


def _edit(decision: Decision, snapshot: Snapshot) -> ObjectEdit:
    phrase = canonical(decision.phrase)
    if decision.action != "remove" and not 0 < len(phrase) <= MAX_PHRASE_CHARS:
        raise _invalid(f"an object needs a name of at most {MAX_PHRASE_CHARS} characters")
    if decision.action == "add":
        identity = _id_to_add(phrase, decision, snapshot)
        role = decision.role
    else:
        prompt = snapshot.prompt(decision.episode, decision.object_id)
        identity = prompt.object_id
        role = prompt.role
        phrase = phrase or prompt.phrase
    if role == "robot" and not decision.everywhere:
        raise _invalid("the robot has the same grippers in every episode, so change a gripper in all episodes")
    fields = {"change": decision.action, "episode": None if decision.everywhere else decision.episode}
    return ObjectEdit.model_validate(fields | {"object_id": identity, "phrase": phrase, "role": role})


def _id_to_add(phrase: str, decision: Decision, snapshot: Snapshot) -> str:
    """Returns the id of the object that has this phrase elsewhere or had it when it was removed, or else a new id."""
    episodes = list(snapshot.objects.values()) if decision.everywhere else [snapshot.objects[decision.episode]]
    if all(any(prompt.phrase == phrase for prompt in prompts) for prompts in episodes):
        raise _invalid(f"there is already an object called {phrase!r}: choose another name")
    present = [prompt for prompts in snapshot.objects.values() for prompt in prompts]
    given = [prompt for prompts in snapshot.given.values() for prompt in prompts]
    edits = snapshot.status.review.edits
    namesakes = {prompt.object_id for prompt in present if prompt.phrase == phrase}
    others = {prompt.object_id for prompt in present} - namesakes
    others |= {prompt.object_id for prompt in snapshot.objects[decision.episode] if prompt.phrase != phrase}
    others |= {prompt.object_id for prompt in given if prompt.role != decision.role}
    others |= {edit.object_id for edit in edits if edit.role != decision.role}
    return ObjectIds([*present, *given], edits).choose(phrase, others)


def _invalid(message: str) -> ObjDreamError:
    return ObjDreamError(message, ErrorCode.INVALID_REQUEST)


def _outdated(message: str) -> ObjDreamError:
    return ObjDreamError(message, ErrorCode.OUT_OF_DATE)
