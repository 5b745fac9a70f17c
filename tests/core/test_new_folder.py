from pathlib import Path

import pytest

from objdream.core import ObjDreamError
from objdream.core.utils.files import new_folder

RESULT = {"boxes.json": "ours", "data/rows": "ours", "meta/info": "ours"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("saved", [{}, {"notes.txt": "theirs", "photos/table": "theirs"}])
def test_what_is_saved_meanwhile_is_kept_beside_the_result(tmp_path, saved):
    with new_folder(tmp_path / "out", last="data") as partial:
        write(partial, RESULT)
        write(tmp_path / "out", saved)
    assert read(tmp_path / "out") == RESULT | saved
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("taken", ["out/boxes.json", "out/data/rows", "out/data", "out"])
def test_when_a_name_is_taken_neither_is_lost(tmp_path, taken):
    saved = {taken: "theirs", "out-2": "theirs"}
    with pytest.raises(ObjDreamError, match=r"saved in \S*out-3"), new_folder(tmp_path / "out", "data") as partial:
        write(partial, RESULT)
        write(tmp_path, saved)
    assert read(tmp_path) == saved | {f"out-3/{name}": text for name, text in RESULT.items()}


def test_the_working_directory_gets_the_result_with_the_named_entry_last(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    moved = []
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda source, target: moved.append(replace(source, target).name))
    with new_folder(Path(), last="data") as partial:
        write(partial, RESULT)
    assert moved == ["boxes.json", "meta", "data"] and read(Path()) == RESULT


def test_an_interrupted_writer_leaves_nothing_and_a_killed_one_is_cleared_away(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out", "data") as partial:
        write(partial, RESULT)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    write(partial, {"left": "by a kill"})
    with new_folder(tmp_path / "out", "data") as partial:
        write(partial, RESULT)
    assert read(tmp_path / "out") == RESULT


def test_a_second_writer_is_refused_and_does_no_harm(tmp_path):
    with new_folder(tmp_path / "out", "data") as partial:
        write(partial, RESULT)
        with pytest.raises(ObjDreamError, match="another process"), new_folder(tmp_path / "out", "data"):
            pass
    assert read(tmp_path / "out") == RESULT
