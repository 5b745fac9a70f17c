"""What the worlds that are built on MuJoCo share."""

from collections.abc import Collection, Mapping
from typing import Any

import mujoco
import numpy as np

from objdream.core.errors import ObjDreamError, first_line


def make_renderer(model: Any, size: tuple[int, int]) -> Any:
    try:
        return mujoco.Renderer(model, *size)
    except Exception as error:  # each OpenGL back end fails in its own way
        raise ObjDreamError(
            f"MuJoCo cannot render ({first_line(error)}): install EGL with `make gl`, or set MUJOCO_GL"
        ) from error


def true_masks(renderer: Any, geoms: Mapping[str, Collection[int]]) -> dict[str, np.ndarray]:
    """bool [H, W] for each set of `geoms`, in the renderer's present scene. It must not be anti-aliased."""
    renderer.enable_segmentation_rendering()
    ids, kinds = np.moveaxis(renderer.render(), -1, 0)
    renderer.disable_segmentation_rendering()
    return {name: np.isin(ids, list(own)) & (kinds == int(mujoco.mjtObj.mjOBJ_GEOM)) for name, own in geoms.items()}


def require_stable(data: Any) -> None:
    """MuJoCo starts a simulation that has blown up again from nothing, and would go on without a word."""
    if data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number:
        raise ObjDreamError("the physics became unstable")
