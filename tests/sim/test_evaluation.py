import json
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import av
import pytest

from objdream.core import ObjDreamError, open_dataset
from objdream.sim.episode import Outcome
from objdream.sim.report import write_report
from objdream.sim.scores import score, wilson_interval
from objdream.vla import Policy, Rollout
from tests.support import PROGRAM, objdream, refusal, served


@pytest.fixture(autouse=True)
def parser(monkeypatch):
    """The real one has its own tests, and takes seconds."""
    monkeypatch.setattr(Policy, "parser", lambda _, text, frame: text.removeprefix("put the ").split(" on the "))


def outcomes(result):
    return json.loads(Path(result["report"]).with_name("results.json").read_text())["outcomes"]


@pytest.mark.parametrize("control", ["blank-images", "wrong-instruction"])
def test_a_control_reaches_the_policy_and_the_truth_does_not(run_copy, monkeypatch, control):
    start, act, starts, pictures = Policy.start, Rollout.act, [], []
    monkeypatch.setattr(
        Policy, "start", lambda *words, **options: starts.append((words[1:], set(options))) or start(*words, **options)
    )
    monkeypatch.setattr(Rollout, "act", lambda self, **seen: pictures.append(seen["images"]) or act(self, **seen))
    result = objdream("eval", "tabletop", "--episodes", 1, "--replan", 4, "--control", control, "--run", run_copy)
    folder, [outcome] = run_copy / f"eval/tabletop-torch-{control}-seed0", outcomes(result)
    assert result["success_rate"] == outcome["success"] and starts == [((outcome["instruction"],), {"seed"})]
    assert (result["interlocks"] == {"camera_blank": 1}) == (control == "blank-images")
    is_blank = not any(frame.any() for each in pictures for frame in each.values())
    assert (outcome["instruction"] == outcome["task"]) == is_blank == (control == "blank-images")
    with av.open(str(folder / outcome["video"])) as video:  # a frame for each look, and the last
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
    with served(Policy.load(run_copy, precision="float32")) as server:
        remote = objdream(*words, "--workers", 2, "--server", server.url)
    assert [each | {"video": 0} for each in outcomes(alone)] == [each | {"video": 0} for each in outcomes(remote)]
    assert all(0 <= each["mask_iou"] < 1 for each in remote["shifts"].values()) and remote["versions"]["mujoco"]

    page = request.getfixturevalue("page")  # only now, since its event loop and the server's cannot share a thread
    page.goto(Path(remote["report"]).as_uri())
    assert page.locator("#shifts td:first-child").all_inner_texts() == ["none", "camera"]
    low, high = (round(100 * each) for each in remote["shifts"]["camera"]["interval_95"])
    assert f"{low}\N{EN DASH}{high}" in page.inner_text("#shifts") and outcomes(remote)[0]["task"] in page.inner_text(
        "#tasks"
    )
    page.wait_for_function("[...document.querySelectorAll('video')].filter(v => v.videoHeight > 256).length == 2")


def test_an_instruction_that_the_parser_cannot_read_is_a_failure_that_is_told(run_copy, monkeypatch):
    def refuse(*_):
        raise ObjDreamError("the parser found no object: give the phrases")

    monkeypatch.setattr(Policy, "parser", refuse)
    result = objdream("eval", "tabletop", "--episodes", 1, "--shift", "language", "--run", run_copy)
    assert (result["successes"], result["refusals"]) == (0, 1) and "no object" in Path(result["report"]).read_text()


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
    assert open_dataset(tmp_path / "data").fingerprint == open_dataset(tabletop).fingerprint
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_the_interval_is_wilsons():
    assert wilson_interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 50) == pytest.approx((0, 0.0713), abs=1e-4)


def test_text_in_the_report_stays_text(tmp_path):
    outcome = Outcome("none", "<script>", "<script>", 0, 0, "<script>", True, 1, 0, None, "<script>", '"><script>')
    summary = dict.fromkeys(["world", "seed", "backend", "replan", "control", "refusals"], 1) | score([outcome])
    write_report(tmp_path / "report.html", summary | {"shifts": {"none": score([outcome])}, "versions": {}}, [outcome])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page
