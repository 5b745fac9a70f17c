"""Grounding by example: finds objects in the episodes where they have no box, from their boxes in other episodes.

A box that is trusted is an exemplar. Frozen models propose regions for an exemplar, which is slow and cached. The
regions are then compared with all the exemplars, which is fast and repeated whenever an exemplar is added.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from objdream.annotate.found_boxes import Prompts
from objdream.annotate.jobs import Jobs
from objdream.annotate.matching import Match, Query, match, unusual_costs
from objdream.annotate.prompts import DOUBTFUL, Prompt
from objdream.annotate.region_cache import Exemplar, RegionCache
from objdream.annotate.regions import Regions
from objdream.core.config.schema import Config
from objdream.core.data.dataset import Dataset, Episode
from objdream.core.data.phrases import GRIPPER, split_side

SIZES = (384, 768)  # Frames are resized to the first of these at which an object is large enough, or else to the last.
SMALLEST_SIDE = 14
SEARCHED_FRAMES = 5  # An object that is not in the first frame is searched for in others, up to this many in all.
MAX_EXEMPLARS = 24  # for each object
MAX_PROPOSERS = 3  # This many of an object's exemplars may propose regions.
SETTLED_DOUBT = 0.3  # Where the first exemplar leaves less doubt than this, the others propose no regions.

Matches = dict[str, Match | None]  # by object id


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
        self.unusual_costs: dict[str, float] = {}

    def _rivals(self, identity: str) -> Regions | None:
        others = [looks for other, looks in self.looks.items() if other != identity]
        return Regions.join(others) if others else None

    def run(self, dataset: Dataset) -> None:
        """Searches each episode's first frame, and then later frames for the objects that are still missing."""
        missing = {
            episode: {
                prompt.object_id: n
                for n, prompt in enumerate(self.prompts.get(episode.index, ()))
                if prompt.is_open and prompt.object_id in self.exemplars
            }
            for episode in dataset
        }
        for step in range(SEARCHED_FRAMES):
            frames = {episode: len(episode) * step // SEARCHED_FRAMES for episode in missing if missing[episode]}
            # Objects that already have a box in another frame take part too, so that no look-alike gets their regions.
            proposers = {episode: dict.fromkeys(self._unplaced(episode, frames[episode]), 1) for episode in frames}
            matches = self._propose_and_match(frames, proposers)
            if not step:
                self._measure_usual_costs(matches)
            more = {}
            for episode, found in matches.items():
                if unsettled := [
                    identity for identity in missing[episode] if self._may_improve(identity, found[identity])
                ]:
                    more[episode] = proposers[episode] | dict.fromkeys(unsettled, MAX_PROPOSERS)
            for episode, found in (matches | self._propose_and_match(frames, more)).items():
                for identity, n in list(missing[episode].items()):
                    if self._accept(episode, n, frames[episode], found[identity]):
                        del missing[episode][identity]

    def _unplaced(self, episode: Episode, frame: int) -> dict[str, Prompt]:
        """Returns the episode's prompts by object id, for the objects that may be in `frame` at an unknown place."""
        return {
            prompt.object_id: prompt
            for prompt in self.prompts[episode.index]
            if prompt.object_id in self.exemplars and (prompt.is_open or (prompt.box and prompt.frame < frame))
        }

    def _accept(self, episode: Episode, n: int, frame: int, found: Match | None) -> bool:
        """Gives the episode's prompt `n` the box that was found in `frame`, and returns whether it did."""
        if not found:
            return False
        prompt = self.prompts[episode.index][n]
        doubt = found.doubt(self.unusual_costs[prompt.object_id])
        if frame and doubt > DOUBTFUL:  # Every further frame is one more chance of a false match.
            return False
        box = tuple(round(corner, 1) for corner in (found.box * self._frame_sides(episode)).tolist())
        # The object may only have been missed until now, so the earlier frames stay unlabelled.
        before = "unknown" if frame else "hidden"
        changes = {"box": box, "frame": frame, "before": before, "origin": "example", "doubt": doubt}
        self.prompts[episode.index][n] = prompt.model_copy(update=changes)
        return True

    def _measure_usual_costs(self, matches: Mapping[Episode, Matches]) -> None:
        by_object = defaultdict(list)
        for identity, found in itertools.chain.from_iterable(map(dict.items, matches.values())):
            if found:
                by_object[identity].append(found)
        self.unusual_costs = unusual_costs({identity: by_object[identity] for identity in self.exemplars})

    def _may_improve(self, identity: str, found: Match | None) -> bool:
        """Returns whether an object's match is unsettled, and the object has more exemplars to propose regions."""
        is_settled = found and found.doubt(self.unusual_costs[identity]) < SETTLED_DOUBT
        return not is_settled and len(self.exemplars[identity]) > 1

    def _propose_and_match(
        self, frames: Mapping[Episode, int], proposers: Mapping[Episode, Mapping[str, int]]
    ) -> dict[Episode, Matches]:
        """Matches the episodes in `proposers`, which says for each object id how many exemplars propose regions."""
        chosen = {
            episode: {identity: self._nearest_first(identity, episode)[:count] for identity, count in counts.items()}
            for episode, counts in proposers.items()
        }
        requests = {(episode, frames[episode]): [*itertools.chain(*own.values())] for episode, own in chosen.items()}
        matches = {}
        for episode in self.cache.propose(requests, self.size):
            frame = frames[episode]
            prompts = self.prompts[episode.index]
            unplaced = self._unplaced(episode, frame)
            queries = [
                self._query(episode, frame, unplaced[identity], own) for identity, own in chosen[episode].items()
            ]
            known = [prompt.box for prompt in prompts if prompt.box and prompt.frame == frame and not prompt.is_open]
            taken = torch.tensor(known).view(-1, 4) / self._frame_sides(episode)
            matches[episode] = dict(zip(chosen[episode], match(queries, taken), strict=True))
        return matches

    def _nearest_first(self, identity: str, episode: Episode) -> list[Exemplar]:
        """Returns an object's exemplars, beginning with those whose episodes have this episode's instruction."""
        return sorted(self.exemplars[identity], key=lambda known: known.episode.instruction != episode.instruction)

    def _query(self, episode: Episode, frame: int, prompt: Prompt, proposers: Sequence[Exemplar]) -> Query:
        regions = Regions.join([self.cache.proposed(episode, frame, known, self.size) for known in proposers])
        looks = self.looks[prompt.object_id]
        same_task = [known.episode.instruction == episode.instruction for known in self.exemplars[prompt.object_id]]
        places = looks.boxes[same_task] if any(same_task) else looks.boxes
        side, kind = self._side_and_kind(prompt, self.prompts[episode.index])
        return Query(regions, looks, places, self.rivals[prompt.object_id], side, kind)

    def _side_and_kind(self, prompt: Prompt, neighbours: Sequence[Prompt]) -> tuple[str, str]:
        """Returns the `side` and the `kind` of a query for `prompt`. `neighbours` holds all its episode's prompts."""
        if prompt.role == "object":
            return split_side(prompt.phrase)
        # The left hand of a robot that faces the camera is on the right, so only the exemplars tell a gripper's side.
        grippers = [other.object_id for other in neighbours if other.role == "robot" and other.object_id in self.looks]
        grippers.sort(key=lambda identity: float(self.looks[identity].boxes[:, ::2].mean()))
        side = ("left", "right")[grippers.index(prompt.object_id)] if len(grippers) == 2 else ""
        return side, GRIPPER

    def _frame_sides(self, episode: Episode) -> Tensor:
        """Returns the width, height, width and height of the episode's frames, by which a relative box is scaled."""
        return torch.tensor(episode.image_size(self.cache.camera)[::-1]).repeat(2)
