"""Simulated environments, in which demonstrations are recorded and policies are evaluated."""

import os
import sys

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is imported
