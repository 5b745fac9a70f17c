"""Frames that are stored one by one, inside parquet or HDF5."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from objdream.core.data.faults import reading
from objdream.core.errors import ObjDreamError

BATCH_ROWS = 32


def decode_picture(content: bytes) -> np.ndarray:
    """uint8 [H, W, 3] from the bytes of a PNG, JPEG or WebP file."""
    return np.array(Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "WEBP"]).convert("RGB"))


@dataclass(frozen=True)
class ParquetPictures:
    """An episode's rows of an image column."""

    path: Path
    column: str
    episode: int

    def read(self, start: int) -> Iterator[np.ndarray]:
        import pyarrow as pa
        import pyarrow.dataset as ds

        failure = f"holds no readable {self.column} for episode {self.episode}"
        with reading(self.path, failure, pa.ArrowException, TypeError, KeyError):
            own = ds.field("episode_index") == self.episode
            batches = ds.dataset(self.path).to_batches(
                [self.column], own, batch_size=BATCH_ROWS, batch_readahead=0, use_threads=False
            )
            for row, cell in enumerate(cell for batch in batches for cell in batch[0]):
                if row >= start:
                    yield decode_picture(cell["bytes"].as_py())

    def check(self) -> None:
        """There is a cell for every row, and a file that was cut off does not open."""


@dataclass(frozen=True)
class Hdf5Pictures:
    """An array of pictures [T, H, W, 3], or of T encoded ones."""

    path: Path
    name: str
    length: int

    def read(self, start: int) -> Iterator[np.ndarray]:
        import h5py

        with reading(self.path, f"holds no readable {self.name}", KeyError), h5py.File(self.path) as file:
            pictures = file[self.name]
            is_raw = pictures.ndim == 4
            if len(pictures) < self.length or (is_raw and (pictures.shape[3], pictures.dtype) != (3, np.uint8)):
                found = f"{pictures.dtype} {list(pictures.shape)}"
                raise ObjDreamError(f"{self.path}: {self.name} is {found}, and not {self.length} RGB pictures")
            for first in range(start, self.length, BATCH_ROWS):
                for picture in pictures[first : first + BATCH_ROWS]:
                    yield picture if is_raw else decode_picture(bytes(picture))

    def check(self) -> None:
        """Reading the first frame checks the array's length, and a file that was cut off does not open."""
