import subprocess
import sys
from pathlib import Path

import pytest

from objdream.core import ErrorCode, ObjDreamError
from objdream.core.cli import result_lines
from objdream.core.models.pretrained import load_model, locate_model, pin_revision
from objdream.core.plugins import load_plugin, plugin_names
from tests.support import objdream, refusal


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_help_lists_every_command_and_imports_nothing_heavy():
    shown = python(
        "import sys; from objdream.core.cli import main; main(['--help'], standalone_mode=False);"
        "print(sorted({'torch', 'numpy', 'pydantic', 'av', 'mujoco'} & set(sys.modules)))"
    )
    assert shown.endswith("[]\n")
    assert all(
        f"\n  {name} " in shown for name in ("annotate", "collect", "demo", "eval", "export", "inspect", "train")
    )


def test_every_command_shows_an_example():
    for name in plugin_names("commands"):
        assert f"objdream {name}" in load_plugin("commands", name).help.partition("Example")[2]


def test_core_and_sim_work_without_torch(tmp_path):
    commands = [["collect", "tabletop", str(tmp_path / "d"), "--episodes", "1"], ["inspect", str(tmp_path / "d")]]
    shown = python(
        "import sys; sys.modules['torch'] = None; from objdream.core.cli import main\n"
        f"for words in {commands}: main(words, standalone_mode=False)"
    )
    assert "format: LeRobot v3.0" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "did you mean 'train'"),
        (["train", "--run", "nowhere"], "nowhere is not a run folder"),
        (["train", "--stage", "4"], "'4' is not one of"),
        (["train", "--steps", "1", "--hours", "1"], "not both"),
        (["train", "--config", "absent.yaml"], "absent.yaml"),
        (["annotate", "nowhere", "--preset", "tiny"], "nowhere does not exist"),
        (["collect", "tabletop", "d", "--set", "sede=1"], "did you mean 'seed'"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*words)
    assert not list(tmp_path.iterdir())


def test_inspect_describes_datasets_runs_and_artifacts(tabletop, trained_run):
    assert objdream("inspect", tabletop)["episodes"] == 3
    assert objdream("inspect", trained_run)["stage3"] == "20 steps"
    encoder, policy = (objdream("inspect", trained_run / f"{kind}.safetensors") for kind in ("encoder", "policy"))
    assert policy["parents"]["encoder"] == encoder["hash"]


def test_an_empty_section_or_list_is_printed_as_none():
    lines = list(result_lines({"scores": {}, "exports": [], "data": {"cameras": {}}}))
    assert lines == ["scores: none", "exports: none", "data:", "  cameras: none"]


def test_the_manual_lists_every_error_code():
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    assert [code for code in ErrorCode if f"| `{code}` |" not in page] == []


def test_a_model_is_pinned_and_never_made_up(tmp_path):
    from transformers import Dinov2Model

    repo, revision = pin_revision("facebook/dinov2-small").split("@")
    assert repo == "facebook/dinov2-small" and len(revision) == 40
    with pytest.raises(ObjDreamError, match="Dinov2Model"):
        load_model(Dinov2Model, "sentence-transformers/all-MiniLM-L6-v2")
    with pytest.raises(ObjDreamError, match="could not get model"):
        locate_model(str(tmp_path / "absent"))
