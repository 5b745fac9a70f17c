"""What `objdream inspect` says of one run, and how it compares several."""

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
    annotations = Annotations(run.folder)
    latest = run.latest
    begun = (n for n in STAGE_KINDS if latest.checkpoint(n).exists() and not latest.artifact(n).exists())
    unfinished = [f"stage {n}, at step {read_header(latest.checkpoint(n)).info['training']['steps']}" for n in begun]
    return {
        "dataset": next(iter(run.datasets), None),
        "other_datasets": run.datasets[1:],
        "preset": run.as_trained().config.preset,
        "annotated_episodes": len(annotations),
        "flagged_tracks": sum(len(annotations.status.flagged(index)) for index in annotations),
        "excluded_episodes": sorted(annotations.status.review.excluded),
        **{f"stage{number}": _stage(run, number) for number in STAGE_KINDS},
        "held_out_episodes": sorted(_record(run).held_out),
        "exports": sorted(folder.name for folder in run.folder.glob("export/[!.]*")),
        "scores": _scores(run),
        "unfinished_training": unfinished or ["a new policy"] * latest.is_next,
        "settings_not_yet_trained_with": run.run_file(run.folder).pending,
        "earlier_policies": {number: _one_line(policy) for number, policy in earlier_policies(run).items()},
    }


def compare_runs(runs: Sequence[Run]) -> dict[str, Any]:
    """Returns a list of each run's values: for the settings that differ, for the data, and for the scores."""
    settings = _side_by_side([flatten(run.as_trained().config) for run in runs])
    records = list(map(_record, runs))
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
        for run, own in zip(runs, records, strict=True)
        if not own.episodes
    ]
    if len({frozenset(record.episodes.keys() - record.trained.keys()) for record in records}) > 1:
        notes.append("the runs hold out different episodes, so their held-out and replay errors do not compare exactly")
    return {
        "runs": [run.folder for run in runs],
        "settings": {key: values for key, values in settings.items() if any(own != values[0] for own in values)},
        "data": _side_by_side(data),
        "training": _side_by_side([{f"stage{n}": _stage(run, n) for n in STAGE_KINDS} for run in runs]),
        "scores": _side_by_side(list(map(_scores, runs))),
        "notes": notes,
    }


def _side_by_side(columns: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for column in columns for key in column)
    return {key: [column.get(key) for column in columns] for key in keys}


def _stage(run: Run, number: int) -> str:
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


def _record(run: Run) -> EpisodeRecord:
    headers = run.headers()
    header = headers.get(2) or headers.get(1)
    return (header and EpisodeRecord.of(header, run.results)) or EpisodeRecord(episodes={})


def _scores(run: Run) -> dict[str, Any]:
    """Returns the scores that are known to be of the run's present weights."""
    headers = run.headers()
    scores = {}
    if headers and (error := headers[max(headers)].info["training"].get("action_error")) is not None:
        scores["held_out_action_error"] = error
    if replay := _results(run, run.folder / "replay" / "results.json"):
        errors = replay["action_error"]
        scores |= {f"replay.{name}": errors.get(name) for name in ("policy", "holding_last_command")}
        scores["replay.verdict"] = replay.get("verdict")
    for path in sorted(run.folder.glob("eval/*/results.json")):
        if results := _results(run, path):
            scores |= {f"{path.parent.name}.{name}": results[name] for name in ("success_rate", "episodes")}
    return scores


def _results(run: Run, path: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError):
        results = json.loads(path.read_bytes())
        return results if results.get("weights") == run.weights() else None
    return None


def _one_line(policy: Run) -> str:
    if not (header := policy.headers().get(2)):
        return "damaged"
    training = header.info["training"]
    begun = f"begun {datetime.fromtimestamp(training['begun']):%Y-%m-%d %H:%M}, " if "begun" in training else ""
    return f"{begun}{training['steps']} steps on {len(_record(policy).trained) or 'unrecorded'} episodes"
