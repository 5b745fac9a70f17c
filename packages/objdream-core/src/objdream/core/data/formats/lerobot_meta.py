"""Reads a LeRobot dataset's `meta` folder, and infers missing metadata from the other files where possible."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from objdream.core.config.overrides import validate
from objdream.core.config.schema import DataConfig
from objdream.core.data.faults import read_json, read_json_lines
from objdream.core.data.formats.columns import USUAL_COLUMNS, Feature, ModalityGroup, parquet_files, read_parquet
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.hub import LEROBOT_INFO, LEROBOT_VERSIONS

_ENTRY_COLUMNS = ("tasks", "length", "videos/", "data/")


class Info(BaseModel):
    """The fields of `meta/info.json` that ObjDream uses."""

    codebase_version: str | float | None = None
    fps: PositiveFloat | None = None
    features: dict[str, Feature] = {}
    robot_type: str | None = None
    data_path: str | None = None
    video_path: str | None = None
    chunks_size: PositiveInt = 1000
    total_episodes: int = 0


class Metadata:
    """The metadata of a LeRobot dataset. Of its files, only `info.json` must be readable."""

    def __init__(self, root: Path, config: DataConfig) -> None:
        self.root = root
        self.problems: list[str] = []
        stored = read_json(root / LEROBOT_INFO)
        if isinstance(stored, dict):
            stored = {key: value for key, value in stored.items() if value is not None}
        self.info = validate(Info, stored, str(root / LEROBOT_INFO), ErrorCode.INVALID_DATASET)
        self.version = self._version()
        self.is_v3 = self.version == "v3.0"
        self.features = self._features()
        self.fps = self._fps(config)
        self.tasks = self._tasks()
        self.entries = self._entries()

    def groups(self, role: str) -> dict[str, ModalityGroup]:
        """Returns the named slices of the action or the state from GR00T's `meta/modality.json`.

        Entries of any other form are ignored, because other tools use the same file name.
        """
        found = {}
        with suppress(ObjDreamError):
            modality = read_json(self.root / "meta/modality.json")
            listed = modality.get(role) if isinstance(modality, dict) else None
            if not isinstance(listed, dict):
                return {}
            for name, group in listed.items():
                with suppress(ValidationError):
                    found[name] = ModalityGroup.model_validate(group)
        return found

    def entry(self, index: int, length: int) -> dict[str, Any]:
        """Returns the first entry of the episodes table that fits an episode's index and length.

        If no entry has that length, the episode's first entry is returned, or {} if it has none. An episode can have
        several entries, because the Hub keeps old tables. The stale entries come later.
        """
        entries = self.entries.get(index, [{}])
        return next((entry for entry in entries if entry.get("length") in (length, None)), entries[0])

    def _version(self) -> str:
        stated = self.info.codebase_version
        if stated is None:
            return "v3.0" if (self.root / "meta/episodes").is_dir() else "v2.1"
        parts = re.match(r"v?(\d+)(?:\.(\d+))?", str(stated))
        if not parts or (version := f"v{parts[1]}.{parts[2] or 0}") not in LEROBOT_VERSIONS:
            known = ", ".join(LEROBOT_VERSIONS)
            raise ObjDreamError(
                f"{self.root / LEROBOT_INFO} is LeRobot {stated}; ObjDream reads {known}: "
                "convert the dataset to one of these",
                ErrorCode.INVALID_DATASET,
            )
        return version

    def _features(self) -> dict[str, Feature]:
        """Returns the declared features, adding any columns or videos that are needed and were not declared."""
        features = {name: feature for name, feature in self.info.features.items() if feature.dtype}
        if not all(features.keys() & set(columns) for columns in USUAL_COLUMNS.values()):
            for name, dtype in _stored_types(self.root / "data").items():
                features.setdefault(name, self.info.features.get(name, Feature()).model_copy(update={"dtype": dtype}))
        if not any(feature.dtype in ("video", "image") for feature in features.values()):
            folders = [folder for pattern in ("videos/*", "videos/*/*") for folder in sorted(self.root.glob(pattern))]
            names = [folder.name for folder in folders if folder.is_dir() and not folder.name.startswith("chunk-")]
            features |= {name: Feature(dtype="video") for name in names}
        return features

    def _fps(self, config: DataConfig) -> float:
        rates = {rate for feature in self.features.values() for rate in feature.details("fps") if _is_rate(rate)}
        video_fps = rates.pop() if len(rates) == 1 else None
        if fps := self.info.fps or config.fps or video_fps:
            return fps
        raise ObjDreamError(
            f"{self.root / LEROBOT_INFO} gives no fps: add --set data.fps=HZ with the number of rows per second",
            ErrorCode.INVALID_DATASET,
        )

    def _tasks(self) -> dict[int, str]:
        tasks: dict[int, str] = {}
        names = ("tasks.parquet", "tasks.jsonl") if self.is_v3 else ("tasks.jsonl", "tasks.parquet")
        for name in names:
            for position, row in enumerate(self._rows(self.root / "meta" / name, ("task", "__index_level_0__"))):
                index = row.get("task_index", position if name.endswith("parquet") else None)
                text = row.get("task", row.get("__index_level_0__"))  # pandas stores an unnamed index under this name.
                with suppress(TypeError, ValueError):
                    tasks[int(index)] = text if isinstance(text, str) else ""  # type: ignore[arg-type]
            if tasks:
                break
        return tasks

    def _entries(self) -> dict[int, list[dict[str, Any]]]:
        """Returns the entries of the episodes table, by episode index."""
        files = parquet_files(self.root / "meta/episodes") if self.is_v3 else []
        entries = defaultdict(list)
        for file in files or [self.root / "meta/episodes.jsonl"]:
            for row in self._rows(file, ("episode_index", *_ENTRY_COLUMNS)):
                if isinstance(index := row.get("episode_index"), int | float):
                    entries[index].append(row)
        return dict(entries)  # type: ignore[arg-type]

    def _rows(self, file: Path, prefixes: tuple[str, ...]) -> list[dict[str, Any]]:
        """Returns the rows of a metadata file. An unreadable file gives no rows, and is added to `problems`."""
        if not file.exists():
            return []
        try:
            if file.suffix == ".jsonl":
                return read_json_lines(file, self.problems)
            return read_parquet(file, [], lambda name: name.startswith(prefixes)).to_pylist()
        except ObjDreamError as error:
            self.problems.append(str(error))
            return []


def _is_rate(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _stored_types(folder: Path) -> dict[str, str]:
    """Returns the type of each column of the first readable file, as `info.json` would give it."""
    for file in parquet_files(folder):
        with suppress(OSError, pa.ArrowException):
            types = {}
            for column in pq.read_schema(file):
                kind = column.type
                while hasattr(kind, "value_type"):
                    kind = kind.value_type
                is_picture = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
                types[column.name] = "image" if is_picture else str(kind)
            return types
    return {}
