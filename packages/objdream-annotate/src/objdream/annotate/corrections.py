"""Applies the corrections made in review to the prompts that a boxes file, the parser or the detector gave."""

from collections.abc import Mapping, Sequence

from objdream.annotate.prompts import Prompt, box_iou
from objdream.core.storage.review import Corrections, ObjectEdit, PlacedBox, Review

SAME_MISTAKE_IOU = 0.5  # A model's box that overlaps a discarded box this much repeats the mistake.


def corrected(prompts: Mapping[int, Sequence[Prompt]], review: Review) -> dict[int, list[Prompt]]:
    """Returns each episode's prompts with objects added, renamed and removed, and without the discarded boxes.

    An object that is marked absent has no box, and is not searched for. `with_drawn_boxes` adds the drawn boxes.
    """
    corrections = Corrections(review)

    def correct(index: int, prompt: Prompt) -> Prompt:
        if (index, prompt.object_id) in corrections.absent:
            return prompt.without_box("drawn")
        is_wrong = is_discarded(prompt, corrections.discarded(index, prompt.object_id))
        return prompt.without_box() if is_wrong else prompt

    return {
        index: [correct(index, prompt) for prompt in _edited(index, given, review.edits, corrections)]
        for index, given in prompts.items()
    }


def _edited(index: int, given: Sequence[Prompt], edits: Sequence[ObjectEdit], corrections: Corrections) -> list[Prompt]:
    """Returns one episode's prompts after the `edits`. An object that is removed and added again keeps its box."""
    objects = {prompt.object_id: prompt for prompt in given}
    for edit in edits:
        if edit.episode not in (None, index):
            continue
        if edit.change == "add":
            objects.setdefault(
                edit.object_id, Prompt(phrase=edit.phrase, role=edit.role, box=None, object_id=edit.object_id)
            )
        if edit.change != "remove" and edit.object_id in objects:
            objects[edit.object_id] = objects[edit.object_id].model_copy(update={"phrase": edit.phrase})
    return [prompt for prompt in objects.values() if not corrections.is_removed(index, prompt.object_id)]


def is_discarded(prompt: Prompt, discarded: Sequence[PlacedBox]) -> bool:
    """Returns whether the prompt's box is one of the `discarded` boxes of its track, or a model's near copy of one."""
    return any(
        prompt.frame == wrong.frame
        and (prompt.box == wrong.box if prompt.is_from_user else box_iou(prompt.box, wrong.box) > SAME_MISTAKE_IOU)
        for wrong in discarded
    )


def with_drawn_boxes(prompt: Prompt, drawn: Sequence[PlacedBox]) -> list[Prompt]:
    """Returns the chain of prompts from which an object is tracked, given its `drawn` boxes in frame order.

    The prompt's own box starts the chain only if it comes before every drawn box, and is not doubtful.
    """
    if not drawn:
        return [prompt]
    common = {"before": "unknown", "origin": "drawn", "doubt": 0.0}
    chain = [prompt.model_copy(update=common | {"box": box.box, "frame": box.frame}) for box in drawn]
    is_kept = prompt.box and prompt.frame < drawn[0].frame and not prompt.is_doubtful
    return [prompt, *chain] if is_kept else chain
