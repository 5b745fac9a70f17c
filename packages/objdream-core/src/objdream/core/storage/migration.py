"""Bringing a stored header or JSON document to the present format version, as it is read."""

from typing import Any

from objdream.core.config.overrides import merge, preset_config, validate
from objdream.core.config.provenance import flatten
from objdream.core.config.schema import Config
from objdream.core.utils.files import digest

# The values of version 4's new settings with which a model is built and run as it was before.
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
    """Returns the document in today's form. Only one that has a `config` has ever changed."""
    if not isinstance(document, dict) or not isinstance(document.get("config"), dict):
        return document
    if document.get("format_version") in (1, 2, 3):
        document = _to_version_4(document)
    if document.get("format_version") in (1, 2, 3, 4):
        document = _to_version_5(document)
    return document


def _to_version_5(document: dict[str, Any]) -> dict[str, Any]:
    config = document["config"]
    if "datasets" in document:
        # What the user chose was not stored, so it is taken to be whatever is not the preset's.
        own = validate(Config, config, "the run's settings")
        usual = flatten(preset_config(own.preset))
        given = [key for key, value in flatten(own).items() if str(value).partition("@")[0] != str(usual[key])]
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
    """Names the record of episodes that `upgrade` writes for a stage that stored only these hashes."""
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
        document["info"] = document["info"] | {"spec": _spec(document["info"]["spec"])}
    return document


def _spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Returns a policy's spec with a description of its robot, as far as the stored one can give that."""
    low, high = spec["states"]["minimum"], spec["states"]["maximum"]
    spans = [most - least for least, most in zip(spec["actions"]["minimum"], spec["actions"]["maximum"], strict=True)]
    motion = spec.get("motion") or {"kinds": ["unknown"] * len(spans), "largest_change": spans, "leads": []}
    # These versions did not store the robot, and went by the two fingers that end LIBERO's state.
    has_fingers = len(low) == 8 and max(map(abs, low[6:] + high[6:])) < 0.05 and low[7] < 0 < high[6]
    kept = {key: value for key, value in spec.items() if key != "action_names"}
    names = {"actions": {"names": spec.get("action_names", [])}}
    return kept | {"motion": motion | names, "is_libero": len(spans) == 7 and has_fingers}
