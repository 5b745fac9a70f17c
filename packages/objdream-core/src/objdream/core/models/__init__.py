"""Layers and pretrained models that several packages share."""
