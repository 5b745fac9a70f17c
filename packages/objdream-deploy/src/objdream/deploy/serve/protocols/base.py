"""The interface of a robot protocol, and functions that read values from a request."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from objdream.client.wire import UnreadableArray
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.vla.inference.inputs import count_rows, validate_numbers
from objdream.vla.spec.policy_spec import PolicySpec

Request = Mapping[Any, Any]
"""One message from a client, after it has been decoded from msgpack."""

EXTERNAL_CAMERA = "<external>"
"""In `camera_aliases`, this stands for the policy's external camera."""
OTHER_CAMERA = ""
"""In `camera_aliases`, this stands for the camera that is not the external one, in a policy with two cameras."""

STATE_KEYS = ("state", "observation.state", "observation/state")


class RobotProtocol(ABC):
    """A translation between the requests and replies of one kind of robot client and a policy.

    A subclass must define `recognises`. The other methods handle ObjDream's own request format by default, so a
    subclass overrides only those that differ. The server makes one instance and uses it for all connections, so a
    protocol must not store anything from a request.
    """

    camera_aliases: ClassVar[Mapping[str, str]] = {}
    """Maps each of the client's camera names to a camera of the policy.

    A value is `EXTERNAL_CAMERA`, `OTHER_CAMERA`, or a word that is in the name of exactly one of the policy's cameras,
    not counting the external camera. An alias that fits no camera, or several, is ignored.
    """

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        """The cameras, rate, horizon and dimensions of the policy that is served."""

    @abstractmethod
    def recognises(self, request: Request) -> bool:
        """Returns whether the request is in this protocol. The server also calls this for other clients' requests.

        A subclass must define this method.
        """

    def read_images(self, request: Request) -> Mapping[Any, Any]:
        """Returns the request's frames by camera name or alias. Entries that name no camera are ignored.

        A frame is uint8 [H, W, 3] or [3, H, W]. By default, frames may be at the top level or inside `images`.
        """
        nested = read_field(request, "images")
        if nested is None:
            return request
        if not isinstance(nested, dict):
            raise ObjDreamError(
                f"images must map camera names to frames: {', '.join(self.spec.cameras)}", ErrorCode.INVALID_OBSERVATION
            )
        return {**request, **nested}

    def convert_frame(self, frame: np.ndarray) -> np.ndarray:
        """Converts one of the client's frames [H, W, C] to upright RGB. Black padding has already been removed.

        The server removes that padding. The base class returns the frame unchanged.
        """
        return frame

    def read_state(self, request: Request) -> Any:
        """Returns the robot's state [S] in the order and units of the dataset, or None if the request has none."""
        return read_field(request, *STATE_KEYS)

    def read_instruction(self, request: Request) -> Any:
        """Returns the instruction as text, or None to use the server's default instruction."""
        return read_field(request, "prompt")

    def write_actions(self, actions: np.ndarray, request: Request) -> dict[str, Any]:
        """Returns the entries of the reply that carry `actions` [horizon, A], which are in the dataset's units.

        The base class returns them unchanged, under the key `actions`.
        """
        return {"actions": actions}

    def read_actions(self, request: Request, key: str) -> Any:
        """Returns the actions [k, A] that the client sent back under `key`, converted to the dataset's units.

        The key is `committed` or `sent`. The server calls this only if the request has a value for that key. By default
        the actions are returned unchanged, but the request is refused if a subclass overrides only `write_actions`.
        """
        if type(self).write_actions is not RobotProtocol.write_actions:
            # The client's actions may be in other units, and the policy would continue from the wrong place.
            raise ObjDreamError(
                f"{type(self).__name__} converts the actions that it sends, but cannot convert them back: "
                f"leave {key} out of the request, or define read_actions in that protocol",
                ErrorCode.INVALID_REQUEST,
            )
        return read_field(request, key)


def read_field(request: Request, *keys: str) -> Any:
    """Returns the value of the first of `keys` that has one, or else None. Refuses an array that is malformed."""
    for key in keys:
        value = request.get(key)
        if isinstance(value, UnreadableArray):
            raise ObjDreamError(f"{key} {value.reason}", ErrorCode.INVALID_REQUEST)
        if value is not None:
            return value
    return None


def read_numbers(request: Request, key: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """Returns the value of `key` as a float64 array. Refuses a value that is missing, not finite or of another shape.

    The first size in `shape` may be None, which allows any number of rows.
    """
    values = read_field(request, key)
    if values is None:
        raise ObjDreamError(f"{key} is missing from the request", ErrorCode.INVALID_OBSERVATION)
    return validate_numbers(key, values, tuple(count_rows(values) if size is None else size for size in shape))
