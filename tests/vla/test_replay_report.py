"""The verdict and the page, on made-up findings."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from objdream.vla.replay.findings import Chunk, Findings, Joint, Trace
from objdream.vla.replay.plots import plot_joint
from objdream.vla.replay.report import write_report
from objdream.vla.replay.verdict import OPEN_LOOP, judge

ERRORS = {
    "policy": 0.1,
    "shuffled_images": 0.2,
    "shuffled_state": 0.2,
    "shuffled_instruction": 0.2,
    "holding_still": 0.3,
    "holding_last_command": 0.2,
}
ELBOW = Joint("elbow", "rad", span=2, is_scored=True, error=0.1, baseline_error=0.2)
GOOD = Findings(
    origins=2000,
    trained_episodes=0,
    is_finite=True,
    fps=30,
    horizon=30,
    errors=ERRORS,
    jitter={"policy": 0.01, "demonstrations": 0.01},
    episode_errors=dict.fromkeys(range(50), ERRORS),
    joints=[ELBOW],
    traces=[],
)


def made_up_trace(rank, episode, frames, joints):
    recorded = np.random.default_rng(episode).normal(size=(frames, joints)).cumsum(0)
    chunks = [Chunk(rows, recorded[rows] + 1) for rows in np.arange(frames).reshape(-1, 30)]
    return Trace(rank, episode, "<xmp>", recorded, chunks)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"is_finite": False}, "NaN"),
        ({"errors": {}}, "nothing to judge"),
        ({"trained_episodes": 1}, "trained on 1 of"),
        ({"origins": 49}, "too little evidence"),
        ({"episode_errors": dict.fromkeys(range(2), ERRORS)}, "too little evidence"),
        ({"errors": ERRORS | {"holding_last_command": 0.105}}, "5% below that of holding the last command"),
        ({"errors": ERRORS | {"holding_still": 0}}, "far above that of holding still"),
        ({"episode_errors": {0: ERRORS, 1: ERRORS | {"policy": 1}, 2: ERRORS | {"policy": 1}}}, "in 1 of 3 episodes"),
        ({"joints": [ELBOW, ELBOW._replace(name="wrist", error=0.5)]}, "for wrist."),
        ({"errors": ERRORS | {"shuffled_images": 0.105}}, "ignores its cameras"),
        ({"jitter": {"policy": 0.03, "demonstrations": 0.01}}, "3.0 times the demonstrations'"),
    ],
)
def test_each_check_alone_makes_a_no_go(change, reason):
    verdict = judge(replace(GOOD, **change))
    assert not verdict.is_go and len(verdict.reasons) == 1 and reason in verdict.reasons[0]


@pytest.mark.parametrize(
    ("change", "caution"),
    [
        ({}, OPEN_LOOP),
        ({"jitter": {"policy": 0.001, "demonstrations": 0}}, OPEN_LOOP),
        ({"joints": [ELBOW._replace(error=0.01, baseline_error=0)]}, OPEN_LOOP),
        ({"jitter": {}}, "Jitter could not be measured"),
        ({"errors": ERRORS | {"shuffled_state": 0.1}}, "ignores the robot's state"),
        ({"errors": ERRORS | {"shuffled_instruction": 0.1}}, "ignores its instruction"),
    ],
)
def test_a_go_has_its_cautions(change, caution):
    verdict = judge(replace(GOOD, **change))
    assert verdict.is_go and caution in verdict.cautions[0] and verdict.cautions[-1] == OPEN_LOOP


def test_a_thinned_plot_keeps_a_spike():
    recorded = np.zeros((10_000, 1))
    recorded[5001] = 7
    drawn = plot_joint([Trace("worst", 0, "", recorded, [Chunk(np.array([0]), recorded[:1])])], 0, span=1)
    points = np.array(drawn.plots[0].recorded.removeprefix("M").removesuffix("h0").split(), int).reshape(-1, 2)
    assert (drawn.low, drawn.high) == (0, 7) and len(points) <= 240 and [500, 0] in points.tolist()


def test_the_page_of_a_humanoid_is_small_and_whole_in_a_browser(page, tmp_path):
    findings = replace(
        GOOD,
        errors={name: error for name, error in ERRORS.items() if name != "shuffled_instruction"},
        joints=[ELBOW._replace(name="<xmp>" * 20, error=0.5), *[ELBOW] * 25],
        traces=[made_up_trace(rank, episode, 2400, 26) for episode, rank in enumerate(["worst", "median", "best"])],
    )
    verdict = judge(findings)
    write_report(path := tmp_path / "report.html", findings, verdict, {"policy": "abc"}, Image.new("RGB", (1024, 256)))
    assert path.stat().st_size < 500_000

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.inner_text("h1").startswith("No-go") and OPEN_LOOP in page.inner_text("header")
    assert page.locator("#reasons li").all_inner_texts() == verdict.reasons
    assert "Not tested" in page.inner_text("#inputs tr:last-child")
    assert page.locator("xmp").count() == 0 and page.locator(".joint h3").last.inner_text() == "elbow (rad)"
    assert page.evaluate("[...document.querySelectorAll('path')].filter(p => p.getBBox().width > 900).length") == 156
    assert page.evaluate("document.images[0].naturalWidth") == 1024
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
