"""The frozen models around the encoder: SAM2's backbone, the DINOv2 reference and the phrase embedding."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, Dinov2Model, Sam2VideoConfig, Sam2VideoModel

from objdream.core.config.schema import EncoderConfig
from objdream.core.data.phrases import Phrase, canonical, slot_indices
from objdream.core.errors import ObjDreamError, first_line
from objdream.core.models.hiera import Hiera
from objdream.core.models.images import imagenet_normalise
from objdream.core.models.layers import masked_mean
from objdream.core.models.pretrained import load_model, load_model_config, locate_model
from objdream.encoder.collisions import find_collision
from objdream.encoder.model import Queries

FROZEN_PARAMETERS = 130e6  # of the `paper` preset's backbone and reference, for estimating memory
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@lru_cache(1)
def _stock_backbone(source: str) -> nn.Module:
    """It is kept, since one training needs it up to twelve times, and a copy is made far sooner than all of SAM2."""
    return load_model(Sam2VideoModel, source).vision_encoder.backbone


def load_backbone(config: EncoderConfig) -> Hiera:
    stock = copy.deepcopy(_stock_backbone(config.backbone))
    return Hiera(stock, config.image_size, config.backbone_stages).requires_grad_(False)


def backbone_channels(config: EncoderConfig) -> list[int]:
    """Returns the width of each stage that runs, without loading any weights."""
    return list(_stage_widths(config.backbone)[: config.backbone_stages])


@lru_cache(1)
def _stage_widths(source: str) -> Sequence[int]:
    return load_model_config(Sam2VideoConfig, source).vision_config.backbone_config.embed_dim_per_stage


class Patches(nn.Module):
    """DINOv2's patch features, float32 [B, P, width], of normalised pixels [B, 3, S, S]."""

    INPUTS, OUTPUTS = ("pixels",), ("patches",)

    def __init__(self, source: str) -> None:
        super().__init__()
        self.dino = load_model(Dinov2Model, source).requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.dino(pixels.to(self.dino.dtype)).last_hidden_state[:, 1:].float()


class VisualReference(nn.Module):
    """d_i: DINOv2 features, pooled over an object's region."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.size, self.model = config.reference_size, Patches(config.reference)
        self.patches: Callable[[Tensor], Tensor] = self.model.__call__  # a back end may replace it
        self.width: int = self.model.dino.config.hidden_size

    def forward(self, images: Tensor, regions: Tensor, visible: Tensor) -> Tensor:
        """Unit vectors [B, N, width], or zeros where not `visible` [B, N], from [B, 3, S, S] and [B, N, M, M]."""
        pixels = imagenet_normalise(F.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True))
        weights = F.adaptive_avg_pool2d(regions, self.size // self.model.dino.config.patch_size).flatten(2)
        return torch.where(visible[..., None], F.normalize(weights @ self.patches(pixels), dim=-1), 0)


class PhraseEmbedder:
    """f_i. It stays on the CPU, since it runs once for each phrase."""

    def __init__(self, config: EncoderConfig) -> None:
        self.slots = config.slots
        self.source = config.text.partition("@")[0]
        is_clip = (locate_model(config.text) / "open_clip_config.json").exists()
        self._embed = _ClipText(config.text) if is_clip else _SentenceText(config.text)
        self.width = len(self.embed("object"))

    def embed(self, phrase: str) -> Tensor:
        """Returns a unit vector [E]."""
        return self.embed_all([phrase])[0]

    @torch.no_grad()
    def embed_all(self, phrases: Sequence[str]) -> Tensor:
        """Returns unit vectors [len(phrases), E]."""
        with torch.autocast("cpu", enabled=False):
            return F.normalize(self._embed(list(map(canonical, phrases))), dim=-1)

    def require_distinct(self, episodes: Sequence[Sequence[Phrase]]) -> None:
        """Refuses two different phrases with one embedding, for which the encoder would find the same object."""
        if alike := find_collision({text: self._embed.tokens(canonical(text)) for text in _object_texts(episodes)}):
            raise ObjDreamError(
                f"the phrases {alike[0]!r} and {alike[1]!r} get the same tokens, since the vocabulary of {self.source} "
                f"lacks what tells them apart: reword them in English, or train with --set encoder.text={MULTILINGUAL}"
            )

    def queries(self, episodes: Sequence[Sequence[Phrase]]) -> Queries:
        """One row for each episode's phrases."""
        self.require_distinct(episodes)
        embedded = {text: self.embed(text) for text in _object_texts(episodes)}
        text = torch.zeros(len(episodes), self.slots, self.width)
        valid = torch.zeros(len(episodes), self.slots, dtype=torch.bool)
        for row, phrases in enumerate(episodes):
            for phrase, slot in zip(phrases, slot_indices(phrases, self.slots), strict=True):
                valid[row, slot] = True
                if phrase.role == "object":
                    text[row, slot] = embedded[phrase.text]
        return Queries(text, valid)


def _object_texts(episodes: Sequence[Sequence[Phrase]]) -> list[str]:
    return list(dict.fromkeys(phrase.text for phrases in episodes for phrase in phrases if phrase.role == "object"))


class _ClipText:
    def __init__(self, source: str) -> None:
        import open_clip

        name = f"local-dir:{locate_model(source)}"
        if not any(locate_model(source).glob("*.safetensors")):  # open_clip would go on with random weights
            raise ObjDreamError(f"{source} has no safetensors weights")
        try:
            self.model: Any = open_clip.create_model(name, require_pretrained=True).eval()
        except (OSError, RuntimeError, ValueError) as error:
            raise ObjDreamError(f"could not load {source} with open_clip: {first_line(error)}") from error
        self.tokenizer = open_clip.get_tokenizer(name)
        del self.model.visual

    def __call__(self, phrases: list[str]) -> Tensor:
        return self.model.encode_text(self.tokenizer(phrases))

    def tokens(self, phrase: str) -> list[int]:
        return self.tokenizer([phrase])[0].tolist()


class _SentenceText:
    def __init__(self, source: str) -> None:
        self.model, self.tokenizer = load_model(AutoModel, source), load_model_config(AutoTokenizer, source)

    def __call__(self, phrases: list[str]) -> Tensor:
        tokens = self.tokenizer(phrases, return_tensors="pt", padding=True, truncation=True, split_special_tokens=True)
        return masked_mean(self.model(**tokens).last_hidden_state, tokens["attention_mask"].bool()[..., None], 1)

    def tokens(self, phrase: str) -> list[int]:
        return self.tokenizer.encode(phrase, truncation=True, split_special_tokens=True)
