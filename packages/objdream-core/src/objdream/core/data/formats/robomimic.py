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
from objdream.core.data.formats.hdf5_parts import Recording, demos, require_pairs, side_by_side, text
from objdream.core.data.pictures import Hdf5Pictures
from objdream.core.errors import ObjDreamError, suggest

FPS = 20  # robosuite's own
EXTERNAL = "agentview_image"
POSE = ("x", "y", "z", "rx", "ry", "rz")
AXES = {("pos", 3): ("x", "y", "z"), ("quat", 4): ("qx", "qy", "qz", "qw")}


def matches(file: Any) -> bool:
    return any("actions" in demo for demo in demos(file.get("data")).values())


def read(file: Any, path: Path, base: int, config: DataConfig) -> Recording:
    data = file["data"]
    first = next((demo for demo in demos(data).values() if _cameras(demo)), None)
    if first is None:
        raise ObjDreamError(f"{path} holds no pictures: render them with robomimic's dataset_states_to_obs.py")
    action_keys = _chosen(first, config.action, "action") or ["actions"]
    state_keys = _chosen(first["obs"], config.state, "state") or _usual_state(first["obs"], path)

    def episode(demo: Any, index: int) -> Episode:
        actions = side_by_side(demo, action_keys, path, index)
        states = side_by_side(demo, [f"obs/{key}" for key in state_keys], path, index)
        require_pairs(actions, states, path, index)
        rows = len(actions)
        sources = {camera: Hdf5Pictures(path, f"{demo.name}/obs/{camera}", rows, rows) for camera in _cameras(demo)}
        return Episode(index, str(_object(demo, "ep_meta").get("lang") or ""), actions, states, sources)

    options = _object(data, "env_args").get("env_kwargs") or {}
    robots = options.get("robots") or []
    recording = Recording(options.get("control_freq") or FPS)
    recording.robot = (robots if isinstance(robots, str) else "+".join(map(str, robots))) or None
    recording.external = EXTERNAL if EXTERNAL in first["obs"] else None
    recording.state_names = [name for key in state_keys for name in _state_names(key, first["obs"][key])]
    if not (options.get("control_freq") or config.fps):
        recording.problems = [f"the files give no rate, so robosuite's {FPS} Hz is taken: --set data.fps otherwise"]
    recording.add_demos(data, path, base, episode)
    if recording.episodes and action_keys in (["actions"], ["actions_abs"]):
        _describe_actions(recording, options.get("controller_configs"), action_keys == ["actions_abs"])
    return recording


def _object(group: Any, key: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text(group, key)), dict):
            return value
    return {}


def _arrays(group: Any) -> dict[str, Any]:
    return {name: array for name, array in group.items() if isinstance(array, h5py.Dataset)}


def _cameras(demo: Any) -> list[str]:
    arrays = _arrays(demo.get("obs", {}))
    return [name for name, array in arrays.items() if array.ndim == 4 and array.shape[3] == 3 and "depth" not in name]


def _chosen(group: Any, keys: Sequence[str], role: str) -> list[str]:
    for key in keys:
        if key not in group:
            raise ObjDreamError(f"data.{role}: there is no array {key!r}: {suggest(key, _arrays(group))}")
    return list(keys)


def _usual_state(observations: Any, path: Path) -> list[str]:
    """Returns each hand's pose and fingers, or else its joints. The objects' poses are no robot's to know."""
    keys = []
    for robot in ("robot0_", "robot1_", ""):
        arm = ("eef_pos", "eef_quat") if f"{robot}eef_pos" in observations else ("joint_pos",)
        keys += [robot + key for key in (*arm, "gripper_qpos") if robot + key in observations]
        if keys and robot == "robot1_":
            break
    if not keys:
        candidates = ", ".join(name for name, array in _arrays(observations).items() if array.ndim < 3)
        raise ObjDreamError(
            f"no array of {path} is clearly the state: choose with --set data.state=A,B from {candidates}"
        )
    return keys


def _state_names(key: str, array: Any) -> list[str]:
    width = int(np.prod(array.shape[1:]))
    stem, _, last = key.rpartition("_")
    if "eef" in stem and (last, width) in AXES:
        return [f"{stem}_{axis}" for axis in AXES[last, width]]
    return [f"{key}_{number}" for number in range(width)]


def _describe_actions(recording: Recording, controller: Any, is_absolute: bool) -> None:
    """Names the actions and their grippers, under the controller that takes a pose and a gripper for each arm."""
    if isinstance(controller, dict) and "body_parts" in controller:  # from robosuite 1.5
        controller = controller["body_parts"].get("right")
    arms, rest = divmod(recording.episodes[0].actions.shape[1], 7)
    if rest or not isinstance(controller, dict) or controller.get("type") != "OSC_POSE":
        return
    # Copies with absolute poses keep the settings of their originals, but deltas never leave [-1, 1].
    is_scaled = all(np.abs(episode.actions).max() <= 1.001 for episode in recording.episodes)
    is_declared = controller.get("control_delta", True) and controller.get("input_type", "delta") == "delta"
    kind = "delta_" if is_scaled and is_declared and not is_absolute else "eef_"
    own = [*(kind + axis for axis in POSE), "gripper"]
    recording.action_names = [f"robot{arm}_{name}" for arm in range(arms) for name in own]
    gripper = Gripper(open=-1, closed=1, dimensions=(*range(6, 7 * arms - 1, 7), -1))
    recording.episodes = [replace(episode, conventions=Conventions(gripper=gripper)) for episode in recording.episodes]
