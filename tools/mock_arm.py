"""Runs LeRobot's rollout command with a mock arm added to its robots. `check_lerobot.py` starts this script."""

import json
import time
from dataclasses import dataclass

import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.scripts.lerobot_rollout import main

import objdream.client

JOINTS = [f"joint{n}.pos" for n in range(6)]
drivers = []
times = []
actions = []


@RobotConfig.register_subclass("mock_arm")
@dataclass
class MockArmConfig(RobotConfig):
    """The settings of the mock arm."""

    frames: str = ""
    """The path of a .npz file with the frames that each camera shows in a loop."""


class MockArm(Robot):
    """An arm that reaches each target instantly. It lists its joints in the reverse of the dataset's order."""

    config_class = MockArmConfig
    name = "mock_arm"
    action_features = dict.fromkeys(JOINTS[::-1], float)
    observation_features = action_features | dict.fromkeys(["front", "wrist"], (480, 640, 3))
    is_connected = False
    is_calibrated = True

    def __init__(self, config: MockArmConfig) -> None:
        super().__init__(config)
        self.frames = dict(np.load(config.frames))

    def connect(self, calibrate: bool = True) -> None:
        self.is_connected = True
        self.joints = {name: 10.0 * n for n, name in enumerate(JOINTS)}

    def get_observation(self) -> dict:
        return self.joints | {camera: frames[len(actions) % len(frames)] for camera, frames in self.frames.items()}

    def send_action(self, action: dict) -> dict:
        self.joints = dict(action)
        times.append(time.perf_counter())
        actions.append([action[name] for name in JOINTS])
        return action

    def disconnect(self) -> None:
        self.is_connected = False

    def calibrate(self) -> None:
        """Does nothing, because the mock arm needs no calibration."""

    configure = calibrate


class WatchedDriver(objdream.client.Driver):
    """A driver that adds itself to `drivers`, so that its stalls can be counted at the end."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        drivers.append(self)


if __name__ == "__main__":
    objdream.client.Driver = WatchedDriver
    main()
    print(json.dumps({"times": times, "actions": actions, "stalls": sum(driver.stalls for driver in drivers)}))
