"""What the defaults learn from 50 demonstrations. Every test here looks at the one policy that the demo trains."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import check_interlocks
from objdream.core import open_dataset
from objdream.sim.environment import Selection
from objdream.sim.tabletop.benchmark import TabletopBenchmark
from objdream.sim.tabletop.expert import demonstrate
from objdream.sim.tabletop.simulator import EXTERNAL_CAMERA, OBJECTS, Tabletop
from objdream.vla import Policy
from tests.support import objdream

SCENES = 40
ABSENT = ("stapler", "hairdryer", "yellow bottle", "thermometer", "green turtle")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, objdream("demo", "--episodes", SCENES, "--run", folder)


@pytest.fixture(scope="module")
def policy(demo):
    return Policy.load(demo[0])


@pytest.fixture
def world():
    world = Tabletop()
    yield world
    world.close()


def test_the_demo_learns_the_task_from_50_demonstrations(demo):
    folder, result = demo
    assert len(open_dataset(folder / "dataset")) == 50
    assert result["episodes"] == SCENES and result["success_rate"] >= 0.9
    assert "onnx back end" in Path(result["report"]).read_text()


def test_it_says_when_it_is_done_and_is_never_held_without_cause(demo):
    result = json.loads(Path(demo[1]["report"]).with_name("results.json").read_text())
    assert result["interlocks"] == {} and result["done_too_early"] < 0.05 * SCENES
    assert result["done_after_success"] >= 0.9 * result["successes"]


@pytest.mark.parametrize(
    "fault", ["wrist frozen", "front upside down", "wrist BGR", "cameras swapped", "state backwards"]
)
def test_a_fault_in_mid_episode_brings_a_hold_in_time(policy, fault):
    world = TabletopBenchmark(Selection(), policy.description)
    assert check_interlocks.caught(policy, world, fault, 4)["missed"] <= 1
    world.simulator.close()


def test_a_camera_that_is_upside_down_from_the_start_is_named(policy, world):
    reasons = []
    for seed in range(10):
        world.reset(np.random.default_rng(seed))
        rollout = policy.start(world.task.instruction())
        rollout.act(world.images() | {EXTERNAL_CAMERA: world.render(EXTERNAL_CAMERA)[::-1]}, world.state())
        reasons.append(rollout.interlock and rollout.interlock.reason)
    assert reasons.count("camera_flipped") >= 7


def test_it_succeeds_when_chunks_come_late(demo):
    assert objdream("eval", "tabletop", "--delay", 3, "--episodes", 20, "--run", demo[0])["success_rate"] >= 0.8


def test_a_reversed_sentence_with_other_nouns_gives_the_same_actions(policy, world):
    for seed in range(10):
        world.reset(np.random.default_rng(seed))
        target = world.task.target
        destination = world.task.destination
        renamed = target.replace("cube", "block").replace("ball", "sphere").replace("cylinder", "tube")
        plain = policy.start(world.task.instruction(), [target, destination], seed=0)
        reworded = policy.start(f"the {destination} should get the {renamed}", [destination, renamed], seed=0)
        first, second = (rollout.act(world.images(), world.state())[:2, :3] for rollout in (plain, reworded))
        assert reworded.phrases == [renamed, destination] and np.abs(first - second).mean() < 0.005


def test_the_encoder_knows_what_is_there(policy, world):
    def attention_mask(phrase, frame):
        rollout = policy.start(world.task.instruction(phrase), [phrase, world.task.destination])
        rollout.act(world.images() | {EXTERNAL_CAMERA: frame}, world.state())
        return rollout.objects[0].visibility > 0.5

    right = {name: [] for name in ("in view", "black", "erased", "not on the table", "unknown")}
    for seed in range(SCENES):
        world.reset(np.random.default_rng(seed))
        frame = world.render(EXTERNAL_CAMERA)
        target = world.task.target
        mask = world.masks()[target]
        erased = np.where(ndimage.binary_dilation(mask, iterations=2)[..., None], frame[-1, 0], frame)
        right["in view"] += [attention_mask(target, frame)] if mask.sum() > 100 else []
        right["black"].append(not attention_mask(target, 0 * frame))
        right["erased"].append(not attention_mask(target, erased))
        right["not on the table"].append(
            not attention_mask(next(name for name in OBJECTS if name not in world.places), frame)
        )
        right["unknown"].append(not attention_mask(ABSENT[seed % len(ABSENT)], frame))
    assert {name: np.mean(each) for name, each in right.items() if not np.mean(each) >= 0.95} == {}


def test_importance_passes_to_the_destination_once_the_target_is_held(policy, world):
    reaching = []
    carrying = []
    for seed in range(10):
        world.reset(np.random.default_rng(seed))
        rollout = policy.start(world.task.instruction(), [world.task.target, world.task.destination], interlocks=False)
        for step in range(30):
            rollout.act(world.images(), world.state())
            gates = [each.importance for each in rollout.objects[:2]]
            reaching += [gates] * (step == 0)
            if world.position(world.task.target)[2] > 0.06:
                carrying.append(gates)
                break
            world.step(demonstrate(world))
    (target_at_first, destination_at_first) = np.mean(reaching, 0)
    (_, destination_later) = np.mean(carrying, 0)
    assert target_at_first > destination_at_first + 0.3 and destination_later > destination_at_first + 0.1
