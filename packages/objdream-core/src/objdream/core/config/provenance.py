"""Which settings each stage's result is made from. A setting is named by its dotted key."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from objdream.core.config.overrides import merge, validate
from objdream.core.config.schema import Config

SECTIONS = {
    1: ("encoder", "stage1"),
    2: ("encoder", "vlm", "policy", "components", "data", "stage2"),
    3: ("stage3",),
}
# One stage can be trained with other values of these than the stage before it had.
SHARED = {
    1: ("seed", "training.held_out", "training.start_from"),
    2: ("seed", "training.held_out", "training.start_from"),
    3: ("seed",),
}
LENGTHS = ("steps", "epochs", "least_steps", "most_steps", "hours")
# A stage fills these in where they are unset, and stores its choice.
SETTLED = ("batch_size", "lora_rank", "frame_stride", "horizon")
# These change how a result is computed, and not what it is.
_COMPUTATION = ("micro_batch", "checkpointing", "cache_gb")
# These change how episodes are read. The record of episodes tells whether they had any effect.
READING = tuple(
    f"data.{name}"
    for name in (
        *("camera", "cameras", "action", "state", "action_shift", "instruction", "fps"),
        *("video_timing", "rotation_tags", "orientation", "bgr"),
    )
)


def flatten(config: Config) -> dict[str, Any]:
    """Returns every setting's JSON value."""

    def leaves(section: BaseModel, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, field in type(section).model_fields.items():
            if isinstance(field.default, BaseModel):
                yield from leaves(getattr(section, name), values[name], f"{prefix}{name}.")
            else:
                yield prefix + name, values[name]

    return dict(leaves(config, config.model_dump(mode="json"), ""))


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Returns `config` with these settings replaced. Unlike an override, a mapping is not merged with the old one."""
    cleared = merge(config.model_dump(), dict.fromkeys(values))
    return validate(Config, merge(cleared, values), "settings")


def used_settings(config: Config, stage: int) -> dict[str, Any]:
    """Returns the settings that the stage's result depends on."""
    return {
        key: value
        for key, value in flatten(config).items()
        if (key in SHARED[stage] or key.partition(".")[0] in SECTIONS[stage]) and last_name(key) not in _COMPUTATION
    }


def differences(trained: Config, wanted: Config, stage: int) -> dict[str, tuple[Any, Any]]:
    """Returns the trained and the wanted value of each of the stage's settings in which they differ."""
    before = flatten(trained)
    return {
        key: (before[key], value)
        for key, value in used_settings(wanted, stage).items()
        if value != before[key] and not (value is None and last_name(key) in SETTLED)
    }


def as_trained(wanted: Config, results: Mapping[int, Config]) -> Config:
    """Returns `wanted`, with the value that a stage's result was made with wherever that is another."""
    config = wanted
    for stage, trained in sorted(results.items()):
        config = with_values(config, {key: own for key, (own, _) in differences(trained, config, stage).items()})
    if results:
        config = with_values(config, {"preset": results[max(results)].preset})
    return config


def is_length(key: str) -> bool:
    return last_name(key) in LENGTHS


def last_name(key: str) -> str:
    return key.rpartition(".")[2]
