"""Reads robomimic's HDF5 files, which MimicGen and RoboCasa also write."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from objdream.core.config.schema import DataConfig, Gripper
from objdream.core.data.conventions import Conventions
from objdream.core.data.dataset import Episode
from objdream.core.data.formats.hdf5_parts import Recording, check_lengths, demo_groups, read_arrays, read_string
from objdream.core.data.pictures import Hdf5Pictures
from objdream.core.errors import ErrorCode, ObjDreamError, suggest

FPS = 20  # robosuite's default
EXTERNAL = "agentview_image"
POSE = ("x", "y", "z", "rx", "ry", "rz")
ARM_WIDTH = len(POSE) + 1  # Each arm's action is a pose and a gripper.
MAX_SCALED_ACTION = 1.001
AXES = {("pos", 3): ("x", "y", "z"), ("quat", 4): ("qx", "qy", "qz", "qw")}


def matches(file: Any) -> bool:
    """Returns whether an open HDF5 file has robomimic's layout."""
    return any("actions" in demo for demo in demo_groups(file.get("data")).values())


def read(file: Any, path: Path, base: int, config: DataConfig) -> Recording:
    """Reads an open file. Demonstration n becomes episode `base + n`."""
    data = file["data"]
    first = next((demo for demo in demo_groups(data).values() if _cameras(demo)), None)
    if first is None:
        raise ObjDreamError(
            f"{path} holds no pictures: render them with robomimic's dataset_states_to_obs.py",
            ErrorCode.INVALID_DATASET,
        )
    action_keys = _chosen(first, config.action, "action") or ["actions"]
    state_keys = _chosen(first["obs"], config.state, "state") or _usual_state(first["obs"], path)

    def read_episode(demo: Any, index: int) -> Episode:
        actions = read_arrays(demo, action_keys, path, index)
        states = read_arrays(demo, [f"obs/{key}" for key in state_keys], path, index)
        check_lengths(actions, states, path, index)
        rows = len(actions)
        sources = {camera: Hdf5Pictures(path, f"{demo.name}/obs/{camera}", rows, rows) for camera in _cameras(demo)}
        return Episode(index, str(_json_object(demo, "ep_meta").get("lang") or ""), actions, states, sources)

    options = _json_object(data, "env_args").get("env_kwargs") or {}
    robots = options.get("robots") or []
    recording = Recording(options.get("control_freq") or FPS)
    recording.robot = (robots if isinstance(robots, str) else "+".join(map(str, robots))) or None
    recording.external = EXTERNAL if EXTERNAL in first["obs"] else None
    recording.state_names = [name for key in state_keys for name in _state_names(key, first["obs"][key])]
    if not (options.get("control_freq") or config.fps):
        recording.problems = [
            f"the files give no rate, so robosuite's {FPS} Hz is assumed: add --set data.fps=HZ if that is wrong"
        ]
    recording.add_demos(data, path, base, read_episode)
    if recording.episodes and action_keys in (["actions"], ["actions_abs"]):
        _describe_actions(recording, options.get("controller_configs"), action_keys == ["actions_abs"])
    return recording


def _json_object(group: Any, key: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(read_string(group, key)), dict):
            return value
    return {}


def _arrays(group: Any) -> dict[str, Any]:
    return {name: array for name, array in group.items() if isinstance(array, h5py.Dataset)}


def _cameras(demo: Any) -> list[str]:
    arrays = _arrays(demo.get("obs", {}))
    return [name for name, array in arrays.items() if array.ndim == 4 and array.shape[3] == 3 and "depth" not in name]


def _chosen(group: Any, keys: Sequence[str], role: str) -> list[str]:
    """Returns the array names that a setting gives, after checking that the arrays exist."""
    for key in keys:
        if key not in group:
            raise ObjDreamError(
                f"data.{role}: there is no array {key!r}: {suggest(key, _arrays(group))}", ErrorCode.INVALID_SETTING
            )
    return list(keys)


def _usual_state(observations: Any, path: Path) -> list[str]:
    """Returns the keys of the default state: each hand's pose, or else its arm's joints, and its fingers.

    Object poses are left out, because a real robot does not know them.
    """
    keys = []
    for robot in ("robot0_", "robot1_", ""):
        arm = ("eef_pos", "eef_quat") if f"{robot}eef_pos" in observations else ("joint_pos",)
        keys += [robot + key for key in (*arm, "gripper_qpos") if robot + key in observations]
        if keys and robot == "robot1_":
            break
    if not keys:
        candidates = ", ".join(name for name, array in _arrays(observations).items() if array.ndim < 3)
        raise ObjDreamError(
            f"no array of {path} is clearly the state: choose with --set data.state=A,B from {candidates}",
            ErrorCode.INVALID_DATASET,
        )
    return keys


def _state_names(key: str, array: Any) -> list[str]:
    width = int(np.prod(array.shape[1:]))
    stem, _, last = key.rpartition("_")
    if "eef" in stem and (last, width) in AXES:
        return [f"{stem}_{axis}" for axis in AXES[last, width]]
    return [f"{key}_{number}" for number in range(width)]


def _describe_actions(recording: Recording, controller: Any, is_absolute: bool) -> None:
    """Sets the action names and the gripper convention, if the controller takes a pose and a gripper for each arm."""
    if isinstance(controller, dict) and "body_parts" in controller:  # robosuite 1.5 and later
        controller = controller["body_parts"].get("right")
    arms, rest = divmod(recording.episodes[0].actions.shape[1], ARM_WIDTH)
    if rest or not isinstance(controller, dict) or controller.get("type") != "OSC_POSE":
        return
    # Copies with absolute poses keep the settings of their originals, but deltas never leave [-1, 1].
    is_scaled = all(np.abs(episode.actions).max() <= MAX_SCALED_ACTION for episode in recording.episodes)
    is_declared = controller.get("control_delta", True) and controller.get("input_type", "delta") == "delta"
    prefix = "delta_" if is_scaled and is_declared and not is_absolute else "eef_"
    per_arm = [*(prefix + axis for axis in POSE), "gripper"]
    recording.action_names = [f"robot{arm}_{name}" for arm in range(arms) for name in per_arm]
    gripper = Gripper(open=-1, closed=1, dimensions=(*range(len(POSE), ARM_WIDTH * arms - 1, ARM_WIDTH), -1))
    recording.episodes = [replace(episode, conventions=Conventions(gripper=gripper)) for episode in recording.episodes]
