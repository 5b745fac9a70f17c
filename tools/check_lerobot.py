"""Drives a mock arm at 30 Hz with LeRobot's real rollout command and a briefly trained `tiny` policy.

PYTHON is the Python interpreter of the environment in which LeRobot is installed:

\b
  make .venv/lerobot/installed
  python tools/check_lerobot.py .venv/lerobot/bin/python
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

from drawn_runs import CAMERAS, Pictures, annotate_boxes, train_briefly
from machine import hardware, json_option, show
from objdream.core.storage.run import Run
from objdream.sim.recorder import Demonstration, Robot, record
from random_models import INSTRUCTION, random_config

FPS = 30
LENGTH = 60
JOINTS = [f"joint{n}.pos" for n in range(6)]
# This is a prime, so that two calls in a row rarely get the same frame. The policy would take that for a frozen camera.
DISTINCT_FRAMES = 17


def camera_frames() -> dict[str, np.ndarray]:
    """Returns uint8 [T, 480, 640, 3] for each camera. The frames keep changing, and the cameras look different."""
    drawn = [
        Image.fromarray(frame).resize((640, 480)) for frame in Pictures(DISTINCT_FRAMES).pick(range(DISTINCT_FRAMES))
    ]
    front = np.stack(drawn)
    return dict(zip(CAMERAS, (front, 255 - np.roll(front, 200, axis=2)), strict=True))


@click.command(help=__doc__)
@click.argument("python", type=click.Path(exists=True))
@click.option("--seconds", type=click.FloatRange(1), default=20, show_default=True)
@json_option
def main(python: str, seconds: float, as_json: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cameras = [f"observation.images.{name}" for name in CAMERAS]
        joints = (10 * np.arange(6) + 4 * np.sin(np.arange(LENGTH + 1)[:, None] / 5 + np.arange(6))).astype(np.float32)
        frames = camera_frames()
        np.savez(folder / "frames.npz", **frames)
        images = [
            {camera: frames[name][t % DISTINCT_FRAMES] for camera, name in zip(cameras, CAMERAS, strict=True)}
            for t in range(LENGTH)
        ]
        demonstration = Demonstration(INSTRUCTION, images, joints[:-1], joints[1:])
        record(folder / "data", Robot("mock_arm", FPS, cameras, (480, 640), JOINTS, JOINTS), [demonstration])
        run = annotate_boxes(Run(folder / "run", random_config("tiny", folder)).with_datasets([folder / "data"]))
        train_briefly(run, 1, 2)
        arguments = [f"--policy.path={run.folder}", f"--policy.program={Path(sys.executable).with_name('objdream')}"]
        arguments += [
            "--robot.type=mock_arm",
            f"--robot.calibration_dir={folder}",
            f"--task={INSTRUCTION}",
            f"--fps={FPS}",
        ]
        arguments += [f"--robot.frames={folder / 'frames.npz'}"]
        arguments += [f"--duration={seconds}", "--return_to_initial_position=false", "--play_sounds=false"]
        done = subprocess.run(
            [python, Path(__file__).with_name("mock_arm.py"), *arguments], stdout=subprocess.PIPE, check=True
        )
    sent = json.loads(done.stdout.splitlines()[-1])
    gaps = 1000 * np.diff(sent["times"])
    steps = np.abs(np.diff([10 * np.arange(6), *sent["actions"]], axis=0))
    result = {
        "hardware": hardware(torch.device("cpu")),
        "steps": len(steps),
        "hz": 1000 / gaps.mean(),
        "longest_gap_ms": gaps.max(),
    }
    largest = (steps / np.abs(np.diff(joints, axis=0)).max(0)).max()
    show(result | {"stalls": sent["stalls"], "largest_step_over_trainings": largest, "travelled": steps.sum()}, as_json)


if __name__ == "__main__":
    main()
