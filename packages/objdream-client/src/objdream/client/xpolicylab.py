"""The policy plug-in for XPolicyLab, through which recent versions of RoboTwin run policies.

In XPolicyLab's folder, create `policy/objdream_policy/model.py` with this line:

from objdream.client.xpolicylab import Model
"""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from objdream.client.connection import RemoteRollout
from objdream.client.robotwin import get_model

# The parts of a state and of an action, in the order of RoboTwin's own vector.
PARTS = ("left_arm_joint_state", "left_ee_joint_state", "right_arm_joint_state", "right_ee_joint_state")
BATCH_REFUSAL = (
    "XPolicyLab does not say which simulator's episode has ended, and an ObjDream policy keeps a history: "
    "set eval_batch to false, or use `objdream eval robotwin --workers N`"
)


class Model:
    """The object that XPolicyLab's server calls. It drives one two-armed robot by its joints."""

    def __init__(self, model_cfg: Mapping[str, Any]) -> None:
        """Connects to the policy that the settings in `deploy.yml` name.

        The setting `policy` is a server's address or a run folder. Two settings are optional. `program` is the
        `objdream` command that serves a run folder, and `replan` is the number of actions to run from each chunk.
        """
        if (action_type := model_cfg.get("action_type")) not in (None, "joint", "qpos"):
            raise ValueError(f"action_type is {action_type}, but this plug-in commands joints: set it to joint")
        if model_cfg.get("eval_batch"):
            raise ValueError(BATCH_REFUSAL)
        model = get_model(model_cfg)
        self.client = model.client
        self.replan = model.replan
        self.reset()

    def reset(self) -> None:
        """Ends the episode, so that the next observation starts a new one."""
        self._rollout: RemoteRollout | None = None
        self._observation: Mapping[str, Any] | None = None

    def update_obs(self, obs: Mapping[str, Any]) -> None:
        """Stores the observation for the next call of `get_action`."""
        if obs.get("env_idx"):
            raise ValueError(BATCH_REFUSAL)
        if missing := [part for part in PARTS if part not in obs["state"]]:
            raise ValueError(f"the state has no {missing[0]}: use a two-armed robot, with data_type.qpos set")
        self._observation = obs

    def get_action(self) -> list[dict[str, np.ndarray]]:
        """Returns the actions to run before the next call, each split into the `PARTS`."""
        if (observation := self._observation) is None:
            raise ValueError("there is no observation to act on: call update_obs first")
        self._rollout = self._rollout or self.client.start(str(observation["instruction"]))
        images = {camera: parts["color"] for camera, parts in observation["vision"].items() if "color" in parts}
        state = [np.ravel(observation["state"][part]) for part in PARTS]
        chunk = self._rollout.act(images, np.concatenate(state))
        starts = np.cumsum([len(part) for part in state[:-1]])
        return [dict(zip(PARTS, np.split(action, starts))) for action in chunk[: self.replan]]
