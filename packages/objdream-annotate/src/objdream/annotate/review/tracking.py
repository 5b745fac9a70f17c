"""Runs `objdream annotate` for the review page. A separate process frees the models' memory when it is done."""

import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from objdream.annotate.activity import read_progress
from objdream.core.errors import ErrorCode, ObjDreamError

MAX_NOTES = 20
NOTE_OPENINGS = ("Note: ", "Only ")  # The page repeats the command's lines that start like this.


class Tracking:
    """The annotation command that the page starts. `options` are further words of that command."""

    def __init__(self, folder: Path, options: Sequence[str] = ()) -> None:
        self.folder = folder
        self.command = [sys.executable, "-m", "objdream.core", "annotate", f"--run={folder.resolve()}", *options]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._outcome: dict[str, Any] = {}

    def start(self) -> None:
        """Starts the command. It takes the run's lock itself, and so fails if another command is writing the run."""
        with self._lock:
            if self._process or read_progress(self.folder):
                raise ObjDreamError("this run is being annotated already: wait until that is done", ErrorCode.BUSY)
            self._outcome = {}
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
            )
            threading.Thread(target=self._wait, args=[self._process], daemon=True).start()

    def _wait(self, process: subprocess.Popen[str]) -> None:
        lines = process.communicate()[1].strip().splitlines()
        notes = [line for line in lines if line.startswith(NOTE_OPENINGS)][:MAX_NOTES]
        error = None
        if process.returncode < 0:
            error = "it was stopped, and continues from there when you track again"
        elif process.returncode:
            error = lines[-1].removeprefix("Error: ") if lines else f"it ended with status {process.returncode}"
        with self._lock:
            self._outcome = {"error": error, "notes": notes}
            self._process = None

    def stop(self) -> None:
        """Ends the command if the page started it. The episodes that it has finished are kept."""
        if process := self._process:
            process.terminate()
            process.wait()

    def state(self) -> dict[str, Any]:
        """Returns the `progress` of any annotation of the run, and the outcome of the page's last one, for JSON."""
        with self._lock:
            progress = read_progress(self.folder)
            if progress:  # A later annotation outdates the outcome.
                self._outcome = {}
            starting = {"title": "Starting", "done": 0, "total": 0} if self._process else None
            return {"progress": progress or starting, "is_own": bool(self._process)} | self._outcome
