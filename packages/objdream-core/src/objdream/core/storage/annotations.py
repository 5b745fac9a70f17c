"""Stores the annotation of every episode: its objects' phrases, masks, geometry and visibility."""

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
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.annotation_status import AnnotationStatus
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.utils.files import digest

if TYPE_CHECKING:
    from objdream.core.data.dataset import Episode

KIND = "annotation"
_TENSORS = ("labelled", "geometry", "edges", "offsets")


@dataclass(frozen=True, eq=False)
class Annotation:
    """The masks and geometry of N objects over the T frames of one episode, at the video's resolution."""

    objects: Sequence[Phrase]
    camera: str
    size: tuple[int, int]
    """The height and width of the video, in pixels."""
    labelled: np.ndarray
    """Whether an object is annotated in a frame, bool [T, N]. False means unknown, and does not mean invisible."""
    geometry: np.ndarray
    """Every object's centre, box and area, float32 [T, N, 7], in the layout of `objdream.core.data.masks`."""
    edges: np.ndarray
    """The run-length encodings of all masks, concatenated into one int32 array."""
    offsets: np.ndarray
    """The position in `edges` at which every mask starts, int64 [T * N + 1]."""
    flagged: Sequence[int] = ()
    """The indices of the tracks that have a low quality score and were not accepted in review."""

    @classmethod
    def from_masks(
        cls, objects: Sequence[Phrase], camera: str, size: tuple[int, int], labelled: np.ndarray, masks: Iterable[Any]
    ) -> Self:
        """Builds an annotation from `masks`, which yields bool [N, H, W] for one frame after another.

        `size` is the video's (height, width). `labelled`, bool [T, N], says whether each object is annotated in each
        frame.

        `masks` may stop before the last frame. The masks are encoded as they arrive, so they are never all in memory.
        """
        frames, count = labelled.shape
        geometry = mask_geometry(np.zeros((frames, count, 1, 1), bool))
        runs = [np.zeros(0, np.int32)] * (frames * count + 1)
        for t, frame_masks in enumerate(masks):
            geometry[t] = mask_geometry(frame_masks)
            runs[1 + t * count : 1 + (t + 1) * count] = map(encode_mask, frame_masks)
        return cls(objects, camera, size, labelled, geometry, np.concatenate(runs), np.cumsum(list(map(len, runs))))

    @property
    def is_gripper(self) -> np.ndarray:
        """Whether each object is one of the robot's grippers, bool [N]."""
        return np.array([phrase.role == "robot" for phrase in self.objects], bool)

    @property
    def phrases(self) -> list[str]:
        return [phrase.text for phrase in self.objects]

    @property
    def trusted(self) -> np.ndarray:
        """The labels that training uses, bool [T, N]. They are those in `labelled` whose track is not flagged."""
        return self.labelled & ~np.isin(np.arange(len(self.objects)), self.flagged)

    @property
    def visible(self) -> np.ndarray:
        """Whether an object has a non-empty mask in a frame, bool [T, N]."""
        return self.geometry[..., -1] > 0

    @property
    def boxes(self) -> np.ndarray:
        """The boxes as x0, y0, x1, y1 in pixels, float32 [T, N, 4]. The box of an invisible object is all zeros."""
        return np.round(self.geometry[..., BOX] * np.tile(self.size[::-1], 2)).astype(np.float32)

    @cached_property
    def masks(self) -> np.ndarray:
        """All the decoded masks, bool [T, N, H, W]. `masks_at` needs less memory."""
        return self.masks_at(range(len(self.labelled)))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything in the annotation that affects training."""
        sums = [zlib.crc32(part.tobytes()) for part in (self.trusted, self.edges, self.offsets)]
        return digest([phrase.model_dump() for phrase in self.objects], self.size, sums)

    def truncated(self, frames: int) -> Self:
        """Returns the annotation cut down to its first `frames` frames."""
        return replace(self, labelled=self.labelled[:frames], geometry=self.geometry[:frames])

    def masks_at(self, frames: Sequence[int] | np.ndarray) -> np.ndarray:
        """Decodes the masks of the given frames, as bool [len(frames), N, H, W]."""
        masks = np.zeros((len(frames), len(self.objects), *self.size), bool)
        for row, track in np.ndindex(masks.shape[:2]):
            masks[row, track] = decode_mask(self.run_lengths(frames[row], track), self.size)
        return masks

    def run_lengths(self, frame: int, track: int) -> np.ndarray:
        """Returns the run-length encoding of one object's mask in one frame."""
        index = frame * len(self.objects) + track
        return self.edges[self.offsets[index] : self.offsets[index + 1]]

    def save(self, path: Path, config: Config, parents: dict[str, str]) -> None:
        """Writes the annotation as an artifact. `parents` has the hashes of the inputs that it was made from."""
        info = {"objects": [phrase.model_dump() for phrase in self.objects], "camera": self.camera, "size": self.size}
        header = Header(kind=KIND, config=config, parents=parents, info=info)
        save_artifact(path, header, {name: getattr(self, name) for name in _TENSORS})

    @classmethod
    def load(cls, path: Path) -> Self:
        info = read_header(path, KIND).info
        tensors = read_tensors(path)
        if set(tensors) != set(_TENSORS):
            raise ObjDreamError(
                f"{path} holds {sorted(tensors)} in place of {sorted(_TENSORS)}: "
                "delete this file and run `objdream annotate` again",
                ErrorCode.DAMAGED_FILE,
            )
        objects = [Phrase(**fields) for fields in info["objects"]]
        return cls(objects, info["camera"], tuple(info["size"]), **tensors)


def annotation_path(run: Path, episode: int) -> Path:
    return run / "annotations" / f"episode_{episode:06d}.safetensors"


class Annotations(Mapping[int, Annotation]):
    """A mapping from episode index to `Annotation` for one run. A file is read every time that it is accessed."""

    def __init__(self, run: Path) -> None:
        files = sorted((run / "annotations").glob("episode_*.safetensors"))
        self.paths = {int(file.stem.removeprefix("episode_")): file for file in files}
        self.status = AnnotationStatus(run)

    def __getitem__(self, episode: int) -> Annotation:
        return replace(Annotation.load(self.paths[episode]), flagged=self.status.flagged(episode))

    def require_current(self, episode: "Episode", camera: str) -> Header:
        """Returns the header of an episode's annotation. It is an error if none was made from the current video."""
        path = self.paths.get(episode.index)
        header = read_header(path) if path else None
        if header is None or header.parents["episode"] != episode.fingerprint(camera):
            raise ObjDreamError(
                f"episode {episode.index} has no annotation of its present {camera} video: "
                f"run `objdream annotate --camera {camera}`",
                ErrorCode.OUT_OF_DATE,
            )
        return header

    def __contains__(self, episode: object) -> bool:
        return episode in self.paths

    def __iter__(self) -> Iterator[int]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def load_annotations(run: str | Path) -> Annotations:
    """Returns the annotations in the run folder `run`, by episode index. It is an error if there are none."""
    annotations = Annotations(Path(run).expanduser())
    if not annotations:
        raise ObjDreamError(f"{run} has no annotations: run `objdream annotate DATASET`", ErrorCode.NOT_FOUND)
    return annotations
