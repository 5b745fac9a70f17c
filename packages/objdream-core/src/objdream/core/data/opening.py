"""`open_dataset`, which finds datasets, reads them, applies the settings and joins them into one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from objdream.core.config.overrides import validate
from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.formats.libero_robot import robot_name
from objdream.core.data.formats.registry import read_dataset
from objdream.core.data.joining import join_datasets
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.hub import download, is_hub_id

PLACEHOLDERS = {"", "none", "null", "nan", "na"}  # Recording tools write these for a missing instruction.


def open_dataset(*sources: str | Path, skip_faulty: bool = False, **settings: Any) -> Dataset:
    """Opens one or more datasets, each named by its path or its Hugging Face id, as one `Dataset`.

    The format may be LeRobot, HDF5 or one that a plug-in adds. The keyword `settings` are those of the `data` section.
    An episode that cannot be read raises `ObjDreamError` with the code `INVALID_DATASET`. With `skip_faulty`, that
    episode is left out and listed in `Dataset.faults` instead, unless no episode remains. Frames are read on demand, so
    a damaged video may raise an error only later.
    """
    if not sources:
        raise ObjDreamError("name at least one dataset")
    config = validate(DataConfig, settings, "data", ErrorCode.INVALID_SETTING)
    paths = map(locate_dataset, sources)
    dataset = join_datasets([_with_settings(read_dataset(path, config), config) for path in paths])
    if dataset.faults and not skip_faulty:
        raise ObjDreamError(next(iter(dataset.faults.values())), ErrorCode.INVALID_DATASET)
    return dataset


def locate_dataset(source: str | Path) -> Path:
    """Returns a dataset's local path. A Hugging Face id, `owner/name` or `owner/name@revision`, is downloaded first."""
    if (path := Path(source).expanduser()).exists():
        return path
    if not is_hub_id(source):
        raise ObjDreamError(
            f"{source} does not exist: name a dataset's folder, its file or its Hugging Face id", ErrorCode.NOT_FOUND
        )
    return download(source, "dataset")


def _is_blank(instruction: str) -> bool:
    """Returns whether an instruction has only placeholders and separators, as joined blank annotations do."""
    return all(re.sub(r"[\W_]", "", part).casefold() in PLACEHOLDERS for part in re.split(r"[|,;]", instruction))


def _with_settings(dataset: Dataset, config: DataConfig) -> Dataset:
    """Returns the dataset with the `data` settings applied that work in the same way for every format."""
    overrides = {key: value for key in ("orientation", "bgr", "gripper") if (value := getattr(config, key)) is not None}
    width = dataset[0].actions.shape[1]
    if config.gripper and not all(-width <= index < width for index in config.gripper.dimensions):
        raise ObjDreamError(
            f"data.gripper.dimensions must be indices into an action, which has {width} dimensions",
            ErrorCode.INVALID_SETTING,
        )

    def adjusted(episode: Episode) -> Episode:
        if overrides:
            episode = replace(episode, conventions=episode.conventions.model_copy(update=overrides))
        if _is_blank(episode.instruction):
            episode = replace(episode, instruction=config.instruction or "")
        if shift := config.action_shift:
            episode = replace(episode, actions=episode.actions[shift:], states=episode.states[:-shift])
        return episode

    short = [episode.index for episode in dataset if len(episode) <= config.action_shift]
    dataset = dataset.with_faults({index: f"episode {index} is too short for data.action_shift" for index in short})
    episodes = list(map(adjusted, dataset))
    fps = config.fps or dataset.fps
    robot = robot_name(config.robot or dataset.robot)
    return replace(dataset, episodes=episodes, fps=fps, robot=robot, settings=config)
