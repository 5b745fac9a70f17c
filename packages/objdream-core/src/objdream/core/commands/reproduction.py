"""Trains and scores the rows of one of the paper's tables. All rows use the same annotations and encoder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from objdream.core.cli import Options, result_lines
from objdream.core.commands.paper_tables import SETTINGS_NOT_IN_PAPER, TABLETOP_DEMONSTRATIONS, Evaluation, Table
from objdream.core.commands.subcommands import objdream
from objdream.core.config.overrides import PRESET_FOLDER, merge, override, preset_config, read_overrides
from objdream.core.config.yaml_format import dump
from objdream.core.errors import ErrorCode, ObjDreamError, suggest
from objdream.core.storage.history import fork
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, write_text
from objdream.core.utils.progress import say


@dataclass(frozen=True)
class Reproduction:
    """One call of `objdream reproduce`. The fields after `options` are the command's arguments and options."""

    table: Table
    options: Options
    datasets: Sequence[Path]
    rows: Sequence[str]
    boxes: Path | None
    gpus: int
    episodes: int | None
    python: str | None
    plus_python: str | None
    robotwin: Path | None

    def __post_init__(self) -> None:
        for name in self.rows:
            if name not in self.table.rows:
                raise ObjDreamError(f"this table has no row {name!r}: {suggest(name, self.table.rows)}")

    def settings(self) -> dict[str, Any]:
        """Returns the settings of the table's recipe as a nested dictionary, with `--config` and `--set` applied."""
        name = self.table.recipe
        recipe = read_overrides(PRESET_FOLDER / f"{name}.yaml") if name else {"preset": "tiny"}
        return merge(recipe, self.options.overrides())

    def write_recipe(self) -> Path:
        """Writes the settings to a file that `--config` can read, and returns its path."""
        path = self.options.folder / "recipes" / f"{self.table.recipe or 'tabletop'}-{digest(self.settings())[:8]}.yaml"
        write_text(path, dump(self.settings()))
        return path

    def plan(self) -> dict[str, Any]:
        """Returns what `--plan` prints: the data, the cost, the paper's scores and the settings it omits."""
        settings = self.settings()
        config = override(preset_config(settings["preset"]), settings)
        rows = list(self.rows or self.table.rows)
        cost: dict[str, str] = {"preset": config.preset}
        for number in (1, 2, 3):
            stage = getattr(config, f"stage{number}")
            steps = stage.steps or f"at least {stage.least_steps}"
            times = "once" if number == 1 or len(rows) == 1 else f"for each of {len(rows)} rows"
            cost[f"stage {number}"] = f"{steps} steps of {stage.batch_size} samples, {times}"
        for title, evaluation in self.table.evaluations.items():
            cost[title] = f"{evaluation.episodes} episodes a row, by its protocol"
        cost["hardware"] = "a CPU" if config.preset == "tiny" else "the paper used 8 H100s, and does not say how long"
        return {
            "data": self.table.data,
            "rows": rows,
            "cost": cost,
            "not given by the paper": {key: attrgetter(key)(config) for key in SETTINGS_NOT_IN_PAPER},
            "the paper's success, in percent": dict(self.table.paper),
        }

    def run(self) -> dict[str, Any]:
        """Prints the plan, trains and scores every selected row, and returns the scores beside the paper's.

        Each row's scores are also written to `scores.json` in its folder. LIBERO-Plus needs `plus_python`, and is
        skipped without it.
        """
        say("\n".join(result_lines(self.plan())))
        folder = self.options.folder
        is_tabletop = self.table.recipe is None
        if not self.datasets and not is_tabletop:
            raise ObjDreamError("no dataset was given: name the datasets that are listed above, after the table's name")
        if self.table.recipe == "robotwin" and not self.robotwin:
            raise ObjDreamError("name RoboTwin's checkout with --robotwin, so that the policy can be scored")
        evaluations = {
            title: evaluation
            for title, evaluation in self.table.evaluations.items()
            if evaluation.benchmark != "libero-plus" or self.plus_python
        }
        if len(evaluations) < len(self.table.evaluations):
            say("\nLIBERO-Plus will not be scored. Run this again with --plus-python to add it.")

        recipe = self.write_recipe()
        # With --row, skip a finished full model. Machines that train one row each would all need its lock.
        if not (self.rows and (folder / "expert.safetensors").exists()):
            self._train_full_model(recipe)
        scores = {}
        for name in self.rows or self.table.rows:
            run = self._train_ablation(name, recipe) if self.table.rows[name] else folder
            self._require_recipe(run, recipe)
            scores[name] = {title: self._score(run, evaluation) for title, evaluation in evaluations.items()}
            write_text(run / "scores.json", json.dumps(scores[name], indent=1))
        return {"scores": scores, "the paper's success, in percent": dict(self.table.paper)}

    def _train_full_model(self, recipe: Path) -> None:
        folder = self.options.folder
        boxes = self.boxes
        datasets = self.datasets or [folder / "dataset"]
        if not self.datasets:
            boxes = boxes or datasets[0] / "boxes.json"
            if not datasets[0].exists():
                objdream("collect", "tabletop", datasets[0], "--episodes", TABLETOP_DEMONSTRATIONS)
        boxes_option = ["--boxes", boxes] if boxes else []
        objdream("annotate", *datasets, *boxes_option, "--config", recipe, "--run", folder)
        objdream("train", "--run", folder, processes=self.gpus)

    def _require_recipe(self, run: Path, recipe: Path) -> None:
        """Raises an error if stage 2 or 3 of `run` was trained with other settings than the recipe's.

        `train` keeps a finished stage that is longer than requested, and such a row could not be compared fairly.
        """
        wanted = Run.open(self.options.folder, read_overrides(recipe)).config
        for number in (2, 3):
            trained = getattr(Run.open(run).require(number).config, f"stage{number}")
            for key, value in getattr(wanted, f"stage{number}"):
                if value not in (None, getattr(trained, key)):
                    raise ObjDreamError(
                        f"{run} was trained with stage{number}.{key}={getattr(trained, key)}, "
                        f"but the recipe has {value}: use a new --run folder",
                        ErrorCode.OUT_OF_DATE,
                    )

    def _train_ablation(self, name: str, recipe: Path) -> Path:
        """Trains the row `name` in a fork of the full model's run, and returns the fork's folder."""
        base = self.options.folder
        run = base / "ablations" / name
        if not run.exists():
            fork(Run.open(base), run, with_policy=False)
        if Run.open(run).require(1).hash != Run.open(base).require(1).hash:
            raise ObjDreamError(
                f"{run} has a different encoder from {base}, so they cannot be compared: "
                f"move or delete {run}, so that the row is trained again",
                ErrorCode.OUT_OF_DATE,
            )
        switches = [f"--set=components.{component}=false" for component in self.table.rows[name]]
        objdream("train", "--config", recipe, *switches, "--run", run, processes=self.gpus)
        return run

    def _score(self, run: Path, evaluation: Evaluation) -> dict[str, Any]:
        """Runs `objdream eval` and returns its main results.

        If there are more than two suites and shifts in all, the success rate of each is added, except for `none`.
        """
        python = self.plus_python if evaluation.benchmark == "libero-plus" else self.python
        given = {"--episodes": self.episodes, "--python": python, "--robotwin": self.robotwin}
        words = [word for option, value in given.items() if value for word in (option, value)]
        result = objdream("eval", evaluation.benchmark, *evaluation.options, *words, "--run", run)
        groups = result.get("suites", {}) | result.get("shifts", {})
        rates = {name: group["success_rate"] for name, group in groups.items()}
        kept = {key: result[key] for key in ("success_rate", "interval_95", "episodes", "report")}
        return kept | {name: rate for name, rate in rates.items() if len(rates) > 2 and name != "none"}
