"""Training and scoring each row of one of the paper's tables. Rows share their annotations and their encoder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from objdream.core.cli import Options, lines
from objdream.core.commands.paper_tables import TABLETOP_DEMONSTRATIONS, UNSTATED, Benchmark, Table
from objdream.core.commands.subcommands import objdream
from objdream.core.config.overrides import PRESET_FOLDER, merge, override, preset_config, read_overrides
from objdream.core.config.yaml_format import dump
from objdream.core.errors import ObjDreamError, suggest
from objdream.core.storage.history import fork
from objdream.core.storage.run import Run
from objdream.core.utils.files import digest, write_text
from objdream.core.utils.progress import say


@dataclass(frozen=True)
class Reproduction:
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
        """Returns the table's recipe, with the user's changes."""
        name = self.table.recipe
        recipe = read_overrides(PRESET_FOLDER / f"{name}.yaml") if name else {"preset": "tiny"}
        return merge(recipe, self.options.overrides())

    def write_recipe(self) -> Path:
        """Writes the settings as a file for `--config`."""
        path = self.options.folder / "recipes" / f"{self.table.recipe or 'tabletop'}-{digest(self.settings())[:8]}.yaml"
        write_text(path, dump(self.settings()))
        return path

    def plan(self) -> dict[str, Any]:
        settings = self.settings()
        config, rows = override(preset_config(settings["preset"]), settings), list(self.rows or self.table.rows)
        stages = {n: getattr(config, f"stage{n}") for n in (1, 2, 3)}
        return {
            "data": self.table.data,
            "rows": rows,
            "cost": {
                "preset": config.preset,
                **{
                    f"stage {n}": f"{own.steps or f'at least {own.least_steps}'} steps of {own.batch_size} samples, "
                    + ("once" if n == 1 or len(rows) == 1 else f"for each of {len(rows)} rows")
                    for n, own in stages.items()
                },
                **{
                    name: f"{each.episodes} episodes a row, by its protocol"
                    for name, each in self.table.benchmarks.items()
                },
                "hardware": "a CPU" if config.preset == "tiny" else "the paper used 8 H100s, and does not say how long",
            },
            "not given by the paper": {key: attrgetter(key)(config) for key in UNSTATED},
            "the paper's success, in percent": dict(self.table.paper),
        }

    def run(self) -> dict[str, Any]:
        say("\n".join(lines(self.plan())))
        folder, is_tabletop = self.options.folder, self.table.recipe is None
        if not self.datasets and not is_tabletop:
            raise ObjDreamError("name the datasets that are listed above, after the table's name")
        if self.table.recipe == "robotwin" and not self.robotwin:
            raise ObjDreamError("name RoboTwin's checkout with --robotwin, so that the policy can be scored")
        benchmarks = {k: v for k, v in self.table.benchmarks.items() if v.world != "libero-plus" or self.plus_python}
        if len(benchmarks) < len(self.table.benchmarks):
            say("\nLIBERO-Plus will not be scored. Run this again with --plus-python to add it.")

        recipe = self.write_recipe()
        # Machines that each take a row would otherwise meet at the lock.
        if not (self.rows and (folder / "expert.safetensors").exists()):
            self._train_in_full(recipe)
        scores = {}
        for name in self.rows or self.table.rows:
            run = self._trained(name, recipe) if self.table.rows[name] else folder
            self._require_recipe(run, recipe)
            scores[name] = {title: self._score(run, each) for title, each in benchmarks.items()}
            write_text(run / "scores.json", json.dumps(scores[name], indent=1))
        return {"scores": scores, "the paper's success, in percent": dict(self.table.paper)}

    def _train_in_full(self, recipe: Path) -> None:
        folder, boxes = self.options.folder, self.boxes
        datasets = self.datasets or [folder / "dataset"]
        if not self.datasets:
            boxes = boxes or datasets[0] / "boxes.json"
            if not datasets[0].exists():
                objdream("collect", "tabletop", datasets[0], "--episodes", TABLETOP_DEMONSTRATIONS)
        objdream("annotate", *datasets, *["--boxes", boxes] * bool(boxes), "--config", recipe, "--run", folder)
        objdream("train", "--run", folder, processes=self.gpus)

    def _require_recipe(self, run: Path, recipe: Path) -> None:
        """`train` keeps a finished stage that is longer than it was asked for, and such a row could not be compared."""
        wanted = Run.open(self.options.folder, read_overrides(recipe)).config
        for number in (2, 3):
            own = getattr(Run.open(run).require(number).config, f"stage{number}")
            for key, value in getattr(wanted, f"stage{number}"):
                if value not in (None, getattr(own, key)):
                    raise ObjDreamError(
                        f"{run} was trained with stage{number}.{key}={getattr(own, key)}, and the recipe has {value}: "
                        "use a new --run folder"
                    )

    def _trained(self, name: str, recipe: Path) -> Path:
        base, run = self.options.folder, self.options.folder / "ablations" / name
        if not run.exists():
            fork(Run.open(base), run, with_policy=False)
        if Run.open(run).require(1).hash != Run.open(base).require(1).hash:
            raise ObjDreamError(f"{run} has an older encoder than {base}, so they cannot be compared: move it away")
        switches = [f"--set=components.{component}=false" for component in self.table.rows[name]]
        objdream("train", "--config", recipe, *switches, "--run", run, processes=self.gpus)
        return run

    def _score(self, run: Path, benchmark: Benchmark) -> dict[str, Any]:
        python = self.plus_python if benchmark.world == "libero-plus" else self.python
        given = {"--episodes": self.episodes, "--python": python, "--robotwin": self.robotwin}
        words = [word for option, value in given.items() if value for word in (option, value)]
        result = objdream("eval", benchmark.world, *benchmark.options, *words, "--run", run)
        parts = {name: each["success_rate"] for by in ("suites", "shifts") for name, each in result.get(by, {}).items()}
        kept = {key: result[key] for key in ("success_rate", "interval_95", "episodes", "report")}
        return kept | {name: rate for name, rate in parts.items() if len(parts) > 2 and name != "none"}
