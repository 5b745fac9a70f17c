"""Makes a recent MuJoCo behave like the one in which LIBERO's demonstrations were recorded."""

from typing import Any

import mujoco

from objdream.core.errors import ErrorCode, ObjDreamError

FIRST_UNSUPPORTED = (3, 4)  # from this version of MuJoCo on, boxes collide differently


def require_supported_mujoco() -> None:
    """Raises an error for MuJoCo 3.4 and later, which lower LIBERO's scores.

    The check is needed because LIBERO-Plus and a checkout of LIBERO do not pin MuJoCo's version.
    """
    if tuple(map(int, mujoco.__version__.split(".")[:2])) >= FIRST_UNSUPPORTED:
        raise ObjDreamError(
            f"LIBERO scores too low on MuJoCo {mujoco.__version__}, in which a bowl of the Spatial suite slides off "
            'its ramekin before the episode starts: install "mujoco<3.4" in the simulator\'s environment',
            ErrorCode.NOT_INSTALLED,
        )


def use_linear_textures(model: Any) -> None:
    """Stops MuJoCo 3.3.3 and later from darkening sRGB textures. Call this before creating a renderer."""
    if hasattr(model, "tex_colorspace"):
        model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
