"""How a dataset's pictures and gripper are stored. It travels with the policy, for simulators and servers to apply."""

import numpy as np

from objdream.core.config.schema import Gripper, Orientation, Strict

LIBERO_FINGER_M = 0.05
LIBERO_GRIPPER = Gripper(open=-1, closed=1)
_FLIPPED_AXES = {"upright": (), "upside_down": (0,), "mirrored": (1,), "rotated": (0, 1)}


def upright(frame: np.ndarray, orientation: Orientation) -> np.ndarray:
    """The true view of [H, W, 3] pixels that lie in `orientation`."""
    return np.ascontiguousarray(np.flip(frame, _FLIPPED_AXES[orientation]))


def is_libero(robot: str | None) -> bool:
    return (robot or "").casefold() == "libero"


class Conventions(Strict):
    orientation: Orientation = "upright"
    """Of the stored pictures. Readers and policies deal in upright RGB."""
    bgr: bool = False
    """Whether the stored pictures decode with red and blue swapped."""
    gripper: Gripper | None = None
    """None where neither the format nor the settings say."""

    def as_seen(self, stored: np.ndarray) -> np.ndarray:
        return upright(stored[..., ::-1] if self.bgr else stored, self.orientation)

    def picture_changes(self) -> list[tuple[str, object]]:
        """What `as_seen` does, for hashes."""
        return list(self.model_dump(include={"orientation", "bgr"}, exclude_defaults=True).items())

    def with_gripper(self, actions: np.ndarray, wanted: Gripper) -> np.ndarray:
        """The dataset's actions [..., A], for a robot whose gripper opens and closes at the `wanted` values."""
        if (own := self.gripper) is None:
            return actions
        actions, columns = actions.copy(), list(own.dimensions)
        closure = (actions[..., columns] - own.open) / (own.closed - own.open)
        actions[..., columns] = wanted.open + closure * (wanted.closed - wanted.open)
        return actions
