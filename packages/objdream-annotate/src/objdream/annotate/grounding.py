"""From instructions and first frames to prompts: the parser, then the detector, never in memory together."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from objdream.annotate.prompts import Prompt, in_slot_order, with_grippers
from objdream.core.config import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.errors import ObjDreamError
from objdream.core.nn.pretrained import locate
from objdream.core.phrases import GRIPPER, PhraseBook, canonical, split_side
from objdream.core.progress import progress, say


def complete_prompts(
    dataset: Dataset, camera: str, config: Config, given: dict[int, list[Prompt]], phrases: Sequence[str], detect: bool
) -> dict[int, list[Prompt]]:
    """Every episode's, in slot order. Without `detect`, an episode that `given` lacks gets phrases and no boxes."""
    book = PhraseBook.collect(
        (episode.instruction, [prompt.as_phrase() for prompt in given[episode.index]])
        for episode in dataset
        if episode.index in given
    )
    rest = [episode for episode in dataset if episode.index not in given]
    named = {each.index: texts for each in rest if (texts := list(phrases) or book.settled(each.instruction))}
    if detect := detect and bool(rest):
        locate(config.annotate.detector)  # fail now, not after an hour of parsing
    if unnamed := [episode for episode in rest if episode.index not in named]:
        named |= parse_phrases(unnamed, camera, config)
    if detect:
        found = detect_boxes(rest, named, camera, config)
    else:
        found = {index: [Prompt(phrase=text, box=None) for text in texts] for index, texts in named.items()}
        if rest:
            say(f"Episodes without boxes train the actions only: {len(rest)} of {len(dataset)}.")
    prompts = given | {each.index: in_slot_order(found[each.index], each) for each in rest}

    # A user names every gripper at least once. A detector also finds some that are not there.
    robots = [tuple(each.phrase for each in own if each.role == "robot") for own in (given or prompts).values()]
    robots = [each for each in robots if (len(each) == book.grippers if given else each)] or [(GRIPPER,)]
    grippers = statistics.mode(robots)
    return {index: with_grippers(index, own, grippers) for index, own in prompts.items()}


def parse_phrases(episodes: Sequence[Episode], camera: str, config: Config) -> dict[int, list[str]]:
    from objdream.core.nn.parser import PhraseParser

    parser, parsed, failures = PhraseParser(config), {}, {}
    with progress("Parsing instructions", len(episodes)) as advance:
        for episode in episodes:
            frame = next(episode.stream(camera))
            try:
                parsed[episode.index] = parser(episode.instruction, frame)
            except ObjDreamError as error:
                failures[episode] = error
            advance()
    understood = {canonical(episode.instruction) for episode in episodes if episode.index in parsed}
    for episode, failure in failures.items():
        if canonical(episode.instruction) not in understood:
            raise ObjDreamError(f"episode {episode.index}: {failure} with --phrases or --boxes")
    return unify_wording(episodes, parsed)


def unify_wording(episodes: Sequence[Episode], parsed: dict[int, list[str]]) -> dict[int, list[str]]:
    """Give the episodes of one instruction its commonest wording, but let each keep its left and right."""
    wordings: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for episode in (episode for episode in episodes if episode.index in parsed):
        wordings[canonical(episode.instruction)][tuple(split_side(each)[1] for each in parsed[episode.index])] += 1
    unified = {}
    for episode in episodes:
        [(names, _)] = wordings[canonical(episode.instruction)].most_common(1)
        own = [split_side(phrase) for phrase in parsed.get(episode.index, ())]
        if len(own) == len(names):
            sides = [side for side, _ in own]
        else:
            sides = [next((side for side, named in own if named == name), "") for name in names]
        unified[episode.index] = [f"{side} {name}".strip() for side, name in zip(sides, names, strict=True)]
    return unified


def detect_boxes(
    episodes: Sequence[Episode], phrases: dict[int, list[str]], camera: str, config: Config
) -> dict[int, list[Prompt]]:
    from objdream.annotate.detector import Detector

    detector, prompts = Detector(config), {}
    with progress("Finding objects", len(episodes)) as advance:
        for episode in episodes:
            prompts[episode.index] = detector(next(episode.stream(camera)), phrases[episode.index])
            advance()
    return prompts
