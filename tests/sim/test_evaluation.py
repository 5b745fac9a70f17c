import json
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import pytest

from objdream.core import ObjDreamError, open_dataset
from objdream.core.errors import ErrorCode
from objdream.sim import evaluation
from objdream.sim.episode import Outcome
from objdream.sim.report import write_report
from objdream.sim.scores import score, wilson_interval
from objdream.vla import Policy, Rollout
from tests.support import PROGRAM, objdream, refusal, served


@pytest.fixture(autouse=True)
def parser(monkeypatch):
    """Replaces the parser, which has separate tests and takes seconds."""
    monkeypatch.setattr(Policy, "parser", lambda _, text, frame: text.removeprefix("put the ").split(" on the "))


def outcomes(result):
    return json.loads(Path(result["report"]).with_name("results.json").read_text())["outcomes"]


def report_of(outcomes, folder):
    summary = dict.fromkeys(["world", "seed", "backend", "replan", "control", "refusals"], 1) | score(outcomes)
    write_report(folder / "report.html", summary | {"shifts": {"none": score(outcomes)}, "versions": {}}, outcomes)
    return folder / "report.html"


@pytest.mark.parametrize("control", ["blank-images", "wrong-instruction"])
def test_a_control_reaches_the_policy_and_the_truth_does_not(run_copy, monkeypatch, control):
    start = Policy.start
    act = Rollout.act
    starts = []
    pictures = []
    monkeypatch.setattr(
        Policy, "start", lambda *words, **options: starts.append((words[1:], set(options))) or start(*words, **options)
    )
    monkeypatch.setattr(Rollout, "act", lambda self, **seen: pictures.append(seen["images"]) or act(self, **seen))
    monkeypatch.setattr(
        evaluation, "_samples", lambda cases: set()
    )  # so the episode gets a video only because it fails
    monkeypatch.setattr(Policy, "attention", lambda *_: pytest.fail("only a sample pays for the attention"))
    result = objdream("eval", "tabletop", "--episodes", 1, "--replan", 4, "--control", control, "--run", run_copy)
    folder = run_copy / f"eval/tabletop-torch-{control}-seed0"
    [outcome] = outcomes(result)
    assert result["success_rate"] == outcome["success"] and starts == [((outcome["instruction"],), {"seed"})]
    assert (result["interlocks"] == {"camera_blank": 1}) == (control == "blank-images")
    is_blank = not any(frame.any() for each in pictures for frame in each.values())
    assert (outcome["instruction"] == outcome["task"]) == is_blank == (control == "blank-images")
    with av.open(str(folder / outcome["video"])) as video:  # a frame for each policy call, and a last one
        assert sum(1 for _ in video.decode()) == len(pictures) + 1 == -(-outcome["steps"] // 4) + 1


def test_a_server_and_several_workers_change_no_outcome_and_the_report_shows_them(run_copy, request):
    words = (
        "eval",
        "tabletop",
        "--episodes",
        1,
        "--replan",
        4,
        "--shift",
        "none",
        "--shift",
        "camera",
        "--run",
        run_copy,
    )
    alone = objdream(*words, "--workers", 1)
    policy = Policy.load(run_copy, precision="float32")
    policy.description["weights"] = {"policy": "abc"}
    with served(policy) as server:
        remote = objdream(*words, "--workers", 2, "--server", server.url)
    assert remote["weights"] == {"policy": "abc"}
    assert [each | {"video": 0} for each in outcomes(alone)] == [each | {"video": 0} for each in outcomes(remote)]
    assert all(0 <= each["mask_iou"] < 1 for each in remote["shifts"].values()) and remote["versions"]["mujoco"]

    page = request.getfixturevalue("page")  # only now, since its event loop and the server's cannot share a thread
    page.goto(Path(remote["report"]).as_uri())
    assert page.locator("#shifts td:first-child").all_inner_texts() == ["none", "camera"]
    low, high = (round(100 * each) for each in remote["shifts"]["camera"]["interval_95"])
    assert f"{low}\N{EN DASH}{high}" in page.inner_text("#shifts") and outcomes(remote)[0]["task"] in page.inner_text(
        "#tasks"
    )
    playing = "[...document.querySelectorAll('video')].filter(v => v.videoHeight > 256).length"
    page.locator("#failures").scroll_into_view_if_needed()
    page.wait_for_function(f"{playing} == 2")

    failure = Outcome(**outcomes(remote)[0])
    many = [replace(failure, episode=number, task=f"task{number % 100}x", success=False) for number in range(600)]
    page.goto(report_of(many, Path(remote["report"]).parent).as_uri())
    page.locator("#failures figure").last.scroll_into_view_if_needed()
    page.wait_for_function("document.querySelector('figure:last-child video')?.videoHeight > 256")
    assert page.locator("#failures figure").count() == 600 and page.locator("video").count() < 20
    page.fill("input", "task42x")
    assert page.locator("figure:not([hidden])").count() == 6 and page.inner_text("#matches") == "6 of 600 shown"


def test_an_instruction_that_the_parser_cannot_read_is_a_failure_that_is_told(run_copy, monkeypatch):
    def refuse(*_):
        raise ObjDreamError("the parser found no object: give the phrases", ErrorCode.INVALID_INSTRUCTION)

    monkeypatch.setattr(Policy, "parser", refuse)
    monkeypatch.setattr("objdream.vla.inference.rewording.RewordingMatcher.__call__", lambda *_: None)
    words = ("eval", "tabletop", "--episodes", 1, "--shift", "language", "--run", run_copy)
    result = objdream(*words)
    assert (result["successes"], result["refusals"]) == (0, 1) and "no object" in Path(result["report"]).read_text()

    before = outcomes(result)
    (video := Path(result["report"]).parent / before[0]["video"]).unlink()
    assert outcomes(objdream(*words)) == before and video.exists()


def test_a_failure_whose_video_is_made_again_keeps_its_outcome(tmp_path):
    failure = Outcome("none", "", "task", 0, 0, "task", False, 40, 0, None, None, None)
    (retake := tmp_path / "retake.mp4").touch()
    assert evaluation._with_retake(failure, replace(failure, success=True), retake, tmp_path / "video.mp4") == failure
    assert not list(tmp_path.iterdir()) and "video was lost" in report_of([failure], tmp_path).read_text()


def test_a_mistaken_selection_is_named(trained_run):
    assert "did you mean 'camera'" in refusal("eval", "tabletop", "--shift", "camra", "--run", trained_run)
    assert "not trained on RoboTwin" in refusal("eval", "robotwin", "--robotwin", ".", "--run", trained_run)
    assert "has no module libero" in refusal("eval", "libero", "--run", trained_run)
    assert not (trained_run / "eval").exists()


def test_ctrl_c_leaves_a_collection_that_resumes_to_the_same_dataset(tabletop, tmp_path):
    words = ["collect", "tabletop", str(tmp_path / "data"), "--workers", "1"]
    listening = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a test run in the background ignores it
    with subprocess.Popen(
        [PROGRAM, *words, "--episodes=500"], stderr=subprocess.PIPE, text=True, preexec_fn=listening
    ) as process:
        while len(done := list(tmp_path.glob(".data.episodes/*.npz"))) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read() and process.wait()
    assert done and not (tmp_path / "data").exists()
    objdream(*words, "--episodes", 3)
    resumed, alone = (
        [(episode.rows_hash, episode.instruction, *map(episode.fingerprint, episode.cameras)) for episode in dataset]
        for dataset in map(open_dataset, (tmp_path / "data", tabletop))
    )
    assert resumed == alone
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_the_interval_is_wilsons():
    assert wilson_interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 50) == pytest.approx((0, 0.0713), abs=1e-4)


def test_text_in_the_report_stays_text(tmp_path):
    outcome = Outcome("none", "<xmp>", "<xmp>", 0, 0, "<xmp>", False, 1, 0, None, "<xmp>", '"><xmp>')
    page = report_of([outcome], tmp_path).read_text()
    assert "&lt;xmp&gt;" in page and "<xmp>" not in page
