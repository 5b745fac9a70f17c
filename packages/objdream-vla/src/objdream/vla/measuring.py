"""The parts of a policy's spec that are measured from its demonstrations, and the lines that report them."""

from typing import Any

import numpy as np

from objdream.core.annotations import Annotations
from objdream.core.config import Config
from objdream.core.data.dataset import Dataset
from objdream.core.data.defaults import choose_replan
from objdream.core.data.motion import Motion
from objdream.core.data.rows import all_rows, gripper_dimensions
from objdream.core.errors import ObjDreamError
from objdream.vla.smoothing import measure_stiffness
from objdream.vla.spec import PolicySpec, Range, Relative, spread_of_chunks

CAMERA_MOVE = 0.05
USUALLY = 0.8  # of the frames


def measure_robot(config: Config, dataset: Dataset, horizon: int) -> dict[str, Any]:
    """Returns the fields of `PolicySpec` that follow from the actions and states."""
    actions, states = all_rows(dataset)
    scale = Range.measure(actions)
    motion = Motion.measure(dataset, config.data.deltas)
    relative = None
    if config.policy.relative_actions == "joints":
        relative = Relative.measure_joints(dataset, horizon)
    elif config.policy.relative_actions is not False:
        relative = Relative.measure(dataset, horizon, motion)
    if config.policy.relative_actions and relative is None:
        raise ObjDreamError("policy.relative_actions is on, and no action is a joint's target or a delta: unset it")
    switches = {at for at, kind in enumerate(motion.kinds) if kind != "delta" and len(np.unique(actions[:, at])) == 2}
    grippers = sorted(gripper_dimensions(dataset) | switches)
    chunks, _, in_episode = spread_of_chunks(dataset, horizon)
    forecasts = config.policy.future_steps
    return {
        "horizon": horizon,
        "replan": choose_replan(dataset, horizon),
        "forecast_steps": [-(-step * horizon // forecasts) for step in range(1, forecasts + 1)],
        "actions": scale,
        "relative": relative,
        "motion": motion,
        "grippers": grippers,
        "stiffness": measure_stiffness(scale.normalise(chunks[in_episode[:, -1]]), grippers),
        "states": Range.measure(states),
        "state_motion": config.policy.state_motion,
    }


def choose_camera_move(config: Config, dataset: Dataset, annotations: Annotations) -> float:
    """Returns how far training moves all geometry together. Only a gripper in view then tells where objects are."""
    if config.stage2.regularise.camera is not None:
        return config.stage2.regularise.camera
    seen = 0
    labelled = 0
    for episode in dataset:
        annotation = annotations[episode.index]
        grippers = annotation.trusted & np.array([phrase.role == "robot" for phrase in annotation.objects], bool)
        seen += (grippers & annotation.visible).any(1).sum()
        labelled += grippers.any(1).sum()
    return CAMERA_MOVE if seen > USUALLY * labelled else 0


def describe_choices(spec: PolicySpec, augmentations: int, camera_move: float, displaces: bool) -> list[str]:
    """Returns a sentence for each default that followed from the data."""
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
