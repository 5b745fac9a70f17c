"""Reads the HDF5 files of ACT, ALOHA and Mobile ALOHA, with raw or compressed pictures."""

from numbers import Real
from pathlib import Path
from typing import Any

import h5py

from objdream.core.config.schema import DataConfig, Gripper
from objdream.core.data.conventions import Conventions
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.formats.hdf5_parts import Recording, arm_names, require_pairs, side_by_side, text
from objdream.core.data.pictures import Hdf5Pictures
from objdream.core.errors import ObjDreamError

FPS = 50
JOINT_NAMES = (*arm_names("left_", 6), *arm_names("right_", 6))
BASE_NAMES = ("base_linear_vel", "base_angular_vel")
GRIPPERS = (6, 13)
EXTERNAL = ("cam_high", "top")


def matches(file: Any) -> bool:
    return "observations/qpos" in file


def read(file: Any, path: Path, index: int, config: DataConfig) -> Recording:
    has_base = "base_action" in file
    actions = side_by_side(file, ["action", "base_action"] if has_base else ["action"], path, index)
    states = side_by_side(file, ["observations/qpos"], path, index)
    require_pairs(actions, states, path, index)
    # The recorder makes its arrays first and fills them afterwards.
    if not (actions.any() and states.any()):
        raise ObjDreamError(f"{path} was not saved to its end, and holds only zeros: record the episode again")
    stored = file.get("observations/images", {})
    cameras = [name for name in stored if isinstance(stored[name], h5py.Dataset) and "depth" not in name]
    sources = {name: Hdf5Pictures(path, stored[name].name, len(actions), len(actions)) for name in cameras}
    # OpenCV took the recorder's RGB for BGR when it made the JPEGs.
    conventions = Conventions(bgr=any(stored[name].ndim < 4 for name in cameras))
    instruction = text(file, "instruction") or text(file, "language_instruction") or text(file, "language_raw")
    recording = Recording(FPS, episodes=[Episode(index, instruction, actions, states, sources, conventions)])
    recording.external = next((name for name in EXTERNAL if name in cameras), None)
    action_names = JOINT_NAMES + BASE_NAMES * has_base
    if (actions.shape[1], states.shape[1]) == (len(action_names), len(JOINT_NAMES)):
        recording.robot = "ALOHA"
        recording.action_names = action_names
        recording.state_names = JOINT_NAMES
    rates = [file.attrs.get(key) for key in ("fps", "frame_rate")]
    if stated := [float(rate) for rate in rates if isinstance(rate, Real) and float(rate) > 0]:
        recording.fps = stated[0]
    elif not config.fps:
        recording.problems = [f"the files give no rate, so ALOHA's {FPS} Hz is taken: --set data.fps if it was another"]
    return recording


def with_grippers(dataset: Dataset) -> Dataset:
    """Adds ALOHA's gripper values where the actions have them. Other arms use this layout with metres or radians."""
    if not dataset.action_names:
        return dataset
    lowest = min(episode.actions[:, GRIPPERS].min() for episode in dataset)
    highest = max(episode.actions[:, GRIPPERS].max() for episode in dataset)
    if lowest < -0.5 or not 0.5 < highest < 1.5:
        return dataset
    return dataset.with_conventions(gripper=Gripper(open=1, closed=0, dimensions=GRIPPERS))
