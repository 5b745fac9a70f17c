"""Times every command and the Python API, on a small dataset and on one ten times as large.

The datasets are new tabletop demonstrations. A command's time includes starting Python, as it does for a user.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PROGRAM = Path(sys.executable).with_name("objdream")


def timed(*words: object) -> dict[str, float]:
    """Runs `objdream WORDS...`, and returns its duration and peak memory."""
    started = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([PROGRAM, *map(str, words)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise click.ClickException(log.read().decode())
    return {"seconds": round(time.perf_counter() - started, 2), "peak_mb": usage.ru_maxrss // 1024}


def time_commands(folder: Path, scale: int, seed: int) -> dict[str, dict[str, float]]:
    """Times every command in turn, on a new dataset of `5 * scale` episodes in `folder`."""
    dataset = folder / "dataset"
    run = ["--run", folder / "run"]
    tracked = f"annotate.tracked_episodes={scale}"
    lines = {
        "--help": ["--help"],
        "collect": ["collect", "tabletop", dataset, "--episodes", 5 * scale, "--seed", seed],
        "inspect": ["inspect", dataset],
        "annotate": ["annotate", dataset, "--boxes", dataset / "boxes.json", "--preset=tiny", "--set", tracked, *run],
        "annotate again": ["annotate", *run],
        "train": ["train", "--steps", 10 * scale, *run],
        "train again": ["train", *run],
        "replay": ["replay", folder / "run", "--episodes", 2 * scale, *run],
        "export": ["export", *run],
        "save": ["save", folder / "saved", *run],
        "eval": ["eval", "tabletop", "--episodes", 2 * scale, "--seed", seed, "--control=blank-images", *run],
    }
    # An untrained policy never succeeds, so every evaluation episode runs to its step limit.
    return {name: timed(*words) for name, words in lines.items()}


def time_api(folder: Path) -> dict[str, dict[str, float]]:
    """Times the Python API on the dataset and the run that `time_commands` left in `folder`."""
    from objdream.client import Client
    from objdream.core import load_annotations, open_dataset
    from objdream.vla import Policy

    times = {}

    def measure(name: str, call: Callable[[], Any], repeats: int = 1) -> Any:
        started = time.perf_counter()
        results = [call() for _ in range(repeats)]
        times[name] = {"seconds": round((time.perf_counter() - started) / repeats, 3)}
        return results[-1]

    dataset = measure("open_dataset", lambda: open_dataset(folder / "dataset"))
    measure("every frame", lambda: [len(episode.frames(camera)) for episode in dataset for camera in episode.cameras])
    measure("every mask", lambda: [annotation.masks.any() for annotation in load_annotations(folder / "run").values()])
    policy = measure("Policy.load", lambda: Policy.load(folder / "run"))
    episode = dataset[0]
    observation = {camera: episode.frame(camera, 0) for camera in policy.cameras}, episode.states[0]
    rollout = measure("start", lambda: policy.start(episode.instruction))
    measure("act", lambda: rollout.act(*observation), 50)
    with measure("serve, until it answers", lambda: Client.launch(folder / "run", program=str(PROGRAM))) as client:
        remote = client.start(episode.instruction)
        measure("act through the server", lambda: remote.act(*observation), 50)
    return times


@click.command(help=__doc__)
@click.option("--seed", type=int, default=9, show_default=True)
def main(seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {scale: Path(scratch, str(scale)) for scale in (1, 10)}
        results = {scale: time_commands(folder, scale, seed) for scale, folder in folders.items()}
        for scale, folder in folders.items():  # last, because a child process inherits its parent's peak memory
            results[scale] |= time_api(folder)
    import torch

    from machine import hardware

    print(json.dumps({"hardware": hardware(torch.device("cpu")), "small": results[1], "large": results[10]}, indent=1))


if __name__ == "__main__":
    main()
