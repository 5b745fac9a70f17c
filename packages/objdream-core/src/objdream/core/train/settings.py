"""Completing a run's settings for training: its preset, those of the run that it starts from, and its lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from objdream.core.config.overrides import default_preset
from objdream.core.config.provenance import LENGTHS, flatten, with_values
from objdream.core.config.schema import FROZEN_MODELS, policy_models
from objdream.core.errors import ObjDreamError
from objdream.core.models.pretrained import pin_revision
from objdream.core.storage.artifacts import Header
from objdream.core.storage.run import Run
from objdream.core.train.decisions import StageDecision, seconds_spent
from objdream.core.train.journal import Start
from objdream.core.utils.progress import say

TIME_SHARES = {1: 0.2, 2: 0.7, 3: 0.1}
MODEL_SECTIONS = ("encoder", "vlm", "policy", "components")
HORIZONS = ("policy.horizon", "policy.horizon_s")  # these depend on the robot and its rate


def with_machines_preset(run: Run) -> Run:
    """Until training begins, a preset that the user did not choose follows the machine."""
    if "preset" in run.given or run.has_begun or (preset := default_preset()) == run.config.preset:
        return run
    say(f"Using preset {preset}, the largest that fits this machine, in place of {run.config.preset}.")
    return run.with_preset(preset)


def with_model_of(run: Run, origin: Run) -> Run:
    """Takes the settings that shape `origin`'s model, whose weights would mean something else under others."""
    theirs = flatten(origin.as_trained().config)
    if "preset" in run.given and theirs["preset"] != run.config.preset:
        raise ObjDreamError(
            f"{origin.folder} is of preset {theirs['preset']}, and this run of {run.config.preset}: "
            f"add --preset {theirs['preset']}"
        )
    run = run.with_preset(theirs["preset"])
    own = flatten(run.config)
    other = {
        key: value for key, value in theirs.items() if key.partition(".")[0] in MODEL_SECTIONS and value != own[key]
    }
    taken = {key: value for key, value in other.items() if key not in run.given and key not in HORIZONS}
    # A model's name that differs only by its pinned revision is no news.
    news = [key for key, value in other.items() if str(value).partition("@")[0] != str(own[key]).partition("@")[0]]
    if listed := [f"{key}={other[key]!s:.40}" for key in news if key in taken]:
        say(f"These settings are taken from {origin.folder}: {', '.join(listed)}.")
    if listed := [f"{key}={other[key]!s:.40}" for key in news if key not in taken]:
        say(f"This run keeps its own values in place of these of {origin.folder}: {', '.join(listed)}.")
    return replace(run, config=with_values(run.config, taken))


def with_pinned_models(run: Run, stages: Sequence[int]) -> Run:
    """Names each pretrained model that the stages use by its present revision."""
    keys = list(FROZEN_MODELS) if 1 in stages else []
    if stages[-1] > 1 or run.latest.artifact(2).exists():
        keys += policy_models(run.config)
    return run.with_settings({key: pin_revision(attrgetter(key)(run.config)) for key in keys})


def with_hours(run: Run, stages: Sequence[int], hours: float) -> Run:
    total = sum(TIME_SHARES[number] for number in stages)
    shares = {number: float(f"{hours * TIME_SHARES[number] / total:.6g}") for number in stages}
    return run.with_choices({f"stage{number}": {"hours": own, "steps": None} for number, own in shares.items()})


def with_lengths_of_kept(run: Run, decisions: Mapping[int, StageDecision], hours: float | None) -> Run:
    """Gives each stage that is kept its own length again. The others share what those leave of the `hours`."""
    for number, decision in decisions.items():
        if decision.header and not decision.trains:
            own = getattr(decision.header.config, f"stage{number}")
            run = run.with_settings({f"stage{number}": {name: getattr(own, name) for name in LENGTHS}})
    trained = [number for number, decision in decisions.items() if decision.trains]
    if not (hours and trained):
        return run
    left = hours - sum(own or spent / 3600 for own, spent in earlier_times(decisions))
    least = sum(getattr(run.config, f"stage{number}").hours for number in trained)
    return with_hours(run, trained, max(left, least))


def _hours(header: Header, number: int, start: Start) -> float | None:
    hours = getattr(header.config, f"stage{number}").hours
    return hours and start.hours_of(hours)


def earlier_times(decisions: Mapping[int, StageDecision]) -> list[tuple[float | None, float]]:
    """Returns the hours, and the seconds spent, of each finished stage of the training that is going on."""
    going_on = next((decision.start.training for decision in decisions.values() if decision.trains), None)
    return [
        (_hours(decision.header, number, decision.start), seconds_spent(decision.header))
        for number, decision in decisions.items()
        if decision.header and not decision.trains and decision.start.training == going_on
    ]
