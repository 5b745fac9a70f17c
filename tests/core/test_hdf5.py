import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

from objdream.core import ObjDreamError, open_dataset
from objdream.core.config import Gripper
from tests.support import frame_number, numbered_frame, objdream, refusal

TASK = "KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5"


def write_libero(path, demos, original):
    """Observation n is what action n was chosen on."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        if original:
            data.attrs["problem_info"] = json.dumps({"language_instruction": "turn the stove on"})
        for number, length in demos.items():
            steps = 10 * number + np.arange(length)
            seen, demo = steps + original, data.create_group(f"demo_{number}")
            demo["actions"] = steps[:, None].repeat(7, 1).astype(float)
            for name, width in {"ee_pos": 3, "ee_ori": 3, "gripper_states": 2}.items():
                demo[f"obs/{name}"] = seen[:, None].repeat(width, 1).astype(float)
            for camera in ("agentview_rgb", "eye_in_hand_rgb"):
                demo[f"obs/{camera}"] = np.stack([numbered_frame(n)[::-1] for n in seen])
    return path


def write_robotwin(folder, episodes):
    for name in ("data", "instructions"):
        (folder / name).mkdir(parents=True)
    for number, length in episodes.items():
        steps = 10 * number + np.arange(length)
        jpegs = []
        for n in steps:  # as OpenCV writes an RGB array
            Image.fromarray(numbered_frame(n)[..., ::-1]).save(buffer := io.BytesIO(), "JPEG")
            jpegs.append(buffer.getvalue())
        with h5py.File(folder / f"data/episode{number}.hdf5", "w") as file:
            file["joint_action/vector"] = steps[:, None].repeat(14, 1).astype(float)
            file["joint_action/left_arm"] = steps[:, None].repeat(6, 1).astype(float)
            for camera in ("head_camera", "left_camera", "right_camera"):
                file[f"observation/{camera}/rgb"] = np.array(jpegs, f"S{max(map(len, jpegs)) + 9}")
        (folder / f"instructions/episode{number}.json").write_text('{"seen": ["ring the bell"], "unseen": ["chime"]}')
    return folder


@pytest.mark.parametrize("original", [True, False])
def test_libero_rows_pair_each_observation_with_the_action_that_followed(tmp_path, original):
    dataset = open_dataset(write_libero(tmp_path / TASK, {0: 4, 2: 5, 10: 3}, original))
    assert {each.index: len(each) + original for each in dataset} == {0: 4, 2: 5, 10: 3}
    assert dataset[0].instruction == ("turn the stove on" if original else "turn on the stove")
    assert (dataset.fps, dataset.external_camera(), dataset.conventions.gripper.open) == (20, "agentview_rgb", -1)
    for episode in dataset:
        assert episode.states.shape[1] == 8 and episode.states[:, 0].tolist() == episode.actions[:, 0].tolist()
        for camera in episode.cameras:
            assert list(map(frame_number, episode.frames(camera))) == episode.actions[:, 0].tolist()


def test_robotwin_actions_are_the_next_joints_and_its_colours_are_put_back(tmp_path):
    write_robotwin(tmp_path / "click_bell/demo_clean", {0: 4, 2: 3, 11: 5})
    write_robotwin(tmp_path / "turn_switch/demo_clean", {0: 2})
    dataset = open_dataset(tmp_path)
    assert {each.index: len(each) for each in dataset} == {0: 3, 2: 2, 11: 4, 1000: 1}
    assert (dataset[0].instruction, dataset.external_camera()) == ("ring the bell", "head_camera")
    for episode in dataset:
        assert list(map(frame_number, episode.frames("left_camera"))) == episode.states[:, 0].tolist()
        assert np.array_equal(episode.actions, episode.states + 1)
    sent = dataset.conventions.with_gripper(np.ones(14), Gripper(open=-1, closed=1))
    assert np.flatnonzero(sent == -1).tolist() == [6, 13]


def test_faults_in_hdf5_are_named(tmp_path):
    write_libero(tmp_path / "a_demo.hdf5", {0: 4, 1: 4, 2: 4}, original=False)
    with h5py.File(tmp_path / "a_demo.hdf5", "r+") as file:
        file["data/demo_1/actions"][2, 0] = np.nan
        del file["data/demo_2/obs/agentview_rgb"]
        file["data/demo_2/obs/agentview_rgb"] = np.zeros((3, 48, 64, 3), np.uint8)
    (tmp_path / "b_demo.hdf5").write_bytes((tmp_path / "a_demo.hdf5").read_bytes()[:9000])
    (tmp_path / "c_demo.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    found = objdream("inspect", tmp_path)
    for part in (
        "NaN or infinite in episode 1, row 2",
        "b_demo.hdf5 cannot be read",
        "c_demo.hdf5 is a Git LFS",
        "not 4 RGB",
    ):
        assert any(part in problem for problem in found["problems"])
    assert found["episodes"] == 1
    with pytest.raises(ObjDreamError, match="NaN"):
        open_dataset(tmp_path)
    write_robotwin(tmp_path / "twin", {0: 3})
    assert "both LIBERO and RoboTwin" in refusal("inspect", tmp_path)
