"""The review page, in a real browser."""

import json
import re
import shutil
import threading
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

from objdream.annotate.activity import publishing_progress
from objdream.annotate.reasons import REASONS
from objdream.annotate.review.server import ReviewServer
from objdream.core import load_annotations
from objdream.core.config.schema import AugmentConfig
from objdream.core.storage.annotation_status import Quality, Review
from objdream.core.storage.run import Run
from objdream.core.train.augmentation import Augmentation
from objdream.core.utils.progress import progress
from objdream.encoder.targets import resized_masks, slot_targets
from objdream.encoder.training import EncoderStage
from tests.support import BLUE, RED, drawn_scene, iou, objdream, record_scenes, refusal

MARKUP = "move <img src=x onerror=alert(1)> it"
LENGTH = 5
FRAMES, TRUTH = drawn_scene(LENGTH, [(RED, lambda t: (10 + 5 * t, 10)), (BLUE, lambda t: (90, 60))])
BLUE_BOX = (90, 60, 108, 78)

expect.set_options(timeout=60_000)


def red_box(frame):
    return 10 + 5 * frame, 10, 28 + 5 * frame, 28


@pytest.fixture(scope="module")
def mistaken(tmp_path_factory):
    """Two episodes. In episode 1, both boxes are on the blue block."""
    folder = tmp_path_factory.mktemp("review")
    words = record_scenes(folder, [(FRAMES, TRUTH)] * 2, MARKUP)
    boxes = json.loads((folder / "boxes.json").read_text())
    boxes["episodes"]["1"][0]["box"] = boxes["episodes"]["1"][1]["box"]
    for prompts in boxes["episodes"].values():
        prompts.append({"phrase": "robot gripper", "role": "robot", "box": None})
    (folder / "boxes.json").write_text(json.dumps(boxes))
    assert objdream(*words, "--run", folder / "run")["tracks_flagged"] == 4  # The gripper has no box in either.
    return folder


@pytest.fixture
def run(mistaken, tmp_path):
    return shutil.copytree(mistaken, tmp_path / "project") / "run"


@pytest.fixture
def serve():
    """Returns a function that serves a run's page, and returns its URL."""
    with ExitStack() as stack:

        def start(run):
            server = stack.enter_context(ReviewServer(Run.open(run)))
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            stack.callback(server.shutdown)
            return server.url

        yield start


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def choose(page, phrase, episode):
    press(page, f"{phrase} episode {episode}:")
    expect(page.locator("#title")).to_contain_text(f"{phrase}, episode {episode}:")
    expect(page.locator("#position")).to_contain_text("frame")


def seek(page, frame):
    page.locator("#frame").fill(str(frame))
    expect(page.locator("#position")).to_have_text(re.compile(rf"frame {frame}\b"))


def drag(page, box):
    area = page.locator("#overlay").bounding_box()
    for (x, y), button in (box[2:], page.mouse.down), (box[:2], page.mouse.up):
        page.mouse.move(area["x"] + x * area["width"] / 128, area["y"] + y * area["height"] / 96)
        button()


def draw(page, frame, box):
    seek(page, frame)
    drag(page, box)
    expect(page.locator("#boxes")).to_contain_text(f"Frame {frame}: drawn")


def expect_boxes(page, *texts):
    expect(page.locator("#boxes button:first-child")).to_have_text(list(texts))


def expect_objects(page, *phrases):
    expect(page.locator("#legend span")).to_have_text(list(phrases))


def edit_object(page, verb, name=None, scope="In all episodes"):
    press(page, f"{verb}…")
    if name:
        page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label(scope).check()
    page.locator("#object-save").click()


def freeze(page, url):
    """Keeps a tab from hearing of changes, as if it were between two polls."""
    state = page.request.get(f"{url}state").json()
    page.route("**/state", lambda route: route.fulfill(json=state))


def painted(page):
    """Returns which pixels of the frame the overlay has painted on, as bool [96, 128]."""
    picture = Image.open(urlopen(page.evaluate("overlay.toDataURL()")))
    return np.asarray(picture.getchannel("A").resize((128, 96), Image.Resampling.BOX)) > 0


def trained_on(run, episode):
    """Returns for each of the episode's first two tracks whether it counts in the losses."""
    annotation = load_annotations(run)[episode]
    frames = np.arange(LENGTH)
    draw = Augmentation.draw(AugmentConfig(), np.random.default_rng(0))
    masks = resized_masks(annotation, frames, 32, "cpu")
    return slot_targets(annotation, frames, masks, draw, Run.open(run).config.encoder, 8).labelled.any(0)[:2].tolist()


def test_a_person_sees_what_is_wrong_and_keeps_their_place(page, serve, run):
    page.goto(serve(run))
    expect(page.locator("#run")).to_have_text(str(run))
    expect(page.locator("#command")).to_have_text(f"objdream annotate --run {run}")
    expect(page.locator("#summary")).to_have_text("6 tracks: 2 flagged, 2 without a box.")
    expect(page.locator("#instruction")).to_have_text(MARKUP)
    page.keyboard.press("a")
    expect(page.locator("#message")).to_have_text("This track has no masks to accept.")

    choose(page, "red block", 1)
    expect(page.locator("#title")).to_have_text("red block, episode 1: swapped at frame 0")
    expect(page.locator("#reasons dd")).to_have_text(REASONS["swapped"])
    expect_objects(page, "red block", "blue block", "robot gripper")
    assert trained_on(run, 0) == [True, True] and trained_on(run, 1) == [False, False]
    page.locator("#accept").dblclick()
    expect(page.locator("#title")).to_contain_text("accepted")
    page.locator("#exclude").dblclick()
    expect(page.locator("#title")).to_contain_text("excluded")
    expect(page.locator("#exclude")).to_be_focused()
    assert trained_on(run, 1) == [True, False] and [each.index for each in EncoderStage(Run.open(run)).dataset] == [0]

    choose(page, "red block", 0)
    expect(page.locator('#tracks [aria-current="true"]')).to_be_focused()
    seek(page, 2)
    page.locator("#filter-state").select_option("good")
    page.reload()
    expect(page.locator("#title")).to_have_text("red block, episode 0: looks good")
    expect(page.locator("#position")).to_have_text("frame 2")
    expect(page.locator("#tracks li")).to_have_count(2)
    masks = load_annotations(run)[0].masks[2]
    rim = masks[0] & ~ndimage.binary_erosion(masks[0])
    assert painted(page)[rim].mean() > 0.9 and not painted(page)[ndimage.binary_erosion(masks[0], iterations=2)].any()
    page.keyboard.press("m")
    assert painted(page)[masks.any(0)].all()

    page.locator("#filter-state").select_option("")
    page.keyboard.press("g")
    expect(page.locator("#grid span")).to_have_text(["Episode 1", "Episode 0"])
    for picture in page.locator("#grid img").all():
        expect(picture).to_have_js_property("naturalWidth", 320)
    press(page, "Episode 1 excluded")
    for state in "accepted", "swapped":  # What was done before the reload can still be undone.
        page.keyboard.press("z")
        expect(page.locator("#title")).to_contain_text(state)
    assert trained_on(run, 1) == [False, False]


def open_in_two_tabs(page, url, phrase, episode):
    """Shows one track in `page` and in a new tab, and returns the new tab."""
    other = page.context.browser.new_page()
    for tab in other, page:
        tab.goto(url)
        choose(tab, phrase, episode)
    return other


def test_boxes_are_drawn_and_removed_one_by_one_in_two_tabs(page, serve, run):
    url = serve(run)
    other = open_in_two_tabs(page, url, "red block", 0)
    draw(page, 3, red_box(3))
    draw(page, 1, red_box(1))
    drag(page, (50, 50, 51, 51))
    expect(page.locator("#message")).to_contain_text("Nothing was drawn")
    given = "Frame 0: from the boxes file, applied"
    expect_boxes(other, given, "Frame 1: drawn, pending", "Frame 3: drawn, pending")
    assert trained_on(run, 0) == [False, True]

    # The other tab draws without having heard of the latest box, which it must not replace.
    freeze(other, url)
    draw(page, 2, red_box(2))
    seek(other, 2)
    drag(other, BLUE_BOX)
    expect(other.locator("#message")).to_contain_text("Another tab has drawn")
    other.unroute("**/state")
    press(other, "Remove the box in frame 3")
    expect_boxes(page, given, "Frame 1: drawn, pending", "Frame 2: drawn, pending")
    page.keyboard.press("z")  # A tab undoes its own decision, and not the other's.
    expect_boxes(other, given, "Frame 1: drawn, pending")
    assert [(box.frame, box.box) for box in Review.load(run).boxes] == [(1, red_box(1))]

    expect(page.locator("#video")).to_be_visible()
    press(page, "Play")
    expect(page.locator("#play")).to_have_text("Pause")
    page.locator("#overlay").hover()
    page.mouse.down()
    page.keyboard.press("Space")
    assert page.evaluate("video.paused")


def test_masks_that_nobody_saw_are_not_accepted(page, serve, run):
    url = serve(run)
    asleep = open_in_two_tabs(page, url, "red block", 1)
    freeze(asleep, url)
    with Run.open(run).locked(), publishing_progress(run), progress("Tracking masks", 10):
        expect(page.locator("#activity")).to_contain_text(
            "Another command is annotating this run. Tracking masks: 0 of"
        )
        page.keyboard.press("t")
        expect(page.locator("#message")).to_contain_text("being annotated already")

    boxes = json.loads((run.parent / "boxes.json").read_text())
    boxes["episodes"]["1"][0]["box"] = red_box(0)
    (run.parent / "boxes.json").write_text(json.dumps(boxes))
    objdream("annotate", "--run", run)
    asleep.keyboard.press("a")
    expect(asleep.locator("#message")).to_contain_text("has been tracked again")
    expect(page.locator("#title")).to_contain_text("looks good")
    page.keyboard.press("a")
    expect(page.locator("#renewed")).to_be_visible()
    assert not Review.load(run).accepted
    page.keyboard.press("ArrowRight")
    expect(page.locator("#renewed")).to_be_hidden()
    page.keyboard.press("a")
    expect(page.locator("#title")).to_contain_text("accepted")
    assert Review.load(run).accepted == [Quality.load(run).episodes[1][0].key]


def test_one_box_annotates_the_dataset_and_stays_with_its_object(page, serve, mistaken, tmp_path):
    run = tmp_path / "run"
    words = "annotate", mistaken / "data", "--preset=tiny", "--set=device=cpu", "--run", run
    assert "add --draw" in refusal(*words, "--phrases=cup", "--set", f"annotate.detector={tmp_path / 'absent'}")
    assert objdream(*words, "--phrases=cup, red", "--draw")["tracks_without_a_box"] == 6
    page.goto(serve(run))
    choose(page, "red", 1)
    draw(page, 0, red_box(0))

    objdream(*words, "--phrases=bowl, fork, cup", "--set=annotate.tracker_size=64")
    expect_objects(page, "cup", "red", "bowl", "fork", "robot gripper")
    expect_boxes(page, "Frame 0: drawn, applied")
    edit_object(page, "Rename", "cup")
    expect(page.locator("#object-error")).to_contain_text("already has an object called 'cup'")
    press(page, "Cancel")
    edit_object(page, "Rename", "<b>block</b>")
    for phrase in "cup", "fork":
        choose(page, phrase, 1)
        expect_boxes(page)
        edit_object(page, "Remove")
    edit_object(page, "Add", "blue", "In this episode only")
    expect(page.locator("#title")).to_have_text("blue, episode 1: no box")
    draw(page, 0, BLUE_BOX)
    choose(page, "bowl", 1)
    press(page, "Not in this episode")
    expect(page.locator("#activity")).to_contain_text("Track again to apply them")

    press(page, "Track again")
    expect(page.locator("#progress")).to_be_visible()
    expect(page.locator("#activity")).to_contain_text("up to date", timeout=300_000)
    first, second = load_annotations(run).values()
    assert first.phrases == ["<b>block</b>", "bowl", "robot gripper"]
    assert second.phrases == ["<b>block</b>", "bowl", "blue", "robot gripper"]
    assert iou(second.masks[:, [0, 2]], TRUTH).min() > 0.7 and iou(first.masks[:, 0], TRUTH[:, 0]).min() > 0.7
    assert second.trusted[:, 1].all() and not second.visible[:, 1].any() and not first.labelled[:, 1].any()
    choose(page, "<b>block</b>", 0)
    expect(page.locator("#boxes")).to_contain_text("found by example")

    for phrase in "<b>block</b>", "blue":
        choose(page, phrase, 1)
        press(page, "Remove the box in frame 0")
        expect_boxes(page)
    assert not any((each.trusted & each.visible).any() for each in load_annotations(run).values())
    assert objdream("annotate", "--run", run)["frames_tracked"] == 0
    assert not any(each.visible.any() for each in load_annotations(run).values())


def test_a_detectors_box_is_shown_corrected_and_removed(page, serve, mistaken, detector, tmp_path):
    settings = f"annotate={{detector: {detector}, detector_threshold: 0, tracker_size: 64, by_example: false}}"
    objdream(
        "annotate", mistaken / "data", "--preset=tiny", "--phrases=red block", "--run", tmp_path, "--set", settings
    )
    page.goto(serve(tmp_path))
    choose(page, "red block", 0)
    expect(page.locator("#boxes")).to_contain_text("Frame 0: found by the detector")
    draw(page, 0, red_box(0))
    expect_boxes(page, "Frame 0: drawn, pending")
    choose(page, "red block", 1)
    page.keyboard.press("Delete")
    expect_boxes(page)
    objdream("annotate", "--run", tmp_path)
    expect(page.locator("#title")).to_have_text("red block, episode 1: no box")
    assert Quality.load(tmp_path).episodes[0][0].boxes[0].box == red_box(0)
    page.keyboard.press("z")
    expect(page.locator("#boxes")).to_contain_text(re.compile("found by the detector.*pending"))


def test_a_bad_request_is_refused_and_changes_nothing(serve, run):
    url = serve(run)
    red, _, gripper = ({"episode": 0, "object_id": track.object_id} for track in Quality.load(run).episodes[0])
    for name, body, message in [
        (url.rsplit("/", 2)[0] + "/decide", {"action": "exclude", "episode": 0}, "Open the address"),
        (url + "../../run.json", None, "Open the address"),
        (url + "7.mp4", None, "Open the address"),
        (url + "0/99.jpg", None, "Open the address"),
        (url + "track", None, "Open the address"),
        (url + "decide", ["x"] * 5000, "over 4096 bytes"),
        (url + "undo/0", {}, "cannot be undone"),
        (url + "decide", {"action": "accept", "episode": 0, "object_id": "x"}, "does not have this object"),
        (url + "decide", gripper | {"action": "accept", "masks": Quality.load(run).masks[0]}, "no masks to accept"),
        (url + "decide", gripper | {"action": "remove", "everywhere": True}, "needs a gripper"),
        (url + "decide", red | {"action": "rename", "phrase": " . "}, "needs a name"),
        (url + "decide", red | {"action": "draw", "box": [0, 0, 900, 9]}, "within a frame"),
    ]:
        with pytest.raises(HTTPError) as refused:
            urlopen(name, None if body is None else json.dumps(body).encode())
        assert message in refused.value.read().decode() and not (run / "review.json").exists()
