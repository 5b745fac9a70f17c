from objdream.core.config import Config
from objdream.core.migration import migrated


def test_settings_of_version_3_keep_their_meaning():
    stored = {
        "policy": {"relative_actions": True, "horizon_s": 1.0},
        "stage2": {"reference_dropout": 0.5, "self_labelling": True, "stray_tokens": 4, "committed_share": 0.5},
        "training": {"held_out": 0.05},
    }
    config = Config(**migrated({"format_version": 3, "config": stored})["config"])
    assert (config.policy.relative_actions, config.policy.prediction) == ("joints", "velocity")
    assert (config.stage2.committed_share, config.training.held_out) == (0.5, 0.05)
    assert {name for name, value in config.stage2.regularise if value} == {"identity", "words"}
    assert migrated({"format_version": 4, "config": {}}) == {"format_version": 4, "config": {}}
