import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from objdream.core import load_annotations, open_dataset
from objdream.core.storage.run import Run
from objdream.vla import Policy
from objdream.vla.model.backbones.routed import Backbone
from objdream.vla.replay import analysis
from objdream.vla.replay.episodes import ReplaySamples
from objdream.vla.replay.forecasts import box_iou, centre_distance, mask_iou, mismatched_origins
from tests.support import objdream, refusal


def test_forecasts_are_scored_on_the_papers_subsets(run_copy, tabletop):
    assert "trained on every episode" in refusal("replay", "--run", run_copy)
    result = objdream("replay", tabletop, "--episodes", 1, "--run", run_copy)
    episode = open_dataset(tabletop)[0]
    annotation = load_annotations(run_copy)[0]
    centres = annotation.geometry[:, :2, :2]
    visible = annotation.visible[:, :2] & annotation.trusted[:, :2]
    moved = []
    guessed = []
    for t, h, n in itertools.product(range(len(episode)), (1, 1, 2, 2, 3, 3, 4, 4), range(2)):
        if t + h < len(episode) and visible[t, n] and visible[t + h, n]:
            velocity = (centres[t, n] - centres[t - 1, n]) if t and visible[t - 1, n] else 0
            moved.append(np.linalg.norm(centres[t + h, n] - centres[t, n]) / 2**0.5)
            guessed.append(np.linalg.norm(centres[t + h, n] - centres[t, n] - h * velocity) / 2**0.5)
    unclamped, displaced = (result["forecasts"][subset] for subset in ("unclamped", "displacement"))
    assert unclamped["pairs"] == len(moved) and displaced["pairs"] == sum(each > 0.01 for each in moved) > 0
    assert unclamped["constant_velocity"]["centre_error"] == pytest.approx(np.mean(guessed), abs=1e-4)
    errors = [unclamped[f"{name}_action"]["centre_error"] for name in ("native", "no", "mismatched")]
    assert len(set(errors)) == 3 and len(displaced["persistence"]["mask_iou_by_horizon"]) == 8
    assert Image.open(result["picture"]).size == (4 * 256, 256)
    assert result["verdict"] == "no-go" and any("too little evidence" in reason for reason in result["reasons"])
    assert "trained on 1 of the replayed episodes" in result["reasons"][0]
    assert result["weights"] == dict(Run.open(run_copy).weights())
    assert json.loads((run_copy / "replay/results.json").read_text()) == result
    assert "data:image/jpeg" in Path(result["report"]).read_text()


def test_a_policy_that_ignores_its_cameras_is_named(run_copy, tabletop, monkeypatch):
    tabletop = shutil.copytree(tabletop, run_copy.with_name("unannotated"))
    encode_images = Backbone.encode_images
    make_batch = ReplaySamples.batch
    judge = analysis.judge
    judged = []
    monkeypatch.setattr(analysis, "judge", lambda findings: judged.append(findings) or judge(findings))
    seeing = objdream("replay", tabletop, "--run", run_copy)
    worst = judged[0].traces[0]
    by_episode = judged[0].episode_errors
    assert worst.episode == max(by_episode, key=lambda index: by_episode[index]["policy"])
    np.testing.assert_allclose(worst.recorded, open_dataset(tabletop)[worst.episode].actions)
    assert np.concatenate([chunk.frames for chunk in worst.chunks]).tolist() == list(range(len(worst.recorded)))
    ranges = 2 * np.array(Policy.eager(Run.open(run_copy)).spec.actions.radius)
    joint_errors = np.array([joint.error for joint in judged[0].joints])
    assert (2 * joint_errors / ranges).mean() == pytest.approx(seeing["action_error"]["policy"], rel=1e-3)
    assert "forecasts" not in seeing and len(set(seeing["action_error"].values())) == 6
    assert seeing["jitter"]["demonstrations"] > 0 and seeing["jitter"]["policy"] > 0

    def blind(*words, **options):
        batch = make_batch(*words, **options)
        for part in batch.observation.objects.state:
            part.zero_()
        return batch

    monkeypatch.setattr(Backbone, "encode_images", lambda self, images, features: encode_images(self, 0 * images))
    monkeypatch.setattr(ReplaySamples, "batch", blind)
    result = objdream("replay", tabletop, "--episodes", 1, "--run", run_copy)
    assert result["action_error"]["shuffled_images"] == result["action_error"]["policy"]
    assert "ignores its cameras" in result["warnings"][0]
    assert result["verdict"] == "no-go" and any("ignores its cameras" in reason for reason in result["reasons"])

    monkeypatch.setattr(Backbone, "encode_images", lambda self, images, features: encode_images(self, np.nan * images))
    broken = objdream("replay", tabletop, "--episodes", 1, "--run", run_copy)
    assert broken["verdict"] == "no-go" and "NaN" in broken["reasons"][0]


@torch.no_grad()
def test_replay_shows_a_policy_what_a_rollout_would(trained_run, tabletop, tmp_path):
    policy = Policy.eager(Run.open(trained_run))
    dataset = open_dataset(tabletop).without({1, 2})
    episode = dataset[0]
    noise = torch.randn(1, 4, 4)
    rollout = policy.start(episode.instruction, interlocks=False)
    for t in range(0, 11, policy.description["replan"]):
        acted = rollout.act(
            {camera: episode.frame(camera, t) for camera in policy.cameras}, episode.states[t], noise=noise[0]
        )
    batch = ReplaySamples(policy, dataset, [episode.instruction], load_annotations(trained_run), tmp_path).batch(
        np.array([10])
    )
    context, _ = policy.model.uncached_context(batch.instruction, batch.observation)
    replayed = policy.model.expert(*context, noise, noise, torch.zeros(1, 4, dtype=torch.bool))
    np.testing.assert_allclose(policy.spec.restore_actions(replayed[0].numpy(), episode.states[10]), acted, atol=1e-4)


def test_the_metrics_are_the_usual_ones():
    first = torch.tensor([0, 0, 0, 0, 0.2, 0.2, 0])
    second = torch.tensor([0.5, 0, 0.1, 0, 0.3, 0.2, 0])
    assert centre_distance(first, second, (300, 400)) == pytest.approx(200 / 500)
    assert box_iou(first[2:6], second[2:6]) == pytest.approx(1 / 3)
    assert mask_iou(torch.tensor([[1.0, 1, 0]]), torch.tensor([[0.0, 1, 1]])) == pytest.approx(1 / 3)


@given(st.lists(st.sampled_from("abc"), min_size=1))
def test_a_mismatched_action_is_of_another_origin_of_the_task(tasks):
    tasks, others = np.array(tasks), mismatched_origins(np.array(tasks))
    assert (tasks[others] == tasks).all()
    assert np.array_equal(others == np.arange(len(tasks)), (tasks == tasks[:, None]).sum(1) == 1)
