import json
from contextlib import closing

import numpy as np
import pytest

from objdream.core import open_dataset
from objdream.core.data.pauses import idle_frames
from objdream.sim.environment import SHIFTS, Case, Selection
from objdream.sim.tabletop.benchmark import TabletopBenchmark
from objdream.sim.tabletop.expert import TabletopExpert, demonstrate
from objdream.sim.tabletop.simulator import ABSOLUTE_ACTION_NAMES, ACTION_NAMES, CAMERAS, MAX_STEPS, Tabletop, Task
from tests.support import objdream, refusal


@pytest.fixture
def simulator():
    with closing(Tabletop()) as simulator:
        yield simulator


def play(simulator, act):
    for _ in range(MAX_STEPS):
        simulator.step(act(simulator))
        if simulator.succeeded():
            return True
    return False


def test_the_expert_succeeds_and_only_on_the_task_it_was_given(simulator):
    for seed in range(20):
        simulator.reset(np.random.default_rng(seed))
        task = simulator.task
        assert not simulator.succeeded()
        simulator.task = Task(task.distractors[0], task.destination, ())
        assert play(simulator, demonstrate)
        simulator.task = task
        assert not simulator.succeeded()


def test_some_demonstrations_miss_their_grasp_and_try_again():
    expert = TabletopExpert()
    shown = [
        each.demonstration for each in filter(None, (expert.attempt(0, np.random.default_rng(n)) for n in range(12)))
    ]
    expert.simulator.close()
    after_a_miss = [each.actions[each.states[:, 3] < 0.02, 3] for each in shown]
    assert 0 < sum(len(each) > 0 for each in after_a_miss) < len(shown) and not np.concatenate(after_a_miss).any()


def test_nothing_is_carried_by_an_open_gripper(simulator):
    simulator.reset(np.random.default_rng(0))
    assert not play(simulator, lambda simulator: demonstrate(simulator) * [1, 1, 1, 0])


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
    env = benchmark()

    def start(shift, trial):
        scene = env.reset(Case(shift, "", "", trial), None)
        (front, wrist) = env.observe().images.values()
        places = {name: place.tolist() for name, place in env.simulator.places.items()}
        parts = {"front": front, "wrist": wrist, "state": env.state().round(3), "words": scene.instruction}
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
        plain = start("none", trial)
        shifted = start(shift, trial)
        changed |= {name for name in plain if plain[name] != shifted[name]}
        assert plain != shifted and play(env.simulator, demonstrate)
        assert start(shift, trial) == shifted and start("none", trial) == plain
    assert changed == expected[shift]
    env.simulator.close()


def test_absolute_demonstrations_pause_and_replay_as_targets(tmp_path):
    objdream("collect", "tabletop", tmp_path / "data", "--episodes", 3, "--absolute", "--pause", 2, "--workers", 1)
    dataset = open_dataset(tmp_path / "data")
    assert tuple(dataset.action_names) == ABSOLUTE_ACTION_NAMES
    assert all(17 <= idle.sum() <= 21 for idle in idle_frames(dataset, 1))
    env = benchmark(dataset.action_names)
    for episode in dataset:
        env.simulator.reset(np.random.default_rng([0, 0, episode.index, 0]))
        assert np.array_equal(env.state(), episode.states[0]) and env.run(episode.actions).success
    env.simulator.close()
