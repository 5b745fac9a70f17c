import shutil
import signal

import numpy as np
import pytest
import torch

from drawn_runs import STAGES, annotate_boxes, drawn_dataset, in_memory
from objdream.core import ObjDreamError, open_dataset
from objdream.core.storage.artifacts import read_header, read_tensors
from objdream.core.storage.run import Run
from objdream.core.train.data import TrainingData
from objdream.core.train.loop import Trainer
from objdream.core.train.objective import Objective
from objdream.core.train.state import TrainState
from objdream.core.train.timing import TimeBudget
from objdream.vla import Policy
from tests.support import objdream, refusal


def weights(stage):
    """Everything that the stage holds, trained or not."""
    modules = {"trained": stage.model, "perception": stage.perception, "policy": getattr(stage, "policy", None)}
    modules["text"] = stage.perception.embedder._embed.model
    return dict(torch.nn.ModuleDict({name: each for name, each in modules.items() if each}).named_parameters())


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_stage_trains_all_of_its_weights_and_no_other(run_copy, monkeypatch, number):
    prepare = STAGES[number].prepare
    stages = []
    before = {}
    with_gradient = set()

    def watched(stage):
        prepare(stage)
        stages.append(stage)
        for name, parameter in weights(stage).items():
            before[name] = parameter.detach().clone()
            if parameter.requires_grad:
                parameter.register_hook(lambda grad, name=name: with_gradient.add(name) if grad.any() else None)

    monkeypatch.setattr(STAGES[number], "prepare", watched)
    objdream("train", "--stage", number, "--steps", 4, "--restart", "--run", run_copy)
    [stage] = stages
    meant = {name for name in before if name.startswith("trained.")} - {"trained.backbone.embed_tokens.weight"}
    assert type(stage.model).__name__ == {1: "ObjectEncoder", 2: "ObjDream", 3: "ActionExpert"}[number]
    assert with_gradient == meant
    assert {name for name, now in weights(stage).items() if not torch.equal(now, before[name])} == meant
    assert len(before) > len(meant) + 100


@torch.no_grad()
def test_losses_fall(run_copy):
    for number, terms in {1: ["mask", "geometry", "visibility"], 2: ["action", "current", "future"]}.items():
        stage = STAGES[number](Run.open(run_copy, {f"stage{number}.batch_size": 16}))
        trainer = Trainer(stage, TrainState())
        before = trainer.objective.losses(batches := trainer.objective.sample(0), 0)
        stage.model.load_state_dict(read_tensors(stage.run.artifact(number), "pt"))
        after = trainer.objective.losses(batches, 0)  # of the same samples and noise
        assert all(after[term] < before[term] for term in terms)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_an_interrupted_stage_resumes_to_the_same_weights(trained_run, run_copy, monkeypatch, number):
    kind = STAGES[number]
    draw = kind.sample

    def interrupted(stage, step, *rest):
        if step == 7:
            signal.raise_signal(signal.SIGTERM)
        return draw(stage, step, *rest)

    words = "train", "--stage", number, "--restart", "--run", run_copy
    with monkeypatch.context() as patch:
        patch.setattr(kind, "sample", interrupted)
        assert "saved at step 8" in refusal(*words)
    begun = read_header(Run.open(run_copy).latest.checkpoint(number)).info["training"]
    assert begun["steps"] == 8 and Run.open(run_copy).weights() == Run.open(trained_run).weights()
    assert objdream(*words)[f"stage{number}"]["begun"] == begun["begun"]
    resumed, alone = (Run.open(run).latest.artifact(number) for run in (run_copy, trained_run))
    torch.testing.assert_close(read_tensors(resumed, "pt"), read_tensors(alone, "pt"), atol=0, rtol=0)


def test_a_finished_stage_is_never_replaced_unasked(run_copy):
    stored = {path: path.read_bytes() for path in run_copy.glob("*.safetensors")}
    config = Run.open(run_copy).config
    assert objdream("train", "--run", run_copy)["stage2"]["steps"] == 20
    assert objdream("train", "--steps", 5, "--run", run_copy)["stage2"]["steps"] == 20
    assert "stage 1 is out of date, since encoder.window was 4" in refusal(
        "train", "--stage=2", "--run", run_copy, "--set=encoder.window=3"
    )
    assert stored == {path: path.read_bytes() for path in stored} and Run.open(run_copy).config == config


def test_weights_of_different_trainings_are_never_put_together(run_copy):
    objdream("train", "--stage", 1, "--steps", 21, "--run", run_copy)
    assert objdream("inspect", run_copy)["stage1"] == "20 steps"
    shutil.copy(Run.open(run_copy).latest.artifact(1), run_copy)
    assert objdream("inspect", run_copy)["stage2"] == "stale"
    with pytest.raises(ObjDreamError, match=r"stale.*--stage 2"):
        Policy.load(run_copy)


def test_a_non_finite_loss_never_reaches_a_file(run_copy):
    stored = (run_copy / "expert.safetensors").read_bytes()
    words = "train", "--stage", 3, "--restart", "--set", "stage3.learning_rate=1e30", "--run", run_copy
    assert "not finite" in refusal(*words)
    assert (run_copy / "expert.safetensors").read_bytes() == stored


def test_the_baseline_trains_for_a_given_time_with_no_encoder(annotated_run, tabletop, tmp_path, monkeypatch):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    assert "stage 1 has not been trained" in refusal("train", "--stage", 2, "--run", run)
    words = "train", "--set", "components.object_interface=false", "--run", run
    assert "too short" in refusal(*words, "--hours", 0.1 / 3600)
    monkeypatch.setattr(TimeBudget, "time_limit_s", lambda *_: 0.3)  # so that no clock decides whether the test passes
    result = objdream(*words, "--hours", 1)
    assert list(result) == ["stage2", "stage3"] and result["stage2"]["seconds"] >= 0.3
    assert sum(stage["estimated_seconds"] for stage in result.values()) == pytest.approx(3600, rel=0.05)
    episode = open_dataset(tabletop)[0]
    images = {camera: episode.frames(camera)[0] for camera in episode.cameras}
    assert np.isfinite(Policy.load(run).start("an instruction that is new").act(images, episode.states[0])).all()


def test_training_all_stages_again_keeps_an_encoder_that_the_policy_has_started_from(run_copy):
    result = objdream("train", "--steps", 22, "--run", run_copy)
    assert [stage["steps"] for stage in result.values()] == [20, 22, 22]
    assert Run.open(run_copy).config.stage1.steps == 20


def test_a_later_stage_refuses_data_that_an_earlier_one_did_not_see(run_copy):
    words = "train", "--stage", 3, "--restart", "--run", run_copy
    assert "stage 2 is out of date, since episode 0" in refusal(*words, "--set", "data.state=action")
    assert "no annotation of its present observation.images.wrist" in refusal(*words, "--set", "data.camera=wrist")
    assert "fixed by training" in refusal("eval", "tabletop", "--run", run_copy, "--set", "policy.flow_steps=9")


def test_the_weights_that_did_best_on_held_out_actions_are_kept(trained_run, tmp_path, monkeypatch):
    def trained(name, errors, *lengths):
        run = shutil.copytree(trained_run, tmp_path / name)
        remaining = iter(errors)
        seen = {}

        def scripted(objective, _):
            steps[0] += 2
            seen[steps[0]] = {key: tensor.clone() for key, tensor in objective.stage.model.state_dict().items()}
            return next(remaining)

        monkeypatch.setattr(Objective, "action_error", scripted)
        monkeypatch.setattr("objdream.core.train.validation.STEPS_BETWEEN_VALIDATIONS", 2)
        words = "train", "--stage", 2, "--set=training.held_out=0.5", "--run", run
        steps = [0]
        for length, *restart in lengths:
            steps[0] *= not restart
            result = objdream(*words, "--steps", length, *restart)["stage2"]
        torch.testing.assert_close(read_tensors(run / "policy.safetensors", "pt"), seen[result["kept_step"]])
        return result["kept_step"], result["action_error"]

    assert trained("resumed", [0.5, 0.2, 0.3], (4, "--restart"), (6,)) == (4, 0.2)
    assert trained("restarted", [0.1, 0.4, 0.3], (2, "--restart"), (4, "--restart")) == (4, 0.3)


@pytest.mark.parametrize(("episodes", "held_out"), [(4, 0), (5, 1), (19, 1), (30, 3)])
def test_small_datasets_hold_episodes_out_too(trained_run, tmp_path, episodes, held_out):
    config = Run.open(trained_run, {"data.camera": "front"}).config
    run = annotate_boxes(in_memory(tmp_path, config, drawn_dataset(episodes, 4)))
    assert len(TrainingData.load(run).record.held_out) == held_out
