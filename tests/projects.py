"""A dataset and a run side by side, with models so small that training takes a second. And a way to kill a command."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support import objdream

CHANGES = {"os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "shutil.copyfile"}
BLOCK = "red block"


def row_of(episode):
    return 4 + 3 * episode


@dataclass(frozen=True)
class Project:
    folder: Path

    @classmethod
    def trained(cls, folder):
        """Of five episodes, two of which have boxes."""
        from store_run import SETTINGS

        project = cls(folder)
        project.record(range(5))
        project.give_boxes([0, 1])
        settings = {key: value for key, value in SETTINGS.items() if key != "preset"} | {"stage2.augmentations": 1}
        settings["annotate.by_example"] = False
        (folder / "settings.json").write_text(json.dumps(settings))
        project.do(
            "annotate",
            project.dataset,
            "--boxes",
            folder / "boxes.json",
            "--config",
            folder / "settings.json",
            "--preset=tiny",
        )
        project.do("train")
        return project

    @property
    def run(self):
        return self.folder / "run"

    @property
    def dataset(self):
        return self.folder / "dataset"

    def do(self, *words):
        return objdream(*words, "--run", self.run)

    def record(self, episodes, name="dataset"):
        from objdream.sim.recorder import Robot, record
        from store_run import demonstration

        shutil.rmtree(self.folder / name, ignore_errors=True)
        robot = Robot("drawn", 10, ["front"], (64, 64), "xy", "xy")
        record(self.folder / name, robot, (demonstration(row_of(episode)) for episode in episodes))
        return self.folder / name

    def give_boxes(self, episodes, phrase=BLOCK, name="boxes.json"):
        boxes = {n: [{"phrase": phrase, "box": [8, row_of(n), 24, row_of(n) + 16]}] for n in episodes}
        (self.folder / name).write_text(json.dumps({"episodes": boxes}))
        return self.folder / name

    def actions(self, run=None):
        from objdream.vla import Policy
        from store_run import demonstration

        shown = demonstration(row_of(0))
        rollout = Policy.load(run or self.run, precision="float32").start(shown.instruction, seed=0, interlocks=False)
        return np.array([rollout.act(shown.images[t], shown.states[t]) for t in range(2)])


def forkserver():
    """Its processes start at once, with torch imported. A plain fork cannot train once its parent has used autograd."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["objdream.vla.train.stages", "objdream.encoder.training", "objdream.annotate.pipeline"]
    )
    return context


def killed(work, folder, change, context=None):
    """Does `work` in another process, which is killed just before it makes change number `change` to `folder`.

    Returns whether it was killed, and so False if it finished sooner. Without a `context`, the process is a fork.
    """
    child = (context or multiprocessing.get_context("fork")).Process(target=_work_until, args=(work, folder, change))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the child uses no other thread
        child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL), "the command failed"
    return bool(child.exitcode)


def _work_until(work, folder, change):
    changes = itertools.count()

    def count(event, arguments):
        # Within a folder that is being removed, names are relative.
        name = str(arguments[0]) if event in CHANGES else os.sep
        if (name.startswith(str(folder)) or not name.startswith(os.sep)) and next(changes) == change:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    work()
