import shutil
import signal

import numpy as np
import pytest
import torch

from drawn_runs import annotate_boxes, drawn_dataset, in_memory
from objdream.core import ObjDreamError, open_dataset
from objdream.core.artifacts import read_header, read_tensors
from objdream.core.nn.loop import Tally, Trainer
from objdream.core.nn.stages import train_stages
from objdream.core.plugins import load_plugin
from objdream.core.run import Run
from objdream.vla import Policy
from tests.support import objdream, refusal


def weights(stage):
    """Everything that the stage holds, trained or not."""
    modules = {"trained": stage.model, "perception": stage.perception, "policy": getattr(stage, "policy", None)}
    modules["text"] = stage.perception.embedder._embed.model
    return dict(torch.nn.ModuleDict({name: each for name, each in modules.items() if each}).named_parameters())


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_stage_trains_all_of_its_weights_and_no_other(run_copy, monkeypatch, number):
    stage = load_plugin("stages", str(number))(Run.open(run_copy, {f"stage{number}.steps": 4}), restart=True)
    prepare, before, with_gradient = stage.prepare, {}, set()

    def watched():
        prepare()
        for name, parameter in weights(stage).items():
            before[name] = parameter.detach().clone()
            if parameter.requires_grad:
                parameter.register_hook(lambda grad, name=name: with_gradient.add(name) if grad.any() else None)

    monkeypatch.setattr(stage, "prepare", watched)
    train_stages([stage])
    meant = {name for name in before if name.startswith("trained.")} - {"trained.backbone.embed_tokens.weight"}
    assert type(stage.model).__name__ == {1: "ObjectEncoder", 2: "ObjDream", 3: "ActionExpert"}[number]
    assert with_gradient == meant
    assert {name for name, now in weights(stage).items() if not torch.equal(now, before[name])} == meant
    assert len(before) > len(meant) + 100


@torch.no_grad()
def test_losses_fall(run_copy):
    for number, terms in {1: ["mask", "geometry", "visibility"], 2: ["action", "current", "future"]}.items():
        stage = load_plugin("stages", str(number))(Run.open(run_copy, {f"stage{number}.batch_size": 16}), restart=True)
        trainer = Trainer(stage, Tally())
        before = trainer.losses(batches := trainer.draw(0))
        stage.model.load_state_dict(read_tensors(stage.run.artifact(number), "pt"))
        after = trainer.losses(batches)  # of the same samples and noise
        assert all(after[term] < before[term] for term in terms)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_an_interrupted_stage_resumes_to_the_same_weights(trained_run, run_copy, monkeypatch, number):
    kind = load_plugin("stages", str(number))
    draw = kind.draw

    def interrupted(stage, step, *rest):
        if step == 7:
            signal.raise_signal(signal.SIGTERM)
        return draw(stage, step, *rest)

    Run.open(run_copy).artifact(number).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(kind, "draw", interrupted)
        assert "saved at step 8" in refusal("train", "--stage", number, "--restart", "--run", run_copy)
    assert read_header(run_copy / f"checkpoints/stage{number}.safetensors").info["training"]["steps"] == 8
    objdream("train", "--stage", number, "--run", run_copy)
    resumed, alone = (Run.open(run).artifact(number) for run in (run_copy, trained_run))
    torch.testing.assert_close(read_tensors(resumed, "pt"), read_tensors(alone, "pt"), atol=0, rtol=0)


def test_a_finished_stage_is_never_replaced_unasked(run_copy):
    stored = {path: path.read_bytes() for path in [run_copy / "run.json", *run_copy.glob("*.safetensors")]}
    assert objdream("train", "--run", run_copy)["stage2"]["steps"] == 20
    assert "components.routing=True: add --restart" in refusal("train", "--run", run_copy, "--set=components.routing=0")
    assert "stage 1 was trained with encoder.window=4" in refusal(
        "train", "--stage=2", "--run", run_copy, "--set=encoder.window=3"
    )
    assert stored == {path: path.read_bytes() for path in stored}


def test_training_an_earlier_stage_again_makes_the_later_ones_stale(run_copy):
    objdream("train", "--stage", 1, "--steps", 21, "--run", run_copy)
    assert objdream("inspect", run_copy)["stage2"] == "stale"
    with pytest.raises(ObjDreamError, match=r"stale.*--stage 2"):
        Policy.load(run_copy)
    objdream("train", "--stage", 2, "--steps", 1, "--run", run_copy)
    with pytest.raises(ObjDreamError, match=r"stale.*--stage 3"):
        Policy.load(run_copy)


def test_a_non_finite_loss_never_reaches_a_file(run_copy):
    stored = (run_copy / "expert.safetensors").read_bytes()
    words = "train", "--stage", 3, "--restart", "--set", "stage3.learning_rate=1e30", "--run", run_copy
    assert "not finite" in refusal(*words)
    assert (run_copy / "expert.safetensors").read_bytes() == stored


def test_the_baseline_trains_for_a_given_time_with_no_encoder(annotated_run, tabletop, tmp_path):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    assert "stage 1 has not been trained" in refusal("train", "--stage", 2, "--run", run)
    result = objdream("train", "--hours", 1 / 3600, "--set", "components.object_interface=false", "--run", run)
    assert (
        list(result) == ["stage2", "stage3"]
        and result["stage2"]["seconds"] + result["stage2"]["setup_seconds"] >= 7 / 8
    )
    episode = open_dataset(tabletop)[0]
    images = {camera: episode.frames(camera)[0] for camera in episode.cameras}
    assert np.isfinite(Policy.load(run).start("an instruction that is new").act(images, episode.states[0])).all()


def test_training_all_stages_again_keeps_those_that_a_later_one_has_started_from(run_copy):
    result = objdream("train", "--steps", 22, "--run", run_copy)
    assert [stage["steps"] for stage in result.values()] == [20, 20, 22]


def test_a_later_stage_refuses_data_that_an_earlier_one_did_not_see(run_copy):
    words = "train", "--stage", 3, "--restart", "--run", run_copy
    assert "trained with other demonstrations" in refusal(*words, "--set", "data.state=action")
    assert "no annotation of its present observation.images.wrist" in refusal(*words, "--set", "data.camera=wrist")
    assert "fixed by training" in refusal("eval", "tabletop", "--run", run_copy, "--set", "policy.flow_steps=9")


def test_the_weights_that_did_best_on_held_out_actions_are_kept(trained_run, tmp_path, monkeypatch):
    def trained(name, errors, *lengths):
        run, remaining, seen = shutil.copytree(trained_run, tmp_path / name), iter(errors), {}

        def scripted(trainer, _):
            seen[trainer.tally.steps] = {key: each.clone() for key, each in trainer.stage.model.state_dict().items()}
            return next(remaining)

        monkeypatch.setattr(Trainer, "action_error", scripted)
        monkeypatch.setattr("objdream.core.nn.loop.STEPS_BETWEEN_VALIDATIONS", 2)
        words = "train", "--stage", 2, "--set=training.held_out=0.5", "--run", run
        for steps, *restart in lengths:
            result = objdream(*words, "--steps", steps, *restart)["stage2"]
        torch.testing.assert_close(read_tensors(run / "policy.safetensors", "pt"), seen[result["kept_step"]])
        return result["kept_step"], result["action_error"]

    assert trained("resumed", [0.5, 0.2, 0.3], (4, "--restart"), (6,)) == (4, 0.2)
    assert trained("restarted", [0.1, 0.4, 0.3], (2, "--restart"), (4, "--restart")) == (4, 0.3)


@pytest.mark.parametrize(("episodes", "held_out"), [(4, 0), (5, 1), (19, 1), (30, 3)])
def test_small_datasets_hold_episodes_out_too(trained_run, tmp_path, episodes, held_out):
    config = Run.open(trained_run, {"data.camera": "front"}).config
    run = annotate_boxes(in_memory(tmp_path, config, drawn_dataset(episodes, 4)))
    assert len(load_plugin("stages", "2")(run).held_out) == held_out
