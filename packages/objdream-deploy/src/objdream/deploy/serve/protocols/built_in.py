"""The protocols of LIBERO, ALOHA, RoboTwin and ObjDream itself, and the order in which the server tries them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from objdream.core.data.conventions import LIBERO_GRIPPER, Conventions
from objdream.deploy.serve.protocols.base import (
    EXTERNAL_CAMERA,
    OTHER_CAMERA,
    Request,
    RobotProtocol,
    read_field,
    read_numbers,
)
from objdream.deploy.serve.protocols.droid import DroidProtocol


class LiberoProtocol(RobotProtocol):
    """The protocol of openpi's LIBERO client, which mirrors its frames and uses -1 for open and 1 for closed."""

    camera_aliases: ClassVar[Mapping[str, str]] = {
        "observation/image": EXTERNAL_CAMERA,
        "observation/wrist_image": OTHER_CAMERA,
    }

    def recognises(self, request: Request) -> bool:
        # Clients of other robots use the same keys, but they do not mirror their frames.
        return self.spec.is_libero and "observation/image" in self.read_images(request)

    def convert_frame(self, frame: np.ndarray) -> np.ndarray:
        # The simulator renders upside down. The client rotates by 180 degrees, which leaves left and right swapped.
        return frame[:, ::-1]

    def write_actions(self, actions: np.ndarray, request: Request) -> dict[str, Any]:
        return {"actions": self.spec.conventions.with_gripper(actions, LIBERO_GRIPPER)}

    def read_actions(self, request: Request, key: str) -> Any:
        dataset_gripper = self.spec.conventions.gripper
        if dataset_gripper is None:
            return read_field(request, key)
        actions = read_numbers(request, key, (None, len(self.spec.actions)))
        return Conventions(gripper=LIBERO_GRIPPER).with_gripper(actions, dataset_gripper)


class AlohaProtocol(RobotProtocol):
    """The protocol of openpi's ALOHA client, which differs from ObjDream's only in its camera names."""

    camera_aliases: ClassVar[Mapping[str, str]] = {
        "cam_high": EXTERNAL_CAMERA,
        "cam_left_wrist": "left",
        "cam_right_wrist": "right",
        "cam_low": "low",
    }

    def recognises(self, request: Request) -> bool:
        return "cam_high" in self.read_images(request)


class RoboTwinProtocol(RobotProtocol):
    """The camera names of RoboTwin's two layouts, so that a policy trained on one layout runs in the other."""

    camera_aliases: ClassVar[Mapping[str, str]] = {
        "cam_head": EXTERNAL_CAMERA,
        "head_camera": EXTERNAL_CAMERA,
        "left_camera": "left",
        "right_camera": "right",
    }

    def recognises(self, request: Request) -> bool:
        images = self.read_images(request)
        return "cam_head" in images or "head_camera" in images


class NativeProtocol(RobotProtocol):
    """ObjDream's own protocol, which uses the dataset's names and units. It takes every request that is left over."""

    def recognises(self, request: Request) -> bool:
        return True


BUILT_IN_PROTOCOLS = (DroidProtocol, LiberoProtocol, AlohaProtocol, RoboTwinProtocol, NativeProtocol)
"""The built-in protocols, in the order in which they are tried."""

SHARED_CAMERA_ALIASES = {
    **LiberoProtocol.camera_aliases,
    **AlohaProtocol.camera_aliases,
    **DroidProtocol.camera_aliases,
    **RoboTwinProtocol.camera_aliases,
}
"""The camera aliases that work in every protocol, because real clients borrow each other's camera names."""
