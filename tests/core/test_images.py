import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Sam2VideoModel

from objdream.core.config.schema import AugmentConfig
from objdream.core.data.masks import mask_geometry
from objdream.core.models.hiera import Hiera
from objdream.core.models.images import imagenet_normalise, resize
from objdream.core.models.pretrained import load_model
from objdream.core.train.augmentation import Augmentation


@given(st.integers(32, 200), st.integers(32, 200))
def test_resizing_keeps_a_place_at_any_aspect_ratio(height, width):
    frame = torch.zeros(1, height, width, 3, dtype=torch.uint8)
    frame[:, height // 4 : height // 2, width // 2 :, 0] = 255
    resized = resize(frame, 64)
    assert resized.shape == (1, 3, 64, 64) and not resized[:, 1:].any()
    before = mask_geometry((frame[0, ..., 0] > 127).numpy())
    after = mask_geometry((resized[0, 0] > 127).numpy())
    np.testing.assert_allclose(after, before, atol=1 / 64)


@given(st.integers(0, 10**6))
def test_masks_follow_their_image_and_nothing_is_mirrored(seed):
    rng = np.random.default_rng(seed)
    mask = torch.zeros(2, 1, 64, 64)
    mask[..., 24:40, 16:26] = 1
    draw = Augmentation.draw(AugmentConfig(crop=0.2, tint=0, blur=0, overlay=0), rng)
    images = draw.apply(0.2 + 0.6 * mask.expand(-1, 3, -1, -1), [0])
    masks = draw.warp(mask)
    assert (images.mean(1, keepdim=True)[masks > 0.9] > 0.5).all()
    assert (images[(masks < 0.1).expand_as(images)] < 0.5).all()
    assert mask_geometry((masks > 0.5).numpy())[..., 0].max() < 0.5
    assert torch.equal(masks[0], masks[1])


@pytest.mark.parametrize("size", [96, 128, 256])
@torch.no_grad()
def test_hiera_equals_transformers(size):
    stock = load_model(Sam2VideoModel, "facebook/sam2.1-hiera-tiny").vision_encoder.backbone
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = stock(imagenet_normalise(images)).intermediate_hidden_states
    torch.testing.assert_close(Hiera(stock, size)(images), list(expected), atol=1e-3, rtol=1e-3)
