import pytest

from objdream.core import ObjDreamError
from objdream.core.cli import PRESETS
from objdream.core.config import Config
from objdream.core.run import Run
from objdream.core.settings import override, preset_config, read_overrides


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
        ("stage2.steps=yes", "stage2.steps: .*not True"),
        ("stage2.learning_rate=.nan", "finite"),
        ("policy.expert_heads=7", "must divide"),
        ("seed", "has no value"),
        ("seed=[", "not valid YAML"),
        ("stage2={steps: 1, steps: 2}", "given twice"),
        ("stage2=&a {steps: *a}", "alias"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(ObjDreamError, match=message):
        override(Config(), read_overrides(None, [assignment]))


def test_a_run_remembers_its_dataset_and_settings(tmp_path):
    (dataset := tmp_path / "data").mkdir()
    Run.open(tmp_path / "run", {"seed": 4}, "small", create=True).with_datasets([dataset]).save()
    run = Run.open(tmp_path / "run")
    assert (run.config.preset, run.config.seed, run.datasets) == ("small", 4, [dataset])
    with pytest.raises(ObjDreamError, match="uses preset small"):
        Run.open(tmp_path / "run", preset="tiny")
    (tmp_path / "other").mkdir()
    with pytest.raises(ObjDreamError, match="belongs to"):
        run.with_datasets([tmp_path / "other"])
    with pytest.raises(ObjDreamError, match="inside the dataset"):
        Run.open(dataset / "run", preset="tiny", create=True).with_datasets([dataset])
    with run.locked(), pytest.raises(ObjDreamError, match="another process"), run.locked():
        pass


def test_an_unknown_key_within_an_optional_or_listed_section_is_named():
    for key, value in {"gripper": {"open": 0, "closd": 1}, "dimensions": [{"action": 0, "perod": 1}]}.items():
        with pytest.raises(ObjDreamError, match=r"did you mean '(closed|period)'"):
            override(preset_config("tiny"), {"data": {key: value}})
