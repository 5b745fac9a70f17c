"""Making a recent MuJoCo behave like the one in which LIBERO's demonstrations were recorded."""

from typing import Any

import mujoco

from objdream.core.errors import ObjDreamError

FIRST_UNFIT = (3, 4)  # its boxes collide differently


def require_fit_mujoco() -> None:
    """Refuses a MuJoCo that would lower the score. LIBERO-Plus and a checkout of LIBERO set no limit themselves."""
    if tuple(map(int, mujoco.__version__.split(".")[:2])) >= FIRST_UNFIT:
        raise ObjDreamError(
            f"LIBERO scores too low on MuJoCo {mujoco.__version__}, in which a bowl of the Spatial suite slides off "
            'its ramekin before the episode starts: install "mujoco<3.4" in the simulator\'s environment'
        )


def use_linear_textures(model: Any) -> None:
    """Stops MuJoCo 3.3.3 and later from darkening sRGB textures. Only a renderer that is made afterwards heeds it."""
    if hasattr(model, "tex_colorspace"):
        model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR
