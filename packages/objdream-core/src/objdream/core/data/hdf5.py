"""Reads the HDF5 files of LIBERO, as published or without no-ops, and of RoboTwin 2.0."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import BaseModel

from objdream.core.config import DataConfig, Gripper, Orientation
from objdream.core.data.conventions import LIBERO_GRIPPER, Conventions
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.faults import finite, read_json, reading
from objdream.core.data.pictures import Hdf5Pictures
from objdream.core.errors import ObjDreamError
from objdream.core.settings import validate

TASK_STRIDE = 1000  # episode e of the n-th task has the index n * TASK_STRIDE + e
LIBERO_CAMERAS, LIBERO_STATE = ("agentview_rgb", "eye_in_hand_rgb"), ("ee_pos", "ee_ori", "gripper_states")
FPS = {"LIBERO": 20, "RoboTwin": 250 / 15}  # RoboTwin saves every 15th step of its 250 Hz physics
EXTERNAL = {"LIBERO": "agentview_rgb", "RoboTwin": "head_camera"}


class _Instructions(BaseModel):
    seen: list[str]


def read_hdf5(root: Path, files: Sequence[Path], config: DataConfig) -> Dataset:
    if config.action or config.state:
        raise ObjDreamError(f"data.action and data.state choose LeRobot columns, and {root} is HDF5: leave them unset")
    episodes: list[Episode] = []
    faults: dict[int | str, str] = {}
    kinds, tasks = set(), dict[Path, int]()
    for path in files:
        # RoboTwin has a file for each episode, and LIBERO one for each task.
        number = re.fullmatch(r"episode_?(\d+)", path.stem)
        base = TASK_STRIDE * tasks.setdefault(path.parent if number else path, len(tasks))
        try:
            with reading(path, "cannot be read as LIBERO or RoboTwin HDF5", KeyError), h5py.File(path) as file:
                if number and "joint_action" in file:
                    episodes.append(_robotwin(file, path, base + int(number[1])))
                    kinds.add("RoboTwin")
                else:
                    episodes += _libero(file["data"], path, base, faults)
                    kinds.add("LIBERO")
        except ObjDreamError as error:
            faults[base + int(number[1]) if number else str(path)] = str(error)
    if len(kinds) > 1:
        raise ObjDreamError(f"{root} holds both LIBERO and RoboTwin files, whose robots differ: name the folder of one")
    if len({episode.index for episode in episodes}) < len(episodes):
        raise ObjDreamError(f"a task in {root} has over {TASK_STRIDE} episodes: name each task as a dataset of its own")
    kind = min(kinds, default="LIBERO")
    episodes.sort(key=lambda episode: episode.index)
    return Dataset(root, f"{kind} HDF5", FPS[kind], episodes, faults=faults, robot=kind, external=EXTERNAL[kind])


def _libero(data: Any, path: Path, base: int, faults: dict[int | str, str]) -> list[Episode]:
    is_original = "problem_info" in data.attrs
    instruction = re.sub(r"^.*SCENE\d+_|_demo$", "", path.stem).replace("_", " ")
    if is_original:
        instruction = "".join(json.loads(data.attrs["problem_info"])["language_instruction"]).strip('"')
    orientation: Orientation = "upright" if data.attrs.get("macros_image_convention") == "opencv" else "upside_down"
    conventions = Conventions(orientation=orientation, gripper=LIBERO_GRIPPER)
    episodes = []
    for name, demo in data.items():
        index = base + int(name.removeprefix("demo_"))
        try:
            actions = finite(demo["actions"][()], path, "actions", index)
            states = finite(np.hstack([demo["obs"][key][()] for key in LIBERO_STATE]), path, "the state", index)
            if len(states) != len(actions) or len(actions) < 2:
                raise ObjDreamError(f"{path}: {name} has {len(actions)} actions and {len(states)} states")
        except ObjDreamError as error:
            faults[index] = str(error)
            continue
        if is_original:  # each observation was saved after its row's action, so it is the next that follows from it
            actions, states = actions[1:], states[:-1]
        cameras = [camera for camera in LIBERO_CAMERAS if camera in demo["obs"]]
        sources = {camera: Hdf5Pictures(path, f"{demo.name}/obs/{camera}", len(actions)) for camera in cameras}
        episodes.append(Episode(index, instruction, actions, states, sources, conventions))
    return episodes


def _robotwin(file: Any, path: Path, index: int) -> Episode:
    joints = finite(file["joint_action/vector"][()], path, "joint_action/vector", index)
    if len(joints) < 2:
        raise ObjDreamError(f"{path} has {len(joints)} rows, and an action is the row after its state")
    wordings = path.parent.parent / "instructions" / f"{path.stem}.json"
    instruction, *_ = validate(_Instructions, read_json(wordings), str(wordings)).seen or [""]
    cameras = [camera for camera, group in file["observation"].items() if "rgb" in group]
    sources = {camera: Hdf5Pictures(path, f"observation/{camera}/rgb", len(joints) - 1) for camera in cameras}
    left_arm = file["joint_action/left_arm"].shape[1] if "joint_action/left_arm" in file else joints.shape[1] // 2 - 1
    # OpenCV took the simulator's RGB for BGR when it made the JPEGs.
    is_encoded = any(file[source.name].ndim < 4 for source in sources.values())
    conventions = Conventions(bgr=is_encoded, gripper=Gripper(open=1, closed=0, dimensions=(left_arm, -1)))
    return Episode(index, instruction, joints[1:], joints[:-1], sources, conventions)
