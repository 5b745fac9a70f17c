"""The settings of the LeRobot plug-in."""

from dataclasses import dataclass
from typing import NoReturn

from lerobot.configs.policies import PreTrainedConfig


def refuse_training() -> NoReturn:
    """Raises the error for an attempt to train this policy in LeRobot."""
    raise NotImplementedError("LeRobot cannot train an ObjDream policy: use `objdream train`")


@PreTrainedConfig.register_subclass("objdream")
@dataclass
class ObjdreamConfig(PreTrainedConfig):
    """The settings that LeRobot's commands take as `--policy.NAME`."""

    server: str | None = None
    """The address of a running server. If it is not given, the plug-in starts a server for `--policy.path`."""
    program: str = "objdream"
    """The `objdream` command that starts the server. It may belong to another Python environment."""
    timeout: float = 2.0
    """The longest wait for an action chunk, in seconds. After that, the plug-in raises an error."""
    speed: float = 1.0
    """The speed relative to the demonstrations. Below 1, the robot takes the same path more slowly."""
    joints_in_order: bool = False
    """Whether the robot's joints are known to be in the dataset's order.

    It must be true unless all the dataset's action names end in `.pos` or `.vel`, as a LeRobot robot's do.
    """
    device: str | None = "cpu"
    """The device for LeRobot's tensors. The server chooses the policy's device separately."""
    push_to_hub: bool = False
    action_feature_names: list[str] | None = None
    """The names of the action dimensions, which the plug-in fills in. LeRobot orders the robot's joints by them."""

    observation_delta_indices = None
    action_delta_indices = None
    reward_delta_indices = None

    def get_optimizer_preset(self) -> NoReturn:
        refuse_training()

    def get_scheduler_preset(self) -> None:
        return None

    def validate_features(self) -> None:
        """Does nothing, because the server checks every observation and reports what is wrong."""
