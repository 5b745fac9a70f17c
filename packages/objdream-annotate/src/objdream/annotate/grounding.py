"""Makes tracking prompts from instructions and first frames.

The parser names the objects, and then the detector finds their boxes. The two models are never in memory together.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from objdream.annotate.jobs import Jobs
from objdream.annotate.prompts import DOUBTFUL, Prompt, in_slot_order, with_grippers
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import PhraseBook, canonical, gripper_count, gripper_phrases, slot_indices, split_side
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.pretrained import locate_model
from objdream.core.utils.progress import say


def complete_prompts(
    jobs: Jobs, dataset: Dataset, config: Config, given: dict[int, list[Prompt]], phrases: Sequence[str], detect: bool
) -> dict[int, list[Prompt]]:
    """Returns the prompts of every readable episode in slot order, by episode index.

    An episode that is not in `given` takes its phrases from `phrases`, or else from a given episode with the same
    instruction, or else from the parser. Such an episode gets boxes only if `detect` is true. Every episode gets the
    same number of gripper prompts. `given` holds the prompts that are already known, by episode index.
    """
    camera = dataset.external_camera(config.data.camera)
    book = PhraseBook.collect(
        (episode.instruction, [prompt.as_phrase() for prompt in given[episode.index]])
        for episode in dataset
        if episode.index in given
    )
    remaining = [episode for episode in dataset if episode.index not in given]
    named = {}
    for episode in remaining:
        if texts := list(phrases) or book.unambiguous_phrases(episode.instruction):
            named[episode.index] = texts
    uses_detector = detect and bool(remaining)
    if uses_detector:
        _require_detector(config)  # This fails now, and not after an hour of parsing.
    if unnamed := [episode for episode in remaining if episode.index not in named]:
        named |= parse_phrases(jobs, unnamed, camera, config, required=not (given or named))

    found = {index: [Prompt(phrase=text, box=None) for text in texts] for index, texts in named.items()}
    require_enough_slots(given | found, config)
    if uses_detector:
        wanted = {episode: named[episode.index] for episode in remaining if episode.index in named}
        found = detect_boxes(jobs, wanted, camera, config)
    prompts = given | {
        episode.index: in_slot_order(found[episode.index], episode) for episode in remaining if episode.index in found
    }
    grippers = _usual_grippers(given or prompts, book.grippers if given else None)
    if not given and not grippers:  # Until a box tells the number of grippers, the actions must tell it.
        grippers = tuple(gripper_phrases(1 if uses_detector else gripper_count(dataset[0].actions.shape[1])))
    return {index: with_grippers(index, episode_prompts, grippers) for index, episode_prompts in prompts.items()}


def _require_detector(config: Config) -> None:
    try:
        locate_model(config.annotate.detector)
    except ObjDreamError as error:
        raise ObjDreamError(
            f"{error}. This model is the detector. To do without it, add --draw and draw the boxes yourself", error.code
        ) from error


def _usual_grippers(prompts: dict[int, list[Prompt]], count: int | None) -> tuple[str, ...]:
    """Returns the most common list of gripper phrases, among the episodes that have `count` grippers.

    A user names every gripper at least once, so given boxes tell the count. A detector also finds grippers that are not
    there, so for detected boxes `count` is None, and every episode that has a gripper is considered. If no episode
    qualifies, the result is empty.
    """
    candidates = []
    for episode_prompts in prompts.values():
        grippers = tuple(prompt.phrase for prompt in episode_prompts if prompt.role == "robot")
        if len(grippers) == count or (count is None and grippers):
            candidates.append(grippers)
    return statistics.mode(candidates or [()])


def require_enough_slots(prompts: dict[int, list[Prompt]], config: Config) -> None:
    """Raises an error if an episode has more objects or grippers than the encoder has slots for."""
    for index, episode_prompts in prompts.items():
        try:
            slot_indices([prompt.as_phrase() for prompt in episode_prompts], config.encoder.slots)
        except ObjDreamError as error:
            raise ObjDreamError(f"episode {index}: {error}", error.code) from None


def parse_phrases(
    jobs: Jobs, episodes: Sequence[Episode], camera: str, config: Config, required: bool
) -> dict[int, list[str]]:
    """Returns the object phrases that the parser finds in each episode's instruction, by episode index.

    An instruction that cannot be parsed gets no phrases. If `required` is true and no instruction can be parsed, this
    raises an error.
    """
    from objdream.core.models.parser import PhraseParser  # transformers takes seconds to import.

    def parse(parser: PhraseParser, episode: Episode) -> dict[str, Any]:
        frame = episode.frame(camera, 0)
        try:
            return {"phrases": parser(episode.instruction, frame)}
        except ObjDreamError as error:
            return {"failure": f"episode {episode.index}: {error} (use --phrases or --boxes)"}

    keys = {episode: (episode.fingerprint(camera), episode.instruction, config.annotate.parser) for episode in episodes}
    replies = jobs.run_cached("Parsing instructions", keys, lambda: PhraseParser(config), parse)
    parsed = {index: reply["phrases"] for index, reply in replies.items() if "phrases" in reply}
    unified = unify_wording([episode for episode in episodes if episode.index in replies], parsed)
    failures = {
        episode.instruction: replies[episode.index]["failure"]
        for episode in episodes
        if unified.get(episode.index) == []
    }
    for failure in failures.values():
        if required and not parsed:
            raise ObjDreamError(failure, ErrorCode.INVALID_INSTRUCTION)
        say(f"Note: {failure}.")
    return unified


def unify_wording(episodes: Sequence[Episode], parsed: dict[int, list[str]]) -> dict[int, list[str]]:
    """Gives all episodes with the same instruction the phrases that the parser returned most often for it.

    Returns the phrases by episode index, with an empty list where the instruction was never parsed. Each episode keeps
    the "left" and "right" of its parsed phrases, because the layout differs between episodes. `parsed` holds the
    parser's phrases by episode index.
    """
    wordings: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for episode in episodes:
        if episode.index in parsed:
            wording = tuple(split_side(phrase)[1] for phrase in parsed[episode.index])
            wordings[canonical(episode.instruction)][wording] += 1
    unified = {}
    for episode in episodes:
        counts = wordings[canonical(episode.instruction)]
        names = counts.most_common(1)[0][0] if counts else ()
        sides_and_names = [split_side(phrase) for phrase in parsed.get(episode.index, ())]
        if len(sides_and_names) == len(names):
            sides = [side for side, _ in sides_and_names]
        else:
            sides = [next((side for side, other in sides_and_names if other == name), "") for name in names]
        unified[episode.index] = [f"{side} {name}".strip() for side, name in zip(sides, names, strict=True)]
    return unified


def detect_boxes(jobs: Jobs, phrases: dict[Episode, list[str]], camera: str, config: Config) -> dict[int, list[Prompt]]:
    """Runs the detector, and returns prompts for each episode's phrases and grippers, by episode index."""
    # These import transformers and torchvision, which take seconds.
    from objdream.annotate.detector import Detector
    from objdream.annotate.locating import locate_objects

    def detect(detector: Detector, episode: Episode) -> list[dict[str, Any]]:
        found = locate_objects(detector, episode, camera, phrases[episode], config.annotate.detector_threshold)
        return [prompt.model_dump() for prompt in found]

    settings = config.annotate.detector, config.annotate.detector_threshold
    keys = {episode: (episode.fingerprint(camera), texts, settings) for episode, texts in phrases.items()}
    found = jobs.run_cached("Finding objects", keys, lambda: Detector(config), detect)
    return _trust_best_boxes({index: [Prompt(**fields) for fields in stored] for index, stored in found.items()})


def _trust_best_boxes(prompts: dict[int, list[Prompt]]) -> dict[int, list[Prompt]]:
    """Returns the prompts with each phrase's surest box not doubtful, so that it can be an exemplar for the others."""
    boxed = (prompt for episode_prompts in prompts.values() for prompt in episode_prompts if prompt.box)
    best = {prompt.phrase: prompt for prompt in sorted(boxed, key=lambda prompt: -prompt.doubt)}

    def trusted(prompt: Prompt) -> Prompt:
        is_best = prompt is best.get(prompt.phrase)
        return prompt.model_copy(update={"doubt": min(prompt.doubt, DOUBTFUL)}) if is_best else prompt

    return {index: list(map(trusted, episode_prompts)) for index, episode_prompts in prompts.items()}
