"""Deciding whether each stage is kept, resumed, fine-tuned or started over. Nothing here writes a file.

A decision compares the settings and episodes that a stored result was made from with those that are wanted now.
docs/runs.md has the rules as a table.
"""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from objdream.core.config.provenance import (
    CROSS_STAGE_SETTINGS,
    DATA_READING_SETTINGS,
    differences,
    is_length,
    last_name,
    used_settings,
)
from objdream.core.config.schema import StageConfig
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.artifacts import Header, read_header
from objdream.core.storage.layout import STAGE_KINDS
from objdream.core.storage.records import Changes, EpisodeEntry, EpisodeRecord
from objdream.core.storage.run import Run
from objdream.core.train.journal import Journal, StageStart, starting_weights
from objdream.core.train.schedule import default_steps
from objdream.core.train.state import TrainState
from objdream.core.utils.files import digest

# If a tenth of the frames are new, fine-tuning takes this many tenths of a full training.
FINE_TUNING_FACTOR = 1.5
LEAST_FRACTION = 0.1
LEAST_FRACTION_WITH_ENCODER = 0.5  # for the encoder, and for a policy whose encoder is fine-tuned too
LISTED_SETTINGS = 3  # in a message

Differences = dict[str, tuple[Any, Any]]  # the trained and the wanted value of each setting that differs


@dataclass(frozen=True)
class TrainRequest:
    """The options of one `objdream train` command."""

    stages: Sequence[int]
    restart: bool = False
    origin: Run | None = None
    """The run that `--from` names. It may be the run that is being trained."""
    hours: float | None = None
    with_length: Sequence[int] = ()
    """The stages for which this command gives a length."""
    made: float = field(default_factory=time.time)
    """The Unix time at which the command was started."""


@dataclass(frozen=True)
class StageDecision:
    """What a command does with one stage: it keeps the result, resumes from the checkpoint, or begins at step 0."""

    action: Literal["keep", "resume", "begin"] = "begin"
    message: str = ""
    """A sentence that tells the user why."""
    start: StageStart = field(default_factory=StageStart)
    header: Header | None = None
    """The header of the result that is kept or fine-tuned, or of the checkpoint that is resumed."""
    origin: Run | None = None
    """The run that holds the starting weights at present."""
    changes: Sequence[str] = ()
    """For a resumed stage, a sentence for each setting or set of episodes that has changed since its checkpoint."""
    follows_training: bool = False
    """Whether the same command first trains the stage before this one."""

    @property
    def trains(self) -> bool:
        return self.action != "keep"

    def train_state(self) -> TrainState:
        """Returns the state from which the stage's training starts."""
        if self.action != "resume" or not self.header:
            return TrainState(earlier_steps=self.start.earlier_steps)
        state = TrainState.from_header(self.header)
        if self.changes:  # The best weights so far were trained before the changes, so they no longer count.
            return replace(state, changes=[*state.changes, *self.changes], kept_step=None, action_error=None)
        return replace(state, changes=list(state.changes))


class Decider:
    """Makes the `StageDecision`s of one command.

    In its methods, `upstream` is the decision for the previous stage if that stage will be trained, and otherwise None.
    """

    def __init__(self, run: Run, record: EpisodeRecord, request: TrainRequest) -> None:
        self.run = run.latest
        self.record = record
        self.request = request
        self.journal = Journal.of_run(self.run)
        self.is_from_itself = bool(request.origin and request.origin.folder.resolve() == run.folder.resolve())
        self.restart_hash = None
        if request.restart or self.is_from_itself:
            options = list(request.stages), request.restart, request.origin and request.origin.weights()
            settings = [used_settings(run.config, number) for number in request.stages]
            values = [(key, value) for used in settings for key, value in used.items() if not is_length(key)]
            self.restart_hash = digest(options, values, record.name)

    def decide(self) -> dict[int, StageDecision]:
        """Returns a decision for each requested stage, and for each later stage that those put out of date.

        It raises an error if a stage before the requested ones is untrained or out of date, or if an unfinished stage
        cannot resume.
        """
        stages = self.request.stages
        has_encoder = self.run.config.components.object_interface
        decisions: dict[int, StageDecision] = {}
        for number in STAGE_KINDS:
            previous = decisions.get(number - 1) if has_encoder or number == 3 else None
            upstream = previous if previous and previous.trains else None
            if number < stages[0] and (has_encoder or number > 1):
                self._require_up_to_date(number)
            elif number in stages or upstream:
                decision = self._decide(number, upstream)
                training = upstream.start.training if upstream else decision.start.training or self.request.made
                start = decision.start.model_copy(update={"training": training if number in stages else None})
                if decision.trains and number in self.request.with_length:
                    start = start.model_copy(update={"is_shortened": False})
                decisions[number] = replace(decision, start=start, follows_training=bool(upstream))
        return decisions

    def _decide(self, number: int, upstream: StageDecision | None) -> StageDecision:
        is_new_restart = self.restart_hash not in (None, self.journal.restart)
        if is_new_restart and number in self.request.stages:
            if self.is_from_itself and number < 3:
                return self._fine_tune(number, self.run.present, "--from names this run", fraction=1)
            return self._start_over(number)
        if number == 3 and upstream:
            fraction = upstream.start.fraction
            start = StageStart(fraction=fraction, is_shortened=fraction < 1, new_episodes=upstream.start.new_episodes)
            return StageDecision(start=start)
        result = self._result(number)
        checkpoint = self._checkpoint(number)
        if result:
            return self._decide_finished(number, result, checkpoint, upstream)
        if not checkpoint:
            return self._decide_unsaved(number, upstream)
        if not upstream:
            return self._resume(number, checkpoint)
        if self.request.restart:
            return self._start_over(number)
        raise self._unfinished_error(number, checkpoint, "training stage 1 again would make its checkpoint useless")

    def _decide_finished(
        self, number: int, result: Header, checkpoint: Header | None, upstream: StageDecision | None
    ) -> StageDecision:
        if self._has_other_origin(number, result):
            return self._start_over(number, f"the weights of {self.run.config.training.start_from} have changed")
        if changed := self._changed_settings(number, result):
            return self._start_over(number, _describe_settings(changed))
        changes = self._changed_episodes(number, result)
        if changes is None or changes.lost:
            return self._start_over(number, _describe_loss(changes))
        if upstream and not (upstream.action == "begin" and upstream.start.weights == "earlier"):
            return self._start_over(number, "its encoder is replaced")
        if upstream or self._needs_fine_tuning(number, result, changes):
            least = LEAST_FRACTION_WITH_ENCODER if upstream or number == 1 else LEAST_FRACTION
            changed_fraction = _frames([*changes.added, *changes.changed]) / _frames(self._training_episodes(number))
            fraction = min(1, max(least, FINE_TUNING_FACTOR * changed_fraction))
            reason = _describe_episodes(changes) or "its encoder is fine-tuned"
            return self._fine_tune(number, self.run, reason, fraction, changes.added)
        return self._keep_or_lengthen(number, result, checkpoint, changes)

    def _decide_unsaved(self, number: int, upstream: StageDecision | None) -> StageDecision:
        """Decides on a stage that has never been started, or that was stopped before its first checkpoint."""
        start = self.journal.starts.get(number)
        if number == 3 and start:
            return StageDecision(start=start)
        if start and start.weights == "earlier" and (not upstream or upstream.start.weights == "earlier"):
            origin = starting_weights(self.run, number)
            header = origin.require(number)
            changes = self._changed_episodes(number, header)
            settings_fit = all(_can_change_midway(key, number) for key in self._changed_settings(number, header))
            if start.fraction == 1 or (settings_fit and changes and not changes.lost):
                return StageDecision("begin", "", start, header, origin)
        decision = self._start_over(number)
        return replace(decision, start=decision.start.model_copy(update={"training": start and start.training}))

    def _needs_fine_tuning(self, number: int, result: Header, changes: Changes) -> bool:
        """Says whether a finished stage must be fine-tuned on the added and changed episodes.

        Stage 2, and stage 1 when it is requested alone, is fine-tuned for any such episode. Otherwise stage 1 is
        fine-tuned only if masks were corrected, an object is new, or over half of the episodes with masks are new, and
        never while stage 2 is unfinished. The reason is that a new encoder invalidates stage 2's cache of slots.
        """
        if number > 1 or list(self.request.stages) == [1]:
            return bool(changes.added or changes.changed)
        if self._checkpoint(2) and not self._result(2):  # Stage 2's unfinished work would be lost.
            return False
        earlier = EpisodeRecord.from_header(result, self.run.results) or self.record
        known_objects = {phrase for entry in earlier.trained.values() for phrase in entry.objects}
        has_new_object = any(set(entry.objects) - known_objects for entry in changes.added)
        return bool(changes.changed) or has_new_object or 2 * len(changes.added) > len(self._training_episodes(1))

    def _keep_or_lengthen(
        self, number: int, result: Header, checkpoint: Header | None, changes: Changes
    ) -> StageDecision:
        start = self._recorded_start(number, result)
        message = f"Stage {number} is already trained, for {TrainState.from_header(result).steps} steps."
        if unseen := len(changes.added) + len(changes.changed):
            message += f" It has not seen the current masks of {unseen} episodes: `--stage 1` would train it on those."
        changed = {key: new for key, (_, new) in differences(result.config, self.run.config, number).items()}
        has_new_length = any(map(is_length, changed)) or (start.is_shortened and number in self.request.with_length)
        if number not in self.request.stages or not has_new_length:
            return StageDecision("keep", message, start, result)
        lengths = ", ".join(f"{key}={value}" for key, value in changed.items() if is_length(key) and value is not None)
        if not self._wants_more(number, result, start):
            return StageDecision("keep", message + f" That is no less than {lengths}." * bool(lengths), start, result)
        if number == 1 and len(self.request.stages) > 1 and (self._result(2) or self._checkpoint(2)):
            message += f" Stage 2 has started from it, so {lengths or 'its new length'} is used only with `--stage 1`."
            return StageDecision("keep", message, start, result)
        if not checkpoint:
            raise ObjDreamError(
                f"stage {number} has no checkpoint to resume from: fine-tune its weights with --from "
                f"{self.run.folder}, or add --restart",
                ErrorCode.NOT_FOUND,
            )
        message = f"Stage {number} resumes from its checkpoint, since it is now given {lengths or 'a greater length'}."
        return replace(self._resume(number, checkpoint), message=message)

    def _wants_more(self, number: int, result: Header, start: StageStart) -> bool:
        """Says whether the wanted length is greater than the length for which the result was trained."""
        wanted: StageConfig = getattr(self.run.config, f"stage{number}")
        trained: StageConfig = getattr(result.config, f"stage{number}")
        state = TrainState.from_header(result)
        trained_hours = start.hours_of(trained.hours) if trained.hours else state.total_seconds / 3600
        if number in self.request.with_length:
            start = start.model_copy(update={"is_shortened": False})
        if wanted.hours:
            return start.hours_of(wanted.hours) > trained_hours * (1 + 1e-4)  # Shares of `--hours` are rounded.
        steps = wanted.steps or default_steps(wanted, _frames(self.record.trained.values()), trained.batch_size or 1)
        return start.steps_of(steps) > state.steps

    def _resume(self, number: int, checkpoint: Header) -> StageDecision:
        changed = self._changed_settings(number, checkpoint)
        if fixed := {key: values for key, values in changed.items() if not _can_change_midway(key, number)}:
            raise self._unfinished_error(number, checkpoint, _describe_settings(fixed))
        if self._has_other_origin(number, checkpoint):
            raise self._unfinished_error(number, checkpoint, "the weights of the run that --from names have changed")
        changes = self._changed_episodes(number, checkpoint)
        if changes is None or changes.lost:
            raise self._unfinished_error(number, checkpoint, _describe_loss(changes))
        step = TrainState.from_header(checkpoint).steps
        notes = [f"{key} was {_format_value(old)} until step {step}" for key, (old, _) in changed.items()]
        if described := _describe_episodes(changes):
            notes.append(f"from step {step} on, {described}")
        message = f"Stage {number} resumes with changes, which its result will record: {'; '.join(notes)}."
        start = self._recorded_start(number, checkpoint)
        origin = None
        if start.weights != "initial":
            copy = starting_weights(self.run, number)
            origin = copy if copy.folder.is_dir() else Run.open(str(self.run.config.training.start_from))
        return StageDecision("resume", message if notes else "", start, checkpoint, origin, notes)

    def _start_over(self, number: int, reason: str = "") -> StageDecision:
        """Returns a decision to begin the stage from initial weights, or from those of `training.start_from`."""
        message = reason and f"Stage {number} is trained again from the start, since {reason}."
        folder = self.run.config.training.start_from
        if number == 3 or not folder:
            return StageDecision(message=message)
        origin = starting_weights(self.run, number)
        earlier = self.journal.starts.get(number)
        if earlier and earlier.run == folder and origin.folder.is_dir() and not self.request.origin:
            parents = earlier.parents
        elif Path(folder).is_dir():
            origin = Run.open(folder)
            parents = {"starting weights": _weights_hash(origin, number)}
        else:
            raise ObjDreamError(
                f"stage {number} starts from the run {folder}, which is gone: "
                "name its new place by adding --from FOLDER",
                ErrorCode.NOT_FOUND,
            )
        return StageDecision(
            "begin", message, StageStart(weights="other run", parents=parents, run=folder), None, origin
        )

    def _fine_tune(
        self, number: int, origin: Run, reason: str, fraction: float, added: Sequence[EpisodeEntry] = ()
    ) -> StageDecision:
        """Returns a decision to begin the stage from its result in `origin`, for `fraction` of a full training."""
        header = origin.require(number)
        state = TrainState.from_header(header)
        indices = {entry.index for entry in added}
        start = StageStart(
            weights="earlier",
            parents=_other_runs_hash(header) | {"earlier weights": _weights_hash(origin, number)},
            fraction=fraction,
            is_shortened=fraction < 1,
            new_episodes=[name for name, entry in self.record.trained.items() if entry.index in indices],
            earlier_steps=state.earlier_steps + state.steps,
        )
        return StageDecision(
            "begin", f"Stage {number} fine-tunes its current weights, since {reason}.", start, header, origin
        )

    def _recorded_start(self, number: int, header: Header) -> StageStart:
        """Returns how a stage was started. If the journal lacks the stage, only its origin is rebuilt from `header`."""
        if number in self.journal.starts:
            return self.journal.starts[number]
        if number < 3 and self.run.config.training.start_from:
            return StageStart(weights="other run", parents=_other_runs_hash(header))
        return StageStart()

    def _require_up_to_date(self, number: int) -> None:
        """Checks a stage that comes before the requested ones. It must be finished, and need no further training."""
        result = self.run.require(number)
        allowed = (
            CROSS_STAGE_SETTINGS[1] if number == 1 else CROSS_STAGE_SETTINGS[3]
        )  # A later stage may be trained with other values of these.
        changed = {key: values for key, values in self._changed_settings(number, result).items() if key not in allowed}
        changes = self._changed_episodes(number, result)
        if changed:
            reason = _describe_settings(changed)
        elif changes is None or changes.lost:
            reason = _describe_loss(changes)
        elif self._needs_fine_tuning(number, result, changes):
            reason = _describe_episodes(changes)
        else:
            return
        raise ObjDreamError(
            f"stage {number} is out of date, since {reason}: run `objdream train` without --stage",
            ErrorCode.OUT_OF_DATE,
        )

    def _result(self, number: int) -> Header | None:
        return self._current_header(self.run.artifact(number))

    def _checkpoint(self, number: int) -> Header | None:
        return self._current_header(self.run.checkpoint(number))

    def _current_header(self, path: Path) -> Header | None:
        """Returns a file's header, or None if the file is missing or was made from a stage that has been replaced."""
        if not path.exists():
            return None
        header = read_header(path)
        return None if self.run.is_stale(header) else header

    def _changed_settings(self, number: int, header: Header) -> Differences:
        """Returns the changed settings that affect the stage, apart from its length and the reading of episodes."""
        changed = differences(header.config, self.run.config, number)
        later_stages = (
            [later for later in STAGE_KINDS if later > number] if changed.keys() & CROSS_STAGE_SETTINGS[number] else []
        )
        for later in later_stages:
            if later_header := self._result(later) or self._checkpoint(later):
                # If a later stage already has the wanted value, the user changed it for that stage alone.
                meant = (
                    set(CROSS_STAGE_SETTINGS[later]) - differences(later_header.config, self.run.config, later).keys()
                )
                changed = {key: values for key, values in changed.items() if key not in meant}
        return {
            key: values for key, values in changed.items() if not is_length(key) and key not in DATA_READING_SETTINGS
        }

    def _changed_episodes(self, number: int, header: Header) -> Changes | None:
        """Returns how the episodes have changed since `header` was written, or None if it has no record of them."""
        if number == 3 or header.parents.get("episodes") == self.record.name:  # Stage 3 only follows stage 2.
            return Changes([], [], [])
        earlier = EpisodeRecord.from_header(header, self.run.results)
        if earlier is None:
            return None
        if number == 1:
            return self.record.mask_changes_since(earlier)
        changes = self.record.changes_since(earlier)
        return changes if self.run.config.components.object_interface else changes._replace(changed=[])

    def _has_other_origin(self, number: int, header: Header) -> bool:
        """Says whether the run that `--from` names has been trained again since this stage took its weights."""
        origin = self.request.origin
        if not origin or self.is_from_itself or number == 3 or number not in self.request.stages:
            return False
        is_same_run = header.config.training.start_from == self.run.config.training.start_from
        return is_same_run and header.parents.get("starting weights") != _weights_hash(origin, number)

    def _training_episodes(self, number: int) -> list[EpisodeEntry]:
        return [entry for entry in self.record.trained.values() if entry.objects or number > 1]

    def _unfinished_error(self, number: int, checkpoint: Header, reason: str) -> ObjDreamError:
        discarding = ", or drop this training with `objdream train --discard`" if self.run.is_next else ""
        return ObjDreamError(
            f"stage {number} is unfinished at step {TrainState.from_header(checkpoint).steps}, and {reason}: "
            f"undo that change to resume, or add --restart to start over{discarding}",
            ErrorCode.OUT_OF_DATE,
        )


def _can_change_midway(key: str, number: int) -> bool:
    """Says whether a stage can resume with another value of a setting.

    That is true of the settings in the stage's section, such as `stage2`, except `lora_rank` and `optimiser`.
    """
    return key.startswith(f"stage{number}.") and last_name(key) not in ("lora_rank", "optimiser")


def _weights_hash(run: Run, number: int) -> str:
    """Returns a hash of the weights that stage `number` would take from `run`, which must have that stage's result."""
    header = run.require(number)
    return header.hash if number == 1 else digest(run.weights())


def _other_runs_hash(header: Header) -> dict[str, str]:
    return {name: value for name, value in header.parents.items() if name == "starting weights"}


def _frames(entries: Iterable[EpisodeEntry]) -> int:
    return max(1, sum(entry.frames for entry in entries))


def _describe_settings(changed: Differences) -> str:
    parts = [f"{key} was {_format_value(old)} and is now {_format_value(new)}" for key, (old, new) in changed.items()]
    if len(parts) > LISTED_SETTINGS:
        parts[LISTED_SETTINGS:] = [f"and {len(parts) - LISTED_SETTINGS} more settings differ"]
    return ", ".join(parts)


def _describe_episodes(changes: Changes) -> str:
    counts = {"new": len(changes.added), "changed": len(changes.changed)}
    parts = [
        f"{count} {'episode is' if count == 1 else 'episodes are'} {how}" for how, count in counts.items() if count
    ]
    return " and ".join(parts)


def _describe_loss(changes: Changes | None) -> str:
    if changes is None:
        return "it was trained on other demonstrations"
    return f"episode {changes.lost[0].index}, which it was trained on, has been changed or left out"


def _format_value(value: Any) -> str:
    return "unset" if value is None else f"{json.dumps(value):.60}"
