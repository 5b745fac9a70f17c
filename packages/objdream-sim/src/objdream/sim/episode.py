"""Runs one closed-loop episode of a policy in a benchmark's environment."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from objdream.client import Driver, ServerError
from objdream.core.config.schema import Gripper
from objdream.core.data.conventions import Conventions
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.files import digest
from objdream.sim.environment import Case, EnvObservation, Scene
from objdream.sim.video import SlotDetails, upscale_mask, write_video

DONE_WINDOW_S = 1.0  # the time after a success in which a policy should report that it has finished


@dataclass(frozen=True)
class EvalSettings:
    """The settings with which a policy is evaluated. They are the options of `objdream eval` of the same names."""

    benchmark: str
    seed: int
    backend: str
    precision: str
    replan: int | None
    delay: int | None
    control: str | None

    def to_json(self) -> dict[str, Any]:
        """Returns the settings as results store them, with the benchmark's name under the key `world`."""
        values = asdict(self)
        return {"world": values.pop("benchmark")} | values


@dataclass(frozen=True)
class Outcome:
    """The stored result of one episode."""

    shift: str
    suite: str
    task: str
    episode: int
    scene: int
    """The simulator's seed for the scene, in a benchmark that has one."""
    instruction: str
    """The instruction that the policy was given."""
    success: bool
    steps: int
    stalls: int
    """The number of steps in which the robot waited for a late chunk."""
    mask_iou: float | None
    """The mean IoU of the encoder's masks, or None if there are no true masks or no predicted masks to compare."""
    refusal: str | None
    """The error with which the policy refused the instruction. A refusal counts as a failure."""
    video: str | None
    interlock: str | None = None
    """The name of the interlock that held the robot still and so ended the episode, or None."""
    done_early: bool = False
    """Whether the policy reported that it had finished before the task succeeded."""
    done: bool | None = None
    """Whether the policy reported `done` within `DONE_WINDOW_S` of its success, or None if that was not measured."""
    terminated: bool = False
    """Whether the environment ended the episode before the step limit, without a success."""


class _LazyImages(Mapping[str, np.ndarray]):
    """The current camera images. They are rendered only if they are read, and are then added to `observations`.

    With `blank`, the reader gets black images, while `observations` gets the real ones.
    """

    def __init__(self, env: Any, observations: list[EnvObservation], blank: bool) -> None:
        self.env = env
        self.observations = observations
        self.blank = blank

    @cached_property
    def images(self) -> dict[str, np.ndarray]:
        observation = self.env.observe()
        self.observations.append(observation)
        return {name: np.zeros_like(image) if self.blank else image for name, image in observation.images.items()}

    def __getitem__(self, camera: str) -> np.ndarray:
        return self.images[camera]

    def __iter__(self) -> Iterator[str]:
        return iter(self.images)

    def __len__(self) -> int:
        return len(self.images)


class _RecordingRollout:
    """A wrapper around a rollout that keeps the slot details of every policy call."""

    sent: np.ndarray | None = None
    interlock: Any = None
    done = False

    def __init__(self, policy: Any, rollout: Any, with_attention: bool) -> None:
        self.policy = policy
        self.rollout = rollout
        self.with_attention = with_attention
        self.details: list[SlotDetails] = []

    def act(self, images: Mapping[str, np.ndarray], state: np.ndarray, committed: Any = None) -> np.ndarray:
        images = dict(images)
        # Any episode may fail and need its masks, which the policy has anyway. Attention takes a second VLM pass.
        self.rollout.detail = self.with_attention or "masks"
        self.rollout.sent = self.sent
        actions = self.rollout.act(images=images, state=state, committed=committed)
        self.interlock = self.rollout.interlock
        self.done = self.rollout.done
        self.details.append(self.rollout.details)
        return actions


class _ControlLoop:
    """The loop that passes observations from an environment to a policy, and actions back, for one episode."""

    def __init__(
        self,
        env: Any,
        gripper: Gripper | None,
        rollout: _RecordingRollout,
        driver: Driver | None,
        settings: EvalSettings,
    ) -> None:
        """Executes asynchronously through `driver` if there is one, and otherwise calls `rollout` directly."""
        self.env = env
        self.gripper = gripper
        self.rollout = rollout
        self.driver = driver
        self.settings = settings
        self.status = driver or rollout  # has the policy's latest `interlock` and `done`
        self.conventions = Conventions(gripper=rollout.policy.description["gripper"])
        self.observations: list[EnvObservation] = []
        self.steps = 0
        self.success = False
        self.ended = False
        self.done_early = False
        self.refusal: str | None = None

    def run(self, max_steps: int) -> None:
        """Runs until success, the end of the episode or its steps, an interlock, or a refusal of the instruction."""
        while self.steps < max_steps and not (self.success or self.ended or self.status.interlock):
            try:
                actions = self._next_actions()
            except (ObjDreamError, ServerError) as error:
                if getattr(error, "code", None) != ErrorCode.INVALID_INSTRUCTION:
                    raise
                self.refusal = str(error)
                return
            self.done_early |= self.status.done
            steps, self.success, self.ended = self.env.run(actions[: max_steps - self.steps])
            self.steps += steps

    def wait_for_done(self, max_steps: float) -> bool:
        """Continues after a success, and returns whether the policy reports within `max_steps` that it has finished."""
        steps = 0
        while steps < max_steps and not (self.status.done or self.status.interlock):
            actions = self._next_actions()
            steps += len(actions)
            if not self.status.done:
                for action in actions:
                    self.env.step(action)
        return self.status.done

    def _next_actions(self) -> np.ndarray:
        """Returns the actions [T, A] to run next, with the gripper values that the environment expects."""
        images = _LazyImages(self.env, self.observations, self.settings.control == "blank-images")
        state = self.env.state()
        if self.driver:
            actions = self.driver.step(images, state)[None]
        else:
            actions = self.rollout.act(images, state)[: self.settings.replan]
        return self.conventions.with_gripper(actions, self.gripper) if self.gripper else actions


def run_episode(
    env: Any,
    gripper: Gripper | None,
    fps: float,
    policy: Any,
    settings: EvalSettings,
    case: Case,
    scene: Scene,
    video_path: Path,
    is_sample: bool,
) -> Outcome:
    """Runs one episode in `env`, which has been reset to `scene`. `policy` is in this process, or is a client.

    A failed episode gets a video at `video_path`, made from the images rendered for the policy calls, which are the
    real ones even under `--control blank-images`. An episode that `is_sample` gets a video however it ends, and that
    video also shows the policy's attention. `gripper` and `fps` are the `BenchmarkEnv` attributes of those names.
    """
    instruction = scene.wrong_instruction if settings.control == "wrong-instruction" else scene.instruction
    if instruction is None:
        raise ObjDreamError("--control wrong-instruction is for the tabletop, whose scenes have another object to name")
    # The policy gets no object phrases, because those would come from the simulator's truth.
    rollout = _RecordingRollout(policy, policy.start(instruction, seed=int(digest(settings.seed, case), 16)), is_sample)
    with nullcontext() if settings.delay is None else Driver(rollout, simulated_delay=settings.delay) as driver:
        loop = _ControlLoop(env, gripper, rollout, driver, settings)
        loop.run(scene.max_steps)
        interlock = None if loop.success or not loop.status.interlock else loop.status.interlock.reason
        calls = list(zip(loop.observations, rollout.details, strict=False))
        has_video = is_sample or not loop.success
        last_images = env.observe().images if has_video else {}
        done = loop.wait_for_done(DONE_WINDOW_S * fps) if loop.success and scene.continues_after_success else None
    if has_video:
        frames = [(observation.images, details) for observation, details in calls] + [(last_images, [])]
        video_fps = fps * max(1, len(calls)) / max(1, loop.steps)
        write_video(video_path, frames, policy.description["external_camera"], video_fps)
    return Outcome(
        shift=case.shift,
        suite=case.suite,
        task=scene.task,
        episode=case.trial,
        scene=scene.seed,
        instruction=instruction,
        success=loop.success,
        steps=loop.steps,
        stalls=driver.stalls if driver else 0,
        mask_iou=_mean_mask_iou(calls),
        refusal=loop.refusal,
        video=video_path.name if has_video else None,
        interlock=interlock,
        done_early=loop.done_early,
        done=done,
        terminated=loop.ended and loop.steps < scene.max_steps,
    )


def _mean_mask_iou(calls: list[tuple[EnvObservation, SlotDetails]]) -> float | None:
    """Returns the mean IoU over the policy calls and the visible objects. An object that has no slot counts as 0.

    Calls that report no slots are skipped. The result is None if nothing could be compared.
    """
    scores = []
    for observation, details in calls:
        if not details:
            continue
        masks = {slot["phrase"]: slot["mask"] for slot in details}
        for phrase, truth in observation.true_masks.items():
            if truth.any():
                predicted = upscale_mask(masks[phrase], truth.shape) if phrase in masks else np.zeros_like(truth)
                scores.append((predicted & truth).sum() / (predicted | truth).sum())
    return float(np.mean(scores)) if scores else None
