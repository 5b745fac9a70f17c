"""The run folder, which remembers its dataset and config and holds all that is made from them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from objdream.core.artifacts import Document, Header, read_header
from objdream.core.config import Config
from objdream.core.errors import ObjDreamError
from objdream.core.files import locked
from objdream.core.progress import say
from objdream.core.settings import default_preset, override, preset_config

if TYPE_CHECKING:
    from objdream.core.data.dataset import Dataset

RUN_FILE, OBSERVATIONS_FILE = "run.json", "observations.safetensors"
# The artifact that each stage leaves.
STAGE_KINDS = {1: "encoder", 2: "policy", 3: "expert"}


class _Record(Document):
    FILE = RUN_FILE

    datasets: list[Path]
    config: Config


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    datasets: Sequence[Path] = ()

    @classmethod
    def open(
        cls,
        folder: str | Path,
        overrides: Mapping[str, Any] | None = None,
        preset: str | None = None,
        create: bool = False,
    ) -> Self:
        """The run in `folder` with `overrides` applied. Nothing is written until `save`."""
        folder, overrides = Path(folder).expanduser(), dict(overrides or {})
        named = overrides.pop("preset", None)
        preset = preset or named
        if (folder / RUN_FILE).is_file():
            record = _Record.load(folder)
            if preset not in (None, record.config.preset):
                raise ObjDreamError(f"{folder} uses preset {record.config.preset}: give {preset} a new --run folder")
            return cls(folder, override(record.config, overrides), record.datasets)
        if not create:
            raise ObjDreamError(f"{folder} is not a run folder: name one with --run, or start with `objdream annotate`")
        if not preset:
            preset = default_preset()
            say(f"Using preset {preset}, the largest that fits this machine.")
        return cls(folder, override(preset_config(preset), overrides))

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, config=override(self.config, overrides))

    def with_datasets(self, sources: Sequence[Path]) -> Self:
        """Each by its path or Hugging Face id. Those that the run has come first, since episodes are numbered so."""
        from objdream.core.data.opening import locate_dataset

        paths = [locate_dataset(source) for source in sources]
        # A file in the Hub's cache is a link to one whose name says nothing.
        paths = [path.resolve() if path.is_dir() else path.parent.resolve() / path.name for path in paths]
        if len(set(paths)) < len(paths):
            raise ObjDreamError("a dataset is named twice")
        if any(self.folder.resolve().is_relative_to(path) for path in paths):
            raise ObjDreamError(f"the run folder {self.folder} is inside the dataset: choose another with --run")
        # A dataset that is no longer where it was has moved, and the run follows it.
        if len(paths) < len(self.datasets) or any(
            a != b and a.exists() for a, b in zip(self.datasets, paths, strict=False)
        ):
            own = " ".join(map(str, self.datasets))
            raise ObjDreamError(
                f"{self.folder} belongs to {own}: name that first to add more, or use a new --run folder"
            )
        return replace(self, datasets=paths)

    def open_dataset(self) -> "Dataset":
        """Without the episodes whose rows cannot be read, which are among its `faults`."""
        from objdream.core.data.opening import open_dataset

        if not self.datasets:
            raise ObjDreamError(f"{self.folder} has no dataset yet: run `objdream annotate DATASET`")
        return open_dataset(*self.datasets, skip_faulty=True, **dict(self.config.data))

    def save(self) -> None:
        _Record(datasets=list(self.datasets), config=self.config).save(self.folder)

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.folder)

    def artifact(self, stage: int) -> Path:
        return self.folder / f"{STAGE_KINDS[stage]}.safetensors"

    def checkpoint(self, stage: int) -> Path:
        return self.folder / "checkpoints" / f"stage{stage}.safetensors"

    def weights(self) -> dict[str, str]:
        """The hash of each stage's artifact that there is."""
        return {
            kind: read_header(self.artifact(n)).hash for n, kind in STAGE_KINDS.items() if self.artifact(n).exists()
        }

    def is_used(self, stage: int) -> bool:
        """Whether a later stage has been trained, wholly or in part, from this one's artifact."""
        later = [path for n in STAGE_KINDS if n > stage for path in (self.artifact(n), self.checkpoint(n))]
        own = read_header(self.artifact(stage)).hash
        return any(path.exists() and own in read_header(path).parents.values() for path in later)

    def is_stale(self, header: Header) -> bool:
        """Whether a stage that `header` was made from has been trained again since."""
        return any(
            not self.artifact(stage).exists() or read_header(self.artifact(stage)).hash != header.parents[kind]
            for stage, kind in STAGE_KINDS.items()
            if kind in header.parents
        )

    def require(self, stage: int) -> Header:
        """The header of a stage's artifact, which must exist and be up to date."""
        fix = f"run `objdream train --stage {stage}`"
        if not self.artifact(stage).exists():
            raise ObjDreamError(f"stage {stage} has not been trained in {self.folder}: {fix}")
        header = read_header(self.artifact(stage), STAGE_KINDS[stage])
        if self.is_stale(header):
            raise ObjDreamError(f"{self.artifact(stage)} is stale, since an earlier stage was trained again: {fix}")
        return header
