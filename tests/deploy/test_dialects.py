"""Requests as openpi's DROID client and RoboTwin's two layouts word them."""

from types import SimpleNamespace

import numpy as np
import pytest

from objdream.core import ObjDreamError
from objdream.core.data.conventions import Conventions
from objdream.deploy.serve.adapters import RequestAdapter

EXTERIOR = "observation.images.exterior_1_left"
WRIST = "observation.images.wrist_left"


def dialects(**changes):
    """Of a policy that was trained on DROID, whose pictures are 16 : 9."""
    spec = {
        "cameras": {EXTERIOR: (180, 320), WRIST: (180, 320)},
        "external_camera": EXTERIOR,
        "actions": range(8),
        "states": range(8),
        "motion": SimpleNamespace(kinds=["velocity"] * 7 + ["gripper"]),
        "fps": 15,
        "horizon": 15,
        "conventions": Conventions(),
        "is_libero": False,
    }
    return RequestAdapter(SimpleNamespace(**spec | changes))


def padded(brightness):
    frame = np.zeros((224, 224, 3), np.uint8)
    frame[49:175] = brightness
    return frame


REQUEST = {
    "observation/exterior_image_1_left": padded(50),
    "observation/wrist_image_left": padded(90),
    "observation/joint_position": np.arange(7.0),
    "observation/gripper_position": np.array([0.5]),
}
CHUNK = np.arange(15 * 8, dtype=np.float32).reshape(15, 8)


@pytest.mark.parametrize("gripper", [np.array([0.5]), 0.5])
def test_droids_client_gets_ten_actions_for_its_own_keys(gripper):
    observation = dialects().read(REQUEST | {"observation/gripper_position": gripper})
    assert {name: np.unique(frame).tolist() for name, frame in observation.images.items()} == {
        EXTERIOR: [50],
        WRIST: [90],
    }
    assert observation.state.tolist() == [0, 1, 2, 3, 4, 5, 6, 0.5]
    assert np.array_equal(dialects().actions(CHUNK, observation), CHUNK[:10])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": 8}, "policy.horizon=10"),
        ({"actions": range(7)}, "have 7 and 8 numbers"),
        ({"motion": SimpleNamespace(kinds=["target"] * 7 + ["gripper"])}, "as joint velocities"),
        ({"fps": 30}, "trained at 30 Hz"),
        ({"cameras": dict.fromkeys([EXTERIOR, WRIST, "exterior_2_left"], (180, 320))}, "data.cameras"),
        ({"cameras": dict.fromkeys([EXTERIOR, "exterior_2_left"], (180, 320))}, "'exterior_2_left' is missing"),
    ],
)
def test_a_policy_that_droids_client_cannot_run_is_refused(changes, message):
    with pytest.raises(ObjDreamError, match=message):
        dialects(**changes).read(REQUEST)


@pytest.mark.parametrize("key", ["observation/joint_position", "observation/gripper_position"])
@pytest.mark.parametrize("value", [None, np.zeros(3), "open", float("nan")])
def test_a_bad_part_of_droids_state_is_named(key, value):
    with pytest.raises(ObjDreamError, match=key):
        dialects().read(REQUEST | {key: value})


def test_a_client_that_sends_a_state_gets_the_whole_chunk_of_any_policy():
    own = dialects(motion=SimpleNamespace(kinds=["target"] * 8))
    assert np.array_equal(own.actions(CHUNK, own.read(REQUEST | {"state": np.zeros(8)})), CHUNK)


@pytest.mark.parametrize("order", [1, -1])
def test_a_policy_from_one_of_robotwins_layouts_runs_in_the_other(order):
    layouts = ["head_camera", "left_camera", "right_camera"], ["cam_head", "cam_left_wrist", "cam_right_wrist"]
    trained, sent = layouts[::order]
    own = dialects(cameras=dict.fromkeys(trained, (24, 32)), external_camera=trained[0])
    images = {name: np.full((24, 32, 3), n, np.uint8) for n, name in enumerate(sent)}
    observation = own.read({"images": images, "state": np.zeros(8)})
    assert [observation.images[name].max() for name in trained] == [0, 1, 2]
