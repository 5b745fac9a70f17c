"""A model server for the vla-eval harness. Run it in the harness's environment:

python -m objdream.client.vla_eval --args.policy=run
"""

from __future__ import annotations

import sys
from typing import Any

from vla_eval import specs
from vla_eval.model_servers.predict import PredictModelServer
from vla_eval.model_servers.serve import run_server

from objdream.client.connection import Client, RemoteRollout

# The harness rotates LIBERO's frames as openpi's client does, so they are sent under openpi's keys.
LIBERO_KEYS = {"agentview": "observation/image", "wrist": "observation/wrist_image"}


class ObjDreamServer(PredictModelServer):
    """A vla-eval model server that forwards each observation to `objdream serve`."""

    def __init__(self, policy: str = "ws://127.0.0.1:8000", program: str = "objdream", replan: int = 0) -> None:
        """Connects to `policy`, which is a server's address or a run folder.

        `replan` is the number of actions to run from each chunk. With 0, the policy's replanning interval is used.
        `program` is the `objdream` command that starts the server for a run folder.
        """
        self.client = Client.open(policy, program)
        self.rollouts: dict[str, RemoteRollout] = {}
        super().__init__(chunk_size=replan or self.client.description["replan"])

    def predict(self, obs: Any, ctx: Any) -> dict[str, Any]:
        if ctx.session_id not in self.rollouts:
            self.rollouts[ctx.session_id] = self.client.start(obs["task_description"])
        state = next((obs[key] for key in ("states", "joint_state", "state") if key in obs), None)
        images = {LIBERO_KEYS.get(name, name): image for name, image in obs["images"].items()}
        request = {
            **(images if "agentview" in obs["images"] else obs["images"]),
            "state": state,
            "prompt": obs["task_description"],
        }
        return {"actions": self.rollouts[ctx.session_id].send(request)}

    async def on_episode_start(self, config: Any, ctx: Any) -> None:
        self.rollouts.pop(ctx.session_id, None)
        await super().on_episode_start(config, ctx)

    async def on_episode_end(self, result: Any, ctx: Any) -> None:
        self.rollouts.pop(ctx.session_id, None)
        await super().on_episode_end(result, ctx)

    def get_observation_params(self) -> dict[str, Any]:
        if not self._is_libero():
            return {}
        # By default the harness rewrites a rotation of over pi as the opposite one. LIBERO's recorded states do not.
        return {"send_wrist_image": len(self.client.cameras) > 1, "send_state": True, "quat_no_antipodal": True}

    def get_action_spec(self) -> dict[str, Any]:
        if self._is_libero():
            return {"position": specs.POSITION_DELTA, "rotation": specs.ROTATION_AA, "gripper": specs.GRIPPER_CLOSE_POS}
        description = self.client.description
        is_joints = description["motion"] and set(description["motion"]["kinds"]) == {"target"}
        return {
            "joints": specs.DimSpec("joints", description["action_width"], "joint_positions" if is_joints else "raw")
        }

    def get_observation_spec(self) -> dict[str, Any]:
        cameras = list(LIBERO_KEYS)[: len(self.client.cameras)] if self._is_libero() else self.client.cameras
        return {**{camera.rpartition(".")[2]: specs.IMAGE_RGB for camera in cameras}, "language": specs.LANGUAGE}

    def _is_libero(self) -> bool:
        return self.client.description["is_libero"]


if __name__ == "__main__":
    # By default the harness listens on every address, and it has no API key.
    sys.argv.insert(1, "--host=127.0.0.1")
    run_server(ObjDreamServer)
