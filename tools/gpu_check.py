"""Every check and timing that needs a GPU, on true-size random weights: no downloads, and under ten minutes.

Prints one JSON object, and exits with 1 if a check failed. It runs from a checkout, installed or not.
"""

import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path += map(str, Path(__file__).resolve().parents[1].glob("packages/*/src"))

import click
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from bench_inference import benchmark, compare, random_call
from machine import hardware
from objdream.annotate.pipeline import annotate_run
from objdream.annotate.prompts import Prompt
from objdream.annotate.tracker import Tracker
from objdream.core.cli import PRESETS
from objdream.core.config import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.nn.device import autocast, pick_device
from objdream.core.nn.loop import train_stage
from objdream.core.nn.replay import CudaGraph
from objdream.core.run import Run
from objdream.core.settings import override
from objdream.encoder.training import EncoderStage
from objdream.vla import Policy
from objdream.vla.expert import Flow
from objdream.vla.training import ExpertStage, JointStage
from random_models import INSTRUCTION, PHRASES, random_batch, random_config, random_parts

MAX_DIFFERENCE = 0.5  # of two bfloat16 computations, as `compare` measures it
PAPER_GRADIENT_BYTES = 70e9  # float32 weights, gradients and activations
BOXES = [(20, 30, 80, 90), (100, 40, 170, 100), (40, 150, 110, 220), (150, 140, 230, 230)]


class Skipped(Exception):
    pass


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def peak_memory_gb() -> float | None:
    return torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else None


def inference(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """The tuned path beside the reference, then replayed as CUDA graphs."""
    result, policy = benchmark(config, calls)
    require(result["tuned"]["difference"] < MAX_DIFFERENCE, f"tuned and reference differ: {result}")
    result["peak_memory_gb"] = peak_memory_gb()
    if policy.device.type == "cuda":
        graphed = Policy(config, policy.spec, policy.model, policy.perception)
        parts = graphed.encode, graphed.contextualise, graphed.denoise
        graphed.encode, graphed.contextualise, graphed.denoise = (CudaGraph(each, policy.device) for each in parts)
        paths = {"eager": policy, "graphs": graphed}
        timed = compare(policy, {name: each.start(INSTRUCTION, PHRASES).act for name, each in paths.items()}, calls)
        require(timed["graphs"]["difference"] < MAX_DIFFERENCE, f"CUDA graphs change the actions: {timed}")
        result["cuda_graphs"] = timed["graphs"]
    return result


def gradients(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Stage 2's forward and backward pass, without the optimiser, whose state would not fit beside them."""
    if config.preset == "paper" and torch.cuda.is_available() and torch.cuda.mem_get_info()[1] < PAPER_GRADIENT_BYTES:
        config = random_config("small", folder / "small")
    spec, model, _, _ = random_parts(override(config, {"precision": "float32"}))
    model.to(device := pick_device(config))
    size, seconds = config.stage2.batch_size // 2, []
    batch = tree_map_only(torch.Tensor, lambda each: each.to(device), random_batch(config, spec, size))
    for _ in range(4):
        started = time.perf_counter()
        model.zero_grad()
        with autocast(config):
            losses = model(batch, Flow.draw(batch.actions, config.stage2.noise_draws, 0.25))
        sum(losses.values()).backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()
        seconds.append(time.perf_counter() - started)
        require(np.isfinite(norm), "the gradient is not finite")
    return {
        "preset": config.preset,
        "batch_size": size,
        "samples_per_second": size / min(seconds),
        "peak_memory_gb": peak_memory_gb(),
    }


@dataclass(frozen=True)
class _Pictures:
    length: int
    path: Path = Path(__file__)

    def check(self) -> None:
        """Nothing can be missing."""

    def read(self, start: int) -> Iterator[np.ndarray]:
        for t in range(start, self.length):
            frame = np.full((256, 256, 3), 40 + 37 * t % 180, np.uint8)
            for n, (x0, y0, x1, y1) in enumerate(BOXES):
                frame[y0:y1, x0 + t % 16 : x1 + t % 16] = np.roll([250, 60 * n, 0], n)
            yield frame


def tracking(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """As many episodes at once as `annotate` runs. Every object moves in every frame, so none is spared a look."""
    tracker, prompts = Tracker(config), [[Prompt(phrase="box", box=box)] for box in BOXES]
    # Random weights find nothing, so these are told that the object is there, and fills most of its window.
    decoder, look, looks = tracker.model.model.mask_decoder, tracker.look.function, []
    side = config.annotate.tracker_size // 4
    square = torch.nn.functional.pad(torch.ones(3, side // 2, side // 2), [side // 4] * 4, value=-1).to(tracker.device)
    decoder.register_forward_hook(
        lambda _, __, out: (out[0] * 0 + square[: out[0].shape[2]], *out[1:3], out[3] * 0 + 1)
    )
    tracker.look.function = lambda batch: looks.append(len(batch)) or look(batch)

    def episode(length: int) -> int:
        return sum(bool(masks.any()) for masks in tracker.track(_Pictures(length).read(0), prompts))

    episode(3)  # compiles
    looks.clear()
    started = time.perf_counter()
    with ThreadPoolExecutor(tracker.episodes_at_once) as pool:
        frames = sum(pool.map(episode, [2 * calls] * tracker.episodes_at_once))
    seconds = time.perf_counter() - started
    require(frames == 2 * calls * tracker.episodes_at_once, "some frames have no masks")
    return {
        "objects": len(BOXES),
        "frames_per_second": frames / seconds,
        "looks_per_frame": sum(looks) / frames,
        "looks_per_batch": np.mean(looks),
    }


class _DrawnRun(Run):
    """Its dataset is drawn in memory, so that no video library is needed."""

    def open_dataset(self) -> Dataset:
        values = np.random.default_rng(0).standard_normal((2, 2, 6, 7)).astype(np.float32)
        episodes = [Episode(n, INSTRUCTION, *each, {"front": _Pictures(6)}) for n, each in enumerate(values)]
        return Dataset(self.folder, "drawn", 10, episodes)


def pipeline(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Annotation, the three stages, resuming and a rollout, at no more than the `small` preset's size."""
    if config.preset == "paper":
        config = random_config("small", folder / "small")
    run = _DrawnRun(folder / "run", config)
    names = {PHRASES[0]: "object", PHRASES[1]: "object", "robot gripper": "robot"}
    objects = [{"phrase": name, "role": names[name], "box": box} for name, box in zip(names, BOXES, strict=False)]
    (folder / "boxes.json").write_text(json.dumps({"episodes": {0: objects}}))
    annotate_run(run, folder / "boxes.json")
    result = {"preset": config.preset}
    for stage in (EncoderStage, JointStage, ExpertStage):
        for steps in (1, calls):
            summary = train_stage(stage(run.with_settings({f"stage{stage.number}.steps": steps})))
        result[f"stage{stage.number}_steps_per_second"] = summary["steps"] / summary["seconds"]
    policy = Policy.from_run(run)
    actions = policy.start(INSTRUCTION).act(**random_call(policy, np.random.default_rng(0)))
    require(actions.shape == (policy.horizon, 7), f"the actions have shape {actions.shape}")
    return result


def tensorrt(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Builds engines for the policy that `pipeline` trained, loads them, and compares them with PyTorch."""
    from objdream.deploy.trt_format import can_run, choose_library

    if not (
        torch.cuda.is_available() and find_spec(library := choose_library()) and can_run(library, pick_device(config))
    ):
        raise Skipped("needs a GPU with `tensorrt`, or an RTX 4090 with `tensorrt-rtx`")
    from objdream.deploy.backends import load_trt
    from objdream.deploy.exporting import export_trt

    run = Run.open(folder / "run")
    errors = export_trt(run)["error"]
    policies = {"torch": Policy.from_run(run), "trt": Policy.from_run(run)}
    load_trt(run, policies["trt"])
    paths = {name: policy.start(INSTRUCTION).act for name, policy in policies.items()}
    return {"error": errors, **compare(policies["torch"], paths, calls)}


CHECKS = {check.__name__: check for check in (inference, gradients, tracking, pipeline, tensorrt)}


@click.command(help=__doc__)
@click.option("--preset", type=click.Choice(PRESETS), default="paper", show_default=True)
@click.option("--calls", type=click.IntRange(2), default=30, show_default=True, help="Repeats of each timing.")
@click.option("--only", type=click.Choice(list(CHECKS)), multiple=True, help="Run just these checks.")
@click.option("--cpu", is_flag=True, help="Go ahead without a GPU, to try this script.")
def main(preset: str, calls: int, only: tuple[str, ...], cpu: bool) -> None:
    if not (cpu or torch.cuda.is_available()):
        raise click.ClickException("torch sees no GPU. To try this script without one, add --cpu --preset tiny")
    with tempfile.TemporaryDirectory() as scratch:
        config = random_config(preset, Path(scratch), {"device": "cpu" if cpu else "cuda"})
        report: dict[str, Any] = {"hardware": hardware(pick_device(config)), "torch": torch.__version__}
        for name in only or CHECKS:
            started = time.monotonic()
            try:
                report[name] = {"status": "passed", **CHECKS[name](config, Path(scratch), calls)}
            except Skipped as reason:
                report[name] = {"status": "skipped", "reason": str(reason)}
            except Exception as error:  # one failure must not hide the other checks' results
                traceback.print_exc()
                report[name] = {"status": "failed", "reason": repr(error)}
            report[name]["seconds"] = time.monotonic() - started
            click.echo(f"{name}: {report[name]}", err=True)
            gc.collect()
            if not cpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
    print(json.dumps(report, indent=2))
    sys.exit(any(report[name]["status"] == "failed" for name in only or CHECKS))


if __name__ == "__main__":
    main()
