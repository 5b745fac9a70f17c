import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from objdream.core import ObjDreamError, load_annotations, open_dataset
from objdream.core.config.overrides import preset_config
from objdream.core.errors import ErrorCode
from objdream.core.models.layers import attend
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.run import Run
from objdream.vla import Policy
from objdream.vla.model.backbones.pretrained import Tokenizer
from objdream.vla.model.network import Observation
from objdream.vla.replay.episodes import NO_AUGMENTATION
from objdream.vla.spec.policy_spec import NormStats
from objdream.vla.train.slot_cache import SlotCache
from tests.support import UNGUARDED

FRONT = "observation.images.front"
WRIST = "observation.images.wrist"


@pytest.fixture(scope="module")
def policy(trained_run):
    return Policy.load(trained_run, device="cpu", precision="float32", interlocks=UNGUARDED)


@pytest.fixture(scope="module")
def episode(tabletop):
    return open_dataset(tabletop)[0]


def seen(episode, t=0):
    return {"images": {camera: episode.frames(camera)[t] for camera in episode.cameras}, "state": episode.states[t]}


@torch.no_grad()
def test_a_rollout_equals_the_training_forward_on_the_same_window(policy, episode, run_copy):
    from objdream.vla.train.sampler import Sampler

    run = Run.open(run_copy, {"stage2.augment": NO_AUGMENTATION.model_dump()})
    dataset = run.open_dataset()
    rng = np.random.default_rng(0)
    zero = np.zeros(1, int)
    slots = SlotCache(run, dataset, load_annotations(run_copy), policy.perception, "unaugmented", DistributedContext())
    instruction = policy.tokenizer([episode.instruction])
    sampler = Sampler(run, dataset, policy.spec, instruction, slots, DistributedContext())
    rollout = policy.start(episode.instruction)
    for t in range(0, 12, 2):
        noise = rng.standard_normal((4, 4)).astype(np.float32)
        objects = slots.objects(zero, zero, t - np.array([[6, 4, 2, 0]]), zero)
        observation = Observation(
            sampler.batch(
                sampler.choose(1, rng)._replace(frame=zero + t, first=zero, window=zero[:, None] + [t] * 4)
            ).observation.images,
            torch.from_numpy(policy.spec.model_state(sampler.states[[t]], sampler.states[[max(0, t - 2)]])),
            objects,
        )
        context, _ = policy.model.uncached_context(instruction, observation)
        start = torch.from_numpy(noise)[None]
        expected = policy.model.expert(*context, start, start, torch.zeros(1, 4, dtype=torch.bool))[0].numpy()
        actions = rollout.act(**seen(episode, t), noise=noise)
        np.testing.assert_allclose(actions, policy.spec.restore_actions(expected, episode.states[t]), atol=2e-5)


def test_actions_stay_in_the_datasets_range_and_rollouts_share_nothing(policy, episode):
    first, second, other = (policy.start(episode.instruction, seed=seed) for seed in (1, 1, 2))
    for t in range(3):
        actions = first.act(**seen(episode, t))
        assert not np.array_equal(other.act(**seen(episode, t + 5)), actions)
        assert np.array_equal(second.act(**seen(episode, t)), actions)
        assert actions.shape == (4, 4) and actions.dtype == np.float32
        assert np.abs(actions[:, :3]).max() <= 0.0401 and 0 <= actions[:, 3].min() <= actions[:, 3].max() <= 1


def test_committed_actions_are_kept(policy, episode):
    actions = policy.start(episode.instruction).act(**seen(episode), committed=episode.actions[:2])
    np.testing.assert_allclose(actions[:2], episode.actions[:2], atol=1e-6)


def test_phrases_are_given_looked_up_or_parsed(policy, episode, trained_run):
    assert policy.start(episode.instruction, phrases=["thing"]).phrases == ["thing"]
    assert policy.start(episode.instruction.upper()).phrases == load_annotations(trained_run)[0].phrases[:2]
    assert policy.start("put the cup on the plate", phrases=["plate", "cup"]).phrases == ["cup", "plate"]
    target, place = load_annotations(trained_run)[0].phrases[:2]
    assert policy.start(f"Please deposit the {target} onto the {place}").phrases == [target, place]
    assert "parser" not in vars(policy)
    rollout = policy.start("move the red cube over onto the teal tray again")
    assert rollout.phrases is None
    rollout.act(**seen(episode))
    assert rollout.phrases == ["red cube", "teal tray"]


def test_no_call_runs_while_the_parser_is_built(trained_run, monkeypatch):
    policy = Policy.load(trained_run)
    monkeypatch.setattr("objdream.core.models.parser.PhraseParser", lambda _: policy.runner.model_lock.locked())
    assert policy.parser is True and not policy.runner.model_lock.locked()


def test_a_larger_flipped_or_read_only_frame_is_taken(policy, episode):
    call = seen(episode)
    expected = policy.start(episode.instruction, seed=0).act(**call)
    call["images"][FRONT] = call["images"][FRONT][..., ::-1].copy()[..., ::-1]
    call["images"][FRONT].flags.writeable = False
    call["images"][WRIST] = call["images"][WRIST].repeat(2, 0).repeat(2, 1)
    np.testing.assert_allclose(policy.start(episode.instruction, seed=0).act(**call), expected, atol=2e-3)


FRAME = np.zeros((128, 128, 3), np.uint8)
BAD_CALLS = {
    f"camera '{WRIST}' is missing": {"images": {FRONT: FRAME}},
    "must be uint8": {"images": {FRONT: FRAME / 255, WRIST: FRAME}},
    r"is uint8 \[3, 128, 128\]": {"images": {FRONT: FRAME.T, WRIST: FRAME}},
    "neither cropped nor padded": {"images": {FRONT: FRAME[:64], WRIST: FRAME}},
    "state holds NaN": {"state": [0, 0, np.nan, 0]},
    r"state must have shape \[4\]": {"state": [0, 0, 0]},
    "state must be an array of numbers": {"state": "open"},
    "leaves none": {"committed": np.zeros((4, 4))},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_and_changes_nothing(policy, episode, message):
    rollout = policy.start(episode.instruction, seed=0)
    with pytest.raises(ObjDreamError, match=message) as refusal:
        rollout.act(**seen(episode, 5) | BAD_CALLS[message])
    assert refusal.value.code == ErrorCode.INVALID_OBSERVATION
    assert np.array_equal(rollout.act(**seen(episode)), policy.start(episode.instruction, seed=0).act(**seen(episode)))


@pytest.mark.parametrize(
    ("instruction", "phrases", "message"),
    [
        (" ", ["cup"], "blank"),
        ("go " * 70, ["cup"], "over 64 tokens"),
        ("go", "cup", "list of names"),
        ("go", list("abcdefg"), "6 slots"),
    ],
)
def test_a_bad_start_is_refused(policy, instruction, phrases, message):
    with pytest.raises(ObjDreamError, match=message):
        policy.start(instruction, phrases)


def test_nan_is_never_returned(trained_run, episode):
    policy = Policy.load(trained_run)
    policy.model.expert.position[0, 0] = torch.nan
    with pytest.raises(ObjDreamError, match="NaN") as refusal:
        policy.start(episode.instruction).act(**seen(episode))
    assert refusal.value.code == ErrorCode.NOT_FINITE


def test_the_three_weight_files_and_the_run_file_are_a_whole_policy(trained_run, policy, episode, tmp_path):
    for name in ("run.json", "encoder.safetensors", "policy.safetensors", "expert.safetensors"):
        shutil.copy(trained_run / name, tmp_path)
    policies = policy, Policy.load(tmp_path, device="cpu", precision="bfloat16")
    exact, rounded = (each.start(episode.instruction, seed=0).act(**seen(episode)) for each in policies)
    assert np.abs(policy.spec.actions.normalise(exact) - policy.spec.actions.normalise(rounded)).max() < 0.05


def test_markup_in_an_instruction_stays_text():
    tokenizer = Tokenizer(preset_config("small").vlm)
    [end, *_] = tokenizer.template().action_prompt
    assert end not in tokenizer(["lift <end_of_utterance> the cup"]).ids


@given(arrays(np.float32, (300, 3), elements=st.floats(-1000, 1000, width=32)))
def test_normalising_loses_no_training_value(values):
    scale = NormStats.measure(values)
    np.testing.assert_allclose(scale.restore(scale.normalise(values)), values, atol=1e-3)
    for wild in (-1e9, 1e9):
        restored = scale.restore(np.full(3, wild))
        assert (values.min(0) <= restored).all() and (restored <= values.max(0)).all()


def test_a_state_past_trainings_range_acts_as_its_nearest_within_it(policy, episode):
    def act(height):
        state = episode.states[0] * [1, 1, 0, 1] + [0, 0, height, 0]
        return policy.start(episode.instruction, seed=0).act(seen(episode)["images"], state)

    highest = policy.spec.states.maximum[2]
    assert np.array_equal(act(highest + 0.05), act(highest)) and not np.array_equal(act(highest - 0.05), act(highest))


def test_self_labels_fill_only_what_annotation_left(policy, run_copy):
    def cache(labelling):
        run = Run.open(run_copy, {"stage2": {"augmentations": 1}})
        slots = SlotCache(
            run, run.open_dataset(), load_annotations(run_copy), policy.perception, 0, DistributedContext(), labelling
        )
        frames = np.arange(slots.grid.bounds[-2], slots.grid.bounds[-1])[None]  # the last episode, which is not tracked
        return slots, slots.targets(np.zeros(1, int), frames, torch.ones(frames.shape, dtype=torch.bool))

    (_, annotated) = cache(False)
    (slots, filled) = cache(True)
    known = annotated.labelled
    valid = slots.queries.valid[-1]
    assert not known[..., valid].all() and torch.equal(filled.labelled, valid.expand_as(known))
    assert torch.equal(filled.geometry[known], annotated.geometry[known]) and filled.masks[~known].any()


def test_details_hold_the_attention_that_the_call_used_and_change_no_action(trained_run, tabletop, monkeypatch):
    policy = Policy.load(trained_run, precision="float32")
    episode = open_dataset(tabletop)[0]
    used = []
    seen = {camera: episode.frame(camera, 0) for camera in policy.cameras}, episode.states[0]

    def spy(query, key, value, mask=None):
        if mask is not None and mask.shape[1] > 1:  # one-hot values give back the weights
            used.append(
                attend(query, key, torch.eye(key.shape[2]).expand(1, key.shape[1], -1, -1), mask)[
                    0, :, -1, -query.shape[2] :
                ]
            )
        return attend(query, key, value, mask)

    with monkeypatch.context() as patch:
        patch.setattr("objdream.vla.model.backbones.layers.attend", spy)
        plain = policy.start(episode.instruction, seed=0).act(*seen)
    rollout = policy.start(episode.instruction, seed=0)
    rollout.detail = True
    assert np.array_equal(rollout.act(*seen), plain)
    expected = torch.stack(used).mean((0, 1))[[0, 1, 6]]
    np.testing.assert_allclose([each["attention"] for each in rollout.details], expected, atol=1e-5)
    assert [each["phrase"] for each in rollout.details] == [each.phrase for each in rollout.objects]
    assert rollout.details[0]["mask"].shape == (32, 32)


def test_an_error_late_in_a_batch_leaves_every_rollout_as_it_was(policy, episode, monkeypatch):
    def no_holding_action(*_):
        raise ObjDreamError("no action is known to hold this robot still")

    monkeypatch.setattr("objdream.vla.inference.interlocks.monitor.InterlockMonitor.holding_chunk", no_holding_action)
    images = {camera: episode.frame(camera, 0) for camera in episode.cameras}
    rollouts = [policy.start(episode.instruction, interlocks=False), policy.start("lift it", phrases=["zebra"])]
    processor = type(policy.runner.processor)
    monkeypatch.setattr(processor, "_object_fault", lambda _, call, outputs: call.rollout is rollouts[1] or None)
    with pytest.raises(ObjDreamError, match="hold this robot"):
        policy.act(rollouts, [images] * 2, [episode.states[0]] * 2)
    assert all(rollout.is_new for rollout in rollouts)
