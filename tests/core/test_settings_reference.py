import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from objdream.core import ObjDreamError
from objdream.core.cli import PRESETS, main
from objdream.core.commands.settings_reference import REGENERATE, all_settings, description, find_settings
from objdream.core.config.overrides import override, preset_config, read_overrides
from objdream.core.config.schema import Config

PAGE = Path(__file__).parents[2] / "docs/settings-reference.md"


def printed(*words):
    return CliRunner().invoke(main, ["settings", *words], catch_exceptions=False).stdout


def test_the_manual_page_is_up_to_date():
    is_current = PAGE.read_text(encoding="utf-8") == printed("--markdown")
    assert is_current, f"{PAGE.name} is out of date: run `{REGENERATE}`"


def test_every_setting_and_section_has_a_description():
    described = {setting.key: setting.description for setting in all_settings()}
    described |= {name: description(Config, name) for name in Config.model_fields}
    lacking = [key for key, text in described.items() if not re.fullmatch(r"[A-Z].*\.", text)]
    assert not lacking, "write a sentence under each of these fields in schema.py"


@pytest.mark.parametrize("preset", PRESETS)
def test_the_listed_defaults_make_the_preset(preset):
    listed = json.loads(printed("--json"))
    assignments = [
        f"{key}={json.dumps(entry['defaults'][preset])}"
        for key, entry in listed.items()
        if not key.startswith(("data.gripper.", "data.dimensions[]"))
    ]
    assert override(Config(), read_overrides(None, assignments)) == preset_config(preset)


def test_a_pattern_is_a_part_of_a_key_or_a_glob_or_a_word_of_a_description():
    def keys(pattern):
        return [setting.key for setting in find_settings(pattern)]

    assert keys("Hours") == keys("stage?.hours") == ["stage1.hours", "stage2.hours", "stage3.hours"]
    assert keys("fsdp2") == ["training.sharding"]
    with pytest.raises(ObjDreamError, match="did you mean 'learning_rate'"):
        keys("lerning_rate")


def test_the_command_shows_ranges_and_defaults_and_imports_no_torch():
    code = "import sys; sys.modules['torch'] = None; from objdream.core.cli import main; main()"
    words = [sys.executable, "-c", code, "settings", "encoder.image_size"]
    shown = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "encoder.image_size: integer > 0 and <= 1024, a multiple of 32" in shown
    assert "128 in tiny, 256 in small, 256 in paper" in shown
