"""A scripted demonstrator. It acts on the present state alone, so it also shows how to recover from a slip."""

import numpy as np

from objdream.sim.environment import Attempt, ScriptedExpert
from objdream.sim.recorder import Demonstration, Robot
from objdream.sim.tabletop import world as tabletop
from objdream.sim.tabletop.world import MAX_MOVE_M, OPEN_M, Tabletop

GRASP_Z, RELEASE_Z, TRAVEL_Z = 0.022, 0.036, 0.085
OPEN, CLOSE = 0.0, 1.0
NOISE_M = 0.005  # added to each move but not recorded, so that demonstrations show how to correct an error
CLOSING_STEPS = 2  # recorded after success, to show the hand leaving
MISS_SHARE = 0.3  # of demonstrations, in which the first grasp is made to miss, to show how to try again
MIN_VISIBLE_PIXELS = 40
PAUSE_BEFORE_STEP = 12  # which the shortest demonstrations reach


class TabletopExpert(ScriptedExpert):
    def __init__(self, absolute: bool = False, pause_s: float = 0) -> None:
        """Actions are `absolute` targets or else moves. Each demonstration stands still once, for `pause_s`."""
        self.world, self.absolute, self.pause = Tabletop(), absolute, round(pause_s * tabletop.FPS)
        names = tabletop.ABSOLUTE_ACTION_NAMES if absolute else tabletop.ACTION_NAMES
        cameras = list(tabletop.CAMERAS)
        self.robot = Robot("tabletop", tabletop.FPS, cameras, tabletop.IMAGE_SIZE, tabletop.STATE_NAMES, names)

    def attempt(self, episode: int, rng: np.random.Generator) -> Attempt | None:
        world = self.world
        world.reset(rng)
        masks = world.masks()
        if min(map(np.count_nonzero, masks.values())) < MIN_VISIBLE_PIXELS:
            return None
        images, states, actions, closing, gripper = [], [], [], 0, OPEN
        pause_at, miss, missing = (
            rng.integers(PAUSE_BEFORE_STEP),
            _miss(rng) if rng.random() < MISS_SHARE else [],
            False,
        )
        for step in range(tabletop.MAX_STEPS + self.pause):
            closing += world.succeeded()
            images.append(world.images())
            states.append(world.state())
            is_paused = 0 <= step - pause_at < self.pause
            move = np.array([0, 0, 0, gripper], np.float32) if is_paused else demonstrate(world)
            gripper = move[3]
            actions.append(move + self.absolute * states[-1] * np.array([1, 1, 1, 0], np.float32))
            if closing == CLOSING_STEPS:
                shown = Demonstration(world.task.instruction(), images, np.stack(states), np.stack(actions))
                return Attempt(shown, masks)
            missing |= gripper == CLOSE
            if not is_paused:
                move = miss.pop(0) if miss and missing else move + np.append(rng.normal(0, NOISE_M, 3), 0)
            world.step(move)
        return None


def _miss(rng: np.random.Generator) -> list[np.ndarray]:
    """Carried out in place of what is recorded: the hand slips past the target, closes, and may go on for a while."""
    away = [[*rng.uniform(-0.03, 0.03, 2), 0.03, CLOSE]] * rng.integers(3)
    return list(np.array([[0, rng.choice([-1, 1]) * MAX_MOVE_M, 0.01, OPEN], [0, 0, 0, CLOSE], *away]))


def demonstrate(world: Tabletop) -> np.ndarray:
    """float32 [4]: the next action."""
    *_, opening = world.state()
    hand, target = world.position("hand"), world.position(world.task.target)
    if world.succeeded():
        return _toward(hand, hand[:2], TRAVEL_Z, OPEN)

    holding = 0.03 < opening < 0.7 * OPEN_M and np.linalg.norm(target - hand) < 0.025
    goal = world.position(world.task.destination) if holding else target
    distance = float(np.linalg.norm(goal[:2] - hand[:2]))
    if holding:
        arrived = distance < 0.02 and hand[2] < RELEASE_Z + 0.015
        return _toward(hand, goal[:2], _funnel(distance - 0.03, RELEASE_Z), OPEN if arrived else CLOSE)
    if opening < 0.7 * OPEN_M:  # closed on nothing
        return _toward(hand, hand[:2], TRAVEL_Z, OPEN)
    arrived = distance < 0.013 and hand[2] < GRASP_Z + 0.012
    return _toward(hand, goal[:2], _funnel(distance - 0.015, GRASP_Z), CLOSE if arrived else OPEN)


def _funnel(distance: float, lowest: float) -> float:
    """The height to keep at some distance from the goal."""
    return float(np.clip(lowest + 2.5 * distance, lowest, TRAVEL_Z))


def _toward(hand: np.ndarray, place: np.ndarray, height: float, gripper: float) -> np.ndarray:
    across = place - hand[:2]
    rise = height - hand[2]
    # A hand well below its height goes up before it goes across, to clear what is in the way.
    speed = MAX_MOVE_M * np.clip(1.6 - rise / MAX_MOVE_M, 0.2, 1)
    across *= speed / max(speed, np.linalg.norm(across))
    return np.array([*across, np.clip(rise, -MAX_MOVE_M, MAX_MOVE_M), gripper], np.float32)
