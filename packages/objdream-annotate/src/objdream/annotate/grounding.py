"""From instructions and first frames to prompts: the parser, then the detector, never in memory together."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from objdream.annotate.jobs import Jobs
from objdream.annotate.prompts import Prompt, in_slot_order, with_grippers
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import GRIPPER, PhraseBook, canonical, slot_indices, split_side
from objdream.core.errors import ObjDreamError
from objdream.core.models.pretrained import locate_model
from objdream.core.utils.progress import say


def complete_prompts(
    jobs: Jobs, dataset: Dataset, config: Config, given: dict[int, list[Prompt]], phrases: Sequence[str], detect: bool
) -> dict[int, list[Prompt]]:
    """Every episode's, in slot order. Without `detect`, an episode that `given` lacks gets phrases and no boxes."""
    camera = dataset.external_camera(config.data.camera)
    book = PhraseBook.collect(
        (episode.instruction, [prompt.as_phrase() for prompt in given[episode.index]])
        for episode in dataset
        if episode.index in given
    )
    rest = [episode for episode in dataset if episode.index not in given]
    named = {each.index: texts for each in rest if (texts := list(phrases) or book.settled(each.instruction))}
    if detect := detect and bool(rest):
        try:
            locate_model(config.annotate.detector)  # fail now, not after an hour of parsing
        except ObjDreamError as error:
            raise ObjDreamError(f"{error}. Or do without it: add --draw, and draw the boxes yourself") from error
    if unnamed := [episode for episode in rest if episode.index not in named]:
        named |= parse_phrases(jobs, unnamed, camera, config, needed=not (given or named))
    found = {index: [Prompt(phrase=text, box=None) for text in texts] for index, texts in named.items()}
    check_room(given | found, config)
    if detect:
        found = detect_boxes(jobs, {each: named[each.index] for each in rest if each.index in named}, camera, config)
    elif rest:
        say(f"Episodes without boxes train the actions only: {len(rest)} of {len(dataset)}.")
    prompts = given | {each.index: in_slot_order(found[each.index], each) for each in rest if each.index in found}

    # A user names every gripper at least once. A detector also finds some that are not there.
    robots = [tuple(each.phrase for each in own if each.role == "robot") for own in (given or prompts).values()]
    robots = [each for each in robots if (len(each) == book.grippers if given else each)] or [(GRIPPER,)]
    grippers = statistics.mode(robots)
    return {index: with_grippers(index, own, grippers) for index, own in prompts.items()}


def check_room(prompts: dict[int, list[Prompt]], config: Config) -> None:
    for index, own in prompts.items():
        try:
            slot_indices([prompt.as_phrase() for prompt in own], config.encoder.slots)
        except ObjDreamError as error:
            raise ObjDreamError(f"episode {index}: {error}") from None


def parse_phrases(
    jobs: Jobs, episodes: Sequence[Episode], camera: str, config: Config, needed: bool
) -> dict[int, list[str]]:
    """An instruction that cannot be parsed gets no objects. It is an error if none can, and some are `needed`."""
    from objdream.core.models.parser import PhraseParser

    def parse(parser: PhraseParser, episode: Episode) -> dict[str, Any]:
        frame = episode.frame(camera, 0)
        try:
            return {"phrases": parser(episode.instruction, frame)}
        except ObjDreamError as error:
            return {"failure": f"episode {episode.index}: {error} with --phrases or --boxes"}

    keys = {each: (each.fingerprint(camera), each.instruction, config.annotate.parser) for each in episodes}
    replies = jobs.remembered("Parsing instructions", keys, lambda: PhraseParser(config), parse)
    parsed = {index: reply["phrases"] for index, reply in replies.items() if "phrases" in reply}
    unified = unify_wording([episode for episode in episodes if episode.index in replies], parsed)
    failures = {each.instruction: replies[each.index]["failure"] for each in episodes if unified.get(each.index) == []}
    for failure in failures.values():
        if needed and not parsed:
            raise ObjDreamError(failure)
        say(f"Note: {failure}.")
    return unified


def unify_wording(episodes: Sequence[Episode], parsed: dict[int, list[str]]) -> dict[int, list[str]]:
    """Give the episodes of one instruction its commonest wording, but let each keep its left and right."""
    wordings: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for episode in (episode for episode in episodes if episode.index in parsed):
        wordings[canonical(episode.instruction)][tuple(split_side(each)[1] for each in parsed[episode.index])] += 1
    unified = {}
    for episode in episodes:
        [(names, _)] = wordings[canonical(episode.instruction)].most_common(1) or [((), 0)]
        own = [split_side(phrase) for phrase in parsed.get(episode.index, ())]
        if len(own) == len(names):
            sides = [side for side, _ in own]
        else:
            sides = [next((side for side, named in own if named == name), "") for name in names]
        unified[episode.index] = [f"{side} {name}".strip() for side, name in zip(sides, names, strict=True)]
    return unified


def detect_boxes(jobs: Jobs, phrases: dict[Episode, list[str]], camera: str, config: Config) -> dict[int, list[Prompt]]:
    from objdream.annotate.detector import Detector
    from objdream.annotate.locating import locate_objects

    def detect(detector: Detector, episode: Episode) -> list[dict[str, Any]]:
        found = locate_objects(detector, episode, camera, phrases[episode], config.annotate.detector_threshold)
        return [prompt.model_dump() for prompt in found]

    settings = config.annotate.detector, config.annotate.detector_threshold
    keys = {episode: (episode.fingerprint(camera), own, settings) for episode, own in phrases.items()}
    found = jobs.remembered("Finding objects", keys, lambda: Detector(config), detect)
    return {index: [Prompt(**each) for each in own] for index, own in found.items()}
