"""Chooses the exemplars for grounding by example, and reconciles its boxes with those of the last annotation."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from objdream.annotate.corrections import is_discarded, with_drawn_boxes
from objdream.annotate.prompts import Prompt, box_iou
from objdream.core.storage.annotation_status import AnnotationStatus, Review

UNCHANGED_IOU = 0.8  # A box that overlaps the earlier one this much is not worth tracking the episode again.

Prompts = dict[int, list[Prompt]]
Search = Callable[[Prompts, Prompts], Prompts]  # It takes the prompts and the exemplars, and fills in the open prompts.


def find_missing_boxes(
    search: Search, prompts: Prompts, earlier: Mapping[int, Sequence[Prompt]], status: AnnotationStatus
) -> Prompts:
    """Returns what `search` finds for the open prompts whose objects have an exemplar, by episode index.

    `earlier` is the result of the last annotation. A box from there is kept if the new box is almost the same, or if
    its track was accepted in review.
    """
    chains = {
        index: [with_drawn_boxes(prompt, status.corrections.drawn(index, prompt.object_id)) for prompt in own]
        for index, own in prompts.items()
    }
    exemplars = _exemplars(chains, status.review)
    # A box drawn in a later frame corrects a track from there on, so the track still needs its first box.
    wanted = {
        index: [chain[0] if chain[0].frame == 0 else prompt for prompt, chain in zip(own, chains[index], strict=True)]
        for index, own in prompts.items()
    }
    known = {exemplar.object_id for boxes in exemplars.values() for exemplar in boxes}
    targets = [
        (index, n)
        for index, episode_prompts in wanted.items()
        for n, prompt in enumerate(episode_prompts)
        if prompt.is_open and prompt.object_id in known
    ]
    results = search(wanted, exemplars) if targets else {}
    found: Prompts = {}
    for index, n in targets:
        if index not in results:  # The episode could not be read.
            continue
        new = results[index][n]
        old = next((prompt for prompt in earlier.get(index, ()) if prompt.object_id == new.object_id), None)
        discarded = status.corrections.discarded(index, new.object_id)
        if old and old.box and not is_discarded(old, discarded):
            new = _reconciled(new, old, _is_accepted(status, index, old))
        if new != wanted[index][n] and not is_discarded(new, discarded):
            found.setdefault(index, []).append(new)
    return found


def _exemplars(chains: dict[int, list[list[Prompt]]], review: Review) -> Prompts:
    """Returns the trusted boxes among each episode's `chains`, with the most recently corrected episodes last.

    The search tries the earliest exemplars in every episode, so this order lets it reuse most of its work.
    """
    exemplars: Prompts = {}
    for index, episode_chains in chains.items():
        for link in itertools.chain(*episode_chains):
            # An episode is often excluded because its boxes are wrong, but a drawn box was placed deliberately.
            if link.box and not link.is_open and (link.origin == "drawn" or index not in review.excluded):
                exemplars.setdefault(index, []).append(link)
    given = [index for index, links in exemplars.items() if any(link.origin != "drawn" for link in links)]
    order = (*given, *(box.episode for box in review.boxes))
    return {index: exemplars[index] for index in order if index in exemplars}


def _reconciled(new: Prompt, old: Prompt, is_accepted: bool) -> Prompt:
    kept = old.model_dump(include={"box", "frame", "before", "origin"})
    if new.frame == old.frame and box_iou(new.box, old.box) >= UNCHANGED_IOU:
        return new.model_copy(update=kept)
    # Only the acceptance vouches for a box that the search no longer finds, so the track is flagged if that ends.
    return new.model_copy(update=kept | {"doubt": 1.0}) if is_accepted else new


def _is_accepted(status: AnnotationStatus, index: int, prompt: Prompt) -> bool:
    tracks = status.quality.episodes.get(index, ())
    return any(track.object_id == prompt.object_id and track.key in status.accepted for track in tracks)


def with_found_boxes(prompts: Prompts, found: Prompts) -> Prompts:
    """Returns `prompts` with each prompt replaced by the one that `found` has for its object, if there is one."""
    by_track = {(index, prompt.object_id): prompt for index in found for prompt in found[index]}
    return {index: [by_track.get((index, own.object_id), own) for own in prompts[index]] for index in prompts}
