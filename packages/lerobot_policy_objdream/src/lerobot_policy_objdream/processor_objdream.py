"""The pre- and postprocessors of the LeRobot plug-in."""

from typing import Any

from lerobot.processor import PolicyProcessorPipeline, RenameObservationsProcessorStep
from lerobot.processor.converters import policy_action_to_transition, transition_to_policy_action

from lerobot_policy_objdream.configuration_objdream import ObjdreamConfig


def make_objdream_pre_post_processors(
    config: ObjdreamConfig, preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> tuple[PolicyProcessorPipeline, PolicyProcessorPipeline]:
    """Returns processors that only rename cameras, because the server normalises and restores all values itself."""
    renaming = RenameObservationsProcessorStep(
        **(preprocessor_overrides or {}).get("rename_observations_processor", {})
    )
    postprocessor = PolicyProcessorPipeline(
        [], to_transition=policy_action_to_transition, to_output=transition_to_policy_action
    )
    return PolicyProcessorPipeline([renaming]), postprocessor


make_objdream_pre_post_processors_from_pretrained = make_objdream_pre_post_processors
