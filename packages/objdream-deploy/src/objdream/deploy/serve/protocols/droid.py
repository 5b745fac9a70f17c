"""The protocol of openpi's DROID client, and what that client requires of a policy."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.deploy.serve.protocols.base import (
    EXTERNAL_CAMERA,
    STATE_KEYS,
    Request,
    RobotProtocol,
    read_field,
    read_numbers,
)
from objdream.vla.inference.inputs import validate_numbers
from objdream.vla.spec.policy_spec import PolicySpec

JOINT_POSITION = "observation/joint_position"
GRIPPER_POSITION = "observation/gripper_position"
JOINTS = 7
CHUNK_LENGTH = 10  # The client rejects a reply with any other number of actions.
FPS = 15
RATE_TOLERANCE = 0.1


class DroidProtocol(RobotProtocol):
    """The protocol of openpi's DROID client, which sends its state in two parts and runs 10 joint velocity actions."""

    camera_aliases: ClassVar[Mapping[str, str]] = {
        "observation/exterior_image_1_left": EXTERNAL_CAMERA,
        "observation/wrist_image_left": "wrist",
    }

    def recognises(self, request: Request) -> bool:
        return JOINT_POSITION in request and read_field(request, *STATE_KEYS) is None

    def read_state(self, request: Request) -> np.ndarray:
        if reason := _incompatibility(self.spec):
            raise ObjDreamError(f"openpi's DROID client {reason}", ErrorCode.INVALID_REQUEST)
        joints = read_numbers(request, JOINT_POSITION, (JOINTS,))
        gripper = read_field(request, GRIPPER_POSITION)
        if gripper is None:
            raise ObjDreamError(
                f"{GRIPPER_POSITION} is missing: send it with {JOINT_POSITION}", ErrorCode.INVALID_OBSERVATION
            )
        if isinstance(gripper, int | float):
            gripper = [gripper]
        return np.concatenate([joints, validate_numbers(GRIPPER_POSITION, gripper, (1,))])

    def write_actions(self, actions: np.ndarray, request: Request) -> dict[str, Any]:
        return {"actions": actions[:CHUNK_LENGTH]}

    def read_actions(self, request: Request, key: str) -> Any:
        return read_field(request, key)  # `write_actions` shortens the chunk, but does not change the units.


def _incompatibility(spec: PolicySpec) -> str | None:
    """Returns why the DROID client would reject or misread this policy's actions, or None if it can run them."""
    if (len(spec.actions), len(spec.states)) != (JOINTS + 1, JOINTS + 1):
        return (
            f"has {JOINTS} joints and a gripper, but the policy's actions and states have "
            f"{len(spec.actions)} and {len(spec.states)} numbers: train on DROID's joint velocities and positions"
        )
    if "target" in spec.motion.kinds[:JOINTS]:
        return (
            "runs actions as joint velocities, but the policy's actions are positions: train on velocities, "
            "or send the joints and the gripper as `state` from a client that commands positions"
        )
    if abs(spec.fps / FPS - 1) > RATE_TOLERANCE:
        return f"runs at {FPS} Hz, but the policy was trained at {spec.fps:g} Hz: train on data recorded at {FPS} Hz"
    if spec.horizon < CHUNK_LENGTH:
        return (
            f"needs {CHUNK_LENGTH} actions, but the policy gives {spec.horizon}: "
            f"train again, and add --set policy.horizon={CHUNK_LENGTH}"
        )
    if len(spec.cameras) > 2:
        return (
            f"sends 2 cameras, but the policy needs {len(spec.cameras)}: "
            "train with data.cameras set to one exterior camera and the wrist camera"
        )
    return None
