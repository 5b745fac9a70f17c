"""The object-centric policy (Sec. 3), its training in stages 2 and 3, and rollouts."""

from objdream.vla.policy import Policy
from objdream.vla.rollout import Rollout

__all__ = ["Policy", "Rollout"]
