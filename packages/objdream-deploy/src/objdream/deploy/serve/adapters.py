"""Reading a request, in the dataset's own names or those of openpi's clients and of RoboTwin."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from objdream.client.wire import Unreadable
from objdream.core.data.checks import has_proportions
from objdream.core.data.conventions import LIBERO_GRIPPER, Conventions
from objdream.core.errors import ObjDreamError
from objdream.deploy.serve import droid
from objdream.vla.inference.inputs import count_rows, validate_numbers
from objdream.vla.spec.policy_spec import PolicySpec

STATE_KEYS = ("state", "observation.state", "observation/state")
LIBERO_IMAGE, LIBERO_WRIST = "observation/image", "observation/wrist_image"
# What the other names stand for: the external camera, or the only other one that has this in its name.
ALIASES = {
    LIBERO_IMAGE: None,
    LIBERO_WRIST: "",
    "cam_high": None,
    "cam_left_wrist": "left",
    "cam_right_wrist": "right",
    "cam_low": "low",
    droid.EXTERIOR: None,
    droid.WRIST: "wrist",
    # RoboTwin's two layouts, so that a policy which was trained on one's recordings runs in the other.
    "cam_head": None,
    "head_camera": None,
    "left_camera": "left",
    "right_camera": "right",
}


class ClientObservation(NamedTuple):
    images: dict[str, Any]
    state: Any
    is_libero: bool  # from LIBERO's simulator, which wants its own gripper values back
    is_droid: bool = False  # from openpi's DROID client, which wants a chunk of its own length


def field(request: Mapping[Any, Any], *keys: str) -> Any:
    """The first of `keys` that has a value."""
    for key in keys:
        if isinstance(value := request.get(key), Unreadable):
            raise ObjDreamError(f"{key} {value.reason}")
        if value is not None:
            return value
    return None


class RequestAdapter:
    def __init__(self, spec: PolicySpec) -> None:
        self.spec, ends = spec, [camera.rpartition(".")[2] for camera in spec.cameras]
        self.names = {
            camera: [camera] + [end] * (ends.count(end) == 1) for camera, end in zip(spec.cameras, ends, strict=True)
        }
        others = [camera for camera in spec.cameras if camera != spec.external_camera]
        for alias, word in ALIASES.items():
            matches = [spec.external_camera] if word is None else [each for each in others if word in each.casefold()]
            if len(matches) == 1 and alias not in ends:
                self.names[matches[0]].append(alias)

    def read(self, request: Mapping[Any, Any], as_recorded: bool = False) -> ClientObservation:
        """Frames are upright RGB, unless they are `as_recorded`: as the dataset stored them."""
        nested = {} if (nested := field(request, "images")) is None else nested
        if not isinstance(nested, dict):
            raise ObjDreamError(f"images must map camera names to frames: {', '.join(self.names)}")
        state = field(request, *STATE_KEYS)
        is_droid = state is None and droid.JOINT_POSITION in request
        if is_droid:
            droid.require_droid_policy(self.spec)
            state = _droid_state(request)
        # Other robots' clients borrow these keys. Only LIBERO's own turns its frames, which mirrors them.
        given = {**request, **nested}
        is_libero, images = LIBERO_IMAGE in given and self.spec.is_libero, {}
        for camera, names in self.names.items():
            if (frame := field(given, *names)) is None:
                got = [key for key, value in given.items() if isinstance(value, np.ndarray) and value.ndim > 2]
                raise ObjDreamError(
                    f"camera {camera!r} is missing: got {', '.join(f'{each!r:.60}' for each in got[:10]) or 'none'}"
                )
            if isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.size:
                frame = np.moveaxis(frame, 0, 2) if frame.shape[0] == 3 != frame.shape[2] else frame
                frame = _without_bars(frame, self.spec.cameras[camera])[:, :: -1 if is_libero else 1]
                frame = self.spec.conventions.as_seen(frame) if as_recorded else frame
            images[camera] = frame
        if state is None:
            raise ObjDreamError(f"state is missing: send its {len(self.spec.states)} numbers")
        return ClientObservation(images, state, is_libero, is_droid)

    def committed(self, actions: Any, observation: ClientObservation) -> Any:
        """The inverse of `actions`."""
        if actions is None or not observation.is_libero or not (own := self.spec.conventions.gripper):
            return actions
        actions = validate_numbers("committed", actions, (count_rows(actions), len(self.spec.actions)))
        return Conventions(gripper=LIBERO_GRIPPER).with_gripper(actions, own)

    def actions(self, actions: np.ndarray, observation: ClientObservation) -> np.ndarray:
        if observation.is_droid:
            return actions[: droid.CHUNK]
        return self.spec.conventions.with_gripper(actions, LIBERO_GRIPPER) if observation.is_libero else actions


def _droid_state(request: Mapping[Any, Any]) -> np.ndarray:
    joints = validate_numbers(droid.JOINT_POSITION, field(request, droid.JOINT_POSITION), (droid.JOINTS,))
    if (gripper := field(request, droid.GRIPPER_POSITION)) is None:
        raise ObjDreamError(f"{droid.GRIPPER_POSITION} is missing: send it with {droid.JOINT_POSITION}")
    gripper = [gripper] if isinstance(gripper, int | float) else gripper
    return np.concatenate([joints, validate_numbers(droid.GRIPPER_POSITION, gripper, (1,))])


def _without_bars(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A view of `size`'s proportions that openpi has padded with black, or else the frame as it is."""
    if has_proportions(frame.shape, size):
        return frame
    scale = max(size[0] / frame.shape[0], size[1] / frame.shape[1])
    height, width = (max(1, int(side / scale)) for side in size)
    top, left = (frame.shape[0] - height) // 2, (frame.shape[1] - width) // 2
    bars = frame[:top], frame[top + height :], frame[:, :left], frame[:, left + width :]
    return frame if any(bar.any() for bar in bars) else frame[top : top + height, left : left + width]
