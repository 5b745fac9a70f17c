from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import Sam2VideoInferenceSession, Sam2VideoModel

from corruptions import mean_iou
from objdream.annotate.batching import Batcher
from objdream.annotate.prompts import Prompt, read_boxes
from objdream.annotate.sam2 import Sam2
from objdream.annotate.tracker import Tracker
from objdream.core import open_dataset
from objdream.core.config.overrides import override, preset_config
from objdream.core.models.images import imagenet_normalise, resize_frames
from objdream.core.models.pretrained import load_model
from tests.support import BLUE, GREEN, RED, drawn_scene, iou

CONFIG = override(preset_config("tiny"), {"device": "cpu"})


@pytest.fixture(scope="module")
def tracker():
    return Tracker(CONFIG)


def tracked(tracker, frames, *objects):
    """Tracks the squares of a `drawn_scene`. Each object is given as a list of (frame, corner) prompts."""
    prompts = [[Prompt(phrase="it", box=(x, y, x + 18, y + 18), frame=t) for t, (x, y) in chain] for chain in objects]
    return np.stack(list(tracker.track(frames, prompts)))


@torch.no_grad()
def test_a_window_of_the_whole_picture_gives_transformers_mask():
    frames, _ = drawn_scene(1, [(RED, lambda t: (40, 30))])
    image = resize_frames(frames, 1024)
    box = torch.tensor([[40 / 128, 30 / 96, 58 / 128, 48 / 96]])
    model = Sam2(override(CONFIG, {"annotate.tracker_size": 512}).annotate, torch.float32)
    session = Sam2VideoInferenceSession(imagenet_normalise(image / 255), 96, 128, dtype=torch.float32)
    corners = {"point_coords": 1024 * box.view(1, 1, 2, 2), "point_labels": torch.tensor([[[2, 3]]])}
    session.add_point_inputs(session.obj_id_to_idx(0), 0, corners)
    session.obj_with_new_inputs = [0]
    stock = load_model(Sam2VideoModel, CONFIG.annotate.tracker)(session, frame_idx=0).pred_masks
    torch.testing.assert_close(model.prompt(resize_frames(frames, 512), image, box).logits, stock, atol=1e-2, rtol=1e-3)


def test_the_step_traces_to_one_graph(tracker):
    crops = torch.zeros(2, 3, 448, 448, dtype=torch.uint8)
    memory = tracker.model.prompt(crops[..., :224, :224], crops, torch.rand(2, 4)).memory
    inputs = (
        crops[..., :224, :224],
        crops[:, :1, :224, :224] > 0,
        torch.tensor([0, 2]),
        torch.tensor([True, False]),
        memory,
    )
    traced = torch.compile(tracker.model, backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(*inputs), tracker.model(*inputs))


def test_an_object_that_shows_later_is_tracked_from_then(tracker):
    frames, truth = drawn_scene(4, [(RED, lambda t: (8 + 3 * t, 8)), (BLUE, lambda t: t >= 2 and (70, 50))])
    masks = tracked(tracker, frames, [(0, (8, 8))], [], [(2, (70, 50))])
    assert not masks[:, 1].any() and np.array_equal(masks[:, ::2].any((2, 3)), truth.any((2, 3)))
    assert mean_iou(masks[:, ::2], truth) > 0.9


def test_a_hidden_object_is_found_again_elsewhere_and_its_twin_is_not_taken_for_it(tracker):
    def path(t):
        return (8 + 2 * t, 10) if t < 3 else t >= 7 and (90, 66)

    frames, truth = drawn_scene(12, [(RED, path), (RED, lambda t: (44, 12))])
    masks = tracked(tracker, frames, [(0, (8, 10))])[:, 0]
    assert not masks[3:7].any() and not (masks & truth[:, 1]).any()
    assert iou(masks, truth[:, 0])[[0, 1, 2, 10, 11]].min() > 0.85


def test_twins_keep_their_own_masks_as_they_pass_and_are_covered(tracker):
    paths = [(RED, lambda t: (10 + 8 * t, 26)), (RED, lambda t: (98 - 8 * t, 48)), (GREEN, lambda t: (50, 20))]
    frames, truth = drawn_scene(11, paths)
    assert mean_iou(tracked(tracker, frames, [(0, (10, 26))], [(0, (98, 48))]), truth[:, :2]) > 0.85


def test_a_later_box_starts_the_track_afresh(tracker):
    frames, truth = drawn_scene(4, [(RED, lambda t: (8, 8)), (BLUE, lambda t: (70, 50))])
    masks = tracked(tracker, frames, [(0, (8, 8)), (2, (70, 50))])[:, 0]
    assert iou(masks, truth[range(4), [0, 0, 1, 1]]).min() > 0.9


def test_masks_match_the_simulators_on_libero(tracker, shared_data):
    root = shared_data / "libero_scripted_v21"
    scores = []
    for episode in open_dataset(root):
        prompts = read_boxes(shared_data / "boxes/libero_scripted_v21.json").episodes[episode.index]
        masks = np.stack(list(tracker.track(episode.frames(episode.cameras[0])[::3], [[each] for each in prompts])))
        scores.append(mean_iou(masks, np.load(root / f"truth/episode_{episode.index:06d}.npz")["masks"][::3]))
    assert np.mean(scores) >= 0.89


def test_a_thin_pen_and_its_gripper_do_not_run_up_the_arm(tracker, shared_data):
    frames = open_dataset(shared_data / "piper_real_v30")[0].frames("observation.images.top")[np.r_[0, 64:160:4]]
    prompts = read_boxes(shared_data / "boxes/piper_real_v30.json").episodes[0]
    areas = np.stack(list(tracker.track(frames, [[each] for each in prompts]))).sum((2, 3))
    assert areas[:, 0].all() and (areas / areas[0]).max() < 2


def tracked_alone(tracker, shared_data, name, episode, track, frames):
    """Tracks one object of a sample dataset through the chosen frames. Returns those frames and its masks [T, H, W]."""
    boxes = read_boxes(shared_data / f"boxes/{name}.json")
    [recording] = [each for each in open_dataset(shared_data / name) if each.index == episode]
    chosen = np.stack(
        [frame for t, frame in zip(range(frames[-1] + 1), recording.stream(boxes.camera), strict=False) if t in frames]
    )
    return chosen, np.concatenate(list(tracker.track(chosen, [[boxes.episodes[episode][track]]])))


def test_a_lifted_pen_does_not_take_in_the_black_fingers(tracker, shared_data):
    frames, masks = tracked_alone(tracker, shared_data, "piper_real_v30", 0, 0, np.r_[0, 140:230:15, 230:262:4])
    on_fingers = (masks & (frames.max(-1) < 50)).sum((1, 2)) / masks.sum((1, 2))
    assert on_fingers[-5:].max() < 0.25


def test_a_black_hand_does_not_take_in_its_grey_forearm(tracker, shared_data):
    frames, masks = tracked_alone(tracker, shared_data, "gr1_sim_v20", 2, 3, np.r_[0:110:8])
    on_forearm = (masks & (frames.max(-1) > 60)).sum((1, 2)) / masks.sum((1, 2))
    assert on_forearm[-5:].max() < 0.3


def test_a_hand_does_not_take_in_a_forearm_of_its_own_colours(tracker, shared_data):
    _, masks = tracked_alone(tracker, shared_data, "g1_real_v21", 2, 2, np.r_[0, 45:170:9])
    # The hand stays in the upper 300 rows, and the forearm runs down to row 480.
    assert masks[-3:, :300].sum((1, 2)).min() > 10_000 and not masks[-3:, 340:].any()


def test_threads_share_batches_and_each_gets_its_own_answers():
    sizes = []

    def double(items):
        sizes.append(len(items))
        np.linalg.svd(np.ones((60, 60)))  # long enough for others to queue
        if "bad" in items:
            raise KeyError("bad")
        return [2 * item for item in items]

    batcher = Batcher(double, 7)
    jobs = [list(range(n, n + n % 11)) for n in range(300)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(batcher, jobs)) == [[2 * item for item in job] for job in jobs]
    assert max(sizes) == 7
    with pytest.raises(KeyError):
        batcher(["bad"])
    assert batcher([4]) == [8]
