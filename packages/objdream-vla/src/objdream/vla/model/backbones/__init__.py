"""The vision-language models (VLMs) on which a policy can be built, and the forward pass that they share.

A plug-in adds a family of VLMs by subclassing the two classes that are exported here. See docs/adding-a-backbone.md.
"""

from objdream.vla.model.backbones.base import VisionLayer, VisionTower

__all__ = ["VisionLayer", "VisionTower"]
