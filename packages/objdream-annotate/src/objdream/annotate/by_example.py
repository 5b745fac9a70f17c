"""Grounding by example: finds objects in the episodes where they have no box, from their boxes in other episodes.

A box that is trusted is an exemplar. Frozen models propose regions for an exemplar, which is slow and cached. The
regions are then compared with all the exemplars, which is fast and repeated whenever an exemplar is added.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from objdream.annotate.jobs import Jobs
from objdream.annotate.matching import Match, Query, match
from objdream.annotate.prompts import Prompt
from objdream.annotate.region_cache import Exemplar, RegionCache
from objdream.annotate.regions import Regions
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import split_side

SIZES = (384, 768)  # Frames are resized to the first of these at which an object is large enough, or else to the last.
SMALLEST_SIDE = 14
SEARCHED_FRAMES = 5  # An object that is not in the first frame is searched for in others, up to this many in all.
MAX_EXEMPLARS = 24  # for each object
MAX_PROPOSERS = 3  # This many of an object's exemplars may propose regions.
SETTLED_DOUBT = 0.1  # Where the first exemplar leaves less doubt than this, the others propose no regions.

Prompts = dict[int, list[Prompt]]


def find_by_example(
    jobs: Jobs, dataset: Dataset, camera: str, config: Config, prompts: Prompts, exemplars: Prompts
) -> Prompts:
    """Returns `prompts` with a box and a doubt for each open prompt whose object is found from its `exemplars`.

    Both hold prompts by episode index, and the exemplars that came first should be listed first. Every process must
    call this function.
    """
    episodes = {episode.index: episode for episode in dataset}
    by_object = defaultdict(list)
    for index, episode_exemplars in exemplars.items():
        for prompt in episode_exemplars:
            if prompt.box and index in episodes:
                by_object[prompt.object_id].append(Exemplar(episodes[index], prompt))
    wanted = {prompt.object_id for index in prompts for prompt in prompts[index] if prompt.is_open}
    cache = RegionCache(jobs, camera, config)
    by_size: defaultdict[int, dict[str, list[Exemplar]]] = defaultdict(dict)
    for identity, own in by_object.items():
        chosen = _choose_exemplars(own)
        by_size[_working_size(chosen[0], camera)][identity] = chosen
    results = {index: list(prompts[index]) for index in prompts}
    for size, group in sorted(by_size.items()):
        if wanted & group.keys():
            _Search(cache, size, group, results).run(dataset)
    return results


def _choose_exemplars(exemplars: list[Exemplar]) -> list[Exemplar]:
    """Returns the exemplars of one object that are used: the user's first one, and then the latest and surest."""
    first, *others = sorted(exemplars, key=lambda exemplar: (not exemplar.prompt.is_from_user, exemplar.prompt.doubt))
    users = [exemplar for exemplar in reversed(others) if exemplar.prompt.is_from_user]
    return [first, *users, *others[len(users) :]][:MAX_EXEMPLARS]


def _working_size(exemplar: Exemplar, camera: str) -> int:
    x0, y0, x1, y1 = exemplar.box
    side = math.sqrt((x1 - x0) * (y1 - y0) / math.prod(exemplar.episode.image_size(camera)))
    return next((size for size in SIZES if side * size >= SMALLEST_SIDE), SIZES[-1])


class _Search:
    """The search for the objects that are seen at one size of frame. It writes what it finds into `prompts`."""

    def __init__(
        self, cache: RegionCache, size: int, exemplars: Mapping[str, list[Exemplar]], prompts: Prompts
    ) -> None:
        """`exemplars` holds each object's exemplars by its id."""
        self.cache = cache
        self.size = size
        self.prompts = prompts
        learnt = cache.learn([exemplar for own in exemplars.values() for exemplar in own], size)
        readable = {identity: [known for known in own if known in learnt] for identity, own in exemplars.items()}
        self.exemplars = {identity: own for identity, own in readable.items() if own}
        self.looks = {
            identity: Regions.join([learnt[known] for known in own]) for identity, own in self.exemplars.items()
        }
        self.rivals = {identity: self._rivals(identity) for identity in self.looks}

    def _rivals(self, identity: str) -> Regions | None:
        others = [looks for other, looks in self.looks.items() if other != identity]
        return Regions.join(others) if others else None

    def run(self, dataset: Dataset) -> None:
        missing = {
            episode: [
                n
                for n, prompt in enumerate(self.prompts.get(episode.index, ()))
                if prompt.is_open and prompt.object_id in self.exemplars
            ]
            for episode in dataset
        }
        for step in range(SEARCHED_FRAMES):
            frames = {episode: len(episode) * step // SEARCHED_FRAMES for episode in missing if missing[episode]}
            for episode, matches in self._match_frames(frames, missing).items():
                for n, found in matches.items():
                    # Every further frame is one more chance of a false match, so a later match must be sure.
                    if found.region and self._accept(episode, n, frames[episode], found):
                        missing[episode].remove(n)

    def _accept(self, episode: Episode, n: int, frame: int, found: Match) -> bool:
        """Gives the episode's prompt `n` the box that was found, unless it is too doubtful. Returns whether it did."""
        assert found.region
        corners = found.region.boxes[0].numpy() * np.tile(episode.image_size(self.cache.camera)[::-1], 2)
        changes = {"box": tuple(corners.round(1).tolist()), "frame": frame, "doubt": round(found.doubt, 3)}
        # The object may only have been missed until now, so the earlier frames stay unlabelled.
        changes |= {"origin": "example", "before": "unknown" if frame else "hidden"}
        prompt = self.prompts[episode.index][n].model_copy(update=changes)
        if frame and prompt.is_doubtful:
            return False
        self.prompts[episode.index][n] = prompt
        return True

    def _match_frames(
        self, frames: Mapping[Episode, int], missing: Mapping[Episode, list[int]]
    ) -> dict[Episode, dict[int, Match]]:
        """Returns the matches in one frame of each episode, by the position of each `missing` prompt."""
        matches: dict[Episode, dict[int, Match]] = {}
        proposers = {
            episode: {n: self.exemplars[self.prompts[episode.index][n].object_id][:1] for n in missing[episode]}
            for episode in frames
        }
        unsettled = list(frames)
        for _ in ("with the first exemplar", "with more of them"):
            requests = {
                (episode, frames[episode]): [exemplar for own in proposers[episode].values() for exemplar in own]
                for episode in unsettled
            }
            readable = self.cache.propose(requests, self.size)
            unsettled = []
            for episode in readable:
                matches[episode] = self._match(episode, frames[episode], proposers[episode])
                widened = {
                    n: self.exemplars[self.prompts[episode.index][n].object_id][:MAX_PROPOSERS]
                    for n, found in matches[episode].items()
                    if found.doubt > SETTLED_DOUBT or not (found.region or frames[episode])
                }
                if proposers[episode] | widened != proposers[episode]:
                    proposers[episode] |= widened
                    unsettled.append(episode)
        return matches

    def _match(self, episode: Episode, frame: int, proposers: Mapping[int, Sequence[Exemplar]]) -> dict[int, Match]:
        prompts = self.prompts[episode.index]
        queries = []
        for n, own in proposers.items():
            regions = Regions.join([self.cache.proposed(episode, frame, exemplar, self.size) for exemplar in own])
            identity = prompts[n].object_id
            queries.append(Query(regions, self.looks[identity], self.rivals[identity], *split_side(prompts[n].phrase)))
        known = [prompt.box for prompt in prompts if prompt.box and prompt.frame == frame and not prompt.is_open]
        taken = torch.tensor(known).view(-1, 4) / torch.tensor(episode.image_size(self.cache.camera)[::-1]).repeat(2)
        return dict(zip(proposers, match(queries, taken), strict=True))
