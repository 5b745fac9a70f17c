import json
from contextlib import closing

import numpy as np
import pytest

from objdream.core import open_dataset
from objdream.core.data.pauses import idle_frames
from objdream.sim.environment import SHIFTS, Case, Selection
from objdream.sim.tabletop.benchmark import TabletopBenchmark
from objdream.sim.tabletop.demonstrator import TabletopExpert, demonstrate
from objdream.sim.tabletop.world import ABSOLUTE_ACTION_NAMES, ACTION_NAMES, CAMERAS, MAX_STEPS, Tabletop, Task
from tests.support import objdream, refusal


@pytest.fixture
def world():
    with closing(Tabletop()) as world:
        yield world


def play(world, act):
    for _ in range(MAX_STEPS):
        world.step(act(world))
        if world.succeeded():
            return True
    return False


def test_the_demonstrator_succeeds_and_only_on_the_task_it_was_given(world):
    for seed in range(20):
        world.reset(np.random.default_rng(seed))
        task = world.task
        assert not world.succeeded()
        world.task = Task(task.distractors[0], task.destination, ())
        assert play(world, demonstrate)
        world.task = task
        assert not world.succeeded()


def test_some_demonstrations_miss_their_grasp_and_try_again():
    teacher = TabletopExpert()
    shown = [
        each.demonstration for each in filter(None, (teacher.attempt(0, np.random.default_rng(n)) for n in range(12)))
    ]
    teacher.world.close()
    after_a_miss = [each.actions[each.states[:, 3] < 0.02, 3] for each in shown]
    assert 0 < sum(len(each) > 0 for each in after_a_miss) < len(shown) and not np.concatenate(after_a_miss).any()


def test_nothing_is_carried_by_an_open_gripper(world):
    world.reset(np.random.default_rng(0))
    assert not play(world, lambda world: demonstrate(world) * [1, 1, 1, 0])


def test_the_boxes_hold_what_they_name(tabletop):
    channels = {"red cube": 0, "orange ball": 0, "green cylinder": 1, "blue ball": 2, "purple cylinder": 2}
    boxes = json.loads((tabletop / "boxes.json").read_text())
    for episode in open_dataset(tabletop):
        target, destination, gripper = boxes["episodes"][str(episode.index)]
        assert episode.instruction == f"put the {target['phrase']} on the {destination['phrase']}"
        assert gripper["role"] == "robot"
        x0, y0, x1, y1 = target["box"]
        colour = episode.frames(boxes["camera"])[0, (y0 + y1) // 2, (x0 + x1) // 2].astype(int)
        assert np.ptp(colour) > 70 and colour.argmax() == channels.get(target["phrase"], 0)


def test_collecting_is_repeatable_and_overwrites_nothing(tabletop, tmp_path):
    objdream("collect", "tabletop", tmp_path / "again", "--episodes", 1)
    assert np.array_equal(open_dataset(tmp_path / "again")[0].actions, open_dataset(tabletop)[0].actions)
    assert "already exists" in refusal("collect", "tabletop", tmp_path / "again")


def benchmark(action_names=ACTION_NAMES):
    policy = {"cameras": CAMERAS, "action_width": 4, "state_width": 4, "action_names": action_names}
    return TabletopBenchmark(Selection(), policy)


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shift_changes_only_its_own_part_leaves_the_task_solvable_and_ends_with_its_episode(shift):
    world = benchmark()

    def start(shift, trial):
        scene, (front, wrist) = world.reset(Case(shift, "", "", trial), None), world.look().images.values()
        places = {name: place.tolist() for name, place in world.world.places.items()}
        parts = {"front": front, "wrist": wrist, "state": world.state().round(3), "words": scene.instruction}
        return {name: np.array(each).tobytes() for name, each in parts.items()} | {"places": places, "task": scene.task}

    expected = {
        "camera": {"front"},
        "robot": {"front", "wrist", "state"},
        "layout": {"front", "wrist", "places"},
        "language": {"words"},
        "light": {"front", "wrist"},
        "background": {"front", "wrist"},
        "noise": {"front"},
    }
    changed = set()
    for trial in range(6):
        plain, shifted = start("none", trial), start(shift, trial)
        changed |= {name for name in plain if plain[name] != shifted[name]}
        assert plain != shifted and play(world.world, demonstrate)
        assert start(shift, trial) == shifted and start("none", trial) == plain
    assert changed == expected[shift]
    world.world.close()


def test_absolute_demonstrations_pause_and_replay_as_targets(tmp_path):
    objdream("collect", "tabletop", tmp_path / "data", "--episodes", 3, "--absolute", "--pause", 2, "--workers", 1)
    dataset = open_dataset(tmp_path / "data")
    assert tuple(dataset.action_names) == ABSOLUTE_ACTION_NAMES
    assert all(17 <= idle.sum() <= 21 for idle in idle_frames(dataset, 1))
    world = benchmark(dataset.action_names)
    for episode in dataset:
        world.world.reset(np.random.default_rng([0, 0, episode.index, 0]))
        assert np.array_equal(world.state(), episode.states[0]) and world.run(episode.actions)[1]
    world.world.close()
