"""The training loop of all three stages."""

import json
import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdream.core.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.errors import ObjDreamError
from objdream.core.nn.pretrained import load_weights
from objdream.core.nn.stage import Stage
from objdream.core.progress import progress, say
from objdream.core.run import STAGE_KINDS

BETAS, WEIGHT_DECAY, MAX_GRADIENT_NORM, FINAL_RATE_SHARE = (0.9, 0.95), 1e-8, 1.0, 0.01  # StarVLA's recipe
CHECKPOINT_INTERVAL_S, CHECKPOINT_TIME_SHARE = 30, 0.03  # as often as that, unless saving would take more than this
LOG_STEPS = 20


def train_stage(stage: Stage, restart: bool = False, keep_if_used: bool = False) -> dict[str, Any]:
    """Train to the end of the stage's schedule, from where it was left.

    With `keep_if_used`, a stage that a later one has started from counts as finished, whatever its schedule.
    """
    run, number, parents = stage.run, stage.number, stage.parents()
    artifact, trainer = run.artifact(number), _Trainer(stage, parents)
    for path in () if restart else (run.checkpoint(number), artifact):
        # Weights made from an earlier stage that has since been replaced cannot be used, so nothing is lost.
        if not path.exists() or run.is_stale(header := read_header(path)):
            continue
        if difference := stage.difference(header, number, parents):
            raise ObjDreamError(
                f"stage {number} was trained with {difference}: "
                "add --restart to train it again from the start, or use a new --run folder"
            )
        trainer.tally = Tally(**header.info["training"])
        if artifact.exists() and read_header(artifact).info["training"] == header.info["training"]:
            if trainer.share() >= 1 or (keep_if_used and run.is_used(number)):
                say(f"Stage {number} is already trained. `--stage {number}` with more --steps trains it further.")
                return vars(trainer.tally) | {"artifact": artifact}
            if path == artifact:
                raise ObjDreamError(f"stage {number} has no checkpoint to go on from: add --restart")
        break
    try:
        trainer.train()
    except torch.OutOfMemoryError as error:
        raise ObjDreamError(
            f"the GPU is out of memory: lower stage{number}.batch_size, or take a smaller preset"
        ) from error
    info = {"training": vars(trainer.tally), **stage.info()}
    header = Header(kind=STAGE_KINDS[number], config=stage.config, parents=parents, info=info)
    save_artifact(artifact, header, stage.model.state_dict())
    return vars(trainer.tally) | {"artifact": artifact}


@dataclass
class Tally:
    """How far a stage has come. The losses are means over a few steps."""

    steps: int = 0
    seconds: float = 0.0
    first_losses: dict[str, float] | None = None
    last_losses: dict[str, float] | None = None


def rate_factor(share: float, warmup: float) -> float:
    """Linear warm-up, then a cosine, at `share` of the stage."""
    if share < warmup:
        return share / warmup
    cosine = 0.5 * (1 + math.cos(math.pi * min(1, (share - warmup) / (1 - warmup))))
    return FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine


class _Trainer:
    def __init__(self, stage: Stage, parents: dict[str, str]) -> None:
        self.stage, self.parents, self.tally = stage, parents, Tally()
        self.checkpoint = stage.run.checkpoint(stage.number)
        self.log = stage.run.folder / "logs" / f"stage{stage.number}.jsonl"

    def share(self, ahead: float = 0) -> float:
        """How much of the schedule will be done in `ahead` more steps."""
        if hours := self.stage.schedule.hours:
            return self.tally.seconds * (1 + ahead / max(1, self.tally.steps)) / (3600 * hours)
        return (self.tally.steps + ahead) / self.stage.schedule.steps

    def train(self) -> None:
        stage, tally = self.stage, self.tally
        torch.manual_seed(stage.config.seed)
        stage.prepare()
        stage.run.save()
        self.optimiser = torch.optim.AdamW(stage.parameter_groups(), betas=BETAS, weight_decay=WEIGHT_DECAY, fused=True)
        self.peaks = [group["lr"] for group in self.optimiser.param_groups]
        self.log.parent.mkdir(exist_ok=True)
        if tally.steps:
            say(f"Resuming stage {stage.number} from step {tally.steps}.")
            self.load()
        else:
            self.log.write_text("")

        recent: deque[dict[str, float]] = deque(maxlen=LOG_STEPS)
        due = tally.seconds + CHECKPOINT_INTERVAL_S
        with progress(f"Stage {stage.number}", 1, self.share()) as advance:
            while (share := self.share()) < 1:
                started = time.monotonic()
                recent.append(self.step())
                tally.steps += 1
                tally.seconds += time.monotonic() - started
                tally.last_losses = {name: float(np.mean([each[name] for each in recent])) for name in recent[0]}
                tally.first_losses = tally.first_losses or tally.last_losses
                advance(self.share() - share, f"step {tally.steps}, loss {tally.last_losses['total']:.3f}")
                if tally.steps % LOG_STEPS == 0:
                    with self.log.open("a") as log:
                        print(json.dumps({"step": tally.steps, **tally.last_losses}), file=log)
                if tally.seconds >= due or self.share() >= 1:
                    started = time.monotonic()
                    self.save()
                    due = tally.seconds + max(
                        CHECKPOINT_INTERVAL_S, (time.monotonic() - started) / CHECKPOINT_TIME_SHARE
                    )

    def step(self) -> dict[str, float]:
        # Everything random follows from the step's number, so a resumed run repeats one that was left alone.
        rng = np.random.default_rng([self.stage.config.seed, self.stage.number, self.tally.steps])
        torch.manual_seed(int(rng.integers(2**63)))
        for group, peak in zip(self.optimiser.param_groups, self.peaks, strict=True):
            group["lr"] = peak * rate_factor(self.share(ahead=0.5), self.stage.schedule.warmup)
        losses = self.stage.losses(self.tally.steps, self.share(), rng)
        total = torch.stack(list(losses.values())).sum()
        total.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.stage.model.parameters(), MAX_GRADIENT_NORM, foreach=True)
        *values, gradient_norm = torch.stack([total, *losses.values(), norm]).tolist()
        if not math.isfinite(values[0] + gradient_norm):
            raise ObjDreamError(
                f"the loss is not finite at step {self.tally.steps}: lower stage{self.stage.number}.learning_rate"
            )
        self.optimiser.step()
        self.optimiser.zero_grad()
        return dict(zip(["total", *losses], values, strict=True))

    def save(self) -> None:
        tensors = {f"model.{name}": tensor for name, tensor in self.stage.model.state_dict().items()}
        for index, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{index}.{name}": tensor for name, tensor in state.items()}
        info = {"training": vars(self.tally)}
        header = Header(kind="checkpoint", config=self.stage.config, parents=self.parents, info=info)
        save_artifact(self.checkpoint, header, tensors)

    def load(self) -> None:
        weights: dict[str, Tensor] = {}
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in read_tensors(self.checkpoint, "pt").items():
            owner, _, name = key.partition(".")
            if owner == "model":
                weights[name] = tensor
            else:
                index, _, name = name.partition(".")
                state.setdefault(int(index), {})[name] = tensor.clone()
        load_weights(self.stage.model, weights, self.checkpoint)
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
