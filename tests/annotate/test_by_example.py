import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from objdream.annotate import region_cache
from objdream.annotate.by_example import find_by_example
from objdream.annotate.grounding import _trust_best_boxes
from objdream.annotate.jobs import Jobs
from objdream.annotate.locating import assign_boxes
from objdream.annotate.matching import Query, match, unusual_costs
from objdream.annotate.prompts import DOUBTFUL, Prompt, box_iou
from objdream.annotate.regions import Regions
from objdream.core import open_dataset
from objdream.core.commands.demo import one_box_each
from objdream.core.config.overrides import override, preset_config
from objdream.core.runtime.distributed import DistributedContext
from tests.support import BLUE, GREEN, RED, drawn_scene, record_scenes

NOTHING_TAKEN = torch.zeros(0, 4)
FAR_AWAY = torch.tensor([[0.9, 0.9, 1, 1]])


def regions(*things):
    """Squares in a row. Each thing is its x, and an angle that stands for its look."""
    x, angles = torch.tensor(things).T
    looks = F.normalize(torch.stack([angles.cos(), angles.sin()], 1))
    return Regions(torch.stack([x, 0 * x, x + 0.1, 0 * x + 0.1], 1), torch.ones(len(x)), looks, looks)


def query(scene, look, side="", places=FAR_AWAY, rivals=None):
    return Query(scene, regions((0, look)), places, rivals, side, "cup")


def chosen(*queries, taken=NOTHING_TAKEN):
    """The x of each object's box and whether it is flagged, or None."""
    return [found and (round(float(found.box[0]), 2), found.doubt(15) > DOUBTFUL) for found in match(queries, taken)]


def test_twins_are_flagged_unless_a_place_a_side_or_a_known_box_tells_them_apart():
    twins = regions((0.2, 0.0), (0.6, 0.0))
    assert chosen(query(twins, 0.0))[0][1]
    assert chosen(query(twins, 0.0, places=twins.boxes[1:])) == [(0.6, False)]
    assert chosen(query(twins, 0.0, "right", places=twins.boxes[:1])) == [(0.6, False)]
    assert chosen(query(twins, 0.0, "right"), query(twins, 0.0, "left")) == [(0.6, False), (0.2, False)]
    assert chosen(query(twins, 0.0), taken=twins.boxes[:1]) == [(0.6, False)]


def test_a_look_alike_does_not_stand_in_for_an_absent_object():
    scene = regions((0.2, 0.0), (0.6, 2.0))
    assert chosen(query(scene, 0.55)) == [(0.2, False)]
    assert chosen(query(scene, 0.55), query(scene, 0.0)) == [None, (0.2, False)]
    assert chosen(query(scene, 0.55, rivals=regions((0, 0.0))))[0] in (None, (0.2, True))


def test_a_match_is_flagged_if_it_is_much_worse_than_the_others():
    def matches(*angles):
        return [match([query(regions((0.2, angle)), 0.0)], NOTHING_TAKEN)[0] for angle in angles]

    [odd] = matches(0.6)
    steady = matches(*[0.1] * 20)
    assert odd.doubt(unusual_costs({"cup": [odd], "plate": steady})["cup"]) > DOUBTFUL
    assert odd.doubt(unusual_costs({"cup": [odd], "plate": matches(*[0.5] * 20)})["cup"]) <= DOUBTFUL
    assert odd.doubt(unusual_costs({"cup": [odd] * 9, "plate": steady})["cup"]) <= DOUBTFUL


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6), st.lists(st.floats(0, 1), min_size=1, max_size=6))
def test_no_two_objects_get_one_region(things, looks):
    scene = regions(*((0.15 * n, angle) for n, angle in enumerate(things)))
    found = list(filter(None, match([query(scene, look) for look in looks], NOTHING_TAKEN)))
    assert len({float(own.box[0]) for own in found}) == len(found)
    assert all(0 <= own.doubt(15) <= 1 for own in found)


def test_the_detector_is_doubted_near_its_threshold_except_for_its_best_box():
    def detected(score):
        candidates = {"cup": torch.tensor([[0, 0, 9, 9, score]]), "robot gripper": torch.zeros(0, 5)}
        return assign_boxes(["cup"], candidates, 0.3)

    for scores, is_open in ((0.31, 0.6, 0.5), [True, False, False]), ((0.31, 0.35, 0.32), [True, False, True]):
        prompts = _trust_best_boxes(dict(enumerate(map(detected, scores))))
        assert [cup.is_open for [cup] in prompts.values()] == is_open


def test_the_demo_gives_each_object_one_box():
    scenes = ["cube", "plate"], ["cube", "plate"], ["ball", "plate"]
    boxes = {n: [{"phrase": phrase, "box": [n, 0, 9, 9]} for phrase in scene] for n, scene in enumerate(scenes)}
    kept = one_box_each({"episodes": boxes})["episodes"]
    assert kept == {0: boxes[0], 2: [boxes[2][0], {"phrase": "plate", "box": None, "origin": "example"}]}
    assert Prompt(**kept[2][1]).is_open


def square(corner):
    return *corner, corner[0] + 18, corner[1] + 18


def test_objects_are_found_from_one_box_and_a_correction_needs_no_frame_again(tmp_path, monkeypatch):
    def scene(red, blue):
        """Each square's corner in two frames."""
        return drawn_scene(2, [(RED, red.__getitem__), (BLUE, blue.__getitem__), (GREEN, lambda t: (55, 5))])

    reds = [None, (10, 10)], [(90, 60)] * 2, [(20, 70)] * 2
    blues = [(80, 40)] * 2, [None, (30, 30)], [None, None]
    record_scenes(tmp_path, list(map(scene, reds, blues)))
    dataset = open_dataset(tmp_path / "data")
    config = override(preset_config("tiny"), {"device": "cpu"})
    red, blue = (Prompt(phrase=name, object_id=name, box=None) for name in ("red", "blue"))

    def drawn(prompt, corner, frame=0):
        return prompt.model_copy(update={"box": square(corner), "frame": frame, "origin": "drawn"})

    def find(exemplars):
        prompts = {0: exemplars[0], 1: [red, blue], 2: [red, blue]}
        return find_by_example(Jobs(tmp_path, DistributedContext()), dataset, "front", config, prompts, exemplars)

    exemplars = {0: [drawn(red, reds[0][1], frame=1), drawn(blue, blues[0][0])]}
    found = find(exemplars)
    assert found[0] == exemplars[0]
    for prompt, corner, frame in (found[1][0], reds[1][0], 0), (found[2][0], reds[2][0], 0), (found[1][1], (30, 30), 1):
        assert box_iou(prompt.box, square(corner)) > 0.8
        assert (prompt.frame, prompt.origin, prompt.is_doubtful) == (frame, "example", False)
    assert found[1][1].before == "unknown"
    assert found[2][1] == blue

    monkeypatch.setattr(region_cache.RegionFinder, "encode", lambda *_: pytest.fail("a frame was encoded again"))
    corrected = find(exemplars | {1: [drawn(red, reds[1][0])]})
    assert corrected[2][0].doubt <= found[2][0].doubt
    monkeypatch.setattr(region_cache, "RegionFinder", lambda *_: pytest.fail("the models were loaded again"))
    assert find(exemplars) == found
