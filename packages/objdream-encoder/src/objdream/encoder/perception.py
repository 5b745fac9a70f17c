"""E_omega as a policy uses it: trained, frozen, and joined to its pretrained models."""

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
    """The spatial stage's output for the frames before this one, oldest first."""

    slots: Tensor  # [B, T - 1, N, D + 7]
    present: Tensor  # bool [B, T - 1]


class EncoderStep(nn.Module):
    """One call of a rollout, in which only the newest frame passes through SAM2. This is the graph that is exported."""

    INPUTS = ("image", *Queries._fields, *History._fields)
    OUTPUTS = (*ObjectState._fields, "mask_logits", "next_slots", "next_present")

    def __init__(self, backbone: Hiera, encoder: ObjectEncoder) -> None:
        super().__init__()
        self.backbone, self.encoder = backbone, encoder

    def frame(self, images: Tensor, queries: Queries) -> FrameOutputs:
        """From [B, 3, S, S] in 0..1."""
        return self.encoder.spatial([stage.float() for stage in self.backbone(images)], queries)

    def forward(self, image: Tensor, text: Tensor, valid: Tensor, slots: Tensor, present: Tensor) -> tuple[Tensor, ...]:
        frame = self.frame(image, Queries(text, valid))
        slots = torch.cat([slots, frame.slots[:, None]], dim=1)
        present = torch.cat([present, torch.ones_like(present[:, :1])], dim=1)
        return (*self.encoder.newest(slots, present), frame.mask_logits, slots[:, 1:], present[:, 1:])


class Perception(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        """With an untrained encoder."""
        super().__init__()
        self.config = config
        backbone = load_backbone(config)
        self.reference = VisualReference(config)
        self.embedder = PhraseEmbedder(config)
        self.widths = FrozenWidths(backbone=backbone.channels, text=self.embedder.width, reference=self.reference.width)
        self.step = EncoderStep(backbone, ObjectEncoder(config, self.widths))

    @classmethod
    def load(cls, path: Path) -> Self:
        perception = cls(read_header(path, "encoder").config.encoder)
        load_weights(perception.encoder, read_tensors(path, "pt"), path)
        return perception.requires_grad_(False).eval()

    @property
    def encoder(self) -> ObjectEncoder:
        return self.step.encoder

    def place(self, device: torch.device, dtype: torch.dtype) -> Self:
        """The pretrained models take `dtype`. The encoder's own layers keep float32, for the geometry's sake."""
        self.step.backbone.to(dtype)
        self.reference.to(dtype)
        return self.to(device)

    def empty_history(self, batch: int) -> History:
        shape = batch, self.config.window - 1, self.config.slots, self.config.width + GEOMETRY_WIDTH
        device = self.encoder.grid.device
        return History(torch.zeros(shape, device=device), torch.zeros(shape[:2], dtype=torch.bool, device=device))

    def predicted_reference(self, images: Tensor, mask_logits: Tensor, state: ObjectState, valid: Tensor) -> Tensor:
        """d_i [B, N, width] from the regions predicted in a first frame. An object not seen there gets zeros."""
        return self.reference(images, mask_logits.sigmoid() ** 3, valid & (state.visibility_logit > 0))
