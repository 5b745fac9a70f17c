"""`open_dataset`: finding a dataset, reading it by its format, applying the settings, and joining several."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from objdream.core.config.overrides import validate
from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.formats.lerobot import read_lerobot
from objdream.core.data.formats.libero_robot import robot_name
from objdream.core.data.joining import joined
from objdream.core.errors import ObjDreamError
from objdream.core.utils.hub import LEROBOT_INFO, download, is_hub_id

HDF5_PATTERNS = ("[!.]*.hdf5", "[!.]*.h5")
# RoboTwin's are <task>/<config>/data/episode0.hdf5, and in its current layout one folder deeper.
HDF5_DEPTHS = (range(4), range(4, 6))
PLACEHOLDERS = {"", "none", "null", "nan", "na"}  # what writers put where there is no instruction


def open_dataset(*sources: str | Path, skip_faulty: bool = False, **settings: Any) -> Dataset:
    """The episodes in LeRobot or HDF5 datasets, each named by its path or Hugging Face id.

    `settings` are those of the `data` section. An episode whose rows cannot be read is an error or, with
    `skip_faulty`, is left out and named in `faults`.
    """
    if not sources:
        raise ObjDreamError("name at least one dataset")
    config = validate(DataConfig, settings, "data")
    dataset = joined([_with_settings(_read(locate_dataset(source), config), config) for source in sources])
    if dataset.faults and not skip_faulty:
        raise ObjDreamError(next(iter(dataset.faults.values())))
    return dataset


def locate_dataset(source: str | Path) -> Path:
    """Its path on this machine, after a download if it is `owner/name` or `owner/name@revision` on the Hub."""
    if (path := Path(source).expanduser()).exists():
        return path
    if not is_hub_id(source):
        raise ObjDreamError(f"{source} does not exist: name a dataset's folder, its HDF5 file or its Hugging Face id")
    return download(source, "dataset")


def _read(path: Path, config: DataConfig) -> Dataset:
    if (path / LEROBOT_INFO).is_file():
        return read_lerobot(path, config)
    if files := [path] if path.is_file() else _hdf5_files(path):
        from objdream.core.data.formats.hdf5 import read_hdf5

        return read_hdf5(path, files, config)
    inner = sorted(str(file.parents[1]) for file in path.glob(f"*/{LEROBOT_INFO}"))
    hint = f": name those inside it, such as {inner[0]}" if inner else ""
    raise ObjDreamError(f"{path} is not a dataset: it has neither LeRobot's {LEROBOT_INFO} nor HDF5 files{hint}")


def _hdf5_files(folder: Path) -> list[Path]:
    for depths in HDF5_DEPTHS:
        patterns = ["*/" * depth + name for depth in depths for name in HDF5_PATTERNS]
        if files := sorted(file for pattern in patterns for file in folder.glob(pattern)):
            return files
    return []


def _is_blank(instruction: str) -> bool:
    """Joining several blank annotations leaves their separators."""
    return all(re.sub(r"[\W_]", "", part).casefold() in PLACEHOLDERS for part in re.split(r"[|,;]", instruction))


def _with_settings(dataset: Dataset, config: DataConfig) -> Dataset:
    given = {key: value for key in ("orientation", "bgr", "gripper") if (value := getattr(config, key)) is not None}
    width = dataset[0].actions.shape[1]
    if config.gripper and not all(-width <= each < width for each in config.gripper.dimensions):
        raise ObjDreamError(f"data.gripper.dimensions must count from 0 within an action, which has {width}")

    def adjusted(episode: Episode) -> Episode:
        if given:
            episode = replace(episode, conventions=episode.conventions.model_copy(update=given))
        if _is_blank(episode.instruction):
            episode = replace(episode, instruction=config.instruction or "")
        if shift := config.action_shift:
            episode = replace(episode, actions=episode.actions[shift:], states=episode.states[:-shift])
        return episode

    short = [each.index for each in dataset if len(each) <= config.action_shift]
    dataset = dataset.with_faults({index: f"episode {index} is too short for data.action_shift" for index in short})
    episodes = list(map(adjusted, dataset))
    fps = config.fps or dataset.fps
    robot = robot_name(config.robot or dataset.robot)
    return replace(dataset, episodes=episodes, fps=fps, robot=robot, settings=config)
