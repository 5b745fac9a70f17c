"""Running commands as a user would type them, for the commands that are made of others."""

import json
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from objdream.core.errors import ObjDreamError
from objdream.core.files import write_text
from objdream.core.progress import say
from objdream.core.settings import PRESET_FOLDER, merge, read_overrides


def objdream(*words: object, processes: int = 1) -> dict[str, Any]:
    """Shows the command and returns its result. Several `processes` run it under torchrun."""
    arguments = list(map(str, words))
    torchrun = ["--standalone", f"--nproc-per-node={processes}"] * (processes > 1)
    say("\n$ " + shlex.join([*["torchrun", *torchrun, "--no-python"] * bool(torchrun), "objdream", *arguments]))
    launcher = ["-m", "torch.distributed.run", *torchrun, "-m", "--"] if torchrun else ["-m"]
    with subprocess.Popen(
        [sys.executable, *launcher, "objdream.core", *arguments, "--json"], stdout=subprocess.PIPE
    ) as child:
        try:
            output, _ = child.communicate()
        except KeyboardInterrupt:  # which the child got too, and it is saving its work
            child.wait()
            raise
    if child.returncode:
        raise ObjDreamError(f"`objdream {arguments[0]}` stopped: run this again to resume from there")
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith(b"{")))  # NCCL prints too


def write_recipe(name: str, overrides: Mapping[str, Any], folder: Path) -> Path:
    """A built-in recipe with the user's settings, as a file for `--config`."""
    write_text(
        path := folder / f"{name}.yaml",
        yaml.safe_dump(merge(read_overrides(PRESET_FOLDER / f"{name}.yaml"), overrides)),
    )
    return path
