"""What `collect` and `eval` need of a simulator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar, NamedTuple

import numpy as np

from objdream.core.config.schema import Gripper
from objdream.core.errors import ObjDreamError, suggest
from objdream.sim.recorder import Demonstration, Robot

# The random streams of scenes. No seed of one gives a scene of the other.
COLLECTING, EVALUATING = 0, 1
SHIFTS = ("camera", "robot", "layout", "language", "light", "background", "noise")
UNSHIFTED = "none"


@dataclass(frozen=True)
class Selection:
    """The part of a benchmark to run. Whatever is empty stands for the standard protocol's."""

    episodes: int | None = None
    seed: int = 0
    shifts: Sequence[str] = ()
    suites: Sequence[str] = ()
    tasks: Sequence[str] = ()
    folder: str = ""  # of a simulator that is not a Python package


class Case(NamedTuple):
    """One episode of a protocol."""

    shift: str
    suite: str
    task: str
    trial: int


class Scene(NamedTuple):
    task: str  # as a report groups by it
    instruction: str
    limit: int  # actions
    seed: int = 0  # by which a simulator that skips scenes knows where to go on
    wrong_instruction: str | None = None
    lingers: bool = False  # whether the world can go on after a success


class EnvObservation(NamedTuple):
    images: dict[str, np.ndarray]  # uint8 [H, W, 3], upright RGB, by the policy's camera names
    truth: dict[str, np.ndarray]  # bool [H, W] by phrase, in the external view. For scores, and never for a policy


class BenchmarkEnv(ABC):
    """A benchmark, as a policy is scored in it."""

    gripper: ClassVar[Gripper]
    libraries: ClassVar[tuple[str, ...]]
    fps: float

    @abstractmethod
    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        """`policy` is a policy's description. One that was trained for another robot is refused."""

    @abstractmethod
    def cases(self) -> list[list[Case]]:
        """In groups, each of which one process runs in order."""

    @abstractmethod
    def reset(self, case: Case, previous: int | None) -> Scene:
        """`previous` is the `Scene.seed` of the case before this one in its group."""

    @abstractmethod
    def look(self) -> EnvObservation: ...

    @abstractmethod
    def state(self) -> np.ndarray: ...

    @abstractmethod
    def step(self, action: np.ndarray) -> bool:
        """Whether the task is then done."""

    def run(self, actions: np.ndarray) -> tuple[int, bool]:
        """Carry out [T, A] until the task is done. Returns how many that took, and whether it is."""
        return next(((count, True) for count, each in enumerate(actions, 1) if self.step(each)), (len(actions), False))

    def facts(self) -> dict[str, Any]:
        return {"fps": self.fps, "gripper": self.gripper, "versions": self.versions()}

    def versions(self) -> dict[str, str]:
        """Of those `libraries` that are installed: some go by several names."""
        found = {}
        for name in ("objdream-sim", "numpy", *self.libraries):
            try:
                found[name] = version(name)
            except PackageNotFoundError:
                continue
        return found


class Attempt(NamedTuple):
    demonstration: Demonstration
    masks: dict[str, np.ndarray]  # of the first frame, as `EnvObservation.truth`


class ScriptedExpert(ABC):
    """A scripted demonstrator in its simulator."""

    robot: Robot
    """Its first camera is the external one."""

    @abstractmethod
    def attempt(self, episode: int, rng: np.random.Generator) -> Attempt | None:
        """None if it fails, or starts with an object hidden."""

    def describe(self) -> Robot:
        return self.robot


def chosen(option: str, given: Sequence[str], known: Sequence[str], default: Sequence[str] | None = None) -> list[str]:
    """The values of a repeatable option, which must be among the `known`."""
    for name in given:
        if name not in known:
            hint = suggest(name, known) if known else "leave the option out"
            raise ObjDreamError(f"this world has no --{option} {name}: {hint}")
    return list(dict.fromkeys(given or (known if default is None else default)))


def require_fit(policy: Mapping[str, Any], actions: int, states: int, world: str) -> None:
    if (widths := (policy["action_width"], policy["state_width"])) != (actions, states):
        raise ObjDreamError(
            f"the policy was not trained on {world}: its actions and states have {widths[0]} and {widths[1]} numbers, "
            f"and must have {actions} and {states}"
        )
