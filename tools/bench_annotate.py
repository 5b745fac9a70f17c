"""Measures annotation on a dataset with true masks: `truth/episode_000000.npz` holds `masks` [T, N, H, W].

\b
stock: speed and IoU beside transformers' SAM2 video inference, from first-frame boxes, on every third frame
all:   IoU on every frame of every episode, and what the quality score makes of those tracks and of corrupted ones
long:  time and peak memory of `objdream annotate` on episodes of 300 and 3,000 frames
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
from machine import SAMPLES, hardware, json_option, measured, show
from objdream.annotate.prompts import Prompt
from objdream.annotate.quality import assess, score_tracks
from objdream.annotate.tracker import Tracker
from objdream.core import open_dataset
from objdream.core.cli import PRESETS
from objdream.core.config.overrides import override, preset_config
from objdream.core.config.schema import Config
from objdream.core.data.masks import BOX, mask_geometry
from objdream.core.data.phrases import Phrase
from objdream.core.models.pretrained import load_model, load_model_config
from objdream.core.runtime.device import pick_device, pick_dtype
from objdream.core.storage.annotation_status import FLAG_SCORE
from objdream.core.storage.annotations import Annotation
from objdream.sim.recorder import Demonstration, Robot, record


class Clip(NamedTuple):
    frames: np.ndarray
    truth: np.ndarray

    @property
    def boxes(self) -> list[list[float]]:
        return (mask_geometry(self.truth[0])[:, BOX] * np.tile(self.frames.shape[2:0:-1], 2)).round().tolist()


def ours(config: Config) -> Callable[[Clip], np.ndarray]:
    tracker = Tracker(config)
    return lambda clip: np.stack(
        list(tracker.track(clip.frames, [[Prompt(phrase="it", box=box)] for box in clip.boxes]))
    )


def stock(config: Config) -> Callable[[Clip], np.ndarray]:
    """As transformers' own example does it, with the same weights and precision."""
    device, dtype = pick_device(config), pick_dtype(config)
    model = load_model(Sam2VideoModel, config.annotate.tracker, dtype=dtype).to(device)
    processor = load_model_config(Sam2VideoProcessor, config.annotate.tracker)

    @torch.inference_mode()
    def track(clip: Clip) -> np.ndarray:
        session = processor.init_video_session(video=list(clip.frames), inference_device=device, dtype=dtype)
        processor.add_inputs_to_inference_session(session, 0, list(range(len(clip.boxes))), input_boxes=[clip.boxes])
        logits = (each.pred_masks for each in model.propagate_in_video_iterator(session, start_frame_idx=0))
        return np.stack(
            [processor.post_process_masks([each], [clip.frames.shape[1:3]])[0][:, 0].cpu() for each in logits]
        )

    return track


def beside_stock(config: Config, clips: list[Clip]) -> dict[str, Any]:
    clips, result = [Clip(clip.frames[::3], clip.truth[::3]) for clip in clips], {}
    truth = np.concatenate([clip.truth for clip in clips])
    for name, track in {"ours": ours(config), "stock": stock(config)}.items():
        track(Clip(clips[0].frames[:2], clips[0].truth[:2]))  # warms up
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


def flags(frames: np.ndarray, masks: np.ndarray) -> list[bool]:
    phrases = [Phrase(text=str(n)) for n in range(masks.shape[1])]
    annotation = Annotation.from_masks(phrases, "", masks.shape[2:], np.ones(masks.shape[:2], bool), masks)
    tracks = score_tracks({0: assess(annotation, frames, [[0]] * len(phrases))})[0]
    return [track.score < FLAG_SCORE for track in tracks]


def every_frame(config: Config, clips: list[Clip]) -> dict[str, Any]:
    track, rng, started = ours(config), np.random.default_rng(0), time.perf_counter()
    tracked = [track(clip) for clip in clips]
    seconds, good, bad = time.perf_counter() - started, [], defaultdict(list)
    for clip, masks in zip(clips, tracked, strict=True):
        good += [
            flag for n, flag in enumerate(flags(clip.frames, masks)) if mean_iou(masks[:, n], clip.truth[:, n]) > 0.75
        ]
        for kind, n, changed in corrupted(masks, rng):
            bad[kind].append(flags(clip.frames, changed)[n])
    every = list(itertools.chain(*bad.values()))
    return {
        "iou": mean_iou(np.concatenate(tracked), np.concatenate([clip.truth for clip in clips])),
        "seconds_per_frame": seconds / sum(map(len, tracked)),
        "good_tracks": len(good),
        "good_flagged": np.mean(good),
        "corrupted_tracks": len(every),
        "corrupted_flagged": np.mean(every),
        "flagged_by_kind": {kind: f"{sum(each)} of {len(each)}" for kind, each in bad.items()},
    }


def long_episode(config: Config, clip: Clip, lengths: tuple[int, int]) -> dict[str, Any]:
    """The clip played forwards and backwards. Both figures cover the whole command but for its imports."""
    results = {}
    for length in lengths:
        with tempfile.TemporaryDirectory() as scratch:
            folder, order = Path(scratch), np.pad(np.arange(len(clip.frames)), (0, length), "reflect")[:length]
            values = np.arange(length, dtype=np.float32)[:, None]
            demonstration = Demonstration("move it", [{"front": clip.frames[t]} for t in order], values, values + 1)
            record(
                folder / "data", Robot("bench", 10, ["front"], clip.frames.shape[1:3], ["x"], ["x"]), [demonstration]
            )
            boxes = [{"phrase": f"thing {n}", "box": box} for n, box in enumerate(clip.boxes)]
            (folder / "boxes.json").write_text(json.dumps({"episodes": {0: boxes}}))
            (folder / "config.json").write_text(config.model_dump_json())
            words = [f"--{name}={folder / name}.json" for name in ("boxes", "config")]
            done = measured(
                "-m", "objdream.core", "annotate", folder / "data", *words, "--run", folder / "run", "--json"
            )
            results[length] = {"seconds_per_frame": done["seconds"] / length, "peak_memory_mb": done["peak_memory_mb"]}
    short, long = results.values()
    ratios = {"memory_ratio": "peak_memory_mb", "time_per_frame_ratio": "seconds_per_frame"}
    return results | {name: long[key] / short[key] for name, key in ratios.items()}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), default=SAMPLES / "libero_scripted_v21")
@click.option("--episode", "compared", type=int, multiple=True, help="Compare on these.  [default: the first and last]")
@click.option("--preset", type=click.Choice(PRESETS), default="tiny", show_default=True)
@click.option("--precision", type=click.Choice(["auto", "float32", "bfloat16"]), default="auto", show_default=True)
@click.option("--only", type=click.Choice(["stock", "all", "long"]), multiple=True, help="Measure just these.")
@json_option
def main(
    data: Path, compared: tuple[int, ...], preset: str, precision: str, only: tuple[str, ...], as_json: bool
) -> None:
    config, dataset = override(preset_config(preset), {"precision": precision}), open_dataset(data)
    clips = {
        each.index: Clip(
            each.frames(dataset.external_camera()), np.load(data / f"truth/episode_{each.index:06d}.npz")["masks"]
        )
        for each in dataset
    }
    result = {"hardware": hardware(pick_device(config)), "precision": str(pick_dtype(config)).removeprefix("torch.")}
    if not only or "stock" in only:
        result |= beside_stock(config, [clips[index] for index in compared or (min(clips), max(clips))])
    if not only or "all" in only:
        result["all"] = every_frame(config, list(clips.values()))
    if not only or "long" in only:
        result["long"] = long_episode(config, clips[min(clips)], (300, 3000))
    show(result, as_json)


if __name__ == "__main__":
    main()
