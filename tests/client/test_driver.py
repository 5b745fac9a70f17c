import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes, integer_dtypes

from objdream.client import Driver, Interlock
from objdream.client.wire import pack, unpack

MOTION = {"kinds": ["target", "delta"], "largest_change": [1.0, 0.5], "leads": [[0, 0, -0.5, 1.0]]}


class Ramp:
    """A rollout whose joint target advances by `slope` in each step, starting from the state."""

    def __init__(self, horizon, slope=1.0, motion=MOTION):
        self.policy = SimpleNamespace(description={"horizon": horizon, "fps": 100, "motion": motion})
        self.horizon = horizon
        self.slope = slope
        self.asked = []
        self.free = threading.Event()
        self.free.set()
        self.told = []

    def act(self, images, state, committed=None):
        self.free.wait(10)
        self.asked.append((images["t"], committed))
        self.told.append(self.sent)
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


def test_it_holds_still_while_the_policy_is_silent_and_fails_for_good_at_its_timeout():
    with Driver(ramp := Ramp(4), timeout=60) as driver:
        driver.step({"t": 0}, [0])
        ramp.free.clear()
        assert drive(driver, 6, state=1)[3:].tolist() == [[4, 0]] * 3 and driver.stalls == 3
        driver.timeout = 0.01
        with pytest.raises(TimeoutError, match="frozen"):
            drive(driver, 5, state=4)
        ramp.free.set()
        driver.timeout = 60
        with pytest.raises(TimeoutError, match="frozen"):
            driver.step({"t": 0}, [4])
        assert driver.hold().tolist() == [4, 0]


def test_a_fast_loop_is_slowed():
    started = time.monotonic()
    with Driver(Ramp(4), timeout=60) as driver:
        drive(driver, 12)
    assert time.monotonic() - started > 0.09


def test_it_refuses_at_the_start_what_it_could_not_hold():
    with pytest.raises(ValueError, match=r"\[1\] are of an unknown kind.*data\.deltas"):
        Driver(Ramp(2, motion=MOTION | {"kinds": ["target", "unknown"]}))
    with pytest.raises(ValueError, match="speed must be"):
        Driver(Ramp(2), speed=1.5)


def test_a_plan_from_before_a_long_pause_is_never_run():
    with Driver(Ramp(50), timeout=60) as driver:
        drive(driver, 3)
        driver._last_step_time -= 1
        assert driver.step({"t": 0}, [-20])[0] == -19


@given(st.floats(0.05, 1), st.integers(0, 4))
def test_a_lower_speed_takes_the_same_path_more_slowly(speed, delay):
    class Line(Ramp):
        def act(self, images, state, committed=None):
            self.position = getattr(self, "position", 0) + len(self.sent)
            return super().act(images, [self.position], committed)

    with Driver(Line(8), simulated_delay=delay, speed=speed) as driver:
        actions = drive(driver, 60)
    np.testing.assert_allclose(actions, np.c_[speed * np.arange(1, 61), [0.4 * speed] * 60], atol=1e-4)


@pytest.mark.parametrize("said", [{"done": True}, {"interlock": Interlock("camera_blank", "it is black")}])
def test_it_holds_from_an_interlock_or_the_end_of_the_task_until_it_is_resumed(said):
    with Driver(ramp := Ramp(8), simulated_delay=1) as driver:
        run = drive(driver, 6)
        assert np.array_equal(np.concatenate([sent for sent in ramp.told if len(sent)]), run[:4])
        vars(ramp).update(said)
        last = drive(driver, 5, state=6)[-1]
        vars(ramp).update(done=False, interlock=None)
        assert last[1] == 0 and (drive(driver, 20, state=last[0]) == last).all()
        assert {name: getattr(driver, name) for name in said} == said and driver.stalls == 0
        driver.resume()
        assert driver.step({"t": 0}, last[:1])[0] == last[0] + 1


def test_a_state_that_the_policy_rejects_is_never_sent_as_a_target():
    with Driver(ramp := Ramp(8), simulated_delay=0) as driver:
        last = drive(driver, 6)[-1]
        ramp.interlock = Interlock("state_out_of_range", "it is in degrees")
        for _ in range(3):
            driver.resume()
            assert driver.step({"t": 0}, [57 * last[0]]).tolist() == [last[0], 0]


def test_a_task_that_is_done_at_once_moves_no_joint_that_the_state_does_not_show():
    (ramp := Ramp(8, motion=MOTION | {"leads": []})).done = True
    with Driver(ramp) as driver, pytest.raises(ValueError, match="no action is known"):
        driver.step({"t": 0}, [0])


@given(arrays(floating_dtypes(sizes=(16, 32, 64)) | integer_dtypes(), array_shapes(min_dims=0, min_side=0)))
def test_an_array_crosses_the_wire_unchanged(array):
    arrived = unpack(pack({"it": array.T}))["it"]
    assert arrived.dtype == array.dtype and np.array_equal(arrived, array.T, equal_nan=True)
