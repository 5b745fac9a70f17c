import json
import os
import shutil
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from objdream.annotate.detector import Detector
from objdream.annotate.tracker import Tracker
from objdream.core import ObjDreamError, load_annotations, open_dataset
from objdream.core.config.overrides import override, preset_config
from objdream.core.models.parser import PhraseParser
from objdream.core.storage.artifacts import read_header
from objdream.core.storage.run import Run
from objdream.encoder.training import EncoderStage
from tests.support import (
    BLUE,
    FAST,
    RED,
    TORCHRUN,
    drawn_scene,
    objdream,
    record_scenes,
    refusal,
    write_lerobot,
    write_video,
)

NO_SEARCH = "--set=annotate.by_example=false"


def test_one_episode_is_tracked_and_the_others_get_their_first_frame(tabletop, annotated_run):
    annotations = load_annotations(annotated_run)
    boxes = json.loads((tabletop / "boxes.json").read_text())["episodes"]
    for episode in open_dataset(tabletop):
        objects = annotations[episode.index]
        given = boxes[str(episode.index)]
        assert objects.phrases == [each["phrase"] for each in given]
        assert objects.masks.shape == (len(episode), 3, 128, 128)
        assert objects.labelled.all(1).sum() == (len(episode) if episode.index == 0 else 1)
        np.testing.assert_allclose(objects.boxes[0], [each["box"] for each in given], atol=3)


def test_only_what_changed_is_done_again(tabletop, annotated_run, tmp_path):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    assert objdream("annotate", "--run", run)["frames_tracked"] == 0
    # Boxes that a user gave are never replaced by detected ones.
    assert objdream("annotate", "--run", run, "--set", "annotate.detector=/absent")["frames_tracked"] == 0
    boxes = json.loads((tabletop / "boxes.json").read_text())
    boxes["episodes"]["1"][0]["box"][0] -= 1
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    assert objdream("annotate", "--boxes", tmp_path / "boxes.json", "--run", run)["frames_tracked"] == 1


def test_a_deleted_episode_leaves_the_run(tmp_path):
    dataset = write_lerobot(tmp_path / "data", "v2.1", {0: 2, 2: 2})
    run = tmp_path / "run"
    (boxes := tmp_path / "boxes.json").write_text('{"episodes": {"0": [{"phrase": "cup", "box": [1, 1, 30, 30]}]}}')
    objdream("annotate", dataset, "--boxes", boxes, "--preset=tiny", "--run", run, *FAST, NO_SEARCH)
    assert load_annotations(run)[2].phrases == ["cup"] and not load_annotations(run)[2].labelled.any()
    (dataset / "data/chunk-000/episode_000002.parquet").unlink()
    assert objdream("annotate", "--run", run)["frames_tracked"] == 0
    assert list(load_annotations(run)) == [0]


def test_a_users_boxes_never_pass_to_another_recording_and_outlast_a_broken_file(tmp_path):
    dataset = write_lerobot(tmp_path / "data", "v3.0", {0: 2, 2: 3})
    run = tmp_path / "run"
    rows = pq.read_table(first := dataset / "data/chunk-000/file-000.parquet")
    pq.write_table(rows[:2], first)
    pq.write_table(rows[2:], second := first.with_name("file-001.parquet"))
    boxes = {index: [{"phrase": f"cup {index}", "box": [1, 1, 30, 30]}] for index in (0, 2)}
    (tmp_path / "boxes.json").write_text(json.dumps({"episodes": boxes}))
    objdream("annotate", dataset, "--boxes", tmp_path / "boxes.json", "--preset=tiny", "--run", run, *FAST)
    for content in b"broken", second.read_bytes():
        second.write_bytes(content)
        objdream("annotate", "--run", run)
    assert load_annotations(run)[2].phrases == ["cup 2"]
    shutil.rmtree(dataset)
    write_lerobot(dataset, "v3.0", {0: 3})
    assert "instruction of episode 0 has changed" in refusal("annotate", "--run", run)


def test_an_unreadable_episode_or_blank_instruction_does_not_cost_the_others(tmp_path):
    dataset = write_lerobot(tmp_path / "data", "v2.1", {0: 4, 1: 4, 2: 4, 4: 4, 6: 4})
    run = tmp_path / "run"
    (dataset / "meta/tasks.jsonl").write_text(
        '{"task_index": 0, "task": "lift the cup"}\n{"task_index": 1, "task": " "}'
    )
    (video := dataset / "videos/chunk-000/observation.images.top/episode_000002.mp4").write_bytes(b"no video")
    (dataset / "data/chunk-000/episode_000004.parquet").write_bytes(b"no table")
    boxes = {index: [{"phrase": "cup", "box": [8, 32, 40, 48]}] for index in (0, 1, 2, 4, 6)}
    (tmp_path / "boxes.json").write_text(json.dumps({"episodes": boxes}))
    result = objdream("annotate", dataset, "--boxes", tmp_path / "boxes.json", "--preset=tiny", "--run", run, *FAST)
    left_out = " ".join(result["episodes_left_out"])
    assert all(each in left_out for each in ("1 has a blank instruction", "000002.mp4", "000004.parquet"))
    assert list(load_annotations(run)) == [0, 6]
    assert [each.index for each in EncoderStage(Run.open(run)).dataset] == [0, 6]
    write_video(video, range(4))
    objdream("annotate", "--run", run, "--set", "data.instruction=push the cup")
    assert [index for index, each in load_annotations(run).items() if each.labelled.any()] == [0, 1, 2, 6]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Returns a command that annotates four short episodes, and the results that it stores if not interrupted."""
    folder = tmp_path_factory.mktemp("scenes")
    drawn = [
        drawn_scene(5 + n, [(RED, lambda t, n=n: (10 + 4 * t, 10 + 5 * n)), (BLUE, lambda t: (90, 60))])
        for n in range(4)
    ]
    words = record_scenes(folder, drawn)
    command = ["-m", "objdream.core", *map(str, words), "--json"]
    subprocess.run([sys.executable, *command, "--run", folder / "run"], check=True, env=ONE_THREAD)
    return command, stored(folder / "run")


ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}  # as under torchrun


def stored(run):
    hashes = {index: read_header(path).hash for index, path in load_annotations(run).paths.items()}
    # The relative path to the boxes file depends on where the run folder is.
    prompts = json.loads((run / "prompts.json").read_text()) | {"file": None}
    return hashes, (run / "quality.json").read_text(), prompts


def test_killed_it_resumes_to_the_same_result(scenes, tmp_path):
    command, expected = scenes
    with subprocess.Popen([sys.executable, *command, "--run", tmp_path], env=ONE_THREAD) as process:
        while process.poll() is None and not list(tmp_path.glob("annotations/episode*")):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert "was interrupted" in refusal("train", "--run", tmp_path)
    done = subprocess.run([sys.executable, *command, "--run", tmp_path], stdout=subprocess.PIPE, env=ONE_THREAD)
    assert 0 < json.loads(done.stdout)["frames_tracked"] < 26
    assert stored(tmp_path) == expected


def test_two_processes_under_torchrun_give_the_result_of_one(scenes, tmp_path):
    command, expected = scenes
    done = subprocess.run(
        [*TORCHRUN, *command[1:], "--run", tmp_path], stdout=subprocess.PIPE, env=ONE_THREAD, check=True
    )
    assert json.loads(done.stdout)["frames_tracked"] == 26
    assert stored(tmp_path) == expected


def test_annotation_without_boxes_parses_detects_and_tracks(tabletop, detector, tmp_path, monkeypatch):
    alive = weakref.WeakSet()
    loaded = []
    for kind in (PhraseParser, Detector, Tracker):

        def watched(model, config, load=kind.__init__):
            loaded.append((type(model), len(alive)))
            alive.add(model)
            load(model, config)

        monkeypatch.setattr(kind, "__init__", watched)
    settings = [*FAST, f"--set=annotate.detector={detector}", "--set=annotate.detector_threshold=0"]
    settings += ["--set=precision=auto", NO_SEARCH]
    objdream("annotate", tabletop, "--preset", "tiny", "--run", tmp_path, *settings, "--set=annotate.tracker_size=128")
    for episode, objects in zip(open_dataset(tabletop), load_annotations(tmp_path).values(), strict=True):
        target, destination, *grippers = objects.phrases
        assert episode.instruction == f"put the {target} on the {destination}"
        assert grippers and all("robot gripper" in each for each in grippers)
        assert objects.labelled[0].all()
    assert loaded == [(PhraseParser, 0), (Detector, 0), (Tracker, 0)]
    (tmp_path / "prompts.json").unlink()  # as if it had been killed before that was written
    assert objdream("annotate", "--run", tmp_path)["frames_tracked"] == 0 and len(loaded) == 3


def test_an_instruction_that_cannot_be_parsed_costs_only_its_own_objects(detector, tmp_path, monkeypatch):
    from objdream.core.models.parser import read_reply

    replies = {"lift the cup": '["cup"]', "push the box": "Sure! I can help."}
    monkeypatch.setattr(PhraseParser, "__init__", lambda *_: None)
    monkeypatch.setattr(PhraseParser, "__call__", lambda _, asked, frame: read_reply(replies[asked], asked))
    words = ["annotate", write_lerobot(tmp_path / "data", "v2.1", {0: 2, 1: 2}), "--preset=tiny", *FAST, NO_SEARCH]
    words += [f"--set=annotate.detector={detector}", "--set=annotate.detector_threshold=0"]
    objdream(*words, "--run", tmp_path / "run")
    annotations = load_annotations(tmp_path / "run").values()
    texts = [[phrase.text for phrase in annotation.objects if phrase.role == "object"] for annotation in annotations]
    assert texts == [["cup"], []]
    replies["lift the cup"] = "{}"
    assert "is no list" in refusal(*words, "--run", tmp_path / "other")


def test_given_phrases_replace_the_parser_and_a_missing_detector_is_an_error(tabletop, detector, tmp_path):
    words = ["annotate", tabletop, "--preset=tiny", "--run", tmp_path, "--phrases", "Cube, plate", *FAST, NO_SEARCH]
    words += [f"--set=annotate.detector={detector}", "--set=annotate.parser=/absent", "--set=annotate.tracker_size=64"]
    assert {"cube", "plate"} < set(objdream(*words, "--set=annotate.detector_threshold=0")["phrases"])
    assert "cube" in objdream("annotate", "--run", tmp_path, "--set=annotate.detector_threshold=1e-9")["phrases"]
    assert "could not get model /absent" in refusal(*words, "--set=annotate.detector=/absent")


def test_the_papers_parser_class_loads_and_its_nonsense_is_refused(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    characters = Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    characters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    characters.decoder = decoders.ByteLevel()
    characters.add_special_tokens(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    template = (
        "{% for message in messages %}{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
        "{% endfor %}{% endfor %}"
    )
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        transformers.PreTrainedTokenizerFast(tokenizer_object=characters),
        transformers.Qwen3VLVideoProcessor(),
        template,
    ).save_pretrained(tmp_path)
    config = override(
        preset_config("tiny"), {"annotate.parser": str(tmp_path), "vlm.architecture.text_config.vocab_size": 260}
    )
    torch.manual_seed(0)
    architecture = transformers.AutoConfig.for_model(**config.vlm.architecture | {"image_token_id": 256})
    transformers.Qwen3VLForConditionalGeneration(architecture).save_pretrained(tmp_path)
    with pytest.raises(ObjDreamError, match=r"reply to 'lift the +cup' is no list"):
        PhraseParser(config)("lift the <|image_pad|> cup", np.zeros((64, 64, 3), np.uint8))


def test_only_so_many_untracked_episodes_get_a_mask(tmp_path):
    words = record_scenes(tmp_path, [drawn_scene(3, [(RED, lambda t: (10, 10)), (BLUE, lambda t: (90, 60))])] * 5)
    objdream(*words, "--set", "annotate={tracked_episodes: 1, masked_episodes: 2}", "--run", tmp_path / "run")
    annotations = load_annotations(tmp_path / "run").values()
    assert [int(each.labelled.all(1).sum()) for each in annotations] == [3, 1, 0, 0, 1]
    assert all(each.phrases == ["red block", "blue block"] for each in annotations)
