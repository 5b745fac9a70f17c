import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from objdream.client import robotwin
from objdream.client.wire import pack
from objdream.core import open_dataset
from objdream.vla import Policy
from tests.support import peer, served


@pytest.fixture(scope="module")
def server(trained_run):
    policy = Policy.load(trained_run, device="cpu", precision="float32")
    start = policy.start
    policy.start = lambda instruction, phrases=None, seed=None: start(instruction, phrases, 0)
    with served(policy) as running:
        yield running


@pytest.fixture(scope="module")
def episode(tabletop):
    return open_dataset(tabletop)[0]


def views(episode, t):
    return {camera.rpartition(".")[2]: episode.frame(camera, t) for camera in episode.cameras}


def expected(server, episode, rows):
    """Two actions of each chunk, twice over: the second episode must forget the first."""
    rollout = server.service.policy.start(episode.instruction)
    chunks = [
        rollout.act({each: episode.frame(each, t) for each in episode.cameras}, episode.states[t])[:2] for t in rows
    ]
    return np.concatenate(chunks * 2)


def test_robotwins_three_functions_run_episodes(server, episode):
    taken, model = [], robotwin.get_model({"policy": server.url, "replan": 2, "task_name": "any"})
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
        port, environment = free.getsockname()[1], peer("vla-eval")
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


def test_lerobots_real_rollout_command_drives_an_arm_from_a_run_folder():
    if not (python := os.environ.get("LEROBOT_PYTHON")):
        pytest.skip("LeRobot needs a Python 3.12 environment of its own, with the plug-in: name it in LEROBOT_PYTHON")
    program = Path(__file__).parents[2] / "tools" / "check_lerobot.py"
    done = subprocess.run(
        [sys.executable, program, python, "--seconds=3", "--json"], stdout=subprocess.PIPE, check=True
    )
    result = json.loads(done.stdout)
    assert result["steps"] > 30 and result["largest_step_over_trainings"] <= 1.001 and result["travelled"] > 0
