"""What the benchmarks share: the machine's name, and measuring another process."""

import json
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import torch

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "data"  # recordings that are kept outside the project

# A child's peak memory starts from its parent's, so a small process stands between them.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

json_option = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"


def peak_gpu_gb() -> float | None:
    """What torch has held of a GPU's memory since this was last asked."""
    if not torch.cuda.is_available():
        return None
    peak = torch.cuda.max_memory_reserved() / 1e9
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def show(result: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(result, indent=None if as_json else 2, default=str))


def measured(*words: object) -> dict[str, Any]:
    """The JSON that a Python program prints, with its `peak_memory_mb`."""
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, words)], stdout=subprocess.PIPE, check=True)
    *_, output, peak_kb = done.stdout.splitlines()
    return json.loads(output) | {"peak_memory_mb": int(peak_kb) / 1024}
