"""Scores a running server on the tabletop through the real `openpi-client`, which sends no episode ids.

\b
That client needs numpy 1, so it lies apart:
  make .venv/peers
  PYTHONPATH=.venv/openpi python tools/eval_openpi.py --port 8000
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from objdream.sim.evaluation import Protocol, evaluate_tabletop


@click.command(help=__doc__)
@click.option("--port", type=int, default=8000, show_default=True, help="On 127.0.0.1.")
@click.option("--episodes", type=click.IntRange(1), default=100, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
def main(port: int, episodes: int, seed: int) -> None:
    client = WebsocketClientPolicy("127.0.0.1", port)

    def start(prompt: str, seed: int) -> SimpleNamespace:
        def act(images: dict[str, Any], state: Any) -> Any:
            resized = {
                camera: resize_with_pad(frame, 224, 224) for camera, frame in images.items()
            }  # as its examples do
            return client.infer({"images": resized, "state": state, "prompt": prompt})["actions"]

        return SimpleNamespace(act=act)

    described = client.get_server_metadata()
    policy = SimpleNamespace(
        description=described, cameras=described["cameras"], horizon=described["horizon"], start=start
    )
    with tempfile.TemporaryDirectory() as folder:
        result = evaluate_tabletop(policy, Path(folder), Protocol(episodes, seed, "server", "auto", None, None, None))
    print(json.dumps({key: result[key] for key in ("success_rate", "interval_95", "episodes")}))


if __name__ == "__main__":
    main()
