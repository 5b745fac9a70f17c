"""The policy class of the LeRobot plug-in."""

from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.utils.constants import ACTION, OBS_IMAGES, OBS_STATE
from torch import Tensor

from lerobot_policy_objdream.configuration_objdream import ObjdreamConfig, refuse_training
from objdream.client import Client, Driver


class ObjdreamPolicy(PreTrainedPolicy):
    """A LeRobot policy that gets its actions from an ObjDream server.

    `select_action` waits for the server only in an episode's first step and after a long pause, so use LeRobot's
    default, synchronous loop.
    """

    config_class = ObjdreamConfig
    name = "objdream"

    def __init__(self, config: ObjdreamConfig, **_: Any) -> None:
        super().__init__(config)
        self.client = Client.open(_policy_location(config), config.program)
        action = PolicyFeature(FeatureType.ACTION, (self.client.description["action_width"],))
        config.output_features = {ACTION: action}
        names = self.client.description["action_names"]
        config.action_feature_names = names
        if not (config.joints_in_order or (names and all(name.endswith((".pos", ".vel")) for name in names))):
            self.client.close()
            raise ValueError(
                f"the dataset's joint names ({names or 'none'}) are not those of a LeRobot robot: check that the "
                "robot's joints are in the dataset's order, and add --policy.joints_in_order=true"
            )
        self.driver: Driver | None = None
        self.task: str | None = None

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, revision: str | None = None, **_: Any
    ) -> Self:
        config = config or ObjdreamConfig()
        config.pretrained_path = Path(pretrained_name_or_path)
        config.pretrained_revision = revision or config.pretrained_revision
        return cls(config)

    def reset(self) -> None:
        if self.driver:
            self.driver.close()
        self.driver = None
        self.task = None

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        driver = self._episode_driver(batch)
        return torch.from_numpy(driver.step(*_read_observation(batch)))[None]

    def predict_action_chunk(self, batch: dict[str, Any], **_: Any) -> Tensor:
        return torch.from_numpy(self._episode_driver(batch).rollout.act(*_read_observation(batch)))[None]

    def _episode_driver(self, batch: dict[str, Any]) -> Driver:
        """Returns the driver of the present episode.

        A new episode starts if there is none or the task has changed. A batch of several robots is refused.
        """
        if len(batch[OBS_STATE]) != 1:
            raise ValueError(
                f"an ObjDream policy drives one robot at a time, but this batch has {len(batch[OBS_STATE])}"
            )
        task = batch["task"] if isinstance(batch["task"], str) else batch["task"][0]
        if self.driver is None or task != self.task:
            self.reset()
            rollout = self.client.start(task, as_recorded=True)
            self.driver = Driver(rollout, self.config.timeout, speed=self.config.speed)
            self.task = task
        return self.driver

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        refuse_training()

    def get_optim_params(self) -> NoReturn:
        refuse_training()


def _policy_location(config: ObjdreamConfig) -> str:
    """Returns a server's address, or the value for `objdream serve --run`.

    As in LeRobot, a revision applies to a Hugging Face id, and is ignored for a local folder.
    """
    revision = config.pretrained_revision
    if config.server and revision:
        raise ValueError(
            f"a running server has its own weights, so revision {revision} cannot be chosen here: "
            f"remove --policy.pretrained_revision, and serve with --run {config.pretrained_path}@{revision}"
        )
    if config.server:
        return config.server
    if config.pretrained_path is None:
        raise ValueError("there is no policy to run: give --policy.path or --policy.server")
    is_pinned = revision and not Path(config.pretrained_path).is_dir()
    return f"{config.pretrained_path}@{revision}" if is_pinned else str(config.pretrained_path)


def _read_observation(batch: dict[str, Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns the frames as uint8 [H, W, 3] and the state [S]. LeRobot's frames are floats [1, 3, H, W] in 0..1."""
    frames = {key: value[0] for key, value in batch.items() if key.startswith(OBS_IMAGES)}
    images = {key: (255 * frame).round_().byte().permute(1, 2, 0).cpu().numpy() for key, frame in frames.items()}
    return images, batch[OBS_STATE][0].cpu().numpy()
