"""What is measured from a dataset's actions and states before training."""

from pathlib import Path

import numpy as np
import pytest

from objdream.core.config.overrides import override
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.defaults import choose_augmentations, choose_horizon, choose_replan
from objdream.core.data.disturbances import actuation_noise, disturbed_steps
from objdream.core.data.motion import Motion


def recorded(carry_out, episodes=20, length=40, fps=10):
    """A robot that is sent deltas. `carry_out` gives what it really moves, from the episode's number and its deltas."""
    rng = np.random.default_rng(0)
    made = []
    for index in range(episodes):
        deltas = np.sin(np.arange(length)[:, None] * 8 / length + rng.uniform(0, 6, 2))
        moves = carry_out(index, deltas.copy())
        made.append(Episode(index, "go", deltas.astype(np.float32), (moves.cumsum(0) - moves).astype(np.float32), {}))
    return Dataset(Path("drawn"), "drawn", fps, made)


def noise_of(dataset):
    motion = Motion.measure(dataset)
    return actuation_noise(motion.rows(dataset), motion.gains, np.ones(800, bool))


def exactly(_, deltas):
    return deltas


@pytest.mark.parametrize(("length", "fps", "horizon"), [(300, 30, 30), (40, 10, 10), (12, 10, 6)])
def test_the_horizon_is_a_second_or_half_a_demonstration(length, fps, horizon):
    dataset = recorded(exactly, length=length, fps=fps)
    assert choose_horizon(Config(), dataset) == horizon
    assert choose_horizon(override(Config(), {"policy.horizon_s": 2}), dataset) == 2 * fps


def test_a_fast_robot_replans_sooner_and_a_small_dataset_is_augmented_more():
    fast = recorded(exactly, length=12)
    slow = recorded(exactly, length=600)
    assert choose_replan(fast, 30) <= 2 and choose_replan(slow, 30) == 15
    unset = override(Config(), {"stage2.augmentations": None})
    assert [choose_augmentations(unset, dataset) for dataset in (fast, slow)] == [4, 1]


@pytest.mark.parametrize(("every", "expected"), [(5, [10, 210, 410, 610]), (1, [])])
def test_a_slip_is_a_disturbance_unless_it_is_part_of_the_task(every, expected):
    def slipping(index, deltas):
        deltas[10, 0] += 1.5 * (index % every == 0)
        return deltas

    dataset = recorded(slipping)
    assert (
        np.flatnonzero(disturbed_steps(Motion.measure(dataset).rows(dataset), np.ones(800, bool))).tolist() == expected
    )


def test_injected_noise_is_measured_in_the_actions_units_and_lag_or_contact_is_not():
    noise = np.random.default_rng(1).normal(0, 0.1, (20, 40))

    def noisy_and_blocked(index, deltas):
        return 0.05 * np.column_stack([deltas[:, 0] + noise[index], deltas[:, 1].clip(-0.5)])

    measured = noise_of(recorded(noisy_and_blocked)).reshape(20, 40, 2)
    np.testing.assert_allclose(measured[:, :-1, 0], noise[:, :-1], atol=0.02)
    assert not measured[..., 1].any()
    lagging = recorded(lambda _, deltas: (deltas + np.roll(deltas, 1, 0)) / 2)
    assert not noise_of(lagging).any()
