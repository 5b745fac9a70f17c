"""What would freeze a robot or spoil its statistics."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdream.core import open_dataset
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.motion import Motion
from objdream.core.data.motion_problems import motion_problems
from objdream.core.data.pauses import idle_frames
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.run import Run
from objdream.core.train.frame_cache import FrameStore
from tests.support import frame_number, objdream, write_lerobot

WAVES = np.sin(np.arange(200)[:, None] / [9, 13, 17], dtype=np.float32)


def dataset(actions, states):
    return Dataset(Path(), "made up", 10, [Episode(0, "go", actions, states, {})])


@given(st.integers(3, 60), st.integers(0, 99))
def test_a_wait_is_counted_through_jitter(wait, seed):
    joints = np.concatenate([np.zeros((wait, 3)), WAVES[1:]]) * [1, 1, 0]  # the last joint is never used
    joints += np.random.default_rng(seed).normal(0, 1e-3, joints.shape)
    [idle] = idle_frames(dataset(joints, np.roll(joints, 1, 0) * (np.arange(len(joints)) > 0)[:, None]), 1)
    assert np.array_equal(idle, np.arange(len(joints)) < wait)


@given(st.integers(1, 40), st.integers(5, 30), st.booleans())
def test_only_a_long_pause_in_the_middle_is_passed_over(pause, start, deltas):
    moves = np.insert(np.random.default_rng(0).uniform(1, 2, (40, 2)), [start] * pause + [40] * 15, 0, axis=0)
    joints = np.cumsum(moves, 0)
    [idle] = idle_frames(made := dataset(moves if deltas else joints, joints - moves), pause_s=1)
    rows = np.arange(len(moves))
    assert np.array_equal(idle, (start <= rows) & (rows < start + pause) & (pause > 10))
    assert ("stand still for over 1 s" in " ".join(motion_problems(made, 1))) == (pause > 10)


def test_an_arm_that_waits_for_its_gripper_is_not_pausing():
    degrees = 100 * np.insert(WAVES, [20] * 30, WAVES[20], axis=0)
    joints = np.c_[degrees, np.clip(np.arange(len(degrees)) - 20, 0, 30) / 30]
    assert not idle_frames(dataset(joints[1:], joints[:-1]), pause_s=1)[0].any()


def test_the_piper_recording_waits_54_frames(shared_data):
    assert idle_frames(open_dataset(shared_data / "piper_real_v30"), 1)[0].argmin() == 54


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (57.3, 0), (-2, 7)])
def test_actions_that_copy_the_state_in_any_units_are_learnt_from_the_next_row(scale, offset):
    actions = np.column_stack([scale * WAVES[:-1, :2] + offset, WAVES[1:, 2]]).round(4)
    made = dataset(actions, WAVES[:-1, ::-1])
    learnt = Motion.measure(made).rows(made).actions
    assert np.array_equal(learnt[:-1, :2], actions[1:, :2]) and np.array_equal(learnt[:, 2], actions[:, 2])
    assert "[0, 1] merely copy the state" in motion_problems(made, 1)[0]
    assert motion_problems(dataset(WAVES[1:], WAVES[:-1]), 1) == []


@pytest.mark.parametrize("names", [["arm.pos", "x.vel", "theta.vel"], []])
def test_a_base_at_a_steady_speed_is_not_pausing_and_is_never_held_at_that_speed(names):
    speeds = np.repeat([[0.2, 0], [-0.2, 0], [0, 30], [0, 0]], [30, 30, 30, 111], axis=0)
    values = np.column_stack([np.r_[np.zeros(91), WAVES[:110, 0]], speeds])
    made = Dataset(Path(), "", 10, [Episode(0, "go", values[1:], values[:-1], {})], action_names=names)
    assert not idle_frames(made, 1)[0].any()
    assert Motion.measure(made).kinds == ["target", "velocity", "velocity" if names else "unknown"]


def test_actions_can_be_taken_from_a_later_row(tmp_path):
    [episode] = open_dataset(write_lerobot(tmp_path, "v2.1", {0: 6}), action_shift=1)
    assert episode.actions[:, 0].tolist() == [1, 2, 3, 4, 5]
    assert (
        list(map(frame_number, episode.frames(episode.cameras[0]))) == episode.states[:, 0].tolist() == [0, 1, 2, 3, 4]
    )
    assert objdream("inspect", tmp_path, "--set=data.action_shift=1")["problems"] == []


def test_a_glitch_moves_no_limit_and_a_rare_closing_is_no_glitch():
    actions = np.tile(WAVES, (10, 1)) * [1, 1, 1e-3]
    actions[77, 0] = 1e6
    actions[300:310, 2] = 1
    made = dataset(actions, np.roll(actions, 1, axis=0))
    cleaned = Motion.measure(made).rows(made).actions
    assert cleaned[:, 0].max() <= 1 and (cleaned != actions).sum() == 1
    assert "dimensions [0] have a few outliers" in " ".join(motion_problems(dataset(actions, actions), 1))


def test_joint_targets_are_told_from_deltas_and_grippers():
    actions = np.column_stack([WAVES[1:, 2] + 5, np.diff(WAVES[:, 0]), WAVES[1:, 1] > 0])
    states = np.column_stack([WAVES[:-1], WAVES[:-1, 1] > 0])
    assert Motion.measure(dataset(actions, states)).joints == {0: 2}


@pytest.mark.parametrize("cache_gb", [1, 0], ids=["exact", "jpeg"])
def test_cached_frames_are_read_in_any_order(tmp_path, cache_gb):
    episodes = open_dataset(write_lerobot(tmp_path / "data", "v3.0", {0: 7, 3: 10, 4: 5}))
    run = Run.open(tmp_path / "run", {"data.cache_gb": cache_gb}, "tiny", create=True)
    store = FrameStore(
        run, "views", {episode: len(episode) for episode in episodes}, episodes.cameras * 2, 64, DistributedContext()
    )
    rows = np.random.default_rng(0).permutation(22)
    for view in store[rows].unbind(1):
        pictures = view.permute(0, 2, 3, 1).numpy()[:, np.arange(48) * 4 // 3]
        assert list(map(frame_number, pictures)) == rows.tolist()
    assert (sum(file.stat().st_size for file in run.folder.glob("cache/views/*")) < 22 * 2 * 64 * 64) == (not cache_gb)
