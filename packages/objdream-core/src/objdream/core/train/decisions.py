"""Deciding, from what each result was made from, whether a stage is kept, resumed or begun anew. It writes nothing."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from objdream.core.config.provenance import READING, SHARED, differences, is_length, last_name, used_settings
from objdream.core.config.schema import StageConfig
from objdream.core.errors import ObjDreamError
from objdream.core.storage.artifacts import Header, read_header
from objdream.core.storage.layout import STAGE_KINDS
from objdream.core.storage.records import Changes, EpisodeEntry, EpisodeRecord
from objdream.core.storage.run import Run
from objdream.core.train.journal import Journal, Start, starting_weights
from objdream.core.utils.files import digest

# Training on takes this multiple of the changed frames' part of the default length, and no less than the least.
CATCHING_UP = 1.5
LEAST_FRACTION = 0.1
LEAST_FRACTION_WITH_ENCODER = 0.5  # for the encoder, and for a policy whose encoder has changed
LISTED_SETTINGS = 3

Differences = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class TrainRequest:
    """What `objdream train` was asked to do."""

    stages: Sequence[int]
    restart: bool = False
    origin: Run | None = None
    """The run of `--from`, which may be this one."""
    hours: float | None = None
    with_length: Sequence[int] = ()
    """The stages whose length this command gives."""
    made: float = field(default_factory=time.time)


@dataclass(frozen=True)
class StageDecision:
    action: Literal["keep", "resume", "begin"] = "begin"
    why: str = ""
    """A sentence for the user."""
    start: Start = field(default_factory=Start)
    header: Header | None = None
    """Of the result that is kept, of the checkpoint that is resumed, or of the result whose weights are trained on."""
    origin: Run | None = None
    """Where the starting weights lie now."""
    changes: Sequence[str] = ()
    """What a resumed stage had been trained with until now."""
    follows_training: bool = False
    """Whether the stage before it is trained first."""

    @property
    def trains(self) -> bool:
        return self.action != "keep"


def default_steps(schedule: StageConfig, frames: int, batch_size: int) -> int:
    return min(schedule.most_steps, max(schedule.least_steps, round(schedule.epochs * frames / batch_size)))


def seconds_spent(header: Header) -> float:
    return header.info["training"]["seconds"] + header.info["training"].get("setup_seconds", 0)


class Decider:
    def __init__(self, run: Run, record: EpisodeRecord, request: TrainRequest) -> None:
        self.run = run.latest
        self.record = record
        self.request = request
        self.journal = Journal.of(self.run)
        self.is_from_itself = bool(request.origin and request.origin.folder.resolve() == run.folder.resolve())
        self.restart_hash = None
        if request.restart or self.is_from_itself:
            asked = list(request.stages), request.restart, request.origin and request.origin.weights()
            settings = [own for number in request.stages for own in used_settings(run.config, number).items()]
            self.restart_hash = digest(asked, [own for own in settings if not is_length(own[0])], record.name)

    def decide(self) -> dict[int, StageDecision]:
        """Returns a decision for each stage that was asked for, and for each later one that it puts out of date."""
        stages = self.request.stages
        has_encoder = self.run.config.components.object_interface
        decisions: dict[int, StageDecision] = {}
        for number in STAGE_KINDS:
            previous = decisions.get(number - 1) if has_encoder or number == 3 else None
            upstream = previous if previous and previous.trains else None
            if number < stages[0] and (has_encoder or number > 1):
                self._require_current(number)
            elif number in stages or upstream:
                decision = self._decide(number, upstream)
                training = upstream.start.training if upstream else decision.start.training or self.request.made
                start = decision.start.model_copy(update={"training": training if number in stages else None})
                if decision.trains and number in self.request.with_length:
                    start = start.model_copy(update={"is_shortened": False})
                decisions[number] = replace(decision, start=start, follows_training=bool(upstream))
        return decisions

    def _decide(self, number: int, upstream: StageDecision | None) -> StageDecision:
        if number in self.request.stages and self.restart_hash not in (None, self.journal.restart):
            if self.is_from_itself and number < 3:
                return self._train_on(number, self.run.present, "from the run's present weights", 1)
            return self._begin(number, "")
        if number == 3 and upstream:
            fraction = upstream.start.fraction
            return StageDecision(
                start=Start(fraction=fraction, is_shortened=fraction < 1, new_episodes=upstream.start.new_episodes)
            )
        result = self._stored(number, finished=True)
        checkpoint = self._stored(number, finished=False)
        if result and self._has_other_origin(number, result):
            return self._begin(number, f"{self.run.config.training.start_from} has other weights than it started from")
        if upstream and not result and checkpoint:
            if self.request.restart:
                return self._begin(number, "")
            raise self._unfinished(number, checkpoint, "training stage 1 again would make it worthless")
        if result:
            return self._finished(number, result, checkpoint, upstream)
        if checkpoint:
            return self._resume(number, checkpoint)
        return self._not_yet_saved(number, upstream)

    def _finished(
        self, number: int, result: Header, checkpoint: Header | None, upstream: StageDecision | None
    ) -> StageDecision:
        if changed := self._changed_settings(number, result):
            return self._begin(number, _describe(changed))
        changes = self._changed_episodes(number, result)
        if changes is None or changes.lost:
            return self._begin(number, _describe_loss(changes))
        if upstream and not (upstream.action == "begin" and upstream.start.weights == "earlier"):
            return self._begin(number, "its encoder is replaced")
        if upstream or self._must_learn(number, result, changes):
            least = LEAST_FRACTION_WITH_ENCODER if upstream or number == 1 else LEAST_FRACTION
            changed_frames = _frames([*changes.added, *changes.changed])
            fraction = min(1, max(least, CATCHING_UP * changed_frames / _frames(self._learnt_from(number))))
            why = f"from its present weights: {_describe_changes(changes) or 'its encoder is trained on'}"
            return self._train_on(number, self.run, why, fraction, changes.added)
        return self._keep_or_lengthen(number, result, checkpoint, changes)

    def _must_learn(self, number: int, result: Header, changes: Changes) -> bool:
        """A new encoder needs all of stage 2's cache anew, so more masks of known objects are not reason enough."""
        if number > 1 or list(self.request.stages) == [1]:
            return bool(changes.added or changes.changed)
        if self._stored(2, finished=False) and not self._stored(2, finished=True):  # its work would be lost
            return False
        earlier = EpisodeRecord.of(result, self.run.results) or self.record
        known = {phrase for entry in earlier.trained.values() for phrase in entry.objects}
        has_new_object = any(set(entry.objects) - known for entry in changes.added)
        return bool(changes.changed) or has_new_object or 2 * len(changes.added) > len(self._learnt_from(1))

    def _keep_or_lengthen(
        self, number: int, result: Header, checkpoint: Header | None, changes: Changes
    ) -> StageDecision:
        start = self.journal.starts.get(number) or self._begin(number, "", result).start
        steps = result.info["training"]["steps"]
        why = f"Stage {number} is already trained, for {steps} steps."
        if changes.added or changes.changed:
            count = len(changes.added) + len(changes.changed)
            why += f" It has not seen the present masks of {count} episodes: `--stage 1` would train it on those."
        found = differences(result.config, self.run.config, number)
        lengths = [f"{key}={new}" for key, (_, new) in found.items() if is_length(key) and new is not None]
        is_asked = any(map(is_length, found)) or (start.is_shortened and number in self.request.with_length)
        if number not in self.request.stages or not is_asked:
            return StageDecision("keep", why, start, result)
        if not self._is_longer(number, result, start):
            return StageDecision("keep", why + f" That covers {', '.join(lengths)}." * bool(lengths), start, result)
        if number == 1 and len(self.request.stages) > 1 and (self._stored(2, True) or self._stored(2, False)):
            why += f" Stage 2 has started from it, so {', '.join(lengths) or 'its new length'} needs `--stage 1`."
            return StageDecision("keep", why, start, result)
        if not checkpoint:
            raise ObjDreamError(
                f"stage {number} has no checkpoint to go on from: train on from its weights with --from "
                f"{self.run.folder}, or add --restart"
            )
        return self._resume(number, checkpoint)

    def _is_longer(self, number: int, result: Header, start: Start) -> bool:
        wanted: StageConfig = getattr(self.run.config, f"stage{number}")
        trained: StageConfig = getattr(result.config, f"stage{number}")
        if number in self.request.with_length:
            start = start.model_copy(update={"is_shortened": False})
        if wanted.hours:
            had = self.journal.starts.get(number, start).hours_of(trained.hours or seconds_spent(result) / 3600)
            return start.hours_of(wanted.hours) > had * (1 + 1e-4)
        steps = wanted.steps or default_steps(wanted, _frames(self.record.trained.values()), trained.batch_size or 1)
        return start.steps_of(steps) > result.info["training"]["steps"]

    def _resume(self, number: int, checkpoint: Header) -> StageDecision:
        changed = self._changed_settings(number, checkpoint)
        if fixed := {key: values for key, values in changed.items() if _shapes_the_result(key, number)}:
            raise self._unfinished(number, checkpoint, _describe(fixed))
        if self._has_other_origin(number, checkpoint):
            raise self._unfinished(number, checkpoint, "the run of --from has other weights than it started from")
        changes = self._changed_episodes(number, checkpoint)
        if changes is None or changes.lost:
            raise self._unfinished(number, checkpoint, _describe_loss(changes))
        step = checkpoint.info["training"]["steps"]
        notes = [f"{key} was {_text(old)} until step {step}" for key, (old, _) in changed.items()]
        if described := _describe_changes(changes):
            notes.append(f"from step {step} on, {described}")
        why = f"Stage {number} resumes with changes, which its result will record: {'; '.join(notes)}." * bool(notes)
        start = self.journal.starts.get(number) or self._begin(number, "", checkpoint).start
        return StageDecision("resume", why, start, checkpoint, self._origin(number, start), notes)

    def _not_yet_saved(self, number: int, upstream: StageDecision | None) -> StageDecision:
        """The stage has not been begun, or was stopped before its first checkpoint."""
        start = self.journal.starts.get(number)
        if number == 3 and start:
            return StageDecision(start=start)
        if start and start.weights == "earlier" and (not upstream or upstream.start.weights == "earlier"):
            origin = starting_weights(self.run, number)
            header = origin.require(number)
            changes = self._changed_episodes(number, header)
            is_fit = not any(_shapes_the_result(key, number) for key in self._changed_settings(number, header))
            if start.fraction == 1 or (is_fit and changes and not changes.lost):
                return StageDecision("begin", "", start, header, origin)
        fresh = self._begin(number, "")
        return replace(fresh, start=fresh.start.model_copy(update={"training": start and start.training}))

    def _begin(self, number: int, why: str, begun: Header | None = None) -> StageDecision:
        """With `begun`, it only describes how that stage started."""
        why = why and f"Stage {number} is trained again from the start, since {why}."
        if number == 3 or not (folder := self.run.config.training.start_from):
            return StageDecision(why=why)
        if begun:
            parents = {name: own for name, own in begun.parents.items() if name == "starting weights"}
            return StageDecision(start=Start(weights="other run", parents=parents))
        own = starting_weights(self.run, number)
        start = self.journal.starts.get(number)
        if start and start.run == folder and own.folder.is_dir() and not self.request.origin:
            return StageDecision("begin", why, Start(weights="other run", parents=start.parents, run=folder), None, own)
        if not Path(folder).is_dir():
            raise ObjDreamError(f"stage {number} starts from {folder}, which is gone: name its new place with --from")
        origin = Run.open(folder)
        start = Start(weights="other run", parents={"starting weights": _weights_hash(origin, number)}, run=folder)
        return StageDecision("begin", why, start, None, origin)

    def _train_on(
        self, number: int, origin: Run, why: str, fraction: float, added: Sequence[EpisodeEntry] = ()
    ) -> StageDecision:
        header = origin.require(number)
        parents = {name: own for name, own in header.parents.items() if name == "starting weights"}
        indices = {entry.index for entry in added}
        start = Start(
            weights="earlier",
            parents=parents | {"earlier weights": _weights_hash(origin, number)},
            fraction=fraction,
            is_shortened=fraction < 1,
            new_episodes=[name for name, entry in self.record.trained.items() if entry.index in indices],
            earlier_steps=header.info["training"].get("earlier_steps", 0) + header.info["training"]["steps"],
        )
        return StageDecision("begin", f"Stage {number} trains on {why}.", start, header, origin)

    def _origin(self, number: int, start: Start) -> Run | None:
        if start.weights == "initial":
            return None
        own = starting_weights(self.run, number)
        return own if own.folder.is_dir() else Run.open(str(self.run.config.training.start_from))

    def _require_current(self, number: int) -> None:
        """An earlier stage than those that were asked for must be finished, and have nothing to catch up on."""
        result = self.run.require(number)
        changed = self._changed_settings(number, result)
        changed = {key: own for key, own in changed.items() if key not in (SHARED[1] if number == 1 else SHARED[3])}
        changes = self._changed_episodes(number, result)
        if changed:
            why = _describe(changed)
        elif changes is None or changes.lost:
            why = _describe_loss(changes)
        elif self._must_learn(number, result, changes):
            why = _describe_changes(changes)
        else:
            return
        raise ObjDreamError(f"stage {number} is out of date, since {why}: run `objdream train` without --stage")

    def _stored(self, number: int, finished: bool) -> Header | None:
        """Returns the header of a stage's result or checkpoint, unless the stage before it has been replaced."""
        path = self.run.artifact(number) if finished else self.run.checkpoint(number)
        return header if path.exists() and not self.run.is_stale(header := read_header(path)) else None

    def _changed_settings(self, number: int, header: Header) -> Differences:
        changed = differences(header.config, self.run.config, number)
        for later in range(number + 1, 1 + max(STAGE_KINDS)) if changed.keys() & SHARED[number] else ():
            if own := self._stored(later, finished=True) or self._stored(later, finished=False):
                # A later stage was given this value on purpose, over the result of this one.
                meant = set(SHARED[later]) - differences(own.config, self.run.config, later).keys()
                changed = {key: values for key, values in changed.items() if key not in meant}
        return {key: values for key, values in changed.items() if not is_length(key) and key not in READING}

    def _changed_episodes(self, number: int, header: Header) -> Changes | None:
        """Returns None if it is not known what the stage was trained on. Stage 3 leaves changes to stage 2."""
        if number == 3 or header.parents.get("episodes") == self.record.name:
            return Changes([], [], [])
        if not (earlier := EpisodeRecord.of(header, self.run.results)):
            return None
        if number == 1:
            return self.record.mask_changes_since(earlier)
        changes = self.record.changes_since(earlier)
        return changes if self.run.config.components.object_interface else changes._replace(changed=[])

    def _has_other_origin(self, number: int, header: Header) -> bool:
        origin = self.request.origin
        if not origin or self.is_from_itself or number == 3 or number not in self.request.stages:
            return False
        is_same_run = header.config.training.start_from == self.run.config.training.start_from
        return is_same_run and header.parents.get("starting weights") != _weights_hash(origin, number)

    def _learnt_from(self, number: int) -> list[EpisodeEntry]:
        return [entry for entry in self.record.trained.values() if entry.objects or number > 1]

    def _unfinished(self, number: int, checkpoint: Header, why: str) -> ObjDreamError:
        other = ", or drop that training with `objdream train --discard`" * self.run.is_next
        return ObjDreamError(
            f"stage {number} is unfinished at step {checkpoint.info['training']['steps']}, and {why}: "
            f"undo that to resume, or add --restart{other}"
        )


def _shapes_the_result(key: str, number: int) -> bool:
    """Says whether a setting cannot change in the middle of a stage, as a learning rate can."""
    return not key.startswith(f"stage{number}.") or last_name(key) in ("lora_rank", "optimiser")


def _weights_hash(run: Run, number: int) -> str:
    own = run.require(number).hash
    return own if number == 1 else digest(run.weights())


def _frames(entries: Iterable[EpisodeEntry]) -> int:
    return max(1, sum(entry.frames for entry in entries))


def _describe(changed: Differences) -> str:
    parts = [f"{key} was {_text(old)} and is now {_text(new)}" for key, (old, new) in changed.items()]
    more = f", and {len(parts) - LISTED_SETTINGS} more settings differ" * (len(parts) > LISTED_SETTINGS)
    return ", ".join(parts[:LISTED_SETTINGS]) + more


def _describe_changes(changes: Changes) -> str:
    parts = {"new": changes.added, "changed": changes.changed}
    return " and ".join(f"{_count(entries)} {what}" for what, entries in parts.items() if entries)


def _describe_loss(changes: Changes | None) -> str:
    if changes is None:
        return "it was trained on other demonstrations"
    return f"episode {changes.lost[0].index}, which it was trained on, has been changed or left out"


def _count(entries: Sequence[EpisodeEntry]) -> str:
    return "1 episode is" if len(entries) == 1 else f"{len(entries)} episodes are"


def _text(value: Any) -> str:
    return "unset" if value is None else f"{json.dumps(value):.60}"
