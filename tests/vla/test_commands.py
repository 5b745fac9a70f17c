"""From a normalised chunk to the commands that a robot gets: offsets, splicing and smoothing."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.motion import Motion
from objdream.vla.spec.policy_spec import RelativeActions
from objdream.vla.spec.smoothing import measure_stiffness, smooth
from objdream.vla.spec.splicing import splice

SEEDS = st.integers(0, 10**6)
# A delta of at most 1, and a gripper.
MOTION = Motion(kinds=["delta", "gripper"], largest_change=[2, 1], leads=[])
REACH_AND_GRASP = np.array([[1, 0], [1, 0], [1, 0], [0, 1], [-1, 1], [-1, 1], [-1, 1], [-1, 1], [0, 0]], float)


def spliced(committed):
    return splice(REACH_AND_GRASP, np.array(committed, float), MOTION, np.ones(2))


@given(SEEDS, st.integers(1, 12))
def test_offsets_of_targets_and_deltas_come_back_as_the_actions(seed, horizon):
    rng = np.random.default_rng(seed)
    moves = rng.uniform(-1, 1, (40, 2))
    states = (moves.cumsum(0) - moves).astype(np.float32)
    actions = np.column_stack([states[:, 0] + moves[:, 0], moves[:, 1], rng.random(40) < 0.5]).astype(np.float32)
    dataset = Dataset(Path("drawn"), "drawn", 10, [Episode(0, "go", actions, states, {})])
    motion = Motion(kinds=["target", "delta", "target"], largest_change=[1, 2, 1], leads=[(0, 0, -1, 1)])
    relative = RelativeActions.measure(motion.rows(dataset), horizon, motion)
    chunk = actions[5 : 5 + horizon]
    assert (relative.joints, relative.deltas) == ({0: 0}, [1])
    np.testing.assert_allclose(relative.restore(relative.normalise(chunk, states[5]), states[5]), chunk, atol=1e-4)


@given(st.integers(1, 8))
def test_a_chunk_that_begins_as_committed_is_left_as_it_is(count):
    if count <= len(REACH_AND_GRASP) // 2:
        np.testing.assert_allclose(spliced(REACH_AND_GRASP[:count]), REACH_AND_GRASP)
    assert np.array_equal(spliced(REACH_AND_GRASP[:count])[:count], REACH_AND_GRASP[:count])


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=3))
def test_wherever_the_committed_actions_lead_the_grasp_is_in_its_place(moves):
    actions = spliced([[move, 0] for move in moves])
    assert np.abs(actions[:, 0]).max() <= 1 + 1e-9
    if actions[:, 1].any():
        closing = actions[:, 1].argmax()
        assert abs(actions[:closing, 0].sum() - 3) < 0.31 and abs(actions[: closing + 1, 0].sum() - 3) < 1e-6
    else:
        assert sum(moves) < 0 and (actions[len(moves) :, 0] >= 0).all()


@given(SEEDS, st.integers(0, 5))
def test_smoothing_keeps_lines_and_committed_actions_and_takes_out_jitter(seed, fixed):
    line = np.linspace([0, 1], [1, -1], 30)
    noisy = line + np.random.default_rng(seed).normal(0, 0.05, line.shape)
    smoothed = smooth(noisy, [64, 0], fixed)
    np.testing.assert_allclose(smooth(line, [64, 4], fixed), line, atol=1e-9)
    np.testing.assert_allclose(smoothed[:fixed], noisy[:fixed], atol=1e-9)
    assert np.array_equal(smoothed[:, 1], noisy[:, 1])
    assert np.abs(np.diff(smoothed[fixed:, 0], 2)).mean() < 0.3 * np.abs(np.diff(noisy[fixed:, 0], 2)).mean()


def test_only_what_the_demonstrations_move_smoothly_is_smoothed():
    time = np.arange(300)
    values = np.column_stack([np.sin(time / 30), np.sign(np.sin(time / 10)), np.sin(time / 30)])
    chunks = np.stack([values[start : start + 30] for start in range(270)])
    slow, abrupt, gripper = measure_stiffness(chunks, grippers=[2])
    assert slow >= 16 and abrupt == gripper == 0


def test_a_plan_to_try_again_is_joined_before_its_grasp():
    again = np.array([[0, 0], [0, 0], [0, 0], [0, 1], *[[1, 1]] * 6], float)
    actions = splice(again, np.array([[1.0, 1], [1, 1]]), MOTION, np.ones(2))
    assert actions[2:8].tolist() == [[-1, 0], [-1, 0], [0, 0], [0, 0], [0, 1], [1, 1]]
