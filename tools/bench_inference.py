"""Times a policy call beside the literal reference, with the same random weights and precision, in one run.

A call goes from uint8 frames in host memory to actions in host memory, in the middle of an episode.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from machine import hardware, json_option, show
from objdream.core.cli import PRESETS
from objdream.core.config import Config
from objdream.vla import Policy
from random_models import INSTRUCTION, PHRASES, random_config, random_parts
from reference import ReferencePolicy


def random_call(policy: Policy, rng: np.random.Generator) -> dict[str, Any]:
    spec = policy.spec
    return {
        "images": {
            name: rng.integers(rng.integers(1, 256, 3), size=(*size, 3)).astype(np.uint8)
            for name, size in spec.cameras.items()
        },
        "state": rng.uniform(-1, 1, len(spec.states)),
        # Always the same, so that actions differ only through what the policy sees.
        "noise": np.random.default_rng(0).standard_normal((spec.horizon, len(spec.actions))),
    }


def compare(policy: Policy, paths: dict[str, Callable[..., np.ndarray]], calls: int) -> dict[str, dict[str, float]]:
    """The paths take turns on the same inputs, so that a change in the machine's speed touches them alike."""
    rng, warmup = np.random.default_rng(0), policy.config.encoder.window
    times: dict[str, list[float]] = {name: [] for name in paths}
    actions: dict[str, list[np.ndarray]] = {name: [] for name in paths}
    for _ in range(warmup + calls):
        call = random_call(policy, rng)
        for name, act in paths.items():
            started = time.perf_counter()
            actions[name].append(act(**call))
            times[name].append(1000 * (time.perf_counter() - started))
    first = np.array(next(iter(actions.values())))
    return {
        name: {
            "median_ms": float(np.median(each[warmup:])),
            "p99_ms": float(np.quantile(each[warmup:], 0.99)),
            # From the first path's actions, against their spread: 1 or more for a path that ignores its inputs.
            "difference": float(np.linalg.norm(actions[name] - first) / np.linalg.norm(first - first.mean(0))),
        }
        for name, each in times.items()
    }


def benchmark(config: Config, calls: int, views: int = 2, horizon: int = 8) -> tuple[dict[str, Any], Policy]:
    spec, model, perception, vlm = random_parts(config, views, horizon)
    policy = Policy(config, spec, model, perception)
    reference = ReferencePolicy(policy, vlm)
    reference.start(INSTRUCTION, PHRASES)
    timed = compare(policy, {"reference": reference.act, "tuned": policy.start(INSTRUCTION, PHRASES).act}, calls)
    return {
        "preset": config.preset,
        "hardware": hardware(policy.device),
        "precision": str(policy.dtype).removeprefix("torch."),
        "parameters": sum(each.numel() for module in (model, perception.step) for each in module.parameters()),
        "calls": calls,
        **timed,
        "speedup": timed["reference"]["median_ms"] / timed["tuned"]["median_ms"],
    }, policy


@click.command(help=__doc__)
@click.option("--preset", type=click.Choice(PRESETS), default="tiny", show_default=True)
@click.option("--precision", type=click.Choice(["auto", "float32", "bfloat16"]), default="auto", show_default=True)
@click.option("--calls", type=click.IntRange(1), help="Calls to time.  [default: 100, 20 or 3, by preset]")
@click.option("--views", type=click.IntRange(1), default=2, show_default=True)
@click.option("--horizon", type=click.IntRange(1), default=8, show_default=True)
@json_option
def main(preset: str, precision: str, calls: int | None, views: int, horizon: int, as_json: bool) -> None:
    if preset == "paper" and precision == "auto":
        precision = "bfloat16"  # in float32 its weights alone take 20 GB
    with tempfile.TemporaryDirectory() as folder:
        config = random_config(preset, Path(folder), {"precision": precision})
        result, _ = benchmark(config, calls or {"tiny": 100, "small": 20, "paper": 3}[preset], views, horizon)
    show(result, as_json)


if __name__ == "__main__":
    main()
