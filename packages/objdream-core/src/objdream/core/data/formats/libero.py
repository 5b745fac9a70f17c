"""Reads LIBERO's HDF5 files, as published or regenerated without no-ops."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from objdream.core.config.schema import DataConfig, Orientation
from objdream.core.data.conventions import LIBERO_GRIPPER, Conventions, is_libero
from objdream.core.data.dataset import Episode
from objdream.core.data.formats.hdf5_parts import Recording, check_lengths, demo_groups, read_arrays, read_string
from objdream.core.data.formats.libero_orientation import infer_orientation
from objdream.core.data.formats.libero_robot import ACTION_NAMES, LIBERO, STATE_NAMES
from objdream.core.data.pictures import Hdf5Pictures

FPS = 20
CAMERAS = ("agentview_rgb", "eye_in_hand_rgb")
STATE = ("obs/ee_pos", "obs/ee_ori", "obs/gripper_states")


def matches(file: Any) -> bool:
    """Returns whether an open HDF5 file has LIBERO's layout."""
    return any(all(key in demo for key in STATE) for demo in demo_groups(file.get("data")).values())


def read(file: Any, path: Path, base: int, config: DataConfig) -> Recording:
    """Reads an open file. Demonstration n becomes episode `base + n`.

    In an original file, each observation is paired with the next row's action, so an episode has one row fewer.
    """
    data = file["data"]
    is_original = "problem_info" in data.attrs
    is_simulated = is_libero(config.robot or LIBERO)
    convention = read_string(data, "macros_image_convention")
    orientation: Orientation = "upright" if convention == "opencv" else "upside_down"
    conventions = Conventions(orientation=orientation, gripper=LIBERO_GRIPPER if is_simulated else None)
    instruction = _instruction(data, path)

    def read_episode(demo: Any, index: int) -> Episode:
        actions = read_arrays(demo, ["actions"], path, index)
        states = read_arrays(demo, STATE, path, index)
        check_lengths(actions, states, path, index)
        stored = len(actions)
        if is_original:  # An observation was saved after its row's action, so it pairs with the next action.
            actions = actions[1:]
            states = states[:-1]
        cameras = [camera for camera in CAMERAS if camera in demo["obs"]]
        sources = {camera: Hdf5Pictures(path, f"{demo.name}/obs/{camera}", len(actions), stored) for camera in cameras}
        return Episode(index, instruction, actions, states, sources, conventions)

    recording = Recording(FPS, LIBERO, CAMERAS[0], ACTION_NAMES, STATE_NAMES)
    recording.add_demos(data, path, base, read_episode)
    # Some scripts that regenerate the files turn the pictures and others do not, and none records which.
    if is_simulated and recording.episodes and not (is_original or convention or config.orientation):
        shown = infer_orientation(recording.episodes, CAMERAS[0])
        turned = conventions.model_copy(update={"orientation": shown or orientation})
        recording.episodes = [replace(episode, conventions=turned) for episode in recording.episodes]
        recording.is_orientation_known = shown is not None
        recording.is_regenerated = True
    return recording


def _instruction(data: Any, path: Path) -> str:
    """Returns the instruction from the file's name, as LIBERO's evaluation does.

    The instruction stored in the file often differs, and is used only if the name does not end in `_demo`.
    """
    if not path.stem.endswith("_demo") and (problem := read_string(data, "problem_info")):  # The file was renamed.
        return "".join(json.loads(problem)["language_instruction"]).strip('"')
    return re.sub(r"^.*SCENE\d+_|_demo$", "", path.stem).replace("_", " ")
