import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from objdream.client import Client, Driver, robotwin, xpolicylab
from objdream.client.wire import pack
from objdream.core import open_dataset
from objdream.vla import Policy
from tests.support import peer, served


@pytest.fixture(scope="module")
def server(trained_run):
    policy = Policy.load(trained_run, device="cpu", precision="float32")
    start = policy.start
    # The tests replay a recording, whose state does not follow the policy's commands.
    policy.start = lambda instruction, phrases=None, *_, **__: start(instruction, phrases, seed=0, interlocks=False)
    with served(policy) as running:
        assert running.url, "the server did not start"  # A plug-in would then use its default address.
        yield running


@pytest.fixture(scope="module")
def episode(tabletop):
    return open_dataset(tabletop)[0]


def views(episode, t):
    return {camera.rpartition(".")[2]: episode.frame(camera, t) for camera in episode.cameras}


def expected(server, episode, rows):
    """Returns two actions of each chunk, for two equal episodes. The first episode must not affect the second."""
    rollout = server.service.policy.start(episode.instruction)
    chunks = [
        rollout.act({each: episode.frame(each, t) for each in episode.cameras}, episode.states[t])[:2] for t in rows
    ]
    return np.concatenate(chunks * 2)


def test_robotwins_three_functions_run_episodes(server, episode):
    taken = []
    model = robotwin.get_model({"policy": server.url, "replan": 2, "task_name": "any"})
    world = SimpleNamespace(
        get_instruction=lambda: episode.instruction, take_action=lambda action, action_type: taken.append(action)
    )
    for _ in range(2):
        robotwin.reset_model(model)
        for t in 0, 2:
            cameras = {name: {"rgb": frame, "intrinsic_cv": np.eye(3)} for name, frame in views(episode, t).items()}
            robotwin.eval(world, model, {"observation": cameras, "joint_action": {"vector": episode.states[t]}})
    model.client.close()
    assert np.array_equal(taken, expected(server, episode, (0, 2)))


def xpolicylab_observation(episode, t, **more):
    """Returns an observation with XPolicyLab's external camera name, and a state of two arms and two grippers."""
    vision = {name: {"color": frame, "shape": frame.shape[:2]} for name, frame in views(episode, t).items()}
    vision["cam_head"] = vision.pop(next(iter(vision)))
    state = dict(zip(xpolicylab.PARTS, np.split(episode.states[t], [1, 2, 3]), strict=True))
    return {"instruction": episode.instruction, "vision": vision, "state": dict(reversed(state.items())), **more}


def test_xpolicylabs_model_runs_episodes_of_one_simulator(server, episode):
    taken = []
    model = xpolicylab.Model({"policy": server.url, "replan": 2, "action_type": "joint", "eval_batch": False})
    with model.client:
        for _ in range(2):
            model.reset()
            for t in 0, 2:
                model.update_obs(xpolicylab_observation(episode, t, env_idx=0))
                taken += [np.concatenate([action[part] for part in xpolicylab.PARTS]) for action in model.get_action()]
        with pytest.raises(ValueError, match="set eval_batch to false"):
            model.update_obs(xpolicylab_observation(episode, 0, env_idx=1))
    assert np.array_equal(taken, expected(server, episode, (0, 2)))


@pytest.mark.parametrize("setting", [{"action_type": "ee"}, {"eval_batch": True}])
def test_xpolicylabs_model_refuses_what_it_would_run_wrongly(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        xpolicylab.Model(setting)


def test_robotwins_plug_ins_replan_as_the_policy_does(monkeypatch):
    monkeypatch.setattr(Client, "open", lambda *_: SimpleNamespace(description={"horizon": 8, "replan": 3}))
    assert robotwin.get_model({}).replan == xpolicylab.Model({}).replan == 3


# The state that vla-eval's own LIBERO benchmark gives, once it has been set up as the plug-in asks.
LIBERO_STATE = """
import json, types
import numpy as np
from vla_eval.benchmarks.libero.benchmark import LIBEROBenchmark
from vla_eval.orchestrator import _merge_observation_params
from objdream.client import Client, vla_eval

description = {"horizon": 8, "replan": 3, "is_libero": True}
Client.open = lambda *_: types.SimpleNamespace(description=description, cameras=["front", "wrist"])
server = vla_eval.ObjDreamServer()
benchmark = LIBEROBenchmark(**_merge_observation_params(LIBEROBenchmark, {}, server.get_observation_params()))
turn = np.array([np.sin(3.2 / 2), 0, 0, np.cos(3.2 / 2)])
seen = {"robot0_eef_pos": np.zeros(3), "robot0_eef_quat": turn, "robot0_gripper_qpos": np.zeros(2)}
print(json.dumps([server.chunk_size, benchmark._proprio_state(seen)[3]]))
"""


def test_the_real_vla_eval_replans_as_the_policy_does_and_leaves_a_turn_past_pi_unfolded():
    done = subprocess.run(
        [sys.executable, "-c", LIBERO_STATE], env=peer("vla-eval"), stdout=subprocess.PIPE, check=True
    )
    assert json.loads(done.stdout) == [3, pytest.approx(3.2)]


HARNESS = """
import json, sys
import anyio
from vla_eval.connection import Connection
from objdream.client.wire import unpack

async def main():
    observations, actions = unpack(sys.stdin.buffer.read()), []
    async with Connection(sys.argv[1]) as connection:
        for _ in range(2):
            await connection.start_episode({"task": {}})
            actions += [(await connection.act(each))["actions"].tolist() for each in observations]
            await connection.end_episode({})
    print(json.dumps(actions))

anyio.run(main)
"""


def test_the_real_vla_eval_gets_the_policys_actions(server, episode):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = peer("vla-eval")
    words = [
        sys.executable,
        "-m",
        "objdream.client.vla_eval",
        f"--port={port}",
        f"--args.policy={server.url}",
        "--args.replan=2",
    ]
    with subprocess.Popen(words, env=environment) as process:
        try:
            while process.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            sent = [
                {"images": views(episode, t), "states": episode.states[t], "task_description": episode.instruction}
                for t in range(4)
            ]
            harness = [sys.executable, "-c", HARNESS, f"ws://127.0.0.1:{port}"]
            done = subprocess.run(harness, input=pack(sent), env=environment, stdout=subprocess.PIPE, check=True)
        finally:
            process.terminate()
    assert np.array_equal(json.loads(done.stdout), expected(server, episode, (0, 2)))


# It loads and calls the policy as LeRobot's rollout command does. `tools/check_lerobot.py` runs that command itself.
LEROBOT = """
import json, sys
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.envs.utils import validate_checkpoint
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.sim import EnvDescriptor
from lerobot.utils.feature_spec import FeatureSpec
from lerobot.utils.import_utils import register_third_party_plugins
from objdream.client import Client
from objdream.client.wire import unpack

run, url = sys.argv[1:]
sent = unpack(sys.stdin.buffer.read())
register_third_party_plugins()
config = PreTrainedConfig.from_pretrained(run, cli_overrides=["--speed=0.5", "--joints_in_order=true"])
action = FeatureSpec("action", (len(sent["names"]),), "float32", names=sent["names"], semantics="mock")
validate_checkpoint(EnvDescriptor("mock", "mock", (), action, "delta", 10, {"mock": [0]}, 10), config, {})

opened = []
Client.open = lambda where, program: opened.append(where) or Client(url)
kind = get_policy_class(config.type)
refusals = []
for options in {"revision": "v1"}, {}:
    try:
        kind.from_pretrained("owner/name", **options)
    except ValueError as error:
        refusals.append("joints_in_order" in str(error))
assert refusals == [True, True]
policy = kind.from_pretrained(run, config=config, revision="v1")
before, after = make_pre_post_processors(config, pretrained_path=run)
batch = {name: torch.tensor(frame).permute(2, 0, 1)[None] / 255 for name, frame in sent["images"].items()}
batch |= {"observation.state": torch.tensor(sent["state"])[None], "task": sent["task"]}
result = {"opened": opened, "action": after(policy.select_action(before(batch)))[0].tolist()}
config.server = url
try:
    kind.from_pretrained("owner/name", config=config, revision="v1")
except ValueError as error:
    result["refusal"] = str(error)
print(json.dumps(result))
"""


def test_the_real_lerobot_admits_a_run_folder_pins_a_revision_and_gets_the_drivers_action(server, episode, trained_run):
    if not (Path(sys.prefix) / "lerobot/installed").exists():
        pytest.skip("LeRobot is not installed: `make .venv/lerobot/installed` does that")
    policy = server.service.policy
    images = {camera: episode.frame(camera, 0) for camera in episode.cameras}
    sent = {"images": images, "state": episode.states[0], "task": episode.instruction}
    sent["names"] = policy.description["action_names"]
    words = [Path(sys.prefix) / "lerobot/bin/python", "-c", LEROBOT, trained_run, server.url]
    result = json.loads(subprocess.run(words, input=pack(sent), stdout=subprocess.PIPE, check=True).stdout)
    assert result["opened"] == ["owner/name@v1", "owner/name", str(trained_run)]
    assert "serve with --run owner/name@v1" in result["refusal"]
    with Driver(policy.start(episode.instruction), speed=0.5) as driver:
        assert result["action"] == driver.step(images, episode.states[0]).tolist()
