"""The features in which the objects' geometry enters the object tokens. Axes: B batch, N slots."""

import torch
from torch import Tensor

from objdream.core.config.schema import ROBOT_SLOTS
from objdream.core.data.masks import AREA, BOX, CENTRE, GEOMETRY_WIDTH
from objdream.core.models.layers import fourier, fourier_width

OCTAVES = 4
# Each is a fraction of the picture. Together they are fine near zero, where a grasp is decided, and coarse far away.
OFFSET_SCALES = (0.05, 0.2)
POSITION_SCALE = 0.25
SIZE_SCALE = 0.15
GAIN = 3


def offset_features(offsets: Tensor) -> Tensor:
    """[..., D] -> [..., 3 D]. Unlike Fourier features these are monotonic, so they interpolate between few samples."""
    return torch.cat([offsets / POSITION_SCALE, *((offsets / scale).tanh() for scale in OFFSET_SCALES)], dim=-1)


class RelativeGeometry:
    """Where each object is in the picture, how large it is, and where it is from each gripper."""

    # Appearance and identity have far more dimensions than geometry. At full size they would drown it in a token.
    other_scale = 0.25
    slot_width = 2 + 3 + ROBOT_SLOTS * 2 * (1 + len(OFFSET_SCALES))
    pair_width = 2 * (1 + len(OFFSET_SCALES))

    @staticmethod
    def slots(geometry: Tensor, visibility: Tensor) -> Tensor:
        """[B, N, 7] and [B, N] in 0..1 -> [B, N, slot width]. What is not visible has no place, and gives zeros."""
        centres = geometry[..., CENTRE]
        corners = geometry[..., BOX]
        sizes = torch.cat([corners[..., 2:] - corners[..., :2], geometry[..., AREA].clamp(min=1e-6).sqrt()], dim=-1)
        offsets = offset_features(centres[:, :, None] - centres[:, None, -ROBOT_SLOTS:])
        offsets = offsets * visibility[:, None, -ROBOT_SLOTS:, None]
        features = torch.cat([(centres - 0.5) / POSITION_SCALE, sizes / SIZE_SCALE, offsets.flatten(2)], dim=-1)
        return GAIN * features * visibility[..., None]

    @staticmethod
    def pairs(geometry: Tensor, visibility: Tensor) -> Tensor:
        """Returns Delta g [B, N, N, pair width]."""
        centres = geometry[..., CENTRE]
        both = visibility[:, :, None] * visibility[:, None]
        return offset_features(centres[:, :, None] - centres[:, None]) * both[..., None]


class FourierGeometry:
    """The whole geometry in Fourier features, which need many more demonstrations."""

    other_scale = 1.0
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
