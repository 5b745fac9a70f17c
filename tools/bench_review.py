"""Times the review page in Chromium, on a run of many episodes with three objects each.

The page counts as open when it shows the list of tracks, and a frame of the first track's episode with its masks.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
import torch
from playwright.sync_api import Browser, sync_playwright

from machine import hardware, json_option, show
from objdream.sim.recorder import Demonstration, Robot, record

OBJDREAM = [sys.executable, "-m", "objdream.core"]
SIDE = 128
FRAMES = 30
BLOCKS = {"red block": (220, 30, 30), "blue block": (30, 30, 220), "robot gripper": (20, 20, 20)}


def block_box(episode: int, block: int, frame: int) -> list[int]:
    x = 4 + episode % 40 + 2 * frame
    y = 10 + 40 * block
    return [x, y, x + 20, y + 20]


def demonstration(episode: int) -> Demonstration:
    frames = np.full((FRAMES, SIDE, SIDE, 3), 110, np.uint8)
    for t, frame in enumerate(frames):
        for block, colour in enumerate(BLOCKS.values()):
            x0, y0, x1, y1 = block_box(episode, block, t)
            frame[y0:y1, x0:x1] = colour
    rows = np.arange(FRAMES, dtype=np.float32)[:, None]
    return Demonstration("put the red block on the blue block", [{"front": frame} for frame in frames], rows, rows + 1)


def make_run(folder: Path, episodes: int) -> None:
    """Records and annotates a dataset. Few episodes get masks, which is quick and leaves the list of tracks as long."""
    record(
        folder / "dataset", Robot("drawn", 10, ["front"], (SIDE, SIDE), "x", "x"), map(demonstration, range(episodes))
    )
    boxes = {
        episode: [
            {"phrase": phrase, "role": "robot" if "gripper" in phrase else "object", "box": block_box(episode, n, 0)}
            for n, phrase in enumerate(BLOCKS)
        ]
        for episode in range(episodes)
    }
    (folder / "boxes.json").write_text(json.dumps({"episodes": boxes}))
    limits = "--set annotate.tracked_episodes=1 --set annotate.masked_episodes=9"
    words = f"annotate dataset --boxes boxes.json --preset tiny {limits}".split()
    subprocess.run([*OBJDREAM, *words], cwd=folder, stdout=sys.stderr, check=True)


def measure(browser: Browser, run: Path, seconds: dict[str, list[float]]) -> None:
    """Starts a server, uses its page once, and adds the time of each step to `seconds`."""

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[step].append(time.perf_counter() - started)

    def wait_for(condition: str) -> None:
        # A function is passed, because the page's security policy forbids evaluating a string.
        page.wait_for_function(f"() => {condition}")

    page = browser.new_page(viewport={"width": 1366, "height": 768})
    started = time.perf_counter()
    with subprocess.Popen(
        [*OBJDREAM, "review", "--no-browser", "--run", run], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            for step in "open the page", "open it again":
                page.goto("about:blank")
                with timed(step):
                    page.goto(url)
                    wait_for("position.textContent.startsWith('frame')")
                if step == "open the page":
                    seconds["from starting the command to the open page"].append(time.perf_counter() - started)
            for key, message in ("x", "Excluded"), ("z", "Undone"):
                with timed("save a decision"):
                    page.keyboard.press(key)
                    wait_for(f"message.textContent.startsWith('{message}')")
            with timed("fill a screen of the grid"):
                page.keyboard.press("g")
                wait_for("[...grid.querySelectorAll('img')].slice(0, 20).every((picture) => picture.naturalWidth)")
        finally:
            page.close()
            server.terminate()


@click.command(help=__doc__)
@click.option("--episodes", type=click.IntRange(1), default=1000, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--folder", type=Path, help="Keep the dataset and the run in this folder, or use the `run` that is in it."
)
@json_option
def main(episodes: int, repeats: int, folder: Path | None, as_json: bool) -> None:
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        raise click.ClickException("there is no Chromium on the PATH: `make browser` installs it")
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        run = (folder or Path(scratch)) / "run"
        if not run.exists():
            make_run(run.parent, episodes)
        episodes = len(list(run.glob("annotations/episode*")))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
            for _ in range(repeats):
                measure(browser, run, seconds)
    times = {
        step: {"median": round(statistics.median(own), 2), "worst": round(max(own), 2)} for step, own in seconds.items()
    }
    show({"hardware": hardware(torch.device("cpu")), "episodes": episodes, "seconds": times}, as_json)


if __name__ == "__main__":
    main()
