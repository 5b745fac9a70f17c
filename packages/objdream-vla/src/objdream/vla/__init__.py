"""The object-centric policy (Sec. 3), its training in stages 2 and 3, and rollouts."""

from objdream.vla.policy import Policy, Rollout

__all__ = ["Policy", "Rollout"]
