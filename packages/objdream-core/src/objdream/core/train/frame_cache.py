"""Random access to a dataset's frames, which are decoded and resized once into the run's cache."""

import io
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open

from objdream.core.data.dataset import Episode
from objdream.core.data.pictures import decode_picture
from objdream.core.models.images import resize_frames
from objdream.core.runtime.distributed import DistributedContext
from objdream.core.storage.run import Run
from objdream.core.train.cache import CacheFiles, FrameGrid

JPEG = {"quality": 95, "subsampling": 0}
JPEG_FRACTION = 0.2  # of the uncompressed size. Camera pictures take no more than this.


def cached_bytes(frames: int, views: int, size: int, budget_gb: float) -> tuple[int, bool]:
    """Estimates the bytes that cached frames take on disk, and says whether they are stored as JPEG.

    Each of the `frames` frames has `views` square pictures, whose side is `size` pixels.

    JPEG is used if the uncompressed pixels would exceed `budget_gb`. The JPEG files can still exceed it.
    """
    exact = frames * views * 3 * size**2
    return (round(JPEG_FRACTION * exact), True) if exact > 1e9 * budget_gb else (exact, False)


def frame_files(
    run: Run, name: str, lengths: Mapping[Episode, int], cameras: Sequence[str], size: int, stride: int
) -> tuple[CacheFiles, bool]:
    """Returns the file paths of a `FrameStore`, and whether the files hold JPEG. Nothing is computed or written.

    `name` names the cache, and `lengths` limits the frames that are cached from each episode. Every `stride`th frame is
    cached, resized to a square of side `size`.
    """
    frames = {episode: -(-length // stride) for episode, length in lengths.items()}
    _, is_jpeg = cached_bytes(sum(frames.values()), len(cameras), size, run.config.data.cache_gb)
    keys = {
        episode: [([episode.fingerprint(camera) for camera in cameras], length, size, stride, is_jpeg)]
        for episode, length in lengths.items()
    }
    return CacheFiles(run, name, keys, frames), is_jpeg


class FrameStore:
    """A cache of resized frames, up to a given length of each episode. Frame numbers run across episodes.

    The constructor decodes and writes any missing files. One file holds an episode's pictures and their offsets. Files
    are read and not mapped, so that memory does not grow with the amount of video.
    """

    def __init__(
        self,
        run: Run,
        name: str,
        lengths: Mapping[Episode, int],
        cameras: Sequence[str],
        size: int,
        distributed: DistributedContext,
        stride: int = 1,
    ) -> None:
        self.cameras = cameras
        self.size = size
        self.grid = FrameGrid(lengths.values(), stride)
        self.files, self.is_jpeg = frame_files(run, name, lengths, cameras, size, stride)
        self.pool = ThreadPoolExecutor(torch.get_num_threads())
        self.files.fill(distributed, lambda episode: [self._encode(episode, lengths[episode])], torch.get_num_threads())
        self.paths = [path for [path] in self.files.paths.values()]
        self.offsets = []
        for path in self.paths:
            with safe_open(path, "numpy") as file:
                offsets = file.get_tensor("offsets")
            # safetensors puts the tensor of the smallest type last, so the pictures end the file.
            self.offsets.append(offsets + path.stat().st_size - offsets[-1])

    def decode(self, episode: Episode, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields each row's resized views, uint8 [views, size, size, 3], from the video and not from the cache."""
        for views in zip(*(episode.sample(camera, rows) for camera in self.cameras), strict=True):
            yield resize_frames(views, self.size).permute(0, 2, 3, 1).contiguous().numpy()

    def _encode(self, episode: Episode, length: int) -> dict[str, np.ndarray]:
        content = io.BytesIO()
        offsets = [0]
        for views in self.decode(episode, range(0, length, self.grid.stride)):
            for picture in views:
                if self.is_jpeg:
                    Image.fromarray(picture).save(content, "JPEG", **JPEG)
                else:
                    content.write(picture.data)
                offsets.append(content.tell())
        return {"offsets": np.array(offsets, np.int64), "pictures": np.frombuffer(content.getbuffer(), np.uint8)}

    def __getitem__(self, frames: np.ndarray) -> torch.Tensor:
        """Returns the pictures of these frame numbers, uint8 [len(frames), views, 3, size, size].

        A frame that is not cached is replaced by the last cached one before it.
        """
        views = len(self.cameras)
        pictures = np.empty((len(frames), views, self.size, self.size, 3), np.uint8)

        def read(sample: int, episode: int, row: int) -> None:
            offsets = self.offsets[episode][row * views : (row + 1) * views + 1]
            with self.paths[episode].open("rb", buffering=0) as file:
                file.seek(offsets[0])
                if self.is_jpeg:
                    pictures[sample] = [decode_picture(file.read(length)) for length in np.diff(offsets)]
                else:
                    file.readinto(pictures[sample].data)

        list((self.pool.map if self.is_jpeg else map)(read, range(len(frames)), *self.grid.locate(frames)))
        return torch.from_numpy(pictures).permute(0, 1, 4, 2, 3)
