"""A whole replay: its numbers, its verdict, its page, and its picture of forecasts."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from objdream.core.config.schema import QUANTISED
from objdream.core.data.masks import BOX, SLOT_COLOURS
from objdream.core.errors import ObjDreamError
from objdream.core.models.images import resize_each
from objdream.core.storage.run import Run
from objdream.core.train.logger import PICTURE_SAMPLES, mask_sheet
from objdream.core.utils.files import atomic
from objdream.core.utils.progress import progress, say
from objdream.vla.inference.policy import Policy
from objdream.vla.replay.actions import score_actions
from objdream.vla.replay.episodes import ReplaySamples, find_episodes, trained_episodes, with_other_instructions
from objdream.vla.replay.findings import gather_findings
from objdream.vla.replay.forecasts import Example, score_forecasts
from objdream.vla.replay.report import write_report
from objdream.vla.replay.verdict import doubts, judge

HORIZONS, TILE = (1, 4, 8), 256


@torch.no_grad()
def analyse(run: Run, source: Path | None, most: int) -> dict[str, Any]:
    if run.config.precision in QUANTISED:
        raise ObjDreamError(f"replay runs the weights as they were trained, and not in {run.config.precision}")
    folder = run.folder / "replay"
    policy = Policy.eager(run, with_dynamics=True)
    weights = dict(run.weights())  # now, since a training may replace them while the replay runs
    dataset, annotations = find_episodes(run, source, most, policy)
    trained = trained_episodes(run, dataset)
    with tempfile.TemporaryDirectory(prefix=".replay", dir=run.folder) as cache, atomic(folder) as partial:
        origins = ReplaySamples(
            policy, dataset, [each.instruction for each in dataset], annotations, Path(cache, "own")
        )
        others = with_other_instructions(dataset, annotations)
        retold = ReplaySamples(policy, dataset, *others, Path(cache, "retold")) if others else None
        with progress("Replaying", len(origins)) as advance:
            scores = score_actions(policy, origins, retold, advance)
        findings = gather_findings(policy.spec, origins, scores, trained)
        verdict = judge(findings)
        result: dict[str, Any] = {"episodes": len(dataset), "origins": len(origins), "action_error": scores.errors}
        result["jitter"] = scores.jitter
        partial.mkdir()
        hidden = scores.hidden
        picture = None
        if not policy.dynamics or not policy.dynamics.future or hidden is None:
            say("This policy was trained without the dynamics module, so it has no forecasts to score.")
        elif not findings.is_finite:
            say("This policy's output is not all numbers, so its forecasts are not scored.")
        elif not (scored := score_forecasts(policy.dynamics, policy.dynamics.future, hidden, origins))[0]:
            say("These episodes have no tracked masks, so forecasts are not scored: replay a run that annotates some.")
        else:
            result |= {"forecasts": scored[0], "picture": folder / "forecasts.png"}
            picture = _picture(origins, scored[1])
            picture.save(partial / "forecasts.png")
        result["warnings"] = doubts(scores.errors)
        result["weights"] = weights
        result["verdict"] = "go" if verdict.is_go else "no-go"
        result["reasons"] = verdict.reasons
        result["cautions"] = verdict.cautions
        result["report"] = folder / "report.html"
        write_report(partial / "report.html", findings, verdict, weights, picture)
        (partial / "results.json").write_text(json.dumps(result, indent=1, default=str))
    return result


def _picture(origins: ReplaySamples, examples: list[Example]) -> Image.Image:
    """A row for each of the origins that move most: the present, then each horizon's frame under its forecast."""
    by_episode = {origins.episodes[each.origin]: each for each in sorted(examples, key=lambda each: each.moved)}
    examples, rows = sorted(by_episode.values(), key=lambda each: -each.moved)[:PICTURE_SAMPLES], []
    for origin, _, (geometry, masks), truth in examples:
        assert masks is not None
        episode, steps = origins.dataset[origins.episodes[origin]], [0, *(h for h in HORIZONS if h <= len(geometry))]
        leads = [0, *origins.sampler.forecast_steps]
        frames = origins.sampler.ahead(origins.frames[[origin]], leads)[0][0] - origins.firsts[origin]
        tiles = []
        for h in steps:
            shown = truth.labelled[h - 1] & truth.visible[h - 1] & bool(h)
            image = resize_each([episode.frame(origins.sampler.spec.external_camera, int(frames[h]))], TILE) / 255
            tile = Image.fromarray(mask_sheet(image, [masks[None, h - 1] * shown[:, None, None]]))
            pen = ImageDraw.Draw(tile)
            for slot in shown.nonzero()[:, 0].tolist():
                for boxes, colour in (truth.geometry, "white"), (geometry, SLOT_COLOURS[slot % len(SLOT_COLOURS)]):
                    corners = (TILE * boxes[h - 1, slot, BOX]).view(2, 2).sort(0).values
                    pen.rectangle(corners.flatten().tolist(), outline=colour)
            pen.text(
                (5, 3),
                f"{leads[h]} steps on: forecast in colour, annotation in white" if h else "now",
                "white",
                stroke_width=1,
                stroke_fill="black",
            )
            tiles.append(np.asarray(tile))
        rows.append(np.concatenate(tiles, axis=1))
    return Image.fromarray(np.concatenate(rows))
