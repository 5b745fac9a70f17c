"""The two ways of encoding an object's geometry for its token, between which `policy.geometry_features` chooses.

Geometry is [B, N, 7]: the centre, box and area, as fractions of the image. Axes: B batch, N slots.
"""

import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.masks import AREA, BOX, CENTRE, GEOMETRY_WIDTH
from objdream.core.models.layers import fourier, fourier_width

OCTAVES = 4
# These scales are fractions of the image. They resolve small offsets finely, because those decide a grasp.
OFFSET_SCALES = (0.05, 0.2)
POSITION_SCALE = 0.25
SIZE_SCALE = 0.15
GAIN = 3


def offset_features(offsets: Tensor) -> Tensor:
    """Encodes offsets [..., D] as [..., 3 D].

    Unlike Fourier features, these are monotonic, so a network can interpolate between a few training samples.
    """
    return torch.cat([offsets / POSITION_SCALE, *((offsets / scale).tanh() for scale in OFFSET_SCALES)], dim=-1)


class RelativeGeometry:
    """An encoding of each object's position in the image, its size, and its offset from each gripper."""

    # Appearance and identity have far more dimensions than geometry. Unless scaled down, they dominate a token.
    non_geometry_scale = 0.25
    slot_width = 2 + 3 + ROBOT_SLOTS * 2 * (1 + len(OFFSET_SCALES))
    pair_width = 2 * (1 + len(OFFSET_SCALES))

    @staticmethod
    def slots(geometry: Tensor, visibility: Tensor) -> Tensor:
        """Returns each slot's features [B, N, slot width], scaled by its `visibility` [B, N] in 0..1.

        A hidden object has no meaningful position, so its features are zero.
        """
        centres = geometry[..., CENTRE]
        corners = geometry[..., BOX]
        sizes = torch.cat([corners[..., 2:] - corners[..., :2], geometry[..., AREA].clamp(min=1e-6).sqrt()], dim=-1)
        offsets = offset_features(centres[:, :, None] - centres[:, None, -ROBOT_SLOTS:])
        offsets = offsets * visibility[:, None, -ROBOT_SLOTS:, None]
        features = torch.cat([(centres - 0.5) / POSITION_SCALE, sizes / SIZE_SCALE, offsets.flatten(2)], dim=-1)
        return GAIN * features * visibility[..., None]

    @staticmethod
    def pairs(geometry: Tensor, visibility: Tensor) -> Tensor:
        """Returns the relative geometry of each pair of slots [B, N, N, pair width], which is Delta g in Eq. 6."""
        centres = geometry[..., CENTRE]
        both = visibility[:, :, None] * visibility[:, None]
        return offset_features(centres[:, :, None] - centres[:, None]) * both[..., None]


class FourierGeometry:
    """An encoding of the whole geometry in Fourier features. It needs far more demonstrations than the relative one."""

    non_geometry_scale = 1.0
    slot_width = pair_width = fourier_width(GEOMETRY_WIDTH, OCTAVES)

    @staticmethod
    def slots(geometry: Tensor, visibility: Tensor) -> Tensor:
        return fourier(geometry, OCTAVES)

    @staticmethod
    def pairs(geometry: Tensor, visibility: Tensor) -> Tensor:
        return fourier(geometry[:, :, None] - geometry[:, None], OCTAVES)


GEOMETRY_FEATURES: dict[str, type[RelativeGeometry] | type[FourierGeometry]] = {
    "relative": RelativeGeometry,
    "fourier": FourierGeometry,
}
