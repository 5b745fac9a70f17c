"""Dropout and noise on a policy's inputs, and the importance gate's targets."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from objdream.core.config.overrides import preset_config
from objdream.core.config.schema import RegulariseConfig
from objdream.core.data.masks import mask_geometry
from objdream.encoder.targets import Targets
from objdream.vla.model.importance import gate_loss, handled_objects
from objdream.vla.train.regularisation import Perturbation, Regulariser
from random_models import random_batch, random_spec

OFF = dict.fromkeys(RegulariseConfig.model_fields, 0)
REFERENCE = slice(4, 16)
SIZE = 64


@pytest.fixture(scope="module")
def batch():
    torch.manual_seed(0)
    config = preset_config("tiny")
    batch = random_batch(config, random_spec(config, identity_width=20), SIZE)
    batch.targets.geometry.abs_()
    return batch


def regularised(batch, **settings):
    config = RegulariseConfig(**OFF | settings)
    drawn = Perturbation.draw(config, config.camera, SIZE, 2, np.random.default_rng(0))
    return Regulariser(config, 1000, REFERENCE, 8)(batch, drawn)


def test_with_everything_off_nothing_changes(batch):
    before = tree_map_only(torch.Tensor, torch.clone, batch)
    torch.testing.assert_close(regularised(batch), before, atol=1e-5, rtol=0)
    regularised(batch, **RegulariseConfig(camera=0.1).model_dump())
    torch.testing.assert_close(batch, before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("setting", "channel"),
    [
        ("views", lambda seen: seen.features[:, 1]),
        ("appearance", lambda seen: seen.objects.state.appearance),
        ("identity", lambda seen: seen.objects.identity[..., REFERENCE]),
        ("motion", lambda seen: seen.state[:, 8:]),
    ],
)
def test_a_channel_is_left_out_of_some_samples_and_whole_in_the_others(batch, setting, channel):
    changed = regularised(batch, **{setting: 0.5})
    kept = channel(changed.observation).flatten(1).any(1)
    assert 0.25 < kept.float().mean() < 0.75
    assert torch.equal(channel(changed.observation)[kept], channel(batch.observation)[kept])
    assert torch.equal(changed.actions, batch.actions)


def test_half_of_the_instructions_stay_whole(batch):
    changed = regularised(batch, words=0.5).instruction
    rows = zip(*changed, *batch.instruction, strict=True)
    whole = [torch.equal(ids[mask], old_ids[old_mask]) for ids, mask, old_ids, old_mask in rows]
    assert 0.25 < np.mean(whole) < 0.75 and changed.mask.any(1).all()


def test_a_moved_camera_moves_inputs_geometry_and_masks_alike(batch):
    mask = torch.zeros(16, 16)
    mask[5:9, 7:11] = 1
    geometry = torch.from_numpy(mask_geometry(mask.numpy() > 0))
    objects = batch.observation.objects
    state = objects.state._replace(geometry=geometry.expand_as(objects.state.geometry))
    targets = Targets(mask.expand_as(batch.targets.masks), geometry.repeat(SIZE, 9, 8, 1), batch.targets.labelled)
    still = batch._replace(
        observation=batch.observation._replace(objects=objects._replace(state=state)), targets=targets
    )
    moved = regularised(still, camera=0.3)
    centres = moved.targets.geometry[:, 0, 0, :2]
    masks = moved.targets.masks[:, 0, 0]
    places = (torch.arange(16) + 0.5) / 16
    centroids = torch.stack([masks.sum(1) @ places, masks.sum(2) @ places], 1) / masks.sum((1, 2))[:, None]
    assert centres.std(0).min() > 0.05 and (centroids - centres).abs().max() < 0.01
    torch.testing.assert_close(moved.observation.objects.state.geometry, moved.targets.geometry[:, 0])


def test_the_gate_must_tell_which_objects_are_handled():
    # Over three steps the gripper ends beside object 1. Object 0 is pushed, and object 2 is left alone.
    geometry = torch.full((1, 3, 6, 7), 0.1)
    geometry[0, :, :3, 0] = torch.tensor([[0.1, 0.5, 0.9], [0.2, 0.5, 0.9], [0.2, 0.5, 0.9]])
    geometry[0, :, 4, 0] = torch.tensor([0.9, 0.7, 0.55])
    valid = torch.tensor([[1, 1, 1, 0, 1, 0]], dtype=torch.bool)
    targets = Targets(torch.zeros(1, 3, 6, 1, 1), geometry, valid.expand(1, 3, 6))
    assert handled_objects(targets).tolist() == [[True, True, False, False]]
    constant = 0.5 * valid
    telling = torch.tensor([[1.0, 1, 0, 0, 0, 0]])
    assert gate_loss(constant, valid, None) == 0
    assert gate_loss(constant, valid, targets) > 0.6 and gate_loss(telling, valid, targets) < 1e-4
