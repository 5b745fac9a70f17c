"""Decides which episodes get masks, and the prompts from which each of them is tracked."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from objdream.annotate.corrections import with_drawn_boxes
from objdream.annotate.prompts import MaskedEpisodes, Prompt
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import mention_order
from objdream.core.storage.review import Corrections
from objdream.core.utils.files import digest

NO_BOX = "-"  # The hash of a track that has no box, and therefore no masks.


class TrackingPlan(NamedTuple):
    """The prompts from which one episode is tracked, and how far it is tracked."""

    prompts: list[list[Prompt]]
    """One chain of prompts for each object, in frame order. A later prompt restarts the object's track."""
    length: int
    """The number of frames to track, counted from the start of the episode."""
    absent: Collection[str] = ()
    """The ids of the objects that are never seen in the episode."""

    def labelled(self, frames: int) -> np.ndarray:
        """Returns a bool mask [frames, N], which is true where the annotation has a label for a frame and object.

        `frames` is the episode's length.
        """
        starts = []
        for first, *_ in self.prompts:
            if not first.box:
                starts.append(0 if first.object_id in self.absent else frames)
            else:
                starts.append(first.frame if first.before == "unknown" else 0)
        rows = np.arange(frames)[:, None]
        return (rows >= np.array(starts, int)) & (rows < self.length)

    def hash(self, camera: str, config: Config) -> str:
        """Returns a hash of the plan and of the settings that affect its masks."""
        prompts = [prompt.as_given() for prompt in itertools.chain(*self.prompts)]
        for prompt in prompts:
            if prompt["before"] == "hidden":  # The hashes of format version 1 do not have this default.
                del prompt["before"]
        absent = [n for n, chain in enumerate(self.prompts) if chain[0].object_id in self.absent]
        return digest((prompts, camera, self.length, *absent), _settings(config))

    def track_hashes(self, config: Config) -> list[str]:
        """Returns a hash of each track's boxes and of the settings, which ignores the object's phrase and position."""
        boxes = [[(prompt.frame, prompt.box) for prompt in chain if prompt.box] for chain in self.prompts]
        return [digest(own, self.length, _settings(config)) if own else NO_BOX for own in boxes]


def _settings(config: Config) -> tuple[object, ...]:
    annotate = config.annotate
    return annotate.tracker, annotate.tracker_size, annotate.memory_frames, annotate.growth_penalty


def select_episodes(
    dataset: Dataset,
    prompts: dict[int, list[Prompt]],
    corrections: Corrections,
    config: Config,
    earlier: MaskedEpisodes,
) -> MaskedEpisodes:
    """Chooses which of the episodes that have a box get masks, within the limits of the `annotate` settings.

    The episodes in `earlier` are chosen first, then those with a box from the user. Within each group, the choice is
    spaced evenly over the dataset.
    """
    own = {
        index
        for index in prompts
        for prompt in prompts[index]
        if (prompt.box and prompt.is_from_user) or corrections.drawn(index, prompt.object_id)
    }
    lengths = {
        episode.index: len(episode)
        for episode in dataset
        if episode.index in own or any(prompt.box for prompt in prompts[episode.index])
    }
    limit = config.annotate.tracked_episodes
    if not limit and config.annotate.tracked_frames and lengths:
        limit = max(1, round(config.annotate.tracked_frames / statistics.mean(lengths.values())))
    tracked = _choose(list(lengths), limit, set(earlier.tracked), own)
    untracked = [index for index in lengths if index not in tracked]
    masked = _choose(untracked, config.annotate.masked_episodes, set(earlier.masked), own)
    return MaskedEpisodes(tracked=sorted(tracked), masked=sorted(masked))


def _choose(indices: list[int], limit: int | None, *preferred: set[int]) -> set[int]:
    chosen: set[int] = set()
    for group in (*preferred, set(indices)):
        left = [index for index in indices if index in group and index not in chosen]
        count = min(len(left), (limit or len(indices)) - len(chosen))
        chosen |= {left[round(position)] for position in np.linspace(0, len(left) - 1, count)}
    return chosen


def make_plans(
    dataset: Dataset, prompts: dict[int, list[Prompt]], corrections: Corrections, selection: MaskedEpisodes
) -> dict[Episode, TrackingPlan]:
    """Returns each episode's tracking plan. An episode with a box that was drawn in review is tracked in full."""
    tracked = set(selection.tracked)
    masked = set(selection.masked)
    chains: dict[Episode, list[list[Prompt]]] = {episode: [] for episode in dataset}
    for episode, episode_chains in chains.items():
        for prompt in prompts[episode.index]:
            drawn = [box for box in corrections.drawn(episode.index, prompt.object_id) if box.frame < len(episode)]
            episode_chains.append(with_drawn_boxes(prompt, drawn))
            if drawn:
                tracked.add(episode.index)
    places = _usual_places(chains.values())
    plans = {}
    for episode, episode_chains in chains.items():
        own = prompts[episode.index]
        length = 0
        if episode.index in tracked:
            length = len(episode)
        elif episode.index in masked:
            length = max((prompt.frame + 1 for prompt in own if prompt.box), default=0)
        absent = {prompt.object_id for prompt in own if (episode.index, prompt.object_id) in corrections.absent}
        ordered = [episode_chains[n] for n in _slot_order(own, episode.instruction, places)]
        plans[episode] = TrackingPlan(ordered, length, absent)
    return plans


def _usual_places(episodes: Collection[list[list[Prompt]]]) -> dict[str, float]:
    """Returns the median horizontal centre of each object's first box, by object id."""
    centres = defaultdict(list)
    for first, *_ in itertools.chain(*episodes):
        if first.box:
            centres[first.object_id].append(statistics.mean(first.box[::2]))
    return {identity: statistics.median(values) for identity, values in centres.items()}


def _slot_order(prompts: list[Prompt], instruction: str, places: dict[str, float]) -> list[int]:
    """Returns the positions of an episode's prompts in slot order, which review may have upset.

    Grippers that were given or detected are in order already. Any others go from left to right by their usual `places`.
    """
    objects = [n for n, prompt in enumerate(prompts) if prompt.role == "object"]
    robots = [n for n, prompt in enumerate(prompts) if prompt.role == "robot"]
    is_ordered = all(prompts[n].box and prompts[n].origin != "example" for n in robots)
    if not is_ordered and all(prompts[n].object_id in places for n in robots):
        robots.sort(key=lambda n: places[prompts[n].object_id])
    return [objects[rank] for rank in mention_order([prompts[n].phrase for n in objects], instruction)] + robots
