import numpy as np
import torch
import torch.nn.functional as F
from transformers import Sam2VideoInferenceSession

from objdream.annotate.prompts import Prompt, read_boxes
from objdream.annotate.tracker import Tracker, load_sam2, separate
from objdream.core import open_dataset
from objdream.core.nn.images import imagenet_normalise, resize_each
from objdream.core.settings import override, preset_config
from tests.support import iou

CONFIG = override(preset_config("tiny"), {"device": "cpu", "precision": "float32"})


@torch.no_grad()
def test_propagation_equals_transformers(tabletop):
    frames = open_dataset(tabletop)[0].frames("observation.images.front")[:10]
    prompts, config = (
        read_boxes(tabletop / "boxes.json").episodes[0],
        override(CONFIG, {"annotate": {"memory_frames": 6, "growth_penalty": 0}}),
    )
    ours = np.stack(list(Tracker(config, (128, 128)).track(frames, prompts, len(frames))))

    session = Sam2VideoInferenceSession(
        imagenet_normalise(resize_each(frames, 256) / 255), 128, 128, dtype=torch.float32
    )
    for n, prompt in enumerate(prompts):
        corners = {
            "point_coords": 2 * torch.tensor(prompt.box).view(1, 1, 2, 2),
            "point_labels": torch.tensor([[[2, 3]]]),
        }
        session.add_point_inputs(session.obj_id_to_idx(n), 0, corners)
    session.obj_with_new_inputs = list(range(len(prompts)))
    outputs = load_sam2(config.annotate.tracker, 256).propagate_in_video_iterator(session, start_frame_idx=0)
    stock = np.stack([separate(F.interpolate(each.pred_masks, 128, mode="bilinear")[:, 0] > 0) for each in outputs])
    assert stock[0].sum((1, 2)).min() > 40
    assert (ours != stock).sum() < 0.002 * stock.sum()  # transformers rounds its memories to bfloat16


def test_an_object_that_shows_later_is_tracked_from_then():
    frames = np.full((4, 64, 64, 3), 120, np.uint8)
    truth = np.zeros((4, 3, 64, 64), bool)
    for t in range(4):
        truth[t, 0, 8:28, 8 + t : 28 + t] = True
        truth[t, 2, 36:56, 36:56] = t >= 2
    frames[truth[:, 0]], frames[truth[:, 2]] = (230, 20, 20), (20, 20, 230)
    prompts = [
        Prompt(phrase="red", box=(8, 8, 28, 28)),
        Prompt(phrase="never found", box=None),
        Prompt(phrase="blue", box=(36, 36, 56, 56), frame=2),
    ]
    masks = np.stack(list(Tracker(CONFIG, (64, 64)).track(frames, prompts, 4)))
    assert np.array_equal(masks.any((2, 3)), truth.any((2, 3)))
    assert iou(masks, truth)[truth.any((2, 3))].min() > 0.8


def test_masks_match_the_simulators_on_a_libero_episode(shared_data):
    episode = open_dataset(shared_data / "libero_scripted_v21")[2]
    prompts = read_boxes(shared_data / "boxes/libero_scripted_v21.json").episodes[2]
    frames = episode.frames(episode.cameras[0])[::7]
    truth = np.load(shared_data / "libero_scripted_v21/truth/episode_000002.npz")["masks"][::7]
    masks = np.stack(list(Tracker(CONFIG, (256, 256)).track(frames, prompts, len(frames))))
    assert iou(masks, truth).mean() > 0.8


def test_a_grippers_mask_does_not_run_up_the_arm(shared_data):
    episode = open_dataset(shared_data / "piper_real_v30")[0]
    frames = episode.frames("observation.images.top")[np.r_[0, 96:160:4]]
    prompts = read_boxes(shared_data / "boxes/piper_real_v30.json").episodes[0]

    def growth(config):
        areas = np.stack(list(Tracker(config, (240, 424)).track(frames, prompts, len(frames)))).sum((2, 3))
        return (areas / areas[0]).max()

    assert growth(CONFIG) < 2 < growth(override(CONFIG, {"annotate.growth_penalty": 0}))
