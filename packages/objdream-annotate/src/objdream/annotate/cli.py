"""`objdream annotate`."""

from pathlib import Path

import click

from objdream.core.cli import PRESETS, Options, Result, command


@command("annotate")
@click.argument("dataset", type=Path, required=False)
@click.option("--preset", type=click.Choice(PRESETS), help="Model sizes.  [default: the largest that fits]")
@click.option("--camera", help="The external view, in which objects are found.")
@click.option("--phrases", metavar="LIST", help="Comma-separated objects of every episode, in place of the parser.")
@click.option("--boxes", type=Path, metavar="FILE", help="First-frame boxes, in place of the parser and detector.")
def annotate(
    options: Options,
    dataset: Path | None,
    preset: str | None,
    camera: str | None,
    phrases: str | None,
    boxes: Path | None,
) -> Result:
    """Find each episode's objects and track their masks. This starts a run.

    \b
    Examples:
      objdream annotate my_dataset
      objdream annotate my_dataset --boxes boxes.json --preset small
    """
    from objdream.core.phrases import canonical

    run = options.open_run(preset, create=dataset is not None)
    if dataset:
        run = run.with_dataset(dataset)
    if camera:
        run = run.with_settings({"data.camera": camera})
    listed = [canonical(phrase) for phrase in (phrases or "").split(",") if canonical(phrase)]
    from objdream.annotate.pipeline import annotate_run

    return annotate_run(run, boxes, listed)
