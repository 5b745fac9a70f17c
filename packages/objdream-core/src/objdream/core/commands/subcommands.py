"""Running commands as a user would type them, for the commands that are made of others."""

import json
import shlex
import subprocess
import sys
from typing import Any

from objdream.core.errors import ObjDreamError
from objdream.core.utils.progress import say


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
