"""Runs a whole replay, and writes its results, its report and its picture of the forecasts."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from objdream.core.config.schema import QUANTISED
from objdream.core.data.masks import BOX, SLOT_COLOURS
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.images import resize_frames
from objdream.core.storage.run import Run
from objdream.core.train.logger import PICTURE_SAMPLES, mask_sheet
from objdream.core.utils.files import atomic
from objdream.core.utils.progress import progress, say
from objdream.vla.inference.policy import Policy
from objdream.vla.replay.actions import score_actions
from objdream.vla.replay.episodes import ReplaySamples, count_trained_episodes, find_episodes, with_other_instructions
from objdream.vla.replay.findings import gather_findings
from objdream.vla.replay.forecasts import Example, score_forecasts
from objdream.vla.replay.report import write_report
from objdream.vla.replay.verdict import judge, list_warnings

HORIZONS = (1, 4, 8)  # the forecasts that are drawn, counted from 1
TILE_SIZE = 256


@torch.no_grad()
def analyse(run: Run, source: Path | None, max_episodes: int) -> dict[str, Any]:
    """Replays up to `max_episodes` episodes of `source`, or of the run's held-out episodes, and returns the results.

    The results, the report and any picture of the forecasts replace the run's `replay` folder.
    """
    if run.config.precision in QUANTISED:
        raise ObjDreamError(
            f"replay runs the weights as they were trained, and not in {run.config.precision}: leave precision unset",
            ErrorCode.INVALID_SETTING,
        )
    folder = run.folder / "replay"
    policy = Policy.eager(run, with_dynamics=True)
    weights = dict(run.weights())  # read first, because training may replace the weights during the replay
    dataset, annotations = find_episodes(run, source, max_episodes, policy)
    trained = count_trained_episodes(run, dataset)
    with tempfile.TemporaryDirectory(prefix=".replay", dir=run.folder) as cache, atomic(folder) as partial:
        instructions = [episode.instruction for episode in dataset]
        samples = ReplaySamples(policy, dataset, instructions, annotations, Path(cache, "true"))
        others = with_other_instructions(dataset, annotations)
        wrong_instructions = ReplaySamples(policy, dataset, *others, Path(cache, "wrong")) if others else None
        with progress("Replaying", len(samples)) as advance:
            scores = score_actions(policy, samples, wrong_instructions, advance)
        findings = gather_findings(policy.spec, samples, scores, trained)
        verdict = judge(findings)
        result: dict[str, Any] = {"episodes": len(dataset), "origins": len(samples), "action_error": scores.errors}
        result["jitter"] = scores.jitter
        partial.mkdir()
        hidden = scores.hidden
        picture = None
        if not policy.dynamics or not policy.dynamics.future or hidden is None:
            say("This policy was trained without the dynamics module, so it has no forecasts to score.")
        elif not findings.is_finite:
            say("This policy's output contains NaN or infinity, so its forecasts are not scored.")
        else:
            forecasts, examples = score_forecasts(policy.dynamics, policy.dynamics.future, hidden, samples)
            if forecasts:
                result |= {"forecasts": forecasts, "picture": folder / "forecasts.png"}
                picture = _draw_forecasts(samples, examples)
                picture.save(partial / "forecasts.png")
            else:
                say("These episodes have no tracked masks, so forecasts are not scored: replay an annotated run.")
        result["warnings"] = list_warnings(scores.errors)
        result["weights"] = weights
        result["verdict"] = "go" if verdict.is_go else "no-go"
        result["reasons"] = verdict.reasons
        result["cautions"] = verdict.cautions
        result["report"] = folder / "report.html"
        write_report(partial / "report.html", findings, verdict, weights, picture)
        (partial / "results.json").write_text(json.dumps(result, indent=1, default=str))
    return result


def _draw_forecasts(samples: ReplaySamples, examples: list[Example]) -> Image.Image:
    """Draws a row for each of the frames after which objects move most, with at most one row for an episode.

    A row has that frame, and then a later frame for each of the `HORIZONS`, with its forecast drawn on it.
    """
    by_episode = {
        samples.episodes[example.origin]: example
        for example in sorted(examples, key=lambda example: example.displacement)
    }
    examples = sorted(by_episode.values(), key=lambda example: -example.displacement)[:PICTURE_SAMPLES]
    rows = []
    for origin, _, (geometry, masks), truth in examples:
        assert masks is not None
        episode = samples.dataset[samples.episodes[origin]]
        horizons = [0, *(horizon for horizon in HORIZONS if horizon <= len(geometry))]
        leads = [0, *samples.sampler.forecast_steps]
        frames = samples.sampler.ahead(samples.frames[[origin]], leads)[0][0] - samples.episode_starts[origin]
        tiles = []
        for horizon in horizons:
            shown = truth.labelled[horizon - 1] & truth.visible[horizon - 1] & bool(horizon)
            frame = episode.frame(samples.sampler.spec.external_camera, int(frames[horizon]))
            image = resize_frames([frame], TILE_SIZE) / 255
            tile = Image.fromarray(mask_sheet(image, [masks[None, horizon - 1] * shown[:, None, None]]))
            pen = ImageDraw.Draw(tile)
            for slot in shown.nonzero()[:, 0].tolist():
                for boxes, colour in (truth.geometry, "white"), (geometry, SLOT_COLOURS[slot % len(SLOT_COLOURS)]):
                    corners = (TILE_SIZE * boxes[horizon - 1, slot, BOX]).view(2, 2).sort(0).values
                    pen.rectangle(corners.flatten().tolist(), outline=colour)
            pen.text(
                (5, 3),
                f"{leads[horizon]} steps on: forecast in colour, annotation in white" if horizon else "now",
                "white",
                stroke_width=1,
                stroke_fill="black",
            )
            tiles.append(np.asarray(tile))
        rows.append(np.concatenate(tiles, axis=1))
    return Image.fromarray(np.concatenate(rows))
