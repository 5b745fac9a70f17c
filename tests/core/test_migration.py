from objdream.core.config.schema import Config
from objdream.core.data.motion import Motion
from objdream.core.storage.migration import migrated


def test_an_earlier_policy_gets_a_description_of_its_robot():
    ranges = {"actions": {"minimum": [-1] * 7, "maximum": [1] * 7}, "action_names": list("abcdefg")}
    for finger, is_libero in (0.04, True), (0.4, False):
        states = {"minimum": [-finger] * 8, "maximum": [finger] * 8}
        stored = {
            "format_version": 1,
            "kind": "policy",
            "config": {},
            "info": {"spec": ranges | {"states": states, "horizon": 8}},
        }
        spec = migrated(stored)["info"]["spec"]
        motion = Motion(**spec["motion"])
        assert (spec["is_libero"], motion.kinds, motion.actions.names) == (is_libero, ["unknown"] * 7, list("abcdefg"))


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
    assert not config.annotate.by_example
    assert migrated({"format_version": 6, "config": {}}) == {"format_version": 6, "config": {}}
