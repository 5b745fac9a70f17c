"""Reads a run's objects, scores and decisions, and lists its tracks for the review page."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from objdream.annotate.box_reasons import BOX_REASONS
from objdream.annotate.corrections import corrected
from objdream.annotate.prompts import Prompt
from objdream.annotate.reasons import NO_MASKS, REASONS, UNCHECKED
from objdream.annotate.sources import PROMPTS_FILE, read_prompts
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.annotation_status import FLAG_SCORE, AnnotationStatus
from objdream.core.storage.quality import AppliedBox, Quality, TrackQuality
from objdream.core.storage.review import Review
from objdream.core.utils.files import digest

State = Literal["pending", "absent", "no box", "accepted", "flagged", "unchecked", "good"]


def revision(folder: Path, *names: str) -> str:
    """Returns a hash that changes when one of the named files is rewritten. By default these are a snapshot's files."""
    paths = [folder / name for name in names or (PROMPTS_FILE, Quality.FILE, Review.FILE)]
    stats = [path.stat() for path in paths if path.exists()]
    return digest([(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats])


class Snapshot:
    """The state of a run's annotation at one moment.

    Attributes:
        given: Each episode's prompts without the corrections made in review, by episode index.
        objects: Each episode's prompts with those corrections, including the ones that have not been tracked yet.
    """

    def __init__(self, folder: Path) -> None:
        self.revision = revision(folder)  # It is taken first, so that a change during reading is noticed later.
        self.status = AnnotationStatus(folder)
        if not (self.status.quality.episodes and (folder / PROMPTS_FILE).exists()):
            raise ObjDreamError(
                f"the tracks in {folder} have not been scored: run `objdream annotate --run {folder}` first",
                ErrorCode.NOT_FOUND,
            )
        stored = read_prompts(folder).episodes
        self.given = {index: stored[index] for index in stored if index in self.status.quality.episodes}
        self.objects = corrected(self.given, self.status.review)

    def prompt(self, episode: int, object_id: str) -> Prompt:
        for prompt in self.objects.get(episode, ()):
            if prompt.object_id == object_id:
                return prompt
        raise ObjDreamError(f"episode {episode} does not have this object any more", ErrorCode.OUT_OF_DATE)

    def track(self, episode: int, object_id: str) -> TrackQuality | None:
        """Returns the score of an object's track, or None if the object was added since the last annotation."""
        return next((track for track in self.status.quality.episodes[episode] if track.object_id == object_id), None)

    def boxes(self, episode: int, prompt: Prompt) -> list[dict[str, Any]]:
        """Returns an object's boxes in frame order, as JSON values. `applied` says whether the masks come from one."""
        track = self.track(episode, prompt.object_id)
        applied = track.boxes if track else []
        if applied is None:  # An older format did not record them, but had no other source of boxes than the prompt.
            applied = [prompt.as_applied()] if prompt.box else []
        drawn = self.status.corrections.drawn(episode, prompt.object_id)
        boxes = [AppliedBox(frame=box.frame, box=box.box, origin="drawn") for box in drawn]
        if (episode, prompt.object_id) not in self.status.corrections.absent:
            first = [box for box in applied if box.origin != "drawn"] or ([prompt.as_applied()] if prompt.box else [])
            boxes[:0] = [
                box
                for box in first
                if self.status.stands(episode, prompt.object_id, box) and not (drawn and drawn[0].frame <= box.frame)
            ]
        return [box.model_dump() | {"applied": box in applied} for box in boxes]

    def state(self, episode: int, prompt: Prompt) -> State:
        track = self.track(episode, prompt.object_id)
        if track is None:
            return "pending" if prompt.origin or self.boxes(episode, prompt) else "no box"
        if self.status.is_outdated(episode, track):
            return "pending"
        if track.is_absent:
            return "absent"
        if "not found" in track.reasons:
            return "no box"
        if track.key in self.status.accepted:
            return "accepted"
        if track.score < FLAG_SCORE:
            return "flagged"
        # The scores of an older format are high even for a track that has almost no masks.
        return "unchecked" if track.boxes is None or UNCHECKED.intersection(track.reasons) else "good"

    @cached_property
    def listing(self) -> dict[str, Any]:
        """Every track with its score and review state as JSON values, with the most doubtful first."""
        quality = self.status.quality
        review = self.status.review
        rows = [
            self._row(episode, place, prompt)
            for episode, prompts in self.objects.items()
            for place, prompt in enumerate(prompts)
        ]
        # Tracks that are too short to be judged all have the same score, so their boxes' doubt ranks them.
        rows.sort(key=lambda row: (row["score"], -row["doubt"], row["episode"], row["place"]))
        return {
            "revision": self.revision,
            "tracks": rows,
            "excluded": review.excluded,
            "masks": quality.masks,
            "finished": quality.finished,
            "is_older": quality.corrections is None,
            "is_corrected": quality.corrections not in (None, review.corrections_hash),
            "faults": list(quality.faults.values()),
            "reasons": REASONS | BOX_REASONS,
        }

    def _row(self, episode: int, place: int, prompt: Prompt) -> dict[str, Any]:
        track = self.track(episode, prompt.object_id)
        scores = track.model_dump(include={"key", "score", "reasons", "frame"}) if track else {}
        boxes = self.boxes(episode, prompt)
        return {
            "episode": episode,
            "place": place,
            "id": prompt.object_id,
            "phrase": prompt.phrase,
            "role": prompt.role,
            "state": self.state(episode, prompt),
            "is_absent": (episode, prompt.object_id) in self.status.corrections.absent,
            "has_masks": bool(track) and not {NO_MASKS, "not found"}.intersection(scores["reasons"]),
            "boxes": boxes,
            "doubt": max((box["doubt"] for box in boxes), default=0),
        } | (scores or {"key": "", "score": 0, "reasons": [], "frame": 0})
