"""The `objdream` command, and what its subcommands share. Heavy imports belong inside a command's body."""

import contextlib
import ctypes
import functools
import gc
import json
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from objdream.core.errors import ObjDreamError
from objdream.core.plugins import load_plugin, plugin_names

if TYPE_CHECKING:
    from objdream.core.config.schema import Config
    from objdream.core.storage.run import Run

Result = dict[str, Any]
PRESETS = ("tiny", "small", "paper")
PATH = click.Path(path_type=Path, readable=False)
LIST_ITEM_CHARS = 40  # a list with a longer item is printed one to a line
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return plugin_names("commands")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if ctx.resilient_parsing and cmd_name not in self.list_commands(ctx):  # a shell is completing a word
            return None
        return load_plugin("commands", cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(" ".join(error.format_message().split())) from error  # without the usage block
        except (ObjDreamError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="objdream-core")
def main() -> None:
    """Turn robot demonstrations into an object-centric vision-language-action policy.

    \b
    Examples:
      objdream demo
      objdream annotate my_dataset && objdream train && objdream serve

    \b
    Completion, in bash (or with zsh_source in zsh):
      eval "$(_OBJDREAM_COMPLETE=bash_source objdream)"
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # transformers imports torchao, at which torch warns of torchao's internals.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in str(record.msg))
    _tune_memory()


def _tune_memory() -> None:
    """Only for the command: a program that imports ObjDream keeps its own settings."""
    # torch and transformers make a million objects that last, which Python would search again and again.
    gc.set_threshold(50_000)
    # glibc returns large blocks to the kernel at once, so each step on a CPU would pay to have them paged in again.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)


@dataclass(frozen=True)
class Options:
    """What every command takes."""

    folder: Path
    config_file: Path | None
    assignments: tuple[str, ...]

    def open_run(self, preset: str | None = None, create: bool = False, annotating: bool = False) -> "Run":
        from objdream.core.config.schema import QUANTISED
        from objdream.core.storage.run import Run

        run = Run.open(self.folder, self.overrides(), preset, create, annotating)
        if run.config.precision in QUANTISED:
            raise ObjDreamError(
                f"precision {run.config.precision} is for running a trained policy: leave it unset here"
            )
        return run

    def open_trained_run(self, only_reads: bool = False) -> "Run":
        """For a command that uses a policy as it was trained, where most settings could only be ignored.

        One that `only_reads` takes a Hugging Face id too.
        """
        from objdream.core.config.schema import LOCAL_SETTINGS
        from objdream.core.storage.run import Run
        from objdream.core.utils.hub import locate_policy
        from objdream.core.utils.progress import say

        local = [name for name in LOCAL_SETTINGS if name != "annotate"] + ["annotate.parser"]
        if fixed := [key for key in _dotted(self.overrides()) if not {key, key.partition(".")[0]} & set(local)]:
            raise ObjDreamError(f"{fixed[0]} is fixed by training: here only {', '.join(local)} can be set")
        run = Run.open(locate_policy(self.folder) if only_reads else self.folder, self.overrides())
        if run.latest.is_next:
            say(f"Note: a newer policy is unfinished in {run.folder}. This is the last one that was finished.")
        return run

    def check_settings(self) -> "Config":
        """For a command that needs no run: the given settings over the defaults."""
        from objdream.core.config.overrides import override
        from objdream.core.config.schema import Config

        return override(Config(), self.overrides())

    def overrides(self) -> dict[str, Any]:
        from objdream.core.config.overrides import read_overrides

        return read_overrides(self.config_file, self.assignments)


def command(name: str, folder: str = "run") -> Callable[[Callable[..., Result]], click.Command]:
    """Make a command of a function that takes `Options` first and returns what to print."""

    def decorate(function: Callable[..., Result]) -> click.Command:
        @functools.wraps(function)
        def callback(run: Path, config: Path | None, assignments: tuple[str, ...], as_json: bool, **rest: Any) -> None:
            with contextlib.redirect_stdout(sys.stderr):  # libraries print, and stdout is for the result alone
                result = function(Options(run, config, assignments), **rest)
            if os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks for all
                click.echo(json.dumps(result, default=str) if as_json else "\n".join(lines(result)))

        made = click.command(name)(callback)
        made.params += [
            click.Option(["--run"], type=PATH, default=folder, metavar="DIR", show_default=True, help="Run folder."),
            click.Option(["--config"], type=PATH, metavar="FILE", help="YAML or JSON, or the name of a recipe."),
            click.Option(
                ["--set", "assignments"],
                multiple=True,
                metavar="KEY=VALUE",
                shell_complete=_keys,
                help="One setting; repeatable.",
            ),
            click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object."),
        ]
        return made

    return decorate


def _keys(context: click.Context, option: click.Parameter, typed: str) -> list[str]:
    from objdream.core.config.schema import Config

    return [key for key in _dotted(Config().model_dump()) if key.startswith(typed)]


def _dotted(values: Result) -> Iterator[str]:
    for key, value in values.items():
        yield from (f"{key}.{rest}" for rest in _dotted(value)) if isinstance(value, dict) else [key]


def lines(result: Result, indent: str = "") -> Iterator[str]:
    for key, value in result.items():
        if isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from lines(value, indent + "  ")
        elif value and isinstance(value, list) and any(len(str(each)) > LIST_ITEM_CHARS for each in value):
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {each}" for each in value)
        else:
            yield f"{indent}{key}: {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
