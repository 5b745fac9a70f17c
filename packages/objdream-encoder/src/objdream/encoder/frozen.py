"""The frozen pretrained models that the object encoder uses: SAM2's image backbone, DINOv2, and a text encoder."""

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
from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.models.hiera import Hiera
from objdream.core.models.images import imagenet_normalise
from objdream.core.models.layers import masked_mean
from objdream.core.models.pretrained import load_model, load_model_config, locate_model
from objdream.encoder.collisions import find_collision
from objdream.encoder.model import Queries

FROZEN_PARAMETERS = 130e6  # The parameter count of the `paper` preset's backbone and DINOv2, for estimating memory.
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@lru_cache(1)
def _stock_backbone(source: str) -> nn.Module:
    """Loads SAM2's image backbone once. Training needs it up to twelve times, and copying is faster than loading."""
    return load_model(Sam2VideoModel, source).vision_encoder.backbone


def forget_backbone() -> None:
    """Frees the spare copy of SAM2's backbone that `load_backbone` keeps. A later call reads it from disk again."""
    _stock_backbone.cache_clear()


def load_backbone(config: EncoderConfig) -> Hiera:
    """Returns a frozen copy of SAM2's image backbone, with the configured image size and number of stages."""
    stock = copy.deepcopy(_stock_backbone(config.backbone))
    return Hiera(stock, config.image_size, config.backbone_stages).requires_grad_(False)


def backbone_channels(config: EncoderConfig) -> list[int]:
    """Returns the channel count of each backbone stage that is used, without loading any weights."""
    return list(_stage_widths(config.backbone)[: config.backbone_stages])


@lru_cache(1)
def _stage_widths(source: str) -> Sequence[int]:
    return load_model_config(Sam2VideoConfig, source).vision_config.backbone_config.embed_dim_per_stage


class Patches(nn.Module):
    """A frozen DINOv2, which maps normalised pixels [B, 3, S, S] to float32 patch features [B, P, width]."""

    # The tensor names in the exported graph.
    INPUTS = ("pixels",)
    OUTPUTS = ("patches",)

    def __init__(self, source: str) -> None:
        super().__init__()
        self.dino = load_model(Dinov2Model, source).requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.dino(pixels.to(self.dino.dtype)).last_hidden_state[:, 1:].float()


class VisualReference(nn.Module):
    """A module that computes an object's visual reference d_i by pooling DINOv2 features over the object's region."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.size = config.reference_size
        self.model = Patches(config.reference)
        self.patches: Callable[[Tensor], Tensor] = self.model.__call__  # An exported graph may replace this.
        self.width: int = self.model.dino.config.hidden_size

    def forward(self, images: Tensor, regions: Tensor, visible: Tensor) -> Tensor:
        """Returns a unit vector [B, N, width] for each of the `regions` [B, N, M, M] of `images` [B, 3, S, S].

        The vector is zero where `visible` [B, N] is false.
        """
        pixels = imagenet_normalise(F.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True))
        weights = F.adaptive_avg_pool2d(regions, self.size // self.model.dino.config.patch_size).flatten(2)
        return torch.where(visible[..., None], F.normalize(weights @ self.patches(pixels), dim=-1), 0)


class PhraseEmbedder:
    """The frozen text encoder, which gives each phrase its embedding f_i.

    It is CLIP or a sentence transformer. It stays on the CPU, because it runs only once for each phrase.
    """

    def __init__(self, config: EncoderConfig) -> None:
        self.slots = config.slots
        self.source = config.text.partition("@")[0]
        is_clip = (locate_model(config.text) / "open_clip_config.json").exists()
        self._embed = _ClipText(config.text) if is_clip else _SentenceText(config.text)
        self.width = len(self.embed("object"))

    def embed(self, phrase: str) -> Tensor:
        """Returns the embedding of one phrase as a unit vector [E]."""
        return self.embed_all([phrase])[0]

    @torch.no_grad()
    def embed_all(self, phrases: Sequence[str]) -> Tensor:
        """Returns the embeddings of the phrases as unit vectors [len(phrases), E]."""
        with torch.autocast("cpu", enabled=False):
            return F.normalize(self._embed(list(map(canonical, phrases))), dim=-1)

    def require_distinct(self, episodes: Sequence[Sequence[Phrase]]) -> None:
        """Raises an error if two different phrases get the same tokens, because the encoder would confuse them."""
        tokens = {text: self._embed.tokens(canonical(text)) for text in _object_texts(episodes)}
        if collision := find_collision(tokens):
            first, second = collision
            raise ObjDreamError(
                f"the phrases {first!r} and {second!r} get the same tokens, because the vocabulary of {self.source} "
                f"cannot tell them apart: reword the phrases in English, "
                f"or train with --set encoder.text={MULTILINGUAL}",
                ErrorCode.INVALID_INSTRUCTION,
            )

    def queries(self, episodes: Sequence[Sequence[Phrase]]) -> Queries:
        """Returns the encoder's queries, with one batch row for each list of phrases in `episodes`.

        It is an error if two different phrases get the same tokens.
        """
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
    """CLIP's text encoder, loaded through open_clip."""

    def __init__(self, source: str) -> None:
        import open_clip

        name = f"local-dir:{locate_model(source)}"
        if not any(locate_model(source).glob("*.safetensors")):  # open_clip would silently use random weights.
            raise ObjDreamError(
                f"{source} has no safetensors weights: set encoder.text to a model that has them", ErrorCode.NOT_FOUND
            )
        try:
            self.model: Any = open_clip.create_model(name, require_pretrained=True).eval()
        except (OSError, RuntimeError, ValueError) as error:
            raise ObjDreamError(
                f"could not load {source} with open_clip: {first_line(error)}", ErrorCode.DAMAGED_FILE
            ) from error
        self.tokenizer = open_clip.get_tokenizer(name)
        del self.model.visual

    def __call__(self, phrases: list[str]) -> Tensor:
        return self.model.encode_text(self.tokenizer(phrases))

    def tokens(self, phrase: str) -> list[int]:
        return self.tokenizer([phrase])[0].tolist()


class _SentenceText:
    """A sentence transformer, whose embedding is the mean of its token states."""

    def __init__(self, source: str) -> None:
        self.model = load_model(AutoModel, source)
        self.tokenizer = load_model_config(AutoTokenizer, source)

    def __call__(self, phrases: list[str]) -> Tensor:
        tokens = self.tokenizer(phrases, return_tensors="pt", padding=True, truncation=True, split_special_tokens=True)
        return masked_mean(self.model(**tokens).last_hidden_state, tokens["attention_mask"].bool()[..., None], 1)

    def tokens(self, phrase: str) -> list[int]:
        return self.tokenizer.encode(phrase, truncation=True, split_special_tokens=True)
