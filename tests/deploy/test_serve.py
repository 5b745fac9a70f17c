import contextlib
import http.client
import json
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from objdream.client import Client, Driver, ServerError
from objdream.client.wire import pack, unpack
from objdream.core import ErrorCode, ObjDreamError, open_dataset
from objdream.core.config.schema import Gripper
from objdream.core.data.conventions import Conventions
from objdream.deploy.serve import server as server_module
from objdream.deploy.serve.adapters import RequestAdapter
from objdream.vla import Policy
from objdream.vla.spec.policy_spec import NormStats
from tests.support import PROGRAM, UNGUARDED, objdream, peer, refusal, served

FRONT = "observation.images.front"
WRIST = "observation.images.wrist"


@pytest.fixture(scope="module")
def policy(trained_run):
    return Policy.load(trained_run, device="cpu", precision="float32", interlocks=UNGUARDED)


@pytest.fixture(scope="module")
def server(policy):
    with served(policy) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as opened:
        yield opened


@pytest.fixture(scope="module")
def requests(tabletop):
    episode = open_dataset(tabletop)[0]
    return [
        {"images": {camera: episode.frame(camera, t) for camera in episode.cameras}, "state": episode.states[t]}
        | {"prompt": episode.instruction, "seed": 0}
        for t in range(0, 12, 3)
    ]


def in_process(policy, requests, phrases=None):
    rollout = policy.start(requests[0]["prompt"], phrases, seed=0)
    return [rollout.act(each["images"], each["state"]) for each in requests]


OPENPI = """
import json, sys
import numpy as np
from openpi_client import action_chunk_broker, msgpack_numpy, websocket_client_policy

client = websocket_client_policy.WebsocketClientPolicy("127.0.0.1", int(sys.argv[1]))
requests = msgpack_numpy.unpackb(sys.stdin.buffer.read())
replies = {"ids": [client.infer(dict(each, episode_id="a"))["actions"].tolist() for each in requests]}
broker = action_chunk_broker.ActionChunkBroker(client, 2)
replies["broker"] = [broker.infer(dict(each, explain=True))["actions"].tolist() for each in requests]
try:
    client.infer(dict(requests[0], state=np.full(4, np.nan)))
except RuntimeError as error:
    replies["error"] = str(error)
print(json.dumps(dict(replies, numpy=np.__version__, horizon=client.get_server_metadata()["horizon"])))
"""


def test_the_real_openpi_client_gets_the_in_process_actions(server, policy, requests):
    words = [sys.executable, "-c", OPENPI, server.url.rpartition(":")[2]]
    done = subprocess.run(words, input=pack(requests), env=peer("openpi"), stdout=subprocess.PIPE, check=True)
    replies = json.loads(done.stdout)
    assert (
        replies["numpy"] < "2" and replies["horizon"] == 4 and replies["error"].endswith("state holds NaN or infinity")
    )
    assert np.array_equal(replies["ids"], in_process(policy, requests))
    # Without an id, each request is an episode of its own.
    assert np.array_equal(
        replies["broker"], np.concatenate([in_process(policy, [each])[0][:2] for each in requests[::2]])
    )


def test_robots_and_episodes_share_nothing_and_a_new_prompt_starts_afresh(server, policy, requests):
    expected = in_process(policy, requests), in_process(policy, requests[::-1])

    def robot(_):
        with Client(server.url) as own:
            for t in range(len(requests)):
                for episode, request in enumerate([requests[t], requests[::-1][t]]):
                    assert np.array_equal(own.infer(request | {"episode_id": episode})["actions"], expected[episode][t])
            changed = requests[1] | {"episode_id": 0, "prompt": "go", "phrases": ["cube"]}
            assert np.array_equal(own.infer(changed)["actions"], in_process(policy, [changed], ["cube"])[0])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(robot, range(3)))


def test_flat_keys_short_names_and_channels_first_all_mean_the_same(client, requests):
    request = requests[0]
    expected = client.infer(request)["actions"]
    rest = {"prompt": request["prompt"], "seed": 0}
    front, wrist = request["images"].values()
    for other in (
        {FRONT: front, WRIST: wrist, "observation.state": request["state"].tolist()},
        {"images": {"front": front.transpose(2, 0, 1), "wrist": wrist}, "state": request["state"]},
        {"observation/image": front, "observation/wrist_image": wrist, "observation/state": request["state"]},
    ):
        assert np.array_equal(client.infer(other | rest)["actions"], expected)


def with_robot(spec, cameras, actions, states, **more):
    ranges = {
        name: NormStats.measure(np.array([[-0.04] * n, [0.04] * n]))
        for name, n in {"actions": actions, "states": states}.items()
    }
    return spec.model_copy(update={"cameras": cameras, "external_camera": next(iter(cameras)), **ranges, **more})


def read(spec, request, as_recorded=False):
    adapter = RequestAdapter(spec)
    return adapter.read(adapter.find_protocol(request), request, as_recorded)


def test_liberos_turned_frames_and_gripper_are_mapped(policy):
    conventions = Conventions(gripper=Gripper(open=1, closed=0))
    cameras = dict.fromkeys(["agentview_rgb", "eye_in_hand_rgb"], (128, 128))
    spec = with_robot(policy.spec, cameras, 7, 8, conventions=conventions, is_libero=True)
    upright = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
    sent = upright[:, ::-1][:, ::-1, ::-1]  # The simulator renders upside down, and the client rotates by 180 degrees.
    request = {"observation/image": sent[0], "observation/wrist_image": sent[1], "observation/state": np.zeros(8)}
    seen = read(spec, request | {"committed": [[0.5] * 6 + [-1]], "sent": np.ones((2, 7))})
    assert np.array_equal(list(seen.images.values()), upright)
    assert seen.committed[0, -1] == 1 and seen.sent[:, -1].tolist() == [0, 0]
    protocol = RequestAdapter(spec).find_protocol(request)
    reply = protocol.write_actions(np.array([[0.5] * 6 + [1], [0.5] * 6 + [0]]), request)
    assert reply["actions"][:, -2:].tolist() == [[0.5, -1], [0.5, 1]]

    other_arm = spec.model_copy(update={"is_libero": False})
    borrowed = {"observation/image": upright[0], "observation/wrist_image": upright[1], "state": np.zeros(8)}
    assert np.array_equal(list(read(other_arm, borrowed).images.values()), upright)


def test_frames_as_the_dataset_stored_them_are_put_right(policy, requests):
    spec = policy.spec.model_copy(update={"conventions": Conventions(orientation="rotated", bgr=True)})
    stored = {camera: frame[::-1, ::-1, ::-1] for camera, frame in requests[0]["images"].items()}
    seen = read(spec, requests[0] | {"images": stored}, as_recorded=True)
    assert np.array_equal(seen.images[FRONT], requests[0]["images"][FRONT])


def test_alohas_padded_frames_are_cut_back_to_the_camera(policy):
    names = {"head_camera": "cam_high", "left_camera": "cam_left_wrist", "right_camera": "cam_right_wrist"}
    spec = with_robot(policy.spec, dict.fromkeys(names, (480, 640)), 14, 14)
    frames = np.random.default_rng(0).integers(1, 256, (3, 168, 224, 3), np.uint8)
    padded = np.pad(frames, [(0, 0), (28, 28), (0, 0), (0, 0)]).transpose(0, 3, 1, 2)
    seen = read(
        spec, {"images": dict(zip(names.values(), padded, strict=True)) | {"cam_low": padded[0]}, "state": np.zeros(14)}
    )
    assert list(seen.images) == list(names) and np.array_equal(list(seen.images.values()), frames)


def test_a_prompt_is_parsed_once_and_holds_up_nobody(server, client, policy, requests, monkeypatch):
    asked = []
    release = threading.Event()
    monkeypatch.setitem(vars(policy), "parser", lambda *given: asked.append(given) or (release.wait(30) and ["thing"]))
    new = requests[0] | {"prompt": "move the thing", "explain": True}
    with ThreadPoolExecutor(1) as pool, Client(server.url) as other:
        waiting = pool.submit(other.infer, new)
        assert client.infer(requests[0])["actions"].shape == (4, 4) and not waiting.done()
        release.set()
        assert [each["phrase"] for each in waiting.result()["objects"]] == ["thing", "robot gripper"]
    assert client.infer(new)["objects"][0].keys() == {"phrase", "box", "visibility", "importance"}
    for _ in range(2):
        client.infer(new | {"episode_id": "new"})
    assert [frame is None for _, frame in asked] == [True, False]


def get(server, path, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("ws://"), timeout=5)
    connection.request("GET", path, headers=headers)
    with contextlib.closing(connection):
        return (reply := connection.getresponse()).status, reply.read()


def test_healthz_answers_during_a_call_and_a_late_reply_is_never_taken_for_the_next(server, policy, requests):
    release = threading.Event()
    server.service.inference.submit(release.wait, 30)
    with Client(server.url, timeout=0.2) as impatient:
        with pytest.raises(TimeoutError):
            impatient.infer(requests[0])
        assert get(server, "/healthz") == (200, b"OK\n")
        release.set()
        impatient.timeout = 30
        assert np.array_equal(impatient.infer(requests[1])["actions"], in_process(policy, requests[1:2])[0])


def raw_array(dtype, shape, data):
    return {b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data}


FRAME = np.zeros((128, 128, 3), np.uint8)
BAD = {
    f"camera '{WRIST}' is missing": {"images": {FRONT: FRAME}},
    "must be uint8": {"images": {FRONT: FRAME / 255, WRIST: FRAME}},
    "neither cropped nor padded": {"images": {FRONT: FRAME[:64] + 1, WRIST: FRAME}},
    "the limit is 8192": {"images": {FRONT: np.ones((9000, 4, 3), np.uint8), WRIST: FRAME}},
    f"{WRIST} must be": {"images": {FRONT: FRAME, WRIST: [[1, 2], [3]]}},
    "images must map": {"images": FRAME},
    r"state must have shape \[4\]": {"state": np.zeros(5)},
    "state is missing": {"state": None},
    r"state has type '\|O'": {"state": raw_array("|O", [4], bytes(32))},
    "state has a shape that does not match": {"state": raw_array("<f4", [2**30, 2**30], bytes(16))},
    "state must be an array of numbers": {"state": ["0", "0", "0.1", "0.09"]},
    "prompt: String should have at most": {"prompt": "go " * 1000},
    "over 64 tokens": {"prompt": "go " * 100},
    "prompt is missing": {"prompt": None},
    "episode_id": {"episode_id": [1]},
    "committed": {"committed": 3},
    "over 100000 items": {"extra": [[0] * 1000] * 200},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_request_is_named_and_harms_no_episode(client, policy, requests, message):
    own = [each | {"episode_id": message} for each in requests[:2]]
    client.infer(own[0])
    with pytest.raises(ServerError, match=message) as error:
        client.infer(own[1] | BAD[message])
    assert "Traceback" not in str(error.value)
    assert np.array_equal(client.infer(own[1])["actions"], in_process(policy, own)[1])


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"state": None}, "invalid_observation"),
        ({"images": {}}, "invalid_observation"),
        ({"seed": -1}, "invalid_request"),
        (BAD["over 100000 items"], "invalid_request"),
    ],
)
def test_an_error_has_a_code_and_a_client_that_asks_for_none_gets_the_same_text(
    server, client, requests, changes, code
):
    with pytest.raises(ServerError) as error:
        client.infer(requests[0] | changes)
    copied = pickle.loads(pickle.dumps(error.value))  # An error may cross from a worker process.
    assert (copied.code, str(copied)) == (code, str(error.value))
    with connect(server.url, proxy=None) as stock:
        stock.recv(5)
        stock.send(pack(requests[0] | changes))
        assert stock.recv(5) == str(error.value)


def test_a_server_that_sends_no_codes_still_serves_this_client(server, requests, monkeypatch):
    monkeypatch.setattr(server_module, "ERROR_CODES_HEADER", "Never-Sent")
    with Client(server.url) as own:
        with pytest.raises(ServerError, match="state is missing") as error:
            own.infer(requests[0] | {"state": None})
        assert error.value.code == "unknown" and own.infer(requests[0])["actions"].shape == (4, 4)


def test_the_parsers_refusal_keeps_its_code_and_a_bug_has_another(server, client, policy, requests, monkeypatch):
    def parser(prompt, frame):
        if prompt == "hum a tune":
            raise ObjDreamError("no object", ErrorCode.INVALID_INSTRUCTION)
        raise RuntimeError("a bug")

    monkeypatch.setitem(vars(policy), "parser", parser)
    codes = []
    for prompt in "hum a tune", "hum a tune", "crash":  # The second refusal comes from the cache.
        with pytest.raises(ServerError) as error:
            client.infer(requests[0] | {"prompt": prompt})
        codes.append(error.value.code)
    assert server.counts.pop("failed") == 1
    assert codes == ["invalid_instruction", "invalid_instruction", "internal_error"]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from([FRONT, WRIST]), inner)
        | st.builds(raw_array, inner, inner, inner)
    ),
    max_leaves=6,
)


@given(
    st.sampled_from(["images", "state", "episode_id", "phrases", "seed", "committed", "noise", "explain"]),
    VALUES,
    st.binary(max_size=30),
)
def test_any_value_gets_actions_in_range_or_a_reason(server, client, requests, key, value, junk):
    with contextlib.suppress(ServerError):
        assert np.abs(client.infer(requests[0] | {key: value})["actions"][:, :3]).max() <= 0.0401
    for message in junk, junk.hex(), msgpack.packb(value):
        client._socket.send(message)
        assert unpack(client._socket.recv(5))["error"]["code"] in set(ErrorCode)
    assert not server.counts["failed"]


def test_faults_bring_holds_with_their_reasons_with_or_without_episode_ids(trained_run, requests):
    front, wrist = requests[1]["images"].values()
    with served(Policy.load(trained_run)) as guarded, Client(guarded.url) as own:
        rollout = own.start(requests[0]["prompt"])
        rollout.act(requests[0]["images"], requests[0]["state"])
        assert (rollout.interlock, rollout.done) == (None, False)
        held = rollout.act({FRONT: front[..., ::-1], WRIST: wrist}, requests[1]["state"])
        assert rollout.interlock == ("camera_bgr", f"{FRONT} is in BGR and not RGB") and not held[:, :3].any()

        stock = [{key: value for key, value in request.items() if key != "seed"} for request in requests]
        assert "interlock" not in own.infer(stock[0])
        frozen = own.infer(stock[1] | {"images": stock[0]["images"]})
        assert frozen["interlock"]["reason"] == "camera_frozen" and not frozen["actions"][:, :3].any()
        assert "interlock" not in own.infer(stock[1])
        wild = {"state": 1000 * stock[0]["state"]}
        assert own.infer(stock[0] | wild)["interlock"]["reason"] == "state_out_of_range"
        with pytest.raises(ServerError, match="dataset's units"):
            own.infer(requests[0] | wild)


def test_browsers_wrong_keys_and_crowds_are_turned_away(server, policy, trained_run, monkeypatch):
    with pytest.raises(InvalidStatus, match="403"), connect(server.url, origin="http://127.0.0.1", proxy=None):
        pass
    assert "needs a key" in refusal("serve", "--host", "0.0.0.0", "--run", trained_run)
    monkeypatch.setattr(server_module, "MAX_CONNECTIONS", 1)
    with served(policy, api_key="secret") as locked:
        for key in None, "secrets":
            with pytest.raises(ServerError, match="API key is missing or wrong") as error:
                Client(locked.url, key)
            assert error.value.code == "unauthorised"
        with Client(locked.url, "secret") as first:
            with pytest.raises(ServerError, match="limit of 1 connections") as error:
                Client(locked.url, "secret")
            assert error.value.code == "busy"
            with pytest.raises(ServerError, match="has ended") as error:
                first.infer({"state": np.zeros(65 << 20, np.uint8)})
            assert error.value.code == "connection_lost"
        while locked.connections:
            time.sleep(0.01)
        Client(locked.url, "secret").close()


def test_the_port_opens_only_after_warm_up(policy, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    reached = []

    def knock():
        with socket.socket() as own:
            reached.append(own.connect_ex(("127.0.0.1", port)) == 0)

    monkeypatch.setattr(policy, "warm_up", knock)
    with served(policy, port=port):
        knock()
    assert reached == [False, True]


def test_eval_scores_a_launched_server_and_a_driver_notices_when_that_freezes(trained_run, requests, tmp_path):
    with Client.launch(trained_run, program=PROGRAM) as launched:
        words = "eval", "tabletop", "--episodes", 1, "--server", launched.url, "--run", tmp_path
        assert objdream(*words, "--delay", 2)["stalls"] == 0
        [process] = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
        process.send_signal(signal.SIGSTOP)
        try:
            with (
                Driver(launched.start(requests[0]["prompt"]), 0.2) as driver,
                pytest.raises(TimeoutError, match="frozen"),
            ):
                driver.step(requests[0]["images"], requests[0]["state"])
        finally:
            process.send_signal(signal.SIGCONT)
    assert "could not connect" in refusal(*words)
    with pytest.raises(ServerError, match="is not a run folder") as error:
        Client.launch(tmp_path / "absent", program=PROGRAM)
    assert error.value.code == "launch_failed"
