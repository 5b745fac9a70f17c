"""The protocols of openpi's DROID client and of RoboTwin, and a protocol that another package installs."""

from types import SimpleNamespace

import numpy as np
import pytest

from objdream.client import Client, ServerError
from objdream.core import ErrorCode, ObjDreamError, open_dataset
from objdream.core.data.conventions import Conventions
from objdream.deploy.serve.adapters import RequestAdapter
from objdream.deploy.serve.protocols import RobotProtocol
from objdream.vla import Policy
from tests.support import UNGUARDED, install_plugin, served

EXTERIOR = "observation.images.exterior_1_left"
WRIST = "observation.images.wrist_left"


def droid_spec(**changes):
    """Returns the spec of a policy that was trained on DROID, whose pictures are 16 : 9."""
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
    return SimpleNamespace(**spec | changes)


def exchange(request, **changes):
    """Returns the observation that is read from `request`, and the actions of the reply to it."""
    adapter = RequestAdapter(droid_spec(**changes))
    protocol = adapter.find_protocol(request)
    return adapter.read(protocol, request), protocol.write_actions(CHUNK, request)["actions"]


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
    observation, actions = exchange(REQUEST | {"observation/gripper_position": gripper})
    assert {name: np.unique(frame).tolist() for name, frame in observation.images.items()} == {
        EXTERIOR: [50],
        WRIST: [90],
    }
    assert observation.state.tolist() == [0, 1, 2, 3, 4, 5, 6, 0.5]
    assert np.array_equal(actions, CHUNK[:10])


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
        exchange(REQUEST, **changes)


@pytest.mark.parametrize("key", ["observation/joint_position", "observation/gripper_position"])
@pytest.mark.parametrize("value", [None, np.zeros(3), "open", float("nan")])
def test_a_bad_part_of_droids_state_is_named(key, value):
    with pytest.raises(ObjDreamError, match=key):
        exchange(REQUEST | {key: value})


def test_a_client_that_sends_a_state_gets_the_whole_chunk_of_any_policy():
    _, actions = exchange(REQUEST | {"state": np.zeros(8)}, motion=SimpleNamespace(kinds=["target"] * 8))
    assert np.array_equal(actions, CHUNK)


@pytest.mark.parametrize("order", [1, -1])
def test_a_policy_from_one_of_robotwins_layouts_runs_in_the_other(order):
    layouts = ["head_camera", "left_camera", "right_camera"], ["cam_head", "cam_left_wrist", "cam_right_wrist"]
    trained, sent = layouts[::order]
    cameras = dict.fromkeys(trained, (24, 32))
    images = {name: np.full((24, 32, 3), n, np.uint8) for n, name in enumerate(sent)}
    observation, _ = exchange({"images": images, "state": np.zeros(8)}, cameras=cameras, external_camera=trained[0])
    assert [observation.images[name].max() for name in trained] == [0, 1, 2]


GROUP = "objdream.protocols"
EXAMPLE = "millimetre_arm_protocol:MillimetreArmProtocol"


def test_an_installed_protocol_is_served_beside_the_built_in_ones(trained_run, tabletop, tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, GROUP, "millimetre_arm", EXAMPLE)
    episode = open_dataset(tabletop)[0]
    images = {camera: episode.frame(camera, 0) for camera in episode.cameras}
    front, wrist = images.values()
    scale = np.array([1000, 1000, 1000, 1])
    native = {"images": images, "state": episode.states[0], "prompt": episode.instruction, "seed": 0}
    foreign = {"arm_model": "M1", "scene_bgr": front[..., ::-1], "hand_bgr": wrist[..., ::-1], "seed": 0}
    foreign |= {"pose_mm": episode.states[0] * scale, "task": episode.instruction}
    policy = Policy.load(trained_run, device="cpu", precision="float32", interlocks=UNGUARDED)
    with served(policy) as server, Client(server.url) as client:
        for committed in None, episode.actions[:2]:
            expected = client.infer(native | {"committed": committed})["actions"]
            reply = client.infer(foreign | {"committed": None if committed is None else committed * scale})
            np.testing.assert_allclose(reply["moves_mm"] / scale, expected, atol=1e-6)
        with pytest.raises(ServerError, match="pose_mm is missing") as error:
            client.infer(foreign | {"pose_mm": None})
    assert error.value.code == ErrorCode.INVALID_OBSERVATION


@pytest.mark.parametrize(
    ("target", "message"),
    [("absent_module:Protocol", "could not be imported"), ("millimetre_arm_protocol:np", "not a subclass")],
)
def test_a_broken_entry_point_is_named_when_the_server_starts(tmp_path, monkeypatch, target, message):
    install_plugin(tmp_path, monkeypatch, GROUP, "broken", target)
    with pytest.raises(ObjDreamError, match=f"'broken' .*{message}"):
        RequestAdapter(droid_spec())


def test_a_request_that_two_installed_protocols_recognise_is_refused(tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, GROUP, f"first = {EXAMPLE}\nsecond", EXAMPLE)
    with pytest.raises(ObjDreamError, match="first and second"):
        exchange({"arm_model": "M1"})


def test_a_protocol_that_converts_actions_in_one_direction_only_takes_none_back():
    class OneWay(RobotProtocol):
        def recognises(self, request):
            return True

        def write_actions(self, actions, request):
            return {"actions": 1000 * actions}

    with pytest.raises(ObjDreamError, match="define read_actions"):
        OneWay(droid_spec()).read_actions({"committed": CHUNK}, "committed")
