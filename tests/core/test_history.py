"""Tests that replacing a run's policy is safe, by killing the process before every single change to the folder."""

import itertools
import shutil

import numpy as np
import pytest

from objdream.core.config.schema import Config
from objdream.core.storage import history, layout
from objdream.core.storage.artifacts import Header, read_tensors, save_artifact
from objdream.core.storage.layout import STAGE_KINDS
from objdream.core.storage.run import Run
from tests.projects import killed


def train(run, seed, stages=(1, 2, 3)):
    """Writes artifacts that hold their seed."""
    run = run.with_settings({"seed": seed})
    parents = {}
    for stage in STAGE_KINDS:
        run.artifact(stage).unlink(missing_ok=True)
        if stage in stages:
            header = Header(kind=STAGE_KINDS[stage], config=run.config, parents=parents)
            parents = {header.kind: save_artifact(run.artifact(stage), header, {"seed": np.array([seed])}).hash}
    return run


def policy(folder):
    """Returns the seed in the run's settings, followed by the seed that every stage's artifact holds."""
    run = Run.open(folder)
    stages = [stage for stage in STAGE_KINDS if run.artifact(stage).exists() and run.require(stage)]
    return run.as_trained().config.seed, *(int(read_tensors(run.artifact(stage))["seed"][0]) for stage in stages)


@pytest.mark.parametrize("is_rollback", [False, True])
def test_a_kill_at_any_moment_leaves_one_whole_policy_and_loses_neither(tmp_path, monkeypatch, is_rollback):
    monkeypatch.setattr(layout, "LEAST_LINKED_BYTES", 0)
    monkeypatch.setattr("os.fsync", lambda _: None)  # fsync is slow, and matters only for a power cut
    train(Run(tmp_path / "start", Config()), 1).save()
    train(history.begin_next(Run.open(tmp_path / "start")), 2, stages=(1, 2))
    policies = [(1, 1, 1, 1), (2, 2, 2)]
    if is_rollback:
        history.promote_next(Run.open(tmp_path / "start", {"seed": 2}).latest)
        policies.reverse()

    def work():
        run = Run.open(folder, {"seed": 2})
        with run.locked():
            history.roll_back(run, 1) if is_rollback else history.promote_next(run.latest)

    seen = []
    for change in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(change))
        was_killed = killed(work, folder, change)
        seen.append(policies.index(policy(folder)))
        if not seen[-1]:
            work()
        with Run.open(folder).locked():
            assert policy(folder) == policies[1] and Run.open(folder).results == folder
        assert policies[0] in [
            policy(earlier.folder) for earlier in history.earlier_policies(Run.open(folder)).values()
        ]
        if not was_killed:
            break
    assert seen == sorted(seen) and seen.count(0) > 10 and seen.count(1) > 10


def test_rollback_goes_back_one_policy_at_a_time_and_training_goes_on_from_there(tmp_path):
    def replace_with(seed):
        history.promote_next(train(history.begin_next(Run.open(tmp_path)), seed))

    def back():
        history.roll_back(Run.open(tmp_path), None)
        assert Run.open(tmp_path).config.seed == policy(tmp_path)[0]
        return policy(tmp_path)[0]

    train(Run(tmp_path, Config()), 1).save()
    replace_with(2)
    replace_with(3)
    assert [back(), back()] == [2, 1]
    replace_with(4)
    assert back() == 1
    assert {policy(run.folder)[0] for run in history.earlier_policies(Run.open(tmp_path)).values()} == {1, 2, 3, 4}
