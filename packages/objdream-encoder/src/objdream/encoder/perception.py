"""The complete object encoder E_omega, which joins the trained layers to the frozen pretrained models."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from objdream.core.config.schema import EncoderConfig
from objdream.core.data.masks import GEOMETRY_WIDTH
from objdream.core.models.hiera import Hiera
from objdream.core.models.pretrained import load_weights
from objdream.core.storage.artifacts import read_header, read_tensors
from objdream.encoder.frozen import PhraseEmbedder, VisualReference, load_backbone
from objdream.encoder.model import FrameOutputs, FrozenWidths, ObjectEncoder, ObjectState, Queries


class History(NamedTuple):
    """The output of the encoder's spatial stage for the earlier frames of the window, oldest first."""

    slots: Tensor  # [B, T - 1, N, D + 7]
    present: Tensor  # bool [B, T - 1]


class EncoderStep(nn.Module):
    """The encoder's work in one policy call, which is also the graph that is exported.

    Only the newest frame passes through SAM2. The earlier frames come from the `History`.
    """

    INPUTS = ("image", *Queries._fields, *History._fields)
    OUTPUTS = (*ObjectState._fields, "mask_logits", "next_slots", "next_present")

    def __init__(self, backbone: Hiera, encoder: ObjectEncoder) -> None:
        super().__init__()
        self.backbone = backbone
        self.encoder = encoder

    def frame(self, images: Tensor, queries: Queries) -> FrameOutputs:
        """Runs the backbone and the spatial stage on images [B, 3, S, S] with values in 0..1."""
        return self.encoder.spatial([stage.float() for stage in self.backbone(images)], queries)

    def forward(self, image: Tensor, text: Tensor, valid: Tensor, slots: Tensor, present: Tensor) -> tuple[Tensor, ...]:
        """Encodes a new frame. Returns its object states, its mask logits and the next history, as in `OUTPUTS`."""
        frame = self.frame(image, Queries(text, valid))
        slots = torch.cat([slots, frame.slots[:, None]], dim=1)
        present = torch.cat([present, torch.ones_like(present[:, :1])], dim=1)
        return (*self.encoder.newest(slots, present), frame.mask_logits, slots[:, 1:], present[:, 1:])


class Perception(nn.Module):
    """The object encoder together with its frozen models: SAM2's backbone, DINOv2, and the text encoder.

    The constructor makes an untrained encoder. Use `load` for a trained one.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        backbone = load_backbone(config)
        self.reference = VisualReference(config)
        self.embedder = PhraseEmbedder(config)
        self.widths = FrozenWidths(backbone=backbone.channels, text=self.embedder.width, reference=self.reference.width)
        self.step = EncoderStep(backbone, ObjectEncoder(config, self.widths))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Loads a trained encoder from stage 1's weights file, and freezes it."""
        perception = cls(read_header(path, "encoder").config.encoder)
        load_weights(perception.encoder, read_tensors(path, "pt"), path)
        return perception.requires_grad_(False).eval()

    @property
    def encoder(self) -> ObjectEncoder:
        return self.step.encoder

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Moves the models to `device`, and casts the backbone and DINOv2 to `dtype`.

        The trained layers stay in float32, so that the geometry stays precise.
        """
        self.step.backbone.to(dtype)
        self.reference.to(dtype)
        return self.to(device)

    def empty_history(self, batch: int) -> History:
        """Returns the history at the start of an episode, in which no earlier frame is present."""
        shape = batch, self.config.window - 1, self.config.slots, self.config.width + GEOMETRY_WIDTH
        device = self.encoder.grid.device
        return History(torch.zeros(shape, device=device), torch.zeros(shape[:2], dtype=torch.bool, device=device))

    def predicted_reference(self, images: Tensor, mask_logits: Tensor, state: ObjectState, valid: Tensor) -> Tensor:
        """Returns the visual references d_i [B, N, width], pooled over the masks predicted in an episode's first frame.

        An object that is not visible in that frame gets zeros.
        """
        return self.reference(images, mask_logits.sigmoid() ** 3, valid & (state.visibility_logit > 0))
