"""Completing a run's settings before training: the preset, the settings of `--from`, model revisions and lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from objdream.core.config.overrides import default_preset
from objdream.core.config.provenance import LENGTHS, flatten, with_values
from objdream.core.config.schema import FROZEN_MODELS, policy_models
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.pretrained import pin_revision
from objdream.core.storage.run import Run
from objdream.core.train.decisions import StageDecision
from objdream.core.train.state import TrainState
from objdream.core.utils.progress import say

TIME_FRACTIONS = {1: 0.2, 2: 0.7, 3: 0.1}  # of `--hours`, by stage
MODEL_SECTIONS = ("encoder", "vlm", "policy", "components")
HORIZONS = ("policy.horizon", "policy.horizon_s")  # These depend on the robot, so `--from` does not copy them.


def with_machines_preset(run: Run) -> Run:
    """Returns the run with this machine's default preset, unless the user chose a preset or training has begun."""
    if "preset" in run.given or run.has_begun:
        return run
    preset = default_preset()
    if preset != run.config.preset:
        say(f"Using preset {preset}, the largest that fits this machine, in place of {run.config.preset}.")
    return run.with_preset(preset)


def with_model_of(run: Run, origin: Run) -> Run:
    """Returns the run with the preset and the model settings of `origin`, whose weights need those settings.

    The horizon, and any setting that the user gave, is not copied. The differences are printed. It is an error if the
    user chose another preset.
    """
    theirs = flatten(origin.as_trained().config)
    if "preset" in run.given and theirs["preset"] != run.config.preset:
        raise ObjDreamError(
            f"{origin.folder} uses preset {theirs['preset']}, but this run uses {run.config.preset}: "
            f"add --preset {theirs['preset']}",
            ErrorCode.INVALID_SETTING,
        )
    run = run.with_preset(theirs["preset"])
    ours = flatten(run.config)
    different = [key for key in theirs if key.partition(".")[0] in MODEL_SECTIONS and theirs[key] != ours[key]]
    copied = {key: theirs[key] for key in different if key not in run.given and key not in HORIZONS}
    # A model name that differs only in its pinned revision is not worth a message.
    notable = [key for key in different if str(theirs[key]).partition("@")[0] != str(ours[key]).partition("@")[0]]
    if listed := [f"{key}={theirs[key]!s:.40}" for key in notable if key in copied]:
        say(f"These settings are taken from {origin.folder}: {', '.join(listed)}.")
    if listed := [f"{key}={theirs[key]!s:.40}" for key in notable if key not in copied]:
        say(f"These settings of {origin.folder} are not taken, and this run keeps its own: {', '.join(listed)}.")
    return replace(run, config=with_values(run.config, copied))


def with_pinned_models(run: Run, stages: Sequence[int]) -> Run:
    """Returns the run with each Hugging Face model that the stages use pinned to an exact revision.

    A model in a local folder has no revision, and is named by the folder's absolute path.
    """
    keys = list(FROZEN_MODELS) if 1 in stages else []
    if stages[-1] > 1 or run.latest.artifact(2).exists():
        keys += policy_models(run.config)
    return run.with_settings({key: pin_revision(attrgetter(key)(run.config)) for key in keys})


def with_hours(run: Run, stages: Sequence[int], hours: float) -> Run:
    """Returns the run with `hours` divided among the `stages` as in `TIME_FRACTIONS`, and with their `steps` unset."""
    total = sum(TIME_FRACTIONS[number] for number in stages)
    divided = {number: float(f"{hours * TIME_FRACTIONS[number] / total:.6g}") for number in stages}
    return run.with_choices({f"stage{number}": {"hours": divided[number], "steps": None} for number in stages})


def with_lengths_of_kept(run: Run, decisions: Mapping[int, StageDecision], hours: float | None) -> Run:
    """Returns the run with each kept stage's length reset to the length that it was trained for.

    If `hours` is given, the stages that will train also get the hours that finished stages of this training have not
    been allotted.
    """
    for number, decision in decisions.items():
        if decision.header and not decision.trains:
            trained_with = getattr(decision.header.config, f"stage{number}")
            run = run.with_settings({f"stage{number}": {name: getattr(trained_with, name) for name in LENGTHS}})
    to_train = [number for number, decision in decisions.items() if decision.trains]
    if not (hours and to_train):
        return run
    left = hours - sum(stage_hours or spent_s / 3600 for stage_hours, spent_s in finished_times(decisions))
    least = sum(getattr(run.config, f"stage{number}").hours for number in to_train)
    return with_hours(run, to_train, max(left, least))


def finished_times(decisions: Mapping[int, StageDecision]) -> list[tuple[float | None, float]]:
    """Returns the hours allowed, and the seconds spent, for each finished stage of the current training."""
    training = next((decision.start.training for decision in decisions.values() if decision.trains), None)
    times = []
    for number, decision in decisions.items():
        if decision.header and not decision.trains and decision.start.training == training:
            hours = getattr(decision.header.config, f"stage{number}").hours
            spent_s = TrainState.from_header(decision.header).total_seconds
            times.append((hours and decision.start.hours_of(hours), spent_s))
    return times
