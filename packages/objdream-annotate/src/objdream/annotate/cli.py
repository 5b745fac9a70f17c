"""The commands `objdream annotate` and `objdream review`."""

import contextlib
from pathlib import Path

import click

from objdream.core.cli import PATH, PRESETS, Options, Result, command


@command("annotate")
@click.argument("datasets", type=PATH, nargs=-1, metavar="[DATASET]...")
@click.option("--preset", type=click.Choice(PRESETS), help="The size of the models.  [default: the largest that fits]")
@click.option("--camera", help="The external (third-person) camera in which to find the objects.")
@click.option(
    "--phrases", metavar="LIST", help="The objects of every episode, separated by commas. The parser is then not used."
)
@click.option(
    "--boxes",
    type=PATH,
    metavar="FILE",
    help="A JSON file of boxes for some or all episodes, in place of the detector.",
)
@click.option(
    "--draw", is_flag=True, help="Do not use the detector. Draw one box for each object in `objdream review`."
)
@click.option(
    "--detect", is_flag=True, help="Use the detector for episodes without boxes, in a run that used --boxes or --draw."
)
def annotate(
    options: Options,
    datasets: tuple[Path, ...],
    preset: str | None,
    camera: str | None,
    phrases: str | None,
    boxes: Path | None,
    draw: bool,
    detect: bool,
) -> Result:
    """Find each episode's objects and track their masks. This starts a run.

    An object that has a box in one episode is found in the others by its appearance.

    If you run the command again, it annotates only the episodes that are new or whose inputs have changed. It keeps the
    boxes that you gave, unless a new boxes file replaces them.

    \b
    Examples:
      objdream annotate my_dataset
      objdream annotate my_dataset --boxes boxes.json --preset small
      torchrun --nproc-per-node 8 --no-python objdream annotate libero_object libero_goal
    """
    from objdream.core.data.phrases import MAX_PHRASE_CHARS, canonical

    if draw and detect:
        raise click.UsageError("give --draw or --detect, not both")
    run = options.open_run(preset, create=bool(datasets), annotating=True)
    earlier_datasets = run.datasets
    if datasets:
        run = run.with_datasets(datasets)
    if camera:
        run = run.with_choices({"data.camera": camera})
    listed = [canonical(phrase) for phrase in (phrases or "").split(",") if canonical(phrase)]
    if any(len(phrase) > MAX_PHRASE_CHARS for phrase in listed) or (phrases is not None and not listed):
        raise click.UsageError(
            f"--phrases needs object names of at most {MAX_PHRASE_CHARS} characters each, separated by commas"
        )
    from objdream.annotate.pipeline import annotate_run
    from objdream.annotate.sources import SourceOptions

    return annotate_run(run, SourceOptions(boxes, listed, draw, detect), earlier_datasets)


@command("review")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1.  [default: a free port]")
@click.option("--browser/--no-browser", default=True, help="Whether to open the review page in a web browser.")
def review(options: Options, port: int, browser: bool) -> Result:
    """Check and correct the tracked masks in a web page.

    The page lists the most doubtful tracks first. On it you can draw boxes, change the objects and track again. Press
    Ctrl-C to stop the server.

    \b
    Examples:
      objdream review
      objdream review --port 8080 --no-browser
    """
    from objdream.annotate.review.server import ReviewServer
    from objdream.core.utils.progress import say

    run = options.open_run()
    settings = [f"--config={options.config_file}"] if options.config_file else []
    settings += [f"--set={assignment}" for assignment in options.assignments]
    with ReviewServer(run, port, settings) as server, contextlib.suppress(KeyboardInterrupt):
        say(f"Review the tracks at {server.url} (press Ctrl-C to stop)")
        if browser:
            click.launch(server.url)
        server.serve_forever()
    snapshot = server.snapshot()
    decided = snapshot.status.review
    if snapshot.listing["is_corrected"] or not snapshot.status.quality.finished:
        say(f"To apply your corrections, run `{server.state()['command']}`.")
    return {"accepted": len(decided.accepted), "excluded_episodes": decided.excluded, "boxes_drawn": len(decided.boxes)}
