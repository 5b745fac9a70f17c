"""Runs that each release stored, by `tools/store_run.py`."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from objdream.core import load_annotations, open_dataset
from objdream.core.storage.artifacts import FORMAT_VERSION
from objdream.core.storage.run import Run
from objdream.vla import Policy
from tests.support import objdream


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_gives_its_masks_and_actions_and_trains_on(version, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"v{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = np.load("expected.npz")
    episode = open_dataset("dataset")[0]
    assert expected["masks"].any() and np.array_equal(load_annotations("run")[1].masks, expected["masks"])
    objdream("save", "saved")
    for folder in "run", "saved":
        rollout = Policy.load(folder, "torch", "cpu", "float32").start(episode.instruction, seed=0)
        actions = [rollout.act({"front": episode.frames("front")[t]}, episode.states[t]) for t in range(3)]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-3)

    assert Run.open("run").config.training.held_out == {1: 0, 2: 0.05, 3: 0.05}.get(version)
    assert [stage["steps"] for stage in objdream("train").values()] == [2, 2, 2]
    for stage in (3, 2, 1):
        before = objdream("inspect", f"run/checkpoints/stage{stage}.safetensors")["info"]["training"]
        after = objdream("train", "--stage", stage, "--steps", 3)[f"stage{stage}"]
        assert after["steps"] == 3 and after["first_losses"] == before["first_losses"]
