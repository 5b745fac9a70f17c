from dataclasses import dataclass
from typing import NoReturn

from lerobot.configs.policies import PreTrainedConfig


def refuse_training() -> NoReturn:
    raise NotImplementedError("an ObjDream policy is trained by `objdream train`")


@PreTrainedConfig.register_subclass("objdream")
@dataclass
class ObjdreamConfig(PreTrainedConfig):
    server: str | None = None
    """The address of a running server. Without it, one is started for the run folder."""
    program: str = "objdream"
    """The command that starts it."""
    timeout: float = 2.0
    """A policy that gives no chunk in so many seconds has failed."""
    speed: float = 1.0
    """Below 1, the robot takes the same path more slowly, as suits a first run."""
    joints_in_order: bool = False
    """Says that the robot's joints are in the dataset's order, where the dataset has no names to match them by."""
    device: str | None = "cpu"
    """Of LeRobot's side. The server picks its own."""
    push_to_hub: bool = False
    action_feature_names: list[str] | None = None
    """Filled in from the policy. LeRobot orders the robot's joints by them."""

    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def get_optimizer_preset(self) -> NoReturn:
        refuse_training()

    def get_scheduler_preset(self) -> None:
        return None

    def validate_features(self) -> None:
        """The server checks every observation, and names what is wrong."""
