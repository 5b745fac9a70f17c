"""The one description of a robot, and that commands do not depend on how its numbers are written."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from objdream.client import Driver
from objdream.client.limits import StepLimits
from objdream.core import ObjDreamError, open_dataset
from objdream.core.config.overrides import preset_config
from objdream.core.config.schema import DataConfig
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.joining import join_datasets
from objdream.core.data.motion import Motion
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.train.robot_statistics import measure_robot

NAMES = ["x", "y", "z", "yaw", "qx", "qy", "qz", "qw", "gripper"]
TURN = 2 * np.pi
HORIZON = 8
LENGTH = 60


def poses(episode, spin=0.3):
    """[LENGTH + 2, 9]: a hand that sways, with a heading about pi, and then closes."""
    time = np.arange(LENGTH + 2)[:, None]
    waves = np.sin(time / [9, 13, 7, 11, 8, 12, 10] + episode / 2)
    heading = np.pi + (spin * waves[:, 3:4] if spin < 1 else spin * time / LENGTH)
    turned = Rotation.from_rotvec([2.5, 0.5, 0] + 0.4 * waves[:, 4:]).as_quat()
    return np.hstack([[0.4, -0.2, 0.9] + 0.1 * waves[:, :3], heading, turned, time > 40])


def recorded(write, names=NAMES, spin=0.3, path="arm", **data):
    """Targets, and the states that follow them two rows behind, each as `write` has them."""
    pairs = [[write(part).astype(np.float32) for part in (poses(n, spin)[2:], poses(n, spin)[:-2])] for n in range(4)]
    episodes = [Episode(n, "go", *pair, {"front": None}) for n, pair in enumerate(pairs)]
    return Dataset(
        Path(path), "drawn", 10, episodes, action_names=names, state_names=names, settings=DataConfig(**data)
    )


class Writing:
    """One way to write the poses down: in an order, in units, with a wrap point and with signs."""

    def __init__(self, order=range(9), metre=1, turn=TURN, start=None, seed=None):
        self.order = list(order)
        self.start = start
        self.seed = seed
        self.scale = np.array([metre] * 3 + [turn / TURN] + [1] * 5)

    def __call__(self, values):
        values = values.copy()
        if self.start is not None:
            values[:, 3] = (values[:, 3] - self.start) % TURN + self.start
        if self.seed is not None:
            values[:, 4:8] *= np.random.default_rng(self.seed).choice([-1, 1], (len(values), 1))
        return (values * self.scale)[:, self.order]

    def physical(self, values):
        """The position, the heading's sine and cosine, the rotation matrix and the gripper."""
        values = values[:, np.argsort(self.order)] / self.scale
        matrix = Rotation.from_quat(values[:, 4:8]).as_matrix().reshape(-1, 9)
        return np.hstack([values[:, :3], np.sin(values[:, 3:4]), np.cos(values[:, 3:4]), matrix, values[:, 8:]])


def driven(writing, named, spin):
    """What a robot is sent by a policy whose network has learnt an episode, and always errs by the same."""
    dataset = recorded(writing, [NAMES[index] for index in writing.order] if named else [], spin)
    spec = PolicySpec.model_construct(**measure_robot(preset_config("tiny"), dataset, HORIZON))
    episode = dataset[1]
    error = 0.02 * (np.array(writing.order) < 4)

    def act(images, state, committed):
        learnt = spec.normalise_actions(episode.actions[images["t"] :][:HORIZON], state)
        assert np.abs(learnt).max() < 10 and np.abs(spec.model_state(state, state)).max() < 1.5
        return spec.motion.near(spec.commands(spec.restore_actions(learnt + error, state), learnt[:0], False), state)

    description = {"horizon": HORIZON, "fps": 10, "motion": spec.motion.model_dump(mode="json")}
    with Driver(SimpleNamespace(policy=SimpleNamespace(description=description), act=act), simulated_delay=0) as driver:
        sent = np.array([driver.step({"t": t}, episode.states[t]) for t in range(LENGTH - HORIZON)])
    steps = np.abs(np.diff(np.vstack([episode.states[:1], sent]), axis=0))[:, writing.order.index(3)]
    assert steps.max() < 0.1 * writing.scale[3] * TURN
    return writing.physical(sent)


@settings(max_examples=20)
@given(
    st.builds(
        Writing,
        st.permutations(range(9)),
        st.sampled_from([1, 1000]),
        st.sampled_from([TURN, 360]),
        st.sampled_from([-np.pi, 0]),
        st.none() | st.integers(0, 99),
    ),
    st.booleans(),
    st.sampled_from([0.3, 7]),
)
def test_commands_do_not_depend_on_order_units_wrap_point_or_quaternion_signs(writing, named, spin):
    sent = driven(writing, named, spin)
    np.testing.assert_allclose(sent, driven(Writing(), named, spin), atol=5e-3)
    np.testing.assert_allclose(sent, Writing().physical(poses(1, spin)[2:][: len(sent)]), atol=0.05)


def test_each_dimension_has_its_name_unit_kind_and_topology():
    motion = Motion.measure(recorded(Writing(metre=1000, turn=360, start=-np.pi, seed=0)))
    assert motion.kinds == ["target"] * 8 + ["gripper"] and motion.largest_change[3] < 2
    for space in motion.actions, motion.states:
        assert (space.names, space.units[2:5]) == (NAMES, ["mm", "deg", "quaternion"])
        assert (space.angles, space.quaternions) == ([(3, 360)], [[4, 5, 6, 7]])


@pytest.mark.parametrize("names", [[], ["x", "y", "z", "rx", "ry", "rz"]])
def test_an_axis_angle_that_changes_sign_at_half_a_turn_is_learnt_and_driven_smoothly(names):
    def write(values):
        turned = Rotation.from_rotvec([2.2, -2.2, 0] + 2 * (values[:, :3] - [0.4, -0.2, 0.9]))
        return np.hstack([values[:, :3], turned.as_rotvec()])

    dataset = recorded(write, names)
    motion = Motion.measure(dataset)
    assert np.ptp(dataset[0].actions[:, 3]) > 4 and max(motion.largest_change) < 0.05 and len(motion.joints) == 6
    sent = StepLimits(motion.model_dump()).limit_chunk(dataset[0].actions, None, dataset[0].states[0])
    errors = Rotation.from_rotvec(np.array(sent)[:, 3:]) * Rotation.from_rotvec(dataset[0].actions[:, 3:]).inv()
    assert errors.magnitude().max() < 1e-4 and np.abs(np.diff(sent, axis=0)).max() < 0.05


def test_a_joint_that_turns_far_a_switch_and_a_unit_vector_do_not_wrap():
    def write(values):
        direction = values[:, :3] / np.linalg.norm(values[:, :3], axis=1, keepdims=True)
        return np.column_stack([1700 * (values[:, 0] - 0.4), 6.2 * values[:, 8], direction, 0 * values[:, 0]])

    assert Motion.measure(recorded(write, ["wrist_roll", *"abcde"])).actions.rotations == []


def of_arm(extra_action, extra_state, names=()):
    """Three joints that follow their targets, and one more column."""
    pairs = [(poses(n)[2:, :3], poses(n)[:-2, :3]) for n in range(4)]
    rows = [(np.c_[actions, extra_action], np.c_[states, extra_state]) for actions, states in pairs]
    episodes = [
        Episode(n, "go", *(part.astype(np.float32) for part in own), {"front": None}) for n, own in enumerate(rows)
    ]
    return Dataset(Path("arm"), "drawn", 10, episodes, action_names=names, state_names=names)


SPEED = np.r_[np.zeros(10), 0.3 * np.sin(np.linspace(0, 3, 40)) + 0.01, np.zeros(10)]
SWAY = np.sin(np.arange(LENGTH) / 7)


@pytest.mark.parametrize(
    ("action", "state", "name", "kind"),
    [
        (SPEED, (SPEED.cumsum() - SPEED) / 10, "", "delta"),
        (SPEED, np.roll(SPEED, 1), "", "unknown"),
        (0.2 * (np.arange(LENGTH) % 10 == 5), 0 * SPEED, "", "unknown"),
        (SPEED, np.roll(SPEED, 1), "base_linear", "velocity"),
        (SWAY, np.roll(SWAY, 1), "wrist_twist", "target"),
        (SWAY, np.roll(SWAY, 1), "gripper_yaw", "target"),
    ],
)
def test_a_speed_is_never_held_as_a_target_nor_a_joint_sent_to_zero(action, state, name, kind):
    assert Motion.measure(of_arm(action, state, [*"abc", name] if name else [])).kinds[3] == kind


def test_a_command_is_never_paired_with_a_state_in_other_units():
    assert 3 not in Motion.measure(of_arm(50 + 50 * SWAY, 0.04 + 0.04 * np.roll(SWAY, 1))).joints


def test_an_action_keeps_its_own_zero_where_the_state_has_another():
    dataset = of_arm(-3 + 0.1 * SWAY, TURN - 3 + 0.1 * np.roll(SWAY, 1), [*"abc", "yaw"])
    given = DataConfig(dimensions=[{"action": 3, "state": 3, "period": TURN}])
    motion = Motion.measure(replace(dataset, settings=given))
    actions = dataset[0].actions
    states = dataset[0].states
    np.testing.assert_allclose(motion.near(actions, states[0]), actions, atol=1e-5)
    np.testing.assert_allclose(
        StepLimits(motion.model_dump()).limit_chunk(actions, None, states[0]), actions, atol=1e-5
    )


@pytest.mark.parametrize("spin", [0.3, 7])
def test_datasets_with_different_wrap_points_join_without_jumps(spin):
    both = join_datasets([recorded(Writing(start=start), spin=spin) for start in (-np.pi, 0)])
    assert Motion.measure(both).largest_change[3] < 0.2


def test_a_joint_that_one_task_leaves_idle_is_not_in_other_units():
    assert len(join_datasets([of_arm(size * SWAY, size * np.roll(SWAY, 1)) for size in (0.003, 0.1)])) == 8


def test_a_setting_overrides_each_guess():
    given = [
        {"action": "x", "kind": "velocity", "unit": "m/s"},
        {"action": "yaw", "state": 3, "period": 0},
        {"state": "z", "period": 4},
        {"action": [4, 5, 6, 7], "quaternion": False},
    ]
    motion = Motion.measure(recorded(Writing(start=-np.pi), dimensions=given))
    assert (motion.kinds[0], motion.actions.units[0], 0 in motion.joints) == ("velocity", "m/s", False)
    assert (motion.actions.rotations, motion.states.angles) == ([], [(2, 4)])
    assert Motion.measure(recorded(Writing(), deltas=[1])).kinds[:3] == ["target", "delta", "target"]
    with pytest.raises(ObjDreamError, match="no dimension 'yew': did you mean 'yaw'"):
        Motion.measure(recorded(Writing(), dimensions=[{"action": "yew", "period": 1}]))


@settings(max_examples=10)
@given(st.permutations(range(9)))
def test_named_columns_in_another_order_are_put_in_the_first_datasets(order):
    first = recorded(Writing())
    both = join_datasets([first, recorded(Writing(order), [NAMES[index] for index in order])])
    assert np.array_equal(both[4].actions, first[0].actions) and np.array_equal(both[4].states, first[0].states)


@pytest.mark.parametrize(
    ("other", "names", "message"),
    [
        (Writing(metre=1000), NAMES, r"state dimension \d \(.\) is 1000 times as large in other as in arm"),
        (Writing(turn=360), NAMES, r"3 \(yaw\) is 57 times"),
        (Writing([1, 2, 0, *range(3, 9)]), [], "columns are in different orders"),
    ],
)
def test_other_units_and_unnamed_columns_in_another_order_are_refused(other, names, message):
    with pytest.raises(ObjDreamError, match=message):
        join_datasets([recorded(Writing(), names), recorded(other, names, path="other")])


def test_sessions_in_different_units_within_one_dataset_are_refused():
    dataset = recorded(Writing())
    for episode in dataset.episodes[2:]:
        episode.states[:] *= 57
    with pytest.raises(ObjDreamError, match=r"as large in episode \d of arm as in episode [01]"):
        join_datasets([dataset])


def test_the_kinds_of_action_are_told_from_the_recorded_motion(tabletop):
    assert Motion.measure(open_dataset(tabletop)).kinds == ["delta"] * 3 + ["gripper"]
    rng = np.random.default_rng(0)
    joint = np.cumsum(rng.uniform(0, 1, (51, 1)), 0)
    dataset = Dataset(Path(), "", 10, [Episode(0, "", np.c_[joint[1:], rng.normal(size=50)], joint[:-1], {})])
    motion = Motion.measure(dataset)
    assert motion.kinds == ["target", "unknown"] and 0 < motion.leads[0][2] < motion.leads[0][3] < 1
    moves = rng.normal(size=(51, 2))
    opening = np.sin(joint / 5)
    states = np.c_[np.cumsum(moves, 0), opening]
    reaching = Dataset(Path(), "", 10, [Episode(0, "", np.c_[moves, opening][1:], states[:-1], {})])
    assert Motion.measure(reaching).kinds == ["delta", "delta", "target"]


@pytest.mark.parametrize("name", ["piper_real_v30", "g1_real_v21", "gr1_sim_v20"])
def test_every_joint_of_an_arm_is_a_target_with_a_limited_first_step(shared_data, name):
    motion = Motion.measure(dataset := open_dataset(shared_data / name))
    assert set(motion.kinds) <= {"target", "gripper"}
    # The GR1's hands take commands of -3 and 3, which are no angles of their joints.
    assert len(motion.kinds) - len(motion.leads) == (6 if name == "gr1_sim_v20" else 0)
    assert np.allclose(motion.unwrapped_rows(dataset).actions, np.concatenate([episode.actions for episode in dataset]))


def test_liberos_rotations_are_never_repeated_and_a_folded_one_is_read_as_it_was_recorded(shared_data):
    motion = Motion.measure(dataset := open_dataset(shared_data / "libero_scripted_v21"))
    folded = dataset[0].states.copy()
    folded[:, 3:6] = Rotation.from_rotvec(folded[:, 3:6]).as_rotvec()
    assert "target" not in motion.kinds[:6] and folded[:, 3].min() < -3
    np.testing.assert_allclose(motion.states.nearest(folded), dataset[0].states, atol=1e-4)
