import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from objdream.core import ObjDreamError, open_dataset
from objdream.core.storage.run import Run
from objdream.deploy.export import pipeline
from objdream.vla import Policy
from tests.support import objdream


@pytest.fixture(scope="module")
def exported(trained_run, tmp_path_factory):
    run = shutil.copytree(trained_run, tmp_path_factory.mktemp("exported") / "run")
    assert max(objdream("export", "--run", run)["onnx"]["error"].values()) < 1e-4
    return run


def test_onnx_runtime_gives_pytorchs_actions_through_an_episode(exported, tabletop):
    episode = open_dataset(tabletop)[1]  # not the one that the export was traced on
    policies = [Policy.load(exported, backend, "cpu", "float32") for backend in ("torch", "onnx")]
    steps = policies[1].runner.steps
    assert not any(isinstance(step, torch.nn.Module) for step in (steps.encode_objects, steps.sample_actions))
    rollouts = [
        each.start("lift the ball", ["blue ball", "tray", "plate"], seed=0, interlocks=False) for each in policies
    ]
    for t in range(6):
        images = {camera: episode.frames(camera)[t] for camera in episode.cameras}
        expected, actual = (each.act(images, episode.states[t], episode.actions[: t % 3]) for each in rollouts)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("objects", [True, False])
def test_a_whole_export_needs_none_of_pytorchs_large_weights(run_copy, tabletop, objects):
    if not objects:
        objdream("train", "--steps", 1, "--restart", "--set=components.object_interface=false", "--run", run_copy)
    exported = objdream("export", "--all", "--run", run_copy)["onnx"]["error"]
    assert set(exported) == {"backbone", "expert", *["encoder", "reference"] * objects}
    episode = open_dataset(tabletop)[1]
    policies = [Policy.load(run_copy, backend, "cpu", "float32") for backend in ("torch", "onnx")]
    assert all(each.is_meta for each in policies[1].model.backbone.parameters())
    rollouts = [[each.start(text, ["ball"], 0, False) for text in ("lift the ball", "go")] for each in policies]
    for t in range(3):
        images = {camera: episode.frame(camera, t) for camera in episode.cameras}
        expected, actual = (each[0].policy.act(each, [images] * 2, episode.states[t : t + 2]) for each in rollouts)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(ObjDreamError, match="this export replaces it"):
        Policy.load(run_copy, "onnx", precision="int8")


def test_an_export_that_is_absent_stale_or_wrong_is_refused(exported, trained_run, tmp_path):
    with pytest.raises(ObjDreamError, match="no onnx export: run `objdream export --onnx`"):
        Policy.load(trained_run, "onnx")
    run = shutil.copytree(exported, tmp_path / "run")
    weights = run / "export/onnx/expert.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    with pytest.raises(ObjDreamError, match="expert differs from PyTorch"):
        Policy.load(run, "onnx")
    objdream("train", "--stage", 3, "--steps", 21, "--run", run)
    # Training moves an export into the history with its policy, so the old export is put back here.
    shutil.copytree(exported / "export", run / "export", dirs_exist_ok=True)
    with pytest.raises(ObjDreamError, match="since been replaced"):
        Policy.load(run, "onnx")


def test_an_export_whose_graphs_pass_but_whose_actions_differ_is_not_kept(run_copy, monkeypatch):
    def replace_step(policy, *_):
        exact = policy.runner.steps.sample_actions
        policy.runner.steps.sample_actions = lambda *inputs: exact(*inputs) + 0.09  # under TensorRT's limit of 0.1

    monkeypatch.setattr(pipeline, "replace_step", replace_step)
    with pytest.raises(ObjDreamError, match="the onnx export moves this policy's actions"):
        pipeline.export_onnx(Run.open(run_copy), ["expert"])
    assert not (run_copy / "export/onnx").exists()


OVERWRITING = """
import pathlib, sys
import numpy as np
from objdream.vla import Policy
from objdream.vla.storage.calibration_samples import synthetic_sample

policy = Policy.load(sys.argv[1], "onnx")
instruction, *seen = synthetic_sample(policy.spec)
before = policy.start(instruction, seed=0, interlocks=False).act(*seen)
for path in filter(pathlib.Path.is_file, pathlib.Path(sys.argv[1]).rglob("*")):
    path.write_bytes(b"")
assert np.array_equal(policy.start(instruction, seed=0, interlocks=False).act(*seen), before)
"""


def test_a_loaded_policy_outlives_its_files(exported, tmp_path):
    subprocess.run([sys.executable, "-c", OVERWRITING, shutil.copytree(exported, tmp_path / "run")], check=True)


def test_engines_for_the_rtx_4090_build_without_a_gpu(run_copy):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT has no build for this platform")
    if torch.cuda.is_available():
        pytest.skip("tools/gpu_check.py covers machines with a GPU")
    assert objdream("export", "--trt", "--all", "--run", run_copy)["trt"]["built_for"] == "RTX 4090"
    policy = Policy.load(run_copy)
    for name, module in {
        "encoder": policy.perception.step,
        "expert": policy.model.expert,
        "backbone": policy.model.backbone,
    }.items():
        # Large enough to hold the weights, at two bytes each.
        assert (run_copy / f"export/trt/{name}.engine").stat().st_size > 1.5 * sum(
            p.numel() for p in module.parameters()
        )
    with pytest.raises(ObjDreamError, match="only on an NVIDIA GPU"):
        Policy.load(run_copy, "trt")
