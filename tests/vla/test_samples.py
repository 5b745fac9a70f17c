"""Batches from a dataset whose actions, states and frames all hold their row's number."""

from pathlib import Path

import numpy as np
import torch

from drawn_runs import Pictures
from objdream.core.config.overrides import preset_config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.motion import Motion
from objdream.core.data.phrases import Phrase
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.annotations import Annotation, annotation_path
from objdream.core.storage.run import Run
from objdream.core.train.decisions import TrainRequest
from objdream.core.train.session import TrainingSession
from objdream.vla.model.backbones.pretrained import Tokenizer
from objdream.vla.replay.episodes import NO_AUGMENTATION
from objdream.vla.spec.policy_spec import NormStats, RelativeActions
from objdream.vla.train.sampler import Sampler
from objdream.vla.train.stages import JointStage
from random_models import INSTRUCTION, random_spec
from tests.support import write_lerobot

LENGTHS = {0: 9, 1: 3, 5: 12}
ENDS = np.repeat(np.cumsum(list(LENGTHS.values())), list(LENGTHS.values()))
STARTS = ENDS - np.repeat(list(LENGTHS.values()), list(LENGTHS.values()))


def test_every_part_of_a_sample_belongs_to_its_frame(tmp_path, monkeypatch):
    settings = {"encoder": {"backbone_stages": 2, "reference_size": 28}, "policy.horizon": 4, "stage1.steps": 1}
    settings |= {"device": "cpu", "stage2": {"augment": NO_AUGMENTATION.model_dump(), "augmentations": 1}}
    settings |= {"policy.relative_actions": False}
    run = Run.open(tmp_path / "run", settings, "tiny", create=True)
    run = run.with_datasets([write_lerobot(tmp_path / "data", "v2.1", LENGTHS)])
    for episode in run.open_dataset():
        [camera] = episode.cameras
        rows = episode.states.astype(int)
        masks = np.broadcast_to((np.arange(64) <= rows)[:, None, None], (len(episode), 1, 48, 64))  # row + 1 wide
        annotation = Annotation.from_masks([Phrase(text="cup")], camera, (48, 64), np.ones_like(rows, bool), masks)
        annotation.save(
            annotation_path(run.folder, episode.index), run.config, {"episode": episode.fingerprint(camera)}
        )
    TrainingSession(run, TrainRequest([1])).train()
    (stage := JointStage(run)).prepare()
    objects = stage.sampler.slots.objects
    asked = []
    monkeypatch.setattr(stage.sampler.slots, "objects", lambda *given: asked.extend(given) or objects(*given))
    batch = stage.sampler.batch(stage.sampler.choose(300, np.random.default_rng(0)))

    row = stage.spec.states.restore(batch.observation.state[:, :1].numpy()).round().astype(int)
    assert set(row[:, 0]) == set(range(24))
    shown = (batch.observation.images[:, 0, 1, 20, 4::8] > 0.5).numpy() @ 2 ** np.arange(8)
    assert np.array_equal(shown, row[:, 0])

    chunk = row + np.arange(4)
    assert np.array_equal(batch.action_mask, chunk < ENDS[row])
    actions = stage.spec.actions.restore(batch.padded_actions().numpy())[..., 0]
    np.testing.assert_allclose(actions, np.minimum(chunk + 1, ENDS[row] - 1), atol=1e-3)  # they copy the state
    assert np.array_equal(batch.done, (ENDS[row] - row)[:, 0] <= 2)

    future = row + np.array([0, 1, 1, 2, 2, 3, 3, 4, 4])
    labelled = batch.targets.labelled
    assert np.array_equal(labelled[..., 0], future < ENDS[row]) and not labelled[..., 1:].any()
    widths = 64 * batch.targets.geometry[..., 0, 4]
    assert torch.equal(widths[labelled[..., 0]], torch.from_numpy(future + 1)[labelled[..., 0]].float())

    _, _, window, first = asked
    alone = (window >= 0).sum(1) == 1
    assert np.array_equal(window[:, -1:], row) and ((window < 0) | (window >= STARTS[row])).all()
    assert ((first == STARTS[row[:, 0]]) | alone & (first == row[:, 0])).all()
    moved = batch.observation.state[:, 1].numpy() * stage.spec.states.radius[0]
    np.testing.assert_allclose(moved, np.where(window[:, -2] < 0, 0, row[:, 0] - window[:, -2]), atol=1e-3)
    assert (first != STARTS[row[:, 0]]).any() and np.isin(first, stage.sampler.slots.starts).all()


def test_idle_frames_are_not_drawn_and_relative_actions_come_back_absolute(tmp_path):
    rng = np.random.default_rng(0)
    episodes = []
    for index in range(3):
        joints = np.r_[np.zeros((10, 2)), np.cumsum(rng.uniform(0.5, 1, (20, 2)), 0)].astype(np.float32) + 10 * index
        episodes.append(Episode(index, INSTRUCTION, joints[1:], joints[:-1], {"camera0": Pictures(29)}))
    dataset = Dataset(Path("drawn"), "drawn", 10, episodes)
    config = preset_config("tiny")
    motion = Motion.measure(dataset)
    rows = motion.rows(dataset)
    relative = RelativeActions.measure(rows, 4, motion)
    spec = random_spec(config, 8, views=1, horizon=4).model_copy(
        update={
            "relative": relative,
            "actions": NormStats.measure(rows.actions),
            "motion": motion,
            "states": NormStats.measure(rows.states),
        }
    )
    sampler = Sampler(
        Run(tmp_path, config), dataset, spec, Tokenizer(config.vlm)([INSTRUCTION] * 3), None, DistributedContext()
    )
    batch = sampler.batch(choice := sampler.choose(200, rng))
    assert (choice.frame % 29).min() == 9 and max(relative.offsets.maximum) <= 4
    restored = spec.restore_actions(batch.actions.numpy(), sampler.states[choice.frame])
    np.testing.assert_allclose(restored[:, 0], sampler.actions[choice.frame], atol=1e-3)


def test_a_chunk_passes_over_a_pause(tmp_path):
    joints = np.r_[0:8, [8] * 20, 8:20].astype(np.float32)[:, None]
    dataset = Dataset(
        Path("drawn"), "drawn", 10, [Episode(0, INSTRUCTION, joints[1:], joints[:-1], {"camera0": Pictures(39)})]
    )
    config = preset_config("tiny")
    scale = NormStats.measure(joints)
    robot = {"actions": scale, "states": scale, "motion": Motion.measure(dataset)}
    spec = random_spec(config, 8, views=1, horizon=4).model_copy(update=robot)
    told = Tokenizer(config.vlm)([INSTRUCTION])
    sampler = Sampler(Run(tmp_path, config), dataset, spec, told, None, DistributedContext())
    batch = sampler.batch(choice := sampler.choose(200, np.random.default_rng(0)))
    expected = np.minimum(sampler.states[choice.frame] + [1, 2, 3, 4], 19)
    np.testing.assert_allclose(scale.restore(batch.actions.numpy())[..., 0], expected, atol=1e-3)
