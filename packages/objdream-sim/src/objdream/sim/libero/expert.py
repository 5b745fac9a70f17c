"""A scripted expert for LIBERO's Object suite. It acts on the current state alone, so it retries a failed grasp."""

import itertools

import numpy as np
from scipy.spatial.transform import Rotation

from objdream.core.data.phrases import GRIPPER
from objdream.sim.environment import Attempt, ScriptedExpert
from objdream.sim.libero.benchmark import MAX_STEPS, OBJECT_SUITE
from objdream.sim.libero.simulator import AGENT_VIEW, FPS, HAND, WRIST_VIEW, Simulator
from objdream.sim.recorder import Demonstration, Robot

ACTION_REPEAT = 4  # simulator steps for each action. On a CPU, rendering takes most of the time, and this quarters it
SIZE = 128
MIN_VISIBLE_PIXELS = 12
TASKS = 10
EPISODES_PER_TURN = 2  # the tasks take turns. A turn has a standard scene and then a shuffled one
CAMERAS = {"observation.images.agentview": AGENT_VIEW, "observation.images.wrist": WRIST_VIEW}
NOISE = 0.08  # added to each move but not recorded, so that demonstrations show how to correct an error
GAIN = 15
TURN_GAIN = 1.5
MAX_SPEED = 0.9
MAX_TURN_SPEED = 0.6
TRAVEL_Z = 0.22
GRASP_DEPTH_M = 0.03
CLEARANCE_M = 0.04
OPEN = -1
CLOSE = 1
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


class LiberoExpert(ScriptedExpert):
    """Demonstrates the tasks of the Object suite, in newly drawn scenes."""

    robot = Robot(
        "libero_panda",
        FPS // ACTION_REPEAT,
        list(CAMERAS),
        (SIZE, SIZE),
        ("x", "y", "z", "rx", "ry", "rz", "left_finger", "right_finger"),
        ("dx", "dy", "dz", "drx", "dry", "drz", "gripper"),
    )

    def __init__(self) -> None:
        # The arm starts with the noise that the benchmark's own initial states have. None of those states is used.
        self.simulator = Simulator(SIZE, initialization_noise="default")

    def attempt(self, episode: int, rng: np.random.Generator) -> Attempt | None:
        simulator = self.simulator
        task = episode // EPISODES_PER_TURN % TASKS
        simulator.reset(OBJECT_SUITE, task, int(rng.integers(2**32)))
        if episode % EPISODES_PER_TURN:
            simulator.shuffle_places(rng)
        simulator.settle()
        names = {name.rpartition("_")[0].replace("_", " "): name for name in simulator.env.obj_of_interest}
        masks = simulator.masks(names | {GRIPPER: HAND})
        if min(map(np.count_nonzero, masks.values())) < MIN_VISIBLE_PIXELS:
            return None
        controller = _Controller(simulator)
        images = []
        states = []
        actions = []
        for _ in range(MAX_STEPS[OBJECT_SUITE] // ACTION_REPEAT):
            images.append({name: simulator.render(camera) for name, camera in CAMERAS.items()})
            states.append(simulator.state())
            actions.append(controller.act())
            if simulator.step(actions[-1] + np.pad(rng.normal(0, NOISE, 3), (0, 4)), ACTION_REPEAT):
                instruction = simulator.suite(OBJECT_SUITE).get_task(task).language
                return Attempt(Demonstration(instruction, images, np.stack(states), np.stack(actions)), masks)
        return None


class _Controller:
    """The controller of one episode, which picks up the target and drops it in the basket."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.target, self.basket = simulator.env.obj_of_interest
        size = np.ptp(self._box(self.target), axis=0)
        yaw = np.pi / 2 if size[1] > 0.06 and size[0] < size[1] - 0.01 else 0  # grasps the narrower side
        self.turn = Rotation.from_rotvec([0, 0, yaw]) * Rotation.from_rotvec([np.pi, 0, 0])

    def act(self) -> np.ndarray:
        """Returns the next action, float32 [7]."""
        env = self.simulator.env
        hand = self.simulator.state()[:3]
        low, high = self._box(self.target)
        basket = self._box(self.basket)
        place = (low + high)[:2] / 2
        is_open = np.ptp(self.simulator.state()[6:]) > 0.074
        across = basket.mean(0)[:2] - place
        distance = float(np.linalg.norm(across))
        hand_above_base = hand[2] - low[2]
        if env._check_grasp(env.robots[0].gripper, env.objects_dict[self.target]):
            height = basket[1, 2] + hand_above_base + np.clip(3 * distance - 0.1, -0.04, CLEARANCE_M)
            arrived = distance < 0.025 and low[2] < basket[1, 2] - 0.01
            return self._toward(across, height - hand[2], OPEN if arrived else CLOSE)
        if distance < 0.05:  # the target has been released over the basket
            return self._toward(np.zeros(2), 0, OPEN)
        grasp_z = max(high[2] - GRASP_DEPTH_M, low[2] + 0.01)
        distance = float(np.linalg.norm(place - hand[:2]))
        arrived = distance < 0.012 + 0.01 * (not is_open) and hand[2] < grasp_z + 0.012
        height = np.clip(grasp_z + 4 * (distance - 0.012), grasp_z, TRAVEL_Z)
        return self._toward(place - hand[:2], height - hand[2], CLOSE if arrived else OPEN)

    def _toward(self, across: np.ndarray, rise: float, gripper: int) -> np.ndarray:
        # A hand well below its height goes up before it goes across, to clear what is in the way.
        speed = MAX_SPEED * np.clip(1.5 - GAIN * rise, 0.1, 1)
        across = GAIN * across * speed / max(speed, GAIN * np.linalg.norm(across))
        turn = (self.turn * Rotation.from_rotvec(self.simulator.state()[3:6]).inv()).as_rotvec()
        turn = np.clip(TURN_GAIN * turn, -MAX_TURN_SPEED, MAX_TURN_SPEED)
        return np.array([*across, np.clip(GAIN * rise, -MAX_SPEED, MAX_SPEED), *turn, gripper], np.float32)

    def _box(self, name: str) -> np.ndarray:
        """Returns the lowest and the highest corner [2, 3] of the box around a body's collision shapes."""
        model = self.simulator.model
        data = self.simulator.data
        corners = [
            (model.geom_aabb[geom, :3] + _CORNERS * model.geom_aabb[geom, 3:]) @ data.geom_xmat[geom].reshape(3, 3).T
            + data.geom_xpos[geom]
            for geom in self.simulator.geoms(name)
            if model.geom_group[geom] == 0
        ]
        return np.stack([np.min(corners, axis=(0, 1)), np.max(corners, axis=(0, 1))])
