import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from objdream.core import open_dataset
from objdream.sim.environment import Selection
from objdream.sim.episode import EvalSettings
from objdream.sim.evaluation import evaluate
from objdream.sim.worker import WorkerOptions
from tests.support import objdream, refusal

# Runs LeRobot's own environment beside ours, from the same seed.
BESIDE_LEROBOT = """
import objdream.sim
import numpy as np
from lerobot.sim.integrations.metaworld import MetaworldEnv
from objdream.sim.metaworld.simulator import Simulator
from objdream.sim.metaworld.tasks import OBJECTS, load_tasks

assert OBJECTS.keys() == load_tasks().keys() and len(OBJECTS) == 50
theirs = MetaworldEnv("pick-place-v3", obs_type="pixels_agent_pos")
expected = [theirs.reset(seed=5)[0], theirs.step(np.float32([1, -0.5, 0.3, 1]))[0]]
theirs.close()
ours = Simulator(64, stock_rendering=True)
ours.load("pick-place-v3")
for act, seen in zip([lambda: ours.reset(seed=5), lambda: ours.step(np.float32([1, -0.5, 0.3, 1]))], expected):
    assert np.array_equal(act()[0][:4], seen["agent_pos"])
    assert np.abs(ours.render().astype(int) - seen["pixels"]).max() <= 2
"""

THREE_EPISODES = """
from objdream.sim.metaworld.benchmark import MetaWorld

class ThreeEpisodes(MetaWorld):
    def cases(self):
        by_task = {group[0].task: group for group in super().cases()}
        return [by_task["drawer-close-v3"][:2], by_task["assembly-v3"][:1]]
"""


@pytest.fixture
def python():
    if not (Path(sys.prefix) / "metaworld/installed").exists():
        pytest.skip("Meta-World is not installed: `make metaworld` does that")
    return str(Path(sys.prefix) / "metaworld/bin/python")


def test_a_policy_sees_and_moves_as_in_lerobots_environment(python):
    subprocess.run([python, "-c", BESIDE_LEROBOT], check=True)


def test_a_demonstration_is_recorded_with_boxes_and_its_replay_is_scored_by_tiers(python, tmp_path, monkeypatch):
    words = "collect", "metaworld", tmp_path / "data", "--python", python, "--episodes", 1
    assert "drawer-close-v3" in refusal(*words, "--task", "drawer-close")
    objdream(*words, "--task", "drawer-close-v3")
    [episode] = open_dataset(tmp_path / "data")
    drawer, gripper = json.loads((tmp_path / "data/boxes.json").read_text())["episodes"]["0"]
    assert (drawer["phrase"], gripper["role"]) == ("drawer", "robot")
    x0, y0, x1, y1 = drawer["box"]
    red, green, _ = episode.frame("observation.image", 0)[y0:y1, x0:x1].mean((0, 1))
    assert green > red + 10

    calls = []
    pushing = np.concatenate([episode.actions, episode.actions[-1:].repeat(500, 0)])[:500]
    rollout = SimpleNamespace(details=[], interlock=None, done=False)
    rollout.act = lambda **call: calls.append(call) or pushing
    described = {"action_width": 4, "state_width": 4, "external_camera": "front", "fps": 80, "gripper": None}
    described |= {"cameras": {"front": (96, 96)}, "horizon": 500}
    policy = SimpleNamespace(description=described, start=lambda *_, **__: rollout)
    (tmp_path / "three.py").write_text(THREE_EPISODES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = EvalSettings("metaworld", 0, "torch", "auto", 500, None, None)
    result = evaluate(
        "three:ThreeEpisodes", Selection(), settings, lambda: nullcontext(policy), tmp_path, WorkerOptions(1, python)
    )
    assert {(call["state"].shape, call["images"]["front"].shape) for call in calls} == {((4,), (96, 96, 3))}
    assert {tier: score["success_rate"] for tier, score in result["suites"].items()} == {"easy": 1, "hard": 0}
    assert (result["tier_mean"], result["success_rate"]) == (50, 2 / 3)
