"""LeRobot's own rollout command with a mock arm among its robots, which `check_lerobot.py` runs."""

import json
import time
from dataclasses import dataclass

import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.scripts.lerobot_rollout import main

import objdream.client

JOINTS = [f"joint{n}.pos" for n in range(6)]
drivers, times, actions = [], [], []


@RobotConfig.register_subclass("mock_arm")
@dataclass
class MockArmConfig(RobotConfig):
    frames: str = ""
    """A .npz file with what each camera shows, over and over."""


class MockArm(Robot):
    """It lists its joints in another order than the dataset does, and is at once where it is sent."""

    config_class, name = MockArmConfig, "mock_arm"
    action_features = dict.fromkeys(JOINTS[::-1], float)
    observation_features = action_features | dict.fromkeys(["front", "wrist"], (480, 640, 3))
    is_connected, is_calibrated = False, True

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
        """There is nothing to do."""

    configure = calibrate


class WatchedDriver(objdream.client.Driver):
    def __init__(self, *given: object, **named: object) -> None:
        super().__init__(*given, **named)
        drivers.append(self)


if __name__ == "__main__":
    objdream.client.Driver = WatchedDriver
    main()
    print(json.dumps({"times": times, "actions": actions, "stalls": sum(each.stalls for each in drivers)}))
