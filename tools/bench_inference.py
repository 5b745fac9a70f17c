"""Times a policy call and the literal reference implementation, with the same random weights and precision.

Each timed call goes from uint8 frames in host memory to actions in host memory, in the middle of an episode.
"""

import copy
import gc
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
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

# A "path" is one way to run the call. These are timed in addition to the eager reference and the default, "tuned".
CPU_PATHS = ("reference_compiled", "tuned_compiled", "int8")
REWORDED = "please deposit the black bowl onto the dish"
GPU_PATHS = ("reference_compiled", "fp8")


def random_call(policy: Policy, rng: np.random.Generator) -> dict[str, Any]:
    """Returns random keyword arguments for `Rollout.act`."""
    spec = policy.spec
    return {
        "images": {
            name: rng.integers(rng.integers(1, 256, 3), size=(*size, 3)).astype(np.uint8)
            for name, size in spec.cameras.items()
        },
        "state": rng.uniform(-1, 1, len(spec.states)),
        # The noise is always the same, so that actions differ only through what the policy sees.
        "noise": np.random.default_rng(0).standard_normal((spec.horizon, len(spec.actions))),
    }


def compare(policy: Policy, paths: dict[str, Callable[..., np.ndarray]], calls: int) -> dict[str, dict[str, float]]:
    """Returns each path's latency, and how much its actions differ from the first path's.

    The paths take turns on the same inputs, so that a change in the machine's speed affects all of them equally.
    """
    rng = np.random.default_rng(0)
    warmup = policy.config.encoder.window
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
            "median_ms": float(np.median(durations[warmup:])),
            "p99_ms": float(np.quantile(durations[warmup:], 0.99)),
            # This is relative to the spread of the first path's actions. A path that ignores its inputs gets 1 or more.
            "difference": float(np.linalg.norm(actions[name] - first) / np.linalg.norm(first - first.mean(0))),
        }
        for name, durations in times.items()
    }


def uncached_first_call(policy: Policy, instruction: str, **call: Any) -> np.ndarray:
    """Starts an episode, without giving its phrases, as if the policy had not met the instruction since loading."""
    policy.instructions.prefill.cache_clear()
    policy.instructions.embed_phrases.cache_clear()
    return policy.start(instruction).act(**call)


def sharing_weights(*modules: Any) -> tuple[Any, ...]:
    """Returns copies of the modules that share their weights, but can be compiled or quantised separately."""
    return copy.deepcopy(modules, {id(weight): weight for module in modules for weight in module.parameters()})


def arithmetic(policy: Policy) -> dict[str, float]:
    """Counts a call's floating-point operations, and their time at the rate of one large matrix product."""
    rollout = policy.start(INSTRUCTION, PHRASES)
    call = random_call(policy, np.random.default_rng(0))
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
    """Times the reference, the default path and the other `paths`, and returns the report."""
    gc.collect()
    spec, model, perception, vlm = random_parts(config, views, horizon)
    eager = Policy(config, spec, model, perception)
    rng = np.random.default_rng(1)
    observations = [
        CalibrationSample(INSTRUCTION, call["images"], call["state"])
        for call in (random_call(eager, rng) for _ in range(2))
    ]

    def tuned(**settings: Any) -> Policy:
        policy = Policy(override(config, settings), spec, *sharing_weights(model, perception))
        policy.speed_up(observations)
        return policy

    def reference(compiled: bool) -> ReferencePolicy:
        *modules, stock_vlm = sharing_weights(model, perception, vlm)
        made = ReferencePolicy(Policy(config, spec, *modules), stock_vlm)
        if compiled:
            made.compile()
        made.start(INSTRUCTION, PHRASES)
        return made

    peak_gpu_gb()
    policy = tuned()
    memory = peak_gpu_gb()
    acts = {"reference": reference(False).act, "tuned": policy.start(INSTRUCTION, PHRASES).act}
    acts["first_call"] = lambda **call: policy.start(INSTRUCTION, PHRASES).act(**call)
    # The known instruction goes last, so that the other paths find it cached.
    for name, instruction in ("new_reworded", REWORDED), ("new_known", INSTRUCTION):
        acts[name] = partial(uncached_first_call, policy, instruction)
    refused = {}
    for name in paths:
        settings = {"compile": True} if name == "tuned_compiled" else {"precision": name}
        try:
            made = reference(True) if name == "reference_compiled" else tuned(**settings).start(INSTRUCTION, PHRASES)
            acts[name] = made.act
        except ObjDreamError as error:
            refused[name] = str(error)
    timed = compare(eager, acts, calls)
    for name in "first_call", "new_known", "new_reworded":
        del timed[name]["difference"]  # a first call has no history, so its actions should differ
    for timing in timed.values():
        timing["speedup"] = timed["reference"]["median_ms"] / timing["median_ms"]
    counted = arithmetic(eager)
    median = timed["tuned"]["median_ms"]
    return {
        "preset": config.preset,
        "hardware": hardware(policy.device),
        "precision": str(policy.dtype).removeprefix("torch."),
        "parameters": sum(weight.numel() for module in (model, perception.step) for weight in module.parameters()),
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
    "--calls",
    type=click.IntRange(1),
    help="How many calls to time.  [default: 100; on a CPU 20 for small, 3 for paper]",
)
@click.option("--views", type=click.IntRange(1), default=2, show_default=True, help="The number of cameras.")
@click.option("--horizon", type=click.IntRange(1), default=8, show_default=True, help="Actions in a chunk.")
@click.option(
    "--path",
    "paths",
    type=click.Choice([*CPU_PATHS, "fp8", "none"]),
    multiple=True,
    help="A path to time in addition to the eager reference and the default.  [default: all that run here]",
)
@json_option
def main(
    preset: str, precision: str, calls: int | None, views: int, horizon: int, paths: tuple[str, ...], as_json: bool
) -> None:
    if preset == "paper" and precision == "auto":
        precision = "bfloat16"  # in float32 this preset's weights alone take 20 GB
    on_gpu = torch.cuda.is_available()
    calls = calls or (100 if on_gpu else {"tiny": 100, "small": 20, "paper": 3}[preset])
    chosen = [name for name in paths or (GPU_PATHS if on_gpu else CPU_PATHS) if name != "none"]
    with tempfile.TemporaryDirectory() as folder:
        config = random_config(preset, Path(folder), {"precision": precision})
        show(benchmark(config, calls, chosen, views, horizon), as_json)


if __name__ == "__main__":
    main()
