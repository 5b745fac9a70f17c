"""One `objdream train` command, from deciding what to train to installing the new policy."""

import gc
from dataclasses import replace
from typing import Any

from objdream.core.plugins import load_plugin
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.artifacts import Header, read_tensors, save_artifact
from objdream.core.storage.history import begin_next, promote_next
from objdream.core.storage.layout import CACHE, OBSERVATIONS_FILE, STAGE_KINDS, WEIGHTS, clone, discard
from objdream.core.storage.run import Run
from objdream.core.train.best_weights import best_path
from objdream.core.train.checkpoint import gather_tensors
from objdream.core.train.data import TrainingData
from objdream.core.train.decisions import Decider, TrainRequest
from objdream.core.train.journal import starting_weights
from objdream.core.train.loop import Trainer
from objdream.core.train.memory_planning import explain_out_of_memory
from objdream.core.train.preflight import check_disk, check_inputs
from objdream.core.train.settings import finished_times, with_hours, with_lengths_of_kept, with_pinned_models
from objdream.core.train.stage import Stage
from objdream.core.train.state import TrainState
from objdream.core.train.timing import TimeBudget, TimeEstimate, is_worth_timing, rehearse, speed_key
from objdream.core.utils.files import atomic
from objdream.core.utils.progress import format_duration, say


class TrainingSession:
    """The work of one `objdream train` command.

    Every process makes its own session, and all reach the same decisions. Only the main process writes results.
    """

    def __init__(self, run: Run, request: TrainRequest, distributed: DistributedContext | None = None) -> None:
        self.request = request
        self.distributed = distributed or DistributedContext()
        run = with_pinned_models(run, request.stages)
        if request.hours:
            run = with_hours(run, request.stages, request.hours)
        self.data = TrainingData.load(run, request.origin)
        decider = Decider(run, self.data.record, request)
        self.decisions = decider.decide()
        self.requested = {number: self.decisions[number] for number in request.stages}
        self.run = with_lengths_of_kept(run, self.requested, request.hours).latest
        self.journal = decider.journal.model_copy(update={"restart": decider.restart_hash or decider.journal.restart})
        self.budget = TimeBudget(self._seconds_left(), request.made)

    def train(self) -> dict[str, dict[str, Any]]:
        """Trains the requested stages that need it, and makes the result the run's policy.

        It returns a dictionary for each requested stage, under a key such as `stage2`. That has the fields of the final
        `TrainState`, `estimated_seconds`, and the path of the `artifact`.
        """
        distributed = self.distributed
        classes = {number: load_plugin("stages", str(number)) for number in self.requested}
        stages = []
        for number, decision in self.requested.items():
            if decision.message:
                say(decision.message)
            if decision.trains:
                stages.append(classes[number](self.run, distributed, self.data, decision))
        estimates = self._check(stages) if stages else {}
        distributed.barrier()  # All processes have now read the files that the main one will replace.
        if distributed.is_main:
            self._prepare_folder()
        distributed.barrier()
        self.run = self.run.latest
        for number, decision in self.requested.items():
            if decision.trains:
                self._train_stage(stages.pop(0))  # It leaves the list, so that its memory is freed.
                gc.collect()
            if distributed.is_main:
                classes[number].finish(self.run, self.data)
                self.run.save()
            distributed.barrier()
        if distributed.is_main:
            self._install()
        distributed.barrier()
        return {f"stage{number}": self._result(number, estimates.get(number)) for number in self.requested}

    def _seconds_left(self) -> float:
        """Returns the seconds that remain of the stages' time limits, after the time that earlier commands spent."""
        seconds = sum(3600 * hours - spent_s for hours, spent_s in finished_times(self.requested) if hours)
        for number, decision in self.requested.items():
            hours = getattr(self.run.config, f"stage{number}").hours
            if decision.trains and hours:
                seconds += 3600 * decision.start.hours_of(hours) - decision.train_state().total_seconds
        return seconds

    def _check(self, stages: list[Stage]) -> dict[int, TimeEstimate]:
        """Refuses a training that cannot be done on this machine. Prints and returns any time estimates."""
        check_inputs(stages)
        estimates = self._estimate(stages) if is_worth_timing(stages) else {}
        check_disk(stages)
        if estimates:
            parts = [f"{format_duration(time.seconds)} for stage {number}" for number, time in estimates.items()]
            total = format_duration(sum(time.seconds for time in estimates.values()))
            caching = format_duration(sum(time.caching_s for time in estimates.values()))
            say(f"Training will take about {total}: {', '.join(parts)}. Caching is about {caching} of that.")
        return estimates

    def _estimate(self, stages: list[Stage]) -> dict[int, TimeEstimate]:
        # All processes take the main one's keys, so that all rehearse the same stages.
        keys = self.distributed.gather([speed_key(stage) for stage in stages])[0]
        if not self.journal.speeds.keys() >= set(keys):
            say("Timing a few steps of each stage.")
        folder = self.run.folder / CACHE / "rehearsal"
        speeds = [
            self.journal.speeds.get(key) or rehearse(stage, folder) for key, stage in zip(keys, stages, strict=True)
        ]
        self.journal = self.journal.model_copy(update={"speeds": dict(zip(keys, speeds, strict=True))})
        return {stage.number: time for stage, time in zip(stages, self.budget.plan(stages, speeds), strict=True)}

    def _prepare_folder(self) -> None:
        """Records how each stage starts, and removes what it will replace. The run's current policy is not touched."""
        trained = {number: decision for number, decision in self.decisions.items() if decision.trains}
        self.run.save()
        if not trained:
            return
        run = self.run
        if any(run.present.artifact(number).exists() for number in (2, *trained)):
            run = begin_next(run)
        for number, decision in trained.items():
            copy = starting_weights(run, number)
            if decision.origin and decision.origin.folder != copy.folder:
                with atomic(copy.folder) as partial:
                    clone(decision.origin.results, partial, WEIGHTS if number > 1 else WEIGHTS[:1])
        self.data.record.store(run.results)
        starts = self.journal.starts | {number: decision.start for number, decision in trained.items()}
        self.journal = self.journal.model_copy(update={"starts": starts})
        # A restart counts as begun only once the files that it replaces are gone.
        self.journal.model_copy(update={"restart": None}).store(run)
        for number, decision in reversed(trained.items()):
            if decision.action == "begin":
                discard(run.checkpoint(number))
                discard(best_path(run, number))
            if not decision.origin:
                discard(starting_weights(run, number).folder)
            if number == 2:
                discard(run.results / OBSERVATIONS_FILE)
            discard(run.artifact(number))
        self.journal.store(run)

    def _train_stage(self, stage: Stage) -> None:
        stage.run = replace(stage.run, is_next=self.run.is_next)
        if stage.origin:
            stage.origin = starting_weights(self.run, stage.number)
        for earlier, header in self.run.headers().items():
            if earlier < stage.number:  # The result must store what the earlier stages were really trained with.
                stage.set(f"stage{earlier}", getattr(header.config, f"stage{earlier}").model_dump())
        state = stage.decision.train_state()
        with explain_out_of_memory(stage):
            trainer = Trainer(stage, state)
            state.setup_seconds += self.budget.charge(stage)
            trainer.time_limit_s = self.budget.time_limit_s(stage, state)
            trainer.train()
        del trainer
        self._save_result(stage, state)
        self.budget.charge(stage)

    def _save_result(self, stage: Stage, state: TrainState) -> None:
        number = stage.number
        if not stage.schedule.hours and state.steps > stage.schedule.steps:
            stage.set(f"stage{number}.steps", state.steps)  # The length was lowered to before the checkpoint.
        if stage.schedule.is_shortened:
            state.changes.append("it was shorter than its settings say, since it only fine-tuned earlier weights")
        weights = gather_tensors(stage.model.state_dict(), self.distributed)
        if not self.distributed.is_main:
            return
        if state.kept_step is not None:
            say(f"Stage {number} keeps the weights of step {state.kept_step}, which did best on held-out actions.")
            weights |= read_tensors(best_path(self.run, number), "pt")
        info = {"training": vars(state), **stage.info()}
        header = Header(kind=STAGE_KINDS[number], config=stage.config, parents=stage.parents(), info=info)
        save_artifact(self.run.artifact(number), header, stage.final_weights(weights))

    def _install(self) -> None:
        """Makes the new results the run's present ones.

        If only stage 1 was requested and the run has a policy, the run keeps that policy and its encoder.
        """
        run = self.run
        can_take_over = self.request.stages[-1] > 1 or not run.present.artifact(2).exists()
        if run.is_next and not can_take_over:
            say("The run keeps its current policy until `objdream train` has trained the later stages too.")
        elif run.is_next and (kept := promote_next(run)):
            say(f"The policy that this one replaces is kept in {kept}. `objdream rollback` brings it back.")
        # This comes last, so that a restart whose takeover failed is resumed, and not started over.
        if self.journal.restart or self.journal.speeds:
            self.journal.model_copy(update={"restart": None, "speeds": {}}).store(run.latest)

    def _result(self, number: int, estimate: TimeEstimate | None) -> dict[str, Any]:
        run = self.run.latest
        state = TrainState.from_header(run.require(number))
        return vars(state) | {"estimated_seconds": estimate and estimate.seconds, "artifact": run.artifact(number)}
