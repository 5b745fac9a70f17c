"""Reads datasets of demonstrations, checks them, and measures the robot that they show.

Start with `opening.open_dataset` and the classes in `dataset`. A row is one time step of an episode: one state, one
action and one frame from each camera. `formats` has the readers, and `motion` describes the robot.
"""
