"""The run folder, which remembers its datasets and settings and holds all that is made from them."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from objdream.core.config.overrides import default_preset, merge, override, preset_config
from objdream.core.config.provenance import as_trained, flatten, with_values
from objdream.core.config.schema import Config
from objdream.core.errors import ObjDreamError
from objdream.core.storage.artifacts import Document, Header, read_header
from objdream.core.storage.layout import CHECKPOINTS, NEXT, RUN_FILE, STAGE_KINDS, finish_takeover, results_folder
from objdream.core.utils.files import locked
from objdream.core.utils.progress import say

if TYPE_CHECKING:
    from objdream.core.data.dataset import Dataset

OVERRULED_BY = {"steps": ["hours"], "epochs": ["hours", "steps"]}


class RunFile(Document):
    FILE = RUN_FILE

    datasets: list[Path]
    datasets_from_run: list[Path] = Field(default_factory=list)
    """The same paths, relative to the run folder, by which a copied or moved project finds its own datasets."""
    config: Config
    """Where a finished stage depends on a setting, this has the value that it was trained with."""
    pending: dict[str, Any] = Field(default_factory=dict)
    """The settings that have been given other values since, which the next training will use."""
    given: list[str] = Field(default_factory=list)
    """The settings that the user chose. They outlast a change of preset."""

    def located_datasets(self, folder: Path) -> list[Path]:
        nearby = [Path(os.path.normpath(folder.resolve() / path)) for path in self.datasets_from_run]
        return [
            near if near.exists() else own for own, near in zip(self.datasets, nearby or self.datasets, strict=True)
        ]


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    """The settings that are wanted. An artifact's header has those that it was made with."""
    datasets: Sequence[Path] = ()
    given: Collection[str] = ()
    is_next: bool = False
    """Whether the results are those of the policy that is being trained beside the run's present one."""

    @classmethod
    def open(
        cls,
        folder: str | Path,
        overrides: Mapping[str, Any] | None = None,
        preset: str | None = None,
        create: bool = False,
        annotating: bool = False,
    ) -> Self:
        """Opens the run in `folder`, with `overrides` applied. Nothing is written until `save`.

        Another preset brings its own settings for annotation only if the run is opened for `annotating`.
        """
        folder = Path(folder).expanduser()
        overrides = dict(overrides or {})
        named = overrides.pop("preset", None)
        preset = preset or named
        if (results_folder(folder) / RUN_FILE).is_file():
            stored = RunFile.load(results_folder(folder))
            run = cls(folder, with_values(stored.config, stored.pending), stored.located_datasets(folder), stored.given)
            run = run.with_preset(preset or run.config.preset, annotating)
        elif create:
            run = cls(folder, preset_config(preset or default_preset()))
            if not preset:
                say(f"Using preset {run.config.preset}, the largest that fits this machine. `train` chooses again.")
        else:
            raise ObjDreamError(f"{folder} is not a run folder: name one with --run, or start with `objdream annotate`")
        return run.with_choices(overrides | ({"preset": preset} if preset else {}))

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, config=override(self.config, overrides))

    def with_choices(self, overrides: Mapping[str, Any]) -> Self:
        """Applies settings that the user gave. A stage's length replaces one that was given in another unit."""
        nested = merge({}, overrides)
        for stage in STAGE_KINDS:
            for name, overruling in OVERRULED_BY.items():
                if isinstance(own := nested.get(f"stage{stage}"), dict) and own.get(name):
                    nested[f"stage{stage}"] = dict.fromkeys(overruling) | own
        chosen = [key for key in flatten(self.config) if _holds(nested, key)] if overrides else []
        return replace(self.with_settings(nested), given=sorted({*self.given, *chosen}))

    def with_preset(self, name: str, annotating: bool = False) -> Self:
        if name == self.config.preset:
            return self
        sections = ("data",) if annotating else ("data", "annotate")
        values = flatten(self.config).items()
        kept = {key: value for key, value in values if key in self.given or key.partition(".")[0] in sections}
        return replace(self, config=with_values(preset_config(name), kept | {"preset": name}))

    def with_datasets(self, sources: Sequence[Path]) -> Self:
        """Names the datasets, each by its path or Hugging Face id."""
        from objdream.core.data.opening import locate_dataset

        paths = [locate_dataset(source) for source in sources]
        # A file in the Hub's cache is a link to one whose name says nothing.
        paths = [path.resolve() if path.is_dir() else path.parent.resolve() / path.name for path in paths]
        if len(set(paths)) < len(paths):
            raise ObjDreamError("a dataset is named twice")
        if any(self.folder.resolve().is_relative_to(path) for path in paths):
            raise ObjDreamError(f"the run folder {self.folder} is inside the dataset: choose another with --run")
        return replace(self, datasets=paths)

    def open_dataset(self) -> "Dataset":
        """Opens the datasets as one, without the episodes whose rows cannot be read, which are among its `faults`."""
        from objdream.core.data.opening import open_dataset

        if not self.datasets:
            raise ObjDreamError(f"{self.folder} has no dataset yet: run `objdream annotate DATASET`")
        if missing := [path for path in self.datasets if not path.exists()]:
            raise ObjDreamError(
                f"the dataset {missing[0]} is gone: name its new place with `objdream annotate DATASET --run "
                f"{self.folder}`, which tracks nothing again"
            )
        return open_dataset(*self.datasets, skip_faulty=True, **dict(self.config.data))

    def save(self) -> None:
        self.present.run_file(self.folder).save(self.folder)

    def run_file(self, folder: Path) -> RunFile:
        """Describes these results and settings, as they would be stored in `folder`."""
        trained = self.as_trained().config
        used = flatten(trained)
        return RunFile(
            datasets=list(self.datasets),
            datasets_from_run=[Path(os.path.relpath(path, folder.resolve())) for path in self.datasets],
            config=trained,
            pending={key: value for key, value in flatten(self.config).items() if value != used[key]},
            given=sorted(self.given),
        )

    def as_trained(self) -> Self:
        """Returns the run with the settings of its finished stages in place of any that were given since."""
        results = {stage: header.config for stage, header in self.headers().items()}
        return replace(self, config=as_trained(self.config, results))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.folder):
            finish_takeover(self.folder)
            yield

    @property
    def results(self) -> Path:
        """The folder of the artifacts and checkpoints."""
        return self.folder / NEXT if self.is_next else results_folder(self.folder)

    @property
    def present(self) -> Self:
        return replace(self, is_next=False)

    @property
    def latest(self) -> Self:
        """The run as training sees it: with the results of the next policy, if one has been begun."""
        return replace(self, is_next=(self.folder / NEXT).is_dir())

    @property
    def has_begun(self) -> bool:
        """Whether any stage has been trained, wholly or in part."""
        paths = (path for stage in STAGE_KINDS for path in (self.artifact(stage), self.checkpoint(stage)))
        return self.latest.is_next or any(path.exists() for path in paths)

    def artifact(self, stage: int) -> Path:
        return self.results / f"{STAGE_KINDS[stage]}.safetensors"

    def checkpoint(self, stage: int) -> Path:
        return self.results / CHECKPOINTS / f"stage{stage}.safetensors"

    def headers(self) -> dict[int, Header]:
        """Returns the header of each stage's artifact. A damaged one is left out, so that it can be replaced."""
        found = {}
        for stage in STAGE_KINDS:
            with suppress(ObjDreamError, FileNotFoundError):
                found[stage] = read_header(self.artifact(stage))
        return found

    def weights(self) -> dict[str, str]:
        """Returns the hash of each stage's artifact, by its kind."""
        return {STAGE_KINDS[stage]: header.hash for stage, header in self.headers().items()}

    def is_stale(self, header: Header) -> bool:
        """Says whether a stage that `header` was made from has been trained again since."""
        return any(
            not self.artifact(stage).exists() or read_header(self.artifact(stage)).hash != header.parents[kind]
            for stage, kind in STAGE_KINDS.items()
            if kind in header.parents
        )

    def require(self, stage: int) -> Header:
        """Returns the header of a stage's artifact, which must exist and be up to date."""
        fix = f"run `objdream train --stage {stage}`"
        if not self.artifact(stage).exists():
            raise ObjDreamError(f"stage {stage} has not been trained in {self.folder}: {fix}")
        header = read_header(self.artifact(stage), STAGE_KINDS[stage])
        if self.is_stale(header):
            raise ObjDreamError(f"{self.artifact(stage)} is stale, since an earlier stage was trained again: {fix}")
        return header


def _holds(nested: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(nested, Mapping) or name not in nested:
            return False
        nested = nested[name]
    return True
