import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from objdream.core import ObjDreamError, open_dataset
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
    assert np.concatenate([episode.actions for episode in dataset]).tolist() == [[n, -n] for n in range(22)]
    assert np.concatenate([episode.states for episode in dataset]).tolist() == [[n] for n in range(22)]


def _set_column(root, name, values):
    table = pq.read_table(root / ROWS)
    pq.write_table(table.drop_columns(name).append_column(name, pa.array(values)), root / ROWS)


def _truncate(path):
    path.write_bytes(path.read_bytes()[:200])


FAULTS = {
    "episode_000003.parquet cannot be read": lambda root: _truncate(root / ROWS),
    "episode_000003.mp4 cannot be decoded": lambda root: _truncate(root / VIDEO),
    "episode_000003.mp4 is missing": lambda root: (root / VIDEO).unlink(),
    "episode_000003.mp4 has 4 frames": lambda root: write_video(root / VIDEO, range(4)),
    "NaN or infinite in episode 3, row 9": lambda root: _set_column(root, "action", [[0.0, 0]] * 9 + [[0, np.nan]]),
    "not numbers of one width": lambda root: _set_column(root, "action", [[0.0, 0]] * 9 + [[0]]),
    "instruction changes within episode 3": lambda root: _set_column(root, "task_index", [0] * 5 + [1] * 5),
    "uses task 9": lambda root: _set_column(root, "task_index", [9] * 10),
    "info.json is not valid JSON": lambda root: _truncate(root / "meta/info.json"),
    "is not a LeRobot dataset": lambda root: (root / "meta/info.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(tmp_path, message):
    FAULTS[message](write_lerobot(tmp_path, "v2.1", LENGTHS))
    with pytest.raises(ObjDreamError, match=message):
        [episode.frames(episode.cameras[0]) for episode in open_dataset(tmp_path)]


def test_inspect_opens_every_video(tmp_path):
    _truncate(write_lerobot(tmp_path, "v2.1", LENGTHS) / VIDEO)
    assert "episode_000003.mp4 cannot be decoded" in refusal("inspect", tmp_path)


@pytest.mark.parametrize("name", ["gr1_sim_v20", "g1_real_v21", "piper_real_v30", "so101_static_v30"])
def test_recordings_give_their_measured_values(shared_data, name):
    facts, dataset = json.loads((shared_data / "facts.json").read_text())[name], open_dataset(shared_data / name)
    assert {str(each.index): len(each) for each in dataset} == facts["rows_per_episode"]
    assert {str(each.index): each.instruction for each in dataset} == facts["instruction_per_episode"]
    assert sorted(dataset.cameras) == sorted(facts["cameras_on_disk"])
    actions = np.concatenate([each.actions for each in dataset])
    assert actions[:, 0].mean(dtype=np.float64) == pytest.approx(facts["action_col0_mean"], rel=1e-5)
    assert sum(1 for _ in dataset[-1].stream(dataset.cameras[0])) == len(dataset[-1])


def test_unclear_columns_and_cameras_are_listed_and_can_be_chosen(shared_data):
    path = shared_data / "franka_sim_v21"
    assert "action.delta_joints" in refusal("inspect", path)
    chosen = "--set=data.action=action.joints,action.gripper_close", "--set=data.state=state.joints"
    assert objdream("inspect", path, *chosen)["action_width"] == 8
    dataset = open_dataset(path, ["action.joints"], ["state.joints"])
    with pytest.raises(ObjDreamError, match=r"several cameras.*video.base_view_2"):
        dataset.external_camera()
    assert dataset.external_camera("base_view") == "video.base_view"
