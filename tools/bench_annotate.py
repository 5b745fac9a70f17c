"""Measures the speed and accuracy of annotation on a dataset that has true masks.

The true masks of an episode are the array `masks` [T, N, H, W] in a file such as `truth/episode_000000.npz`. The
last of the N objects is the gripper. `record_true_masks.py` makes such a dataset.

\b
There are three measurements:
stock: Compares speed and IoU with transformers' SAM2 video inference, from first-frame boxes, on every third frame.
all:   Measures IoU on every frame, and how often the quality score flags good tracks and corrupted ones.
long:  Measures the time and peak memory of `objdream annotate` on episodes of 300 and 3,000 frames.
"""

import itertools
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from transformers import Sam2VideoModel, Sam2VideoProcessor

from corruptions import corrupted, mean_iou
from machine import SAMPLES, hardware, json_option, run_with_peak_memory, show
from objdream.annotate.prompts import Prompt
from objdream.annotate.quality import assess, score_tracks
from objdream.annotate.tracker import Tracker
from objdream.core import open_dataset
from objdream.core.cli import PRESETS
from objdream.core.config.overrides import override, preset_config
from objdream.core.config.schema import Config
from objdream.core.data.masks import BOX, mask_geometry
from objdream.core.data.phrases import GRIPPER, Phrase
from objdream.core.models.pretrained import load_model, load_model_config
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.storage.annotation_status import FLAG_SCORE
from objdream.core.storage.annotations import Annotation
from objdream.sim.recorder import Demonstration, Robot, record


class Clip(NamedTuple):
    """The frames [T, H, W, 3] of an episode, and its true masks [T, N, H, W]."""

    frames: np.ndarray
    truth: np.ndarray

    @property
    def boxes(self) -> list[list[float]]:
        """The box of each object in the first frame, in pixels."""
        return (mask_geometry(self.truth[0])[:, BOX] * np.tile(self.frames.shape[2:0:-1], 2)).round().tolist()

    @property
    def phrases(self) -> list[Phrase]:
        """A phrase for each object, of which the last is the gripper."""
        objects = [Phrase(text=f"thing {n}") for n in range(self.truth.shape[1] - 1)]
        return [*objects, Phrase(text=GRIPPER, role="robot")]


def ours(config: Config) -> Callable[[Clip], np.ndarray]:
    """Returns a function that tracks a clip with ObjDream's tracker."""
    tracker = Tracker(config)

    def track(clip: Clip) -> np.ndarray:
        prompts = [
            [Prompt(phrase=phrase.text, role=phrase.role, box=box)]
            for phrase, box in zip(clip.phrases, clip.boxes, strict=True)
        ]
        return np.stack(list(tracker.track(clip.frames, prompts)))

    return track


def stock(config: Config) -> Callable[[Clip], np.ndarray]:
    """Returns a function that tracks a clip as transformers' example does, with the same weights and precision."""
    device = pick_device(config)
    dtype = pick_dtype(config)
    model = load_model(Sam2VideoModel, config.annotate.tracker, dtype=dtype).to(device)
    processor = load_model_config(Sam2VideoProcessor, config.annotate.tracker)

    @torch.inference_mode()
    def track(clip: Clip) -> np.ndarray:
        session = processor.init_video_session(video=list(clip.frames), inference_device=device, dtype=dtype)
        processor.add_inputs_to_inference_session(session, 0, list(range(len(clip.boxes))), input_boxes=[clip.boxes])
        outputs = model.propagate_in_video_iterator(session, start_frame_idx=0)
        sizes = [clip.frames.shape[1:3]]
        return np.stack([processor.post_process_masks([output.pred_masks], sizes)[0][:, 0].cpu() for output in outputs])

    return track


def compare_with_stock(config: Config, clips: list[Clip]) -> dict[str, Any]:
    """Compares the speed and IoU of the two trackers on every third frame."""
    clips = [Clip(clip.frames[::3], clip.truth[::3]) for clip in clips]
    result = {}
    truth = np.concatenate([clip.truth for clip in clips])
    for name, track in {"ours": ours(config), "stock": stock(config)}.items():
        track(Clip(clips[0].frames[:2], clips[0].truth[:2]))  # This call warms the tracker up.
        started = time.perf_counter()
        masks = np.concatenate([track(clip) for clip in clips])
        result[name] = {
            "seconds_per_frame": (time.perf_counter() - started) / len(truth),
            "iou": mean_iou(masks, truth),
            "iou_by_object": [mean_iou(masks[:, n], truth[:, n]) for n in range(truth.shape[1])],
        }
    return {
        "speedup": result["stock"]["seconds_per_frame"] / result["ours"]["seconds_per_frame"],
        "iou": result["ours"]["iou"],
        "iou_below_stock": result["stock"]["iou"] - result["ours"]["iou"],
        "frames": len(truth),
        **result,
    }


def flags(clip: Clip, masks: np.ndarray) -> list[bool]:
    """Returns for each track whether the quality score flags it."""
    annotation = Annotation.from_masks(clip.phrases, "", masks.shape[2:], np.ones(masks.shape[:2], bool), masks)
    tracks = score_tracks({0: assess(annotation, clip.frames, [[0]] * masks.shape[1])})[0]
    return [track.score < FLAG_SCORE for track in tracks]


def every_frame(config: Config, clips: list[Clip]) -> dict[str, Any]:
    """Tracks every frame, and measures the IoU and how often good tracks and corrupted tracks are flagged."""
    track = ours(config)
    rng = np.random.default_rng(0)
    started = time.perf_counter()
    tracked = [track(clip) for clip in clips]
    seconds = time.perf_counter() - started
    good = []
    poor = []
    bad = defaultdict(list)
    for clip, masks in zip(clips, tracked, strict=True):
        for n, is_flagged in enumerate(flags(clip, masks)):
            (good if mean_iou(masks[:, n], clip.truth[:, n]) > 0.75 else poor).append(is_flagged)
        for kind, n, changed in corrupted(masks, rng):
            bad[kind].append(flags(clip, changed)[n])
    all_bad = list(itertools.chain(*bad.values()))
    return {
        "iou": mean_iou(np.concatenate(tracked), np.concatenate([clip.truth for clip in clips])),
        "seconds_per_frame": seconds / sum(map(len, tracked)),
        "good_tracks": len(good),
        "good_flagged": np.mean(good),
        "poor_flagged": f"{sum(poor)} of {len(poor)}",
        "corrupted_tracks": len(all_bad),
        "corrupted_flagged": np.mean(all_bad),
        "flagged_by_kind": {kind: f"{sum(flagged)} of {len(flagged)}" for kind, flagged in bad.items()},
    }


def long_episode(config: Config, clip: Clip, lengths: tuple[int, int]) -> dict[str, Any]:
    """Measures `objdream annotate` on long episodes, which are made by playing the clip forwards and backwards.

    The time and the memory cover the whole command except its imports.
    """
    results = {}
    for length in lengths:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            order = np.pad(np.arange(len(clip.frames)), (0, length), "reflect")[:length]
            values = np.arange(length, dtype=np.float32)[:, None]
            demonstration = Demonstration("move it", [{"front": clip.frames[t]} for t in order], values, values + 1)
            robot = Robot("bench", 10, ["front"], clip.frames.shape[1:3], ["x"], ["x"])
            record(folder / "data", robot, [demonstration])
            boxes = [{"phrase": f"thing {n}", "box": box} for n, box in enumerate(clip.boxes)]
            (folder / "boxes.json").write_text(json.dumps({"episodes": {0: boxes}}))
            (folder / "config.json").write_text(config.model_dump_json())
            options = [f"--{name}={folder / name}.json" for name in ("boxes", "config")]
            done = run_with_peak_memory(
                "-m", "objdream.core", "annotate", folder / "data", *options, "--run", folder / "run", "--json"
            )
            results[length] = {"seconds_per_frame": done["seconds"] / length, "peak_memory_mb": done["peak_memory_mb"]}
    short, long = results.values()
    ratios = {"memory_ratio": "peak_memory_mb", "time_per_frame_ratio": "seconds_per_frame"}
    return results | {name: long[key] / short[key] for name, key in ratios.items()}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), default=SAMPLES / "libero_scripted_v21")
@click.option(
    "--episode",
    "compared",
    type=int,
    multiple=True,
    help="An episode for the `stock` comparison. May be repeated.  [default: the first and the last]",
)
@click.option("--preset", type=click.Choice(PRESETS), default="tiny", show_default=True)
@click.option("--precision", type=click.Choice(["auto", "float32", "bfloat16"]), default="auto", show_default=True)
@click.option(
    "--only",
    type=click.Choice(["stock", "all", "long"]),
    multiple=True,
    help="Run only this measurement. May be repeated.",
)
@json_option
def main(
    data: Path, compared: tuple[int, ...], preset: str, precision: str, only: tuple[str, ...], as_json: bool
) -> None:
    config = override(preset_config(preset), {"precision": precision})
    dataset = open_dataset(data)
    clips = {}
    for episode in dataset:
        truth = np.load(data / f"truth/episode_{episode.index:06d}.npz")["masks"]
        clips[episode.index] = Clip(episode.frames(dataset.external_camera()), truth)
    result = {"hardware": hardware(pick_device(config)), "precision": str(pick_dtype(config)).removeprefix("torch.")}
    if not only or "stock" in only:
        result |= compare_with_stock(config, [clips[index] for index in compared or (min(clips), max(clips))])
    if not only or "all" in only:
        result["all"] = every_frame(config, list(clips.values()))
    if not only or "long" in only:
        result["long"] = long_episode(config, clips[min(clips)], (300, 3000))
    show(result, as_json)


if __name__ == "__main__":
    main()
