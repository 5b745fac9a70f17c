"""Compares the optimised network with unchanged transformers models, and with the literal reference."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

from objdream.core.config.overrides import override, preset_config
from objdream.core.models.pretrained import load_model_config
from objdream.vla.model.backbones.pretrained import architecture, initial_vlm, new_vlm
from objdream.vla.model.expert import FlowNoise
from objdream.vla.model.network import ObjDream
from random_models import ARCHITECTURES, random_batch, random_spec
from reference import Reference, sample_of

SMALL_SMOL = {
    "vlm": {"image_tower": "trained", "train_embeddings": True},
    "vlm.architecture": ARCHITECTURES[preset_config("small").vlm.model],
    "vlm.architecture.text_config": {"hidden_size": 36, "head_dim": 4, "intermediate_size": 32, "num_hidden_layers": 3},
    "vlm.architecture.vision_config": {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2},
    "vlm.image_size": 192,
    "policy": {"expert_width": 32, "object_width": 32, "mask_size": 4},
}
# Sections of unequal length, and a DeepStack after two layers, as the real model has them.
QWEN = {
    "vlm": {"image_tower": "trained", "train_embeddings": True},
    "vlm.architecture.text_config.rope_parameters.mrope_section": [6, 3, 3],
    "vlm.architecture.vision_config": {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 81},
    "vlm.after_image": "[MASK]",
    "vlm.image_size": 96,
}
# The paper's equations with none of the departures.
LITERAL = {
    "policy": {"prediction": "velocity", "noise_scale": 1, "geometry_features": "fourier", "contextual_gate": False}
}
VLMS = {
    "qwen3_vl": ("tiny", QWEN),
    "smolvlm": ("small", SMALL_SMOL),
    "literal": ("tiny", QWEN | LITERAL),
    "frozen": ("tiny", QWEN | {"vlm": {"image_tower": "frozen"}}),
    "sam2": ("tiny", {}),
}
ABLATIONS = [
    ["object_interface"],
    ["factorized_injection"],
    ["routing"],
    ["relation"],
    ["dynamics"],
    ["relation", "dynamics"],
]


def build(vlm="qwen3_vl", off=(), pretrained=False):
    torch.manual_seed(0)
    preset, changes = VLMS[vlm]
    config = override(
        preset_config(preset), {"components": dict.fromkeys(off, False)} | ({} if pretrained else changes)
    )
    spec = random_spec(override(config, {"vlm.architecture": architecture(config.vlm)}), identity_width=20, horizon=5)
    stock = initial_vlm(config.vlm).eval()
    model = ObjDream(config, spec, stock)
    if not pretrained:
        with torch.no_grad():  # at their initial values, the gates are shut and the norms are all alike
            for name, parameter in model.named_parameters():
                parameter += (3 if "routers" in name and "bias" in name else 0) + 0.1 * torch.randn_like(parameter)
    batch = random_batch(config, spec, 4)
    return model, Reference(config, spec, model, stock), batch, FlowNoise.draw(batch.actions.shape, 3, 0.5, seed=0)


def reference_context(reference, batch, n):
    images, state, objects, features = batch.observation
    ids = batch.instruction.ids[n, batch.instruction.mask[n]].tolist()
    return reference.context(ids, images[n], state[n], sample_of(objects, n), None if features is None else features[n])


@pytest.mark.parametrize(("vlm", "pretrained"), [("qwen3_vl", False), ("smolvlm", False), ("smolvlm", True)])
@torch.no_grad()
def test_without_objects_hidden_states_equal_stock_transformers(vlm, pretrained):
    model, reference, batch, _ = build(vlm, ["object_interface"], pretrained)
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor[:2], batch)
    context, _ = model.uncached_context(batch.instruction, batch.observation)
    assert not context.mask.all()
    for n in range(2):
        expected = torch.stack(reference_context(reference, batch, n)["layers"])
        assert reference.text.config._attn_implementation == "sdpa"
        scale = expected.square().mean(-1, keepdim=True).sqrt()
        torch.testing.assert_close(
            context.layers[:, n, context.mask[n]] / scale, expected / scale, atol=2e-3, rtol=1e-3
        )


def gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    values = torch.autograd.grad(loss, list(trained.values()), allow_unused=True, retain_graph=True)
    return dict(zip(trained, values, strict=True))


@pytest.mark.parametrize(
    ("vlm", "off", "demonstrated"),
    [
        ("qwen3_vl", [], False),
        ("smolvlm", [], True),
        *((vlm, [], False) for vlm in ("literal", "frozen", "sam2")),
        *(("qwen3_vl", off, False) for off in ABLATIONS),
    ],
    ids=str,
)
def test_losses_and_gradients_equal_the_reference(vlm, off, demonstrated):
    model, reference, batch, flow = build(vlm, off)
    tuned = model(batch, flow, demonstrated)
    literal = reference.losses(batch, flow, demonstrated)
    gone = {"relation": {"gate"}, "dynamics": {"future", "proposal"}}
    gone["object_interface"] = {"current", *gone["relation"], *gone["dynamics"]}
    assert set(tuned) == {"action", "done", *gone["object_interface"]}.difference(*(gone.get(name, ()) for name in off))
    torch.testing.assert_close(tuned, literal, atol=1e-5, rtol=1e-4)
    ours = gradients(model, sum(tuned.values()))
    theirs = gradients(model, sum(literal.values()))
    for name, gradient in ours.items():
        assert gradient is not None and gradient.any(), name
        assert (gradient - theirs[name]).norm() < 1e-3 * theirs[name].norm() + 1e-6, name


@pytest.mark.parametrize("vlm", VLMS)
@torch.no_grad()
def test_contexts_and_actions_equal_the_reference(vlm):
    model, reference, batch, flow = build(vlm)
    context, _ = model.uncached_context(batch.instruction, batch.observation)
    noise = flow.noise[:, 0]
    actions = model.expert(*context, noise, noise, torch.zeros_like(batch.action_mask))
    for n in range(len(noise)):
        expected = reference_context(reference, batch, n)
        layers = torch.stack(expected["layers"])[:, expected["keys"]]
        torch.testing.assert_close(context.layers[:, n, context.mask[n]], layers, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(actions[n], reference.actions(expected, noise[n]), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_routing_moves_only_the_rows_from_the_object_block_on():
    model, _, batch, _ = build()
    routed, _ = model.uncached_context(batch.instruction, batch.observation)
    images, *rest, _ = batch.observation
    plain, _ = model.context(batch.instruction, model.backbone.encode_images(images), *rest, None)
    start = batch.instruction.ids.shape[1] + model.backbone.block_start
    torch.testing.assert_close(routed.layers[:, :, :start], plain.layers[:, :, :start], atol=1e-4, rtol=1e-4)
    assert ((routed.layers - plain.layers)[-1, :, start:].abs().amax(-1) > 1e-3)[routed.mask[:, start:]].all()


@torch.no_grad()
def test_invalid_slots_padding_and_steps_past_the_end_change_nothing():
    model, _, batch, flow = build()
    before = model(batch, flow)
    objects = batch.observation.objects
    for part in (objects.identity, *objects.state):
        part[~objects.valid] = torch.nan
    batch.instruction.ids[~batch.instruction.mask] = 777
    batch.actions[~batch.action_mask] = torch.nan
    ignored = ~(batch.targets.labelled & objects.valid[:, None])
    ignored[:, 1:, -2:] = True  # the robot's future
    batch.targets.masks[ignored] = 0.5
    batch.targets.geometry[ignored] = 0.5
    torch.testing.assert_close(model(batch, flow), before, atol=0, rtol=0)

    longer = type(batch.instruction)(*(torch.nn.functional.pad(part, (5, 0)) for part in batch.instruction))
    torch.testing.assert_close(model(batch._replace(instruction=longer), flow), before)
    objects.identity[objects.valid] += 1
    assert model(batch, flow)["action"] != before["action"]


def test_the_stop_gradients_hold():
    model, _, batch, flow = build()
    losses = model(batch, flow)

    def reached(term):
        return {
            name for name, gradient in gradients(model, losses[term]).items() if gradient is not None and gradient.any()
        }

    assert all(name.startswith("dynamics.future.proposal_head.") for name in reached("proposal"))
    assert not any("proposal_head" in name or name.startswith("expert.") for name in reached("future"))
    assert "tokens.relation.gate.0.weight" in reached("action")
    assert not any(name.startswith("dynamics.") for name in reached("action"))

    future = model.dynamics.future
    o = torch.randn(2, 8, model.backbone.width, requires_grad=True)
    seen = []
    future.p_beta.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad))
    assert future(o, torch.randn(2, model.backbone.width)).geometry.requires_grad and seen == [False]


@pytest.mark.parametrize("vlm", VLMS)
@torch.no_grad()
def test_a_prefilled_instruction_and_fused_projections_change_nothing(vlm):
    model, _, batch, flow = build(vlm)
    images, state, objects, features = batch.observation
    noise = flow.noise[:, 0]
    whole, _ = model.uncached_context(batch.instruction, batch.observation)
    expected = model.expert(*whole, noise, noise, flow.committed[:, 0])
    model.freeze(torch.device("cpu"), torch.float32)
    prefix = model.backbone.prefill(batch.instruction)
    identity_keys = model.identity_keys(objects.identity, objects.valid)
    context, _ = model.context(prefix, model.backbone.encode_images(images, features), state, objects, identity_keys)
    torch.testing.assert_close(context, whole, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        model.expert(*context, noise, noise, flow.committed[:, 0]), expected, atol=1e-4, rtol=1e-4
    )


def test_a_saved_qwen3_vl_checkpoint_loads_without_its_language_head(tmp_path):
    import transformers

    tiny = preset_config("tiny")
    whole = transformers.Qwen3VLForConditionalGeneration(new_vlm(tiny.vlm.architecture).config)
    whole.save_pretrained(tmp_path)
    saved = override(tiny, {"vlm": {"model": str(tmp_path), "architecture": None}}).vlm
    torch.testing.assert_close(initial_vlm(saved).state_dict(), whole.model.state_dict())
    assert new_vlm(architecture(saved)).state_dict().keys() == whole.model.state_dict().keys()


def test_the_true_size_shapes_are_the_published_ones():
    import transformers

    def count(values):
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in new_vlm(values).parameters())

    assert count(ARCHITECTURES[preset_config("paper").vlm.model]) == 4_437_815_808
    small = preset_config("small").vlm
    assert count(ARCHITECTURES[small.model]) == count(architecture(small.model_copy(update={"layers": None})))
    described = functools.partial(load_model_config, transformers.AutoConfig)
    for encoder in (preset_config(name).encoder for name in ("small", "paper")):
        published = described(encoder.backbone).vision_config.backbone_config, described(encoder.reference)
        for source, config in zip((encoder.backbone, encoder.reference), published, strict=True):
            assert ARCHITECTURES[source].items() <= config.to_dict().items()
