"""Recognises LeRobot datasets that were converted from LIBERO, and adds the facts that the conversions omit."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from objdream.core.config.schema import DataConfig, Gripper
from objdream.core.data.conventions import LIBERO_GRIPPER, is_libero
from objdream.core.data.dataset import Dataset
from objdream.core.data.formats.libero_orientation import infer_orientation, orientation_doubt
from objdream.core.data.formats.libero_robot import ACTION_NAMES, LIBERO, STATE_NAMES
from objdream.core.errors import ObjDreamError

CAMERAS = ({"image"}, {"image", "wrist_image"}, {"image", "image2"})
FINGER_TRAVEL_M = 0.05
FINGERS_AGREE_M = 0.005
WIDTHS = (len(ACTION_NAMES), len(STATE_NAMES))
SIGNED_GRIPPER_BELOW = -0.5  # A gripper command below this shows that the commands are -1 and 1, and not 1 and 0.
MAX_TILT_RAD = 0.6  # A hand that points down has an axis-angle within this of half a turn.
MAX_SCALED_ACTION = 1.001
MAX_STEP_M = 0.1  # Deltas in metres stay far below this, and scaled deltas exceed it.


def with_libero_conventions(dataset: Dataset, config: DataConfig) -> Dataset:
    """Returns the dataset with LIBERO's conventions if it comes from that simulator, and otherwise unchanged."""
    has_widths = all((episode.actions.shape[1], episode.states.shape[1]) == WIDTHS for episode in dataset)
    has_cameras = {camera.rpartition(".")[2] for camera in dataset.cameras} in CAMERAS
    if config.robot:
        is_simulator = is_libero(config.robot)
    else:
        is_simulator = is_libero(dataset.robot) or (has_widths and has_cameras and _has_libero_values(dataset))
    if not is_simulator:
        return dataset
    dataset = replace(dataset, robot=LIBERO, external="image" if has_cameras else None)
    orientation = None
    if has_widths:
        is_signed = min(episode.actions[:, -1].min() for episode in dataset) < SIGNED_GRIPPER_BELOW
        dataset = dataset.with_conventions(gripper=LIBERO_GRIPPER if is_signed else Gripper(open=1, closed=0))
        dataset = replace(dataset, action_names=ACTION_NAMES, state_names=STATE_NAMES)
        if not config.orientation:
            with suppress(ObjDreamError):  # It may be unclear which camera is the external one.
                orientation = infer_orientation(dataset.episodes, dataset.external_camera())
    if orientation:
        return dataset.with_conventions(orientation=orientation)
    if config.orientation or not (has_cameras or config.robot):
        return dataset
    return replace(dataset, doubts=[orientation_doubt(dataset.path, "upright")])


def _has_libero_values(dataset: Dataset) -> bool:
    """Returns whether the dataset has LIBERO's mirrored fingers, downward hand and actions scaled to [-1, 1].

    A real Franka can have LIBERO's cameras and action and state widths, but not these values.
    """
    states = np.concatenate([episode.states for episode in dataset])
    left, right = states[:, 6:].T
    has_fingers = (
        np.quantile(np.abs(states[:, 6:]), 0.99) < FINGER_TRAVEL_M
        and np.quantile(left, 0.9) > 2 * FINGERS_AGREE_M
        and np.median(np.abs(left + right)) < FINGERS_AGREE_M
    )
    points_down = abs(np.median(np.linalg.norm(states[:, 3:6], axis=1)) - np.pi) < MAX_TILT_RAD
    largest = np.max([np.abs(episode.actions).max(0) for episode in dataset], axis=0)
    is_scaled = largest.max() <= MAX_SCALED_ACTION and largest[:3].max() > MAX_STEP_M
    return bool(has_fingers and points_down and is_scaled)
