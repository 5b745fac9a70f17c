"""One `objdream train` command: it decides, checks and times its stages, trains them, and installs the result."""

import gc
from dataclasses import replace
from typing import Any

from objdream.core.plugins import load_plugin
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.artifacts import Header, read_tensors, save_artifact
from objdream.core.storage.history import begin_next, take_over
from objdream.core.storage.layout import CACHE, OBSERVATIONS_FILE, STAGE_KINDS, WEIGHTS, clone, discard
from objdream.core.storage.run import Run
from objdream.core.train.best_weights import best_path
from objdream.core.train.checkpoint import gather_tensors
from objdream.core.train.data import TrainingData
from objdream.core.train.decisions import Decider, StageDecision, TrainRequest
from objdream.core.train.journal import starting_weights
from objdream.core.train.loop import Trainer, TrainState, explaining_memory
from objdream.core.train.preflight import check_disk, check_inputs
from objdream.core.train.settings import earlier_times, with_hours, with_lengths_of_kept, with_pinned_models
from objdream.core.train.stage import Stage
from objdream.core.train.timing import Budget, Estimate, is_long, rehearse, speed_key
from objdream.core.utils.files import atomic
from objdream.core.utils.progress import format_duration, say


class TrainingSession:
    """Every process makes one, and they take the same decisions. Only the leader writes."""

    def __init__(self, run: Run, request: TrainRequest, distributed: DistributedContext | None = None) -> None:
        self.request = request
        self.distributed = distributed or DistributedContext()
        run = with_pinned_models(run, request.stages)
        if request.hours:
            run = with_hours(run, request.stages, request.hours)
        self.data = TrainingData.load(run, request.origin)
        decider = Decider(run, self.data.record, request)
        self.decisions = decider.decide()
        self.asked = {number: self.decisions[number] for number in request.stages}
        self.run = with_lengths_of_kept(run, self.asked, request.hours).latest
        self.journal = decider.journal.model_copy(update={"restart": decider.restart_hash or decider.journal.restart})

    def train(self) -> dict[str, dict[str, Any]]:
        """Trains each stage to the end of its schedule, and returns how far each has come."""
        for decision in self.asked.values():
            if decision.why:
                say(decision.why)
        kinds = {number: load_plugin("stages", str(number)) for number in self.asked}
        stages = [kinds[n](self.run, self.distributed, self.data, own) for n, own in self.asked.items() if own.trains]
        self.budget = self._budget()
        estimates = self._check(stages) if stages else {}
        self.distributed.barrier()  # all have read what the leader will now replace
        if self.distributed.is_main:
            self._begin()
        self.distributed.barrier()
        self.run = self.run.latest
        for number, decision in self.asked.items():
            if decision.trains:
                self._train(stages.pop(0))
                gc.collect()
            if self.distributed.is_main:
                kinds[number].finish(self.run, self.data)
                self.run.save()
            self.distributed.barrier()
        if self.distributed.is_main:
            self._end()
        self.distributed.barrier()
        return {f"stage{number}": self._result(number, estimates.get(number)) for number in self.asked}

    def _result(self, number: int, estimate: Estimate | None) -> dict[str, Any]:
        run = self.run.latest
        train_state = TrainState(**run.require(number).info["training"])
        return vars(train_state) | {
            "estimated_seconds": estimate and estimate.seconds,
            "artifact": run.artifact(number),
        }

    def _budget(self) -> Budget:
        seconds = sum(3600 * hours - spent for hours, spent in earlier_times(self.asked) if hours)
        for number, decision in self.asked.items():
            if decision.trains and (hours := getattr(self.run.config, f"stage{number}").hours):
                train_state = _tally(decision)
                seconds += 3600 * decision.start.hours_of(hours) - train_state.seconds - train_state.setup_seconds
        return Budget(seconds, self.request.made)

    def _check(self, stages: list[Stage]) -> dict[int, Estimate]:
        """Refuses what cannot be done here, and says how long the rest will take."""
        check_inputs(stages)
        train_states = [_tally(stage.decision) for stage in stages]
        estimates = []
        if is_long(stages, train_states):
            keys = self.distributed.gather(list(map(speed_key, stages)))[0]  # all must rehearse the same stages
            untimed = {key: stage for key, stage in zip(keys, stages, strict=True) if key not in self.journal.speeds}
            if untimed:
                say("Timing a few steps of each stage.")
            folder = self.run.folder / CACHE / "rehearsal"
            speeds = self.journal.speeds | {key: rehearse(stage, folder) for key, stage in untimed.items()}
            self.journal = self.journal.model_copy(update={"speeds": {key: speeds[key] for key in keys}})
            estimates = self.budget.plan(stages, train_states, [speeds[key] for key in keys])
        check_disk(stages)
        by_stage = {stage.number: own for stage, own in zip(stages, estimates, strict=False)}
        if estimates:
            parts = ", ".join(f"{format_duration(own.seconds)} for stage {number}" for number, own in by_stage.items())
            total = format_duration(sum(own.seconds for own in estimates))
            caching = format_duration(sum(own.caching_s for own in estimates))
            say(f"Training will take about {total}: {parts}. Caching is about {caching} of that.")
        return by_stage

    def _begin(self) -> None:
        """Clears the way for the stages that will be trained. No finished result of the run's policy is touched."""
        replaced = {number: decision for number, decision in self.decisions.items() if decision.trains}
        self.run.save()
        if not replaced:
            return
        run = self.run
        if run.present.artifact(2).exists() or any(run.present.artifact(number).exists() for number in replaced):
            run = begin_next(run)
        for number, decision in replaced.items():
            own = starting_weights(run, number)
            if decision.origin and decision.origin.folder != own.folder:
                with atomic(own.folder) as partial:
                    clone(decision.origin.results, partial, WEIGHTS if number > 1 else WEIGHTS[:1])
        self.data.record.store(run.results)
        starts = self.journal.starts | {number: decision.start for number, decision in replaced.items()}
        self.journal = self.journal.model_copy(update={"starts": starts})
        # A restart counts as begun only once what it replaces is gone.
        self.journal.model_copy(update={"restart": None}).store(run)
        for number, decision in reversed(replaced.items()):
            if decision.action == "begin":
                discard(run.checkpoint(number))
                discard(best_path(run, number))
            if not decision.origin:
                discard(starting_weights(run, number).folder)
            if number == 2:
                discard(run.results / OBSERVATIONS_FILE)
            discard(run.artifact(number))
        self.journal.store(run)

    def _train(self, stage: Stage) -> None:
        number = stage.number
        stage.run = replace(stage.run, is_next=self.run.is_next)
        stage.origin = stage.origin and starting_weights(self.run, number)
        for earlier, header in self.run.headers().items():
            if earlier < number:  # so that the result stores what the earlier stages were really trained with
                stage.choose(f"stage{earlier}", getattr(header.config, f"stage{earlier}").model_dump())
        train_state = _tally(stage.decision)
        with explaining_memory(stage):
            trainer = Trainer(stage, train_state)
            train_state.setup_seconds += self.budget.count(stage)
            trainer.allowed_s = self.budget.allowed_s(stage, train_state)
            trainer.train()
        if not stage.schedule.hours and train_state.steps > stage.steps:  # its checkpoint was past a length given since
            stage.choose(f"stage{number}.steps", train_state.steps)
        is_shorter = stage.hours != stage.schedule.hours if stage.hours else stage.steps < stage.full_steps
        if is_shorter:
            train_state.changes.append("it was shorter than its settings say, since it trained on from earlier weights")
        weights = gather_tensors(stage.model.state_dict(), self.distributed)
        if self.distributed.is_main:
            if train_state.kept_step is not None:
                say(
                    f"Stage {number} keeps the weights of step {train_state.kept_step}, which did best on held-out actions."
                )
                weights |= read_tensors(best_path(self.run, number), "pt")
            info = {"training": vars(train_state), **stage.info()}
            header = Header(kind=STAGE_KINDS[number], config=stage.config, parents=stage.parents(), info=info)
            save_artifact(self.run.artifact(number), header, stage.final_weights(weights))
        self.budget.count(stage)

    def _end(self) -> None:
        run = self.run
        is_whole = self.request.stages[-1] > 1 or not run.present.artifact(2).exists()
        if run.is_next and is_whole and (kept := take_over(run)):
            say(f"The policy that this one replaces is kept in {kept}. `objdream rollback` brings it back.")
        elif run.is_next and not is_whole:
            say("The run keeps its present policy until `objdream train` has trained the later stages too.")
        if self.journal.restart or self.journal.speeds:  # last, so that no failure before makes a restart start over
            self.journal.model_copy(update={"restart": None, "speeds": {}}).store(run.latest)


def _tally(decision: StageDecision) -> TrainState:
    if decision.action != "resume" or not decision.header:
        return TrainState(earlier_steps=decision.start.earlier_steps)
    train_state = TrainState(**decision.header.info["training"])
    if decision.changes:  # the best weights so far were trained without them
        return replace(
            train_state, changes=[*train_state.changes, *decision.changes], kept_step=None, action_error=None
        )
    return train_state
