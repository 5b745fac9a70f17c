"""Locates each episode of a LeRobot dataset in one camera's video files."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from objdream.core.config.schema import DataConfig
from objdream.core.data.alignment import VideoSpan
from objdream.core.data.formats.lerobot_meta import Metadata
from objdream.core.data.video import VideoClip, video_index
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.hub import LEROBOT_INFO

V2_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
V3_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_LOCATION_KEYS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class CameraVideos:
    """The video clips of one camera.

    `clips` maps episode indices to frame sources, and `faults` maps the other episodes to the reason they have none.
    `missing` lists the episodes whose fault is a missing file or table entry. An episode's location is its chunk, its
    file, and its start and end times in that file.
    """

    def __init__(self, meta: Metadata, camera: str, row_times: Mapping[int, np.ndarray], config: DataConfig) -> None:
        self.meta = meta
        self.camera = camera
        self.row_times = row_times
        self.config = config
        self.problems: list[str] = []
        self.faults: dict[int, str] = {}
        self.locations = {index: self._chosen_location(index) for index in row_times}
        self.template = self._template()
        if meta.is_v3 and "{episode_index" not in self.template:
            self._locate_unlisted()
        self.clips: dict[int, VideoClip] = {}
        for index in row_times:
            if not (path := self._path(self.template, index, self.locations[index])):
                self.faults[index] = f"episode {index}'s video entry is missing from {meta.root / 'meta/episodes'}"
            elif not path.is_file():
                self.faults[index] = f"{path} is missing"
            else:
                self.clips[index] = self._clip(index, path)
        self.missing = set(self.faults)
        self.has_files = bool(self.clips)
        self._resolve_shared_files()

    def _location(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the location that an entry of the episodes table gives for this camera."""
        values = {key: entry.get(f"videos/{self.camera}/{key}") for key in _LOCATION_KEYS}
        location = {
            key: value for key, value in values.items() if isinstance(value, int | float) and np.isfinite(value)
        }
        # pandas turns a column of whole numbers into floats as soon as one is missing.
        return {key: int(value) if key.endswith("index") else value for key, value in location.items()}

    def _last_location(self, index: int) -> dict[str, Any]:
        return self._location(self.meta.entries.get(index, [{}])[-1])

    def _chosen_location(self, index: int) -> dict[str, Any]:
        if self.config.video_timing == "in_order":
            return self._last_location(index)
        return self._location(self.meta.entry(index, len(self.row_times[index])))

    def _template(self) -> str:
        """Returns the declared template of the videos' paths or, if that matches no file, a usual one that does."""
        declared = self.meta.info.video_path or (V3_PATH if self.meta.is_v3 else V2_PATH)
        folder, _, rest = declared.partition("/")
        renamed = [f"{name}/{rest}" for name in ("videos", "video") if folder.lower() in ("videos", "video")]
        first = {"chunk_index": 0, "file_index": 0}
        for template in (declared, *renamed, V3_PATH, V2_PATH):
            paths = (self._path(template, index, first | location) for index, location in self.locations.items())
            if any(path and path.is_file() for path in paths):
                if template != declared:
                    self.problems.append(f"camera {self.camera} is read from {template}, since {declared} has no files")
                return template
        return declared

    def _path(self, template: str, index: int, location: Mapping[str, Any]) -> Path | None:
        """Returns the path of an episode's video, or None if the location lacks a field that the template needs."""
        chunk = index // self.meta.info.chunks_size
        fields = {"video_key": self.camera, "episode_index": index, "episode_chunk": chunk}
        if not self.meta.is_v3 and "{episode_index" in template:
            fields["chunk_index"] = chunk
        try:
            return self.meta.root / template.format(**(fields | dict(location)))
        except (LookupError, ValueError, AttributeError) as error:
            if isinstance(error, KeyError) and error.args[0] in _LOCATION_KEYS:
                return None
            info_path = self.meta.root / LEROBOT_INFO
            raise ObjDreamError(
                f"{info_path}: video_path cannot be filled in ({error!r}): correct that template",
                ErrorCode.INVALID_DATASET,
            ) from None

    def _locate_unlisted(self) -> None:
        """Locates the last episodes, which a killed recorder never listed, if they exactly fill the remaining video."""
        listed = [
            index for index, location in self.locations.items() if {"file_index", "from_timestamp"} <= location.keys()
        ]
        index = max(listed, default=-1) + 1
        location = {"chunk_index": 0, "file_index": 0, "from_timestamp": 0.0}
        if listed:
            location |= self.locations[index - 1]
        chunk = location["chunk_index"]
        file = location["file_index"]
        taken = len(self.row_times[index - 1]) if listed else 0
        start_s = location["from_timestamp"]
        while index in self.row_times:
            file_fields = {"chunk_index": chunk, "file_index": file}
            try:
                times = video_index(self._path(self.template, index, file_fields) or self.meta.root).times
            except ObjDreamError:
                return
            position = int(np.searchsorted(times, start_s - 0.5 / self.meta.fps)) + taken
            edges = np.append(times, np.inf)
            found = {}
            while index in self.row_times and (end := position + len(self.row_times[index])) <= len(times):
                found[index] = file_fields | {"from_timestamp": edges[position], "to_timestamp": edges[end]}
                position = end
                index += 1
            is_contradicted = any(self.locations[episode].get("file_index", file) != file for episode in found)
            if position != len(times) or is_contradicted:
                return
            self.locations |= found
            chunk, file = divmod(chunk * self.meta.info.chunks_size + file + 1, self.meta.info.chunks_size)
            taken = 0
            start_s = 0.0

    def _clip(self, index: int, path: Path) -> VideoClip:
        location = self.locations[index]
        times = self.row_times[index]
        span = VideoSpan()
        if self.meta.is_v3 and "from_timestamp" in location:
            start_s = location["from_timestamp"]
            span = VideoSpan(start_s, location.get("to_timestamp") or start_s + len(times) / self.meta.fps)
        is_disputed = self._last_location(index) not in (location, {})
        return VideoClip(path, times, self.meta.fps, self.config, span, is_disputed)

    def _resolve_shared_files(self) -> None:
        """Adds each clip's neighbours in its file to its span, and makes faults of clips that claim the same frames.

        With `data.video_timing=in_order`, such clips are kept, and only a warning is added.
        """
        by_file = defaultdict(list)
        for index, clip in sorted(self.clips.items(), key=lambda item: item[1].span.start_s):
            by_file[clip.path].append(index)
        overlaps: dict[int, str] = {}
        for path, indices in by_file.items():
            overlaps |= self._overlaps(path, indices)
            starts = [*(self.clips[index].span.start_s for index in indices[1:]), np.inf]
            counts = np.cumsum([0, *(len(self.row_times[index]) for index in indices)]).tolist()
            for index, next_s, before in zip(indices, starts, counts, strict=False):
                clip = self.clips[index]
                span = replace(clip.span, next_s=next_s, rows_before=before, rows_in_video=counts[-1])
                self.clips[index] = replace(clip, span=span)
        if self.config.video_timing == "in_order":
            self.problems += list(overlaps.values())[:1]
            return
        self.faults |= overlaps
        self.clips = {index: clip for index, clip in self.clips.items() if index not in overlaps}

    def _overlaps(self, path: Path, indices: list[int]) -> dict[int, str]:
        """Returns an error message for each episode that overlaps another. `indices` are in order of start time."""
        found: dict[int, str] = {}
        furthest = indices[0]
        for index in indices[1:]:
            start_s = self.clips[index].span.start_s
            if start_s < self._needed_until(furthest) - 0.5 / self.meta.fps:
                reason = (
                    f"episodes {furthest} and {index} overlap in {path} from {start_s:g} s on, so both claim the "
                    "same frames: correct the episodes table, or merge the datasets again"
                )
                found = {furthest: reason, index: reason} | found
            furthest = max(furthest, index, key=self._needed_until)
        return found

    def _needed_until(self, index: int) -> float:
        span = self.clips[index].span
        return min(span.end_s, span.start_s + len(self.row_times[index]) / self.meta.fps)
