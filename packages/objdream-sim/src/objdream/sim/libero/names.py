"""Interprets the names of LIBERO-Plus's shift categories and tasks."""

import re

CATEGORIES = {
    "Camera Viewpoints": "camera",
    "Robot Initial States": "robot",
    "Objects Layout": "layout",
    "Language Instructions": "language",
    "Light Conditions": "light",
    "Background Textures": "background",
    "Sensor Noise": "noise",
}
_SCENE = r"^[A-Z_]+_SCENE\d+_"
_SHIFT = r"(_moved)?_((table|tb|light|add|language|view)_\d+|level\d+_sample\d+).*"


def unshifted_instruction(name: str) -> str:
    """Returns the instruction in a task's file name, without the scene's prefix and the shift's suffix.

    LIBERO-Plus itself uses the whole name, so its instructions end in the shift's settings: "... plate table 1".
    """
    return re.sub(f"{_SCENE}|{_SHIFT}", "", name).replace("_", " ")
