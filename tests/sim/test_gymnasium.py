"""Gymnasium environments from outside the packages, as benchmarks."""

import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from objdream.core import ObjDreamError
from objdream.sim.environment import Selection
from objdream.sim.gym import RegisteredEnvBenchmark
from objdream.vla import Policy
from tests.support import install_plugin, objdream, refusal

PLAIN = "gym:plain_environment:test/Plain-v0"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")


def outcomes(result):
    return json.loads(Path(result["report"]).with_name("results.json").read_text())["outcomes"]


def test_a_plain_environment_needs_no_code(run_copy, monkeypatch):
    monkeypatch.setattr(Policy, "parser", lambda *_: ["red cube", "teal tray"])
    words = ("eval", PLAIN, "--instruction", "put the red cube on the teal tray", "--env-arg", "max_episode_steps=1")
    result = objdream(*words, "--episodes", 3, "--workers", 1, "--run", run_copy)
    assert result["world"] == PLAIN and result["env_args"] == {"max_episode_steps": 1}
    assert Path(result["report"]).parents[1] == run_copy / "eval" and result["versions"]["gymnasium"]
    assert 0 < result["successes"] < 3
    for outcome in outcomes(result):
        assert outcome["success"] == (outcome["scene"] % 2 == 0) and outcome["steps"] == 1
        assert (Path(result["report"]).parent / outcome["video"]).exists()


def test_the_example_runs_in_parallel_resumes_and_hides_the_truth(tmp_path, monkeypatch):
    install_plugin(tmp_path / "site", monkeypatch, "objdream.environments", "reach", "reach_environment:ReachBenchmark")
    instructions = []

    def act(images, state, committed):
        """Goes to the red square, whatever the instruction says."""
        assert list(images) == ["observation.images.top"] and state.shape == (2,)
        rows, columns = np.nonzero(images["observation.images.top"][..., 0] == 220)
        move = (np.array([columns.mean(), rows.mean()]) + 0.5) / 64 - state
        return np.tile(move / 8, (8, 1))

    def start(instruction, seed):
        instructions.append(instruction)
        return SimpleNamespace(act=act, details=[], interlock=None, done=False)

    description = {"cameras": {"observation.images.top": (64, 64)}, "external_camera": "observation.images.top"}
    description |= {"action_width": 2, "state_width": 2, "fps": 10, "horizon": 8, "replan": 8, "gripper": None}
    policy = SimpleNamespace(description=description, start=start)
    monkeypatch.setattr("objdream.client.Client", lambda url: nullcontext(policy))

    def evaluate(folder, episodes, workers):
        words = ("--episodes", episodes, "--workers", workers, "--run", tmp_path / folder)
        return objdream("eval", "reach", "--server", "mock", *words)

    evaluate("resumed", 2, workers=1)
    result = evaluate("resumed", 6, workers=1)
    assert len(instructions) == 6 and outcomes(evaluate("parallel", 6, workers=2)) == outcomes(result)
    endings = {(outcome["instruction"], outcome["success"], outcome["terminated"]) for outcome in outcomes(result)}
    assert endings == {("touch the red square", True, False), ("touch the blue square", False, True)}
    assert len({outcome["scene"] for outcome in outcomes(result)}) == 6
    assert "Ended by the environment" in Path(result["report"]).read_text()


def open_plain(cameras=("observation.images.front", "wrist"), benchmark=PLAIN, instruction="go", seed=0, args=None):
    policy = {"cameras": dict.fromkeys(cameras), "action_width": 4, "state_width": 4, "fps": 10}
    selection = Selection(seed=seed, benchmark=benchmark, instruction=instruction, env_args=args or {})
    return RegisteredEnvBenchmark(selection, policy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"args": {"cameras": ["top"]}}, "needs the camera observation.images.front, .* cameras are top"),
        ({"args": {"cameras": []}}, "needs 2 cameras"),
        ({"cameras": ["left.wrist", "right.wrist"]}, "needs the camera left.wrist"),
        ({"args": {"actions": 7}}, "actions have 4 numbers .* must have 7 and 4"),
        ({"args": {"actions": 0}}, "action space is Discrete"),
        ({"args": {"state_key": "joints"}}, "must have the key 'agent_pos'"),
        ({"args": {"success": "solved"}}, "never guessed"),
        ({"args": {"success": "fraction"}}, "true or false, but it is 0.5"),
        ({"args": {"max_episode_steps": -1}}, "no step limit"),
        ({"instruction": None}, "add --instruction"),
        ({"benchmark": "gym:CartPole-v1"}, "action space is Discrete"),
        ({"benchmark": "gym:Pendulum-v1"}, "is not a dict"),
        ({"benchmark": "gym:Unheard-v0"}, "has no environment Unheard-v0"),
        ({"benchmark": "gym:"}, "names no environment"),
    ],
)
def test_a_mismatch_is_named(change, message):
    with pytest.raises(ObjDreamError, match=message):
        benchmark = open_plain(**change)
        benchmark.cases()
        benchmark.step(np.zeros(4))


def test_a_lone_image_suits_any_camera_name_and_the_seed_picks_the_scenes():
    scenes = []
    for seed in 0, 0, 1:
        benchmark = open_plain(["observation.image"], seed=seed, args={"cameras": []})
        benchmark.cases()
        scenes.append(benchmark.observe().images["observation.image"].tobytes())
    assert scenes[0] == scenes[1] != scenes[2]


def test_a_mistaken_command_is_named():
    assert "did you mean 'tabletop'" in refusal("eval", "tabeltop")
    assert "are for Gymnasium environments" in refusal("eval", "tabletop", "--instruction", "go")
    assert "write KEY=VALUE" in refusal("eval", PLAIN, "--env-arg", "pixels")
