"""The interlocks: checks that make a policy hold the robot still when its input cannot be trusted.

`monitor.py` is the entry point. `cameras.py` and `states.py` have the checks, `trackers.py` has what the checks
remember during an episode, and `calibration.py` measures their limits from the demonstrations.
"""
