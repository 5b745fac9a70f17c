"""Inference with a trained policy.

`policy.py` loads a policy, and `rollout.py` holds the state of one episode. To see what happens in one call, from
camera frames to actions, read `runner.py` from the top.
"""
