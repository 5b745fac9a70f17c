"""The history of a run's policies: replacing the current policy with a new one, rolling back, and forking a run.

A new policy is trained in a separate folder, and every policy that is replaced is kept in `history/N`.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from objdream.core.errors import ErrorCode, ObjDreamError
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

# Training always writes to the run's top-level `logs`.
# Meanwhile, this subfolder of NEXT keeps the current policy's logs.
PRESENT_LOGS = "present_policy"


def begin_next(run: Run) -> Run:
    """Starts a new policy as a copy of the current one, unless one has been started already.

    It returns a view of the run in which training writes to the new policy's folder.
    """
    if not (run.folder / NEXT).is_dir():
        with atomic(run.folder / NEXT) as partial:
            clone(run.folder, partial, TRAINED)
            clone(run.folder, partial / PRESENT_LOGS, [LOGS])
    return run.latest


def discard_next(run: Run) -> Run:
    """Deletes the unfinished new policy, and removes the pending settings from `run.json`. Returns the updated run.

    Pending `data` settings are kept, and the current policy's logs are restored.
    """
    run = _without_pending(run.present)
    run.save()
    if (run.folder / NEXT).is_dir():
        put_in_place(run.folder / NEXT / PRESENT_LOGS, run.folder, [LOGS])
        discard(run.folder / NEXT)
    return run


def promote_next(run: Run) -> Path | None:
    """Makes the newly trained policy the run's current one. `run` must be the view that `begin_next` returned.

    It returns the history folder in which the replaced policy is kept, or None if there was no policy before. The
    checkpoints of all other policies in the history are deleted.
    """
    present = run.present
    kept = None
    if present.artifact(2).exists():
        earlier = earlier_policies(run)
        last = max(earlier, default=0)
        is_kept = bool(earlier) and earlier[last].weights() == present.weights()
        kept = _keep_in_history(present, last if is_kept else last + 1)
        for policy in earlier.values():
            if policy.folder != kept:
                discard(policy.folder / CHECKPOINTS)  # checkpoints are three times as large as the weights
    put_in_place(run.folder, run.results, [LOGS])
    run.run_file(run.folder).save(run.results)
    run.results.rename(run.folder / INCOMING)
    finish_takeover(run.folder)
    return kept


def earlier_policies(run: Run) -> dict[int, Run]:
    """Returns the policies in the run's history by number, oldest first. Every one is a complete run."""
    folders = (file.parent for file in (run.folder / HISTORY).glob(f"*/{RUN_FILE}"))
    numbered = {int(folder.name): folder for folder in folders if folder.name.isdecimal()}
    return {number: Run.open(numbered[number]) for number in sorted(numbered)}


def roll_back(run: Run, number: int | None) -> tuple[int, int]:
    """Restores policy `number` from the history, or the policy before the current one if `number` is None.

    It returns the number of the restored policy, and the number under which the replaced policy is kept.
    """
    earlier = earlier_policies(run)
    weights = run.weights()
    # After an earlier rollback, the current policy is already in the history and keeps its number.
    same = [index for index, policy in earlier.items() if policy.weights() == weights]
    present = max(same, default=max(earlier, default=0) + 1)
    number = number or max((index for index in earlier if index < present and index not in same), default=None)
    if number not in earlier or number is None:
        listed = f"choose one of the numbers {', '.join(map(str, earlier))}" if earlier else "its history is empty"
        raise ObjDreamError(f"{run.folder} has no such earlier policy: {listed}", ErrorCode.NOT_FOUND)
    chosen = earlier[number]
    chosen.require(2)
    for stage in chosen.headers():
        verify(chosen.artifact(stage))
    _keep_in_history(run, present)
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
        put_in_place(chosen.folder, run.folder / NEXT / PRESENT_LOGS, [LOGS])
    return number, present


def fork(run: Run, folder: Path, with_policy: bool = True) -> Run:
    """Creates a new, independent run in `folder` with the annotations, caches and results of `run`.

    If `with_policy` is false, the encoder is the only trained model that the new run gets.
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
            if (run.results / name).exists():  # a hard link would let a user overwrite both runs' weights
                shutil.copy2(run.results / name, partial / name)
        replace(run, folder=partial).run_file(folder).save(partial)
    return Run.open(folder)


def _keep_in_history(run: Run, number: int) -> Path:
    """Copies the current policy, with its annotations, logs and settings, to `history/<number>`.

    It returns that folder.
    """
    folder = run.folder / HISTORY / str(number)
    with atomic(folder) as partial:
        clone(run.folder, partial, (*TRAINED, *DERIVED, *ANNOTATED))
        clone(_logs_folder(run), partial, [LOGS])
        _without_pending(run).run_file(folder).save(partial)
    return folder


def _logs_folder(run: Run) -> Path:
    """Returns the folder whose `logs` subfolder belongs to the current policy.

    That is the run folder, except while an unfinished training writes to the run's `logs`. It is then in `NEXT`.
    """
    return run.folder / NEXT / PRESENT_LOGS if run.latest.is_next else run.folder


def _without_pending(run: Run) -> Run:
    """Returns the run with the settings that it was trained with.

    The `data` settings keep their latest values, because the annotations were made with those.
    """
    return replace(run, config=run.as_trained().config.model_copy(update={"data": run.config.data}))
