"""Tests that a policy call is one static graph, and that batching and quantisation keep its actions."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from objdream.core import ObjDreamError, open_dataset
from objdream.core.storage.run import Run
from objdream.vla import Policy
from objdream.vla.inference import accuracy, quantisation
from objdream.vla.storage.calibration_samples import load_calibration_samples
from tests.support import UNGUARDED, refusal


@pytest.fixture(scope="module")
def calls(tabletop):
    """Returns the images and the state of the first four frames of each episode."""
    return [
        [({camera: episode.frame(camera, t) for camera in episode.cameras}, episode.states[t]) for t in range(4)]
        for episode in open_dataset(tabletop)
    ]


def load(run, precision="float32"):
    return Policy.load(run, device="cpu", precision=precision, interlocks=UNGUARDED)


def test_a_call_is_one_static_graph_whatever_the_instruction_or_camera_size(trained_run, calls):
    policy = load(trained_run)
    plain = load(trained_run)
    graphs = []
    torch._dynamo.reset()
    counting = lambda graph, inputs: graphs.append(inputs) or graph  # noqa: E731
    policy.runner.run_forward = torch.compile(policy.runner.forward, fullgraph=True, dynamic=False, backend=counting)
    for instruction, phrases, zoom in ("go", ["cube"], 1), ("go " * 60, ["a", "b", "c"], 2):
        ours, theirs = (each.start(instruction, phrases, seed=0) for each in (policy, plain))
        for t, (images, state) in enumerate(calls[0]):
            call = {camera: frame.repeat(zoom, 0).repeat(zoom, 1) for camera, frame in images.items()}, state
            committed = np.zeros((t % 3, 4))
            np.testing.assert_allclose(ours.act(*call, committed), theirs.act(*call, committed), atol=1e-5)
    assert len(graphs) == 2  # an episode's first call, which also finds the identities, and every other


@pytest.mark.parametrize("has_first_frame", [True, False])
@torch.no_grad()
def test_a_call_never_reads_a_value_on_the_host(trained_run, calls, has_first_frame):
    policy = load(trained_run)
    call = policy.runner.processor.preprocess(policy.start("go", ["cube"]), *calls[0][0], None, None)
    inputs = call.tensors, policy.runner.episode_inputs(call)
    # On this device tensors have no values, so that reading one raises.
    policy.runner.device = policy.model.to("meta").expert.position.device
    policy.perception.to("meta")
    reply = policy.runner.forward(*tree_map_only(torch.Tensor, lambda each: each.to("meta"), inputs), has_first_frame)
    assert reply.actions.shape == (1, 4, 4) and all(each.is_meta for each in tree_leaves(reply))


def test_a_batch_gives_what_its_episodes_give_alone_wherever_each_has_got_to(trained_run, calls):
    policy = load(trained_run)
    tasks = [("go", ["cube"]), ("put the ball on the tray", ["ball", "tray"]), ("lift it all", [])]
    together, alone = ([policy.start(*task, seed=n) for n, task in enumerate(tasks)] for _ in range(2))
    for t in range(3):
        images, states = zip(*(episode[t] for episode in calls[: t + 1]), strict=True)
        expected = [rollout.act(*call) for rollout, *call in zip(alone, images, states, strict=False)]
        np.testing.assert_allclose(policy.act(together[: t + 1], images, states), expected, atol=1e-5)
    with pytest.raises(ObjDreamError, match="each rollout once"):
        policy.act(together[:1] * 2, images[:2], states[:2])
    with pytest.raises(ObjDreamError, match="NaN"):
        policy.act(together, images, [*states[:2], [np.nan] * 4])
    np.testing.assert_allclose(together[0].act(*calls[0][3]), alone[0].act(*calls[0][3]), atol=1e-5)


@pytest.mark.parametrize(
    ("exported", "expected"),
    [
        (set(), {"prefill", "forward"}),
        ({"encoder", "expert"}, {"prefill", "encode_images", "context"}),
        ({"encoder", "expert", "backbone"}, set()),
    ],
)
def test_cuda_graphs_record_only_what_no_back_end_runs(trained_run, monkeypatch, exported, expected):
    runner = load(trained_run).runner
    runner.steps.exported = exported
    recorded = set()
    monkeypatch.setattr("objdream.vla.inference.runner.CudaGraph", lambda step, _: recorded.add(step.__name__))
    runner.use_cuda_graphs()
    assert recorded == expected


def test_a_rollout_says_what_it_sees(trained_run, calls):
    rollout = load(trained_run).start("put the cube on the tray", ["tray", "cube"])
    assert rollout.objects == []
    images, state = calls[0][0]
    rollout.act(images, state)
    small = rollout.objects
    assert [each.phrase for each in small] == ["cube", "tray", "robot gripper"]
    assert all(0 <= each.visibility <= 1 and 0 < each.importance < 1 for each in small)
    rollout = rollout.policy.start(rollout.instruction, rollout.phrases)
    rollout.act({camera: frame.repeat(2, 0).repeat(2, 1) for camera, frame in images.items()}, state)
    np.testing.assert_allclose(
        [each.box for each in rollout.objects], [2 * np.array(each.box) for each in small], atol=15
    )


def test_int8_is_accepted_only_while_it_keeps_the_actions(run_copy, calls, monkeypatch):
    def quantised():
        policy = Policy.eager(Run.open(run_copy, {"precision": "int8", "compile": False, "interlocks": UNGUARDED}))
        policy.speed_up(observations)
        return policy

    exact = load(run_copy, "auto")
    observations = load_calibration_samples(Run.open(run_copy), exact.spec)
    policy = quantised()
    assert policy.model.backbone.layers[0].self_attn.fused.weight.qdata.dtype == torch.int8
    ours, theirs = (each.start("go", ["cube"], seed=0).act(*calls[1][2]) for each in (policy, exact))
    assert 0 < policy.quantisation_error < 0.02 and (np.abs(ours - theirs) < 0.02 * np.array([0.08] * 3 + [1])).all()
    monkeypatch.setattr(accuracy, "TOLERANCE", policy.quantisation_error / 2)
    with pytest.raises(ObjDreamError, match="moves this policy's actions by"):
        quantised()
    observations = []
    with pytest.raises(ObjDreamError, match="stored observations"):
        quantised()


def test_fp8_keeps_the_actions_even_with_a_token_of_zeros(trained_run, calls, monkeypatch):
    monkeypatch.setattr("torchao.float8.inference.is_MI300", lambda: True)  # A CPU can do the arithmetic, slowly.
    exact, quantised = (load(trained_run, "bfloat16") for _ in range(2))
    quantisation.quantise_vlm(quantised.model, exact.config.model_copy(update={"precision": "fp8"}), exact.device)
    assert quantised.model.backbone.layers[0].self_attn.fused.weight.qdata.dtype == torch.float8_e4m3fn
    # With a gripper and no object, the spare prospective token is all zeros.
    theirs, ours = (policy.start("go", [], seed=0).act(*calls[1][2]) for policy in (exact, quantised))
    assert accuracy.check_action_change(theirs, ours, exact.spec, "FP8", "") > 0


def test_a_precision_is_refused_where_it_cannot_run(run_copy):
    with pytest.raises(ObjDreamError, match="needs an Ada or Hopper GPU"):
        load(run_copy, "fp8")
    assert "for running a trained policy" in refusal("train", "--run", run_copy, "--set=precision=int8")
