"""Training that is killed, spread over processes, short of memory or built on other weights."""

import json
import resource
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from drawn_runs import annotated_run as drawn_run
from objdream.core import ObjDreamError, open_dataset
from objdream.core.config.overrides import override, preset_config, read_overrides
from objdream.core.config.schema import Config
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.artifacts import Header, read_header, read_tensors
from objdream.core.storage.run import Run
from objdream.core.train import memory_planning
from objdream.core.train.checkpoint import load_checkpoint, save_checkpoint
from objdream.core.train.decisions import StageDecision
from objdream.core.train.journal import starting_weights
from objdream.core.train.loop import Trainer
from objdream.core.train.optimisers import make_optimisers
from objdream.core.train.state import TrainState
from objdream.vla import Policy
from objdream.vla.storage.loading import load_stage2
from objdream.vla.train.memory import joint_footprint
from objdream.vla.train.stages import JointStage
from random_models import ARCHITECTURES, random_spec
from tests.projects import forkserver
from tests.support import TORCHRUN, objdream, refusal

KINDS = ("encoder", "policy", "expert")


def weights(run, kind):
    return read_tensors(run / f"{kind}.safetensors", "pt")


def train_state(path):
    return read_header(path).info["training"]


def assert_alike(run, other, kinds=KINDS):
    """Up to rounding, which Adam turns into whole steps for the few weights whose gradient is nothing else."""
    for kind in kinds:
        ours, theirs = (
            torch.cat([each.flatten() for each in weights(folder, kind).values()]) for folder in (run, other)
        )
        assert ((ours - theirs).abs() > 1e-4).float().mean() < 1e-3, kind
        losses = (train_state(folder / f"{kind}.safetensors")["last_losses"] for folder in (run, other))
        assert next(losses) == pytest.approx(next(losses), rel=1e-3)


def first_actions(run, tabletop):
    episode = open_dataset(tabletop)[0]
    images = {camera: episode.frame(camera, 0) for camera in episode.cameras}
    return Policy.load(run, precision="float32").start(episode.instruction, seed=0).act(images, episode.states[0])


def test_killed_at_twenty_moments_it_ends_with_the_same_weights(annotated_run, trained_run, tmp_path):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    rng = np.random.default_rng(0)
    context = forkserver()
    words = ("train", "--steps", 20, "--run", run, "--set=training.checkpoint_s=0")
    in_a_save = 0

    def checkpoints(pattern):
        return list(Run(run, Config()).latest.results.glob(f"checkpoints/{pattern}"))

    def steps_done():
        with suppress(FileNotFoundError):
            return sum(train_state(each)["steps"] for each in checkpoints("stage*"))
        return 0

    def wait_for(condition):
        while not condition():
            assert process.is_alive(), "training ended before it could be killed"
            time.sleep(0.0005)

    for n, target in enumerate(np.linspace(1, 54, 20, dtype=int)):
        (process := context.Process(target=objdream, args=words)).start()
        if n % 4 == 0:  # while it loads or fills a cache
            time.sleep(rng.uniform(0, 0.5))
        else:
            wait_for(lambda: steps_done() >= target)  # noqa: B023
        if n % 4 == 1:
            wait_for(lambda: checkpoints(".stage*"))
        else:
            time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -9
        in_a_save += n % 4 == 1 and any(checkpoints(".stage*"))
    objdream(*words)
    assert in_a_save >= 2 and {each.name for each in run.rglob(".*")} <= {".lock", ".annotating", ".reviewing"}
    for kind in KINDS:
        torch.testing.assert_close(weights(run, kind), weights(trained_run, kind), atol=0, rtol=0)
    assert [json.loads(line)["step"] for line in (run / "logs/stage2.jsonl").read_text().splitlines()] == [20]


def test_a_full_disk_leaves_the_last_checkpoint_loadable(run_copy):
    path = run_copy / "checkpoints/stage2.safetensors"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    stored = path.read_bytes()
    words = ("train", "--stage", 2, "--steps", 22, "--run", run_copy)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(stored) // 2, limits[1]))  # a write fails halfway, as on a full disk
    try:
        assert "could not write" in refusal(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == stored and not list(path.parent.glob(".*"))
    assert objdream(*words)["stage2"]["steps"] == 22


@pytest.mark.parametrize(
    "settings",
    [["training.sharding=false", "stage2.micro_batch=2"], ["training.sharding=true", "stage2.checkpointing=true"]],
    ids=["DDP", "FSDP2"],
)
def test_two_processes_match_one_and_one_goes_on_from_them(annotated_run, run_copy, tabletop, tmp_path, settings):
    run = shutil.copytree(annotated_run, tmp_path / "two")
    words = ["objdream.core", "train", "--steps=20", f"--run={run}", "--json", *(f"--set={each}" for each in settings)]
    done = subprocess.run([*TORCHRUN, *words], capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["stage3"]["steps"] == 20, done.stderr
    assert f"{'FSDP2' if 'true' in settings[0] else 'DDP'} over 2 processes" in done.stderr
    assert_alike(run, run_copy)
    np.testing.assert_allclose(first_actions(run, tabletop), first_actions(run_copy, tabletop), atol=1e-3)
    for folder in run, run_copy:
        objdream("train", "--stage", 2, "--steps", 24, "--run", folder)
    assert_alike(run, run_copy, ["policy"])


def test_a_second_process_cannot_write_a_run(run_copy):
    with Run.open(run_copy).locked():
        assert "another process is writing" in refusal("train", "--steps", 21, "--run", run_copy)


def test_weights_that_the_last_update_ruined_are_not_saved(run_copy):
    stored = (run_copy / "checkpoints/stage3.safetensors").read_bytes()
    words = "train", "--stage", 3, "--steps", 21, "--set", "stage3.learning_rate=1e38", "--run", run_copy
    assert "not finite" in refusal(*words)
    assert (run_copy / "checkpoints/stage3.safetensors").read_bytes() == stored


def test_lora_trains_over_another_policy_and_merges_into_a_plain_one(annotated_run, trained_run, tabletop, tmp_path):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    words = "train", "--run", run, "--from", trained_run, "--set=stage2.lora_rank=2"
    objdream(*words, "--stage", 1, "--steps", 1)
    for steps in 2, 3:
        objdream(*words, "--stage", 2, "--steps", steps)
    before = weights(trained_run, "policy")
    after = weights(run, "policy")
    change = {name: after[name] - before[name] for name in before if name.startswith("backbone.")}
    assert before.keys() == after.keys() and not change["backbone.embed_tokens.weight"].any()
    for name in "backbone.layers.1.mlp.up_proj.weight", "backbone.layers.0.self_attn.q_proj.weight":
        assert torch.linalg.matrix_rank(change[name], rtol=1e-2) == 2
    assert not any("embed_tokens" in name for name in read_tensors(run / "checkpoints/stage2.safetensors"))

    resumed = StageDecision("resume", origin=starting_weights(Run.open(run), 2))
    trainer = Trainer(stage := JointStage(Run.open(run), decision=resumed), TrainState(steps=3))
    [batch] = trainer.objective.sample(0)
    (_, _, merged) = load_stage2(Run.open(run))
    torch.testing.assert_close(merged(*batch), stage.model(*batch), atol=1e-4, rtol=1e-4)
    assert np.isfinite(first_actions(run, tabletop)).all()


@pytest.fixture(scope="module")
def other_robot(trained_run, tmp_path_factory):
    """With 7 actions, 8 states and a horizon of 5, started from the tabletop's 4, 4 and 4."""
    settings = {
        "data.camera": "front",
        "policy.horizon": 5,
        "training": {"held_out": 0.25, "start_from": str(trained_run)},
    }
    run = drawn_run(tmp_path_factory.mktemp("other"), override(Run.open(trained_run).config, settings), 4)
    run.save()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        return run.folder, objdream(
            "train", "--steps", 2, "--run", run.folder, "--set=training.loggers=tensorboard,wandb"
        )


def test_a_new_robot_keeps_all_but_the_layers_of_its_own_sizes(other_robot, trained_run):
    run, _ = other_robot
    before = weights(trained_run, "policy") | {
        f"expert.{name}": each for name, each in weights(trained_run, "expert").items()
    }
    after = weights(run, "policy")
    assert after["expert.action_out.2.weight"].shape[0] == 7 and Policy.load(run).horizon == 5
    for name in "backbone.layers.0.mlp.up_proj.weight", "expert.blocks.0.out.weight", "tokens.injection.p_id.weight":
        torch.testing.assert_close(after[name], before[name], atol=5e-3, rtol=0)
    torch.testing.assert_close(weights(run, "encoder"), weights(trained_run, "encoder"), atol=1e-2, rtol=0)


def test_held_out_episodes_are_validated_on_and_never_trained_on(other_robot):
    run, result = other_robot
    assert all(stage["validation_losses"].keys() == stage["last_losses"].keys() for stage in result.values())
    (stage := JointStage(Run.open(run))).prepare()
    sampler = stage.sampler
    rng = np.random.default_rng(0)
    drawn = [set(sampler.episode_of[sampler.choose(300, rng, held_out).frame]) for held_out in (False, True)]
    assert drawn == [{0, 1, 3}, {2}]
    for number in 1, 2:
        tags = EventAccumulator(str(run / f"logs/stage{number}/objdream")).Reload().Tags()
        assert "validation/total" in tags["scalars"] and tags["images"] == ["predictions"]
    assert len(list(run.glob("logs/wandb/offline-run-*/files/media/images/*"))) == 2


def test_what_will_not_fit_is_refused_at_once_with_a_setting_that_would(annotated_run, tmp_path, monkeypatch):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    words = "train", "--steps", 1, "--run", run, "--set=stage2.batch_size=4096"
    monkeypatch.setattr(memory_planning, "device_memory", lambda _: 1.5e9)
    message = refusal(*words, "--set=stage2.micro_batch=4096", "--set=stage2.checkpointing=false")
    assert "stage 2 would not fit in this device's 2 GB: add --set stage2.micro_batch=" in message
    assert "over 3 tokens" in refusal(*words, "--set=vlm.instruction_tokens=3")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1e6))
    assert "are free: make room" in refusal(*words)
    assert not (run / "checkpoints").exists()


@pytest.mark.parametrize(
    ("gigabytes", "processes", "rank", "expected"),
    [
        (85, 8, 0, {"sharding": True, "optimiser_bits": 32}),
        (85, 1, 0, {"optimiser_bits": 8}),
        (25, 1, 0, None),
        (25, 1, 32, {"checkpointing": True, "optimiser_bits": 8}),
    ],
)
def test_the_paper_preset_finds_a_way_onto_each_machine(trained_run, monkeypatch, gigabytes, processes, rank, expected):
    stage = JointStage(Run.open(trained_run))
    paper = preset_config("paper")
    config = override(paper, {"vlm": {"architecture": ARCHITECTURES[paper.vlm.model], "model": stage.config.vlm.model}})
    footprint = joint_footprint(
        config, random_spec(config, 1280), stage.instructions, stage.dataset, torch.bfloat16, rank
    )
    stage.device = torch.device("cuda")
    stage.dtype = torch.bfloat16
    stage.distributed = DistributedContext(0, processes)
    stage.schedule = replace(stage.schedule, batch_size=16 * processes)
    stage.run = Run(trained_run, config)
    monkeypatch.setattr(memory_planning, "device_memory", lambda _: 0.92e9 * gigabytes)
    plan = memory_planning.fastest_plan(stage, footprint)
    assert plan is None if expected is None else expected.items() <= plan._asdict().items()


def test_the_length_follows_the_dataset_and_the_recipes_are_the_papers(trained_run):
    def steps(epochs):
        return JointStage(Run.open(trained_run, {"stage2": {"steps": None, "epochs": epochs}})).schedule.steps

    frames = sum(map(len, Run.open(trained_run).open_dataset()))
    assert [steps(1), steps(600), steps(1e6)] == [1200, 100 * frames, 12_000]
    for name, expected in {"libero": (8, 80_000, 128), "robotwin": (50, 150_000, 32)}.items():
        config = override(Config(), read_overrides(Path(name)))
        assert (config.policy.horizon, config.stage2.steps, config.stage2.batch_size) == expected
    with pytest.raises(ObjDreamError, match="cannot share"):
        JointStage(Run.open(trained_run), DistributedContext(0, 4))


def test_8_bit_state_resumes_exactly_and_converts_both_ways(tmp_path):
    def trained(bits, steps, path=None):
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 64)
        optimisers = make_optimisers([{"params": list(model.parameters()), "lr": 0.01}], bits)
        if path:
            load_checkpoint(path, model, optimisers)
        for step in steps:
            optimisers[0].zero_grad()
            model(torch.randn(8, 64, generator=torch.manual_seed(step))).square().mean().backward()
            optimisers[0].step()
        save_checkpoint(
            path := tmp_path / f"{bits} {steps} {path and path.name}",
            Header(kind="checkpoint", config=Config()),
            model,
            optimisers,
            DistributedContext(),
        )
        return model.weight, path

    with torch.compiler.set_stance("force_eager"):  # torchao would compile each shape
        whole = trained(8, range(6))[0]
        (_, eight) = trained(8, range(3))
        (_, full) = trained(32, range(3))
        assert eight.stat().st_size < 0.7 * full.stat().st_size and torch.equal(
            trained(8, range(3, 6), eight)[0], whole
        )
        for bits, path in (32, eight), (8, full):
            assert (trained(bits, range(3, 6), path)[0] - whole).abs().mean() < 1e-3
