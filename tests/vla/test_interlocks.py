"""Tests of the interlocks on synthetic robots. end_to_end/test_learning.py tests them in closed loop."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdream.core import ObjDreamError, open_dataset
from objdream.core.config.overrides import preset_config
from objdream.core.config.schema import InterlocksConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.vla import Policy
from objdream.vla.inference.interlocks.calibration import calibrate
from objdream.vla.inference.interlocks.cameras import subsample_frames
from objdream.vla.inference.interlocks.monitor import InterlockMonitor, ObservationValidator
from objdream.vla.inference.rollout import NO_INTERLOCKS
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.train.robot_statistics import measure_robot
from tests.support import objdream

LENGTH = 80
HORIZON = 8
NO_ACTIONS = np.zeros((0, 3))
WALL = np.linspace([40, 60, 90], [200, 150, 60], 96)[:, None].repeat(128, 1)


def pictures(state):
    """Returns two frames: a red hand in front of a wall, and that hand's view of green stripes."""
    front = WALL.copy()
    x, y = np.round([56, 40] + 30 * state[:2]).astype(int)
    front[y : y + 16, x : x + 16] = 230, 20, 20
    wrist = np.full_like(front, 60)
    wrist[30:, :, 1] = 150 + 80 * np.sin(np.arange(128) / 20 + state[0] + 2 * state[1])
    wrist[30:, :, 0] += 30 * state[0]
    return [front.astype(np.uint8), wrist.astype(np.uint8)]


def demonstration(number, is_delta):
    """Returns actions [T, 3] and states [T, 3]. The gripper closes half way, on something that keeps it half open."""
    places = np.sin(np.arange(LENGTH + 1)[:, None] / [9, 13] + [number, 2 * number])
    moves = places[1:] - is_delta * places[:-1]
    closed = np.arange(LENGTH + 1) > LENGTH // 2
    states = np.column_stack([places, 0.08 - 0.04 * closed])[:-1]
    return np.column_stack([moves, closed[1:]]).astype(np.float32), states.astype(np.float32)


@pytest.fixture(scope="module", params=[True, False], ids=["deltas", "targets"])
def robot(request):
    episodes = [Episode(n, "go", *demonstration(n, request.param), {}) for n in range(6)]
    dataset = Dataset(Path("drawn"), "drawn", 10, episodes)
    fields = measure_robot(preset_config("tiny"), dataset, HORIZON)
    spec = PolicySpec.model_construct(cameras=dict.fromkeys(["front", "wrist"]), fps=10, **fields)
    grids = [
        (n, subsample_frames(np.array([pictures(state) for state in episode.states])))
        for n, episode in enumerate(dataset)
    ]
    grids[0][1][0] = 0  # the cameras were still starting
    hidden = [np.array([[False], [True], [True], [False]])]
    return request.param, ObservationValidator(spec, calibrate(spec, spec.motion.rows(dataset), grids, hidden))


def watched(robot, number, stride, spoil=None, begins=0, tells=False):
    """Returns the step and the interlock of the first hold, and the monitor. The robot runs `stride` of each chunk."""
    is_delta, checks = robot
    actions, states = demonstration(number, is_delta)
    monitor = InterlockMonitor(checks, InterlocksConfig())
    for t in range(0, LENGTH - HORIZON, stride):
        seen = [*pictures(states[t]), states[t].astype(float)]
        if spoil and t >= begins:
            seen = spoil(seen, [*pictures(states[begins]), states[begins].astype(float)])
        if fault := monitor.observe(seen[:2], seen[2], actions[t - stride : t] if tells and t else None):
            return t, fault, monitor
        # A policy plans from the state that it is given.
        monitor.commands.chunk = actions[t : t + HORIZON] + (not is_delta) * (seen[2] - states[t]) * [1, 1, 0]
    return None, None, monitor


@given(st.floats(0, 6), st.integers(1, HORIZON), st.booleans(), st.floats(0.5, 1.1))
def test_a_sound_episode_is_never_held_however_much_of_each_chunk_is_run(robot, number, stride, tells, light):
    def dimmed(now, _):
        return [*((light * frame).astype(np.uint8) for frame in now[:2]), now[2]]

    assert watched(robot, number, stride, dimmed, 0, tells)[1] is None


FAULTS = {
    "black": ("camera_blank", lambda now, _: [now[0] // 40, *now[1:]]),
    "grey": ("camera_blank", lambda now, _: [now[0], 0 * now[1] + 128, now[2]]),
    "frozen": ("camera_frozen", lambda now, then: [then[0], *now[1:]]),
    "swapped": ("camera_swapped", lambda now, _: [now[1], now[0], now[2]]),
    "twice the same": ("camera_swapped", lambda now, _: [now[0], now[0], now[2]]),
    "upside down": ("camera_flipped", lambda now, _: [now[0], now[1][::-1], now[2]]),
    "BGR": ("camera_bgr", lambda now, _: [now[0][..., ::-1], *now[1:]]),
    "frozen state": ("state_frozen", lambda now, then: [*now[:2], then[2]]),
    "state in other units": ("state_out_of_range", lambda now, _: [*now[:2], 1000 * now[2]]),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("begins", [0, 21])
def test_a_fault_is_named_within_half_a_second(robot, name, begins):
    reason, spoil = FAULTS[name]
    step, fault, _ = watched(robot, 0.5, 2, spoil, begins)
    assert fault.reason == reason and begins <= step <= begins + 5


@pytest.mark.parametrize(
    "spoil",
    [
        lambda now, _: [*now[:2], now[2] + [2, 0, 0]],
        lambda now, then: [*now[:2], then[2] + np.random.default_rng(now[0].sum()).normal(0, 1e-3, 3)],
    ],
    ids=["jump", "noisy but stuck"],
)
def test_a_state_that_jumps_or_sticks_is_not_following(robot, spoil):
    assert watched(robot, 0.5, 2, spoil, 10, tells=True)[1].reason == "state_not_following"


@given(st.lists(st.floats(0, 6), min_size=2, max_size=4))
def test_a_client_that_starts_new_episodes_without_saying_so_is_not_held(robot, numbers):
    monitor = InterlockMonitor(robot[1], InterlocksConfig(wiring=False))
    monitor.spans_episodes = True
    for actions, states in (demonstration(number, robot[0]) for number in numbers):
        for t in range(0, 8, 2):
            assert monitor.observe(pictures(states[t]), states[t].astype(float), None) is None
            monitor.commands.chunk = actions[t : t + HORIZON]


def test_a_movement_against_the_commands_holds_until_a_new_episode(robot):
    step, fault, monitor = watched(robot, 0.5, 2, lambda now, then: [*now[:2], 2 * then[2] - now[2]], 20)
    if robot[0]:
        assert fault.reason == "state_not_following" and step <= 24
        assert monitor.observe(pictures(monitor.states.state), monitor.states.state, None) == fault


def test_a_robot_that_is_sent_to_and_fro_between_two_calls_is_not_blocked(robot):
    is_delta = robot[0]
    monitor = watched(robot, 0.5, 2)[2]
    state = monitor.states.state
    for call in range(12):
        moves = np.tile([[0.1, 0, 0], [-0.1, 0, 0]], (HORIZON // 2, 1))
        monitor.commands.chunk = [0, 0, 1] + (moves if is_delta else moves.cumsum(0) + state * [1, 1, 0])
        assert monitor.observe(pictures(state), state + 1e-4 * call, None) is None


def test_a_hold_keeps_targets_and_the_grasp_and_stops_movements(robot):
    is_delta = robot[0]
    step, fault, monitor = watched(robot, 0.5, 3, FAULTS["black"][1], 42)
    last = demonstration(0.5, is_delta)[0][step - 1]
    expected = [0, 0, 1] if is_delta else last
    np.testing.assert_allclose(monitor.holding_chunk(fault, NO_ACTIONS), [expected] * HORIZON, atol=1e-6)
    for row, grip in (0, 0), (50, 1):  # in a first call, only the state can tell
        state = demonstration(0.5, is_delta)[1][row].astype(float)
        monitor = InterlockMonitor(robot[1], InterlocksConfig())
        fault = monitor.observe([0 * WALL.astype(np.uint8)] * 2, state, None)
        expected = [*(not is_delta) * state[:2], grip]
        np.testing.assert_allclose(monitor.holding_chunk(fault, NO_ACTIONS), [expected] * HORIZON, atol=1e-6)


@pytest.mark.parametrize("name", ["frozen state", "state in other units"])
@pytest.mark.parametrize(("stride", "tells"), [(1, False), (HORIZON, False), (3, True)])
def test_with_a_faulty_state_the_robot_is_held_at_its_last_command(robot, name, stride, tells):
    step, fault, monitor = watched(robot, 0.5, stride, FAULTS[name][1], 24, tells)
    last = demonstration(0.5, robot[0])[0][step - 1] if tells else monitor.commands.chunk[stride - 1]
    np.testing.assert_allclose(monitor.holding_chunk(fault, NO_ACTIONS)[0], last * [*[not robot[0]] * 2, 1], atol=1e-6)


def test_a_long_hold_of_a_sagging_arm_ends_with_its_cause(robot):
    _, fault, monitor = watched(robot, 0.5, 2, FAULTS["black"][1], 10)
    for _ in range(60):
        monitor.commands.chunk = monitor.holding_chunk(fault, NO_ACTIONS)
        state = monitor.commands.last_action * [1, 1, 0] + [-0.05, 0, 0.08] if not robot[0] else monitor.states.state
        assert monitor.observe([0 * WALL.astype(np.uint8)] * 2, state, None) == fault
    assert monitor.observe(pictures(state), state, None) is None


def test_a_monitor_reads_no_input_when_all_interlocks_are_off(robot):
    assert InterlockMonitor(robot[1], NO_INTERLOCKS).observe(None, None, None) is None


def test_a_copy_of_a_monitor_leaves_the_original_unchanged(robot):
    monitor = watched(robot, 0.5, 2)[2]
    before = pickle.dumps(monitor)
    trial = monitor.copy()
    state = monitor.states.state + np.array([2, 0, 0])
    assert trial.observe(pictures(monitor.states.state), state, None)
    trial.observe_objects(["cup"], np.array([False]))
    trial.record_chunk(np.zeros((HORIZON, 3)))
    assert pickle.dumps(monitor) == before


def test_radians_are_refused_where_training_had_degrees():
    rows = [[np.degrees(part + 2) for part in demonstration(n, False)] for n in range(2)]
    dataset = Dataset(Path("drawn"), "drawn", 10, [Episode(n, "go", *arrays, {}) for n, arrays in enumerate(rows)])
    fields = measure_robot(preset_config("tiny"), dataset, HORIZON)
    spec = PolicySpec.model_construct(cameras=dict.fromkeys(["front", "wrist"]), fps=10, **fields)
    grids = [(0, subsample_frames(np.array([pictures(np.zeros(3))] * LENGTH)))]
    checks = ObservationValidator(spec, calibrate(spec, spec.motion.rows(dataset), grids)).states
    assert checks.check_range(1.3 * rows[0][1][0]) is None
    assert "radians where training had degrees" in checks.check_range(np.radians(rows[0][1][0])).message


def test_an_object_may_be_hidden_for_as_long_as_in_training_and_a_little_more(robot):
    monitor = watched(robot, 0.5, 2, tells=True)[2]
    shown = [False] * 3 + [True] + [False] * 20
    faults = [monitor.observe_objects(["cup"], np.array([is_visible])) for is_visible in shown]
    limit = 1.25 * 2 * robot[1].spec.replan + 5
    assert [bool(fault) for fault in faults] == [False] * 4 + [2 * calls > limit for calls in range(1, 21)]
    assert faults[-1].reason == "object_out_of_sight" and "'cup'" in faults[-1].message


@pytest.fixture(scope="module")
def saved(trained_run, tmp_path_factory):
    objdream("save", folder := tmp_path_factory.mktemp("saved") / "policy", "--run", trained_run)
    return Policy.load(folder, precision="float32")


@pytest.fixture(scope="module")
def call(tabletop):
    episode = open_dataset(tabletop)[0]
    return episode.instruction, {camera: episode.frame(camera, 0) for camera in episode.cameras}, episode.states[0]


def test_a_plainly_saved_policy_holds_and_then_goes_on_as_if_it_had_not_seen_the_fault(saved, call):
    instruction, images, state = call
    noise = np.zeros((4, 4))
    rollout = saved.start(instruction)
    held = rollout.act(dict(zip(images, reversed(images.values()), strict=True)), state)
    assert rollout.interlock.reason == "camera_swapped" and not held.any()
    assert np.array_equal(
        rollout.act(images, state, noise=noise), saved.start(instruction).act(images, state, noise=noise)
    )
    assert rollout.interlock is None
    with pytest.raises(ObjDreamError, match="dataset's units"):
        saved.start(instruction).act(images, 1000 * state)


def test_objects_that_training_never_had_are_not_reached_for(saved, call):
    instruction, images, state = call
    target, destination = saved.spec.phrases.most_common_phrases(instruction)

    def reason(phrases, **options):
        (rollout := saved.start(instruction, phrases, **options)).act(images, state)
        return rollout.interlock and rollout.interlock.reason

    assert reason([target, "stapler"]) == reason(["silver " + target.split()[1]]) == reason([]) == "object_unknown"
    assert reason([f"small {target}", destination.split()[1]]) is reason(["stapler"], interlocks=False) is None
