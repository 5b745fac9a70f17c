"""Each episode's objects: phrases, masks, geometry and visibility."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from objdream.core.config.schema import Config
from objdream.core.data.masks import BOX, decode_mask, encode_mask, mask_geometry
from objdream.core.data.phrases import Phrase
from objdream.core.errors import ObjDreamError
from objdream.core.storage.annotation_status import AnnotationStatus
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.utils.files import digest

if TYPE_CHECKING:
    from objdream.core.data.dataset import Episode

KIND = "annotation"
_TENSORS = ("labelled", "geometry", "edges", "offsets")


@dataclass(frozen=True, eq=False)
class Annotation:
    """N objects over the T frames of one episode, in the video's own pixels."""

    objects: Sequence[Phrase]
    camera: str
    size: tuple[int, int]  # height, width
    labelled: np.ndarray  # bool [T, N]: false where nothing is known, which is not the same as invisible
    geometry: np.ndarray  # float32 [T, N, 7], laid out as in `objdream.core.data.masks`
    edges: np.ndarray  # int32: every mask's run-length form, end to end
    offsets: np.ndarray  # int64 [T * N + 1]: where each mask starts in `edges`
    flagged: Sequence[int] = ()  # the tracks that the quality score doubts and no review has accepted

    @classmethod
    def from_masks(
        cls, objects: Sequence[Phrase], camera: str, size: tuple[int, int], labelled: np.ndarray, masks: Iterable[Any]
    ) -> Self:
        """`masks` yields bool [N, H, W] for the first frames, or all, and is never held whole."""
        frames, count = labelled.shape
        geometry = mask_geometry(np.zeros((frames, count, 1, 1), bool))
        runs = [np.zeros(0, np.int32)] * (frames * count + 1)
        for t, frame_masks in enumerate(masks):
            geometry[t] = mask_geometry(frame_masks)
            runs[1 + t * count : 1 + (t + 1) * count] = map(encode_mask, frame_masks)
        return cls(objects, camera, size, labelled, geometry, np.concatenate(runs), np.cumsum(list(map(len, runs))))

    @property
    def is_gripper(self) -> np.ndarray:
        """bool [N]."""
        return np.array([phrase.role == "robot" for phrase in self.objects], bool)

    @property
    def phrases(self) -> list[str]:
        return [phrase.text for phrase in self.objects]

    @property
    def trusted(self) -> np.ndarray:
        """bool [T, N]: what training learns from."""
        return self.labelled & ~np.isin(np.arange(len(self.objects)), self.flagged)

    @property
    def visible(self) -> np.ndarray:
        """bool [T, N]."""
        return self.geometry[..., -1] > 0

    @property
    def boxes(self) -> np.ndarray:
        """float32 [T, N, 4]: x0, y0, x1, y1 in pixels, and zeros where the object is not visible."""
        return np.round(self.geometry[..., BOX] * np.tile(self.size[::-1], 2)).astype(np.float32)

    @cached_property
    def masks(self) -> np.ndarray:
        """bool [T, N, H, W]."""
        return self.masks_at(range(len(self.labelled)))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that training takes from the annotation."""
        sums = [zlib.crc32(part.tobytes()) for part in (self.trusted, self.edges, self.offsets)]
        return digest([phrase.model_dump() for phrase in self.objects], self.size, sums)

    def head(self, frames: int) -> Self:
        """Returns the annotation of the first so many frames."""
        return replace(self, labelled=self.labelled[:frames], geometry=self.geometry[:frames])

    def masks_at(self, frames: Sequence[int] | np.ndarray) -> np.ndarray:
        """bool [len(frames), N, H, W]."""
        masks = np.zeros((len(frames), len(self.objects), *self.size), bool)
        for row, n in np.ndindex(masks.shape[:2]):
            masks[row, n] = decode_mask(self.runs(frames[row], n), self.size)
        return masks

    def runs(self, frame: int, track: int) -> np.ndarray:
        """One mask's run-length form."""
        at = frame * len(self.objects) + track
        return self.edges[self.offsets[at] : self.offsets[at + 1]]

    def save(self, path: Path, config: Config, parents: dict[str, str]) -> None:
        info = {"objects": [each.model_dump() for each in self.objects], "camera": self.camera, "size": self.size}
        header = Header(kind=KIND, config=config, parents=parents, info=info)
        save_artifact(path, header, {name: getattr(self, name) for name in _TENSORS})

    @classmethod
    def load(cls, path: Path) -> Self:
        info, tensors = read_header(path, KIND).info, read_tensors(path)
        if set(tensors) != set(_TENSORS):
            raise ObjDreamError(f"{path} holds {sorted(tensors)} in place of {sorted(_TENSORS)}: annotate again")
        return cls([Phrase(**each) for each in info["objects"]], info["camera"], tuple(info["size"]), **tensors)


def annotation_path(run: Path, episode: int) -> Path:
    return run / "annotations" / f"episode_{episode:06d}.safetensors"


class Annotations(Mapping[int, Annotation]):
    """A run's annotations by episode index, each read when it is asked for."""

    def __init__(self, run: Path) -> None:
        files = sorted((run / "annotations").glob("episode_*.safetensors"))
        self.paths = {int(file.stem.removeprefix("episode_")): file for file in files}
        self.status = AnnotationStatus(run)

    def __getitem__(self, episode: int) -> Annotation:
        return replace(Annotation.load(self.paths[episode]), flagged=self.status.flagged(episode))

    def current(self, episode: "Episode", camera: str) -> Header:
        """The header of an episode's annotation, which must be of its present video."""
        path = self.paths.get(episode.index)
        if not path or (header := read_header(path)).parents["episode"] != episode.fingerprint(camera):
            raise ObjDreamError(
                f"episode {episode.index} has no annotation of its present {camera} video: "
                f"run `objdream annotate --camera {camera}`"
            )
        return header

    def __contains__(self, episode: object) -> bool:
        return episode in self.paths

    def __iter__(self) -> Iterator[int]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def load_annotations(run: str | Path) -> Annotations:
    annotations = Annotations(Path(run).expanduser())
    if not annotations:
        raise ObjDreamError(f"{run} has no annotations: run `objdream annotate DATASET`")
    return annotations
