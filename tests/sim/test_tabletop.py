import json

import av
import numpy as np
import pytest

from objdream.core import open_dataset
from objdream.sim.evaluation import wilson_interval
from objdream.sim.report import write_report
from objdream.sim.tabletop.demonstrator import demonstrate
from objdream.sim.tabletop.world import MAX_STEPS, Tabletop, Task
from tests.support import objdream, refusal


@pytest.fixture
def world():
    with Tabletop() as world:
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


@pytest.mark.parametrize("control", ["blank-images", "wrong-instruction"])
def test_a_control_reaches_the_policy_and_the_truth_does_not(run_copy, monkeypatch, control):
    from objdream.vla import Policy, Rollout

    start, act, starts, pictures = Policy.start, Rollout.act, [], []

    def spy_start(policy, instruction, **options):
        starts.append((instruction, set(options)))
        return start(policy, instruction, ["thing"], **options)  # phrases only to spare the test the parser

    monkeypatch.setattr(Policy, "start", spy_start)
    monkeypatch.setattr(
        Rollout, "act", lambda self, **seen: pictures.extend(seen["images"].values()) or act(self, **seen)
    )
    result = objdream("eval", "tabletop", "--episodes", 1, "--replan", 4, "--control", control, "--run", run_copy)
    folder = run_copy / f"eval/tabletop-torch-{control}-seed0"
    [outcome] = json.loads((folder / "results.json").read_text())["outcomes"]
    assert result["success_rate"] == outcome["success"] and starts == [(outcome["instruction"], {"seed"})]
    assert (outcome["instruction"] == outcome["task"]) == (not np.any(pictures)) == (control == "blank-images")
    with av.open(str(folder / outcome["video"])) as video:
        assert sum(1 for _ in video.decode()) == outcome["steps"]
    assert outcome["video"] in (folder / "report.html").read_text()


def test_the_interval_is_wilsons():
    assert wilson_interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 50) == pytest.approx((0, 0.0713), abs=1e-4)


def test_text_in_the_report_stays_text(tmp_path):
    summary = dict.fromkeys(["success_rate", "successes", "episodes", "seed", "backend", "replan", "control"], 0)
    outcome = {"episode": 0, "task": "<script>", "instruction": "<b>", "success": True, "steps": 1, "video": "a.mp4"}
    write_report(tmp_path / "report.html", summary | {"interval_95": (0, 1), "replan": 2}, [outcome])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page
