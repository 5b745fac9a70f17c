"""`open_dataset`: finding a dataset, reading it by its format, applying the settings, and joining several."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from objdream.core.config import DataConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.joining import joined
from objdream.core.data.lerobot import INFO_FILE, read_lerobot
from objdream.core.errors import ObjDreamError
from objdream.core.hub import download, is_hub_id
from objdream.core.settings import validate

HDF5_PATTERNS = ("[!.]*.hdf5", "[!.]*.h5")
HDF5_DEPTH = 4  # RoboTwin's is <task>/<config>/data/episode0.hdf5


def open_dataset(*sources: str | Path, skip_faulty: bool = False, **settings: Any) -> Dataset:
    """The episodes in LeRobot, LIBERO or RoboTwin datasets, each named by its path or Hugging Face id.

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
    if (path / INFO_FILE).is_file():
        return read_lerobot(path, config)
    patterns = ["*/" * depth + name for depth in range(HDF5_DEPTH) for name in HDF5_PATTERNS]
    if files := [path] if path.is_file() else sorted(file for pattern in patterns for file in path.glob(pattern)):
        from objdream.core.data.hdf5 import read_hdf5

        return read_hdf5(path, files, config)
    inner = sorted(str(file.parents[1]) for file in path.glob(f"*/{INFO_FILE}"))
    hint = f": name those inside it, such as {inner[0]}" if inner else ""
    raise ObjDreamError(f"{path} is not a dataset: it has neither LeRobot's {INFO_FILE} nor HDF5 files{hint}")


def _with_settings(dataset: Dataset, config: DataConfig) -> Dataset:
    given = {key: value for key in ("orientation", "bgr", "gripper") if (value := getattr(config, key)) is not None}
    width = dataset[0].actions.shape[1]
    if config.gripper and not all(-width <= each < width for each in config.gripper.dimensions):
        raise ObjDreamError(f"data.gripper.dimensions must count from 0 within an action, which has {width}")

    def adjusted(episode: Episode) -> Episode:
        if given:
            episode = replace(episode, conventions=episode.conventions.model_copy(update=given))
        if config.instruction and not episode.instruction.strip():
            episode = replace(episode, instruction=config.instruction)
        if shift := config.action_shift:
            episode = replace(episode, actions=episode.actions[shift:], states=episode.states[:-shift])
        return episode

    short = [each.index for each in dataset if len(each) <= config.action_shift]
    dataset = dataset.with_faults({index: f"episode {index} is too short for data.action_shift" for index in short})
    episodes = list(map(adjusted, dataset))
    fps = config.fps or dataset.fps
    return replace(dataset, episodes=episodes, fps=fps, robot=config.robot or dataset.robot, settings=config)
