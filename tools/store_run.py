"""Trains a very small run, and archives it with its dataset and the actions that its policy gives.

The tests check that later releases still open the run and give the same actions.

Run this when the format version changes: python tools/store_run.py tests/stored/vN.tar.xz
"""

import contextlib
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import click
import numpy as np

from objdream.annotate.review.decisions import Decision, Decisions
from objdream.core import load_annotations, open_dataset
from objdream.core.storage.quality import Quality
from objdream.core.storage.run import Run
from objdream.sim.recorder import Demonstration, Robot, record
from objdream.vla import Policy

TEXT = {"hidden_size": 2, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "patch_size": 8, "out_hidden_size": 2}
SETTINGS = {
    "preset": "tiny",
    "device": "cpu",
    "precision": "float32",
    "encoder": {"width": 32, "backbone_stages": 2, "reference_size": 28, "slots": 4, "image_size": 64},
    "vlm": {"image_size": 32, "architecture": {"text_config": TEXT, "vision_config": VISION}},
    "policy": {"horizon": 2, "expert_width": 8, "object_width": 8, "routing_width": 4, "mask_size": 4},
    **{f"stage{number}": {"steps": 2, "batch_size": 2} for number in (1, 2, 3)},
}


def demonstration(row: int) -> Demonstration:
    """Returns five frames in which a red block slides to the right, with its top edge at pixel row `row`."""
    frames = np.full((5, 64, 64, 3), 110, np.uint8)
    for t, frame in enumerate(frames):
        frame[row : row + 16, 8 + 4 * t : 24 + 4 * t] = 220, 30, 30
    values = np.arange(10, dtype=np.float32).reshape(5, 2)
    return Demonstration("push the red block", [{"front": frame} for frame in frames], values, row - values)


def objdream(words: str) -> None:
    subprocess.run([sys.executable, "-m", "objdream.core", *words.split()], check=True)


@click.command(help=__doc__)
@click.argument("archive", type=Path)
def main(archive: Path) -> None:
    archive = archive.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record(Path("dataset"), Robot("drawn", 10, ["front"], (64, 64), "xy", "xy"), map(demonstration, (8, 32)))
        boxes = {0: [{"phrase": "red block", "box": [8, 8, 24, 24]}]}  # The block of episode 1 is found by example.
        Path("boxes.json").write_text(json.dumps({"episodes": boxes}))
        Path("settings.json").write_text(json.dumps(SETTINGS))
        objdream("annotate dataset --boxes boxes.json --config settings.json")
        block = {"episode": 1, "object_id": Quality.load(Path("run")).episodes[1][0].object_id}
        Decisions(Run.open("run")).decide(Decision(action="draw", frame=2, box=(16, 32, 32, 48), **block))
        objdream("annotate")
        objdream("train")
        episode = open_dataset("dataset")[0]
        rollout = Policy.load("run", "torch", "cpu", "float32").start(episode.instruction, seed=0)
        actions = [rollout.act({"front": episode.frames("front")[t]}, episode.states[t]) for t in range(3)]
        np.savez("expected.npz", actions=actions, masks=load_annotations("run")[1].masks)
        record_file = Path("run/run.json")
        record_file.write_text(record_file.read_text().replace(f"{Path.cwd()}/", ""))
        with tarfile.open(archive, "w:xz") as file:
            for name in "dataset", "run", "expected.npz":
                file.add(name, filter=lambda member: None if re.search("cache|tfevents", member.name) else member)


if __name__ == "__main__":
    main()
