"""RoboTwin needs a GPU and its assets, so these tests use a mock, which also crashes and hangs on demand."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from objdream.core import ObjDreamError
from objdream.sim.cli import BENCHMARKS
from objdream.sim.environment import Selection
from objdream.sim.episode import EvalSettings
from objdream.sim.evaluation import evaluate
from objdream.sim.worker import WorkerOptions

TASK = """
import os, pathlib, time, types
import numpy as np

class click_bell:
    step_lim = 10
    robot = types.SimpleNamespace(get_left_arm_jointState=lambda: [0] * 7, get_right_arm_jointState=lambda: [1] * 7)

    def setup_demo(self, now_ep_num, seed, is_test, eval_mode, left_embodiment_config, light, **rest):
        if seed % 5 == 1:
            raise RuntimeError("unstable")
        self.seed, self.light, self.count, self.eval_success, self.plan_success = seed, light, 0, False, seed % 5 != 2

    def play_once(self):
        return {"info": {"{A}": f"bell {self.seed}"}}

    def check_success(self):
        return True

    def set_instruction(self, instruction): ...
    def close_env(self, clear_cache=False): ...

    def get_obs(self):
        with open("renders", "a") as log:
            log.write("x")
        cameras = {"head_camera": self.light, "left_camera": 7}
        return {"observation": {name: {"rgb": np.full((24, 32, 3), each, np.uint8)} for name, each in cameras.items()}}

    def take_action(self, action, action_type):
        if self.seed == 100003 and (fault := pathlib.Path("fault")).exists():
            exec(fault.read_text())
        self.count += 1
        self.eval_success = self.count == 6 and action[0] == 50
"""
SETTINGS = "embodiment: [aloha]\ncamera: {head_camera_type: D435}\nclear_cache_freq: 5"
FILES = {
    "envs/__init__.py": "",
    "envs/_base_task.py": "",
    "envs/click_bell.py": TASK,
    "description/utils/generate_episode_instructions.py": "def generate_episode_descriptions(task, episodes, most):\n"
    "    return [{'seen': ['ring it'], 'unseen': ['press ' + episodes[0]['{A}']]}]",
    "task_config/_embodiment_config.yml": "aloha: {file_path: robot}",
    "task_config/_camera_config.yml": "D435: {h: 24, w: 32}",
    "robot/config.yml": "{}",
    **{
        f"task_config/{name}.yml": f"light: {light}\n" + SETTINGS
        for name, light in (("demo_clean", 50), ("demo_randomized", 200))
    },
}


@pytest.fixture
def score(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def score(shifts=(), fingerprint="a", delay=None, timeout_s=60):
        """Evaluates a policy that succeeds only in the light of the Easy setting."""

        def act(images, state, committed):
            assert images["cam_left_wrist"].max() == 7 and state.tolist() == [0] * 7 + [1] * 7
            return np.full((8, 14), images["cam_high"].max(), np.float32)

        instructions = []
        cameras = {"cam_high": (24, 32), "cam_left_wrist": (24, 32)}
        described = {"action_width": 14, "state_width": 14, "cameras": cameras, "external_camera": "cam_high"}
        described |= {"fps": 15, "horizon": 8, "replan": 4, "gripper": None, "fingerprint": fingerprint}
        described["motion"] = {"kinds": ["target"] * 14, "largest_change": [1] * 14, "leads": []}

        def start(text, **_):
            instructions.append(text)
            return SimpleNamespace(act=act, details=[], interlock=None, done=False)

        policy = SimpleNamespace(description=described, start=start)
        result = evaluate(
            BENCHMARKS["robotwin"],
            Selection(3, 0, shifts, (), ["click_bell"], str(tmp_path)),
            EvalSettings("robotwin", 0, "torch", "auto", None, delay, None),
            lambda: nullcontext(policy),
            tmp_path / "run",
            WorkerOptions(timeout_s=timeout_s),
        )
        return result, instructions

    return score


def test_both_settings_run_on_the_seeds_that_the_expert_solves(score, tmp_path):
    result, instructions = score()
    assert {name: each["successes"] for name, each in result["shifts"].items()} == {"easy": 3, "hard": 0}
    assert sorted(instructions) == sorted([f"press bell {seed}" for seed in (100000, 100003, 100004)] * 2)
    outcomes = json.loads(result["report"].with_name("results.json").read_text())["outcomes"]
    assert [each["steps"] for each in outcomes] == [6] * 3 + [10] * 3
    # There is a render for each policy call, and one for each video's end.
    assert len((tmp_path / "renders").read_text()) == 3 * (2 + 1) + 3 * (3 + 1)


def test_in_the_current_layout_each_setting_chooses_its_instructions(score, tmp_path):
    (tmp_path / "env_cfg").mkdir()
    folder = (tmp_path / "task_config").rename(tmp_path / "env_cfg/task_config")
    for name, wording in ("demo_clean", "seen"), ("demo_randomized", "unseen"):
        with (folder / f"{name}.yml").open("a") as settings:
            settings.write(f"\neval_instruction: {wording}")
    result, instructions = score()
    outcomes = json.loads(result["report"].with_name("results.json").read_text())["outcomes"]
    assert result["successes"] == 3 and len(instructions) == 6
    assert {(each["shift"], each["instruction"].split()[0]) for each in outcomes} == {
        ("easy", "ring"),
        ("hard", "press"),
    }


def test_a_checkout_without_settings_is_refused(score, tmp_path):
    (tmp_path / "task_config").rename(tmp_path / "elsewhere")
    with pytest.raises(ObjDreamError, match="env_cfg/task_config or task_config"):
        score()


def test_asynchronous_execution_renders_only_when_it_asks(score, tmp_path):
    assert score(["hard"], delay=4)[0]["stalls"] == 0
    assert len((tmp_path / "renders").read_text()) == 3 * (3 + 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.abort()", "crashed with exit code -6"),
        ("os.fork(); time.sleep(99)", "hung for 5 s"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_broken_episode_is_an_error_and_the_rest_resumes(score, tmp_path, fault, message):
    (tmp_path / "fault").write_text(fault)
    with pytest.raises(ObjDreamError, match=f"easy-click_bell-1 has no result: .*{message}"):
        score(["easy"], timeout_s=5 if "sleep" in fault else 60)
    assert not list(tmp_path.glob("run/**/results.json"))
    (tmp_path / "fault").unlink()
    result, instructions = score(["easy"])
    assert result["successes"] == 3 and instructions == ["press bell 100003", "press bell 100004"]


def test_another_policy_takes_none_of_the_kept_episodes(score):
    assert [len(score(["easy"], fingerprint)[1]) for fingerprint in "aab"] == [3, 0, 3]
