"""Makes a Gymnasium environment a benchmark of `objdream eval`."""

import importlib
import inspect
import math
import random
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import packages_distributions, version
from typing import Any

import gymnasium
import numpy as np

from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.utils.files import digest
from objdream.sim.environment import (
    EVALUATING,
    UNSHIFTED,
    BenchmarkEnv,
    Case,
    EnvObservation,
    Scene,
    Selection,
    require_widths,
    select,
)

TRIALS = 50


class GymnasiumBenchmark(BenchmarkEnv):
    """A benchmark that runs a Gymnasium environment.

    The defaults suit an environment whose observation has `pixels` and `agent_pos`, and whose `info` has `is_success`.
    For another environment, a subclass overrides `make_env` and the methods whose names start with `read_`. The policy
    gets only what `read_images`, `read_state` and `read_instruction` return.
    """

    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        self._selection = selection
        self._policy = policy
        self._observation: Any = None
        self._has_ended = False
        # An environment's `render_fps` need not be its control rate. One action is always one step.
        self.fps = policy["fps"]
        self.env = self.make_env(**selection.env_args)

    # The methods that a subclass may override.

    def make_env(self, **env_args: Any) -> gymnasium.Env:
        """Creates the environment. `env_args` has the values of `--env-arg`.

        A subclass must define this method. The base class only raises an error.
        """
        raise ObjDreamError(f"{type(self).__name__} must define make_env(), which creates its Gymnasium environment")

    def read_images(self, observation: Any) -> Mapping[str, np.ndarray] | np.ndarray:
        """Returns upright RGB images, uint8 [H, W, 3], by camera name. A lone image needs no name."""
        return _observation_entry(observation, "pixels", "read_images")

    def read_state(self, observation: Any) -> np.ndarray:
        """Returns the robot's state [S], in the order and the units of the training data."""
        return _observation_entry(observation, "agent_pos", "read_state")

    def read_instruction(self, observation: Any, info: Mapping[str, Any]) -> str | None:
        """Returns an episode's instruction from the result of `reset`, or None if the environment has none."""
        try:
            return self.env.get_wrapper_attr("task_description")
        except AttributeError:
            return None

    def read_success(self, observation: Any, info: Mapping[str, Any]) -> bool:
        """Returns whether the task has succeeded, from the result of `step`."""
        if "is_success" not in info:
            raise ObjDreamError(
                'the environment\'s step() gives no info["is_success"], and success is never guessed from a reward: '
                "add that key, or override read_success() in a subclass of GymnasiumBenchmark"
            )
        return info["is_success"]

    def read_max_steps(self) -> int | None:
        """Returns the number of actions after which an episode has failed."""
        return self.env.spec.max_episode_steps if self.env.spec else None

    # The interface of `BenchmarkEnv`.

    def cases(self) -> list[list[Case]]:
        select("shift", self._selection.shifts, [UNSHIFTED])
        select("suite", self._selection.suites, [])
        select("task", self._selection.tasks, [])
        cases = [Case(UNSHIFTED, "", "", trial) for trial in range(self._selection.episodes or TRIALS)]
        self.reset(cases[0], None)  # finds a mismatch with the policy before any episode runs
        return [[case] for case in cases]

    def reset(self, case: Case, previous_seed: int | None) -> Scene:
        # Gymnasium takes only a Python int, and many simulators need it to fit in 31 bits.
        seed = int(np.random.default_rng([EVALUATING, self._selection.seed, case.trial]).integers(2**31))
        # Some environments draw from the global generators, and would otherwise depend on a worker's earlier episodes.
        random.seed(seed)
        np.random.seed(seed)
        self._observation, info = self.env.reset(seed=seed)
        self._has_ended = False
        self._require_matching_policy()

        instruction = self._selection.instruction or self.read_instruction(self._observation, info)
        if not isinstance(instruction, str) or not instruction.strip():
            raise ObjDreamError(
                "the environment gives no instruction: add --instruction with the text that the policy was trained on"
            )
        max_steps = self.read_max_steps()
        if not max_steps:
            raise ObjDreamError(
                "the environment has no step limit: add --env-arg max_episode_steps=N, "
                "or override read_max_steps() in a subclass of GymnasiumBenchmark"
            )
        return Scene(instruction, instruction, max_steps, seed)

    def observe(self) -> EnvObservation:
        return EnvObservation(_match_cameras(self.read_images(self._observation), list(self._policy["cameras"])), {})

    def state(self) -> np.ndarray:
        return np.array(self.read_state(self._observation), np.float32).reshape(-1)

    def step(self, action: np.ndarray) -> bool:
        # The action is not clipped, because some environments declare narrower bounds than their demonstrations use.
        space = self.env.action_space
        action = action.astype(space.dtype).reshape(space.shape or ())
        self._observation, _, terminated, truncated, info = self.env.step(action)
        self._has_ended = bool(terminated or truncated)
        success = self.read_success(self._observation, info)
        value = np.asarray(success)
        if value.size != 1 or value.item() not in (True, False):
            raise ObjDreamError(
                f"the environment's success must be true or false, but it is {value.tolist()!r:.80}: "
                "override read_success() in a subclass of GymnasiumBenchmark to convert it"
            )
        return bool(value.item())

    def has_ended(self) -> bool:
        return self._has_ended

    def versions(self) -> dict[str, str]:
        """Returns the versions of the environment's packages, and a hash of the modules that define it and this class.

        The hash keeps stored episodes from being reused after an edit that left the version number unchanged.
        """
        versions = super().versions() | {"gymnasium": gymnasium.__version__}
        distributions = packages_distributions()
        sources = []
        for defining_class in type(self), type(self.env.unwrapped):
            for name in distributions.get(defining_class.__module__.partition(".")[0], ()):
                if not name.startswith("objdream"):
                    versions[name] = version(name)
            with suppress(OSError, TypeError):  # a compiled module has no source
                sources.append(inspect.getsource(importlib.import_module(defining_class.__module__)))
        return versions | {"source": digest(sources)}

    def _require_matching_policy(self) -> None:
        """Raises an error unless the environment has the policy's cameras, and actions and states of its widths."""
        space = self.env.action_space
        if not isinstance(space, gymnasium.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise ObjDreamError(
                f"a policy's actions are continuous, but the environment's action space is "
                f"{type(space).__name__} of {space.dtype}: wrap the environment in a gymnasium.ActionWrapper "
                "whose action space is a Box of floats"
            )
        self.observe()
        require_widths(self._policy, math.prod(space.shape), len(self.state()), self._selection.benchmark)


class RegisteredEnvBenchmark(GymnasiumBenchmark):
    """The benchmark `gym:MODULE:ENV_ID`, or `gym:ENV_ID` for an environment that Gymnasium itself registers."""

    def make_env(self, **env_args: Any) -> gymnasium.Env:
        module, _, env_id = self._selection.benchmark.removeprefix("gym:").rpartition(":")
        if not env_id or (module and not all(part.isidentifier() for part in module.split("."))):
            raise ObjDreamError(f"{self._selection.benchmark!r} names no environment: write gym:MODULE:ENV_ID")
        if module:
            # `gymnasium.make` can import it too, but its error then loses the name of the module that is missing.
            importlib.import_module(module)
        try:
            return gymnasium.make(env_id, **env_args)
        except gymnasium.error.UnregisteredEnv as error:
            raise ObjDreamError(
                f"Gymnasium has no environment {env_id} ({first_line(error)}): write gym:MODULE:ENV_ID, "
                "where MODULE is the module that registers the environment",
                ErrorCode.NOT_FOUND,
            ) from error


def _observation_entry(observation: Any, key: str, method: str) -> Any:
    """Returns `observation[key]`. If there is none, the error names `method` as the one to override."""
    if isinstance(observation, Mapping) and key in observation:
        return observation[key]
    found = f"has only {', '.join(map(str, observation))}" if isinstance(observation, Mapping) else "is not a dict"
    raise ObjDreamError(
        f"the environment's observation must have the key {key!r}, but it {found}: choose another kind of observation "
        f"with --env-arg (often obs_type=pixels_agent_pos), or override {method}() in a subclass of GymnasiumBenchmark",
        ErrorCode.INVALID_OBSERVATION,
    )


def _match_cameras(images: Mapping[str, np.ndarray] | np.ndarray, cameras: list[str]) -> dict[str, np.ndarray]:
    """Returns an image for each of the policy's `cameras`, and leaves out the environment's other images.

    The camera `observation.images.top` takes the image that has this whole name, or else the one named `top`.
    """
    if not isinstance(images, Mapping):
        if len(cameras) != 1:
            raise ObjDreamError(
                f"the policy needs {len(cameras)} cameras ({', '.join(cameras)}), but the environment gives one image: "
                "evaluate a policy that was trained on this environment",
                ErrorCode.INVALID_OBSERVATION,
            )
        images = {cameras[0]: images}
    names = {camera: camera if camera in images else camera.rpartition(".")[2] for camera in cameras}
    matched = {}
    for camera, name in names.items():
        if name not in images or list(names.values()).count(name) > 1:
            raise ObjDreamError(
                f"the policy needs the camera {camera}, but the environment's cameras are {', '.join(images)}: "
                "override read_images() in a subclass of GymnasiumBenchmark to give them the policy's names",
                ErrorCode.INVALID_OBSERVATION,
            )
        image = np.asarray(images[name])
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
            raise ObjDreamError(
                f"the environment's image {name} must be uint8 [H, W, 3], but it is {image.dtype} {list(image.shape)}: "
                "override read_images() in a subclass of GymnasiumBenchmark to convert it",
                ErrorCode.INVALID_OBSERVATION,
            )
        matched[camera] = image
    return matched
