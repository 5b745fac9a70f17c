"""A robot protocol for an imaginary arm whose controller works in millimetres and sends BGR frames.

To add it to `objdream serve`, install it in a package whose `pyproject.toml` has:

    [project.entry-points."objdream.protocols"]
    millimetre_arm = "millimetre_arm_protocol:MillimetreArmProtocol"
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from objdream.core import ErrorCode, ObjDreamError
from objdream.deploy.serve.protocols import (
    EXTERNAL_CAMERA,
    Request,
    RobotProtocol,
    read_field,
    read_numbers,
)

# A state or an action is x, y, z and the gripper. The dataset has positions in metres, and the arm in millimetres.
DATASET_TO_ARM = np.array([1000.0, 1000.0, 1000.0, 1.0])


class MillimetreArmProtocol(RobotProtocol):
    """The protocol of an arm that sends `arm_model`, `scene_bgr`, `hand_bgr`, `pose_mm` and `task`.

    The arm reads its actions from `moves_mm` in the reply.
    """

    camera_aliases: ClassVar[Mapping[str, str]] = {"scene_bgr": EXTERNAL_CAMERA, "hand_bgr": "wrist"}

    def recognises(self, request: Request) -> bool:
        return "arm_model" in request

    def convert_frame(self, frame: np.ndarray) -> np.ndarray:
        return frame[..., ::-1]

    def read_state(self, request: Request) -> np.ndarray:
        if len(self.spec.states) != 4 or len(self.spec.actions) != 4:
            raise ObjDreamError(
                "this arm needs a policy with 4 state and 4 action dimensions: serve one that was trained on it",
                ErrorCode.INVALID_REQUEST,
            )
        return read_numbers(request, "pose_mm", (4,)) / DATASET_TO_ARM

    def read_instruction(self, request: Request) -> Any:
        return read_field(request, "task")

    def write_actions(self, actions: np.ndarray, request: Request) -> dict[str, Any]:
        return {"moves_mm": actions * DATASET_TO_ARM}

    def read_actions(self, request: Request, key: str) -> np.ndarray:
        return read_numbers(request, key, (None, 4)) / DATASET_TO_ARM
