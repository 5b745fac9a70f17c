"""Training a new policy beside the present one, keeping every earlier one, going back, and forking a run."""

import shutil
from dataclasses import replace
from pathlib import Path

from objdream.core.errors import ObjDreamError
from objdream.core.storage.artifacts import verify
from objdream.core.storage.layout import (
    ANNOTATED,
    CACHE,
    CHECKPOINTS,
    DERIVED,
    HISTORY,
    INCOMING,
    LOGS,
    NEXT,
    OBSERVATIONS_FILE,
    RECORDS,
    RUN_FILE,
    TRAINED,
    WEIGHTS,
    clone,
    discard,
    finish_takeover,
    put_in_place,
)
from objdream.core.storage.run import Run
from objdream.core.utils.files import atomic, new_folder, require_new

# Training always logs to the run's own `logs`, so the present policy's are kept here meanwhile.
PRESENT = "present_policy"


def begin_next(run: Run) -> Run:
    """Returns the run with results of its own to train in. They start as the present ones."""
    if not (run.folder / NEXT).is_dir():
        with atomic(run.folder / NEXT) as partial:
            clone(run.folder, partial, TRAINED)
            clone(run.folder, partial / PRESENT, [LOGS])
    return run.latest


def discard_next(run: Run) -> Run:
    """Drops an unfinished training, and the settings that no finished stage has used. Returns the run without them."""
    run = _without_pending(run.present)
    run.save()
    if (run.folder / NEXT).is_dir():
        put_in_place(run.folder / NEXT / PRESENT, run.folder, [LOGS])
        discard(run.folder / NEXT)
    return run


def take_over(run: Run) -> Path | None:
    """Makes the next policy the present one. Returns where the one that it replaces is kept, if there was one."""
    present = run.present
    kept = None
    if present.artifact(2).exists():
        earlier = earlier_policies(run)
        last = max(earlier, default=0)
        is_kept = bool(earlier) and earlier[last].weights() == present.weights()
        kept = _keep(present, last if is_kept else last + 1)
        for policy in earlier.values():
            if policy.folder != kept:
                discard(policy.folder / CHECKPOINTS)  # three times the size of the weights
    put_in_place(run.folder, run.results, [LOGS])
    run.run_file(run.folder).save(run.results)
    run.results.rename(run.folder / INCOMING)
    finish_takeover(run.folder)
    return kept


def earlier_policies(run: Run) -> dict[int, Run]:
    """Returns the run's history by number, oldest first. Each is a run of its own."""
    folders = (file.parent for file in (run.folder / HISTORY).glob(f"*/{RUN_FILE}"))
    numbered = {int(folder.name): folder for folder in folders if folder.name.isdecimal()}
    return {number: Run.open(numbered[number]) for number in sorted(numbered)}


def roll_back(run: Run, number: int | None) -> tuple[int, int]:
    """Makes an earlier policy the present one. Returns its number, and that under which the replaced one is kept."""
    earlier = earlier_policies(run)
    weights = run.weights()
    same = [own for own, policy in earlier.items() if policy.weights() == weights]
    present = max(same, default=max(earlier, default=0) + 1)
    number = number or max((own for own in earlier if own < present and own not in same), default=None)
    if number not in earlier or number is None:
        listed = f"name one of {', '.join(map(str, earlier))}" if earlier else "it has had only this one"
        raise ObjDreamError(f"{run.folder} has no such earlier policy: {listed}")
    chosen = earlier[number]
    chosen.require(2)
    for stage in chosen.headers():
        verify(chosen.artifact(stage))
    _keep(run, present)
    # The datasets and the annotations stay as they are now.
    restored = replace(run, folder=chosen.folder)
    if not run.latest.is_next:
        restored = _without_pending(restored)
    with atomic(run.folder / INCOMING) as partial:
        clone(chosen.folder, partial, (*TRAINED, *DERIVED))
        clone(run.folder if run.latest.is_next else chosen.folder, partial, [LOGS])
        restored.run_file(run.folder).save(partial)
    finish_takeover(run.folder)
    if run.latest.is_next:
        put_in_place(chosen.folder, run.folder / NEXT / PRESENT, [LOGS])
    return number, present


def fork(run: Run, folder: Path, with_policy: bool = True) -> Run:
    """Makes a new run with the annotations, caches and results of `run`. Neither can then change the other.

    Without the policy, it has the encoder alone.
    """
    require_new(folder)
    weights = (*WEIGHTS, OBSERVATIONS_FILE) if with_policy else WEIGHTS[:1]
    with new_folder(folder, last=RUN_FILE) as partial:
        clone(run.folder, partial, (*ANNOTATED, CACHE))
        clone(run.results, partial, [RECORDS])
        if with_policy:
            clone(run.results, partial, ["config.json", CHECKPOINTS, *DERIVED])
            clone(_logs_folder(run), partial, [LOGS])
        for name in weights:
            if (run.results / name).exists():  # not linked, since people copy other weights over these
                shutil.copy2(run.results / name, partial / name)
        replace(run, folder=partial).run_file(folder).save(partial)
    return Run.open(folder)


def _keep(run: Run, number: int) -> Path:
    folder = run.folder / HISTORY / str(number)
    with atomic(folder) as partial:
        clone(run.folder, partial, (*TRAINED, *DERIVED, *ANNOTATED))
        clone(_logs_folder(run), partial, [LOGS])
        _without_pending(run).run_file(folder).save(partial)
    return folder


def _logs_folder(run: Run) -> Path:
    return run.folder / NEXT / PRESENT if run.latest.is_next else run.folder


def _without_pending(run: Run) -> Run:
    """The `data` settings stay, since the annotations follow them."""
    return replace(run, config=run.as_trained().config.model_copy(update={"data": run.config.data}))
