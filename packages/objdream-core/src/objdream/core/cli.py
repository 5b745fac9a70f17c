"""The `objdream` command, and the options and output format that its subcommands have in common.

A subcommand imports heavy libraries inside its function, so that `--help` stays quick.
"""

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

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.plugins import load_plugin, plugin_names

if TYPE_CHECKING:
    from objdream.core.config.schema import Config
    from objdream.core.storage.run import Run

Result = dict[str, Any]
PRESETS = ("tiny", "small", "paper")
PATH = click.Path(path_type=Path, readable=False)
LIST_ITEM_CHARS = 40  # A list that has a longer item is printed with one item on each line.
# The numbers of two parameters of glibc's `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


class _PluginCommands(click.Group):
    """A group of subcommands that are loaded from the entry points in `objdream.commands`.

    It prints a user's mistake as one line, without a traceback.
    """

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


@click.group(cls=_PluginCommands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="objdream-core")
def main() -> None:
    """Turn robot demonstrations into an object-centric vision-language-action policy.

    \b
    Examples:
      objdream demo
      objdream annotate my_dataset && objdream train && objdream serve

    \b
    To turn on completion in bash (for zsh, write zsh_source):
      eval "$(_OBJDREAM_COMPLETE=bash_source objdream)"
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # transformers imports torchao, which makes torch log a warning that a user can do nothing about.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in str(record.msg))
    _tune_memory()


def _tune_memory() -> None:
    """Makes garbage collection and memory allocation faster.

    Only the command calls this function, so a program that imports ObjDream keeps its memory settings.
    """
    # torch and transformers create a million long-lived objects, which the collector would scan again and again.
    gc.set_threshold(50_000)
    # By default glibc returns freed large blocks to the kernel, so every step on a CPU would page them in again.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)


@dataclass(frozen=True)
class Options:
    """The options that the subcommands have in common: `--run`, `--config` and `--set`."""

    folder: Path
    """The run folder that `--run` names."""
    config_file: Path | None
    """The settings file or recipe that `--config` names."""
    assignments: tuple[str, ...]
    """The `key=value` text of every `--set`, in the order given."""

    def open_run(self, preset: str | None = None, create: bool = False, annotating: bool = False) -> "Run":
        """Opens the run with the given settings applied, for a command that changes the run, such as `train`.

        The arguments are those of `Run.open`. A quantised precision is refused, because it is only for inference.
        """
        from objdream.core.config.schema import QUANTISED
        from objdream.core.storage.run import Run

        run = Run.open(self.folder, self.overrides(), preset, create, annotating)
        if run.config.precision in QUANTISED:
            raise ObjDreamError(
                f"precision {run.config.precision} is only for running a trained policy: leave precision unset here",
                ErrorCode.INVALID_SETTING,
            )
        return run

    def open_trained_run(self, only_reads: bool = False) -> "Run":
        """Opens the run for a command that uses a trained policy, such as `serve`.

        A setting that training has fixed is refused, because it would have no effect. With `only_reads`, the command
        promises not to write to the run, and `--run` may then also be a Hugging Face id.
        """
        from objdream.core.config.schema import LOCAL_SETTINGS
        from objdream.core.storage.run import Run
        from objdream.core.utils.hub import locate_policy
        from objdream.core.utils.progress import say

        allowed = [name for name in LOCAL_SETTINGS if name != "annotate"] + ["annotate.parser"]
        for key in _dotted_keys(self.overrides()):
            if key not in allowed and key.partition(".")[0] not in allowed:
                raise ObjDreamError(
                    f"the setting {key} is fixed by training: this command can only set {', '.join(allowed)}",
                    ErrorCode.INVALID_SETTING,
                )
        run = Run.open(locate_policy(self.folder) if only_reads else self.folder, self.overrides())
        if run.latest.is_next:
            say(f"Note: a newer policy is unfinished in {run.folder}. This command uses the last finished policy.")
        return run

    def check_settings(self) -> "Config":
        """Validates the given settings and returns them applied to the defaults, for a command that needs no run."""
        from objdream.core.config.overrides import override
        from objdream.core.config.schema import Config

        return override(Config(), self.overrides())

    def overrides(self) -> dict[str, Any]:
        """Returns the settings that `--config` and `--set` give, as a nested dictionary."""
        from objdream.core.config.overrides import read_overrides

        return read_overrides(self.config_file, self.assignments)


def command(name: str, folder: str = "run") -> Callable[[Callable[..., Result]], click.Command]:
    """Returns a decorator that turns a function into the subcommand `name`, with the common options added.

    The options are `--run`, whose default is `folder`, `--config`, `--set` and `--json`. The function takes `Options`
    as its first argument and returns the result to print. Anything that the function prints itself goes to stderr.
    """

    def decorate(function: Callable[..., Result]) -> click.Command:
        @functools.wraps(function)
        def callback(run: Path, config: Path | None, assignments: tuple[str, ...], as_json: bool, **rest: Any) -> None:
            with contextlib.redirect_stdout(sys.stderr):  # libraries print too, but stdout is only for the result
                result = function(Options(run, config, assignments), **rest)
            if os.environ.get("RANK", "0") == "0":  # under torchrun, only the first process prints
                click.echo(json.dumps(result, default=str) if as_json else "\n".join(result_lines(result)))

        subcommand = click.command(name)(callback)
        subcommand.params += [
            click.Option(
                ["--run"], type=PATH, default=folder, metavar="DIR", show_default=True, help="The run folder."
            ),
            click.Option(
                ["--config"],
                type=PATH,
                metavar="FILE",
                help="A settings file in YAML or JSON, or the name of a recipe (libero or robotwin).",
            ),
            click.Option(
                ["--set", "assignments"],
                multiple=True,
                metavar="KEY=VALUE",
                shell_complete=_complete_setting_key,
                help="Change one setting. This option can be repeated. `objdream settings` lists the keys.",
            ),
            click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object."),
        ]
        return subcommand

    return decorate


def _complete_setting_key(context: click.Context, option: click.Parameter, typed: str) -> list[str]:
    from objdream.core.config.schema import Config

    return [key for key in _dotted_keys(Config().model_dump()) if key.startswith(typed)]


def _dotted_keys(values: Result) -> Iterator[str]:
    """Yields the full key, such as `stage2.steps`, of every value in a nested dictionary."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from (f"{key}.{rest}" for rest in _dotted_keys(value))
        else:
            yield key


def result_lines(result: Result, indent: str = "") -> Iterator[str]:
    """Yields a command's result as `key: value` lines. An empty section or list is printed as `none`."""
    for key, value in result.items():
        if isinstance(value, dict):
            yield f"{indent}{key}:" if value else f"{indent}{key}: none"
            yield from result_lines(value, indent + "  ")
        elif isinstance(value, list) and any(len(str(item)) > LIST_ITEM_CHARS for item in value):
            yield f"{indent}{key}:"
            yield from (f"{indent}  - {item}" for item in value)
        else:
            yield f"{indent}{key}: {_format_value(value)}"


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_value, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
