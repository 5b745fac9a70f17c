"""The policy plug-in for versions of RoboTwin that do not use XPolicyLab.

In the RoboTwin checkout, create `policy/objdream_policy/__init__.py` with this line:

from objdream.client.robotwin import eval, get_model, reset_model
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from objdream.client.connection import Client, RemoteRollout


@dataclass
class Model:
    """The object that RoboTwin passes back to `eval` and `reset_model`."""

    client: Client
    replan: int
    """The number of actions to run from each chunk."""
    rollout: RemoteRollout | None = None


def get_model(usr_args: Mapping[str, Any]) -> Model:
    """Connects to the policy that the settings in `deploy_policy.yml` name.

    The setting `policy` is a server's address (by default ws://127.0.0.1:8000) or a run folder. Two settings are
    optional. `program` is the `objdream` command that serves a run folder, and `replan` is the number of actions to run
    from each chunk.
    """
    client = Client.open(usr_args.get("policy") or "ws://127.0.0.1:8000", usr_args.get("program") or "objdream")
    return Model(client, int(usr_args.get("replan") or client.description["replan"]))


def reset_model(model: Model) -> None:
    """Ends the episode, so that the next call of `eval` starts a new one."""
    model.rollout = None


def eval(TASK_ENV: Any, model: Model, observation: Mapping[str, Any]) -> None:
    """Calls the policy once, and runs the first `replan` actions of its chunk in the simulator."""
    model.rollout = model.rollout or model.client.start(TASK_ENV.get_instruction())
    images = {camera: parts["rgb"] for camera, parts in observation["observation"].items() if "rgb" in parts}
    for action in model.rollout.act(images, observation["joint_action"]["vector"])[: model.replan]:
        TASK_ENV.take_action(action, action_type="qpos")
