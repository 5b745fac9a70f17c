"""Explains the reasons that come from a track's boxes. `reasons` explains those that come from its masks."""

DOUBTFUL_BOX = "doubtful box"
ABSENT = "absent"

BOX_REASONS = {
    DOUBTFUL_BOX: (
        "A model placed the first box and is unsure of it, so accept the track if it is on the right object, or draw "
        "the box, which also helps the other episodes."
    ),
    ABSENT: "You marked the object as not in this episode, so training learns that it is invisible here.",
}
