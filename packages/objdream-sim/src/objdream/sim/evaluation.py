"""Closed-loop evaluation: a protocol's episodes, in parallel, each kept as it ends."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from objdream.core.config.schema import QUANTISED
from objdream.core.errors import ObjDreamError
from objdream.core.utils.files import digest, locked, write_text
from objdream.core.utils.progress import progress
from objdream.sim.environment import SHIFTS, Case, Selection
from objdream.sim.episode import Outcome, Protocol, play
from objdream.sim.report import write_report
from objdream.sim.scores import score, scores_by
from objdream.sim.worker import Hosting, simulators

SAMPLES = 50  # episodes that are filmed however they end. Every failure is filmed too


def evaluate(
    kind: str,
    selection: Selection,
    protocol: Protocol,
    connect: Callable[[], AbstractContextManager[Any]],
    run: Path,
    hosting: Hosting,
) -> dict[str, Any]:
    """`kind` names a `World`. `connect` gives a policy in this process, or a new client."""
    started, folder = time.monotonic(), run / "eval" / _name(selection, protocol)
    with connect() as policy:
        described = policy.description
    if protocol.delay is None:
        protocol = replace(protocol, replan=protocol.replan or described["replan"])
    if (protocol.replan or 0) > described["horizon"]:
        raise ObjDreamError(f"--replan is {protocol.replan}, and a chunk has only {described['horizon']} actions")

    def run_case(world: Any, case: Case, previous: int | None, film: Path) -> Outcome:
        try:
            scene = world.reset(case, previous)
            with connect() as policy:
                return play(world, facts["gripper"], facts["fps"], policy, protocol, case, scene, film, case in samples)
        except (ObjDreamError, OSError) as error:
            raise ObjDreamError(
                f"episode {paths[case].stem} has no result: {error}. The {len(outcomes)} that ended are kept"
            ) from error

    def run_group(world: Any, group: list[Case]) -> None:
        previous = None
        for case in group:
            if case in pending:
                film = paths[case].with_suffix(".mp4")
                if case in outcomes:
                    retake = film.with_suffix(".retake.mp4")
                    outcome = _with_retake(outcomes[case], run_case(world, case, previous, retake), retake, film)
                else:
                    outcome = run_case(world, case, previous, film)
                write_text(paths[case], json.dumps(asdict(outcome)))
                outcomes[case] = outcome
                advance(note=f"{sum(each.success for each in list(outcomes.values()))} of {len(outcomes)} succeeded")
            previous = outcomes[case].scene

    with simulators(hosting, kind, selection, described) as pool:
        groups, facts = pool.workers[0].cases(), pool.workers[0].facts()
        # Episodes of another policy, protocol or simulator are never mixed in.
        kept = folder / "episodes" / digest(described, asdict(protocol), facts["versions"])
        paths = {case: kept / f"{'-'.join(filter(None, map(str, case)))}.json" for group in groups for case in group}
        with locked(folder):
            outcomes = {case: _read_outcome(path) for case, path in paths.items() if path.exists()}
            pending = paths.keys() - {case for case, outcome in outcomes.items() if outcome.success or outcome.video}
            samples = _samples(list(paths))
            with progress("Evaluating", len(paths), len(paths) - len(pending)) as advance:
                pool.run(run_group, [group for group in groups if pending.intersection(group)])
            sources = {"versions": facts["versions"], "weights": described.get("weights")}
            summary = _write(folder, kept, [outcomes[case] for case in paths], asdict(protocol), sources)
    return summary | {"seconds": time.monotonic() - started, "report": folder / "report.html"}


def _read_outcome(path: Path) -> Outcome:
    """Returns a kept episode, without its video if that file has gone."""
    outcome = Outcome(**json.loads(path.read_text()))
    return outcome if outcome.video and path.with_name(outcome.video).exists() else replace(outcome, video=None)


def _with_retake(failure: Outcome, again: Outcome, retake: Path, film: Path) -> Outcome:
    """Gives a kept `failure` the video `retake` of a second run, if that ended in the same way.

    The first outcome always stands: a second try for failures alone would raise the score.
    """
    if (again.success, again.steps, again.interlock) != (failure.success, failure.steps, failure.interlock):
        retake.unlink(missing_ok=True)
        return failure
    retake.replace(film)
    return replace(failure, video=film.name)


def _name(selection: Selection, protocol: Protocol) -> str:
    shifts = [*(each for each in selection.shifts if each not in SHIFTS), "all"]
    part = [
        *selection.suites,
        *selection.tasks,
        *(shifts if set(selection.shifts) >= set(SHIFTS) else selection.shifts),
    ]
    ways = [protocol.backend, protocol.precision if protocol.precision in QUANTISED else None, protocol.control]
    ways += [*part] if len(part) <= 3 and all(map(str.isidentifier, part)) else [digest(part)[:6]]
    ways += [None if protocol.delay is None else f"delay{protocol.delay}", f"seed{protocol.seed}"]
    return "-".join(filter(None, [protocol.world, *ways]))


def _samples(cases: Sequence[Case]) -> set[Case]:
    """An equal number of each shift and suite: the first trial of each task, then the second, and so on."""
    columns = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.trial):
        columns[case.shift, case.suite].append(case)
    return {case for column in columns.values() for case in column[: max(1, SAMPLES // len(columns))]}


def _write(
    folder: Path, kept: Path, outcomes: list[Outcome], protocol: dict[str, Any], sources: dict[str, Any]
) -> dict[str, Any]:
    """`sources` has the simulator's versions and the policy's weights."""
    videos = kept.relative_to(folder).as_posix()
    outcomes = [replace(each, video=each.video and f"{videos}/{each.video}") for each in outcomes]
    summary = score(outcomes) | protocol | {"stalls": sum(each.stalls for each in outcomes)}
    summary["refusals"] = sum(bool(each.refusal) for each in outcomes)
    summary["interlocks"] = dict(Counter(each.interlock for each in outcomes if each.interlock))
    summary["done_too_early"] = sum(each.done_early for each in outcomes)
    if any(each.done is not None for each in outcomes):
        summary["done_after_success"] = sum(bool(each.done) for each in outcomes)
    summary["shifts"] = scores_by(outcomes, lambda each: each.shift)
    if any(each.suite for each in outcomes):
        summary["suites"] = scores_by(outcomes, lambda each: each.suite)
    summary |= sources
    write_text(folder / "results.json", json.dumps(summary | {"outcomes": list(map(asdict, outcomes))}, indent=1))
    write_report(folder / "report.html", summary, outcomes)
    return summary
