"""Builds policies of a preset's true size with random weights. Tests and benchmarks use them to avoid downloads."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer as WordTokenizer
from tokenizers import models, pre_tokenizers

from objdream.core.config.overrides import override, preset_config
from objdream.core.config.schema import Config
from objdream.core.data.motion import Motion
from objdream.core.data.phrases import Phrase, PhraseBook
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.encoder.frozen import backbone_channels
from objdream.encoder.model import ObjectState
from objdream.encoder.perception import Perception
from objdream.encoder.targets import Targets
from objdream.vla.inference.rollout import NO_INTERLOCKS
from objdream.vla.model.backbones.pretrained import Tokenizer, new_vlm
from objdream.vla.model.backbones.vision import SAM2_CELLS, SAM2_TOKEN_STRIDE
from objdream.vla.model.network import ObjDream, Observation, PolicyBatch
from objdream.vla.model.tokens import ObjectInputs
from objdream.vla.spec.policy_spec import NormStats, PolicySpec

INSTRUCTION = "pick up the black bowl between the plate and the ramekin and place it on the plate"
PHRASES = ["black bowl", "plate"]

# The published shapes, where they differ from the transformers defaults.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-VL-4B-Instruct": {
        "model_type": "qwen3_vl",
        "text_config": {
            "hidden_size": 2560,
            "intermediate_size": 9728,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "vocab_size": 151936,
            "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
        },
        "vision_config": {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_heads": 16,
            "out_hidden_size": 2560,
            "deepstack_visual_indexes": [5, 11, 17],
        },
    },
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": {
        "model_type": "smolvlm",
        "image_token_id": 49190,
        "scale_factor": 4,
        "text_config": {
            "model_type": "llama",
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": 49280,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
        },
        "vision_config": {"hidden_size": 768, "image_size": 512, "num_attention_heads": 12, "patch_size": 16},
    },
    "facebook/sam2.1-hiera-tiny": {"blocks_per_stage": [1, 2, 7, 2], "global_attention_blocks": [5, 7, 9]},
    "facebook/sam2.1-hiera-small": {"blocks_per_stage": [1, 2, 11, 2], "global_attention_blocks": [7, 10, 13]},
    "facebook/dinov2-small": {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518},
    "facebook/dinov2-base": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 518},
}
TEXT_WIDTHS = {"sentence-transformers/all-MiniLM-L6-v2": 384, "timm/vit_large_patch14_clip_224.openai": 768}
_MARKUP = "[CLS] [SEP] <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <fake_token_around_image> <global-img>"


def random_config(preset: str, folder: Path, overrides: dict[str, Any] | None = None) -> Config:
    """Returns the preset's settings, with each pretrained model replaced by a random one that is saved in `folder`."""
    transformers.utils.logging.disable_progress_bar()
    config = override(preset_config(preset), overrides or {})
    encoder = config.encoder
    text = folder / "text"
    for name, source in ("backbone", encoder.backbone), ("tracker", config.annotate.tracker):
        hiera = {"model_type": "sam2_hiera_det_model", **ARCHITECTURES[source]}
        sam2 = transformers.Sam2VideoConfig(vision_config={"model_type": "sam2_vision_model", "backbone_config": hiera})
        transformers.Sam2VideoModel(sam2).save_pretrained(folder / name)
    dino = transformers.Dinov2Config(**ARCHITECTURES[encoder.reference])
    transformers.Dinov2Model(dino).save_pretrained(folder / "reference")
    # Phrases are embedded once an episode, before anything is timed, so a shallow model of the right width stands in.
    bert = transformers.BertConfig(vocab_size=64, hidden_size=TEXT_WIDTHS[encoder.text], num_hidden_layers=1)
    transformers.BertModel(bert).save_pretrained(text)
    vocabulary = {word: n for n, word in enumerate(dict.fromkeys(["[UNK]", "[IMAGE]", *INSTRUCTION.split()]))}
    words = WordTokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens([*_MARKUP.split(), "<end_of_utterance>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[UNK]").save_pretrained(text)

    sources = {"encoder.backbone": "backbone", "encoder.reference": "reference", "annotate.tracker": "tracker"}
    sources |= {"encoder.text": "text", "vlm.model": "text", "annotate.matcher": "reference"}
    architecture = config.vlm.architecture or ARCHITECTURES[config.vlm.model]
    changes: dict[str, Any] = {key: str(folder / name) for key, name in sources.items()}
    # The interlocks would take random inputs for faults and hold the robot, which would leave no actions to compare.
    return override(config, changes | {"vlm.architecture": architecture, "interlocks": dict(NO_INTERLOCKS)})


def random_spec(config: Config, identity_width: int, views: int = 2, horizon: int = 8) -> PolicySpec:
    """Returns a spec for a robot with LIBERO's shapes: 7 action dimensions and 8 state dimensions."""
    side = config.encoder.image_size
    objects = [*(Phrase(text=text) for text in PHRASES), Phrase(text="robot gripper", role="robot")]
    return PolicySpec(
        cameras={f"camera{n}": (side, side) for n in range(views)},
        external_camera="camera0",
        fps=20,
        horizon=horizon,
        replan=max(1, horizon // 2),
        forecast_steps=list(range(1, 1 + config.policy.future_steps)),
        motion=Motion(kinds=["target"] * 7, largest_change=[20] * 7, leads=[]),
        actions=NormStats(minimum=[-10] * 7, maximum=[10] * 7, centre=[0] * 7, radius=[1] * 7),
        states=NormStats.measure(np.array([[-1] * 8, [1] * 8])),
        state_motion=config.policy.state_motion,
        phrases=PhraseBook.collect([(INSTRUCTION, objects)]),
        identity_width=identity_width,
        architecture=config.vlm.architecture,
        template=Tokenizer(config.vlm).template(),
    )


def random_parts(config: Config, views: int = 2, horizon: int = 8) -> tuple[PolicySpec, ObjDream, Perception, Any]:
    """Returns the spec, network and object encoder of a random `Policy`, and the transformers VLM inside the network.

    The VLM is created in the config's precision and on its device, so that a large one fits in memory.
    """
    torch.manual_seed(0)
    perception = Perception(config.encoder).eval()
    spec = random_spec(config, perception.encoder.identity_width, views, horizon)
    with pick_device(config):
        vlm = new_vlm(spec.architecture, pick_dtype(config)).eval()
    return spec, ObjDream(config, spec, vlm), perception, vlm


def random_batch(config: Config, spec: PolicySpec, size: int) -> PolicyBatch:
    """Returns random samples that differ in instruction length, valid slots and distance from the episode's end."""
    slots = config.encoder.slots
    steps = 1 + config.policy.future_steps
    side = config.policy.mask_size
    words = INSTRUCTION.split()
    instruction = Tokenizer(config.vlm)([" ".join(words[: len(words) - 3 * (n % 4)]) for n in range(size)])
    valid = torch.arange(slots) < torch.arange(size)[:, None] % 4
    valid[:, -2] = True
    rank = torch.eye(config.encoder.window)[-1].repeat(size, slots, 1)
    state = ObjectState(
        torch.randn(size, slots, config.encoder.width), torch.rand(size, slots, 7), torch.randn(size, slots), rank
    )
    objects = ObjectInputs(torch.randn(size, slots, spec.identity_width), state, valid)
    images = torch.rand(size, len(spec.cameras), 3, config.vlm.image_size, config.vlm.image_size)
    shape = size, steps, slots
    targets = Targets(torch.rand(*shape, side, side), torch.rand(*shape, 7) - 0.1, torch.rand(shape) < 0.8)
    action_mask = torch.arange(spec.horizon) < spec.horizon - torch.arange(size)[:, None] % spec.horizon
    if not config.components.object_interface:
        objects = None
        targets = None
    features = None
    if config.vlm.image_tower == "sam2":
        cells = (SAM2_CELLS * config.vlm.image_size // SAM2_TOKEN_STRIDE) ** 2
        features = torch.randn(size, len(spec.cameras), cells, backbone_channels(config.encoder)[-1])
    observation = Observation(images, torch.randn(size, spec.model_state_width), objects, features)
    actions = torch.randn(size, spec.horizon, len(spec.actions))
    return PolicyBatch(instruction, observation, actions, action_mask, targets, torch.arange(size) % 2 == 1)
