"""From instructions and first frames to prompts: the parser, then the detector, never in memory together."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from objdream.annotate.prompts import Prompt
from objdream.core.config import Config
from objdream.core.data.dataset import Episode
from objdream.core.errors import ObjDreamError
from objdream.core.phrases import canonical, split_side
from objdream.core.progress import progress


def parse_phrases(episodes: Sequence[Episode], camera: str, config: Config) -> dict[int, list[str]]:
    from objdream.core.nn.parser import PhraseParser

    parser, parsed = PhraseParser(config), {}
    with progress("Parsing instructions", len(episodes)) as advance:
        for episode in episodes:
            frame = next(episode.stream(camera))
            try:
                parsed[episode.index] = parser(episode.instruction, frame)
            except ObjDreamError as error:
                raise ObjDreamError(f"episode {episode.index}: {error} with --phrases or --boxes") from error
            advance()
    return unify_wording(episodes, parsed)


def unify_wording(episodes: Sequence[Episode], parsed: dict[int, list[str]]) -> dict[int, list[str]]:
    """Give the episodes of one instruction its commonest wording, but let each keep its left and right."""
    wordings: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for episode in episodes:
        wordings[canonical(episode.instruction)][tuple(split_side(each)[1] for each in parsed[episode.index])] += 1
    unified = {}
    for episode in episodes:
        [(names, _)] = wordings[canonical(episode.instruction)].most_common(1)
        own = [split_side(phrase) for phrase in parsed[episode.index]]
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
