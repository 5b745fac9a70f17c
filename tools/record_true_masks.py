"""Records new scripted episodes with the simulator's masks of every frame, for `bench_annotate.py --data FOLDER`.

Run it with the Python that has the simulator. LIBERO is rendered at 256 px and in every second control step.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from objdream.sim.recorder import Demonstration, record


def make_expert(environment: str) -> Any:
    if environment == "tabletop":
        from objdream.sim.tabletop.expert import TabletopExpert

        return TabletopExpert()
    from objdream.sim.libero import expert

    expert.SIZE = 256
    expert.ACTION_REPEAT = 2
    expert.EPISODES_PER_TURN = 1  # Every episode then has another task.
    libero = expert.LiberoExpert()
    libero.robot = replace(libero.robot, image_size=(256, 256), fps=10)
    return libero


def demonstrate(expert: Any, episode: int, rng: np.random.Generator) -> tuple[Demonstration, np.ndarray]:
    """Returns a successful demonstration and its true masks, bool [T, N, H, W]."""
    simulator = expert.simulator
    render = simulator.render
    masks: list[list[np.ndarray]] = []

    def render_with_masks(camera: str) -> np.ndarray:
        # The expert asks for the first frame's masks, and the same call gives those of the present frame.
        masks.append(list(true_masks(*true_masks.call_args.args).values()))
        return render(camera)

    with (
        patch.object(simulator, "masks", wraps=simulator.masks) as true_masks,
        patch.object(simulator, "render", render_with_masks),
    ):
        while not (attempt := expert.attempt(episode, rng)):
            masks.clear()
    return attempt.demonstration, np.array(masks[:: len(expert.robot.cameras)])


@click.command(help=__doc__)
@click.argument("environment", type=click.Choice(["tabletop", "libero"]))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--episodes", type=click.IntRange(1), default=6, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def main(environment: str, folder: Path, episodes: int, seed: int) -> None:
    expert = make_expert(environment)
    rng = np.random.default_rng(seed)
    recorded = [demonstrate(expert, episode, rng) for episode in range(episodes)]
    record(folder, expert.robot, [demonstration for demonstration, _ in recorded])
    (folder / "truth").mkdir()
    for episode, (_, masks) in enumerate(recorded):
        np.savez_compressed(folder / f"truth/episode_{episode:06d}.npz", masks=masks)


if __name__ == "__main__":
    main()
