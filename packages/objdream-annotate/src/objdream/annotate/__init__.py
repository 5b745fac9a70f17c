"""Offline annotation (Appendix A), which gives each episode object phrases, boxes, masks, geometry and visibility.

Start at `pipeline`, which runs these steps in order:

1. `sources` collects the boxes that the user gave, and those that the run has stored.
2. `grounding` finds phrases and boxes for the other episodes, with the parser and the `detector`.
3. `identity` gives each object its id, and `corrections` applies the decisions that were made in review.
4. `found_boxes` finds the boxes that are still missing from the boxes of other episodes, with `by_example`.
5. `plans` decides what to track, and `propagation` turns the boxes into a mask in every frame, with the `tracker`.
6. `scoring` scores each track by its `quality`. The `review` page shows the scores and takes the user's corrections.

A prompt is a phrase with a box in one frame. A track is the sequence of one object's masks through one episode.
"""
