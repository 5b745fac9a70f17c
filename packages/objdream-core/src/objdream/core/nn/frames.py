"""Random access to a dataset's frames, which are decoded and resized once into the run's cache."""

import io
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from objdream.core.data.dataset import Episode
from objdream.core.data.pictures import decode_picture
from objdream.core.files import atomic, digest, remove, require_room
from objdream.core.nn.images import resize
from objdream.core.nn.team import Team
from objdream.core.progress import progress
from objdream.core.run import Run

JPEG = {"quality": 95, "subsampling": 0}
JPEG_SHARE = 0.2  # of the exact size, at the most on camera pictures


def cached_bytes(frames: int, views: int, size: int, budget_gb: float) -> tuple[int, bool]:
    """The room that the frames take, and whether that is as JPEG."""
    exact = frames * views * 3 * size**2
    return (round(JPEG_SHARE * exact), True) if exact > 1e9 * budget_gb else (exact, False)


class FrameStore:
    """The first frames of each episode, numbered end to end. A file holds one episode's, then where each starts.

    Files are read and not mapped, so that memory does not grow with the amount of video.
    """

    def __init__(
        self, run: Run, name: str, lengths: Mapping[Episode, int], cameras: Sequence[str], size: int, team: Team
    ):
        self.cameras, self.size, total = cameras, size, sum(lengths.values())
        needed, self.is_jpeg = cached_bytes(total, len(cameras), size, run.config.data.cache_gb)
        folder = run.folder / "cache" / name
        paths = {
            episode: folder / digest([episode.fingerprint(camera) for camera in cameras], length, size, self.is_jpeg)
            for episode, length in lengths.items()
        }
        missing = [episode for episode, path in paths.items() if not path.exists()]
        if team.leads:
            for stale in set(folder.glob("*")) - set(paths.values()):
                remove(stale)
        team.wait()
        require_room(folder, needed * sum(map(lengths.__getitem__, missing)) / total)
        self.pool, own = ThreadPoolExecutor(torch.get_num_threads()), team.share(missing)
        with progress(f"Caching {name}", len(own)) as advance:
            for _ in self.pool.map(lambda episode: self._write(episode, lengths[episode], paths[episode]), own):
                advance()
        team.wait()

        self.paths, self.bounds = list(paths.values()), np.cumsum([0, *lengths.values()])
        self.offsets = []
        for path, length in zip(self.paths, lengths.values(), strict=True):
            count = length * len(cameras) + 1
            self.offsets.append(np.fromfile(path, np.int64, offset=path.stat().st_size - 8 * count))

    def _write(self, episode: Episode, length: int, path: Path) -> None:
        with atomic(path) as partial, partial.open("wb") as file:
            offsets = [0]
            for views in itertools.islice(zip(*map(episode.stream, self.cameras), strict=True), length):
                for view in views:
                    picture = resize(torch.from_numpy(view)[None], self.size)[0].permute(1, 2, 0).contiguous().numpy()
                    if self.is_jpeg:
                        Image.fromarray(picture).save(encoded := io.BytesIO(), "JPEG", **JPEG)
                    file.write(encoded.getvalue() if self.is_jpeg else picture.data)
                    offsets.append(file.tell())
            file.write(np.array(offsets, np.int64).data)

    def __getitem__(self, frames: np.ndarray) -> torch.Tensor:
        """uint8 [len(frames), views, 3, size, size]."""
        pictures, views = (
            np.empty((len(frames), len(self.cameras), self.size, self.size, 3), np.uint8),
            len(self.cameras),
        )

        def read(row: int, episode: int) -> None:
            first = (frames[row] - self.bounds[episode]) * views
            offsets = self.offsets[episode][first : first + views + 1]
            with self.paths[episode].open("rb", buffering=0) as file:
                file.seek(offsets[0])
                if self.is_jpeg:
                    pictures[row] = [decode_picture(file.read(length)) for length in np.diff(offsets)]
                else:
                    file.readinto(pictures[row].data)

        episodes = np.searchsorted(self.bounds, frames, side="right") - 1
        list((self.pool.map if self.is_jpeg else map)(read, range(len(frames)), episodes))
        return torch.from_numpy(pictures).permute(0, 1, 4, 2, 3)
