"""One episode of a policy in a world."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from objdream.client import Driver, ServerError
from objdream.core.config.schema import Gripper
from objdream.core.data.conventions import Conventions
from objdream.core.data.phrases import UNPARSED
from objdream.core.errors import ObjDreamError
from objdream.core.utils.files import digest
from objdream.sim.environment import Case, EnvObservation, Scene
from objdream.sim.overlay import full_mask, write_film

LINGERING_S = 1.0  # after a success, in which a policy should say that it has finished


@dataclass(frozen=True)
class Protocol:
    """How a policy is run."""

    world: str
    seed: int
    backend: str
    precision: str
    replan: int | None
    delay: int | None
    control: str | None


@dataclass(frozen=True)
class Outcome:
    shift: str
    suite: str
    task: str
    episode: int
    scene: int
    instruction: str  # as the policy got it
    success: bool
    steps: int
    stalls: int
    mask_iou: float | None  # the encoder's, where the world has true masks
    refusal: str | None  # why the policy would not start, which is a failure of its own
    video: str | None
    interlock: str | None = None  # why the policy held the robot still, which ends the episode
    done_early: bool = False  # whether the policy said that it had finished before it had
    done: bool | None = None  # whether it said so soon after its success. None where that is not looked for


class _Eyes(Mapping[str, np.ndarray]):
    """The present pictures, which are rendered if and when they are read."""

    def __init__(self, world: Any, looks: list[EnvObservation], blank: bool) -> None:
        self.world, self.looks, self.blank = world, looks, blank

    @cached_property
    def images(self) -> dict[str, np.ndarray]:
        self.looks.append(look := self.world.look())
        return {name: np.zeros_like(image) if self.blank else image for name, image in look.images.items()}

    def __getitem__(self, camera: str) -> np.ndarray:
        return self.images[camera]

    def __iter__(self) -> Iterator[str]:
        return iter(self.images)

    def __len__(self) -> int:
        return len(self.images)


class _Watched:
    """A rollout that keeps what the policy made of each look."""

    sent: np.ndarray | None = None
    interlock: Any = None
    done = False

    def __init__(self, policy: Any, rollout: Any, with_attention: bool) -> None:
        self.policy = policy
        self.rollout = rollout
        self.with_attention = with_attention
        self.details: list[list[dict[str, Any]]] = []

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


def play(
    world: Any,
    gripper: Gripper,
    fps: float,
    policy: Any,
    protocol: Protocol,
    case: Case,
    scene: Scene,
    film: Path,
    is_sample: bool,
) -> Outcome:
    """Runs one episode. `world` has been reset to `scene`. `policy` is in this process, or a client.

    A failure is written to `film`, from the pictures that the policy was shown. An episode that `is_sample` is written
    however it ends, and with the policy's attention.
    """
    told = scene.wrong_instruction if protocol.control == "wrong-instruction" else scene.instruction
    if told is None:
        raise ObjDreamError("--control wrong-instruction is for the tabletop, whose scenes have another object to name")
    looks, conventions = list[EnvObservation](), Conventions(gripper=policy.description["gripper"])
    # With no phrases: those would be the truth.
    rollout = policy.start(told, seed=int(digest(protocol.seed, case), 16))
    watched = _Watched(policy, rollout, is_sample)
    steps = 0
    success = False
    done_early = False
    refusal = None
    with nullcontext() if protocol.delay is None else Driver(watched, simulated_delay=protocol.delay) as driver:

        def decide() -> np.ndarray:
            """Returns the actions to run next, as the world takes them."""
            images = _Eyes(world, looks, protocol.control == "blank-images")
            state = world.state()
            actions = driver.step(images, state)[None] if driver else watched.act(images, state)[: protocol.replan]
            return conventions.with_gripper(actions, gripper)

        told_by = driver or watched
        while steps < scene.limit and not success and not told_by.interlock:
            try:
                actions = decide()
            except (ObjDreamError, ServerError) as error:
                if not str(error).endswith(UNPARSED):
                    raise
                refusal = str(error)
                break
            done_early |= told_by.done
            ran, success = world.run(actions[: scene.limit - steps])
            steps += ran
        interlock = None if success or not told_by.interlock else told_by.interlock.reason
        seen = list(zip(looks, watched.details, strict=False))
        is_filmed = is_sample or not success
        last_images = world.look().images if is_filmed else {}
        done = None
        if success and scene.lingers:
            lingered = 0
            while lingered < LINGERING_S * fps and not (told_by.done or told_by.interlock):
                actions = decide()
                lingered += len(actions)
                for action in actions if not told_by.done else ():
                    world.step(action)
            done = told_by.done
    camera = policy.description["external_camera"]
    if is_filmed:
        views = [(look.images, details) for look, details in seen] + [(last_images, [])]
        write_film(film, views, camera, fps * max(1, len(seen)) / max(1, steps))
    stalls = driver.stalls if driver else 0
    video = film.name if is_filmed else None
    return Outcome(
        case.shift,
        case.suite,
        scene.task,
        case.trial,
        scene.seed,
        told,
        success,
        steps,
        stalls,
        _iou(seen),
        refusal,
        video,
        interlock,
        done_early,
        done,
    )


def _iou(seen: list[tuple[EnvObservation, list[dict[str, Any]]]]) -> float | None:
    """The mean over looks and over the objects in view. One that the parser did not name counts as 0."""
    scores = []
    for look, details in seen:
        masks = {each["phrase"]: each["mask"] for each in details}
        for phrase, truth in look.truth.items() if details else ():
            if truth.any():
                own = full_mask(masks[phrase], truth.shape) if phrase in masks else np.zeros_like(truth)
                scores.append((own & truth).sum() / (own | truth).sum())
    return float(np.mean(scores)) if scores else None
