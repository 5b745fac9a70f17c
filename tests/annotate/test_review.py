import json
import re
import shutil
import threading
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pytest
from playwright.sync_api import expect

from objdream.annotate.review import ReviewAction, Reviewer, ReviewServer
from objdream.core import load_annotations
from objdream.core.config.schema import AugmentConfig
from objdream.core.storage.run import Run
from objdream.core.train.augmentation import Augmentation
from objdream.encoder.targets import resized_masks, slot_targets
from objdream.encoder.training import EncoderStage
from tests.support import BLUE, RED, drawn_scene, iou, objdream, record_scenes, refusal

MARKUP = "move <img src=x onerror=alert(1)> it"
FRAMES, TRUTH = drawn_scene(8, [(RED, lambda t: (10 + 5 * t, 10)), (BLUE, lambda t: (90, 60))])


@pytest.fixture(scope="module")
def mistaken(tmp_path_factory):
    """In episode 1, both boxes are on the blue block."""
    folder = tmp_path_factory.mktemp("review")
    words = record_scenes(folder, [(FRAMES, TRUTH)] * 3, MARKUP)
    boxes = json.loads((folder / "boxes.json").read_text())
    boxes["episodes"]["1"][0]["box"] = boxes["episodes"]["1"][1]["box"]
    (folder / "boxes.json").write_text(json.dumps(boxes))
    assert objdream(*words, "--run", folder / "run")["tracks_flagged"] == 2
    return words, folder / "run"


@pytest.fixture
def served(mistaken, tmp_path):
    run = shutil.copytree(mistaken[1], tmp_path / "run")
    with ReviewServer(Run.open(run)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield run, server.url
        server.shutdown()


def trained_on(run, episode):
    """Returns for each of the episode's two tracks whether it counts in the losses."""
    annotation = load_annotations(run)[episode]
    frames = np.arange(8)
    draw = Augmentation.draw(AugmentConfig(), np.random.default_rng(0))
    masks = resized_masks(annotation, frames, 32, "cpu")
    return slot_targets(annotation, frames, masks, draw, Run.open(run).config.encoder, 8).labelled.any(0)[:2].tolist()


def test_a_person_corrects_accepts_and_excludes_in_a_browser(page, served, mistaken):
    run, url = served
    page.goto(url)
    expect(page.locator("#summary")).to_contain_text("2 of 6 are flagged")
    expect(page.locator("#title")).to_have_text("red block, episode 1: swapped")
    expect(page.locator("#instruction")).to_have_text(MARKUP)
    expect(page.locator("#position")).to_have_text(re.compile("frame [1-7]"))  # it plays
    page.locator("#frame").fill("2")
    expect(page.locator("#position")).to_have_text("frame 2")
    painted = page.evaluate("Array.from(overlay.getContext('2d').getImageData(0, 0, 128, 96).data)")
    assert np.array_equal(np.reshape(painted, (96, 128, 4))[..., 3] > 0, load_annotations(run)[1].masks[2].any(0))

    assert trained_on(run, 0) == [True, True] and trained_on(run, 1) == [False, False]
    page.get_by_role("button", name="Accept track").click()
    expect(page.locator("#summary")).to_contain_text("1 of 6")
    assert trained_on(run, 1) == [True, False]
    page.keyboard.press("a")
    expect(page.locator("#summary")).to_contain_text("2 of 6")

    page.locator("#frame").fill("0")
    expect(page.locator("#position")).to_have_text("frame 0")
    area = page.locator("#overlay").bounding_box()
    for (x, y), button in ((28, 28), page.mouse.down), ((10, 10), page.mouse.up):
        page.mouse.move(area["x"] + x * area["width"] / 128, area["y"] + y * area["height"] / 96)
        button()
    expect(page.locator("#message")).to_contain_text("Saved the box in frame 0")
    page.get_by_role("button", name="episode 2").first.click()
    page.get_by_role("button", name="Exclude episode").click()
    expect(page.locator("#title")).to_contain_text("episode excluded")

    # The drawn box outlasts the boxes file that it corrects.
    result = objdream(*mistaken[0], "--run", run)
    assert (result["frames_tracked"], result["tracks_flagged"]) == (8, 0)
    assert iou(load_annotations(run)[1].masks, TRUTH).min() > 0.85 and trained_on(run, 1) == [True, True]
    assert [each.index for each in EncoderStage(Run.open(run)).dataset] == [0, 1]


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("../tracks", b'{"action": "exclude", "episode": 0, "track": 0}', "Open the address"),
        ("../../run.json", None, "Open the address"),
        ("7.mp4", None, "Open the address"),
        ("tracks", b"[" * 5000, "over 4096 bytes"),
        ("tracks", b'{"action": "accept", "episode": 0, "track": 9}', "no track 9"),
        ("tracks", b'{"action": "draw", "episode": 0, "track": 0, "box": [0, 0, 900, 9]}', "within a frame"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(served, name, body, message):
    run, url = served
    with pytest.raises(HTTPError) as refused:
        urlopen(url.rsplit("/", 2)[0] + "/tracks" if name == "../tracks" else url + name, body)
    assert message in refused.value.read().decode() and not (run / "review.json").exists()


def test_without_a_detector_the_boxes_are_drawn(tmp_path):
    record_scenes(tmp_path, [(FRAMES, TRUTH)] * 2)
    words = "annotate", tmp_path / "data", "--preset=tiny", "--phrases=red block", "--run", tmp_path / "run"
    assert "add --draw" in refusal(*words, "--set", f"annotate.detector={tmp_path / 'absent'}")
    assert objdream(*words, "--draw")["tracks_without_a_box"] == 4
    Reviewer(Run.open(tmp_path / "run")).decide(ReviewAction(action="draw", episode=1, track=0, box=(10, 10, 28, 28)))
    assert objdream("annotate", "--run", tmp_path / "run")["frames_tracked"] == 8
    assert iou(load_annotations(tmp_path / "run")[1].masks[:, 0], TRUTH[:, 0]).min() > 0.8
