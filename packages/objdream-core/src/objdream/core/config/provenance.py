"""Tells which settings the result of each training stage depends on.

A setting is named by its dotted key, such as `stage2.steps`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from objdream.core.config.overrides import merge, validate
from objdream.core.config.schema import Config

# The sections of the settings that each stage's result depends on.
SECTIONS = {
    1: ("encoder", "stage1"),
    2: ("encoder", "vlm", "policy", "components", "data", "stage2"),
    3: ("stage3",),
}
# Single settings that several stages depend on. A stage may be trained with other values than the stage before it.
CROSS_STAGE_SETTINGS = {
    1: ("seed", "training.held_out", "training.start_from"),
    2: ("seed", "training.held_out", "training.start_from"),
    3: ("seed",),
}
# The settings that decide how long a stage trains.
LENGTHS = ("steps", "epochs", "least_steps", "most_steps", "hours")
# If one of these settings is unset, the stage chooses a value and stores that value with its result.
_CHOSEN_BY_STAGE = ("batch_size", "lora_rank", "frame_stride", "horizon")
# These settings change the speed and memory use of training. Changing them does not make a result out of date.
_COMPUTATION = ("micro_batch", "checkpointing", "cache_gb")
# These settings change how episodes are read. The `EpisodeRecord` tells whether a change had any effect.
DATA_READING_SETTINGS = (
    "data.camera",
    "data.cameras",
    "data.action",
    "data.state",
    "data.action_shift",
    "data.instruction",
    "data.fps",
    "data.video_timing",
    "data.rotation_tags",
    "data.orientation",
    "data.bgr",
)


def flatten(config: Config) -> dict[str, Any]:
    """Returns a dictionary from every setting's dotted key to its JSON value."""

    def leaves(section: BaseModel, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, field in type(section).model_fields.items():
            if isinstance(field.default, BaseModel):
                yield from leaves(getattr(section, name), values[name], f"{prefix}{name}.")
            else:
                yield prefix + name, values[name]

    return dict(leaves(config, config.model_dump(mode="json"), ""))


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Returns a copy of `config` in which the settings named by the dotted keys of `values` are replaced.

    A value that is a mapping replaces the old mapping completely, whereas `override` would merge the two.
    """
    cleared = merge(config.model_dump(), dict.fromkeys(values))
    return validate(Config, merge(cleared, values), "settings")


def used_settings(config: Config, stage: int) -> dict[str, Any]:
    """Returns the settings that the stage's result depends on."""
    return {
        key: value
        for key, value in flatten(config).items()
        if (key in CROSS_STAGE_SETTINGS[stage] or key.partition(".")[0] in SECTIONS[stage])
        and last_name(key) not in _COMPUTATION
    }


def differences(trained: Config, wanted: Config, stage: int) -> dict[str, tuple[Any, Any]]:
    """Returns `{key: (trained value, wanted value)}` for the settings of `stage` that differ between the two.

    A setting that the stage chooses for itself does not count as different while it is unset in `wanted`.
    """
    before = flatten(trained)
    return {
        key: (before[key], value)
        for key, value in used_settings(wanted, stage).items()
        if value != before[key] and not (value is None and last_name(key) in _CHOSEN_BY_STAGE)
    }


def as_trained(wanted: Config, results: Mapping[int, Config]) -> Config:
    """Returns `wanted`, with every setting that a finished stage depends on put back to its trained value.

    `results` maps the number of each finished stage to the settings that it was trained with. An unset setting that the
    stage chose for itself, such as `batch_size`, stays unset.
    """
    config = wanted
    for stage, trained in sorted(results.items()):
        trained_values = {key: value for key, (value, _) in differences(trained, config, stage).items()}
        config = with_values(config, trained_values)
    if results:
        config = with_values(config, {"preset": results[max(results)].preset})
    return config


def is_length(key: str) -> bool:
    """Returns whether the setting decides how long a stage trains."""
    return last_name(key) in LENGTHS


def last_name(key: str) -> str:
    """Returns the last part of a dotted key, such as `steps` for `stage2.steps`."""
    return key.rpartition(".")[2]
