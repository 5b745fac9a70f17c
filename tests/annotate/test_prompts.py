import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from objdream.annotate.grounding import unify_wording
from objdream.annotate.locating import assign_boxes, locate_objects
from objdream.annotate.prompts import Prompt, in_slot_order, with_grippers
from tests.support import refusal, write_lerobot

LEFT = (0, 0, 10, 10)
RIGHT = (50, 0, 60, 10)
MIDDLE = (20, 20, 30, 30)


def robot(phrase, box):
    return Prompt(phrase=phrase, role="robot", box=box)


def test_slots_go_to_objects_by_mention_and_to_grippers_from_the_left():
    prompts = [robot("b", RIGHT), Prompt(phrase="Plate", box=LEFT), robot("a", LEFT), Prompt(phrase="cup", box=LEFT)]
    ordered = in_slot_order(prompts, SimpleNamespace(instruction="put the cup on the plate"))
    assert [prompt.phrase for prompt in ordered] == ["cup", "plate", "a", "b"]


def test_a_lone_gripper_of_two_takes_the_slot_that_it_has_in_other_episodes():
    facing = ["right hand", "left hand"]  # from the left of a picture that faces the robot
    assert [prompt.box for prompt in with_grippers(0, [robot("right hand", LEFT)], facing)] == [LEFT, None]
    assert [prompt.box for prompt in with_grippers(0, [robot("hand", LEFT)], facing)] == [None, None]


def scored(*boxes):
    return torch.tensor([[*box, score] for box, score in boxes]).view(-1, 5)


def test_a_box_that_two_phrases_want_goes_to_the_higher_score():
    found = {"cup": scored((LEFT, 0.5)), "mug": scored((LEFT, 0.8), (RIGHT, 0.4)), "robot gripper": scored((LEFT, 0.6))}
    assert [prompt.box for prompt in assign_boxes(["cup", "mug"], found)] == [None, LEFT]


def test_one_of_a_pair_is_not_guessed_to_be_left_or_right():
    found = {"cup": scored((MIDDLE, 0.9)), "robot gripper": scored()}
    assert [prompt.box for prompt in assign_boxes(["left cup", "right cup"], found)] == [None, None]


def test_objects_and_a_second_arm_that_show_later_are_found_then():
    shows = {
        "cup": [(0, MIDDLE)],
        "lid": [(30, (30, 40, 40, 50))],
        "fork": [],
        "robot gripper": [(0, RIGHT), (50, LEFT)],
    }

    def detect(t, names):
        boxes = [(name, box) for name in names for start, box in shows[name] if t >= start]
        scores = [[float(name == owner) for owner, _ in boxes] for name in names]
        return torch.tensor([box for _, box in boxes]).float(), torch.tensor(scores)

    class Frames(list):
        actions = np.zeros((90, 14))

        def frame(self, camera, t):
            return t

    prompts = locate_objects(detect, Frames(range(90)), "top", ["cup", "lid", "fork"], 0.3)
    assert [(prompt.phrase, prompt.frame, prompt.before, bool(prompt.box)) for prompt in prompts] == [
        ("cup", 0, "hidden", True),
        ("lid", 30, "unknown", True),
        ("fork", 0, "hidden", False),
        ("left robot gripper", 50, "unknown", True),
        ("right robot gripper", 0, "hidden", True),
    ]


def test_sides_choose_among_look_alikes_and_no_box_is_given_twice():
    found = {
        "bowl": [RIGHT, LEFT],
        "dish": [RIGHT, MIDDLE],
        "fork": [],
        "robot gripper": [(80, 0, 90, 9), (70, 0, 79, 9)],
    }
    candidates = {
        name: scored(*[(box, 0.9 - rank / 10) for rank, box in enumerate(boxes)]) for name, boxes in found.items()
    }
    prompts = assign_boxes(["left bowl", "bowl on the right", "dish", "fork"], candidates)
    assert [prompt.box for prompt in prompts] == [LEFT, RIGHT, MIDDLE, None, (70, 0, 79, 9), (80, 0, 90, 9)]
    assert [prompt.phrase for prompt in prompts[4:]] == ["left robot gripper", "right robot gripper"]


def test_wording_is_unified_and_sides_are_kept():
    episodes = [SimpleNamespace(index=n, instruction="bowl on plate") for n in range(5)]
    parsed = {0: ["left bowl", "plate"], 1: ["bowl", "plate"], 2: ["right dish", "plate"], 3: ["right bowl"]}
    expected = [["left bowl", "plate"], ["bowl", "plate"], ["right bowl", "plate"], ["right bowl", "plate"]]
    expected.append(["bowl", "plate"])  # the parser failed on the last episode
    assert list(unify_wording(episodes, parsed).values()) == expected


def cup(**changes):
    return json.dumps({"episodes": {"0": [{"phrase": "cup", "role": "object", "box": [1, 2, 30, 40]} | changes]}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (cup(box=[0.1, 0.2, 0.5, 0.6]), "in pixels of a 64 x 48 frame"),
        (cup(box=[30, 2, 10, 40]), "is not [x0, y0, x1, y1]"),
        (cup(box=[1, 2, 300, 40]), "is not [x0, y0, x1, y1]"),
        (cup(box=[1, 2, 30]), "episodes.0.0.box"),
        (cup(frame=5), "past the episode's last frame, 4"),
        (cup(role="arm"), "'object' or 'robot'"),
        (cup(frmae=1), "did you mean 'frame'"),
        (cup().replace('"0"', '"9"'), "episode 9"),
        (cup().replace("{", '{"camera": "tpo", ', 1), "no camera 'tpo'"),
        ('{"episodes": {"0": [], "0": []}}', "given twice"),
        (cup()[:-1], "not valid JSON"),
    ],
)
def test_a_bad_boxes_file_is_refused_before_anything_is_written(tmp_path, text, message):
    dataset = write_lerobot(tmp_path / "data", "v2.1", {0: 5})
    boxes = tmp_path / "boxes.json"
    boxes.write_text(text)
    assert message in refusal("annotate", dataset, "--boxes", boxes, "--run", tmp_path / "run", "--preset", "tiny")
    assert not (tmp_path / "run").exists()
