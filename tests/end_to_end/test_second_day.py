"""Recording more, changing settings, copying and going back, on a run that is already trained."""

import json
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.numpy import load_file

from objdream.core import ObjDreamError, load_annotations
from objdream.core.cli import main
from objdream.core.storage.artifacts import read_header, read_tensors
from objdream.core.storage.run import Run
from objdream.core.train import settings
from objdream.vla import Policy
from objdream.vla.train.slot_cache import SlotCache
from objdream.vla.train.stages import JointStage
from tests.projects import BLOCK, Project
from tests.support import objdream, refusal


def cache_files(project):
    return {path: path.stat().st_mtime_ns for path in (project.run / "cache").glob("*/*")}


def masks(project):
    """The frames that have masks, by episode and phrase."""
    annotations = load_annotations(project.run).items()
    counts = {
        (n, text): count for n, own in annotations for text, count in zip(own.phrases, own.labelled.sum(0), strict=True)
    }
    return {key: count for key, count in counts.items() if count}


def stop_stage_2_at(monkeypatch, stopped):
    draw = JointStage.sample

    def stopping(stage, step, *rest):
        if step == stopped and not rest[-1]:
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
        return draw(stage, step, *rest)

    monkeypatch.setattr(JointStage, "sample", stopping)


def test_new_episodes_are_taken_in_without_doing_anything_again(project):
    before = objdream("inspect", project.run)
    actions = project.actions()
    project.record(range(5 + 11))
    project.give_boxes([0, 1, 5])
    assert project.do("annotate")["frames_tracked"] == 5  # it reads the edited boxes file again
    assert project.do("train", "--set=stage2.steps=1")["stage2"]["earlier_steps"] == 2

    assert (before["held_out_episodes"], objdream("inspect", project.run)["held_out_episodes"]) == ([4], [4, 11])
    assert len(list(project.run.glob("cache/object slots/*"))) == 16
    compared = objdream("inspect", project.run, project.run / "history/1")
    assert compared["settings"] == {"stage2.steps": [1, 2]}
    assert compared["data"]["trained_on_by_this_run_alone"] == [10, 0] and "hold out different" in compared["notes"][0]
    assert project.do("rollback") == {"restored": 1, "replaced_policy_kept_as": 2}
    assert np.array_equal(project.actions(), actions) and Run.open(project.run).config.stage2.steps == 2
    assert "no such earlier policy" in refusal("rollback", "--run", project.run)


def test_training_on_starts_from_the_present_weights_and_is_short(project, monkeypatch):
    monkeypatch.setattr("objdream.core.train.journal.LEAST_STEPS", 1)
    project.do("train", "--set=stage2.steps=10")
    present = read_tensors(project.run / "policy.safetensors", "pt")
    present |= {f"expert.{name}": own for name, own in read_tensors(project.run / "expert.safetensors", "pt").items()}
    prepare = JointStage.prepare
    started = {}

    def watched(stage):
        prepare(stage)
        started.update({name: own.clone() for name, own in stage.model.state_dict().items()})

    monkeypatch.setattr(JointStage, "prepare", watched)
    project.do("annotate", project.dataset, project.record([9], "more"))
    cached = cache_files(project)
    result = project.do("train")
    assert cached.items() < cache_files(project).items() and len(cache_files(project)) == len(cached) + 3
    torch.testing.assert_close(started, present, atol=0, rtol=0)
    assert result["stage2"]["steps"] == 3  # one and a half times the new episode's fifth
    assert "shorter than its settings say" in result["stage2"]["changes"][0]
    assert project.do("train", "--set=stage2.steps=10")["stage2"]["steps"] == 10


def test_a_new_object_trains_the_encoder_on_and_a_dropped_episode_starts_over(project):
    project.record(range(6))
    project.do("annotate", "--boxes", project.give_boxes([5], "scarlet brick", "more.json"))
    assert masks(project).keys() == {(0, BLOCK), (1, BLOCK), (5, "scarlet brick")}
    assert [stage["earlier_steps"] for stage in project.do("train").values()] == [2, 2, 0]
    (project.run / "review.json").write_text('{"excluded": [2]}')
    assert [stage["earlier_steps"] for stage in project.do("train").values()] == [2, 0, 0]


def test_a_changed_setting_is_used_and_stored_only_once_it_has_been(project, monkeypatch):
    def stored():
        record = json.loads((project.run / "run.json").read_text())
        return record["config"]["stage2"]["learning_rate"], record["pending"].get("stage2.learning_rate")

    actions = project.actions()
    stop_stage_2_at(monkeypatch, 0)
    assert "saved at step 1" in refusal("train", "--set=stage2.learning_rate=0.001", "--run", project.run)
    assert stored() == (0.006, 0.001) and np.array_equal(project.actions(), actions)
    assert "unfinished at step 1, and seed was 0" in refusal("train", "--stage=2", "--set=seed=1", "--run", project.run)
    assert objdream("inspect", project.run)["unfinished_training"] == ["stage 2, at step 1"]

    dropped = Project(shutil.copytree(project.folder, project.folder.with_name("dropped")))
    assert dropped.do("train", "--discard") == {"discarded": True}
    weights = Run.open(project.run).weights()
    dropped.do("train")
    assert Run.open(dropped.run).weights() == weights

    result = project.do("train", "--set=stage2.learning_rate=0.002")
    assert result["stage2"]["changes"] == ["stage2.learning_rate was 0.001 until step 1"] and stored() == (0.002, None)
    assert not np.array_equal(project.actions(), actions)


def test_from_takes_the_other_runs_model_and_a_run_can_start_from_itself(project):
    fork = project.folder / "fork"
    project.do("fork", fork, "--set=policy.relative_actions=false", "--set=policy.flow_steps=2")
    objdream("train", "--run", fork)
    assert read_header(project.run / "policy.safetensors").config.policy.flow_steps == 4
    project.do("train", "--from", fork, "--stage", 2)
    policy = read_header(project.run / "policy.safetensors").config.policy
    assert (policy.relative_actions, policy.flow_steps) == (False, 2)
    shutil.rmtree(fork)
    project.do("train", "--stage", 2, "--set=stage2.weight_decay=0")  # from its own copy of those weights
    result = project.do("train", "--from", project.run, "--restart")
    assert result["stage2"]["earlier_steps"] == 2 and np.isfinite(project.actions()).all()


def test_a_project_can_be_copied_and_a_dataset_moved(project, small_project):
    assert Run.open(project.run).datasets == [project.dataset] and small_project.dataset.exists()
    weights = Run.open(project.run).weights()
    copy = shutil.copytree(project.dataset, project.folder / "fast/dataset")
    assert "is no copy" in refusal("annotate", project.record(range(7, 12), "other"), "--run", project.run)
    assert project.do("annotate", copy)["frames_tracked"] == 0
    moved = copy.rename(project.folder / "moved")
    assert "name its new place" in refusal("train", "--run", project.run)
    assert project.do("annotate", moved)["frames_tracked"] == 0
    project.do("train")
    assert Run.open(project.run).weights() == weights


def test_the_machine_that_trains_chooses_the_preset(project, monkeypatch):
    run = project.folder / "laptop"
    objdream("annotate", project.dataset, "--draw", "--phrases", BLOCK, "--set=stage2.batch_size=32", "--run", run)
    monkeypatch.setattr(settings, "default_preset", lambda: "paper")
    chosen = settings.with_machines_preset(Run.open(run)).config
    assert (chosen.preset, chosen.vlm.layers, chosen.stage2.batch_size) == ("paper", None, 32)
    assert chosen.annotate == Run.open(run).config.annotate
    assert settings.with_machines_preset(Run.open(project.run)).config.preset == "tiny"


def test_annotating_again_keeps_every_box_and_needs_no_detector(project):
    before = masks(project)
    no_detector = f"--set=annotate.detector={project.folder / 'none'}"
    assert project.do("annotate", "--draw", "--phrases", "bowl", no_detector)["phrases"] == [
        "bowl",
        BLOCK,
    ]
    assert masks(project) == before
    project.record([0])  # a copy that was cut short
    project.do("annotate")
    project.record(range(6))
    project.do("annotate")
    assert masks(project) == before
    assert "do without it" in refusal("annotate", "--detect", "--run", project.run)


def test_the_episodes_that_are_tracked_stay_so_when_others_are_added(project):
    project.do("annotate", "--set=annotate.tracked_episodes=2")
    project.record([9], "more")
    (project.folder / "more.json").write_text(
        '{"episodes": {"1000000": [{"phrase": "red block", "box": [8, 31, 24, 47]}]}}'
    )
    words = "annotate", project.dataset, project.folder / "more", "--boxes", project.folder / "more.json"
    assert project.do(*words)["frames_tracked"] == 1
    assert masks(project) == {(0, BLOCK): 5, (1, BLOCK): 5, (1_000_000, BLOCK): 1}


def test_a_full_disk_stops_annotation_and_costs_no_episode(project):
    project.record(range(6))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    sizes = [(project.run / name).stat().st_size for name in ("run.json", "annotations/episode_000002.safetensors")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "save", lambda _: None)  # its file is the larger
        resource.setrlimit(resource.RLIMIT_FSIZE, (min(sizes) - 100, limits[1]))
        try:
            message = refusal("annotate", "--run", project.run)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"could not write {project.run / 'annotations'}" in message
    assert project.do("annotate")["episodes"] == 6


def test_damaged_weights_are_refused_and_can_be_replaced(project):
    with (project.run / "expert.safetensors").open("r+b") as file:
        file.seek(-64, 2)
        file.write(b"\x01")
    with pytest.raises(ObjDreamError, match=r"expert\.safetensors is damaged"):
        Policy.load(project.run)
    assert "damaged" in objdream("inspect", project.run)["stage3"]
    project.do("train", "--stage", 3, "--restart")
    assert np.isfinite(project.actions()).all() and "damaged" in refusal("rollback", "--run", project.run)


def test_caching_resumes_and_mends_a_file_that_was_cut_off(project, monkeypatch):
    shutil.rmtree(project.run / "cache")
    compute = SlotCache._compute
    computed = []

    def interrupted(cache, episode):
        if len(computed) == 3:
            computed.append(None)
            raise KeyboardInterrupt
        computed.append(episode.index)
        return compute(cache, episode)

    monkeypatch.setattr(SlotCache, "_compute", interrupted)
    words = "train", "--stage", 2, "--restart", "--set=stage2.frame_stride=2"
    assert CliRunner().invoke(main, [*map(str, words), "--run", str(project.run)]).exit_code == 1
    cut = next(project.run.glob("cache/object slots/*"))
    cut.write_bytes(cut.read_bytes()[:-10])
    project.do(*words)
    assert computed[:4] == [0, 1, 2, None] and len(computed) == 4 + 3
    assert {len(load_file(path)["slots"]) for path in project.run.glob("cache/object slots/*")} == {3}


def test_boxes_of_another_camera_are_neither_used_nor_lost(annotated_run, tmp_path):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    before = json.loads((run / "prompts.json").read_text())["episodes"]
    boxes = {index: [{"phrase": "cup", "box": None}] for index in before}
    (tmp_path / "wrist.json").write_text(json.dumps({"episodes": boxes}))
    words = "annotate", "--camera=wrist", "--boxes", tmp_path / "wrist.json", "--run", run
    drawn = {"episode": 0, "track": 0, "phrase": "cup", "frame": 0, "box": [1, 1, 9, 9]}
    (run / "review.json").write_text(json.dumps({"boxes": [drawn]}))
    assert "were drawn on" in refusal(*words)
    (run / "review.json").unlink()
    objdream(*words)
    [kept] = run.glob("prompts-*.json")
    assert json.loads(kept.read_text())["episodes"] == before
