import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from corruptions import corrupted
from objdream.annotate.quality import _sample_positions, assess, score_tracks
from objdream.annotate.reasons import REASONS, UNCHECKED
from objdream.core import open_dataset
from objdream.core.data.masks import encode_mask
from objdream.core.data.phrases import Phrase
from objdream.core.storage.annotation_status import FLAG_SCORE
from objdream.core.storage.annotations import Annotation
from tests.support import BLUE, GREEN, RED, drawn_scene, iou


def assessed(frames, masks, starts=None, role="object"):
    """Assesses the tracks of an episode. Its frames are labelled as far as `masks` goes."""
    phrases = [Phrase(text=f"thing {n}", role=role) for n in range(masks.shape[1])]
    labelled = np.tile(np.arange(len(frames))[:, None] < len(masks), len(phrases))
    annotation = Annotation.from_masks(phrases, "", masks.shape[2:], labelled, masks)
    return assess(annotation, frames, starts or [[0]] * len(phrases))


def scored(*scene, **options):
    tracks = score_tracks({0: assessed(*scene, **options)})[0]
    for track in tracks:
        assert set(track.reasons) <= set(REASONS)
        assert bool(set(track.reasons) - UNCHECKED) == (track.score < FLAG_SCORE)
    return tracks


def reasons(*scene, **options):
    return [track.reasons for track in scored(*scene, **options)]


@pytest.fixture
def scene():
    return drawn_scene(30, [(RED, lambda t: (5 + 2 * t, 10)), (BLUE, lambda t: (90 - t, 60))])


def test_each_corruption_is_named(scene):
    names = {"crept": "leaked", "stuck": "left behind"}
    assert reasons(*scene) == [[], []]
    for kind, n, masks in corrupted(scene[1], np.random.default_rng(0)):
        assert names.get(kind, kind) in reasons(scene[0], masks)[n]


@pytest.mark.parametrize("seed", range(3))
def test_the_frame_is_the_first_in_which_a_mask_is_wrong(scene, seed):
    frames, truth = scene
    for kind, n, masks in corrupted(truth, np.random.default_rng(seed)):
        overlap = iou(masks[:, n], truth[:, n])
        latest = np.argmax(overlap <= max(0.4, overlap.min()))
        assert np.argmax(overlap < 1) <= scored(frames, masks)[n].frame <= latest, kind


@pytest.mark.parametrize(("length", "reason"), [(0, "no masks"), (1, "not tracked"), (5, "not tracked")])
def test_an_episode_that_is_not_tracked_ranks_below_good_tracks_and_is_not_flagged(scene, length, reason):
    frames, masks = scene
    for track in scored(frames, masks[:length]):
        assert track.reasons == [reason] and FLAG_SCORE <= track.score < min(good.score for good in scored(*scene))


def test_a_box_in_the_last_frame_does_not_make_a_good_track(scene):
    frames, masks = scene
    masks[:-1, 0] = False
    late, _ = scored(frames, masks, [[29], [0]])
    assert (late.reasons, late.frame) == (["not tracked"], 29)


@pytest.mark.parametrize("seen", [0, 1])
def test_a_tracked_object_with_a_mask_in_one_frame_or_none_is_lost(seen):
    frames, masks = drawn_scene(30, [(RED, lambda t: (5, 10) if t == 0 else (60, 60))])
    masks[seen:] = False
    assert [(track.reasons, track.frame) for track in scored(frames, masks)] == [(["lost"], seen)]


def test_being_covered_or_leaving_the_picture_is_no_fault():
    frames, truth = drawn_scene(
        30, [(RED, lambda t: (60, 10)), (BLUE, lambda t: (5 * t, 60)), (GREEN, lambda t: (min(60, 3 * t), 10))]
    )
    assert not truth[-1, :2].any() and reasons(frames, truth) == [[], [], []]


def test_being_uncovered_or_a_change_of_light_is_no_fault():
    frames, truth = drawn_scene(12, [(RED, lambda t: (40, 40)), (BLUE, lambda t: (41, 41 + 5 * max(t - 3, 0)))])
    truth[:4, 0, 41:59, 41:59] = False
    assert "left behind" not in reasons(frames, truth)[0]
    frames, truth = drawn_scene(20, [((230, 230, 230), lambda t: (5 + 3 * t, 10))])
    frames[10:] //= 3
    assert reasons(frames, truth) == [[]]


def test_a_moving_object_that_partly_matches_the_background_is_not_scenery():
    frames, truth = drawn_scene(30, [(RED, lambda t: (5 + 3 * t, 10))])
    for t, frame in enumerate(frames):
        frame[10:28, 5 + 3 * t : 23 + 3 * t : 2] = 115
    assert reasons(frames, truth) == [[]]


def test_a_mask_that_briefly_takes_in_a_line_has_not_jumped(scene):
    frames, masks = scene
    masks[10:12, 0, 20, 30:90] = True
    assert reasons(frames, masks) == [[], []]


def test_a_mask_that_vanishes_from_a_fast_object_is_lost():
    frames, masks = drawn_scene(8, [(RED, lambda t: (5 + 13 * t, 10))])
    masks[4:] = False
    assert [(track.reasons, track.frame) for track in scored(frames, masks)] == [(["lost"], 4)]


def test_a_gripper_may_near_the_camera_but_may_not_take_in_an_arm_of_its_own_colour():
    frames, hand = drawn_scene(40, [(RED, lambda t: (90 - t, 30))])
    nearing = hand.copy()
    with_arm = hand.copy()
    for t in range(40):
        nearing[t, 0, 30 : 48 + t // 3, 90 - t : 108 - t + t // 3] = True
        with_arm[t, 0, 34:44, 90 - t : 108] = True
    for masks, expected in ((nearing, []), (with_arm, ["up the arm"])):
        assert reasons(np.where(masks[:, 0, ..., None], np.uint8(RED), frames), masks, role="robot") == [expected]


def test_a_real_hand_that_takes_in_its_grey_forearm_is_flagged(shared_data):
    frames = open_dataset(shared_data / "gr1_sim_v20")[0].frames("observation.images.ego_view")[::12]
    brightness = frames.max(-1)
    is_grey = brightness - frames.min(-1) < 12
    hand = np.zeros((len(frames), 1, 256, 256), bool)
    with_forearm = hand.copy()
    place = np.s_[:, 125:206, 135:]
    hand[:, 0][place] = (brightness < 30)[place]
    with_forearm[:, 0][place] = (is_grey & (brightness < 120))[place]
    assert "drifted" not in reasons(frames, hand)[0] and "drifted" in reasons(frames, with_forearm)[0]


def test_two_phrases_on_one_object_are_both_flagged(scene):
    assert all("swapped" in track for track in reasons(scene[0], scene[1][:, [0, 0]]))


def test_a_drawn_box_is_no_jump_and_a_missing_one_is_flagged(scene):
    frames, masks = scene
    masks[:12, 0] = np.roll(masks[0, 0], 30, 0)
    masks[:, 1] = False
    assert reasons(frames, masks, [[0, 12], []]) == [[], ["not found"]]


def test_a_track_unlike_its_phrase_elsewhere_is_flagged():
    colours = [RED, (205, 45, 40), (235, 25, 35), GREEN, (215, 30, 20)]
    episodes = {n: assessed(*drawn_scene(2, [(colour, lambda t: (9, 9))])) for n, colour in enumerate(colours)}
    assert {n: track.reasons for n, [track] in score_tracks(episodes).items() if track.reasons} == {
        3: ["unlike other episodes"]
    }


def test_corruptions_of_true_libero_masks_are_flagged_and_the_masks_are_not(shared_data):
    root = shared_data / "libero_scripted_v21"
    rng = np.random.default_rng(1)
    good = []
    bad = []
    for episode in open_dataset(root):
        frames = episode.frames(episode.cameras[0])[::2]
        truth = np.load(root / f"truth/episode_{episode.index:06d}.npz")["masks"][::2]
        good += map(bool, reasons(frames, truth))
        bad += [bool(reasons(frames, masks)[n]) for _, n, masks in corrupted(truth, rng)]
    assert np.mean(good) < 0.1 and np.mean(bad) >= 0.9


@given(arrays(bool, (9, 7)).filter(np.any))
def test_samples_cover_a_small_mask_and_nothing_else(mask):
    assert set(_sample_positions(encode_mask(mask), mask.size)) == set(np.flatnonzero(mask))
