"""Helpers for the environments that are built on MuJoCo."""

from collections.abc import Collection, Mapping
from typing import Any

import mujoco
import numpy as np

from objdream.core.errors import ErrorCode, ObjDreamError, first_line


def make_renderer(model: Any, size: tuple[int, int]) -> Any:
    """Creates an offscreen renderer whose images have the `size` (height, width)."""
    try:
        return mujoco.Renderer(model, *size)
    except Exception as error:  # each OpenGL back end fails in its own way
        raise ObjDreamError(
            f"MuJoCo cannot render ({first_line(error)}): install EGL with `make gl`, or set MUJOCO_GL",
            ErrorCode.NOT_INSTALLED,
        ) from error


def true_masks(renderer: Any, geoms: Mapping[str, Collection[int]]) -> dict[str, np.ndarray]:
    """Returns a mask, bool [H, W], for each set of `geoms` in the renderer's scene. Anti-aliasing must be off.

    `geoms` maps the name of each mask to the ids of its MuJoCo geoms.
    """
    seen, _ = segment(renderer)
    return {name: np.isin(seen, list(geom_ids)) for name, geom_ids in geoms.items()}


def segment(renderer: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the id of the geom at each pixel [H, W], and that of the site. An id is -1 where there is none."""
    renderer.enable_segmentation_rendering()
    ids, kinds = np.moveaxis(renderer.render(), -1, 0)
    renderer.disable_segmentation_rendering()
    geoms = np.where(kinds == int(mujoco.mjtObj.mjOBJ_GEOM), ids, -1)
    sites = np.where(kinds == int(mujoco.mjtObj.mjOBJ_SITE), ids, -1)
    return geoms, sites


def require_stable(data: Any) -> None:
    """Raises an error if the simulation has diverged. MuJoCo itself would silently reset it and continue."""
    if data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number:
        raise ObjDreamError("the physics became unstable", ErrorCode.SIMULATOR_FAILED)
