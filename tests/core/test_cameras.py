import numpy as np
import pytest

from objdream.core import open_dataset
from objdream.core.data.checks import check_dataset
from objdream.sim.recorder import Demonstration, Robot, record
from tests.support import refusal

ROWS = 30
RAMP = np.linspace(0, 1, ROWS, dtype=np.float32)
TEXTURE = np.random.default_rng(0).integers(60, 160, (48, 64, 3), np.uint8)


def _view(across, down=0.5):
    frame = TEXTURE.copy()
    x = int(across * 54)
    y = int(down * 38)
    frame[y : y + 10, x : x + 10] = 255
    return frame


MOVING = [_view(place) for place in RAMP]
FROZEN = MOVING[:1] * ROWS
BLACK = [np.zeros_like(TEXTURE)] * ROWS
BOTH_ARMS = np.stack([RAMP, RAMP], 1)


def _record(folder, episodes, name="arms"):
    """Each episode is its frames by camera, its states, and its actions where those differ."""
    demonstrations = []
    for views, states, *actions in episodes:
        images = [dict(zip(views, frames, strict=True)) for frames in zip(*views.values(), strict=True)]
        demonstrations.append(Demonstration("lift it", images, states, actions[0] if actions else states))
    record(folder, Robot(name, 10, list(episodes[0][0]), (48, 64), (), ()), demonstrations)
    return folder


def test_black_and_frozen_cameras_cost_their_episodes(tmp_path):
    videos = [MOVING, BLACK, FROZEN, MOVING[:14] + MOVING[14:15] * 16, MOVING[:21] + BLACK[:9], BLACK[:1] + MOVING[1:]]
    episodes = [({"front": frames}, BOTH_ARMS) for frames in [*videos, MOVING, MOVING]]
    episodes.append(({"front": FROZEN}, 0 * BOTH_ARMS))  # the robot never moves
    dataset = open_dataset(_record(tmp_path, episodes))
    faults = check_dataset(dataset).faults
    assert sorted(faults) == [1, 2, 3, 4]
    assert "front is black in episode 4" in faults[4] and "front is frozen in episode 3" in faults[3]
    assert not check_dataset(dataset, pictures=False).faults


def test_a_wrist_camera_may_be_still_while_its_own_arm_is(tmp_path):
    busy = ({"front": MOVING, "left_wrist": MOVING}, BOTH_ARMS)
    idle = ({"front": MOVING, "left_wrist": FROZEN}, BOTH_ARMS * np.float32([0, 1]))
    frozen = ({"front": MOVING, "left_wrist": FROZEN}, BOTH_ARMS)
    _record(tmp_path, [busy, busy, idle, busy, frozen])
    assert list(check_dataset(open_dataset(tmp_path)).faults) == [4]
    assert not check_dataset(open_dataset(tmp_path, cameras="front")).faults


@pytest.mark.parametrize(("frames", "look"), [(FROZEN, "a still picture"), (BLACK, "black")])
def test_pictures_that_never_change_are_only_noted(tmp_path, frames, look):
    dataset = check_dataset(check_dataset(open_dataset(_record(tmp_path, [({"front": frames}, BOTH_ARMS)] * 2))))
    assert len(dataset) == 2 and dataset.problems == [
        f"camera front is {look} in every episode, though the robot moves"
    ]


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")], ids=["gone", "empty"]
)
def test_a_fault_in_an_unused_camera_costs_no_episode(tmp_path, damage):
    _record(tmp_path, [({"front": MOVING, "wrist": MOVING, "hand": MOVING}, BOTH_ARMS)] * 2)
    damage(tmp_path / "videos/hand/chunk-000/file-000.mp4")
    dataset = check_dataset(open_dataset(tmp_path, cameras="wrist"))
    assert (len(dataset), dataset.cameras) == (2, ["front", "wrist"]) and "camera hand" in dataset.problems[0]


def _franka(folder, is_simulated=True, axes=(), moves=True, name="panda"):
    episodes = []
    for phase in (0, 2):
        across = 0.5 + 0.5 * np.sin(5 * RAMP + phase)
        down = 0.5 + 0.5 * np.cos(7 * RAMP + phase)
        states = np.tile(np.float32([0, 0, 0, 3.1, 0, 0, 0.04, -0.04 if is_simulated else 0.04]), (ROWS, 1))
        states[:, 1] = 0.4 * across
        states[:, 2] = 1 - 0.3 * down
        frames = [np.flip(_view(x, y), axes).copy() for x, y in zip(across, down, strict=True)] if moves else FROZEN
        episodes.append(({"image": frames, "wrist_image": FROZEN}, states, RAMP[:, None].repeat(7, 1)))
    return _record(folder, episodes, name)


@pytest.mark.parametrize(
    ("orientation", "axes"), [("upright", ()), ("upside_down", 0), ("mirrored", 1), ("rotated", (0, 1))]
)
def test_libero_s_orientation_is_told_from_how_its_hand_moves(tmp_path, orientation, axes):
    dataset = open_dataset(_franka(tmp_path, axes=axes))
    assert (dataset.robot, dataset.conventions.orientation, list(dataset.doubts)) == ("LIBERO", orientation, [])
    assert (dataset.conventions.gripper.open, dataset.action_names[0], dataset.external) == (1, "delta_x", "image")


def test_libero_s_orientation_must_be_given_where_the_pictures_do_not_show_it(tmp_path):
    root = _franka(tmp_path / "data", moves=False)
    assert "data.orientation=mirrored" in refusal("annotate", root, "--run", tmp_path / "run")
    assert not open_dataset(root, orientation="mirrored").doubts
    other = open_dataset(root, robot="franka")
    assert (other.robot, other.conventions.gripper, list(other.doubts)) == ("franka", None, [])


def test_a_real_franka_with_libero_s_widths_and_cameras_is_not_libero(tmp_path):
    real = open_dataset(_franka(tmp_path / "real", is_simulated=False, moves=False))
    assert (real.robot, real.conventions.gripper, list(real.doubts)) == ("panda", None, [])
    said = open_dataset(tmp_path / "real", robot="libero")
    assert said.robot == "LIBERO" and said.conventions.gripper and said.doubts
    assert open_dataset(_franka(tmp_path / "named", is_simulated=False, name="libero_panda")).robot == "LIBERO"


def test_rendered_libero_is_recognised_and_found_upright(shared_data):
    dataset = open_dataset(shared_data / "libero_scripted_v21")
    assert (dataset.robot, dataset.conventions.orientation, list(dataset.doubts)) == ("LIBERO", "upright", [])
