"""Tests the original SAM2 and Grounding DINO packages, with random weights because the published ones are pickles."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from objdream.core import load_annotations
from tests.support import BLUE, RED, drawn_scene, objdream, record_scenes, refusal

ROOT = Path(__file__).parents[2]
SCENE = drawn_scene(2, [(RED, lambda t: (10 + 5 * t, 10)), (BLUE, lambda t: (90, 60))])


@pytest.mark.filterwarnings("ignore:cannot import name '_C'")
def test_an_original_sam2_checkpoint_tracks_through_its_package(tmp_path):
    build = pytest.importorskip("sam2.build_sam", reason="`make test` installs sam2")
    torch.manual_seed(0)
    weights = build.build_sam2("configs/sam2.1/sam2.1_hiera_t.yaml", device="cpu").state_dict()
    # Whatever it is shown, this one finds an object that fills the picture.
    for name, tensor in weights.items():
        if "output_hypernetworks_mlps" in name or "pred_obj_score_head" in name or "output_upscaling.3" in name:
            tensor.fill_(5 * name.endswith("bias"))
    torch.save({"model": weights}, checkpoint := tmp_path / "sam2.1_hiera_tiny.pt")
    words = [*record_scenes(tmp_path, [SCENE]), "--run", tmp_path / "run"]
    boxes = [{"phrase": "lost", "box": None}, {"phrase": "late", "box": [15, 10, 33, 28], "frame": 1}]
    (tmp_path / "boxes.json").write_text(json.dumps({"episodes": {0: boxes}}))
    objdream(*words, f"--set=annotate.tracker={checkpoint}")
    assert load_annotations(tmp_path / "run")[0].masks.mean((2, 3)).tolist() == [[0, 0], [0, 1]]
    torch.save({"model": Path("not tensors")}, checkpoint := tmp_path / "sam2.1_hiera_small.pt")
    assert "could not load" in refusal(*words, f"--set=annotate.tracker={checkpoint}")


def test_original_grounding_dino_writes_a_boxes_file_from_its_own_environment(tmp_path):
    if not (apart := Path(sys.prefix) / "dino").exists():
        pytest.skip("`make test` installs groundingdino-py")
    words = record_scenes(tmp_path, [SCENE])
    (tmp_path / "boxes.json").unlink()
    arguments = [str(tmp_path / name) for name in ("data", "dino.pth", "boxes.json")]
    program = (
        "import torch, boxes_from_groundingdino as tool; torch.manual_seed(0);"
        f"torch.save({{'model': tool.new_model('swint').state_dict()}}, {arguments[1]!r}); tool.main()"
    )
    options = ["--phrases=Red block, blue block", "--threshold=0", "--side=256"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(apart), str(ROOT / "tools")])}
    subprocess.run([sys.executable, "-c", program, *arguments, *options], env=environment, check=True)
    result = objdream(*words, "--run", tmp_path / "run")
    assert {"red block", "blue block"} < set(result["phrases"]) and result["tracks_without_a_box"] == 0
