"""The policy plug-in of a RoboTwin without XPolicyLab. Its `policy/objdream_policy/__init__.py` needs one line:

from objdream.client.robotwin import eval, get_model, reset_model
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from objdream.client.connection import Client, RemoteRollout


@dataclass
class Model:
    client: Client
    replan: int
    rollout: RemoteRollout | None = None


def get_model(usr_args: Mapping[str, Any]) -> Model:
    """From `deploy_policy.yml`: `policy` is a server's address or a run folder; `program` and `replan` are optional."""
    client = Client.open(usr_args.get("policy") or "ws://127.0.0.1:8000", usr_args.get("program") or "objdream")
    return Model(client, int(usr_args.get("replan") or client.description["replan"]))


def reset_model(model: Model) -> None:
    model.rollout = None


def eval(TASK_ENV: Any, model: Model, observation: Mapping[str, Any]) -> None:
    model.rollout = model.rollout or model.client.start(TASK_ENV.get_instruction())
    images = {camera: parts["rgb"] for camera, parts in observation["observation"].items() if "rgb" in parts}
    for action in model.rollout.act(images, observation["joint_action"]["vector"])[: model.replan]:
        TASK_ENV.take_action(action, action_type="qpos")
