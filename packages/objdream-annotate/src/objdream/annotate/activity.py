"""Lets the review page see whether `objdream annotate` is running in a run folder, and how far it has got."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from objdream.core.utils.files import write_text
from objdream.core.utils.progress import watching

# The run's own lock cannot be probed, because a command that started during the probe would find the run busy.
LOCK_FILE = ".annotating"
PROGRESS_FILE = ".progress.json"
INTERVAL_S = 0.5


@contextmanager
def publishing_progress(folder: Path) -> Iterator[None]:
    """Writes the state of the current progress bar to the run folder during the block."""
    writing = threading.Lock()
    last_title = ""
    last_time = 0.0

    def publish(title: str, done: float, total: float) -> None:
        nonlocal last_title, last_time
        with writing:
            if title != last_title or time.monotonic() - last_time > INTERVAL_S:
                write_text(folder / PROGRESS_FILE, json.dumps({"title": title, "done": done, "total": total}))
                last_title = title
                last_time = time.monotonic()

    with FileLock(folder / LOCK_FILE), watching(publish):
        try:
            publish("Loading models", 0, 0)
            yield
        finally:
            (folder / PROGRESS_FILE).unlink(missing_ok=True)


def read_progress(folder: Path) -> dict[str, Any] | None:
    """Returns the `title`, `done` and `total` of the running annotation's current step, or None if none is running."""
    with suppress(FileNotFoundError):
        state = json.loads((folder / PROGRESS_FILE).read_bytes())
        try:
            FileLock(folder / LOCK_FILE).acquire(timeout=0).lock.release()  # A killed command leaves the file behind.
        except Timeout:
            return state
    return None
