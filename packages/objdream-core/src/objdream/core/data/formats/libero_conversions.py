"""Recognises LIBERO in a LeRobot dataset, and supplies what its conversions do not say."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from objdream.core.config.schema import DataConfig, Gripper
from objdream.core.data.conventions import LIBERO_GRIPPER
from objdream.core.data.dataset import Dataset
from objdream.core.data.formats.libero_orientation import orientation_doubt, shown_orientation
from objdream.core.data.formats.libero_robot import ACTION_NAMES, LIBERO, STATE_NAMES, is_libero_name
from objdream.core.errors import ObjDreamError

CAMERAS = ({"image"}, {"image", "wrist_image"}, {"image", "image2"})
FINGER_TRAVEL_M = 0.05
FINGERS_AGREE_M = 0.005


def as_libero(dataset: Dataset, config: DataConfig) -> Dataset:
    """Returns the dataset with LIBERO's conventions if it is of that simulator, and otherwise as it is."""
    has_widths = all((episode.actions.shape[1], episode.states.shape[1]) == (7, 8) for episode in dataset)
    has_cameras = {camera.rpartition(".")[2] for camera in dataset.cameras} in CAMERAS
    if config.robot:
        is_libero = is_libero_name(config.robot)
    else:
        is_libero = is_libero_name(dataset.robot) or (has_widths and has_cameras and _has_its_values(dataset))
    if not is_libero:
        return dataset
    dataset = replace(dataset, robot=LIBERO, external="image" if has_cameras else None)
    orientation = None
    if has_widths:
        is_signed = min(episode.actions[:, -1].min() for episode in dataset) < -0.5
        dataset = dataset.with_conventions(gripper=LIBERO_GRIPPER if is_signed else Gripper(open=1, closed=0))
        dataset = replace(dataset, action_names=ACTION_NAMES, state_names=STATE_NAMES)
        if not config.orientation:
            with suppress(ObjDreamError):  # several cameras could be the external one
                orientation = shown_orientation(dataset.episodes, dataset.external_camera())
    if orientation:
        return dataset.with_conventions(orientation=orientation)
    if config.orientation or not (has_cameras or config.robot):
        return dataset
    return replace(dataset, doubts=[orientation_doubt(dataset.path, "upright")])


def _has_its_values(dataset: Dataset) -> bool:
    """A real Franka can have LIBERO's widths and cameras, but not its mirrored fingers and its scaled actions."""
    states = np.concatenate([episode.states for episode in dataset])
    left, right = states[:, 6:].T
    has_fingers = (
        np.quantile(np.abs(states[:, 6:]), 0.99) < FINGER_TRAVEL_M
        and np.quantile(left, 0.9) > 2 * FINGERS_AGREE_M
        and np.median(np.abs(left + right)) < FINGERS_AGREE_M
    )
    points_down = abs(np.median(np.linalg.norm(states[:, 3:6], axis=1)) - np.pi) < 0.6
    largest = np.max([np.abs(episode.actions).max(0) for episode in dataset], axis=0)
    # Moves in metres stay far below a tenth.
    is_scaled = largest.max() <= 1.001 and largest[:3].max() > 0.1
    return bool(has_fingers and points_down and is_scaled)
