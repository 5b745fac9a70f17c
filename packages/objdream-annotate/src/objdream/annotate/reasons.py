"""Explains each reason that the quality score can give for a track."""

NO_MASKS = "no masks"
NOT_TRACKED = "not tracked"
UNCHECKED = frozenset({NO_MASKS, NOT_TRACKED})
"""The reasons which say that a track has too few masks to be judged. They do not flag it."""

REASONS = {
    "lost": "The mask vanishes while its object seems to be in view, so draw a box where you can see the object again.",
    "jumped": "The mask moves further in one frame than its speed explains, so draw a box on the object in that frame.",
    "swapped": "The mask lands on the object of another track, so draw a box on each of the two objects in that frame.",
    "leaked": "The mask spreads beyond its object, so draw a tight box on the object where the mask starts to grow.",
    "up the arm": "The gripper's mask takes in the arm, so draw a box on a frame that shows the whole gripper.",
    "on the background": "The mask covers scenery that has not moved, so draw a box on the object in that frame.",
    "left behind": "The mask stays in place while its object moves away, so draw a box on the object in its new place.",
    "drifted": "The mask has slid onto something of another colour, so draw a box on the object in that frame.",
    "unlike other episodes": (
        "The mask has other colours than this object has in other episodes, so draw the box again if it is on the "
        "wrong thing."
    ),
    "not found": "The object has no box in this episode, so draw one on a frame that shows it.",
    NOT_TRACKED: (
        "The object has a mask only up to the episode's last box, which training uses, so look at that mask and draw "
        "a box if you want the object followed."
    ),
    NO_MASKS: (
        "This episode is beyond the limit of annotate.masked_episodes and trains the actions only, so draw a box if "
        "you want it to have masks."
    ),
}
"""One sentence for each reason, which says what is wrong and what to do about it."""
