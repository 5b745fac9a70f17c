import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from objdream.core import ObjDreamError, open_dataset
from objdream.sim.cli import BENCHMARKS
from objdream.sim.environment import Selection
from objdream.sim.episode import EvalSettings
from objdream.sim.evaluation import evaluate
from objdream.sim.libero.compatibility import require_supported_mujoco
from objdream.sim.libero.names import unshifted_instruction
from objdream.sim.worker import WorkerOptions
from tests.support import objdream

# What the usual evaluation script would show a policy, and where the same actions would take the arm.
STOCK = """
import os, sys
os.environ["MUJOCO_GL"] = "egl"
import numpy as np
from libero.libero import benchmark
from libero.libero.envs import OffScreenRenderEnv
suite = benchmark.get_benchmark("libero_goal")()
env = OffScreenRenderEnv(bddl_file_name=suite.get_task_bddl_file_path(7), camera_heights=64, camera_widths=64)
env.seed(8)
env.reset()
env.set_init_state(suite.get_task_init_states(7)[1])
for action in [[0] * 6 + [-1]] * 10 + [[0.2, 0, 0.1, 0, 0, 0.1, 1]] * 8:
    seen = env.step(action)[0]
views = [seen[f"{camera}_image"][::-1] for camera in ("agentview", "robot0_eye_in_hand")]
np.savez(sys.argv[1], views=views, place=seen["robot0_eef_pos"], fingers=seen["robot0_gripper_qpos"])
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    if not (Path(sys.prefix) / "libero/installed").exists():
        pytest.skip("LIBERO is not installed: `make .venv/libero/installed` does that")
    monkeypatch.setenv("LIBERO_CONFIG_PATH", str(tmp_path / "config"))
    return str(Path(sys.prefix) / "libero/bin/python")


def run(python, tmp_path, selection, act, fps, size, gripper=None):
    described = {"action_width": 7, "state_width": 8, "external_camera": "front", "fps": fps, "gripper": gripper}
    described |= {"cameras": {"front": (size, size), "wrist": (size, size)}, "horizon": 400}
    rollout = SimpleNamespace(act=act, details=[], interlock=None, done=False)
    policy = SimpleNamespace(description=described, start=lambda *_, **__: rollout)
    settings = EvalSettings("libero", 0, "torch", "auto", 400, None, None)
    result = evaluate(
        BENCHMARKS["libero"], selection, settings, lambda: nullcontext(policy), tmp_path, WorkerOptions(1, python)
    )
    return result, json.loads(result["report"].with_name("results.json").read_text())["outcomes"]


def test_a_policy_sees_and_moves_as_in_the_stock_environment(python, tmp_path):
    observations = []

    def act(images, state, committed):  # with StarVLA's gripper, for which 0 is closed
        observations.append((images, state))
        return np.array([[0.2, 0, 0.1, 0, 0, 0.1, 0]] * 8 if len(observations) % 2 else [[0] * 7] * 400, np.float32)

    selection = Selection(2, 0, (), ["libero_goal"], ["7"])
    result, outcomes = run(python, tmp_path, selection, act, 10, 64, {"open": 1, "closed": 0})
    assert [(each["instruction"], each["steps"]) for each in outcomes] == [("turn on the stove", 300)] * 2
    assert {"hf-libero", "robosuite", "mujoco"} <= result["versions"].keys()
    # The first episode ended with its fingers closed, which must not show in the second.
    np.testing.assert_allclose(observations[2][1][6:], observations[0][1][6:], atol=2e-4)
    subprocess.run([python, "-c", STOCK, tmp_path / "stock.npz"], check=True, stdin=subprocess.DEVNULL)
    (images, state) = observations[3]
    stock = np.load(tmp_path / "stock.npz")
    np.testing.assert_allclose(state[[0, 1, 2, 6, 7]], [*stock["place"], *stock["fingers"]], atol=2e-4)
    assert np.abs(np.stack(list(images.values())) - stock["views"].astype(int)).mean((1, 2, 3)).max() < 1


def test_a_demonstration_solves_its_task_in_the_benchmark_and_not_once_places_are_shuffled(python, tmp_path):
    objdream("collect", "libero", tmp_path / "data", "--episodes", 1, "--python", python)
    dataset = open_dataset(tmp_path / "data")
    boxes = json.loads((tmp_path / "data/boxes.json").read_text())
    assert [each["phrase"] for each in boxes["episodes"]["0"]] == ["alphabet soup", "basket", "robot gripper"]
    shown = dataset[0]
    steps = []
    # The floor is as bright as in MuJoCo 3.3.2. Later versions would make this 103.
    assert shown.frame(dataset.cameras[0], 0).mean() == pytest.approx(139, abs=5)

    def follow(images, state, committed):
        """Each demonstrated action, corrected by how far the hand is from where it was then."""
        steps.append(state)
        index = min(len(shown) - 1, len(steps) - 1)
        return shown.actions[[index]] + np.pad(12 * (shown.states[index, :3] - state[:3]), (0, 4)).astype(np.float32)

    def act(images, state, committed):
        if steps and np.linalg.norm(state[:3] - steps[-1][:3]) > 0.15:  # the next episode
            steps.clear()
        return follow(images, state, committed)

    selection = Selection(1, 0, ["none", "layout"], ["libero_object"], ["0"])
    _, outcomes = run(python, tmp_path, selection, act, dataset.fps, 32)
    assert [each["success"] for each in outcomes] == [True, False] and outcomes[1]["steps"] == 280 // 4


def test_only_a_mujoco_in_which_the_initial_states_settle_is_taken(monkeypatch):
    monkeypatch.setattr("mujoco.__version__", "3.3.7")
    require_supported_mujoco()
    for version in "3.4.0", "3.10.1", "4.0.0":
        monkeypatch.setattr("mujoco.__version__", version)
        with pytest.raises(ObjDreamError, match=f"MuJoCo {version}.*mujoco<3.4"):
            require_supported_mujoco()


@pytest.mark.parametrize(
    "ending",
    [
        "table_12",
        "tb_3",
        "light_40",
        "add_7",
        "level3_sample2",
        "moved_level1_sample1",
        "view_0_0_100_2_352_initstate_0",
        "view_0_0_100_0_0_initstate_0_noise_31",
        "language_4_view_0_0_100_0_0_initstate_0",
    ],
)
def test_no_shift_leaks_into_a_prompt(ending):
    for scene in "", "KITCHEN_SCENE10_", "LIVING_ROOM_SCENE2_":
        name = f"{scene}pick_up_the_bowl_from_table_center_{ending}"
        assert unshifted_instruction(name) == "pick up the bowl from table center"
