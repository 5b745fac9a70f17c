"""Finds the code for a family of vision-language models (VLMs), which is either built in or supplied by a plug-in."""

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.plugins import load_plugin, plugin_names
from objdream.vla.model.backbones.base import VisionTower
from objdream.vla.model.backbones.qwen3_vl import Qwen3Vision
from objdream.vla.model.backbones.smolvlm import SmolVision

PLUGIN_GROUP = "backbones"
BUILT_IN: dict[str, type[VisionTower]] = {"qwen3_vl": Qwen3Vision, "smolvlm": SmolVision}


def find_vision_tower(model_type: str | None) -> type[VisionTower]:
    """Returns the vision tower class for the `model_type` in a VLM's transformers config."""
    if model_type in BUILT_IN:
        return BUILT_IN[model_type]
    plugins = plugin_names(PLUGIN_GROUP)
    if model_type not in plugins:
        raise ObjDreamError(
            f"no backbone is installed for a VLM of type {model_type!r}: set vlm.model to a model of one of the types "
            f"{', '.join([*BUILT_IN, *plugins])}, or install a plug-in for this type (see docs/adding-a-backbone.md)",
            ErrorCode.NOT_INSTALLED,
        )
    tower = load_plugin(PLUGIN_GROUP, model_type)
    if not (isinstance(tower, type) and issubclass(tower, VisionTower)):
        raise ObjDreamError(
            f"the entry point {model_type!r} in objdream.{PLUGIN_GROUP} must name a subclass of VisionTower, "
            f"but it names {tower!r}"
        )
    return tower
