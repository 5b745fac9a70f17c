"""The tabletop's scripted expert. It acts on the current state alone, so it also shows how to retry a failed grasp."""

import numpy as np

from objdream.sim.environment import Attempt, ScriptedExpert
from objdream.sim.recorder import Demonstration, Robot
from objdream.sim.tabletop.simulator import (
    ABSOLUTE_ACTION_NAMES,
    ACTION_NAMES,
    CAMERAS,
    FPS,
    IMAGE_SIZE,
    MAX_MOVE_M,
    MAX_STEPS,
    OPEN_M,
    STATE_NAMES,
    Tabletop,
)

GRASP_Z = 0.022
RELEASE_Z = 0.036
TRAVEL_Z = 0.085
OPEN = 0.0
CLOSE = 1.0
NOISE_M = 0.005  # added to each move but not recorded, so that demonstrations show how to correct an error
CLOSING_STEPS = 2  # the steps that are recorded after a success, to show the hand leaving
MISS_PROBABILITY = 0.3  # the first grasp is sometimes made to miss, to show how to try again
MIN_VISIBLE_PIXELS = 40
PAUSE_BEFORE_STEP = 12  # even the shortest demonstrations reach this step


class TabletopExpert(ScriptedExpert):
    """Demonstrates the tabletop's pick-and-place task."""

    def __init__(self, absolute: bool = False, pause_s: float = 0) -> None:
        """Records target positions if `absolute`, and otherwise moves. Each episode pauses for `pause_s` seconds."""
        self.simulator = Tabletop()
        self.absolute = absolute
        self.pause = round(pause_s * FPS)
        names = ABSOLUTE_ACTION_NAMES if absolute else ACTION_NAMES
        cameras = list(CAMERAS)
        self.robot = Robot("tabletop", FPS, cameras, IMAGE_SIZE, STATE_NAMES, names)

    def attempt(self, episode: int, rng: np.random.Generator) -> Attempt | None:
        simulator = self.simulator
        simulator.reset(rng)
        masks = simulator.masks()
        if min(map(np.count_nonzero, masks.values())) < MIN_VISIBLE_PIXELS:
            return None
        images = []
        states = []
        actions = []
        steps_since_success = 0
        gripper = OPEN
        pause_start = rng.integers(PAUSE_BEFORE_STEP)
        miss_moves = _miss_moves(rng) if rng.random() < MISS_PROBABILITY else []
        has_closed = False
        for step in range(MAX_STEPS + self.pause):
            steps_since_success += simulator.succeeded()
            images.append(simulator.images())
            states.append(simulator.state())
            is_paused = 0 <= step - pause_start < self.pause
            move = np.array([0, 0, 0, gripper], np.float32) if is_paused else demonstrate(simulator)
            gripper = move[3]
            actions.append(move + self.absolute * states[-1] * np.array([1, 1, 1, 0], np.float32))
            if steps_since_success == CLOSING_STEPS:
                demonstration = Demonstration(simulator.task.instruction(), images, np.stack(states), np.stack(actions))
                return Attempt(demonstration, masks)
            has_closed |= gripper == CLOSE
            if not is_paused:
                is_missing = has_closed and miss_moves
                move = miss_moves.pop(0) if is_missing else move + np.append(rng.normal(0, NOISE_M, 3), 0)
            simulator.step(move)
        return None


def _miss_moves(rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the moves of a missed grasp, which are run in place of the recorded actions.

    The hand moves sideways past the target and closes, and may then move on for up to two steps.
    """
    away = [[*rng.uniform(-0.03, 0.03, 2), 0.03, CLOSE]] * rng.integers(3)
    return list(np.array([[0, rng.choice([-1, 1]) * MAX_MOVE_M, 0.01, OPEN], [0, 0, 0, CLOSE], *away]))


def demonstrate(simulator: Tabletop) -> np.ndarray:
    """Returns the expert's next action, float32 [4]."""
    *_, opening = simulator.state()
    hand = simulator.position("hand")
    target = simulator.position(simulator.task.target)
    if simulator.succeeded():
        return _toward(hand, hand[:2], TRAVEL_Z, OPEN)

    holding = 0.03 < opening < 0.7 * OPEN_M and np.linalg.norm(target - hand) < 0.025
    goal = simulator.position(simulator.task.destination) if holding else target
    distance = float(np.linalg.norm(goal[:2] - hand[:2]))
    if holding:
        arrived = distance < 0.02 and hand[2] < RELEASE_Z + 0.015
        return _toward(hand, goal[:2], _approach_height(distance - 0.03, RELEASE_Z), OPEN if arrived else CLOSE)
    if opening < 0.7 * OPEN_M:  # the gripper has closed on nothing
        return _toward(hand, hand[:2], TRAVEL_Z, OPEN)
    arrived = distance < 0.013 and hand[2] < GRASP_Z + 0.012
    return _toward(hand, goal[:2], _approach_height(distance - 0.015, GRASP_Z), CLOSE if arrived else OPEN)


def _approach_height(distance: float, lowest: float) -> float:
    """Returns the height for the hand at a horizontal `distance` from its goal. It descends as it comes closer."""
    return float(np.clip(lowest + 2.5 * distance, lowest, TRAVEL_Z))


def _toward(hand: np.ndarray, place: np.ndarray, height: float, gripper: float) -> np.ndarray:
    across = place - hand[:2]
    rise = height - hand[2]
    # A hand well below its height goes up before it goes across, to clear what is in the way.
    speed = MAX_MOVE_M * np.clip(1.6 - rise / MAX_MOVE_M, 0.2, 1)
    across *= speed / max(speed, np.linalg.norm(across))
    return np.array([*across, np.clip(rise, -MAX_MOVE_M, MAX_MOVE_M), gripper], np.float32)
