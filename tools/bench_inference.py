"""Times a policy call beside the literal reference, with the same random weights and precision, in one run.

A call goes from uint8 frames in host memory to actions in host memory, in the middle of an episode.
"""

import copy
import gc
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from machine import hardware, json_option, peak_gpu_gb, show
from objdream.core import ObjDreamError
from objdream.core.cli import PRESETS
from objdream.core.config.overrides import override
from objdream.core.config.schema import Config
from objdream.vla import Policy
from objdream.vla.storage.calibration_samples import CalibrationSample
from random_models import INSTRUCTION, PHRASES, random_config, random_parts
from reference import ReferencePolicy

CPU_PATHS, GPU_PATHS = ("reference_compiled", "tuned_compiled", "int8"), ("reference_compiled", "fp8")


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


def sharing_weights(*modules: Any) -> tuple[Any, ...]:
    """Copies that can be compiled or quantised on their own."""
    return copy.deepcopy(modules, {id(each): each for module in modules for each in module.parameters()})


def arithmetic(policy: Policy) -> dict[str, float]:
    """A call's operations, and the time that they would take at the rate of one large matrix product."""
    rollout, call = policy.start(INSTRUCTION, PHRASES), random_call(policy, np.random.default_rng(0))
    rollout.act(**call)
    with FlopCounterMode(display=False) as counter:
        rollout.act(**call)
    side = 8192 if policy.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=policy.dtype, device=policy.device)
    rate = 2 * side**3 / min(timeit.repeat(lambda: (matrix @ matrix.T)[0, 0].item(), number=1, repeat=8))
    return {
        "gflop": counter.get_total_flops() / 1e9,
        "matrix_gflop_per_s": rate / 1e9,
        "floor_ms": 1e3 * counter.get_total_flops() / rate,
    }


def benchmark(config: Config, calls: int, paths: Sequence[str], views: int = 2, horizon: int = 8) -> dict[str, Any]:
    gc.collect()
    spec, model, perception, vlm = random_parts(config, views, horizon)
    eager, rng = Policy(config, spec, model, perception), np.random.default_rng(1)
    observations = [
        CalibrationSample(INSTRUCTION, call["images"], call["state"])
        for call in (random_call(eager, rng) for _ in range(2))
    ]

    def tuned(**settings: Any) -> Policy:
        policy = Policy(override(config, settings), spec, *sharing_weights(model, perception))
        policy.speed_up(observations)
        return policy

    def reference(compiled: bool) -> ReferencePolicy:
        *own, stock = sharing_weights(model, perception, vlm)
        made = ReferencePolicy(Policy(config, spec, *own), stock)
        if compiled:
            made.compile()
        made.start(INSTRUCTION, PHRASES)
        return made

    peak_gpu_gb()
    policy = tuned()
    memory, acts = peak_gpu_gb(), {"reference": reference(False).act, "tuned": policy.start(INSTRUCTION, PHRASES).act}
    acts["first_call"] = lambda **call: policy.start(INSTRUCTION, PHRASES).act(**call)
    refused = {}
    for name in paths:
        settings = {"compile": True} if name == "tuned_compiled" else {"precision": name}
        try:
            made = reference(True) if name == "reference_compiled" else tuned(**settings).start(INSTRUCTION, PHRASES)
            acts[name] = made.act
        except ObjDreamError as error:
            refused[name] = str(error)
    timed = compare(eager, acts, calls)
    del timed["first_call"]["difference"]  # it has no history, so it should differ
    for each in timed.values():
        each["speedup"] = timed["reference"]["median_ms"] / each["median_ms"]
    counted, median = arithmetic(eager), timed["tuned"]["median_ms"]
    return {
        "preset": config.preset,
        "hardware": hardware(policy.device),
        "precision": str(policy.dtype).removeprefix("torch."),
        "parameters": sum(each.numel() for module in (model, perception.step) for each in module.parameters()),
        "calls": calls,
        **timed,
        **refused,
        **counted,
        "share_of_matrix_rate": counted["floor_ms"] / median,
        "peak_gpu_gb": memory,
        "speedup": timed["tuned"]["speedup"],
        "speedup_over_compiled": timed["reference_compiled"]["median_ms"] / median
        if "reference_compiled" in timed
        else None,
    }


@click.command(help=__doc__)
@click.option("--preset", type=click.Choice(PRESETS), default="tiny", show_default=True)
@click.option("--precision", type=click.Choice(["auto", "float32", "bfloat16"]), default="auto", show_default=True)
@click.option(
    "--calls", type=click.IntRange(1), help="Calls to time.  [default: 100; on a CPU 20 for small, 3 for paper]"
)
@click.option("--views", type=click.IntRange(1), default=2, show_default=True)
@click.option("--horizon", type=click.IntRange(1), default=8, show_default=True)
@click.option(
    "--path",
    "paths",
    type=click.Choice([*CPU_PATHS, "fp8", "none"]),
    multiple=True,
    help="Beside the eager reference and the default.  [default: all that run]",
)
@json_option
def main(
    preset: str, precision: str, calls: int | None, views: int, horizon: int, paths: tuple[str, ...], as_json: bool
) -> None:
    if preset == "paper" and precision == "auto":
        precision = "bfloat16"  # in float32 its weights alone take 20 GB
    on_gpu = torch.cuda.is_available()
    calls = calls or (100 if on_gpu else {"tiny": 100, "small": 20, "paper": 3}[preset])
    chosen = [name for name in paths or (GPU_PATHS if on_gpu else CPU_PATHS) if name != "none"]
    with tempfile.TemporaryDirectory() as folder:
        show(
            benchmark(random_config(preset, Path(folder), {"precision": precision}), calls, chosen, views, horizon),
            as_json,
        )


if __name__ == "__main__":
    main()
