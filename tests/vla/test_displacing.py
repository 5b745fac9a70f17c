from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdream.core.config.overrides import preset_config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import GRIPPER, Phrase
from objdream.core.storage.annotations import Annotation
from objdream.vla.train.displacement import Displacer
from objdream.vla.train.robot_statistics import measure_robot
from random_models import random_spec

LENGTH = 30
GRASP = 20
HORIZON = 10
SIDE = 64


def measured(is_absolute, is_linear=True):
    """A hand that wanders along one axis and then grasps. Its mask is a column of pixels."""
    rng = np.random.default_rng(0)
    episodes = []
    annotations = {}
    for index in range(10):
        moves = rng.uniform(-2, 2, LENGTH)
        places = rng.uniform(20, 40) + moves.cumsum() - moves
        actions = np.column_stack([moves + is_absolute * places, np.arange(LENGTH) >= GRASP])
        episodes.append(Episode(index, "go", actions.astype(np.float32), places[:, None].astype(np.float32), {}))
        columns = places.round() if is_linear else rng.integers(SIDE, size=LENGTH)
        masks = (np.arange(SIDE) == columns[:, None])[:, None, None]
        objects = [Phrase(text=GRIPPER, role="robot")]
        labelled = np.ones((LENGTH, 1), bool)
        annotations[index] = Annotation.from_masks(objects, "front", (1, SIDE), labelled, masks)
        annotations[index].geometry[..., 1] += 0.01 * places[:, None]
    dataset = Dataset(Path("drawn"), "drawn", 10, episodes)
    config = preset_config("tiny")
    spec = random_spec(config, 8).model_copy(update=measure_robot(config, dataset, HORIZON))
    return dataset, Displacer.measure(spec, dataset, annotations)


@pytest.fixture(scope="module", params=[False, True], ids=["deltas", "targets"])
def robot(request):
    return request.param, *measured(request.param)


@given(start=st.integers(GRASP - 4, GRASP), draw=st.floats(-3, 3))
def test_a_displaced_hand_grasps_in_the_demonstrated_place(robot, start, draw):
    is_absolute, dataset, displacer = robot
    chunk = dataset[0].actions[start : start + HORIZON]
    state = dataset[0].states[start]
    [actions], _, [shift] = displacer(chunk[None], np.ones((1, HORIZON), bool), state[None], np.array([[draw, 0]]))
    places = actions[:, 0] if is_absolute else (state + shift) + actions[:, 0].cumsum()
    grasp = actions[:, 1].argmax()
    assert grasp >= GRASP - start and places[grasp] == pytest.approx(dataset[0].states[GRASP + 1, 0], abs=1e-3)
    assert shift[0] * draw > 0 or abs(draw) < 1e-3
    assert (shift @ displacer.to_picture)[0] == pytest.approx(shift[0] / SIDE, rel=0.02, abs=1e-6)


def test_without_a_draw_nothing_changes(robot):
    _, dataset, displacer = robot
    chunks = np.stack([dataset[0].actions[start : start + HORIZON] for start in (0, GRASP - 2, GRASP)])
    counted = np.arange(HORIZON) < np.array([[10], [5], [2]])
    actions, action_mask, shifts = displacer(chunks, counted, dataset[0].states[:3], np.zeros((3, 2)))
    np.testing.assert_allclose(actions, chunks, atol=1e-5)
    assert np.array_equal(action_mask, counted) and not shifts.any()


def test_a_gripper_whose_place_does_not_follow_from_the_state_is_never_displaced():
    assert measured(False, is_linear=False)[1] is None
