"""Measuring a stage on held-out episodes while it trains."""

import numpy as np
import torch

from objdream.core.train.best_weights import BestWeights
from objdream.core.train.logger import TrainingLogger
from objdream.core.train.objective import Objective
from objdream.core.train.stage import Stage
from objdream.core.train.state import TrainState, mean_losses

VALIDATIONS = 20  # evenly spaced over a stage
# A long stage on little data is at its best early on, so it is also validated whenever its step count has grown by
# this factor.
VALIDATION_GROWTH = 1.3
EARLY_VALIDATIONS = 4  # about how many that adds
STEPS_BETWEEN_VALIDATIONS = 200  # at the least
FEWEST_BATCHES = 4
MOST_BATCHES = 32
TRAINING_FRAMES_PER_BATCH = 1000  # A larger training set gets more validation batches.


def validation_batches(stage: Stage) -> int:
    """Returns the number of batches in one validation."""
    frames = sum(map(len, stage.data.training_set))
    return int(np.clip(frames // TRAINING_FRAMES_PER_BATCH, FEWEST_BATCHES, MOST_BATCHES))


def expected_validations(steps: int) -> int:
    """Returns about how often a stage of `steps` steps is validated before its last step."""
    return min(steps // STEPS_BETWEEN_VALIDATIONS, VALIDATIONS + EARLY_VALIDATIONS)


class Validator:
    """Validates a stage on the same held-out samples each time, and keeps the weights with the lowest action error."""

    def __init__(self, objective: Objective, state: TrainState) -> None:
        self.objective = objective
        self.state = state
        self.best = BestWeights(objective.stage, state.begun, len(state.changes))
        self.last_step = state.steps

    def is_due(self, progress_before: float, progress: float) -> bool:
        """Says whether to validate after the step that took the stage from `progress_before` to `progress`.

        The last step is always validated. Any other must be at least `STEPS_BETWEEN_VALIDATIONS` steps after the last
        validation. It must also pass one of `VALIDATIONS` evenly spaced marks, or the step count must have grown by the
        factor `VALIDATION_GROWTH` since that validation.
        """
        passed_mark = int(progress * VALIDATIONS) > int(progress_before * VALIDATIONS)
        has_grown = self.state.steps >= VALIDATION_GROWTH * self.last_step
        has_waited = self.state.steps - self.last_step >= STEPS_BETWEEN_VALIDATIONS
        return progress >= 1 or ((passed_mark or has_grown) and has_waited)

    @torch.no_grad()
    def validate(self, progress: float, logger: TrainingLogger | None) -> None:
        """Measures the held-out losses and action error, logs them with a preview, and stores them in the `TrainState`.

        It saves the weights if their action error is the lowest so far. Without held-out episodes, it only logs a
        preview of training samples.
        """
        objective = self.objective
        stage = objective.stage
        state = self.state
        self.last_step = state.steps
        count = validation_batches(stage) if stage.can_validate else 1
        batches = [objective.sample(index, validating=True) for index in range(count)]
        preview = objective.parallel.forward(stage.preview, batches[0][0])
        if stage.can_validate:
            losses = [objective.require_finite(objective.losses(batch, progress), state.steps) for batch in batches]
            state.validation_losses = mean_losses(losses)
            values = dict(state.validation_losses)
            error = objective.action_error([micro_batch for batch in batches for micro_batch in batch])
            if error is not None:
                values["action_error"] = error
                self.best.update(state.steps, error)
                state.kept_step = self.best.step
                state.action_error = self.best.error
            if logger:
                logger.log(state.steps, {f"validation/{name}": value for name, value in values.items()})
        if logger and preview is not None:
            logger.log_image(state.steps, preview)
