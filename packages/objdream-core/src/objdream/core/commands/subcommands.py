"""Runs an `objdream` command in a child process. `demo` and `reproduce` are built from such commands."""

import json
import shlex
import subprocess
import sys
from typing import Any

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.progress import say


def objdream(*words: object, processes: int = 1) -> dict[str, Any]:
    """Prints and runs `objdream WORDS...`, and returns its JSON result. With several `processes`, torchrun runs it."""
    arguments = list(map(str, words))
    shown = ["objdream", *arguments]
    launcher = ["-m"]
    if processes > 1:
        torchrun_options = ["--standalone", f"--nproc-per-node={processes}"]
        shown = ["torchrun", *torchrun_options, "--no-python", *shown]
        launcher = ["-m", "torch.distributed.run", *torchrun_options, "-m", "--"]
    say("\n$ " + shlex.join(shown))
    with subprocess.Popen(
        [sys.executable, *launcher, "objdream.core", *arguments, "--json"], stdout=subprocess.PIPE
    ) as child:
        try:
            output, _ = child.communicate()
        except KeyboardInterrupt:  # the child got the interrupt too, and needs time to save its work
            child.wait()
            raise
    if child.returncode:
        raise ObjDreamError(
            f"`objdream {arguments[0]}` stopped before it finished: "
            "correct any error that it printed above, and run the same command again to resume",
            ErrorCode.INTERRUPTED,
        )
    json_lines = [line for line in output.splitlines() if line.startswith(b"{")]  # NCCL also prints to stdout
    return json.loads(json_lines[-1])
