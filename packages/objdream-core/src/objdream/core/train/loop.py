"""The training loop of all three stages."""

import itertools
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from objdream.core.errors import ObjDreamError
from objdream.core.runtime.device import share_cpu_threads
from objdream.core.storage.artifacts import Header
from objdream.core.train.best_weights import BestWeights
from objdream.core.train.checkpoint import load_checkpoint, save_checkpoint, trained_weights
from objdream.core.train.logger import TrainingLogger
from objdream.core.train.optimisers import WeightAverage, linear_weights, make_optimisers
from objdream.core.train.parallel import Parallel
from objdream.core.train.stage import Stage
from objdream.core.utils.progress import progress, say
from objdream.core.utils.streams import read_ahead

MAX_GRADIENT_NORM, FINAL_RATE_SHARE = 1.0, 0.01  # StarVLA's recipe
CHECKPOINT_INTERVAL_S, CHECKPOINT_TIME_SHARE = 30, 0.03  # as often as that, unless saving would take more than this
WARM_UP_STEPS = 3  # before steps are timed
TIMED_STEPS = (4, 12)  # the fewest and the most
TIMED_S = 1.5
LOG_STEPS = 20
VALIDATIONS = 20  # in a stage, and more at its start: a long stage on little data is at its best early on
VALIDATION_GROWTH = 1.3
STEPS_BETWEEN_VALIDATIONS = 200
VALIDATION_BATCHES = (4, 32)  # the fewest and the most
FRAMES_A_VALIDATION_BATCH = 1000  # of the training set


@dataclass
class TrainState:
    """How far a stage has come. The losses are means over a few steps."""

    steps: int = 0
    seconds: float = 0.0
    setup_seconds: float = 0.0
    """Of loading and caching, each time that the stage was started."""
    begun: float = field(default_factory=time.time)
    first_losses: dict[str, float] | None = None
    last_losses: dict[str, float] | None = None
    validation_losses: dict[str, float] | None = None
    action_error: float | None = None
    """The lowest yet on held-out episodes."""
    kept_step: int | None = None
    """The step that had it, whose weights the stage's result takes."""
    earlier_steps: int = 0
    """Those that the weights had been trained for in this run, before the stage trained them on."""
    changes: list[str] = field(default_factory=list)
    """What was otherwise than the stored settings and episodes say, for some of the steps."""


def validation_batches(stage: Stage) -> int:
    return int(np.clip(sum(map(len, stage.data.training_set)) // FRAMES_A_VALIDATION_BATCH, *VALIDATION_BATCHES))


def validations(steps: int) -> int:
    """Returns about how often a stage of so many steps is validated."""
    return 1 + min(steps // STEPS_BETWEEN_VALIDATIONS, VALIDATIONS + 4)


def rate_factor(share: float, warmup: float) -> float:
    """Linear warm-up, then a cosine, at `share` of the stage."""
    if share < warmup:
        return share / warmup
    cosine = 0.5 * (1 + math.cos(math.pi * min(1, (share - warmup) / (1 - warmup))))
    return FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine


class Trainer:
    """Every process takes each decision from the same numbers, so that none waits for another in vain."""

    def __init__(self, stage: Stage, train_state: TrainState) -> None:
        self.stage = stage
        self.distributed = stage.distributed
        self.train_state = train_state
        self.allowed_s: float | None = None
        """The time for all the steps, if that takes the place of their number."""
        self.threads = torch.get_num_threads()
        torch.manual_seed(stage.config.seed)
        stage.prepare()
        self.parallel = Parallel(stage)
        matrices = linear_weights(stage.model) if stage.schedule.optimiser == "muon" else []
        self.optimisers = make_optimisers(
            stage.parameter_groups(), stage.plan.optimiser_bits, stage.schedule.weight_decay, matrices, stage.dtype
        )
        self.groups = [group for optimiser in self.optimisers for group in optimiser.param_groups]
        self.peaks = [float(group["lr"]) * stage.rate_scale for group in self.groups]
        self.average = WeightAverage([*trained_weights(stage.model).values()]) if stage.schedule.averaging else None
        self.stateful = [*self.optimisers, *filter(None, [self.average])]
        self.best = BestWeights(stage, train_state.begun, len(train_state.changes))
        rows = np.arange(stage.batch_size)[self.distributed.rank :: self.distributed.world_size]
        self.parts = np.array_split(rows, -(-len(rows) // stage.plan.micro_batch))
        if train_state.steps:
            say(f"Resuming stage {stage.number} from step {train_state.steps}.")
            load_checkpoint(stage.run.checkpoint(stage.number), stage.model, self.stateful)

    def share(self, ahead: float = 0) -> float:
        """Returns how much of the schedule will be done in `ahead` more steps."""
        train_state = self.train_state
        if self.allowed_s:
            return train_state.seconds * (1 + ahead / max(1, train_state.steps)) / self.allowed_s
        return (train_state.steps + ahead) / self.stage.steps

    def time_steps(self) -> float:
        """Takes a few steps, and returns the seconds of one."""

        def take(count: int) -> float:
            started = time.monotonic()
            for _ in range(count):
                self.step(next(batches))
                self.train_state.steps += 1
            return self.distributed.gather((time.monotonic() - started) / count)[0]

        with self.batches() as batches:
            take(WARM_UP_STEPS - 1)
            return take(int(np.clip(TIMED_S / take(1), *TIMED_STEPS)))

    def train(self) -> None:
        stage, train_state, recent = self.stage, self.train_state, deque[dict[str, float]](maxlen=LOG_STEPS)
        with ExitStack() as stack:
            self.monitor = None
            if self.distributed.is_main:
                monitor = TrainingLogger(
                    self.parallel.accelerator, stage.run, stage.number, train_state.steps, train_state.begun
                )
                self.monitor = stack.enter_context(closing(monitor))
            batches = stack.enter_context(self.batches())
            advance = stack.enter_context(progress(f"Stage {stage.number}", 1, self.share()))
            stopping = stack.enter_context(_stop_requests())
            origin, saved_at, saving_s, validated = (
                time.monotonic() - train_state.seconds,
                train_state.seconds,
                0.0,
                train_state.steps,
            )
            if stage.starts_trained and stage.can_validate and not train_state.steps:
                self.validate()
            while (share := self.share()) < 1:
                recent.append(self.step(next(batches)))
                train_state.steps += 1
                train_state.seconds, saving_s, stop = self.agree(time.monotonic() - origin, saving_s, stopping.is_set())
                train_state.last_losses = _mean(recent)
                train_state.first_losses = train_state.first_losses or train_state.last_losses
                now, terms = self.share(), " ".join(f"{k} {v:.3f}" for k, v in train_state.last_losses.items())
                advance(now - share, f"step {train_state.steps}: {terms}")
                if self.monitor and train_state.steps % LOG_STEPS == 0:
                    self.monitor.log(train_state.steps, train_state.last_losses)
                crossed = int(now * VALIDATIONS) > int(share * VALIDATIONS)
                crossed |= train_state.steps >= VALIDATION_GROWTH * validated
                if now >= 1 or (crossed and train_state.steps - validated >= STEPS_BETWEEN_VALIDATIONS):
                    validated = train_state.steps
                    self.validate()
                if (interval := stage.config.training.checkpoint_s) is None:
                    interval = max(CHECKPOINT_INTERVAL_S, saving_s / CHECKPOINT_TIME_SHARE)
                if stop or now >= 1 or train_state.seconds - saved_at >= interval:
                    started = time.monotonic()
                    self.save()
                    saved_at, saving_s = train_state.seconds, time.monotonic() - started
                if stop:
                    raise ObjDreamError(
                        f"stage {stage.number} was stopped, and saved at step {train_state.steps}: run it again to resume"
                    )

    @property
    def draws_beside(self) -> bool:
        """Whether another thread makes the batches. On a CPU that pays only where they cost as much as a step."""
        return self.stage.device.type == "cuda" or (self.stage.has_costly_batches and self.threads > 1)

    @contextmanager
    def batches(self) -> Iterator[Any]:
        made: Any = (self.draw(step) for step in itertools.count(self.train_state.steps))
        shares_cpu = self.draws_beside and self.stage.device.type == "cpu"
        with share_cpu_threads(2) if shares_cpu else nullcontext():
            batches: Any = read_ahead(made, 2) if self.draws_beside else made
            with closing(batches):
                yield batches

    def draw(self, step: int, validating: bool = False) -> list[Any]:
        # Everything random follows from the step's number, so a resumed run repeats one that was left alone.
        rng = np.random.default_rng([self.stage.config.seed, self.stage.number, step])
        return self.stage.draw(step, rng, self.parts, validating)

    def step(self, batches: list[Any]) -> dict[str, float]:
        factor = rate_factor(self.share(ahead=0.5), self.stage.schedule.warmup)
        for group, peak in zip(self.groups, self.peaks, strict=True):
            group["lr"] = group["lr"].fill_(peak * factor) if isinstance(group["lr"], Tensor) else peak * factor
        losses = self.losses(batches)
        norm = torch.nn.utils.clip_grad_norm_(self.stage.model.parameters(), MAX_GRADIENT_NORM, foreach=True)
        values = self.finite(losses | {"norm": norm.full_tensor() if isinstance(norm, DTensor) else norm})
        del values["norm"]
        for optimiser in self.optimisers:
            optimiser.step()
            # DDP's gradients are views of its buckets. Dropped, they would be allocated a second time.
            optimiser.zero_grad(set_to_none=self.distributed.world_size == 1 or self.parallel.is_sharded)
        if self.average:
            self.average.update(self.train_state.steps + 1)
        return values

    def losses(self, batches: list[Any]) -> dict[str, Tensor]:
        """Of the whole batch, over all its parts and processes, with their gradients where those are on."""
        counted = [self.stage.counts(batch) for batch in batches]
        counts = torch.stack([torch.stack(list(each.values())) for each in counted]).float()
        weights, sums = counts / self.distributed.sum(counts.sum(0)).clamp(min=1), dict[str, Tensor]()
        for at, batch in enumerate(batches):
            with self.parallel.accumulating(at + 1 < len(batches)):
                own = dict(zip(counted[at], weights[at], strict=True))
                terms = self.parallel.objective(self.stage.losses, batch, self.share())
                terms = {name: term * own[name] for name, term in terms.items()}
                terms = {"total": torch.stack(list(terms.values())).sum()} | terms
                if torch.is_grad_enabled():
                    self.parallel.accelerator.backward(
                        terms["total"] * self.distributed.world_size
                    )  # gradients are averaged
            sums = {name: sums.get(name, 0) + term.detach() for name, term in terms.items()}
        return dict(zip(sums, self.distributed.sum(torch.stack(list(sums.values()))), strict=True))

    def finite(self, values: dict[str, Tensor]) -> dict[str, float]:
        numbers = torch.stack(list(values.values())).tolist()
        if not all(map(math.isfinite, numbers)):
            raise ObjDreamError(
                f"the loss is not finite at step {self.train_state.steps}: lower stage{self.stage.number}.learning_rate"
            )
        return dict(zip(values, numbers, strict=True))

    def agree(self, *values: float) -> list[float]:
        """The leader's times, and whether any process was asked to stop."""
        own = [*(each * self.distributed.is_main for each in values[:-1]), values[-1]]
        return self.distributed.sum(torch.tensor(own, dtype=torch.float64)).tolist()

    @torch.no_grad()
    def validate(self) -> None:
        """On the same held-out samples every time. Without any, the picture is of training samples."""
        stage = self.stage
        drawn = [self.draw(n, validating=True) for n in range(validation_batches(stage) if stage.can_validate else 1)]
        with self.average.applied() if self.average else nullcontext():
            self.judge(drawn)

    def judge(self, drawn: list[list[Any]]) -> None:
        stage = self.stage
        train_state = self.train_state
        picture = self.parallel.objective(stage.picture, drawn[0][0])
        if stage.can_validate:
            train_state.validation_losses = _mean([self.finite(self.losses(each)) for each in drawn])
            values = dict(train_state.validation_losses)
            if (error := self.action_error([part for parts in drawn for part in parts])) is not None:
                values["action_error"] = error
                self.best.offer(train_state.steps, error)
                train_state.kept_step = self.best.step
                train_state.action_error = self.best.error
            if self.monitor:
                self.monitor.log(train_state.steps, {f"validation/{name}": each for name, each in values.items()})
        if self.monitor and picture is not None:
            self.monitor.show(train_state.steps, picture)

    def action_error(self, batches: list[Any]) -> float | None:
        """Returns the mean over the `batches` of all processes, or None in a stage that trains no actions."""
        errors = [self.parallel.objective(self.stage.action_error, batch) for batch in batches]
        if errors[0] is None:
            return None
        counts = torch.stack([self.stage.counts(batch)["action"] for batch in batches])
        total, count = self.distributed.sum(torch.stack([(torch.stack(errors) * counts).sum(), counts.sum()])).tolist()
        return total / count

    def save(self) -> None:
        stage = self.stage
        with torch.no_grad():  # the last update came after the last loss, and may itself have ruined the weights
            self.finite(self.losses(self.draw(self.train_state.steps)))
        header = Header(
            kind="checkpoint", config=stage.config, parents=stage.parents(), info={"training": vars(self.train_state)}
        )
        save_checkpoint(stage.run.checkpoint(stage.number), header, stage.model, self.stateful, self.distributed)


@contextmanager
def explaining_memory(stage: Stage) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        setting = f"stage{stage.number}.{'micro_batch' if stage.number > 1 else 'batch_size'}"
        raise ObjDreamError(
            f"the GPU is out of memory: free it of other programs, or set {setting} below {stage.plan.micro_batch}"
        ) from error


def _mean(losses: Any) -> dict[str, float]:
    return {name: float(np.mean([each[name] for each in losses])) for name in losses[0]}


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Set by a first SIGTERM or Ctrl-C. A second acts as it usually does."""
    asked, is_main = threading.Event(), threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if is_main}

    def handle(number: Any, _: Any) -> None:
        asked.set()
        signal.signal(number, usual[number])

    for number in usual:
        signal.signal(number, handle)
    try:
        yield asked
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
