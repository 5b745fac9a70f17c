"""Records new scripted episodes with the simulator's masks of every frame, for `bench_annotate.py --data FOLDER`.

Run it with the Python that has the simulator. LIBERO is rendered at 256 px and in every second control step. The
dataset has one camera, and its states and actions are only the frames' numbers.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import click
import numpy as np

from objdream.sim.collection import MAX_ATTEMPTS
from objdream.sim.physics import make_renderer
from objdream.sim.recorder import Demonstration, Robot, record

Capture = Callable[[np.ndarray], None]


def tabletop_expert(capture: Capture) -> Any:
    """Returns the tabletop's expert, which passes each frame of the external camera to `capture`."""
    from objdream.sim.tabletop.expert import TabletopExpert
    from objdream.sim.tabletop.simulator import EXTERNAL_CAMERA

    expert: Any = TabletopExpert()
    expert.simulator.images = lambda: capture(expert.simulator.render(EXTERNAL_CAMERA))
    return expert


def libero_expert(capture: Capture) -> Any:
    """Returns LIBERO's expert, which passes the agent view of every second control step to `capture`."""
    from objdream.sim.libero import expert as module

    module.SIZE = 256
    module.EPISODES_PER_TURN = 1  # Every episode then has another task.
    expert: Any = module.LiberoExpert()
    render = expert.simulator.render
    step = expert.simulator.step
    reset = expert.simulator.reset
    masks = expert.simulator.masks
    # A renderer that is still open when Python exits prints EGL errors.
    context = click.get_current_context()
    context.call_on_close(lambda: expert.simulator._renderer.close())
    renderers = context.with_resource(ExitStack())

    @functools.cache
    def kept_renderer(model: Any, size: tuple[int, int]) -> Any:
        return nullcontext(renderers.enter_context(make_renderer(model, size)))

    def masks_from_kept_renderer(names: dict[str, str]) -> Any:
        # The simulator would make a renderer for each call, which takes far longer than rendering.
        with patch("objdream.sim.libero.simulator.make_renderer", kept_renderer):
            return masks(names)

    def close_and_reset(*arguments: Any) -> None:
        renderers.close()
        kept_renderer.cache_clear()
        reset(*arguments)

    def step_and_capture(action: np.ndarray, times: int) -> bool:
        if times != module.ACTION_REPEAT:  # The objects are settling, before the episode starts.
            return bool(step(action, times))
        for _ in range(times // 2):
            capture(render(module.AGENT_VIEW))
            if step(action, 2):
                return True
        return False

    expert.simulator.step = step_and_capture
    expert.simulator.reset = close_and_reset
    expert.simulator.masks = masks_from_kept_renderer
    expert.simulator.render = lambda camera: None  # The expert's own pictures are not needed.
    return expert


EXPERTS = {"tabletop": tabletop_expert, "libero": libero_expert}


@click.command(help=__doc__)
@click.argument("environment", type=click.Choice(list(EXPERTS)))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--episodes", type=click.IntRange(1), default=6, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def main(environment: str, folder: Path, episodes: int, seed: int) -> None:
    images: list[dict[str, np.ndarray]] = []
    masks: list[list[np.ndarray]] = []

    def capture(frame: np.ndarray) -> None:
        images.append({"front": frame})
        # The expert has asked for the first frame's masks, and the same call gives those of the present frame.
        masks.append(list(true_masks(*true_masks.call_args.args).values()))

    expert = EXPERTS[environment](capture)
    true_masks = expert.simulator.masks = Mock(wraps=expert.simulator.masks)
    rng = np.random.default_rng(seed)
    demonstrations = []
    truths = []
    for episode in range(episodes):
        for _ in range(MAX_ATTEMPTS):
            images.clear()
            masks.clear()
            attempt = expert.attempt(episode, rng)
            click.echo(f"Episode {episode} {'succeeded' if attempt else 'failed'} in {len(images)} frames.", err=True)
            if attempt:
                break
        else:
            raise click.ClickException(f"the scripted expert never succeeded in episode {episode}: try another --seed")
        rows = np.arange(len(images), dtype=np.float32)[:, None]
        demonstrations.append(Demonstration(attempt.demonstration.instruction, images.copy(), rows, rows + 1))
        truths.append(np.array(masks))
    record(folder, Robot(environment, 10, ["front"], truths[0].shape[2:], ["x"], ["x"]), demonstrations)
    (folder / "truth").mkdir()
    for episode, truth in enumerate(truths):
        np.savez_compressed(folder / f"truth/episode_{episode:06d}.npz", masks=truth)


if __name__ == "__main__":
    main()
