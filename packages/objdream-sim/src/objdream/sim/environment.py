"""The interfaces through which `objdream eval` and `objdream collect` use a simulator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar, NamedTuple

import numpy as np

from objdream.core.config.schema import Gripper
from objdream.core.errors import ErrorCode, ObjDreamError, suggest
from objdream.core.plugins import load_plugin
from objdream.sim.recorder import Demonstration, Robot

# Scenes are drawn from two separate random streams, so that no seed evaluates a scene that was demonstrated.
COLLECTING = 0
EVALUATING = 1
SHIFTS = ("camera", "robot", "layout", "language", "light", "background", "noise")
UNSHIFTED = "none"


@dataclass(frozen=True)
class Selection:
    """The part of a benchmark to run. For a field that is empty, the benchmark uses its standard protocol."""

    episodes: int | None = None
    seed: int = 0
    shifts: Sequence[str] = ()
    suites: Sequence[str] = ()
    tasks: Sequence[str] = ()
    folder: str = ""
    """The checkout of a simulator that is not a Python package."""
    benchmark: str = ""
    """The benchmark's name, as it was given on the command line."""
    instruction: str | None = None
    """The text that replaces a Gymnasium environment's instruction."""
    env_args: Mapping[str, Any] = field(default_factory=dict)
    """The keyword arguments with which a Gymnasium environment is made."""

    def env_options(self) -> dict[str, Any]:
        """Returns `instruction` and `env_args` by name, leaving out whichever is empty."""
        options = {"instruction": self.instruction, "env_args": self.env_args}
        return {name: value for name, value in options.items() if value}


class Case(NamedTuple):
    """The identity of one episode of a benchmark. A benchmark without suites or tasks leaves those empty."""

    shift: str
    suite: str
    task: str
    trial: int


class Scene(NamedTuple):
    """What a benchmark tells about an episode that it has just set up."""

    task: str
    """The name under which the report groups the episode."""
    instruction: str
    max_steps: int
    """The number of actions after which the episode has failed."""
    seed: int = 0
    """The simulator's seed for the scene. The next `reset` in the same group gets it as `previous_seed`."""
    wrong_instruction: str | None = None
    """An instruction that names another object, for `--control wrong-instruction`."""
    continues_after_success: bool = False
    """Whether the environment can still be stepped after a success."""


class EnvObservation(NamedTuple):
    """The images of one moment, with the simulator's true masks."""

    images: dict[str, np.ndarray]
    """Upright RGB images, uint8 [H, W, 3], by the policy's camera names."""
    true_masks: dict[str, np.ndarray]
    """Masks in the external view, bool [H, W] by phrase. They are for scoring, and never reach a policy.

    The mapping is empty in a benchmark that has no true masks.
    """


class ChunkResult(NamedTuple):
    """The result of running a chunk of actions."""

    steps: int
    """The number of actions that were run."""
    success: bool
    ended: bool
    """Whether the environment ended the episode without a success."""


class BenchmarkEnv(ABC):
    """An environment in which a policy is evaluated, together with the list of episodes to run in it.

    A subclass defines the abstract methods and sets `fps`. The base class provides `run`, `describe` and `versions`.
    """

    gripper: ClassVar[Gripper | None] = None
    """The action values that open and close the gripper. With None, the policy's actions are passed on unchanged."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The distributions whose versions are stored with the results."""
    has_tiers: ClassVar[bool] = False
    """Whether the suites are tiers of difficulty, whose mean success rate is the benchmark's score."""
    fps: float
    """The number of actions in a second of simulated time."""

    @abstractmethod
    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        """Sets up the simulator for the episodes in `selection`.

        `policy` is the policy's description. The base class checks nothing, so the subclass must itself raise an error
        for a policy that was trained for another robot, for example with `require_widths`.
        """

    @abstractmethod
    def cases(self) -> list[list[Case]]:
        """Returns the selected episodes in groups. One worker process runs a whole group, in order."""

    @abstractmethod
    def reset(self, case: Case, previous_seed: int | None) -> Scene:
        """Starts an episode. `previous_seed` is the `Scene.seed` of the case before this one in its group."""

    @abstractmethod
    def observe(self) -> EnvObservation:
        """Renders the policy's cameras."""

    @abstractmethod
    def state(self) -> np.ndarray:
        """Returns the robot's state, float32 [S]."""

    @abstractmethod
    def step(self, action: np.ndarray) -> bool:
        """Runs one action [A], and returns whether the task has succeeded."""

    def has_ended(self) -> bool:
        """Returns whether the last step ended the episode, so that the environment must not be stepped again.

        The base class always returns False. A subclass overrides this if its simulator can end an episode.
        """
        return False

    def run(self, actions: np.ndarray) -> ChunkResult:
        """Runs the actions [T, A] in order, and stops early if the task succeeds or the episode ends."""
        for steps, action in enumerate(actions, 1):
            if self.step(action):
                return ChunkResult(steps, success=True, ended=False)
            if self.has_ended():
                return ChunkResult(steps, success=False, ended=True)
        return ChunkResult(len(actions), success=False, ended=False)

    def describe(self) -> dict[str, Any]:
        """Returns the attributes that the main process needs, since it cannot read a worker's, and the versions."""
        return {"fps": self.fps, "gripper": self.gripper, "has_tiers": self.has_tiers, "versions": self.versions()}

    def versions(self) -> dict[str, str]:
        """Returns the versions of objdream-sim, numpy and the `libraries`, skipping any that is not installed."""
        found = {}
        for name in ("objdream-sim", "numpy", *self.libraries):
            try:
                found[name] = version(name)
            except PackageNotFoundError:
                continue
        return found


class Attempt(NamedTuple):
    """A scripted expert's successful episode."""

    demonstration: Demonstration
    masks: dict[str, np.ndarray]
    """The true masks of the first frame in the external view, bool [H, W] by phrase."""


class ScriptedExpert(ABC):
    """A scripted controller that demonstrates tasks in its simulator.

    A subclass sets `robot` and defines `attempt`. `objdream collect` retries failed attempts and writes the dataset.
    """

    robot: Robot
    """The robot that is recorded. Its first camera is the external one."""

    @abstractmethod
    def attempt(self, episode: int, rng: np.random.Generator) -> Attempt | None:
        """Runs one episode. Returns None if the expert fails, or if an object is hidden at the start.

        `episode` is the demonstration's index in the dataset, which a subclass can use to choose the task.
        """

    def describe(self) -> Robot:
        """Returns `robot`, for the main process, which cannot read a worker's attributes."""
        return self.robot


def open_plugin(selection: Selection, policy: Mapping[str, Any]) -> BenchmarkEnv:
    """Creates the benchmark that the entry-point group `objdream.environments` has under the selected name."""
    benchmark_class = load_plugin("environments", selection.benchmark)
    if not (isinstance(benchmark_class, type) and issubclass(benchmark_class, BenchmarkEnv)):
        raise ObjDreamError(
            f"the entry point {selection.benchmark!r} must name a subclass of objdream.sim.gym.GymnasiumBenchmark, "
            f"but it names {benchmark_class!r}"
        )
    return benchmark_class(selection, policy)


def select(option: str, given: Sequence[str], known: Sequence[str], default: Sequence[str] | None = None) -> list[str]:
    """Returns the `given` values of a repeatable option without repeats. A value not in `known` raises an error.

    If no value was given, it returns `default`, or all the known values if there is no default. `option` is the
    option's name without its dashes, for the error message.
    """
    for name in given:
        if name not in known:
            hint = suggest(name, known) if known else "leave the option out"
            raise ObjDreamError(f"this benchmark has no --{option} {name}: {hint}", ErrorCode.NOT_FOUND)
    return list(dict.fromkeys(given or (known if default is None else default)))


def require_widths(policy: Mapping[str, Any], action_width: int, state_width: int, benchmark: str) -> None:
    """Raises an error unless the policy's actions and states have as many numbers as the benchmark's.

    `policy` is the policy's description, and `benchmark` is the name to show in the error.
    """
    if (policy["action_width"], policy["state_width"]) != (action_width, state_width):
        raise ObjDreamError(
            f"the policy was not trained on {benchmark}: its actions have {policy['action_width']} numbers and its "
            f"states have {policy['state_width']}, but they must have {action_width} and {state_width}: "
            "evaluate a policy that was trained on data from this benchmark"
        )
