"""A LeRobot policy that forwards observations to `objdream serve`, which may run in another Python environment."""

from lerobot_policy_objdream.configuration_objdream import ObjdreamConfig

__all__ = ["ObjdreamConfig"]
