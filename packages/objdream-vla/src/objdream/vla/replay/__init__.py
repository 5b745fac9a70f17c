"""Runs a trained policy on recorded episodes in open loop, for `objdream replay`.

An origin is a recorded frame from which the policy predicts a chunk of actions.
"""
