import json
import shutil
import subprocess
import sys
from pathlib import Path

from objdream.core import ObjDreamError, open_dataset
from objdream.core.config.overrides import preset_config
from objdream.core.storage.run import Run
from objdream.vla import Policy
from tests.support import FAST, objdream, refusal

TOOLS = Path(__file__).parents[2] / "tools"


def tool(name, *words):
    done = subprocess.run([sys.executable, TOOLS / name, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_demo_hands_on_the_users_settings_and_no_others(tmp_path, tabletop, monkeypatch):
    def annotating_only(*words):
        objdream(*words)
        raise ObjDreamError("that will do")

    shutil.copytree(tabletop, tmp_path / "dataset")
    monkeypatch.setattr("objdream.core.commands.subcommands.objdream", annotating_only)
    assert "that will do" in refusal("demo", "--run", tmp_path, *FAST, "--set=stage3.learning_rate=0.00001")
    config = Run.open(tmp_path).config
    assert (config.policy.horizon, config.stage3.learning_rate) == (4, 1e-5)
    assert config.stage2.model_copy(update={"batch_size": 32}) == preset_config("tiny").stage2


def test_an_ablation_differs_from_the_full_model_only_in_its_switch(run_copy, monkeypatch):
    def in_process(*words, processes=1):
        return objdream(*words)

    monkeypatch.setattr("objdream.core.commands.reproduction.objdream", in_process)
    monkeypatch.setattr(
        "objdream.core.commands.reproduction.Reproduction.write_recipe", lambda *_: run_copy / "nothing.yaml"
    )
    monkeypatch.setattr(Policy, "parser", lambda *_: ["thing"])
    (run_copy / "nothing.yaml").write_text("stage3: {steps: 20}")
    dataset = Run.open(run_copy).datasets[0]
    words = "reproduce", "ablations", dataset, "--tabletop", "--row", "no-routing", "--episodes", 1, "--run", run_copy
    scores = objdream(*words)["scores"]["no-routing"]
    assert (scores["No shift"]["episodes"], scores["Seven shifts"]["episodes"]) == (1, 7)
    full = Run.open(run_copy)
    row = Run.open(run_copy / "ablations/no-routing")
    assert row.config == full.with_settings({"components.routing": False}).config
    assert row.weights()["encoder"] == full.weights()["encoder"] and row.weights()["policy"] != full.weights()["policy"]
    (run_copy / "nothing.yaml").write_text("stage2: {steps: 10}")
    assert "trained with stage2.steps=20" in refusal(*words)


def test_a_reproduction_first_says_what_it_takes(tmp_path):
    plans = {name: objdream("reproduce", name, "--plan") for name in ("libero", "robotwin", "ablations")}
    assert plans["libero"]["not given by the paper"]["stage2.steps"] == 80_000 and len(plans["ablations"]["rows"]) == 7
    assert plans["robotwin"]["the paper's success, in percent"] == {"Easy": 60.25, "Hard": 22.75}
    assert "name the datasets" in refusal("reproduce", "libero", "--run", tmp_path / "run")
    assert "did you mean 'no-routing'" in refusal("reproduce", "ablations", "--row", "routing")
    assert not list(tmp_path.iterdir())


def test_the_small_preset_trains_on_a_real_recording(shared_data, tmp_path):
    dataset = shared_data / "libero_scripted_v21"
    boxes = json.loads((shared_data / "boxes/libero_scripted_v21.json").read_text())
    boxes["episodes"] = {"2": boxes["episodes"]["2"]}
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    sizes = ["annotate.tracker_size=128", "encoder.image_size=64", "vlm.image_size=64", "stage2.augmentations=1"]
    settings = [*FAST, *(f"--set={each}" for each in [*sizes, "stage2.batch_size=1", "stage3.batch_size=1"])]
    words = ["--run", tmp_path / "run"]
    objdream(
        "annotate",
        dataset,
        "--boxes",
        tmp_path / "boxes.json",
        "--phrases=can,basket",
        "--preset=small",
        *words,
        *settings,
    )
    objdream("train", "--steps", 1, *words)
    assert "@" in Run.open(tmp_path / "run").config.vlm.model
    episode = open_dataset(dataset)[0]
    images = {camera: episode.frames(camera)[0] for camera in episode.cameras}
    assert Policy.load(tmp_path / "run").start(episode.instruction).act(images, episode.states[0]).shape == (4, 7)


def test_the_benchmark_compares_equal_actions():
    result = tool("bench_inference.py", "--calls", "2", "--precision", "float32", "--path", "none", "--json")
    assert result["tuned"]["difference"] < 1e-3
    assert {"speedup", "hardware"} <= result.keys()


def test_the_gpu_check_runs_as_far_as_a_cpu_can_take_it():
    report = tool("gpu_check.py", "--cpu", "--preset", "tiny", "--calls", "2")
    assert {name for name, check in report.items() if isinstance(check, dict) and check["status"] != "passed"} == {
        "tensorrt"
    }
