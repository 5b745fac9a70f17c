import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from objdream.core.config.schema import Config
from objdream.core.data.masks import decode_mask, encode_mask, mask_geometry
from objdream.core.data.phrases import Phrase
from objdream.core.storage.annotations import Annotation

masks = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12))


@given(masks)
def test_run_lengths_are_lossless(mask):
    assert np.array_equal(decode_mask(encode_mask(mask), mask.shape), mask)


@given(masks)
def test_geometry_is_that_of_the_pixels(mask):
    (rows, columns) = np.nonzero(mask)
    (height, width) = mask.shape
    expected = np.zeros(7)
    if mask.any():
        pixels = [columns.mean() + 0.5, rows.mean() + 0.5, columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        expected = [*np.divide(pixels, [width, height] * 3), mask.mean()]
    np.testing.assert_allclose(mask_geometry(mask), expected, atol=1e-6)


def test_an_annotation_is_stored_whole(tmp_path):
    truth = np.zeros((3, 2, 6, 10), bool)
    truth[0, 0, 1:3, 4:9] = truth[1, 1] = True
    labelled = np.array([[True, True], [True, True], [False, False]])
    objects = [Phrase(text="cup"), Phrase(text="robot gripper", role="robot")]
    Annotation.from_masks(objects, "top", (6, 10), labelled, iter(truth[:2])).save(tmp_path / "a", Config(), {})
    loaded = Annotation.load(tmp_path / "a")
    assert loaded.objects == objects and loaded.phrases == ["cup", "robot gripper"]
    assert np.array_equal(loaded.masks, truth) and np.array_equal(loaded.labelled, labelled)
    assert loaded.visible.tolist() == [[True, False], [False, True], [False, False]]
    assert loaded.boxes[0, 0].tolist() == [4, 1, 9, 3] and loaded.boxes[1, 1].tolist() == [0, 0, 10, 6]
