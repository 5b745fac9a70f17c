"""Scores a running server on the tabletop through the real `openpi-client`, which sends no episode ids.

\b
That client needs numpy 1, so it is installed in a separate folder:
  make .venv/peers
  PYTHONPATH=.venv/openpi python tools/eval_openpi.py --port 8000
"""

import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from objdream.sim.cli import BENCHMARKS
from objdream.sim.environment import Selection
from objdream.sim.episode import EvalSettings
from objdream.sim.evaluation import evaluate
from objdream.sim.worker import WorkerOptions


@click.command(help=__doc__)
@click.option("--port", type=int, default=8000, show_default=True, help="The port of the server on 127.0.0.1.")
@click.option("--episodes", type=click.IntRange(1), default=100, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
def main(port: int, episodes: int, seed: int) -> None:
    client = WebsocketClientPolicy("127.0.0.1", port)

    def start(prompt: str, seed: int) -> SimpleNamespace:
        def act(images: dict[str, Any], state: Any, committed: None) -> Any:
            # openpi's examples resize their frames in this way.
            resized = {camera: resize_with_pad(frame, 224, 224) for camera, frame in images.items()}
            return client.infer({"images": resized, "state": state, "prompt": prompt})["actions"]

        return SimpleNamespace(act=act, details=[], interlock=None, done=False)

    policy = nullcontext(SimpleNamespace(description=client.get_server_metadata(), start=start))
    protocol = EvalSettings("tabletop", seed, "server", "auto", None, None, None)
    with tempfile.TemporaryDirectory() as folder:
        result = evaluate(
            BENCHMARKS["tabletop"], Selection(episodes, seed), protocol, lambda: policy, Path(folder), WorkerOptions(1)
        )
    print(json.dumps({key: result[key] for key in ("success_rate", "interval_95", "episodes")}))


if __name__ == "__main__":
    main()
