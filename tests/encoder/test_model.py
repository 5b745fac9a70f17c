import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from objdream.core.config.overrides import override, preset_config
from objdream.core.data.masks import mask_geometry
from objdream.core.data.phrases import Phrase
from objdream.encoder import losses
from objdream.encoder.frozen import PhraseEmbedder
from objdream.encoder.model import FrozenWidths, ObjectEncoder, Queries
from objdream.encoder.targets import Targets, draw_windows

CONFIG = override(preset_config("tiny"), {"encoder.spatial_layers": 2, "encoder.temporal_layers": 2}).encoder
VALID = torch.tensor([[1, 1, 0, 0, 0, 0, 1, 0]], dtype=torch.bool)


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return ObjectEncoder(CONFIG, FrozenWidths(backbone=[8, 16], text=12, reference=6)).requires_grad_(False)


@pytest.mark.parametrize("changed", [slice(2, 6), slice(6, 8)], ids=["invalid", "robot"])
def test_the_text_of_an_invalid_or_robot_slot_changes_nothing(encoder, changed):
    stages = [torch.randn(1, 32, 32, 8), torch.randn(1, 16, 16, 16)]
    text = torch.randn(1, 8, 12)
    before = encoder.spatial(stages, Queries(text, VALID))
    text[:, changed] += 5
    torch.testing.assert_close(encoder.spatial(stages, Queries(text, VALID)), before, atol=0, rtol=0)
    text[:, 0] += 5
    assert not torch.allclose(encoder.spatial(stages, Queries(text, VALID)).slots[:, 1], before.slots[:, 1])


def test_a_future_or_absent_frame_changes_nothing(encoder):
    slots = torch.rand(1, 4, 8, CONFIG.width + 7)
    present = torch.tensor([[False, True, True, True]])
    before = encoder.temporal(slots, present)
    slots[:, 0] = torch.nan
    slots[:, 3] = 9
    after = encoder.temporal(slots, present)
    torch.testing.assert_close([part[:, 1:3] for part in after], [part[:, 1:3] for part in before], atol=0, rtol=0)
    assert not torch.allclose(after.appearance[:, 3], before.appearance[:, 3])
    # A frame's state is that of a window which ends at it, so the state says nothing of where the window lies.
    torch.testing.assert_close(list(encoder.newest(slots[:, 1:3], present[:, 1:3])), [part[:, 2] for part in after])


def test_geometry_is_anchored_on_the_mask(encoder):
    mask = torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    mask[..., 4:10, 20:29] = True
    moments = encoder._moments(torch.where(mask, 20.0, -20.0).flatten(2))
    np.testing.assert_allclose(moments, mask_geometry(mask.numpy()), atol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 50))
def test_windows_are_causal_and_evenly_spaced(seed, horizon):
    rng = np.random.default_rng(seed)
    newest = rng.integers(200, size=20)
    for row, last in zip(draw_windows(newest, 4, horizon, rng), newest, strict=True):
        strides = set(np.diff(row[row >= 0]))
        assert row[-1] == last and len(strides) <= 1 and all(1 <= each <= horizon for each in strides)
        assert list(row >= 0) == sorted(row >= 0)


def test_a_hidden_object_trains_visibility_but_not_geometry_and_an_unlabelled_one_nothing():
    geometry = torch.tensor([[0.5] * 7, [0.0] * 7, [0.5] * 7])
    targets = Targets(torch.zeros(3, 4, 4), geometry, torch.tensor([True, True, False]))
    predicted = [torch.full(shape, 0.3, requires_grad=True) for shape in ((3, 7), (3,), (3, 4, 4))]
    terms = losses.geometry_loss, losses.visibility_loss, losses.mask_loss
    sum(term(each, targets) for term, each in zip(terms, predicted, strict=True)).backward()
    trained = [each.grad.reshape(3, -1).any(1).tolist() for each in predicted]
    assert trained == [[True, False, False], [True, True, False], [True, True, False]]


def test_regions_of_one_phrase_are_all_positives():
    text = torch.eye(2)[[0, 0, 1]]
    # Perfect regions leave only the tie between the two that share a phrase.
    assert losses.region_text_loss(text, text).item() == pytest.approx(2 / 3 * math.log(2), abs=1e-4)
    assert losses.region_text_loss(text.flip(1), text) > 10
    assert losses.region_text_loss(text[:0], text[:0]) == 0


def test_clip_phrases_come_through_open_clip(tmp_path):
    import open_clip
    from safetensors.torch import save_file

    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16}
    shape = {"embed_dim": 24, "vision_cfg": vision, "text_cfg": {"width": 32, "heads": 2, "layers": 1}}
    clip = open_clip.CLIP(**shape).eval()
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": shape}))
    save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    embedder = PhraseEmbedder(CONFIG.model_copy(update={"text": str(tmp_path)}))
    queries = embedder.queries([[Phrase(text="red cup"), Phrase(text="plate"), Phrase(text="hand", role="robot")]])
    assert torch.equal(queries.valid, VALID) and not queries.text[0, 2:].any()
    expected = clip.encode_text(open_clip.tokenize(["red cup", "plate"]), normalize=True)
    torch.testing.assert_close(queries.text[0, :2], expected)
