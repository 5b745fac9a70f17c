"""Frame sources for images that are stored one by one: as files, inside parquet or inside HDF5."""

import io
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from objdream.core.data.faults import reading
from objdream.core.errors import ErrorCode, ObjDreamError

BATCH_ROWS = 32


def decode_picture(content: bytes) -> np.ndarray:
    """Decodes the bytes of a PNG, JPEG or WebP file to RGB, uint8 [H, W, 3]."""
    return np.array(Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "WEBP"]).convert("RGB"))


def _read_picture(path: Path) -> np.ndarray:
    with reading(path, "is not a readable picture", SyntaxError):
        return decode_picture(path.read_bytes())


@dataclass(frozen=True)
class PictureFiles:
    """A frame source that has one image file for each row."""

    files: Sequence[Path]

    @property
    def path(self) -> Path:
        return self.files[0]

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        return (_read_picture(self.files[row]) for row in rows)

    def check(self) -> None:
        _read_picture(self.files[-1])  # A recorder that is killed leaves its last file unfinished.

    def fingerprint(self) -> object:
        with reading(self.path, "is not a readable picture"):
            return [zlib.crc32(file.read_bytes()) for file in (self.files[0], self.files[-1])]


@dataclass(frozen=True)
class ParquetPictures:
    """A frame source for one episode's rows of a parquet image column.

    A cell holds either an encoded image or the path of an image file inside the dataset.
    """

    path: Path
    column: str
    episode: int
    root: Path

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        cells = enumerate(self._cells())
        for wanted in rows:
            content = self._content(next((cell for row, cell in cells if row == wanted), None))
            if isinstance(content, Path):
                yield _read_picture(content)
                continue
            with reading(self.path, self._failure, SyntaxError):
                picture = decode_picture(content)
            yield picture

    def check(self) -> None:
        """Checks that the files named by the cells exist.

        The check stops at the first cell that holds an image's bytes, because a truncated parquet file does not open.
        """
        for cell in self._cells():
            if not isinstance(self._content(cell), Path):
                return

    def fingerprint(self) -> object:
        """Returns a checksum of the first image only, because reaching the last one would read them all."""
        content = self._content(next(self._cells(), None))
        return zlib.crc32(content.read_bytes() if isinstance(content, Path) else content)

    @property
    def _failure(self) -> str:
        return f"holds no readable {self.column} for episode {self.episode}"

    def _cells(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.dataset as ds

        with reading(self.path, self._failure, pa.ArrowException):
            table = ds.dataset(self.path)
            in_episode = ds.field("episode_index") == self.episode if "episode_index" in table.schema.names else None
            batches = table.to_batches(
                [self.column], in_episode, batch_size=BATCH_ROWS, batch_readahead=0, use_threads=False
            )
            for batch in batches:
                yield from batch[0]

    def _content(self, cell: Any) -> bytes | Path:
        """Returns a cell's encoded image, or the path of the file that the cell names."""
        value = None if cell is None else cell.as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            return self._file(value)
        if not isinstance(value, bytes):
            raise ObjDreamError(
                f"{self.path} {self._failure}: a row has neither a picture nor a path: "
                "store a picture or its path in every row",
                ErrorCode.INVALID_DATASET,
            )
        return value

    def _file(self, name: str) -> Path:
        """Returns the image file that a cell names, which must be inside the dataset."""
        path = PurePosixPath(name.replace("\\", "/"))
        candidates = [self.root / path]
        if "images" in path.parts and ".." not in path.parts:  # The path may be from the recording machine.
            last = len(path.parts) - 1 - path.parts[::-1].index("images")
            candidates.append(self.root.joinpath(*path.parts[last:]))
        root = self.root.resolve()
        # In the Hub's cache, a snapshot's files are links to the blobs beside it.
        folders = [root, root.parent.with_name("blobs")] if root.parent.name == "snapshots" else [root]
        with reading(self.path, self._failure, RuntimeError):
            inside = [file for file in candidates if any(map(file.resolve().is_relative_to, folders))]
            found = next((file for file in inside if file.is_file()), None)
        if not inside:
            raise ObjDreamError(
                f"{self.path} names the picture {name}, which is outside the dataset: copy the picture into the "
                "dataset's folder and store its relative path, or store its bytes in the row",
                ErrorCode.INVALID_DATASET,
            )
        if not found:
            raise ObjDreamError(
                f"{self.path} names the picture {inside[-1]}, which is missing: copy the picture files with the rows",
                ErrorCode.NOT_FOUND,
            )
        return found


@dataclass(frozen=True)
class Hdf5Pictures:
    """A frame source for an HDF5 array that holds raw images [T, H, W, 3] or T encoded images."""

    path: Path
    name: str
    length: int
    """The number of rows in the episode."""
    stored: int
    """The number of rows that the file stores for the episode. It exceeds `length` if the last has no action."""

    def pick(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        import h5py

        with reading(self.path, f"holds no readable {self.name}", KeyError, SyntaxError), h5py.File(self.path) as file:
            pictures = file[self.name]
            is_raw = pictures.ndim == 4
            if not self._fits(pictures) or (is_raw and (pictures.shape[3], pictures.dtype) != (3, np.uint8)):
                found = f"{pictures.dtype} {list(pictures.shape)}"
                raise ObjDreamError(
                    f"{self.path}: {self.name} is {found}, and not {self.length} RGB pictures: "
                    "store one encoded picture or one uint8 [H, W, 3] array for each row",
                    ErrorCode.INVALID_DATASET,
                )
            for first in range(0, len(rows), BATCH_ROWS):
                batch = rows[first : first + BATCH_ROWS]
                is_consecutive = list(batch) == list(range(batch[0], batch[-1] + 1))
                for picture in (
                    pictures[batch[0] : batch[-1] + 1] if is_consecutive else (pictures[row] for row in batch)
                ):
                    yield picture if is_raw else decode_picture(bytes(picture))

    def check(self) -> None:
        """Does nothing: reading any frame checks the array's length, and a truncated file does not open."""

    def fingerprint(self) -> object:
        import h5py

        with reading(self.path, f"holds no readable {self.name}", KeyError, IndexError), h5py.File(self.path) as file:
            return [zlib.crc32(bytes(file[self.name][row])) for row in (0, self.length - 1)]

    def _fits(self, pictures: Any) -> bool:
        # One extra picture is the view after the last action. With more, the pairing with rows is unknown.
        return bool(pictures.ndim and self.length <= len(pictures) <= self.stored + 1)
