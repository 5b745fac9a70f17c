"""Random sequences of commands, edits and kills. `WALKS=20 pytest` takes more of them than the usual one."""

import functools
import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from objdream.annotate.review.decisions import Decision, Decisions
from objdream.core import load_annotations
from objdream.core.cli import main
from objdream.core.config.provenance import differences
from objdream.core.config.schema import Config
from objdream.core.storage.annotation_status import Quality, Review
from objdream.core.storage.history import earlier_policies
from objdream.core.storage.run import Run
from objdream.core.train import loop
from tests.projects import BLOCK, Project, forkserver, killed, row_of

STEPS = 24
KILLED = 0.5
MOST_CHANGES = {"train": 250, "annotate": 40, "rollback": 250}  # about as many as each makes to the run folder
# The only grounds on which a command may refuse what this asks of it.
REFUSALS = (
    "is unfinished",
    "is out of date",
    "has not been trained",
    "no such earlier",
    "no checkpoint",
    "objdream annotate",
)


def invoke(arguments, rates):
    """Runs a command, and returns whether it succeeded. The learning rate of every step is appended to `rates`."""
    step = loop.Trainer.step

    def noted(trainer, batches):
        rate = trainer.peak_rates[-1] / trainer.stage.schedule.rate_scale
        with rates.open("a") as file:
            print(json.dumps([trainer.state.begun, trainer.state.steps, rate]), file=file)
        return step(trainer, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.Trainer, "step", noted)
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert not result.exit_code or any(why in result.stderr.splitlines()[-1] for why in REFUSALS), result.stderr
    return not result.exit_code


class Walk:
    def __init__(self, project, seed):
        self.project = project
        self.rng = np.random.default_rng(seed)
        self.episodes = 5
        self.drawn = set()
        self.weights = Run.open(project.run).weights()
        self.actions = {str(self.weights): project.actions()}
        self.held_out = {4}
        # What each training really used is noted outside ObjDream's own records, by killed processes too.
        self.rates = project.folder.parent / "rates"
        self.rates.touch()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def command(self, *words):
        """Returns whether it ran to its end."""
        print(*words)
        arguments = [*map(str, words), "--run", str(self.project.run)]
        if self.rng.random() < KILLED:
            change = int(self.rng.integers(MOST_CHANGES[words[0]]))
            work = functools.partial(invoke, arguments, self.rates)
            print("  killed at", change, killed(work, self.project.folder, change, forkserver()))
            return False
        return invoke(arguments, self.rates)

    def train(self):
        stage = self.pick(2, 3, 2, 1)
        rate = self.pick(0.001, 0.002, 0.004)
        words = self.pick(
            [],
            [],
            ["--restart"],
            ["--from", self.project.run],
            ["--stage", stage, "--restart"],
            ["--stage", stage, "--steps", self.pick(1, 3, 4)],
            [f"--set=stage{stage}.learning_rate={rate}"],
            [f"--set=policy.flow_steps={self.pick(2, 3)}"],
        )
        if self.command("train", *words, "--set=training.checkpoint_s=0") and "--stage" not in words:
            assert not json.loads((self.project.run / "run.json").read_text())["pending"]

    def go_back(self):
        self.command(*self.pick(["rollback"], ["rollback", 1], ["train", "--discard"]))

    def annotate(self):
        words = self.pick([], [], ["--draw", "--phrases", "bowl"], ["--set=stage2.learning_rate=0.003"])
        if self.command("annotate", *words):
            annotations = load_annotations(self.project.run)
            for episode, frame in {(0, 0), (1, 0), *self.drawn}:
                assert annotations[episode].visible[frame, annotations[episode].phrases.index(BLOCK)]

    def record(self):
        self.episodes += 1
        self.project.record(range(self.episodes))
        self.annotate()

    def draw(self):
        episode = int(self.rng.integers(5))
        ids = {track.phrase: track.object_id for track in Quality.load(self.project.run).episodes[episode]}
        if Quality.load(self.project.run).finished and all(own != episode for own, _ in self.drawn):
            box = 12, row_of(episode), 28, row_of(episode) + 16
            decision = Decision(action="draw", episode=episode, object_id=ids[BLOCK], frame=1, box=box)
            Decisions(Run.open(self.project.run)).decide(decision)
            self.drawn.add((episode, 1))
            self.annotate()

    def move(self):
        folder = self.project.folder
        copy = shutil.copytree(folder, folder.with_name(folder.name + "_"))
        shutil.rmtree(folder)
        self.project = Project(copy)

    def check(self):
        run = Run.open(self.project.run)
        weights = run.weights()
        actions = self.project.actions()
        assert np.isfinite(actions).all() and np.array_equal(self.actions.setdefault(str(weights), actions), actions)
        if weights != self.weights:  # the policy that it replaced must be whole, and one command away
            kept = [policy for policy in earlier_policies(run).values() if policy.weights() == self.weights]
            assert np.array_equal(self.project.actions(kept[-1].folder), self.actions[str(self.weights)])
            self.weights = weights

        assert {(box.episode, box.frame) for box in Review.load(run.folder).boxes} == self.drawn
        prompts = json.loads((run.folder / "prompts.json").read_text())["episodes"]
        assert all(any(prompt["box"] for prompt in prompts[episode]) for episode in "01")

        stored = Config(**json.loads((run.results / "run.json").read_text())["config"])
        used = [json.loads(line) for line in self.rates.read_text().splitlines()]
        for stage, header in run.headers().items():
            assert not differences(header.config, stored, stage)
            training = header.info["training"]
            schedule = getattr(stored, f"stage{stage}")
            assert training["steps"] == schedule.steps
            rates = {step: rate for begun, step, rate in used if begun == training["begun"] and step < schedule.steps}
            for rate in rates.values():
                is_recorded = any(f"learning_rate was {rate:g} until" in change for change in training["changes"])
                assert rate == pytest.approx(schedule.learning_rate) or is_recorded
        assert self.held_out <= set(self.project.do("inspect", run.folder)["held_out_episodes"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("WALKS", 1))))
def test_no_sequence_of_commands_edits_and_kills_loses_work(project, seed):
    walk = Walk(project, seed)
    for _ in range(STEPS):
        walk.pick(*[walk.train] * 6, walk.go_back, walk.go_back, walk.annotate, walk.record, walk.draw, walk.move)()
        walk.check()
    # Whatever has happened, the usual commands lead to a finished policy.
    walk.project.do("annotate")
    if not invoke(["train", "--run", str(walk.project.run)], walk.rates):
        walk.project.do("train", "--restart")
    walk.check()
    assert not Run.open(walk.project.run).latest.is_next
