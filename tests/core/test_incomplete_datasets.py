import json
import shutil
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from objdream.core import ObjDreamError, open_dataset
from objdream.core.data.checks import check_dataset
from objdream.core.utils.hub import download
from tests.support import frame_number, numbered_frame, write_lerobot

CAMERA = "observation.images.top"
LENGTHS = {0: 4, 1: 6, 2: 5}
TABLE = "meta/episodes/chunk-000/file-000.parquet"
INSTRUCTIONS = ["lift the cup", "push the box", "lift the cup"]


def _numbers(dataset):
    return [frame_number(frame) for episode in dataset for frame in episode.stream(CAMERA)]


def _edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def _edit_rows(root, change):
    for path in root.glob("data/*/*.parquet"):
        pq.write_table(change(pq.read_table(path)), path)


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:-size])


def _list_tasks(root):
    lines = (json.dumps({"episode_index": index, "tasks": [text]}) for index, text in enumerate(INSTRUCTIONS))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))


def _leave_unencoded(root):
    (root / f"videos/chunk-000/{CAMERA}/episode_000002.mp4").unlink()
    (folder := root / f"images/{CAMERA}/episode_000002").mkdir(parents=True)
    for row in range(5):
        Image.fromarray(numbered_frame(10 + row)).save(folder / f"frame_{row:06d}.png")


def _leave_stale_rows(root):
    current = root / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(current)[7:12], current.with_name("file-001.parquet"))
    where = {"data/chunk_index": 0, "data/file_index": 0}
    lines = [
        line | where | {"length": LENGTHS[line["episode_index"]]} for line in pq.read_table(root / TABLE).to_pylist()
    ]
    pq.write_table(pa.Table.from_pylist(lines), root / TABLE)
    _edit_info(root, lambda info: info.update(data_path="data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"))


DAMAGE = {
    "v3.0 table without a footer": lambda root: _cut(root / TABLE, 20),
    "v3.0 table without its last episodes": lambda root: pq.write_table(pq.read_table(root / TABLE)[:1], root / TABLE),
    "v3.0 stale rows": _leave_stale_rows,
    "v3.0 info with only a rate": lambda root: (root / "meta/info.json").write_text('{"fps": 10}'),
    "v2.1 info with only a rate": lambda root: (root / "meta/info.json").write_text('{"fps": 10, "robot_type": null}'),
    "v2.1 renamed videos": lambda root: (root / "videos").rename(root / "video"),
    "v2.1 unfinished tasks": lambda root: (_list_tasks(root), _cut(root / "meta/tasks.jsonl", 5)),
    "v2.1 no tasks": lambda root: (_list_tasks(root), (root / "meta/tasks.jsonl").unlink()),
    "v2.1 no indices": lambda root: (
        _list_tasks(root),
        _edit_rows(root, lambda rows: rows.drop_columns(["task_index", "episode_index"])),
    ),
    "v2.1 unencoded pictures": _leave_unencoded,
    "v2.1 foreign modality": lambda root: (root / "meta/modality.json").write_text(
        '{"action": {"arm": 3}, "state": 1}'
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_the_files_prove_is_read(tmp_path, damage):
    DAMAGE[damage](write_lerobot(tmp_path, damage[:4], LENGTHS))
    dataset = check_dataset(open_dataset(tmp_path))
    assert _numbers(dataset) == list(range(15))
    assert [episode.instruction for episode in dataset] == INSTRUCTIONS


def test_unlisted_episodes_that_do_not_fill_the_video_are_left_out(tmp_path):
    write_lerobot(tmp_path, "v3.0", LENGTHS)
    pq.write_table(pq.read_table(tmp_path / TABLE)[:1], tmp_path / TABLE)
    _edit_rows(tmp_path, lambda rows: rows[:-1])
    dataset = open_dataset(tmp_path, skip_faulty=True)
    assert _numbers(dataset) == [0, 1, 2, 3] and "video entry is missing" in dataset.faults[1]


def test_videos_that_are_not_found_are_named_with_those_that_are_there(tmp_path):
    (write_lerobot(tmp_path, "v2.1", {0: 2}) / "videos").rename(tmp_path / "clips")
    with pytest.raises(ObjDreamError, match=r"videos/chunk-000/.*mp4 is missing.*video_path.*clips/chunk-000"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("images/{}.png", None),
        ("/home/someone/cups/images/{}.png", None),
        ("../outside/{}.png", "outside the dataset"),
        ("link/{}.png", "outside the dataset"),
        ("images/absent{}.png", "which is missing"),
    ],
)
def test_pictures_are_read_by_their_paths_inside_the_dataset(tmp_path, name, refusal):
    root = write_lerobot(tmp_path / "cups", "v2.1", {0: 3}, images=True)
    (root / "images").mkdir()
    for row in range(3):
        Image.fromarray(numbered_frame(row)).save(root / f"images/{row}.png")
    (root / "link").symlink_to(shutil.copytree(root / "images", tmp_path / "outside"))
    cells = pa.array([{"bytes": None, "path": name.format(row)} for row in range(3)])
    _edit_rows(root, lambda rows: rows.drop_columns(CAMERA).append_column(CAMERA, cells))
    if refusal:
        with pytest.raises(ObjDreamError, match=refusal):
            check_dataset(open_dataset(root))
    else:
        assert _numbers(check_dataset(open_dataset(root))) == [0, 1, 2]


@pytest.mark.parametrize(("task", "is_blank"), [(" | | ", True), ("N/A", True), ("叠毛巾", False), ("fold | ", False)])
def test_separators_and_placeholders_are_no_instruction(tmp_path, task, is_blank):
    (write_lerobot(tmp_path, "v2.1", {0: 2}) / "meta/tasks.jsonl").write_text(
        json.dumps({"task_index": 0, "task": task})
    )
    assert open_dataset(tmp_path, instruction="wipe")[0].instruction == ("wipe" if is_blank else task)


def test_names_come_from_the_features_or_else_from_the_groups(tmp_path):
    write_lerobot(tmp_path, "v2.1", {0: 2})
    _edit_info(tmp_path, lambda info: info["features"]["observation.state"].update(names={"motors": ["lift"]}))
    groups = {"arm": {"start": 0, "end": 1, "absolute": False}, "gripper": {"start": 1, "end": 2}}
    (tmp_path / "meta/modality.json").write_text(json.dumps({"action": groups}))
    dataset = open_dataset(tmp_path, action="action.gripper,action.arm")
    assert (dataset.action_names, dataset.state_names) == (["gripper_0", "delta_arm_0"], ["lift"])


@pytest.mark.parametrize(
    ("source", "tags", "is_lerobot", "expected"),
    [
        ("someone/cups", ["v2.1", "v3.0", "v4.0"], True, "v3.0"),
        ("someone/cups", [], True, "main"),
        ("someone/cups", ["v2.0"], False, "main"),
        ("someone/cups@main", ["v3.0"], True, "main"),
    ],
)
def test_a_dataset_is_fetched_at_its_format_s_tag(monkeypatch, source, tags, is_lerobot, expected):
    refs = SimpleNamespace(tags=[SimpleNamespace(name=tag) for tag in tags], branches=[])
    monkeypatch.setattr("huggingface_hub.list_repo_refs", lambda *_, **__: refs)
    monkeypatch.setattr("huggingface_hub.file_exists", lambda *_, **__: is_lerobot)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: revision)
    assert download(source, "dataset").name == expected


def test_without_the_hub_the_cached_tag_comes_before_main(tmp_path, monkeypatch):
    repo = tmp_path / "datasets--someone--cups"
    (repo / "refs").mkdir(parents=True)
    for revision, commit in {"main": "a" * 40, "v2.1": "b" * 40}.items():
        (repo / "snapshots" / commit).mkdir(parents=True)
        (repo / "refs" / revision).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert download("someone/cups", "dataset").name == "b" * 40
