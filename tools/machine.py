"""Helpers for the benchmark scripts: describing the hardware, printing results, and measuring peak memory."""

import json
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import torch

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "data"  # recordings that are kept outside the project

# A child process inherits its parent's peak memory, so the measured program is started from this small launcher.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

json_option = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")


def hardware(device: torch.device) -> str:
    """Returns the name of the GPU, or the name of the CPU with torch's number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"


def peak_gpu_gb() -> float | None:
    """Returns the peak GPU memory that torch has reserved since the last call, in GB, or None without a GPU."""
    if not torch.cuda.is_available():
        return None
    peak = torch.cuda.max_memory_reserved() / 1e9
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def show(result: dict[str, Any], as_json: bool) -> None:
    """Prints the result as JSON: on one line with `as_json`, and otherwise indented."""
    print(json.dumps(result, indent=None if as_json else 2, default=str))


def run_with_peak_memory(*words: object) -> dict[str, Any]:
    """Runs `python WORDS...`, and returns the JSON on its last line of output, with `peak_memory_mb` added."""
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, words)], stdout=subprocess.PIPE, check=True)
    *_, output, peak_kb = done.stdout.splitlines()
    return json.loads(output) | {"peak_memory_mb": int(peak_kb) / 1024}
