import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

from objdream.core import ObjDreamError, open_dataset
from objdream.core.config.schema import Gripper
from objdream.core.data.checks import check_dataset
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
            seen = steps + original
            demo = data.create_group(f"demo_{number}")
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
    assert {episode.index: len(episode) + original for episode in dataset} == {0: 4, 2: 5, 10: 3}
    assert dataset[0].instruction == "turn on the stove"
    assert (dataset.fps, dataset.external_camera(), dataset.conventions.gripper.open) == (20, "agentview_rgb", -1)
    for episode in dataset:
        assert episode.states.shape[1] == 8 and episode.states[:, 0].tolist() == episode.actions[:, 0].tolist()
        for camera in episode.cameras:
            assert list(map(frame_number, episode.frames(camera))) == episode.actions[:, 0].tolist()


def test_robotwin_actions_are_the_next_joints_and_its_colours_are_put_back(tmp_path):
    write_robotwin(tmp_path / "click_bell/demo_clean", {0: 4, 2: 3, 11: 5})
    write_robotwin(tmp_path / "turn_switch/demo_clean", {0: 2})
    dataset = open_dataset(tmp_path)
    assert {episode.index: len(episode) for episode in dataset} == {0: 3, 2: 2, 11: 4, 1000: 1}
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


def _jpeg(frame, **options):
    Image.fromarray(frame).save(buffer := io.BytesIO(), "JPEG", **options)
    return buffer.getvalue()


def _numbers(episode, camera):
    return list(map(frame_number, episode.frames(camera)))


def _write_reaching(path, axes, moves=True):
    """A regenerated LIBERO file whose hand is a white square."""
    with h5py.File(path, "w") as file:
        for number in range(2):
            steps = np.arange(30) + 9 * number
            across = 0.5 + 0.5 * np.sin(steps / 5)
            down = 0.5 + 0.5 * np.cos(steps / 4)
            frames = np.zeros((30, 64, 64, 3), np.uint8)
            for frame, x, y in zip(frames, (54 * across).astype(int), (54 * down).astype(int), strict=True):
                frame[y : y + 10, x : x + 10] = 255 * moves
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/agentview_rgb"] = np.flip(frames, axes)
            demo["obs/ee_pos"] = np.stack([0 * across, 0.4 * across, 1 - 0.3 * down], 1)
            for name, width in {"actions": 7, "obs/ee_ori": 3, "obs/gripper_states": 2}.items():
                demo[name] = np.zeros((30, width))
    return path


@pytest.mark.parametrize(("orientation", "axis"), [("upside_down", 1), ("mirrored", 2)])
def test_regenerated_libero_files_show_how_they_were_turned_or_are_in_doubt(tmp_path, orientation, axis):
    unclear = _write_reaching(tmp_path / "a_demo.hdf5", axis, moves=False)
    assert "data.orientation=upside_down" in open_dataset(unclear).doubts[0]
    assert not open_dataset(unclear, orientation=orientation).doubts
    other = open_dataset(unclear, robot="franka")
    assert (other.robot, other.conventions.gripper, list(other.doubts)) == ("franka", None, [])
    _write_reaching(tmp_path / "b_demo.hdf5", axis)
    dataset = open_dataset(tmp_path)
    assert {episode.conventions.orientation for episode in dataset} == {orientation} and not dataset.doubts


def test_robotwin_s_current_layout_gives_what_its_earlier_one_does(tmp_path):
    earlier = open_dataset(write_robotwin(tmp_path / "earlier", {0: 5, 1: 5}))
    (folder := tmp_path / "now/demo_clean/click_bell/aloha_agilex/data").mkdir(parents=True)
    for number, is_marked in enumerate((True, False)):
        steps = 10 * number + np.arange(4)
        frames = [numbered_frame(step) for step in steps]
        jpegs = [_jpeg(frame, comment=b"XPL-RGB1") if is_marked else _jpeg(frame[..., ::-1]) for frame in frames]
        with h5py.File(folder / f"episode_{number:07d}.hdf5", "w") as file:
            file["instructions"] = json.dumps(["ring the bell", "chime"])
            file["additional_info/frequency"] = 15
            for part, width in {"left_arm": 6, "left_ee": 1, "right_arm": 6, "right_ee": 1}.items():
                file[f"state/{part}_joint_states"] = steps[:, None].repeat(width, 1)
                file[f"action/{part}_joint_states"] = steps[:, None].repeat(width, 1) + 1
            for camera in ("cam_head", "cam_left_wrist", "cam_right_wrist"):
                file[f"vision/{camera}/colors"] = np.array(jpegs)
    current = open_dataset(tmp_path / "now")
    for field in ("fps", "robot", "cameras", "external", "action_names", "state_names"):
        assert getattr(current, field) == getattr(earlier, field)
    for now, before in zip(current, earlier, strict=True):
        assert (now.instruction, now.conventions.gripper) == (before.instruction, before.conventions.gripper)
        assert np.array_equal(now.actions, before.actions) and np.array_equal(now.states, before.states)
        assert _numbers(now, "head_camera") == _numbers(before, "head_camera")


def _write_aloha(path, length, is_compressed=False, opening=1.0, cameras=("cam_high", "cam_low")):
    joints = np.arange(length, dtype=float)[:, None].repeat(14, 1)
    joints[:, [6, 13]] = opening
    frames = np.stack([numbered_frame(row) for row in range(length)])
    with h5py.File(path, "w") as file:
        file["observations/qpos"] = joints
        file["action"] = joints
        if is_compressed:  # as Mobile ALOHA does: by OpenCV, from RGB, and padded with zeros
            file["base_action"] = np.ones((length, 2))
            frames = np.array([_jpeg(frame[..., ::-1]) for frame in frames])[:, None].view(np.uint8)
        for camera in cameras:
            file[f"observations/images/{camera}"] = frames
    return path


@pytest.mark.parametrize("is_compressed", [False, True])
def test_aloha_episodes_are_read_in_the_order_of_their_numbers(tmp_path, is_compressed):
    for number, length in {2: 3, 10: 4}.items():
        _write_aloha(tmp_path / f"episode_{number}.hdf5", length, is_compressed)
    assert "data.instruction" in refusal("inspect", tmp_path)
    dataset = check_dataset(open_dataset(tmp_path, instruction="pass the cube"))
    assert (dataset.fps, dataset.robot, dataset.external_camera()) == (50, "ALOHA", "cam_high")
    assert {episode.index: _numbers(episode, "cam_low") for episode in dataset} == {2: [0, 1, 2], 10: [0, 1, 2, 3]}
    assert dataset[0].actions[:, 0].tolist() == [0, 1, 2]
    assert dataset.action_names[-1] == ("base_angular_vel" if is_compressed else "right_gripper")
    assert dataset.conventions.gripper == Gripper(open=1, closed=0, dimensions=(6, 13))


def test_an_aloha_episode_with_a_fault_costs_no_other(tmp_path):
    _write_aloha(tmp_path / "episode_0.hdf5", 3, opening=0.08)
    _write_aloha(tmp_path / "episode_1.hdf5", 3, cameras=["cam_low"])
    with h5py.File(_write_aloha(tmp_path / "episode_2.hdf5", 3), "r+") as file:
        file["action"][...] = 0
    with h5py.File(tmp_path / "episode_3.hdf5", "w") as file:
        file["joints"] = np.zeros(3)
    dataset = open_dataset(tmp_path, skip_faulty=True)
    assert len(dataset) == 1 and dataset.conventions.gripper is None  # its gripper is in metres
    for index, cause in {1: "lacks camera cam_high", 2: "only zeros", 3: "convert it to LeRobot"}.items():
        assert cause in dataset.faults[index]


@pytest.mark.parametrize(("scale", "first_name"), [(0.1, "robot0_delta_x"), (1, "robot0_eef_x")])
def test_robomimic_files_give_the_robot_s_state_and_never_the_objects(tmp_path, scale, first_name):
    options = {"control_freq": 10, "robots": ["Panda"], "controller_configs": {"type": "OSC_POSE"}}
    steps = np.arange(4.0)[:, None]
    with h5py.File(tmp_path / "image.hdf5", "w") as file:
        demo = file.create_group("data/demo_7")
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": options})
        demo.attrs["ep_meta"] = json.dumps({"lang": "lift the cube"})
        demo["actions"] = scale * steps.repeat(7, 1)
        for name, width in {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}.items():
            demo[f"obs/{name}"] = steps.repeat(width, 1)
        for camera in ("agentview_image", "robot0_eye_in_hand_image"):
            demo[f"obs/{camera}"] = np.stack([numbered_frame(row) for row in range(4)])
        file["data/demo_8/actions"] = steps.repeat(7, 1)  # the recording stopped here
    dataset = check_dataset(open_dataset(tmp_path, skip_faulty=True))
    [episode] = dataset
    assert (episode.index, episode.instruction, dataset.fps, dataset.robot) == (7, "lift the cube", 10, "Panda")
    assert _numbers(episode, dataset.external_camera()) == episode.states[:, 0].tolist() == [0, 1, 2, 3]
    assert (len(dataset.state_names), dataset.state_names[6]) == (9, "robot0_eef_qw")
    assert (dataset.action_names[0], dataset.conventions.gripper) == (first_name, Gripper(open=-1, closed=1))
    assert "perhaps cut short" in dataset.faults[8]
    assert open_dataset(tmp_path, skip_faulty=True, state="robot0_eef_pos")[0].states.shape == (4, 3)
