"""Reads the HDF5 files of ACT, ALOHA and Mobile ALOHA, with raw or compressed pictures."""

from numbers import Real
from pathlib import Path
from typing import Any

import h5py

from objdream.core.config.schema import DataConfig, Gripper
from objdream.core.data.conventions import Conventions
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.formats.hdf5_parts import Recording, arm_names, check_lengths, read_arrays, read_string
from objdream.core.data.pictures import Hdf5Pictures
from objdream.core.errors import ErrorCode, ObjDreamError

FPS = 50
JOINT_NAMES = (*arm_names("left_", 6), *arm_names("right_", 6))
BASE_NAMES = ("base_linear_vel", "base_angular_vel")
GRIPPERS = (6, 13)
GRIPPER_TOLERANCE = 0.5  # ALOHA's gripper values run from 0 to 1, give or take this much.
EXTERNAL = ("cam_high", "top")


def matches(file: Any) -> bool:
    """Returns whether an open HDF5 file has ALOHA's layout."""
    return "observations/qpos" in file


def read(file: Any, path: Path, index: int, config: DataConfig) -> Recording:
    """Reads an open file as the single episode `index`."""
    has_base = "base_action" in file
    actions = read_arrays(file, ["action", "base_action"] if has_base else ["action"], path, index)
    states = read_arrays(file, ["observations/qpos"], path, index)
    check_lengths(actions, states, path, index)
    # The recorder creates its arrays first and fills them afterwards, so an interrupted file holds zeros.
    if not (actions.any() and states.any()):
        raise ObjDreamError(
            f"{path} holds only zeros as its actions or states, so it was probably not saved to its end: "
            "record the episode again",
            ErrorCode.DAMAGED_FILE,
        )
    stored = file.get("observations/images", {})
    cameras = [name for name in stored if isinstance(stored[name], h5py.Dataset) and "depth" not in name]
    sources = {name: Hdf5Pictures(path, stored[name].name, len(actions), len(actions)) for name in cameras}
    # The recorder gave RGB to OpenCV, which expects BGR, so JPEGs have red and blue swapped.
    conventions = Conventions(bgr=any(stored[name].ndim < 4 for name in cameras))
    instruction = (
        read_string(file, "instruction")
        or read_string(file, "language_instruction")
        or read_string(file, "language_raw")
    )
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
        recording.problems = [
            f"the files give no rate, so ALOHA's {FPS} Hz is assumed: add --set data.fps=HZ if that is wrong"
        ]
    return recording


def with_grippers(dataset: Dataset) -> Dataset:
    """Returns the dataset with the gripper convention "1 is open, 0 is closed", or unchanged if that does not fit.

    It fits if the robot has ALOHA's 14 joints, no gripper action is below -0.5, and the highest is from 0.5 to 1.5.

    Other arms use the same file layout with grippers in metres or radians.
    """
    if not dataset.action_names:
        return dataset
    lowest = min(episode.actions[:, GRIPPERS].min() for episode in dataset)
    highest = max(episode.actions[:, GRIPPERS].max() for episode in dataset)
    if lowest < -GRIPPER_TOLERANCE or not 1 - GRIPPER_TOLERANCE < highest < 1 + GRIPPER_TOLERANCE:
        return dataset
    return dataset.with_conventions(gripper=Gripper(open=1, closed=0, dimensions=GRIPPERS))
