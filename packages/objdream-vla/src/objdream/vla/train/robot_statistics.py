"""The parts of a policy's spec that are measured from its demonstrations, and the lines that report them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from objdream.core.config.schema import Config
from objdream.core.data.conventions import is_libero
from objdream.core.data.dataset import Dataset
from objdream.core.data.defaults import choose_replan
from objdream.core.data.motion import Motion
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.annotations import Annotation
from objdream.vla.spec.policy_spec import NormStats, PolicySpec, RelativeActions, sample_chunks
from objdream.vla.spec.smoothing import measure_stiffness

CAMERA_MOVE = 0.05
IN_VIEW_FRACTION = 0.8  # The camera is moved only if a gripper is visible in over this fraction of the frames.


def measure_robot(config: Config, dataset: Dataset, horizon: int) -> dict[str, Any]:
    """Returns the fields of `PolicySpec` that follow from the actions and states."""
    motion = Motion.measure(dataset)
    rows = motion.rows(dataset)
    relative = None
    if config.policy.relative_actions == "joints":
        relative = RelativeActions.measure_joints(rows, horizon, motion)
    elif config.policy.relative_actions is not False:
        relative = RelativeActions.measure(rows, horizon, motion)
    if config.policy.relative_actions and relative is None:
        raise ObjDreamError(
            "policy.relative_actions is on, but no action is a joint's target or a delta: "
            "add --set policy.relative_actions=null",
            ErrorCode.INVALID_SETTING,
        )
    chunks, _, action_mask = sample_chunks(rows, horizon, motion)
    states = motion.states.nearest(rows.states)
    actions = motion.near(rows.actions[:, None], states)[:, 0]
    # A chunk can go past the angle at which a joint wraps round, so the range must cover the chunks too.
    scale = NormStats.measure(actions).model_copy(
        update={
            "minimum": np.minimum(actions.min(0), chunks.min((0, 1))).tolist(),
            "maximum": np.maximum(actions.max(0), chunks.max((0, 1))).tolist(),
        }
    )
    forecasts = config.policy.future_steps
    return {
        "horizon": horizon,
        "replan": choose_replan(dataset, horizon),
        "forecast_steps": [-(-step * horizon // forecasts) for step in range(1, forecasts + 1)],
        "actions": scale,
        "relative": relative,
        "motion": motion,
        "is_libero": is_libero(dataset.robot),
        "stiffness": measure_stiffness(scale.normalise(chunks[action_mask[:, -1]]), motion.grippers),
        "states": NormStats.measure(states),
        "state_motion": config.policy.state_motion,
    }


def choose_camera_move(config: Config, dataset: Dataset, annotations: Mapping[int, Annotation]) -> float:
    """Returns how far training can zoom, turn and shift all objects' geometry together, to simulate a moved camera.

    It is `stage2.regularise.camera` if that is set. Otherwise it is `CAMERA_MOVE` if a gripper is visible in over
    `IN_VIEW_FRACTION` of its annotated frames, and else 0. After such a move, only a visible gripper shows where the
    objects are relative to the robot.
    """
    if config.stage2.regularise.camera is not None:
        return config.stage2.regularise.camera
    seen = 0
    labelled = 0
    for episode in dataset:
        annotation = annotations[episode.index]
        grippers = annotation.trusted & annotation.is_gripper
        seen += (grippers & annotation.visible).any(1).sum()
        labelled += grippers.any(1).sum()
    return CAMERA_MOVE if seen > IN_VIEW_FRACTION * labelled else 0


def describe_choices(spec: PolicySpec, augmentations: int, camera_move: float, displaces: bool) -> list[str]:
    """Returns a sentence for each default that followed from the data.

    `augmentations` is the number of cached copies of each frame, `camera_move` is from `choose_camera_move`, and
    `displaces` says whether training moves the gripper off its path.
    """
    joints = len(spec.relative.joints) if spec.relative else 0
    deltas = len(spec.relative.deltas) if spec.relative else 0
    return [
        f"The horizon is {spec.horizon} actions ({spec.horizon / spec.fps:.2g} s), "
        f"and the policy replans after {spec.replan}.",
        f"Of {len(spec.actions)} action dimensions, {joints} are learnt relative to the state, "
        f"{deltas} are summed along the chunk, and {np.count_nonzero(spec.stiffness)} are smoothed.",
        f"Fixed augmentations of each frame: {augmentations}. The camera is moved by up to {camera_move:.0%}.",
        f"The gripper is {'' if displaces else 'not '}moved off its path to teach corrections.",
    ]
