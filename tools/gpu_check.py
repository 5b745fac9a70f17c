"""Runs every check and timing that needs a GPU, on full-size models with random weights. Nothing is downloaded.

The script prints one JSON object, and exits with 1 if a check failed. It runs from a checkout. Training also needs the
packages' entry points, so install them, if need be with `--no-deps`.

Most checks compile code, which takes minutes the first time. Use `--only` to run a few.
"""

import gc
import itertools
import json
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path += map(str, Path(__file__).resolve().parents[1].glob("packages/*/src"))

import click
import numpy as np
import torch

import bench_train
from bench_inference import GPU_PATHS, benchmark, compare, random_call
from drawn_runs import BOXES, OBJECTS, Pictures, drawn_dataset, in_memory, train_briefly
from machine import hardware, peak_gpu_gb
from objdream.annotate.pipeline import annotate_run
from objdream.annotate.prompts import Prompt
from objdream.annotate.sources import SourceOptions
from objdream.annotate.tracker import Tracker
from objdream.core.cli import PRESETS
from objdream.core.config.overrides import override
from objdream.core.config.schema import Config
from objdream.core.runtime.device import pick_device
from objdream.core.storage.annotation_status import Quality, Review
from objdream.core.storage.run import Run
from objdream.vla import Policy
from random_models import INSTRUCTION, random_config

MAX_DIFFERENCE = 0.5  # the limit on `compare`'s difference between two bfloat16 computations
# The training settings for a GPU with 24 GB.
LORA = {"stage2": {"lora_rank": 32, "checkpointing": True, "micro_batch": 4}, "training.optimiser_bits": 8}


class Skipped(Exception):
    """Raised by a check that cannot run on this machine."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def on_gpu(config: Config) -> bool:
    return pick_device(config).type == "cuda"


def inference(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Compares the default inference path and FP8 with the eager and the compiled reference."""
    paths = [name for name in GPU_PATHS if on_gpu(config) and (name != "fp8" or find_spec("torchao"))]
    result = benchmark(config, calls, paths)
    require(result["tuned"]["difference"] < MAX_DIFFERENCE, f"tuned and reference differ: {result}")
    return result


def shapes(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Checks the default inference path with other numbers of cameras, and with RoboTwin's horizon."""
    cases = {"1 view": (1, 8), "3 views": (3, 8), "horizon 50": (2, 50)}
    results = {name: benchmark(config, calls, (), *case)["tuned"] for name, case in cases.items()}
    agree = all(result["difference"] < MAX_DIFFERENCE for result in results.values())
    require(agree, f"tuned and reference differ: {results}")
    return results


def training(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Times stage 2 against the reference, which is trained as StarVLA trains.

    If AdamW's state does not fit in memory, both use an 8-bit state.
    """
    return bench_train.benchmark(
        override(config, {"stage2.lora_rank": 0}), folder / "training", 10, calls // 3 + 2, [2]
    )


def lora(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Times stage 2 with the settings for a GPU with 24 GB."""
    settings = LORA if on_gpu(config) else LORA | {"training.optimiser_bits": 32}
    return bench_train.benchmark(override(config, settings), folder / "lora", 10, calls // 3 + 2, [2], baseline=False)


def tracking(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Times the tracker on as many episodes at once as `annotate` uses.

    Every object moves in every frame, so the tracker can skip no work.
    """
    tracker = Tracker(config)
    prompts = [[Prompt(phrase="box", box=box)] for box in BOXES]
    # Random weights find nothing, so a hook makes the decoder report an object that fills most of its window.
    decoder = tracker.model.model.mask_decoder
    look = tracker.predict
    looks = []

    def found(_: object, __: object, outputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        masks, quality, tokens, presence = outputs[:4]
        off_centre = torch.linspace(-1, 1, masks.shape[-1], device=masks.device).abs()
        return masks * 0 + 0.5 - torch.maximum(off_centre, off_centre[:, None]), quality, tokens, presence * 0 + 1

    decoder.register_forward_hook(found)
    tracker.predict = lambda batch: looks.append(len(batch)) or look(batch)

    def episode(length: int) -> int:
        return sum(bool(masks.any()) for masks in tracker.track(Pictures(length).pick(range(length)), prompts))

    episode(3)  # the first run compiles the model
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


def pipeline(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Runs annotation, the three stages, resuming and a rollout, with the `small` preset at most."""
    if config.preset == "paper":
        config = random_config("small", folder / "small")
    run = in_memory(folder / "run", config, drawn_dataset(2, length=6))
    objects = [
        {"phrase": phrase.text, "role": phrase.role, "box": box} for phrase, box in zip(OBJECTS, BOXES, strict=False)
    ]
    (folder / "boxes.json").write_text(json.dumps({"episodes": {0: objects}}))
    annotate_run(run, SourceOptions(folder / "boxes.json"))
    # Random weights track nothing well, and training would ignore every mask.
    keys = [track.key for tracks in Quality.load(run.folder).episodes.values() for track in tracks]
    Review(accepted=keys).save(run.folder)
    for number, steps in itertools.product((1, 2, 3), (1, 3)):
        train_briefly(run, number, steps=steps)

    policy = Policy.from_run(run)
    eager = Policy.eager(run)
    rng = np.random.default_rng(0)
    differences = []
    batch = [policy.start(INSTRUCTION) for _ in range(3)]
    singles = [eager.start(INSTRUCTION) for _ in batch]
    for _ in range(3):
        requests = [random_call(policy, rng) for _ in batch]
        images, states, noise = zip(*(call.values() for call in requests), strict=True)
        expected = [rollout.act(**call) for rollout, call in zip(singles, requests, strict=True)]
        differences.append(float(np.abs(policy.act(batch, images, states, noise=noise) - expected).max()))
    require(max(differences) < 0.1, f"batched calls on the fast path differ from eager ones by {max(differences)}")
    return {"preset": config.preset, "largest_action_difference": max(differences)}


def onnx(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Exports the policy that `pipeline` trained, and runs it through ONNX Runtime, on the GPU if possible."""
    from objdream.deploy.export.backends import load_onnx
    from objdream.deploy.export.pipeline import export_onnx

    return _compare_with_torch(Run.open(folder / "run"), export_onnx, load_onnx, calls)


def _compare_with_torch(run: Run, export: Any, load: Any, calls: int) -> dict[str, Any]:
    errors = export(run)["error"]
    policies = {"torch": Policy.from_run(run), "exported": Policy.eager(run)}
    load(run, policies["exported"])
    policies["exported"].speed_up()
    paths = {name: policy.start(INSTRUCTION).act for name, policy in policies.items()}
    timed = compare(policies["torch"], paths, calls)
    return {"error": errors, **timed}


def tensorrt(config: Config, folder: Path, calls: int) -> dict[str, Any]:
    """Builds engines for the policy that `pipeline` trained, loads them, and compares them with PyTorch."""
    from objdream.deploy.export.trt_format import can_run, choose_library

    library = choose_library(pick_device(config))
    if not (torch.cuda.is_available() and find_spec(library) and can_run(library, pick_device(config))):
        raise Skipped("needs a GPU with `tensorrt`, or an RTX card with `tensorrt-rtx`")
    from objdream.deploy.export.backends import load_trt
    from objdream.deploy.export.pipeline import export_trt

    return _compare_with_torch(Run.open(folder / "run"), export_trt, load_trt, calls)


CHECKS = {check.__name__: check for check in (inference, shapes, training, lora, tracking, pipeline, onnx, tensorrt)}


@click.command(help=__doc__)
@click.option("--preset", type=click.Choice(PRESETS), default="paper", show_default=True)
@click.option("--calls", type=click.IntRange(2), default=30, show_default=True, help="Repetitions of each timing.")
@click.option("--only", type=click.Choice(list(CHECKS)), multiple=True, help="Run just these checks.")
@click.option("--cpu", is_flag=True, help="Run without a GPU, to try this script.")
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
            peak_gpu_gb()
    print(json.dumps(report, indent=2))
    sys.exit(any(report[name]["status"] == "failed" for name in only or CHECKS))


if __name__ == "__main__":
    main()
