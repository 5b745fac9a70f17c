from operator import attrgetter

import pytest

from objdream.core import ErrorCode, ObjDreamError
from objdream.core.cli import PRESETS
from objdream.core.config.overrides import PRESET_FOLDER, override, preset_config, read_overrides
from objdream.core.config.schema import Config
from objdream.core.config.yaml_format import dump, parse
from objdream.core.storage.run import Run


@pytest.mark.parametrize("name", PRESETS)
def test_presets_survive_being_stored(name):
    config = preset_config(name)
    assert config.preset == name
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_assignments_win_over_the_file_which_wins_over_the_preset(tmp_path, encoding):
    text = "stage2:\r\n  steps: 5\r\n  learning_rate: 1e-3\r\npolicy.horizon: 3\r\n"
    (tmp_path / "settings.yaml").write_bytes(text.encode(encoding))
    overrides = read_overrides(tmp_path / "settings.yaml", ["stage2.steps=7", "components.routing=false"])
    config = override(preset_config("tiny"), overrides)
    assert (config.stage2.steps, config.stage2.learning_rate, config.policy.horizon) == (7, 0.001, 3)
    assert not config.components.routing and config.stage2.batch_size == preset_config("tiny").stage2.batch_size


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("stage2.setps=5", "unknown key 'stage2.setps': did you mean 'steps'"),
        ("stage2.augment.color=0", "did you mean 'colour'"),
        ("stage2.steps=-1", "stage2.steps: .* greater than 0, not -1"),
        ("stage2.steps=yes", "stage2.steps: .*not 'yes'"),
        ("stage2.hours=on", "stage2.hours: .*not 'on'"),
        ("stage2.steps=true", "stage2.steps must be a number, but it is true"),
        ("data.deltas=[0, true]", "data.deltas must hold numbers, but it holds true"),
        ("stage2.hours=1:30", "stage2.hours: .*not '1:30'"),
        ("stage2.learning_rate=.nan", "finite"),
        ("policy.expert_heads=7", "must divide"),
        ("seed", "has no value"),
        ("seed=[", "not valid YAML"),
        ("stage2={steps: 1, steps: 2}", "given twice"),
        ("stage2=&a {steps: *a}", "alias"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(ObjDreamError, match=message) as error:
        override(Config(), read_overrides(None, [assignment]))
    assert error.value.code == ErrorCode.INVALID_SETTING


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("seed", "010", 10),
        ("seed", "089", 89),
        ("stage2.steps", "20_000", 20000),
        ("stage2.learning_rate", "1e-4", 0.0001),
        ("stage2.learning_rate", "!!float 1e-4", 0.0001),
        ("components.routing", "off", False),
        ("compile", "Yes", True),
        ("policy.relative_actions", "no", False),
        ("policy.relative_actions", "on", True),
        ("data.camera", "no", "no"),
        ("data.cameras", "[on, off]", ("on", "off")),
        ("data.instruction", "2024-01-01", "2024-01-01"),
        ("data.instruction", "1:30", "1:30"),
        ("data.instruction", r'"take \ud83c\udf4e"', "take \N{RED APPLE}"),
        ("vlm.opening", "=", "="),
        ("vlm.opening", "<<", "<<"),
        ("stage1.batch_size", "", None),
    ],
)
def test_values_are_read_as_yaml_1_2(tmp_path, key, written, meant):
    file = tmp_path / "settings.yaml"
    file.write_text(f"%YAML 1.1\n---\n{key}: {written} # a comment\n")
    for overrides in read_overrides(file), read_overrides(None, [f"{key}={written}"]):
        assert attrgetter(key)(override(Config(), overrides)) == meant


def test_an_assignment_has_no_comment():
    assert read_overrides(None, ["data.instruction=take cup #2"]) == {"data": {"instruction": "take cup #2"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stage2:\n  steps: 1\nstage2.steps: 2", "'stage2.steps' is given twice, on lines 2 and 3"),
        ("stage2.augment: {crop: 1}\nstage2: {augment.crop: 2}", "'stage2.augment.crop' is given twice"),
        ("stage2: {steps: 1}\nstage2: {hours: 2}", "'stage2' is given twice"),
        ("data.gripper: null\ndata: {gripper: {open: 1}}", "'data.gripper' is given twice"),
        ("data.gripper.open: 1\ndata: {gripper: null}", "'data.gripper' is given twice"),
        ("data.dimensions: [{unit: m, unit: mm}]", "'data.dimensions.0.unit' is given twice"),
        ("a: &a [1]\nb: *a", "alias .line 2"),
        pytest.param("seed: " + "[" * 100_000, "nested too deeply", id="brackets"),
        pytest.param("? " + "a." * 100_000 + "\n: 1", "nested too deeply", id="dots"),
        pytest.param("#" * (1 << 20) + "\n", "over 1 MB", id="large"),
        ("stage2:\n\tsteps: 1", "line 2.*not tabs"),
        ("seed:\xa01\nstage2:\n  steps: 1", "no-break spaces"),
        ('{\n  // mine\n  "seed": 1\n}', "comment with #"),
        ("[a]: 1", "must be a name"),
        ("seed: !!int ten", "not valid YAML"),
        ("seed: !!bool maybe", "not valid YAML"),
        ("seed: !!python/tuple [1]", "not valid YAML"),
        ("%YAML 1.3\n---\nseed: 1", "not valid YAML"),
        ("seed: 1\n---\nseed: 2", "single document"),
        ("seed: \0", "not valid YAML"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, text, message):
    file = tmp_path / "settings.yaml"
    file.write_text(text, encoding="utf-8")
    with pytest.raises(ObjDreamError, match=message) as error:
        read_overrides(file)
    assert str(error.value).startswith(str(file)) and "\n" not in str(error.value)
    assert error.value.code == ErrorCode.INVALID_SETTING


def test_a_section_may_be_split_and_a_later_assignment_wins(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("stage2.augment: {crop: 0}\nstage2: {augment.tint: 0, steps: 1}")
    overrides = read_overrides(file, ["stage2.steps=2", "stage2={steps: 3}"])
    assert overrides == {"stage2": {"augment": {"crop": 0, "tint": 0}, "steps": 3}}


def test_written_settings_are_read_back():
    shared = ["010", "1e-4", "no", "2024-01-01", 1e-8]
    settings = read_overrides(PRESET_FOLDER / "small.yaml") | {"one": shared, "other": shared}
    assert parse(dump(settings), "the recipe") == settings


def test_a_run_remembers_its_dataset_and_settings(tmp_path):
    (dataset := tmp_path / "data").mkdir()
    Run.open(tmp_path / "run", {"seed": 4}, "small", create=True).with_datasets([dataset]).save()
    run = Run.open(tmp_path / "run")
    assert (run.config.preset, run.config.seed, run.datasets) == ("small", 4, [dataset])
    switched = Run.open(tmp_path / "run", preset="paper").config
    assert (switched.seed, switched.vlm, switched.annotate) == (4, Config().vlm, run.config.annotate)
    with pytest.raises(ObjDreamError, match="inside the dataset"):
        Run.open(dataset / "run", preset="tiny", create=True).with_datasets([dataset])
    with run.locked(), pytest.raises(ObjDreamError, match="another process"), run.locked():
        pass


def test_an_unknown_key_within_an_optional_or_listed_section_is_named():
    for key, value in {"gripper": {"open": 0, "closd": 1}, "dimensions": [{"action": 0, "perod": 1}]}.items():
        with pytest.raises(ObjDreamError, match=r"did you mean '(closed|period)'"):
            override(preset_config("tiny"), {"data": {key: value}})
