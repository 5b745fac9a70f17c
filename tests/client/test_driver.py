import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes, integer_dtypes

from objdream.client import Driver
from objdream.client.wire import pack, unpack
from objdream.core import open_dataset
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.motion import Motion

MOTION = {"kinds": ["target", "delta"], "largest_change": [1.0, 0.5], "leads": [[0, 0, -0.5, 1.0]]}


class Ramp:
    """A policy that moves its joint on by `slope` a step, from where it is or has been committed to."""

    def __init__(self, horizon, slope=1.0, motion=MOTION):
        self.policy = SimpleNamespace(description={"horizon": horizon, "fps": 100, "motion": motion})
        self.horizon, self.slope, self.asked, self.free = horizon, slope, [], threading.Event()
        self.free.set()

    def act(self, images, state, committed=None):
        self.free.wait(10)
        self.asked.append((images["t"], committed))
        return np.array([[state[0] + self.slope * (1 + n), 0.4] for n in range(self.horizon)], np.float32)


def drive(driver, steps, state=0.0):
    actions = []
    for t in range(steps):
        actions.append(driver.step({"t": t}, [state]))
        state = actions[-1][0]
    return np.array(actions)


@given(st.integers(2, 50), st.data())
def test_it_never_stalls_and_chunks_join_where_they_were_committed(horizon, data):
    delay = data.draw(st.integers(0, horizon // 2))
    with Driver(ramp := Ramp(horizon), simulated_delay=delay) as driver:
        actions = drive(driver, 120)
    assert driver.stalls == 0 and actions[:, 0].tolist() == list(range(1, 121))
    for t, committed in ramp.asked[1:]:
        if delay and t + delay <= 120:
            assert np.array_equal(committed, actions[t : t + delay])


@given(st.floats(-50, 50), st.integers(0, 8))
def test_no_step_is_larger_than_trainings_the_first_included(slope, delay):
    motion = MOTION | {"largest_change": [1.0, 0.1]}
    with Driver(Ramp(8, slope, motion), simulated_delay=delay) as driver:
        actions = drive(driver, 30, state=7)
    assert 6.5 <= actions[0, 0] <= 8 and actions[0, 1] == pytest.approx(0.1)
    assert np.abs(np.diff(actions[:, 0])).max() <= 1 + 1e-5 and np.diff(actions[:, 1]).max() <= 0.1 + 1e-6


def test_it_holds_still_while_the_policy_is_silent_and_drops_the_stale_chunk():
    with Driver(ramp := Ramp(4), timeout=0) as driver:
        driver.step({"t": 0}, [0])
        ramp.free.clear()
        assert drive(driver, 6, state=1)[3:].tolist() == [[4, 0]] * 3 and driver.stalls == 3
        ramp.free.set()
        driver._pending.chunk.result()
        ramp.free.clear()
        assert driver.step({"t": 0}, [4]).tolist() == [4, 0]
        driver.timeout = 60
        ramp.free.set()
        driver._pending.chunk.result()
        assert driver.step({"t": 0}, [4])[0] == 5


def test_a_fast_loop_is_slowed_and_a_policy_that_is_always_late_is_named():
    started = time.monotonic()
    with Driver(Ramp(4), timeout=60) as driver:
        drive(driver, 12)
    assert time.monotonic() - started > 0.09
    with Driver(Ramp(4), timeout=0) as driver, pytest.raises(TimeoutError, match="too slow"):
        drive(driver, 1000)


def test_it_does_not_guess_how_to_hold_an_unknown_dimension():
    with (
        Driver(Ramp(2, motion=MOTION | {"kinds": ["target", "unknown"]}), simulated_delay=5) as driver,
        pytest.raises(TimeoutError, match=r"data\.deltas"),
    ):
        drive(driver, 3)


def test_the_kinds_of_action_are_told_from_the_recorded_motion(tabletop):
    assert Motion.measure(open_dataset(tabletop)).kinds == ["delta"] * 3 + ["target"]
    rng = np.random.default_rng(0)
    joint = np.cumsum(rng.uniform(0, 1, (51, 1)), 0)
    dataset = Dataset(
        Path(), "", 10, [Episode(n, "", np.c_[joint[1:], rng.normal(size=50)], joint[:-1], {}) for n in range(2)]
    )
    motion = Motion.measure(dataset)
    assert (
        motion.kinds == ["target", "unknown"]
        and motion.largest_change[0] < 1
        and 0 < motion.leads[0][2] < motion.leads[0][3] < 1
    )
    assert Motion.measure(dataset, deltas=[1]).kinds == ["target", "delta"]
    rows = np.c_[joint, np.sin(joint)]  # a base whose state reports the velocity that it was given
    mobile = Dataset(Path(), "", 10, [Episode(0, "", rows[1:], rows[:-1], {})], action_names=["arm.pos", "x.vel"])
    assert Motion.measure(mobile).kinds == ["target", "delta"]
    moves, opening = rng.normal(size=(51, 2)), np.sin(joint / 5)  # only the unnamed gripper follows its state
    states = np.c_[np.cumsum(moves, 0), opening]
    reaching = Dataset(Path(), "", 10, [Episode(0, "", np.c_[moves, opening][1:], states[:-1], {})])
    assert Motion.measure(reaching).kinds == ["delta", "delta", "target"]


@pytest.mark.parametrize("name", ["piper_real_v30", "g1_real_v21", "gr1_sim_v20"])
def test_every_joint_of_an_arm_is_a_target_with_a_limited_first_step(shared_data, name):
    motion = Motion.measure(open_dataset(shared_data / name))
    assert set(motion.kinds) == {"target"} and len(motion.leads) == len(motion.kinds)


def test_liberos_rotations_are_never_repeated(shared_data):
    assert "target" not in Motion.measure(open_dataset(shared_data / "libero_scripted_v21")).kinds[:6]


@given(arrays(floating_dtypes(sizes=(16, 32, 64)) | integer_dtypes(), array_shapes(min_dims=0, min_side=0)))
def test_an_array_crosses_the_wire_unchanged(array):
    arrived = unpack(pack({"it": array.T}))["it"]
    assert arrived.dtype == array.dtype and np.array_equal(arrived, array.T, equal_nan=True)
