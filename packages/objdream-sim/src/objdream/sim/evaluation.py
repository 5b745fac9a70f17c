"""Closed-loop evaluation. A benchmark's episodes run in parallel, and each outcome is stored when its episode ends."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from objdream.core.config.schema import QUANTISED
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.files import digest, locked, write_text
from objdream.core.utils.progress import progress
from objdream.sim.environment import SHIFTS, Case, Selection
from objdream.sim.episode import EvalSettings, Outcome, run_episode
from objdream.sim.report import write_report
from objdream.sim.scores import score, scores_by
from objdream.sim.worker import WorkerOptions, worker_pool

SAMPLE_VIDEOS = 50  # the number of episodes that get a video however they end. Every failure gets one too


def evaluate(
    factory: str,
    selection: Selection,
    settings: EvalSettings,
    connect: Callable[[], AbstractContextManager[Any]],
    run: Path,
    worker_options: WorkerOptions,
) -> dict[str, Any]:
    """Evaluates a policy, writes the results and the report under the folder `run`, and returns a summary.

    `factory` is the `module:callable` that creates the `BenchmarkEnv` in each worker process. `connect` gives a policy
    in this process, or a new client of a server. Stored episodes are reused if the policy's description, the settings
    and the simulator's versions are the same.
    """
    started = time.monotonic()
    folder = run / "eval" / _folder_name(selection, settings)
    with connect() as policy:
        description = policy.description
    if settings.delay is None:
        settings = replace(settings, replan=settings.replan or description["replan"])
    if (settings.replan or 0) > description["horizon"]:
        raise ObjDreamError(
            f"--replan is {settings.replan}, but a chunk has only {description['horizon']} actions: lower --replan"
        )
    stored_settings = settings.to_json() | selection.env_options()

    def run_case(env: Any, case: Case, previous_seed: int | None, video_path: Path) -> Outcome:
        gripper = env_info["gripper"]
        fps = env_info["fps"]
        try:
            scene = env.reset(case, previous_seed)
            with connect() as policy:
                return run_episode(env, gripper, fps, policy, settings, case, scene, video_path, case in samples)
        except (ObjDreamError, OSError) as error:
            raise ObjDreamError(
                f"episode {paths[case].stem} has no result: {error}. The {len(outcomes)} episodes that ended are kept",
                _error_code(error),
            ) from error

    def run_group(env: Any, group: list[Case]) -> None:
        previous_seed = None
        for case in group:
            if case in pending:
                video_path = paths[case].with_suffix(".mp4")
                if case in outcomes:  # a stored failure whose video is missing
                    retake_path = video_path.with_suffix(".retake.mp4")
                    rerun = run_case(env, case, previous_seed, retake_path)
                    outcome = _with_retake(outcomes[case], rerun, retake_path, video_path)
                else:
                    outcome = run_case(env, case, previous_seed, video_path)
                write_text(paths[case], json.dumps(asdict(outcome)))
                outcomes[case] = outcome
                finished = list(outcomes.values())  # a copy, because other threads add to the dict
                advance(note=f"{sum(outcome.success for outcome in finished)} of {len(finished)} succeeded")
            previous_seed = outcomes[case].scene

    with worker_pool(worker_options, factory, selection, description) as pool:
        groups = pool.workers[0].cases()
        env_info = pool.workers[0].describe()
        # The hash keeps out the episodes of another policy, of other settings and of another simulator version.
        episode_folder = folder / "episodes" / digest(description, stored_settings, env_info["versions"])
        paths = {case: episode_folder / _file_name(case) for group in groups for case in group}
        with locked(folder):
            outcomes = {case: _read_outcome(path) for case, path in paths.items() if path.exists()}
            pending = paths.keys() - {case for case, outcome in outcomes.items() if outcome.success or outcome.video}
            samples = _samples(list(paths))
            with progress("Evaluating", len(paths), len(paths) - len(pending)) as advance:
                pool.run(run_group, [group for group in groups if pending.intersection(group)])
            ordered = [outcomes[case] for case in paths]
            summary = _summarise(ordered, stored_settings)
            if env_info["has_tiers"] and not (selection.suites or selection.tasks):
                summary["tier_mean"] = 100 * fmean(tier["success_rate"] for tier in summary["suites"].values())
            summary |= {"versions": env_info["versions"], "weights": description.get("weights")}
            _write_results(folder, episode_folder, ordered, summary)
    return summary | {"seconds": time.monotonic() - started, "report": folder / "report.html"}


def _error_code(error: Exception) -> ErrorCode:
    """Returns the `code` of `error` if that is a value of `ErrorCode`, and otherwise `INVALID_INPUT`."""
    try:
        return ErrorCode(getattr(error, "code", ""))
    except ValueError:
        return ErrorCode.INVALID_INPUT


def _file_name(case: Case) -> str:
    return "-".join(str(part) for part in case if part != "") + ".json"


def _read_outcome(path: Path) -> Outcome:
    """Reads a stored outcome. Its `video` is None if the video's file no longer exists."""
    outcome = Outcome(**json.loads(path.read_text()))
    return outcome if outcome.video and path.with_name(outcome.video).exists() else replace(outcome, video=None)


def _with_retake(failure: Outcome, rerun: Outcome, retake_path: Path, video_path: Path) -> Outcome:
    """Returns the stored `failure`, with the video of a second run of its episode if that run ended in the same way.

    The two runs must agree in success, steps and interlock. The new video then moves to `video_path`, and is otherwise
    deleted. The first outcome always stands, because a second try for failures alone would raise the score.
    """
    if (rerun.success, rerun.steps, rerun.interlock) != (failure.success, failure.steps, failure.interlock):
        retake_path.unlink(missing_ok=True)
        return failure
    retake_path.replace(video_path)
    return replace(failure, video=video_path.name)


def _folder_name(selection: Selection, settings: EvalSettings) -> str:
    """Returns the name of an evaluation's folder, such as `tabletop-torch-camera-seed0`."""
    shifts = selection.shifts
    if set(shifts) >= set(SHIFTS):
        shifts = [shift for shift in shifts if shift not in SHIFTS] + ["all"]
    subset = [*selection.suites, *selection.tasks, *shifts]
    if len(subset) > 3 or not all(map(str.isidentifier, subset)):
        subset = [digest(subset)[:6]]
    parts = [
        re.sub(r"[^\w-]+", "_", settings.benchmark),
        settings.backend,
        settings.precision if settings.precision in QUANTISED else None,
        settings.control,
        *subset,
        digest(selection.env_options())[:6] if selection.env_options() else None,
        None if settings.delay is None else f"delay{settings.delay}",
        f"seed{settings.seed}",
    ]
    return "-".join(filter(None, parts))


def _samples(cases: Sequence[Case]) -> set[Case]:
    """Chooses the episodes that get a video however they end.

    Every pair of a shift and a suite gets an equal number: the first trial of each task, then the second, and so on.
    """
    groups = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.trial):
        groups[case.shift, case.suite].append(case)
    return {case for group in groups.values() for case in group[: max(1, SAMPLE_VIDEOS // len(groups))]}


def _summarise(outcomes: list[Outcome], settings: dict[str, Any]) -> dict[str, Any]:
    summary = score(outcomes) | settings
    summary["stalls"] = sum(outcome.stalls for outcome in outcomes)
    summary["refusals"] = sum(bool(outcome.refusal) for outcome in outcomes)
    summary["interlocks"] = dict(Counter(outcome.interlock for outcome in outcomes if outcome.interlock))
    summary["done_too_early"] = sum(outcome.done_early for outcome in outcomes)
    if any(outcome.done is not None for outcome in outcomes):
        summary["done_after_success"] = sum(bool(outcome.done) for outcome in outcomes)
    summary["shifts"] = scores_by(outcomes, lambda outcome: outcome.shift)
    if any(outcome.suite for outcome in outcomes):
        summary["suites"] = scores_by(outcomes, lambda outcome: outcome.suite)
    return summary


def _write_results(folder: Path, episode_folder: Path, outcomes: list[Outcome], summary: dict[str, Any]) -> None:
    """Writes `results.json` and `report.html`, in which the paths of the videos are relative to `folder`."""
    videos = episode_folder.relative_to(folder).as_posix()
    outcomes = [replace(outcome, video=outcome.video and f"{videos}/{outcome.video}") for outcome in outcomes]
    write_text(folder / "results.json", json.dumps(summary | {"outcomes": list(map(asdict, outcomes))}, indent=1))
    write_report(folder / "report.html", summary, outcomes)
