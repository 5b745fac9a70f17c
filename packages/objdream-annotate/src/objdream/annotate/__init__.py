"""Offline annotation (Appendix A), which gives each episode object phrases, boxes, masks, geometry and visibility.

Start at `pipeline`, which runs these steps in order:

1. `sources` collects the boxes that the user gave, and those that the run has stored.
2. `grounding` finds phrases and boxes for the other episodes, with the parser and the `detector`.
3. `propagation` turns the boxes into a mask in every frame, with the `tracker`.
4. `quality` scores each track. The `review` page shows the scores and lets the user correct the tracks.

A prompt is a phrase with a box in one frame. A track is the sequence of one object's masks through one episode.
"""
