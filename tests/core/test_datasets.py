import json
import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from objdream.core import ObjDreamError, open_dataset
from objdream.core.data.checks import check_dataset
from tests.support import frame_number, objdream, refusal, write_lerobot, write_video

LENGTHS = {0: 7, 3: 10, 4: 5}
VIDEO = "videos/chunk-000/observation.images.top/episode_000003.mp4"
ROWS = "data/chunk-000/episode_000003.parquet"


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("storage", [{}, {"images": True}, {"first_pts": 13}], ids=["video", "images", "late start"])
def test_every_row_gets_its_own_frame(tmp_path, version, storage):
    dataset = open_dataset(write_lerobot(tmp_path, version, LENGTHS, **storage))
    assert {episode.index: len(episode) for episode in dataset} == LENGTHS
    assert [episode.instruction for episode in dataset] == ["lift the cup", "push the box", "lift the cup"]
    frames = np.concatenate([episode.frames(episode.cameras[0]) for episode in dataset])
    assert list(map(frame_number, frames)) == list(range(22))
    assert [frame_number(dataset[1].frame(dataset.cameras[0], row)) for row in (9, 0, 5, -2)] == [16, 7, 12, 15]
    assert np.concatenate([episode.actions for episode in dataset]).tolist() == [[n, -n] for n in range(22)]
    assert np.concatenate([episode.states for episode in dataset]).tolist() == [[n] for n in range(22)]


def _set_column(root, name, values):
    table = pq.read_table(root / ROWS)
    pq.write_table(table.drop_columns(name).append_column(name, pa.array(values)), root / ROWS)


def _truncate(path):
    path.write_bytes(path.read_bytes()[:200])


def _add_column(root, name, values):
    pq.write_table(pq.read_table(root / ROWS).append_column(name, pa.array(values)), root / ROWS)


def _cut_off_after_its_index(root):
    write_video(root / VIDEO, range(10), movflags="faststart")
    (root / VIDEO).write_bytes((root / VIDEO).read_bytes()[:-100])


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
FAULTS = {
    "episode_000003.parquet cannot be read": lambda root: _truncate(root / ROWS),
    "episode_000003.mp4 cannot be decoded": lambda root: _truncate(root / VIDEO),
    "episode_000003.mp4 is missing": lambda root: (root / VIDEO).unlink(),
    "episode_000003.mp4 has 4 frames": lambda root: write_video(root / VIDEO, range(4)),
    "NaN or infinite in episode 3, row 9": lambda root: _set_column(root, "action", [[0.0, 0]] * 9 + [[0, np.nan]]),
    "not numbers of one width": lambda root: _set_column(root, "action", [[0.0, 0]] * 9 + [[0]]),
    "instruction changes within episode 3": lambda root: _set_column(root, "task_index", [0] * 5 + [1] * 5),
    "uses task 9": lambda root: _set_column(root, "task_index", [9] * 10),
    "episode_000003.mp4 is a Git LFS pointer": lambda root: (root / VIDEO).write_text(POINTER),
    "episode_000003.parquet is a Git LFS pointer": lambda root: (root / ROWS).write_text(POINTER),
    "episode_000003.mp4 has [0-9] frames": _cut_off_after_its_index,
    "episode_000003.mp4 has 20 frames": lambda root: write_video(root / VIDEO, range(20)),
    "rows missing or out of order": lambda root: _add_column(root, "frame_index", [0, 1, *range(3, 11)]),
    "info.json is not valid JSON": lambda root: _truncate(root / "meta/info.json"),
    "is not a dataset": lambda root: (root / "meta/info.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_before_any_frame_is_needed(tmp_path, message):
    FAULTS[message](write_lerobot(tmp_path, "v2.1", LENGTHS))
    if "info.json" in message or "dataset" in message:
        assert message in refusal("inspect", tmp_path)
    else:
        found = objdream("inspect", tmp_path)
        assert (found["episodes"], found["frames"]) == (2, 12) and re.search(message, found["problems"][0])
    with pytest.raises(ObjDreamError, match=message.replace("has [0-9] frames", "")):
        [episode.frames(episode.cameras[0]) for episode in open_dataset(tmp_path)]


def test_a_dataset_with_no_sound_episode_is_refused(tmp_path):
    _truncate(write_lerobot(tmp_path, "v2.1", {3: 4}) / VIDEO)
    assert "episode_000003.mp4 cannot be decoded" in refusal("inspect", tmp_path)


def _edit_info(root, **changes):
    path = root / "meta/info.json"
    info = json.loads(path.read_text())
    path.write_text(json.dumps(info | changes | {"features": info["features"] | changes.get("features", {})}))
    return root


def test_cameras_roll_over_at_different_episodes_whatever_codec_is_declared(tmp_path):
    top = "observation.images.top"
    side = "observation.images.side"
    _edit_info(
        write_lerobot(tmp_path, "v3.0", LENGTHS), features={side: {"dtype": "video", "info": {"video.codec": "h264"}}}
    )
    files = {top: [(0, 7), (7, 22)], side: [(0, 17), (17, 22)]}
    places = [{"episode_index": index} for index in LENGTHS]
    for camera, spans in files.items():
        for number, (first, end) in enumerate(spans):
            codec = "libsvtav1" if camera == side else "libx264"
            write_video(tmp_path / f"videos/{camera}/chunk-000/file-{number:03d}.mp4", range(first, end), 5, codec)
            for place, start in zip(places, (0, 7, 17), strict=True):
                if first <= start < end:
                    where = {"chunk_index": 0, "file_index": number, "from_timestamp": np.float32((start - first) / 10)}
                    place |= {f"videos/{camera}/{key}": value for key, value in where.items()}
    pq.write_table(pa.Table.from_pylist(places), tmp_path / "meta/episodes/chunk-000/file-000.parquet")
    dataset = check_dataset(open_dataset(tmp_path))
    for camera in files:
        assert [frame_number(frame) for episode in dataset for frame in episode.stream(camera)] == list(range(22))


def test_pickled_columns_are_never_read_and_modality_groups_can_be_chosen(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    root = _edit_info(write_lerobot(tmp_path, "v2.1", {3: 10}), features={"note": {"dtype": "binary"}})
    _add_column(root, "note", [pickle.dumps(Trap())] * 10)
    (root / "meta/modality.json").write_text(
        '{"action": {"arm": {"start": 0, "end": 1}, "hand": {"start": 1, "end": 2}}}'
    )
    assert open_dataset(root, action="action.hand,action.arm")[0].actions[3].tolist() == [-3, 3]
    assert "no numeric column 'note'" in refusal("inspect", root, "--set=data.state=note")
    assert objdream("inspect", root)["frames"] == 10 and not (tmp_path / "sprung").exists()


def test_datasets_join_and_keep_their_episodes_apart(tmp_path):
    first = write_lerobot(tmp_path / "a", "v2.1", LENGTHS)
    second = write_lerobot(tmp_path / "b", "v3.0", {0: 20})
    assert [episode.index for episode in open_dataset(first, second)] == [0, 3, 4, 1_000_000]
    assert "different frame rates, 10 and 30" in refusal("inspect", first, _edit_info(second, fps=30))
    _edit_info(first, robot_type="panda")
    assert "different robots, panda and ur5" in refusal("inspect", first, _edit_info(second, fps=10, robot_type="ur5"))
    assert objdream("inspect", first, second, "--set=data.robot=arm")["episodes"] == 4


def test_a_dataset_is_fetched_by_its_hub_id(tmp_path, monkeypatch):
    """From the real client's cache, since tests reach no hub that has datasets."""
    commit = "a" * 40
    repo = tmp_path / "datasets--someone--cups"
    write_lerobot(repo / "snapshots" / commit, "v2.1", LENGTHS)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert objdream("inspect", "someone/cups")["frames"] == 22
    assert "nor could Hugging Face give it" in refusal("inspect", "someone/plates")
    assert "does not exist" in refusal("inspect", tmp_path / "absent")


@pytest.mark.parametrize(("orientation", "axes"), [("upside_down", 0), ("mirrored", 1), ("rotated", (0, 1))])
def test_a_setting_turns_the_pictures(tmp_path, orientation, axes):
    [stored] = open_dataset(write_lerobot(tmp_path, "v2.1", {0: 2}))
    [turned] = open_dataset(tmp_path, orientation=orientation, bgr=True)
    camera = stored.cameras[0]
    assert np.array_equal(turned.frame(camera, 1), np.flip(stored.frame(camera, 1), axes)[..., ::-1])
    assert turned.fingerprint(camera) != stored.fingerprint(camera)


@pytest.mark.parametrize("name", ["gr1_sim_v20", "g1_real_v21", "piper_real_v30", "so101_static_v30", "franka_sim_v21"])
def test_recordings_give_their_measured_values(shared_data, name):
    facts = json.loads((shared_data / "facts.json").read_text())[name]
    columns = {} if facts["action_width"] else {"action": "action.joints", "state": "state.joints"}
    dataset = check_dataset(open_dataset(shared_data / name, **columns))
    assert {str(episode.index): len(episode) for episode in dataset} == facts["rows_per_episode"]
    assert {str(episode.index): episode.instruction for episode in dataset} == facts["instruction_per_episode"]
    assert sorted(dataset.cameras) == sorted(facts["cameras_on_disk"])
    assert not [problem for problem in dataset.problems if "still picture" in problem]
    assert (len(dataset.action_names), len(dataset.state_names)) == (
        dataset[0].actions.shape[1],
        dataset[0].states.shape[1],
    )
    actions = np.concatenate([episode.actions for episode in dataset])
    assert actions[:, 0].mean(dtype=np.float64) == pytest.approx(
        facts["col0_mean_by_action_column"][columns.get("action", "action")], rel=1e-5
    )
    assert sum(1 for _ in dataset[-1].stream(dataset.cameras[0])) == len(dataset[-1])


def test_unclear_columns_and_cameras_are_listed_and_can_be_chosen(shared_data):
    path = shared_data / "franka_sim_v21"
    assert "action.delta_joints" in refusal("inspect", path)
    chosen = "--set=data.action=action.joints,action.gripper_close", "--set=data.state=state.joints"
    assert objdream("inspect", path, *chosen)["action_width"] == 8
    dataset = open_dataset(path, action="action.joints", state="state.joints")
    with pytest.raises(ObjDreamError, match=r"several cameras.*video.base_view_2"):
        dataset.external_camera()
    assert dataset.external_camera("base_view") == "video.base_view"


def test_a_declared_picture_column_that_is_absent_is_left_out(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", {0: 3}, images=True)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["observation.images.side"] = {"dtype": "image"}
    (root / "meta/info.json").write_text(json.dumps(info))
    assert (
        open_dataset(root).cameras == ["observation.images.top"]
        and "side is declared" in open_dataset(root).problems[0]
    )
