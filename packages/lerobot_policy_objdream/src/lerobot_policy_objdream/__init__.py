"""A LeRobot policy whose work is done by `objdream serve`, in a process and perhaps an environment of its own."""

from lerobot_policy_objdream.configuration_objdream import ObjdreamConfig

__all__ = ["ObjdreamConfig"]
