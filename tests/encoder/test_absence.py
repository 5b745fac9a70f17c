import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from objdream.encoder.absence import erase
from objdream.encoder.pasting import are_distinct, paste

SEEDS = st.integers(0, 10**6)


def scene():
    """A red square that touches a green one, on grey."""
    masks = torch.zeros(1, 2, 64, 64)
    masks[0, 0, 10:20, 10:20] = 1
    masks[0, 1, 10:20, 20:30] = 1
    images = torch.where(masks.amax(1, keepdim=True) > 0, torch.cat([masks, 0 * masks[:, :1]], 1), 0.5)
    return images, masks


@given(SEEDS)
def test_an_erased_object_leaves_no_trace_and_its_neighbour_stays(seed):
    images, masks = scene()
    erased, left = erase(images, masks, 0, np.random.default_rng(seed))
    assert not left[0, 0].any() and torch.equal(left[0, 1], masks[0, 1])
    is_grey = erased.amax(1) - erased.amin(1) < 1e-5
    assert torch.equal(is_grey, masks[:, 1] == 0)


@given(SEEDS)
def test_a_pasted_object_lies_whole_in_the_picture_and_behind_the_others(seed):
    images, masks = scene()
    mask = torch.zeros(64, 64)
    mask[40:52, 3:9] = 1
    blue = torch.tensor([0.0, 0, 1])[:, None, None].expand(3, 64, 64)
    pasted, together = paste(images, masks, blue, mask, np.random.default_rng(seed))
    assert torch.equal(together[:, :2], masks) and together.sum(1).max() == 1
    assert torch.equal(pasted[0, 2] == 1, together[0, 2] == 1)
    rows, columns = together[0, 2].nonzero().T
    assert not len(rows) or (rows.max() - rows.min() < 12 and columns.max() - columns.min() < 6)


def test_phrases_that_may_name_one_thing_are_not_distinct():
    assert are_distinct("red cup", "blue cup") and are_distinct("plate", "cup")
    assert not any(are_distinct(*pair) for pair in [("left cup", "right cup"), ("Cup", "red cup"), ("cup", "cup")])
