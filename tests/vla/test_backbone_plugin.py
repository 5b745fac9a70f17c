"""Adds LLaVA as a backbone from outside the packages, through examples/llava_backbone.py."""

import numpy as np
import pytest
import torch
import transformers

from objdream.core.config.overrides import override, preset_config
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.pretrained import load_model_config
from objdream.core.storage.artifacts import read_tensors
from objdream.vla.model.backbones.pretrained import architecture, new_vlm
from objdream.vla.model.network import ObjDream
from random_models import random_batch, random_spec
from reference import Reference, sample_of
from tests.support import install_plugin

TINY = preset_config("tiny")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAVA = {
    "model_type": "llava",
    "image_token_index": 1,
    "text_config": {"model_type": "llama", "vocab_size": 30522, "num_key_value_heads": 1, **SIZES},
    "vision_config": {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16, **SIZES},
}


class LlavaReference(Reference):
    def image_inputs(self, images, ids):
        processor = transformers.CLIPImageProcessor(do_resize=False, do_center_crop=False, do_rescale=False)
        return processor(list(images.flatten(0, 1)), return_tensors="pt")


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    install_plugin(tmp_path / "site", monkeypatch, "objdream.backbones", "llava", "llava_backbone:LlavaVision")


def build(values, objects=True, tower="trained"):
    torch.manual_seed(0)
    config = override(TINY, {"vlm.architecture": None, "components.object_interface": objects})
    config = override(config, {"vlm": {"architecture": values, "image_size": 32, "image_tower": tower}})
    spec = random_spec(config, identity_width=20)
    stock = new_vlm(architecture(config.vlm)).eval()
    model = ObjDream(config, spec, stock)
    return model, LlavaReference(config, spec, model, stock), random_batch(config, spec, 2)


@pytest.mark.parametrize(("objects", "tower"), [(False, "trained"), (True, "frozen")])
@torch.no_grad()
def test_contexts_equal_the_hidden_states_of_transformers_llava(plugin, objects, tower):
    model, reference, batch = build(LLAVA, objects, tower)
    for parameter in model.parameters():  # initial weights are too small for attention to matter
        parameter += 0.2 * torch.randn_like(parameter)
    context, _ = model.uncached_context(batch.instruction, batch.observation)
    images, states, slots, _ = batch.observation
    for index, mask in enumerate(context.mask):
        ids = batch.instruction.ids[index, batch.instruction.mask[index]].tolist()
        expected = reference.context(ids, images[index], states[index], sample_of(slots, index))
        layers = torch.stack(expected["layers"])[:, expected["keys"]]
        torch.testing.assert_close(context.layers[:, index, mask], layers, atol=1e-4, rtol=1e-4)


def test_a_llava_checkpoint_is_trained_and_acts(plugin, project, tmp_path):
    folder = tmp_path / "llava"
    pretrained = transformers.LlavaForConditionalGeneration(new_vlm(LLAVA).config)
    pretrained.save_pretrained(folder)
    load_model_config(transformers.AutoTokenizer, TINY.vlm.model).save_pretrained(folder)
    settings = f"vlm.model={folder}", "vlm.architecture=null", "vlm.image_tower=trained"
    project.do("train", *(f"--set={setting}" for setting in settings))

    weights = read_tensors(project.run / "policy.safetensors", "pt")
    trained = weights["backbone.vision.layers.0.layer.mlp.fc1.weight"]
    change = trained - pretrained.model.vision_tower.encoder.layers[0].mlp.fc1.weight
    assert 0 < change.abs().max() < 0.03
    assert np.isfinite(project.actions()).all()


def test_a_family_without_a_plugin_is_refused():
    with pytest.raises(ObjDreamError, match=r"type 'llava'.* qwen3_vl, smolvlm") as error:
        build(LLAVA)
    assert error.value.code == ErrorCode.NOT_INSTALLED


@pytest.mark.parametrize(
    "change", [{"model_type": "gemma2"}, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}]
)
def test_a_language_model_that_would_be_computed_wrongly_is_refused(plugin, change):
    with pytest.raises(ObjDreamError, match="Llama's layers"):
        build(LLAVA | {"text_config": LLAVA["text_config"] | change})
