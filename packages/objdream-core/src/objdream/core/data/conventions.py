"""The conventions in which a dataset stores its images and gripper commands."""

import numpy as np

from objdream.core.config.schema import Gripper, Orientation, Strict

LIBERO_GRIPPER = Gripper(open=-1, closed=1)
_FLIPPED_AXES = {"upright": (), "upside_down": (0,), "mirrored": (1,), "rotated": (0, 1)}


def to_upright(frame: np.ndarray, orientation: Orientation) -> np.ndarray:
    """Returns the upright form of a frame [H, W, 3] that is stored in `orientation`."""
    return np.ascontiguousarray(np.flip(frame, _FLIPPED_AXES[orientation]))


def is_libero(robot: str | None) -> bool:
    """Returns whether a robot's name refers to the LIBERO simulator, as "LIBERO" and "libero_panda" do."""
    return "libero" in (robot or "").casefold()


class Conventions(Strict):
    """A record of how a dataset stores its images and gripper commands.

    The record is saved with the policy, for evaluation and serving to read.
    """

    orientation: Orientation = "upright"
    """The orientation of the stored images. Episodes and policies always use upright RGB."""
    bgr: bool = False
    """Whether the stored pictures decode with red and blue swapped."""
    gripper: Gripper | None = None
    """The action values that open and close the gripper, or None if neither the format nor a setting gives them."""

    def to_upright_rgb(self, stored: np.ndarray) -> np.ndarray:
        """Converts a stored frame [H, W, 3] to upright RGB."""
        return to_upright(stored[..., ::-1] if self.bgr else stored, self.orientation)

    def picture_changes(self) -> list[tuple[str, object]]:
        """Returns `orientation` and `bgr` as (field, value) pairs for use in hashes, omitting any default value."""
        return list(self.model_dump(include={"orientation", "bgr"}, exclude_defaults=True).items())

    def with_gripper(self, actions: np.ndarray, wanted: Gripper) -> np.ndarray:
        """Converts the dataset's actions [..., A] for a robot whose gripper opens and closes at the `wanted` values.

        If the dataset's gripper values are unknown, the actions are returned unchanged.
        """
        recorded = self.gripper
        if recorded is None:
            return actions
        actions = actions.copy()
        columns = list(recorded.dimensions)
        closure = (actions[..., columns] - recorded.open) / (recorded.closed - recorded.open)
        actions[..., columns] = wanted.open + closure * (wanted.closed - wanted.open)
        return actions
