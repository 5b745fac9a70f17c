"""Reads RoboTwin 2.0's HDF5 files: the current layout, which is XPolicyLab's, and the earlier one."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from objdream.core.config.overrides import validate
from objdream.core.config.schema import DataConfig, Gripper
from objdream.core.data.conventions import Conventions
from objdream.core.data.dataset import Episode
from objdream.core.data.faults import read_json
from objdream.core.data.formats.hdf5_parts import Recording, arm_names, check_lengths, read_arrays, read_string
from objdream.core.data.pictures import Hdf5Pictures
from objdream.core.errors import ErrorCode, ObjDreamError

PHYSICS_HZ = 250
USUAL_STRIDE = 15  # The number of physics steps from one row to the next.
RGB_MARK = b"XPL-RGB1"
# Maps the current layout's camera names to the simulator's, so that both layouts give the same policy.
CAMERAS = {
    "cam_head": "head_camera",
    "cam_left_wrist": "left_camera",
    "cam_right_wrist": "right_camera",
    "cam_third_view": "front_camera",
}


class _Instructions(BaseModel):
    seen: list[str]


def matches(file: Any) -> bool:
    """Returns whether an open HDF5 file has either of RoboTwin's layouts."""
    return "joint_action" in file or all(key in file for key in ("state", "action", "vision"))


def read(file: Any, path: Path, index: int, config: DataConfig) -> Recording:
    """Reads an open file as the single episode `index`."""
    return (
        _read_earlier_layout(file, path, index) if "joint_action" in file else _read_current_layout(file, path, index)
    )


def _read_earlier_layout(file: Any, path: Path, index: int) -> Recording:
    joints = read_arrays(file, ["joint_action/vector"], path, index)
    if len(joints) < 2:
        raise ObjDreamError(
            f"{path} has too few rows ({len(joints)}). It needs two, since each action is the next row's joints: "
            "collect the episode again",
            ErrorCode.INVALID_DATASET,
        )
    width = joints.shape[1]
    left_arm = file["joint_action/left_arm"].shape[1] if "joint_action/left_arm" in file else width // 2 - 1
    names = [*arm_names("left_", left_arm), *arm_names("right_", width - left_arm - 2)]
    cameras = [camera for camera, group in file["observation"].items() if "rgb" in group]
    sources = {name: Hdf5Pictures(path, f"observation/{name}/rgb", len(joints) - 1, len(joints)) for name in cameras}
    conventions = _conventions(file, path, sources, names)
    episode = Episode(index, _instruction(file, path), joints[1:], joints[:-1], sources, conventions)
    return Recording(PHYSICS_HZ / USUAL_STRIDE, "RoboTwin", "head_camera", names, names, [episode])


def _read_current_layout(file: Any, path: Path, index: int) -> Recording:
    sides = [side for side in ("left_", "right_", "") if f"state/{side}arm_joint_states" in file]
    if not sides:
        raise ObjDreamError(
            f"{path} holds no joints: collect the dataset again with joint states, or convert it to LeRobot",
            ErrorCode.INVALID_DATASET,
        )
    keys = [f"{side}{part}_joint_states" for side in sides for part in ("arm", "ee")]
    states = read_arrays(file["state"], keys, path, index)
    actions = read_arrays(file["action"], keys, path, index)
    check_lengths(actions, states, path, index)
    names = [name for key in keys for name in _names(key, file["action"][key].size // len(actions))]
    sources = {
        CAMERAS.get(camera, camera): Hdf5Pictures(path, f"vision/{camera}/colors", len(actions), len(actions))
        for camera, group in file["vision"].items()
        if "colors" in group
    }
    episode = Episode(
        index, _instruction(file, path), actions, states, sources, _conventions(file, path, sources, names)
    )
    frequency = float(file["additional_info/frequency"][()]) if "additional_info/frequency" in file else 0
    frequency = frequency if frequency > 0 else USUAL_STRIDE
    # RoboTwin stores its stride as "frequency". Other tools that write this layout store a rate in hertz.
    is_robotwin = read_string(file, "source_format") == "RoboTwin" or frequency == USUAL_STRIDE
    fps = PHYSICS_HZ / frequency if is_robotwin else frequency
    external = "head_camera" if "head_camera" in sources else None
    state_names = names if states.shape[1] == len(names) else ()
    return Recording(fps, "RoboTwin" if is_robotwin else None, external, names, state_names, [episode])


def _names(key: str, width: int) -> list[str]:
    if key.endswith("arm_joint_states"):
        return arm_names(key.removesuffix("arm_joint_states"), width)[:-1]
    side = key.removesuffix("ee_joint_states")
    return [f"{side}gripper"] if width == 1 else [f"{side}hand_joint_{number}" for number in range(width)]


def _conventions(file: Any, path: Path, sources: Mapping[str, Hdf5Pictures], names: Sequence[str]) -> Conventions:
    # Older RoboTwin versions gave RGB to OpenCV, which expects BGR. Newer versions mark their correct JPEGs.
    arrays = [file[source.name] for source in sources.values()]
    swapped = {array.ndim < 4 and RGB_MARK not in bytes(array[0]) for array in arrays if len(array)}
    if len(swapped) > 1:
        raise ObjDreamError(
            f"the cameras of {path} store their colours in different orders: collect the episode again",
            ErrorCode.INVALID_DATASET,
        )
    grippers = [position for position, name in enumerate(names) if name.endswith("gripper")]
    dimensions = tuple(-1 if position == len(names) - 1 else position for position in grippers)
    return Conventions(bgr=any(swapped), gripper=Gripper(open=1, closed=0, dimensions=dimensions) if grippers else None)


def _instruction(file: Any, path: Path) -> str:
    """Returns the first of the episode's instructions that are meant for training, or "" if there is none.

    They are the `seen` list of the episode's JSON file or, without that file, the instructions in the HDF5 file.
    """
    for folder in ("instructions", "instruction"):
        if (wordings := path.parent.parent / folder / f"{path.stem}.json").exists():
            return next(
                iter(validate(_Instructions, read_json(wordings), str(wordings), ErrorCode.INVALID_DATASET).seen), ""
            )
    stored = read_string(file, "instructions") or read_string(file, "instruction")
    with suppress(ValueError):
        if isinstance(listed := json.loads(stored), list):
            return str(listed[0]) if listed else ""
    return stored
