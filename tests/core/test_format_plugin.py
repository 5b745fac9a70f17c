"""A dataset format is added from outside the packages, as docs/adding-a-format.md describes."""

import h5py
import numpy as np
import pytest

from objdream.core import ErrorCode, ObjDreamError, open_dataset
from tests.support import frame_number, install_plugin, numbered_frame, objdream, refusal, write_lerobot


def write_episode(folder, index, length, **changes):
    folder.mkdir(exist_ok=True)
    steps = np.arange(length)[:, None]
    arrays = {"actions": steps + 1, "states": steps, "instruction": "lift the cup"}
    arrays["images.front"] = np.stack([numbered_frame(row) for row in range(length)])
    np.savez(folder / f"episode_{index}.npz", **(arrays | changes))
    return folder


@pytest.fixture
def install(tmp_path, monkeypatch):
    return lambda target: install_plugin(tmp_path / "site", monkeypatch, "objdream.formats", "npz", target)


def test_an_installed_format_is_opened_and_inspected(tmp_path, install):
    write_episode(tmp_path / "cups", 2, 4)
    folder = write_episode(tmp_path / "cups", 10, 6)
    assert "is not a dataset" in refusal("inspect", folder)
    install("npz_format:NPZ")

    dataset = open_dataset(folder, action_shift=1, fps=5)
    assert ([episode.index for episode in dataset], dataset.fps) == ([2, 10], 5)
    assert dataset[0].actions[:, 0].tolist() == [2, 3, 4]
    assert list(map(frame_number, dataset[0].frames("front"))) == [0, 1, 2]
    assert dataset[0].fingerprint("front") != dataset[1].fingerprint("front")

    (folder / "episode_3.npz").write_bytes(b"")
    with h5py.File(folder / "calibration.h5", "w") as file:  # HDF5 in an unknown layout does not hide a plug-in.
        file["intrinsics"] = np.eye(3)
    found = objdream("inspect", folder, "--sheet", tmp_path / "sheet.jpg")
    assert (found["format"], found["episodes"], found["frames"]) == ("NPZ", 2, 10)
    assert "episode_3.npz is not a readable episode" in found["problems"][0]
    assert "no format plug-in (npz) recognises it" in refusal("inspect", tmp_path / "site")


def test_a_reader_that_returns_unequal_lengths_is_refused(tmp_path, install):
    install("npz_format:NPZ")
    with pytest.raises(ObjDreamError, match=r"episode 0 has float32 \[4, 1\] and float32 \[3, 1\]") as caught:
        open_dataset(write_episode(tmp_path / "cups", 0, 4, states=np.zeros((3, 1))))
    assert caught.value.code == ErrorCode.INVALID_DATASET


@pytest.mark.parametrize(
    ("target", "message"), [("absent_module:NPZ", "cannot be loaded"), ("npz_format:read", "must name a DatasetFormat")]
)
def test_a_broken_plugin_is_named_and_is_not_loaded_for_built_in_formats(tmp_path, install, target, message):
    install(target)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = np.ones((2, 14))
        file["observations/images/top"] = np.stack([numbered_frame(0)] * 2)
    assert open_dataset(tmp_path / "episode_0.hdf5").format == "ALOHA HDF5"
    assert open_dataset(write_lerobot(tmp_path / "lerobot", "v2.1", {0: 2}, images=True)).format == "LeRobot v2.1"
    assert f"'npz' {message}" in refusal("inspect", write_episode(tmp_path / "cups", 0, 2))
