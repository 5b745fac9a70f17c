"""Converts a header or JSON document of an older format version to the current one, while it is being read."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from objdream.core.config.overrides import merge, preset_config, validate
from objdream.core.config.provenance import flatten
from objdream.core.config.schema import Config
from objdream.core.utils.files import digest

# Version 4 added these settings. With these values, an older model is built and run exactly as it was before.
_BEFORE_4 = {
    "data": {"video_timing": "in_order", "rotation_tags": False},
    "encoder.mask_feedback": False,
    "vlm": {"image_tower": "trained", "joined_opening": False},
    "policy": {
        "relative_actions": False,
        "prediction": "velocity",
        "noise_scale": 1,
        "geometry_features": "fourier",
        "state_motion": False,
        "contextual_gate": False,
        "predicts_done": False,
    },
    "training.held_out": 0,  # version 1 trained on every episode, and later ones stored this setting
    "stage1": {"pasted_share": 0, "erased_share": 0, "blank_share": 0, "absent_share": 0},
    **{f"stage{number}.augment": {"camera": 0, "tint": 0, "blur": 0, "overlay": 0} for number in (1, 2)},
    "stage2": {"flow_time_power": 1, "committed_share": 0.25, "usual_stride_share": 0},
    "stage2.regularise": dict.fromkeys(
        (
            "views",
            "appearance",
            "motion",
            "displacement",
            "gripper",
            "feature_noise",
            "geometry_noise",
            "state_noise",
            "camera",
        ),
        0,
    ),
}


def migrated(document: Any) -> Any:
    """Returns a header, or a document that has a `config`, in the current format. Any other is returned unchanged."""
    if not isinstance(document, dict) or not isinstance(document.get("config"), dict):
        return document
    if document.get("format_version") in (1, 2, 3):
        document = _to_version_4(document)
    if document.get("format_version") in (1, 2, 3, 4):
        document = _to_version_5(document)
    if document.get("format_version") in (1, 2, 3, 4, 5):
        # Finding more boxes would change the masks that an older run was trained on.
        document = document | {"config": merge(document["config"], {"annotate.by_example": False})}
    return document


def object_id(phrase: str, number: int = 0) -> str:
    """Returns the id of a new object. `number` tells apart the objects that were first given the same phrase.

    Versions before 6 stored no ids, so their files agree on an object only through this function.
    """
    return digest(phrase, number)[:10]


def identified_tracks(quality: Any) -> Any:
    """Returns the contents of a `quality.json` with an object id for every track, which version 6 added."""
    with suppress(AttributeError, KeyError, TypeError):  # Validation reports a malformed file.
        for tracks in quality["episodes"].values():
            phrases = [track["phrase"] for track in tracks]
            for n, track in enumerate(tracks):
                if "object_id" not in track:
                    track["object_id"] = object_id(phrases[n], phrases[:n].count(phrases[n]))
    return quality


def identified_boxes(review: Any, read_phrases: Callable[[], dict[int, list[str]]]) -> Any:
    """Returns the contents of a `review.json` in which every drawn box names its object by id, as from version 6 on.

    Older boxes have a phrase, and a position that tells equal phrases apart. `read_phrases` returns the phrases of each
    episode's tracks.
    """
    with suppress(AttributeError, KeyError, TypeError):  # Validation reports a malformed file.
        old = [box for box in review["boxes"] if "object_id" not in box]
        phrases = read_phrases() if old else {}
        for box in old:
            phrase = box.pop("phrase")
            track = box.pop("track")
            matches = [n for n, text in enumerate(phrases.get(box["episode"], ())) if text == phrase]
            box["object_id"] = object_id(phrase, matches.index(track) if track in matches else 0)
    return review


def _to_version_5(document: dict[str, Any]) -> dict[str, Any]:
    config = document["config"]
    if "datasets" in document:
        # Older versions did not store which settings the user chose, so take those that differ from the preset.
        stored = validate(Config, config, "the run's settings")
        defaults = flatten(preset_config(stored.preset))
        given = [key for key, value in flatten(stored).items() if str(value).partition("@")[0] != str(defaults[key])]
        return document | {"given": ["preset", *given]}
    parents = document.get("parents", {})
    if "demonstrations" in parents:
        held_out = config.get("training", {}).get("held_out")
        parents = parents | {"episodes": record_name(parents["demonstrations"], parents["annotations"], held_out)}
        settled = {"stage1.frame_stride": 1, "stage2.frame_stride": 1}
        config = merge(config, settled | {"stage2.lora_rank": config["stage2"].get("lora_rank") or 0})
    if document.get("kind") == "policy":
        spec = document["info"]["spec"]
        steps = merge(Config().policy.model_dump(), config["policy"])["future_steps"]
        config = merge(config, {"policy.horizon": spec["horizon"]})
        spec = spec | {
            "replan": spec.get("replan") or max(1, spec["horizon"] // 2),
            "forecast_steps": spec.get("forecast_steps") or list(range(1, steps + 1)),
        }
        document = document | {"info": document["info"] | {"spec": spec}}
    return document | {"config": config, "parents": parents}


def record_name(demonstrations: str, annotations: str, held_out: float | None) -> str:
    """Returns the name of the episode record for a stage of version 4 or earlier, which stored only these hashes.

    `run_migration.upgrade` writes the record under this name.
    """
    return digest(demonstrations, annotations, None if held_out is None else float(held_out))


def _to_version_4(document: dict[str, Any]) -> dict[str, Any]:
    config = merge(merge({}, _BEFORE_4), document["config"])
    if config["policy"]["relative_actions"]:
        config["policy"]["relative_actions"] = "joints"
    stage2 = config["stage2"]
    stage2.pop("self_labelling", None)
    stage2["regularise"]["identity"] = stage2.pop("reference_dropout", 0)
    stage2["regularise"]["words"] = 0.5 if stage2.pop("stray_tokens", 0) else 0
    document = document | {"config": config}
    if document.get("kind") == "policy":
        document["info"] = document["info"] | {"spec": _spec_to_version_4(document["info"]["spec"])}
    return document


def _spec_to_version_4(spec: dict[str, Any]) -> dict[str, Any]:
    """Adds a description of the robot to an older policy's spec, as far as the stored values allow."""
    low = spec["states"]["minimum"]
    high = spec["states"]["maximum"]
    spans = [most - least for least, most in zip(spec["actions"]["minimum"], spec["actions"]["maximum"], strict=True)]
    motion = spec.get("motion") or {"kinds": ["unknown"] * len(spans), "largest_change": spans, "leads": []}
    # Older versions did not store the robot. They recognised LIBERO by the last two state values, its fingers.
    has_fingers = len(low) == 8 and max(map(abs, low[6:] + high[6:])) < 0.05 and low[7] < 0 < high[6]
    kept = {key: value for key, value in spec.items() if key != "action_names"}
    names = {"actions": {"names": spec.get("action_names", [])}}
    return kept | {"motion": motion | names, "is_libero": len(spans) == 7 and has_fingers}
