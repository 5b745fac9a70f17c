"""The object-centric policy (Sec. 3): its model, its training in stages 2 and 3, and inference."""

from typing import TYPE_CHECKING

from objdream.core.plugins import lazy_getattr

if TYPE_CHECKING:
    from objdream.vla.inference.policy import Policy
    from objdream.vla.inference.rollout import Rollout

__all__ = ["Policy", "Rollout"]

__getattr__ = lazy_getattr(__name__, {"Policy": "inference.policy", "Rollout": "inference.rollout"})
