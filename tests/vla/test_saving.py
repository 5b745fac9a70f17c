import json

import numpy as np
import pytest
from huggingface_hub import ModelCard

from objdream.core import ObjDreamError, open_dataset
from objdream.core.storage.artifacts import read_header, read_tensors, save_artifact
from objdream.core.storage.run import Run
from objdream.vla import Policy
from objdream.vla.storage.saving import write_lerobot_file
from tests.support import objdream, refusal


def first_actions(source, episode):
    policy = Policy.load(source, precision="float32")
    images = {camera: episode.frame(camera, 0) for camera in policy.cameras}
    return policy.start(episode.instruction, seed=0).act(images, episode.states[0])


def test_a_saved_policy_loads_by_its_id_from_the_hubs_cache_and_acts_the_same(
    run_copy, tabletop, tmp_path, monkeypatch
):
    path = run_copy / "encoder.safetensors"
    header = read_header(path)
    config = Run(run_copy, header.config).with_settings({"training.start_from": str(tmp_path)}).config
    save_artifact(path, header.model_copy(update={"config": config}), read_tensors(path))
    snapshot = tmp_path / f"hub/models--owner--name/snapshots/{'0' * 40}"
    files = objdream("save", snapshot, "--run", run_copy)["files"]
    assert files == [
        "README.md",
        "config.json",
        *(f"{kind}.safetensors" for kind in ("encoder", "expert", "policy")),
        "run.json",
    ]
    assert not any(str(tmp_path.parent).encode() in (snapshot / name).read_bytes() for name in files)
    assert len({(snapshot / name).stat().st_mode for name in files}) == 1
    card = ModelCard.load(snapshot / "README.md")
    episode = open_dataset(tabletop)[0]
    assert card.data.pipeline_tag == "robotics" and f"\n    {episode.instruction}\n" in card.text

    expected = first_actions(run_copy, episode)
    from huggingface_hub import snapshot_download

    def cached(repo, **options):
        return snapshot_download(repo, **options, cache_dir=tmp_path / "hub", local_files_only=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", cached)
    assert Run.open(snapshot).weights() == Run.open(run_copy).weights()
    # A header of another length shifts the memory-mapped weights' alignment, which changes the rounding.
    np.testing.assert_allclose(first_actions(f"owner/name@{'0' * 40}", episode), expected, atol=1e-5)
    with pytest.raises(ObjDreamError, match="owner/other: it is not a local folder"):
        Policy.load("owner/other")
    assert "already exists" in refusal("save", snapshot, "--run", run_copy)


def test_lerobots_file_declares_the_action_and_an_earlier_one_is_mended(run_copy, tabletop):
    path = run_copy / "config.json"
    features = {"action": {"type": "ACTION", "shape": [open_dataset(tabletop)[0].actions.shape[1]]}}
    assert json.loads(path.read_text()) == {"type": "objdream", "output_features": features}
    path.write_text('{"type": "objdream", "timeout": 5}')
    write_lerobot_file(run_copy)
    assert json.loads(path.read_text()) == {"type": "objdream", "timeout": 5, "output_features": features}
    for foreign in '{"type": "act"}', "[1]", "notes":
        path.write_text(foreign)
        write_lerobot_file(run_copy)
        assert path.read_text() == foreign


def test_training_frames_go_along_only_when_asked_for(trained_run, tmp_path):
    Policy.load(trained_run).save(tmp_path / "saved", with_observations=True)
    assert not Run.open(tmp_path / "saved").is_stale(read_header(tmp_path / "saved/observations.safetensors"))
