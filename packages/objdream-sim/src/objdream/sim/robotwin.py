"""The RoboTwin 2.0 benchmark, on the paper's eight tasks. Each task has 100 scenes that RoboTwin's expert can solve."""

import importlib
import os
import random
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from objdream.core.config.schema import Gripper
from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.sim.environment import BenchmarkEnv, Case, EnvObservation, Scene, Selection, require_widths, select

TASKS = (
    "adjust_bottle",
    "click_bell",
    "grab_roller",
    "move_can_pot",
    "open_microwave",
    "place_can_basket",
    "scan_object",
    "turn_switch",
)
SETTINGS = {"easy": "demo_clean", "hard": "demo_randomized"}
SETTINGS_FOLDERS = ("env_cfg/task_config", "task_config")  # in RoboTwin's current and earlier layouts
TRIALS = 100
SEED_STRIDE = 100_000
MAX_SKIPPED = 100  # if the expert fails this many scenes in a row, it is taken to be broken


class RoboTwin(BenchmarkEnv):
    """RoboTwin as a benchmark. It is imported from its checkout, which becomes the worker's working directory."""

    gripper = Gripper(open=1, closed=0)
    libraries = ("sapien", "mplib", "nvidia-curobo")

    def __init__(self, selection: Selection, policy: Mapping[str, Any]) -> None:
        require_widths(policy, 14, 14, "RoboTwin's aloha-agilex")
        if not Path(selection.folder, "envs/_base_task.py").is_file():
            raise ObjDreamError(
                f"{selection.folder} is not RoboTwin's checkout: it has no envs/_base_task.py: "
                "give --robotwin the checkout's top folder",
                ErrorCode.NOT_FOUND,
            )
        os.chdir(selection.folder)  # RoboTwin opens files by relative paths
        sys.path[:0] = [selection.folder, f"{selection.folder}/scripts", f"{selection.folder}/description/utils"]
        self.settings_folder = _settings_folder()
        self.selection = selection
        self.fps = policy["fps"]
        self.env: Any = None
        self.cameras = {name: _camera(name, policy["external_camera"]) for name in policy["cameras"]}

    def cases(self) -> list[list[Case]]:
        known = sorted(path.stem for path in Path("envs").glob("[a-z]*.py"))
        return [
            [Case(setting, "", task, trial) for trial in range(self.selection.episodes or TRIALS)]
            for setting in select("shift", self.selection.shifts, list(SETTINGS))
            for task in select("task", self.selection.tasks, known, TASKS)
        ]

    def reset(self, case: Case, previous_seed: int | None) -> Scene:
        settings = _settings(self.settings_folder, case)
        if self.env:
            self.env.close_env(clear_cache=(case.trial + 1) % settings["clear_cache_freq"] == 0)
        if type(self.env).__name__ != case.task:  # a task keeps its planner, which is slow to start
            self.env = getattr(importlib.import_module(f"envs.{case.task}"), case.task)()
        first = SEED_STRIDE * (1 + self.selection.seed) if previous_seed is None else previous_seed + 1
        seed, info = self._find_solvable_scene(first, case.trial, settings)
        self.env.setup_demo(now_ep_num=case.trial, seed=seed, is_test=True, **settings)
        random.seed(seed)  # RoboTwin seeds only numpy, but draws instructions with `random` too
        describe = importlib.import_module("generate_episode_instructions").generate_episode_descriptions
        instruction = str(np.random.choice(describe(case.task, [info], TRIALS)[0][settings["eval_instruction"]]))
        self.env.set_instruction(instruction=instruction)
        return Scene(case.task, instruction, self.env.step_lim, seed)

    def _find_solvable_scene(self, first: int, trial: int, settings: dict[str, Any]) -> tuple[int, Any]:
        """Returns the first seed from `first` on which the expert succeeds, and the expert's description of that scene.

        As in RoboTwin's protocol, a scene in which the expert raises an error is skipped.
        """
        cause = "it failed the task"
        for seed in range(first, first + MAX_SKIPPED):
            try:
                self.env.setup_demo(now_ep_num=trial, seed=seed, is_test=True, **settings)
                info = self.env.play_once()["info"]
            except Exception as error:
                cause = first_line(error)
                continue
            finally:
                self.env.close_env()
            if self.env.plan_success and self.env.check_success():
                return seed, info
        raise ObjDreamError(
            f"RoboTwin's expert solved none of {MAX_SKIPPED} scenes: {cause}", ErrorCode.SIMULATOR_FAILED
        )

    def observe(self) -> EnvObservation:
        views = self.env.get_obs()["observation"]
        return EnvObservation({name: views[camera]["rgb"] for name, camera in self.cameras.items()}, {})

    def state(self) -> np.ndarray:
        robot = self.env.robot
        return np.array(robot.get_left_arm_jointState() + robot.get_right_arm_jointState(), np.float32)

    def step(self, action: np.ndarray) -> bool:
        self.env.take_action(action, action_type="qpos")
        return self.env.eval_success

    def versions(self) -> dict[str, str]:
        commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], capture_output=True, text=True).stdout
        return super().versions() | {"RoboTwin": commit.strip() or "unknown"}


def _camera(name: str, external: str) -> str:
    """Returns the RoboTwin camera that corresponds to the policy's camera `name`."""
    if name == external:
        return "head_camera"
    sides = [side for side in ("left", "right", "front") if side in name]
    if len(sides) != 1:
        raise ObjDreamError(
            f"the policy's camera {name} matches no RoboTwin camera: "
            "its name must contain exactly one of left, right and front, so rename it in the dataset and train again"
        )
    return f"{sides[0]}_camera"


def _settings_folder() -> str:
    for folder in SETTINGS_FOLDERS:
        if Path(folder, "_embodiment_config.yml").is_file():
            return folder
    raise ObjDreamError(
        f"{Path.cwd()} has no _embodiment_config.yml in {' or '.join(SETTINGS_FOLDERS)}: restore RoboTwin's settings",
        ErrorCode.NOT_FOUND,
    )


def _settings(folder: str, case: Case) -> dict[str, Any]:
    """Returns the settings that RoboTwin's evaluation script gives a task, except those for RoboTwin's own video."""

    def read(path: str) -> Any:
        return yaml.safe_load(Path(path).read_bytes())

    path = f"{folder}/{SETTINGS[case.shift]}.yml"
    settings = read(path)
    # The earlier layout has no such setting, and its policies were scored on unseen instructions.
    wording = str(settings.get("eval_instruction", "unseen")).strip().lower()
    if wording not in ("seen", "unseen"):
        raise ObjDreamError(
            f"eval_instruction is {wording!r} in {path}: set it to seen or unseen", ErrorCode.INVALID_SETTING
        )
    settings["eval_instruction"] = wording
    [embodiment] = settings["embodiment"]
    robot = read(f"{folder}/_embodiment_config.yml")[embodiment]["file_path"]
    head = read(f"{folder}/_camera_config.yml")[settings["camera"]["head_camera_type"]]
    for side in ("left", "right"):
        settings |= {f"{side}_robot_file": robot, f"{side}_embodiment_config": read(f"{robot}/config.yml")}
    settings |= {"head_camera_h": head["h"], "head_camera_w": head["w"], "dual_arm_embodied": True}
    return settings | {"task_name": case.task, "task_config": SETTINGS[case.shift], "eval_mode": True, "render_freq": 0}
