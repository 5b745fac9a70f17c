"""The training loop of all three stages."""

import itertools
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.runtime.compilation import is_compiled
from objdream.core.runtime.device import divide_cpu_threads
from objdream.core.storage.artifacts import Header
from objdream.core.train.checkpoint import load_checkpoint, save_checkpoint, trained_weights
from objdream.core.train.logger import TrainingLogger
from objdream.core.train.memory_planning import plan_memory
from objdream.core.train.objective import Objective
from objdream.core.train.optimisers import WeightAverage, linear_weights, make_optimisers
from objdream.core.train.stage import Stage
from objdream.core.train.state import TrainState, mean_losses
from objdream.core.train.validation import Validator
from objdream.core.utils.progress import progress as progress_bar
from objdream.core.utils.progress import say
from objdream.core.utils.streams import read_ahead

MAX_GRADIENT_NORM = 1.0  # as in StarVLA's recipe
CHECKPOINT_INTERVAL_S = 30
CHECKPOINT_TIME_FRACTION = 0.03  # Checkpoints are written less often if they would take more of the time than this.
LOG_STEPS = 20
BATCHES_AHEAD = 2


class Trainer:
    """Prepares a stage and runs its training loop.

    All processes base each decision, such as when to stop or save, on the same numbers, so that none is left waiting.
    """

    def __init__(self, stage: Stage, state: TrainState) -> None:
        self.stage = stage
        self.distributed = stage.distributed
        self.state = state
        self.time_limit_s: float | None = None
        """The time for all the stage's steps. If it is set, it takes the place of their number."""
        self.threads = torch.get_num_threads()
        self.plan = plan_memory(stage)
        torch.manual_seed(stage.config.seed)
        stage.prepare()
        self.distributed.barrier()
        self.objective = Objective(stage, self.plan)
        settings = stage.settings
        matrices = linear_weights(stage.model) if settings.optimiser == "muon" else []
        compiled = is_compiled(stage.config)
        self.optimisers = make_optimisers(
            stage.parameter_groups(), self.plan.optimiser_bits, settings.weight_decay, matrices, stage.dtype, compiled
        )
        self.groups = [group for optimiser in self.optimisers for group in optimiser.param_groups]
        self.peak_rates = [float(group["lr"]) * stage.schedule.rate_scale for group in self.groups]
        self.average = WeightAverage(list(trained_weights(stage.model).values())) if settings.averaging else None
        self.checkpointed = [*self.optimisers, self.average] if self.average else self.optimisers
        self.validator = Validator(self.objective, state)
        if state.steps:
            say(f"Resuming stage {stage.number} from step {state.steps}.")
            load_checkpoint(stage.run.checkpoint(stage.number), stage.model, self.checkpointed)

    def progress(self, steps_ahead: float = 0) -> float:
        """Returns the fraction of the stage that is done, or that will be done in `steps_ahead` more steps.

        It is a fraction of the time limit if there is one, and otherwise of the steps. It can exceed 1.
        """
        state = self.state
        if self.time_limit_s:
            return state.seconds * (1 + steps_ahead / max(1, state.steps)) / self.time_limit_s
        return (state.steps + steps_ahead) / self.stage.schedule.steps

    def train(self) -> None:
        """Trains to the end of the schedule. After Ctrl-C or SIGTERM, it writes a checkpoint and raises an error."""
        stage = self.stage
        with ExitStack() as stack:
            logger = None
            if self.distributed.is_main:
                accelerator = self.objective.parallel.accelerator
                logger = TrainingLogger(accelerator, stage.run, stage.number, self.state.steps, self.state.begun)
                stack.callback(logger.close)
            batches = stack.enter_context(self.batches())
            advance = stack.enter_context(progress_bar(f"Stage {stage.number}", 1, self.progress()))
            stop_request = stack.enter_context(_catch_stop_signals())
            self._loop(batches, logger, advance, stop_request)

    def _loop(
        self, batches: Any, logger: TrainingLogger | None, advance: Callable[..., None], stop_request: threading.Event
    ) -> None:
        stage = self.stage
        state = self.state
        recent_losses: deque[dict[str, float]] = deque(maxlen=LOG_STEPS)
        clock_zero = time.monotonic() - state.seconds
        saved_at_s = state.seconds
        saving_s = 0.0
        if stage.starts_trained and stage.can_validate and not state.steps:
            self._validate(logger)
        while (progress_before := self.progress()) < 1:
            recent_losses.append(self.step(next(batches)))
            state.steps += 1
            state.seconds, saving_s, stop = self._agree(time.monotonic() - clock_zero, saving_s, stop_request.is_set())
            progress = self.progress()

            state.last_losses = mean_losses(recent_losses)
            state.first_losses = state.first_losses or state.last_losses
            terms = " ".join(f"{name} {value:.3f}" for name, value in state.last_losses.items())
            advance(progress - progress_before, f"step {state.steps}: {terms}")
            if logger and state.steps % LOG_STEPS == 0:
                logger.log(state.steps, state.last_losses)
            if self.validator.is_due(progress_before, progress):
                self._validate(logger)

            interval_s = stage.config.training.checkpoint_s
            if interval_s is None:
                interval_s = max(CHECKPOINT_INTERVAL_S, saving_s / CHECKPOINT_TIME_FRACTION)
            if stop or progress >= 1 or state.seconds - saved_at_s >= interval_s:
                started = time.monotonic()
                self._save()
                saved_at_s = state.seconds
                saving_s = time.monotonic() - started
            if stop:
                raise ObjDreamError(
                    f"stage {stage.number} was stopped, and saved at step {state.steps}: "
                    "run the same command again to resume",
                    ErrorCode.INTERRUPTED,
                )

    @contextmanager
    def batches(self) -> Iterator[Any]:
        """Yields an endless iterator over the batches of the steps to come.

        A thread makes them ahead on a GPU, and on a CPU with several threads if making a batch runs a frozen model.
        """
        on_cpu = self.stage.device.type == "cpu"
        # On a CPU, a second thread helps only if making a batch costs about as much as a step.
        uses_thread = not on_cpu or (self.stage.has_costly_batches and self.threads > 1)
        batches: Any = (self.objective.sample(step) for step in itertools.count(self.state.steps))
        with divide_cpu_threads(2) if uses_thread and on_cpu else nullcontext():
            if uses_thread:
                batches = read_ahead(batches, BATCHES_AHEAD)
            with closing(batches):
                yield batches

    def step(self, micro_batches: list[Any]) -> dict[str, float]:
        """Takes one optimiser step, and returns its losses. The caller must increase `state.steps`."""
        factor = self.stage.schedule.rate_factor(self.progress(steps_ahead=0.5))
        for group, peak in zip(self.groups, self.peak_rates, strict=True):
            group["lr"] = group["lr"].fill_(peak * factor) if isinstance(group["lr"], Tensor) else peak * factor
        losses = self.objective.losses(micro_batches, self.progress())
        norm = torch.nn.utils.clip_grad_norm_(self.stage.model.parameters(), MAX_GRADIENT_NORM, foreach=True)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        values = self.objective.require_finite(losses | {"norm": norm}, self.state.steps)
        del values["norm"]
        for optimiser in self.optimisers:
            optimiser.step()
            # DDP's gradients are views of its buckets. If they were set to None, they would be allocated a second time.
            optimiser.zero_grad(set_to_none=self.distributed.world_size == 1 or self.plan.sharding)
        if self.average:
            self.average.update(self.state.steps + 1)
        return values

    def _validate(self, logger: TrainingLogger | None) -> None:
        with self.average.applied() if self.average else nullcontext():
            self.validator.validate(self.progress(), logger)

    def _agree(self, elapsed_s: float, saving_s: float, stop: bool) -> list[float]:
        """Returns the main process's `elapsed_s` and `saving_s`, and how many processes were asked to stop."""
        times = [elapsed_s, saving_s] if self.distributed.is_main else [0, 0]
        return self.distributed.sum(torch.tensor([*times, stop], dtype=torch.float64)).tolist()

    def _save(self) -> None:
        stage = self.stage
        step = self.state.steps
        with torch.no_grad():  # The last update came after the last loss, and may have ruined the weights.
            self.objective.require_finite(self.objective.losses(self.objective.sample(step), self.progress()), step)
        info = {"training": vars(self.state)}
        header = Header(kind="checkpoint", config=stage.config, parents=stage.parents(), info=info)
        save_checkpoint(stage.run.checkpoint(stage.number), header, stage.model, self.checkpointed, self.distributed)
        self.distributed.barrier()


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that the first SIGTERM or Ctrl-C sets. A second signal has its usual effect."""
    stop_request = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    usual_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if in_main_thread}

    def handle(number: Any, _: Any) -> None:
        stop_request.set()
        signal.signal(number, usual_handlers[number])

    for number in usual_handlers:
        signal.signal(number, handle)
    try:
        yield stop_request
    finally:
        for number, handler in usual_handlers.items():
            signal.signal(number, handler)
