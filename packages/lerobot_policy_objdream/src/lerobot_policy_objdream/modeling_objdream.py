import logging
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.utils.constants import OBS_IMAGES, OBS_STATE
from torch import Tensor

from lerobot_policy_objdream.configuration_objdream import ObjdreamConfig, refuse_training
from objdream.client import Client, Driver


class ObjdreamPolicy(PreTrainedPolicy):
    """`select_action` never waits after an episode's first step, so LeRobot's default, synchronous loop suits it."""

    config_class, name = ObjdreamConfig, "objdream"

    def __init__(self, config: ObjdreamConfig, **_: Any) -> None:
        super().__init__(config)
        self.client = Client.open(config.server or config.pretrained_path, config.program)
        config.action_feature_names = names = self.client.description["action_names"]
        if not (names and all(name.endswith((".pos", ".vel")) for name in names)):
            logging.warning("The dataset does not name its joints as a LeRobot robot does: they are matched by order.")
        self.driver: Driver | None = None
        self.task: str | None = None

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: str | Path, *, config: Any = None, **_: Any) -> Self:
        return cls(config or ObjdreamConfig(pretrained_path=Path(pretrained_name_or_path)))

    def reset(self) -> None:
        if self.driver:
            self.driver.close()
        self.driver = self.task = None

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        driver = self._driver(batch)
        return torch.from_numpy(driver.step(*_observation(batch)))[None]

    def predict_action_chunk(self, batch: dict[str, Any], **_: Any) -> Tensor:
        return torch.from_numpy(self._driver(batch).rollout.act(*_observation(batch)))[None]

    def _driver(self, batch: dict[str, Any]) -> Driver:
        if len(batch[OBS_STATE]) != 1:
            raise ValueError(
                f"an ObjDream policy drives one robot at a time, and this batch has {len(batch[OBS_STATE])}"
            )
        task = batch["task"] if isinstance(batch["task"], str) else batch["task"][0]
        if self.driver is None or task != self.task:
            self.reset()
            self.driver, self.task = Driver(self.client.start(task, as_recorded=True), self.config.timeout), task
        return self.driver

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        refuse_training()

    def get_optim_params(self) -> NoReturn:
        refuse_training()


def _observation(batch: dict[str, Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """LeRobot has made the frames float [1, 3, H, W]."""
    pictures = {key: value[0] for key, value in batch.items() if key.startswith(OBS_IMAGES)}
    images = {key: (255 * each).round_().byte().permute(1, 2, 0).cpu().numpy() for key, each in pictures.items()}
    return images, batch[OBS_STATE][0].cpu().numpy()
