"""The run folder, which stores the paths of its datasets, its settings, and everything that is made from them."""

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
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.artifacts import Document, Header, read_header
from objdream.core.storage.layout import CHECKPOINTS, NEXT, RUN_FILE, STAGE_KINDS, finish_takeover, results_folder
from objdream.core.utils.files import locked
from objdream.core.utils.progress import say

if TYPE_CHECKING:
    from objdream.core.data.dataset import Dataset

# A stage's length is taken from `hours` if that is set, else from `steps`, else from `epochs`.
OVERRULED_BY = {"steps": ["hours"], "epochs": ["hours", "steps"]}


class RunFile(Document):
    """The contents of `run.json`: the run's datasets and settings."""

    FILE = RUN_FILE

    datasets: list[Path]
    datasets_from_run: list[Path] = Field(default_factory=list)
    """The datasets' paths relative to the run folder. With them, a copied or moved project finds its datasets."""
    config: Config
    """The settings. A setting that a finished stage depends on has the value that the stage was trained with."""
    pending: dict[str, Any] = Field(default_factory=dict)
    """The settings that have been changed since training, by dotted key. The next training uses these values."""
    given: list[str] = Field(default_factory=list)
    """The dotted keys of the settings that the user chose. They keep their values when the preset changes."""

    def located_datasets(self, folder: Path) -> list[Path]:
        """Returns every dataset's path: relative to `folder` if that exists, or else the stored absolute path."""
        nearby = [Path(os.path.normpath(folder.resolve() / path)) for path in self.datasets_from_run]
        return [
            relative if relative.exists() else stored
            for stored, relative in zip(self.datasets, nearby or self.datasets, strict=True)
        ]


@dataclass(frozen=True)
class Run:
    """A run folder, together with the datasets and settings that a command uses for it.

    A `Run` is immutable. The `with_` methods return changed copies, and `save` writes `run.json`.
    """

    folder: Path
    config: Config
    """The settings that the user wants now. The settings that an artifact was made with are in its header."""
    datasets: Sequence[Path] = ()
    given: Collection[str] = ()
    """The dotted keys of the settings that the user chose. They keep their values when the preset changes."""
    is_next: bool = False
    """Whether `results` is the folder of the new policy that is being trained, instead of the current policy's."""

    @classmethod
    def open(
        cls,
        folder: str | Path,
        overrides: Mapping[str, Any] | None = None,
        preset: str | None = None,
        create: bool = False,
        annotating: bool = False,
    ) -> Self:
        """Opens the run in `folder`, with `overrides` applied. Nothing is written until `save` is called.

        With `create`, a folder that holds no run gives a new one. `preset` changes the run's preset. That also changes
        the `annotate` settings only if `annotating` is true.
        """
        folder = Path(folder).expanduser()
        overrides = dict(overrides or {})
        named = overrides.pop("preset", None)
        preset = preset or named
        if (results_folder(folder) / RUN_FILE).is_file():
            stored = RunFile.load(results_folder(folder))
            config = with_values(stored.config, stored.pending)
            run = cls(folder, config, stored.located_datasets(folder), stored.given)
            run = run.with_preset(preset or run.config.preset, annotating)
        elif create:
            run = cls(folder, preset_config(preset or default_preset()))
            if not preset:
                say(f"Using preset {run.config.preset}, the largest that fits this machine. `train` chooses again.")
        else:
            raise ObjDreamError(
                f"{folder} is not a run folder: add --run FOLDER, or start with `objdream annotate DATASET`",
                ErrorCode.NOT_FOUND,
            )
        return run.with_choices(overrides | ({"preset": preset} if preset else {}))

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        """Returns the run with `overrides` applied, without recording them as the user's choices."""
        return replace(self, config=override(self.config, overrides))

    def with_choices(self, overrides: Mapping[str, Any]) -> Self:
        """Returns the run with `overrides` applied and recorded as the user's choices.

        A new length for a stage unsets any earlier length that would overrule it. For example, `steps` unsets `hours`.
        """
        nested = merge({}, overrides)
        for stage in STAGE_KINDS:
            for name, overruling in OVERRULED_BY.items():
                section = nested.get(f"stage{stage}")
                if isinstance(section, dict) and section.get(name):
                    nested[f"stage{stage}"] = dict.fromkeys(overruling) | section
        chosen = [key for key in flatten(self.config) if _has_key(nested, key)] if overrides else []
        return replace(self.with_settings(nested), given=sorted({*self.given, *chosen}))

    def with_preset(self, name: str, annotating: bool = False) -> Self:
        """Returns the run with the defaults of another preset.

        The user's choices and the `data` settings are kept. So are the `annotate` settings, unless `annotating` is
        true.
        """
        if name == self.config.preset:
            return self
        sections = ("data",) if annotating else ("data", "annotate")
        values = flatten(self.config).items()
        kept = {key: value for key, value in values if key in self.given or key.partition(".")[0] in sections}
        return replace(self, config=with_values(preset_config(name), kept | {"preset": name}))

    def with_datasets(self, sources: Sequence[Path]) -> Self:
        """Returns the run with these datasets, each of which is named by its path or Hugging Face id."""
        from objdream.core.data.opening import locate_dataset

        paths = [locate_dataset(source) for source in sources]
        # A link to a file is not resolved, because in the Hugging Face cache the target is named by a hash.
        paths = [path.resolve() if path.is_dir() else path.parent.resolve() / path.name for path in paths]
        if len(set(paths)) < len(paths):
            raise ObjDreamError("a dataset is named twice: name every dataset only once")
        if any(self.folder.resolve().is_relative_to(path) for path in paths):
            raise ObjDreamError(
                f"the run folder {self.folder} is inside the dataset: add --run with a folder outside it"
            )
        return replace(self, datasets=paths)

    def open_dataset(self) -> "Dataset":
        """Opens the run's datasets as one `Dataset`. Unreadable episodes are left out and listed in its `faults`."""
        from objdream.core.data.opening import open_dataset

        if not self.datasets:
            raise ObjDreamError(
                f"{self.folder} has no dataset yet: run `objdream annotate DATASET`", ErrorCode.NOT_FOUND
            )
        if missing := [path for path in self.datasets if not path.exists()]:
            raise ObjDreamError(
                f"the dataset {missing[0]} is gone: name its new place with `objdream annotate DATASET --run "
                f"{self.folder}`, which keeps the existing annotations",
                ErrorCode.NOT_FOUND,
            )
        return open_dataset(*self.datasets, skip_faulty=True, **dict(self.config.data))

    def save(self) -> None:
        """Writes the datasets and settings to `run.json`."""
        self.present.run_file(self.folder).save(self.folder)

    def run_file(self, folder: Path) -> RunFile:
        """Returns the `run.json` that describes this run, with relative dataset paths that start from `folder`."""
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
        """Returns the run with the settings that its finished stages were trained with, ignoring later changes."""
        results = {stage: header.config for stage, header in self.headers().items()}
        return replace(self, config=as_trained(self.config, results))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the run folder's lock during the block, after completing any interrupted replacement of the policy."""
        with locked(self.folder):
            finish_takeover(self.folder)
            yield

    @property
    def results(self) -> Path:
        """The folder that holds the artifacts and checkpoints."""
        return self.folder / NEXT if self.is_next else results_folder(self.folder)

    @property
    def present(self) -> Self:
        """A view of the run whose results are those of the current policy."""
        return replace(self, is_next=False)

    @property
    def latest(self) -> Self:
        """A view of the run whose results are those of the unfinished new policy, or else of the current one."""
        return replace(self, is_next=(self.folder / NEXT).is_dir())

    @property
    def has_begun(self) -> bool:
        """Whether any stage has been trained, wholly or in part."""
        return self.latest.is_next or any(path.exists() for path in self.stage_files())

    def stage_files(self) -> list[Path]:
        """Returns the paths of each stage's trained weights and then its checkpoint. The files might not exist."""
        return [path for stage in STAGE_KINDS for path in (self.artifact(stage), self.checkpoint(stage))]

    def artifact(self, stage: int) -> Path:
        """Returns the path of the stage's trained weights. The file might not exist."""
        return self.results / f"{STAGE_KINDS[stage]}.safetensors"

    def checkpoint(self, stage: int) -> Path:
        """Returns the path of the checkpoint from which the stage resumes. The file might not exist."""
        return self.results / CHECKPOINTS / f"stage{stage}.safetensors"

    def headers(self) -> dict[int, Header]:
        """Returns the header of every finished stage, by stage number.

        An artifact whose header cannot be read is left out, so that training can replace it. The tensors are not
        checked.
        """
        found = {}
        for stage in STAGE_KINDS:
            with suppress(ObjDreamError, FileNotFoundError):
                found[stage] = read_header(self.artifact(stage))
        return found

    def weights(self) -> dict[str, str]:
        """Returns the hash of every finished stage's artifact, by the artifact's kind, such as `encoder`."""
        return {STAGE_KINDS[stage]: header.hash for stage, header in self.headers().items()}

    def is_stale(self, header: Header) -> bool:
        """Returns whether an earlier stage that the artifact was made from has since been retrained or removed."""
        return any(
            not self.artifact(stage).exists() or read_header(self.artifact(stage)).hash != header.parents[kind]
            for stage, kind in STAGE_KINDS.items()
            if kind in header.parents
        )

    def require(self, stage: int) -> Header:
        """Returns the header of a stage's artifact. It is an error if the artifact is missing or stale (`is_stale`)."""
        fix = f"run `objdream train --stage {stage}`"
        if not self.artifact(stage).exists():
            raise ObjDreamError(f"stage {stage} has not been trained in {self.folder}: {fix}", ErrorCode.NOT_TRAINED)
        header = read_header(self.artifact(stage), STAGE_KINDS[stage])
        if self.is_stale(header):
            raise ObjDreamError(
                f"{self.artifact(stage)} is stale, since an earlier stage was trained again or removed: {fix}",
                ErrorCode.OUT_OF_DATE,
            )
        return header


def _has_key(nested: Any, key: str) -> bool:
    """Returns whether a nested dictionary has a value at the dotted `key`."""
    for name in key.split("."):
        if not isinstance(nested, Mapping) or name not in nested:
            return False
        nested = nested[name]
    return True
