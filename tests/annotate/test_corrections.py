"""Object ids, and how review's corrections and the boxes found by example combine with the given boxes."""

import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from objdream.annotate.corrections import corrected, with_drawn_boxes
from objdream.annotate.found_boxes import find_missing_boxes
from objdream.annotate.identity import identify
from objdream.annotate.plans import make_plans, select_episodes
from objdream.annotate.prompts import MaskedEpisodes, Prompt
from objdream.annotate.review.decisions import Decision, Decisions
from objdream.annotate.review.snapshot import Snapshot
from objdream.core import load_annotations
from objdream.core.config.overrides import override
from objdream.core.config.schema import Config
from objdream.core.storage.annotation_status import AnnotationStatus, Quality, Review, TrackQuality
from objdream.core.storage.review import Corrections, ObjectEdit, PlacedBox
from objdream.core.storage.run import Run
from tests.support import objdream


def square(x):
    return x, 0, x + 10, 10


@given(st.lists(st.sampled_from(["cup", "cup", "bowl", "lid"]), min_size=1, max_size=5), st.data())
def test_an_object_keeps_its_id_when_a_boxes_file_is_edited(phrases, data):
    before = [Prompt(phrase=phrase, box=square(20 * n)) for n, phrase in enumerate(phrases)]
    earlier = identify({0: before})
    ids = {prompt.box: prompt.object_id for prompt in earlier[0]}
    kept = data.draw(st.lists(st.sampled_from(before), unique=True))
    renamed = data.draw(st.sampled_from(phrases))
    after = [Prompt(phrase="mug", box=prompt.box) if prompt.phrase == renamed else prompt for prompt in kept]
    fork, *others = identify({0: [Prompt(phrase="fork", box=square(200)), *after]}, earlier)[0]
    assert len(set(ids.values())) == len(phrases) and fork.object_id not in ids.values()
    assert [prompt.object_id for prompt in others] == [ids[prompt.box] for prompt in after]


def test_a_name_given_in_review_means_the_same_object_in_a_later_command():
    earlier = identify({0: [Prompt(phrase="cup", box=None)]})
    edits = [ObjectEdit(change="rename", object_id=earlier[0][0].object_id, phrase="mug")]
    now = identify({0: [Prompt(phrase="mug", box=None)], 1: [Prompt(phrase="cup", box=None)]}, earlier, edits)
    for [prompt] in corrected(now, Review(edits=edits)).values():
        assert (prompt.phrase, prompt.object_id) == ("mug", edits[0].object_id)


def test_a_found_box_yields_to_the_user_and_moves_only_for_a_reason(tmp_path):
    blank = Prompt(phrase="cup", box=None, object_id="cup")
    own = blank.model_copy(update={"box": square(50), "origin": "file"})
    old = blank.model_copy(update={"box": square(0), "origin": "example"})
    moves = {1: 0.5, 2: 30, 3: 30, 4: 30, 5: 30, 6: 30}

    def search(prompts, exemplars):
        assert {index: [box.frame for box in boxes] for index, boxes in exemplars.items()} == {0: [0], 5: [0], 6: [7]}
        return {index: [old.model_copy(update={"box": square(moves.get(index, 0)), "doubt": 0.2})] for index in prompts}

    def placed(episode, frame, x):
        return PlacedBox(episode=episode, object_id="cup", frame=frame, box=square(x))

    track = TrackQuality(phrase="cup", object_id="cup", key="seen", score=0, reasons=[], frame=0)
    Quality(episodes={3: [track]}).save(tmp_path)
    Review(accepted=["seen"], discarded=[placed(4, 0, 31)], boxes=[placed(5, 0, 9), placed(6, 7, 9)]).save(tmp_path)
    prompts = {0: [own]} | {index: [blank] for index in moves}
    found = find_missing_boxes(search, prompts, {1: [old], 2: [old], 3: [old]}, AnnotationStatus(tmp_path))
    results = {index: (prompt.box[0], prompt.doubt) for index, [prompt] in found.items()}
    assert results == {1: (0, 0.2), 2: (30, 0.2), 3: (0, 1), 6: (30, 0.2)}
    # A box drawn later corrects a track from there on, and wholly replaces a doubtful box.
    assert [[link.frame for link in with_drawn_boxes(found[n][0], [placed(n, 7, 9)])] for n in (6, 3)] == [[0, 7], [7]]


def test_a_budget_of_frames_goes_to_the_users_episodes_and_found_grippers_go_from_the_left():
    class Episode(SimpleNamespace):
        __hash__ = object.__hash__

        def __len__(self):
            return 10

    def hands(origin):
        return [Prompt(phrase="hand", role="robot", box=square(x), object_id=str(x), origin=origin) for x in (50, 0)]

    dataset = [Episode(index=index, instruction="wave") for index in range(5)]
    prompts = {index: hands("file" if index == 3 else "example") for index in range(5)}
    corrections = Corrections(Review())
    config = override(Config(), {"annotate.tracked_frames": 22})
    selection = select_episodes(dataset, prompts, corrections, config, MaskedEpisodes())
    plans = list(make_plans(dataset, prompts, corrections, selection).values())
    assert [plan.length for plan in plans] == [10, 1, 1, 10, 1]
    assert [chain[0].object_id for chain in plans[0].prompts] == ["0", "50"]


def test_renaming_and_reordering_keep_masks_and_acceptance_and_track_nothing(annotated_run, tmp_path):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    before = load_annotations(run)[0]
    quality = Quality.load(run)
    first = {"episode": 0, "object_id": quality.episodes[0][0].object_id}
    decisions = Decisions(Run.open(run))
    decisions.decide(Decision(action="accept", masks=quality.masks[0], **first))
    decisions.decide(Decision(action="rename", phrase="unmentioned thing", **first))
    decisions.decide(Decision(action="add", phrase="fork", episode=0))
    assert objdream("annotate", "--run", run)["frames_tracked"] == 0
    after = load_annotations(run)[0]
    assert after.phrases == [before.phrases[1], "unmentioned thing", "fork", before.phrases[2]]
    assert np.array_equal(after.masks[:, [1, 0, 3]], before.masks) and not after.labelled[:, 2].any()
    assert np.array_equal(after.geometry[:, [1, 0, 3]], before.geometry)
    assert Review.load(run).accepted == [Quality.load(run).episodes[0][1].key]


def test_a_doubtful_box_flags_its_track_and_doubt_ranks_the_unchecked_tracks(annotated_run, tmp_path):
    run = shutil.copytree(annotated_run, tmp_path / "run")
    prompts = json.loads((run / "prompts.json").read_text()) | {"file": None}
    for (episode, track), doubt in {(1, 0): 0.2, (2, 0): 0.4, (2, 1): 0.9}.items():
        prompts["episodes"][str(episode)][track] |= {"origin": "detector", "doubt": doubt}
    (run / "prompts.json").write_text(json.dumps(prompts))
    assert objdream("annotate", "--run", run, "--set=annotate.by_example=false")["frames_tracked"] == 0
    rows = Snapshot(run).listing["tracks"][:3]
    assert [(row["doubt"], row["state"]) for row in rows] == [(0.9, "flagged"), (0.4, "unchecked"), (0.2, "unchecked")]
    assert rows[0]["reasons"][0] == "doubtful box" and load_annotations(run)[2].trusted[0].tolist() == [1, 0, 1]
    accept = Decision(action="accept", episode=2, object_id=rows[0]["id"], masks=Quality.load(run).masks[2])
    Decisions(Run.open(run)).decide(accept)
    assert load_annotations(run)[2].trusted[0].all()


def test_the_decisions_of_an_older_format_stay_with_their_objects(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "stored/v5.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    run = Path("run")
    key = Quality.load(run).episodes[0][0].key
    drawn = {"episode": 1, "track": 0, "phrase": "red block", "frame": 2, "box": [16, 32, 32, 48]}
    (run / "review.json").write_text(json.dumps({"format_version": 5, "accepted": [key], "boxes": [drawn]}))

    def listed():
        tracks = [track for track in Snapshot(run).listing["tracks"] if track["phrase"] == "red block"]
        tracks.sort(key=lambda track: track["episode"])
        return [(track["state"], [(box["origin"], box["applied"]) for box in track["boxes"]]) for track in tracks]

    assert listed() == [("accepted", [("file", True)]), ("unchecked", [("file", True), ("drawn", False)])]
    assert objdream("annotate")["frames_tracked"] == 5  # Only the episode with the drawn box.
    assert listed()[1][1] == [("file", True), ("drawn", True)] and listed()[0][0] == "accepted"
    assert "track" not in json.loads((run / "review.json").read_text())["boxes"][0]


def test_older_boxes_of_two_objects_with_one_phrase_stay_apart(tmp_path):
    tracks = [{"phrase": phrase, "key": "", "score": 1, "reasons": [], "frame": 0} for phrase in ("cup", "lid", "cup")]
    boxes = [{"episode": 0, "track": n, "phrase": "cup", "frame": 0, "box": square(0)} for n in (2, 0)]
    (tmp_path / "quality.json").write_text(json.dumps({"format_version": 5, "episodes": {0: tracks}}))
    (tmp_path / "review.json").write_text(json.dumps({"format_version": 5, "boxes": boxes}))
    ids = [track.object_id for track in Quality.load(tmp_path).episodes[0]]
    assert [box.object_id for box in Review.load(tmp_path).boxes] == [ids[2], ids[0]]
    prompts = identify({0: [Prompt(phrase=track["phrase"], box=None) for track in tracks]})
    assert [prompt.object_id for prompt in prompts[0]] == ids
