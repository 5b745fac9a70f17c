"""Summarises one run, or compares several runs, for `objdream inspect`."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from objdream.core.config.provenance import flatten
from objdream.core.errors import ObjDreamError
from objdream.core.storage.annotations import Annotations
from objdream.core.storage.artifacts import read_header, verify
from objdream.core.storage.history import earlier_policies
from objdream.core.storage.layout import STAGE_KINDS
from objdream.core.storage.records import EpisodeRecord
from objdream.core.storage.run import Run


def summarise_run(run: Run) -> dict[str, Any]:
    """Returns the run's datasets, annotations, training state, exports, scores and earlier policies."""
    annotations = Annotations(run.folder)
    latest = run.latest
    unfinished = []
    for stage in STAGE_KINDS:
        if latest.checkpoint(stage).exists() and not latest.artifact(stage).exists():
            steps = read_header(latest.checkpoint(stage)).info["training"]["steps"]
            unfinished.append(f"stage {stage}, at step {steps}")
    if latest.is_next and not unfinished:
        unfinished.append("a new policy")
    return {
        "dataset": next(iter(run.datasets), None),
        "other_datasets": run.datasets[1:],
        "preset": run.as_trained().config.preset,
        "annotated_episodes": len(annotations),
        "flagged_tracks": sum(len(annotations.status.flagged(index)) for index in annotations),
        "excluded_episodes": sorted(annotations.status.review.excluded),
        **{f"stage{number}": _stage_status(run, number) for number in STAGE_KINDS},
        "held_out_episodes": sorted(_episode_record(run).held_out),
        "exports": sorted(folder.name for folder in run.folder.glob("export/[!.]*")),
        "scores": _scores(run),
        "unfinished_training": unfinished,
        "settings_not_yet_trained_with": run.run_file(run.folder).pending,
        "earlier_policies": {
            number: _describe_earlier_policy(policy) for number, policy in earlier_policies(run).items()
        },
    }


def compare_runs(runs: Sequence[Run]) -> dict[str, Any]:
    """Compares the runs' settings, data, training and scores, as lists with one value for each run.

    Only the settings that differ are included. `notes` is a list of warnings about the comparison.
    """
    settings = _side_by_side([flatten(run.as_trained().config) for run in runs])
    records = list(map(_episode_record, runs))
    counts = Counter(name for record in records for name in record.trained)
    data = [
        {
            "datasets": " ".join(map(str, run.datasets)),
            "episodes_trained_on": len(record.trained),
            "frames_trained_on": sum(entry.frames for entry in record.trained.values()),
            "episodes_with_masks": sum(bool(entry.objects) for entry in record.trained.values()),
            "episodes_held_out": len(record.held_out),
            "trained_on_by_this_run_alone": sum(counts[name] == 1 for name in record.trained),
        }
        for run, record in zip(runs, records, strict=True)
    ]
    notes = [
        f"{run.folder} has no record of its episodes"
        for run, record in zip(runs, records, strict=True)
        if not record.episodes
    ]
    if len({frozenset(record.episodes.keys() - record.trained.keys()) for record in records}) > 1:
        notes.append("the runs hold out different episodes, so their held-out and replay errors do not compare exactly")
    return {
        "runs": [run.folder for run in runs],
        "settings": {key: values for key, values in settings.items() if any(value != values[0] for value in values)},
        "data": _side_by_side(data),
        "training": _side_by_side([{f"stage{n}": _stage_status(run, n) for n in STAGE_KINDS} for run in runs]),
        "scores": _side_by_side(list(map(_scores, runs))),
        "notes": notes,
    }


def _side_by_side(columns: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turns one dictionary for each run into one list for each key, with None where a run lacks the key."""
    keys = dict.fromkeys(key for column in columns for key in column)
    return {key: [column.get(key) for column in columns] for key in keys}


def _stage_status(run: Run, number: int) -> str:
    """Returns a short text that says how far the stage was trained, or why its result cannot be used."""
    if not run.artifact(number).exists():
        return "not trained"
    try:
        verify(run.artifact(number))
        header = read_header(run.artifact(number))
        if run.is_stale(header):
            return "stale"
    except ObjDreamError as error:
        return str(error)
    training = header.info["training"]
    notes = [f"after {training['earlier_steps']} earlier ones"] if training.get("earlier_steps") else []
    return "; ".join([f"{training['steps']} steps", *notes, *training.get("changes", ())])


def _episode_record(run: Run) -> EpisodeRecord:
    """Returns the record of the episodes that the policy, or else the encoder, was trained on. It may be empty."""
    headers = run.headers()
    header = headers.get(2) or headers.get(1)
    return (header and EpisodeRecord.from_header(header, run.results)) or EpisodeRecord(episodes={})


def _scores(run: Run) -> dict[str, Any]:
    """Returns the validation, replay and evaluation scores that were measured with the run's current weights."""
    headers = run.headers()
    scores = {}
    if headers and (error := headers[max(headers)].info["training"].get("action_error")) is not None:
        scores["held_out_action_error"] = error
    if replay := _current_results(run, run.folder / "replay" / "results.json"):
        errors = replay["action_error"]
        scores |= {f"replay.{name}": errors.get(name) for name in ("policy", "holding_last_command")}
        scores["replay.verdict"] = replay.get("verdict")
    for path in sorted(run.folder.glob("eval/*/results.json")):
        if results := _current_results(run, path):
            scores |= {f"{path.parent.name}.{name}": results[name] for name in ("success_rate", "episodes")}
    return scores


def _current_results(run: Run, path: Path) -> dict[str, Any] | None:
    """Returns the contents of a `results.json`, or None if it is unreadable or was measured with other weights."""
    with suppress(FileNotFoundError, ValueError):
        results = json.loads(path.read_bytes())
        return results if results.get("weights") == run.weights() else None
    return None


def _describe_earlier_policy(policy: Run) -> str:
    header = policy.headers().get(2)
    if not header:
        return "damaged"
    training = header.info["training"]
    begun = f"begun {datetime.fromtimestamp(training['begun']):%Y-%m-%d %H:%M}, " if "begun" in training else ""
    return f"{begun}{training['steps']} steps on {len(_episode_record(policy).trained) or 'unrecorded'} episodes"
