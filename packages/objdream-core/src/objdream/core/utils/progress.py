"""Prints messages and progress bars. All of them go to stderr."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

LOG_INTERVAL_S = 30
ESTIMATE_AFTER_S = 10  # the speed is measured for this long before the remaining time is estimated
REESTIMATE_FACTOR = 1.3  # a new estimate is printed when the total time has changed by this factor

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_console.quiet = os.environ.get("RANK", "0") != "0"  # under torchrun, only the first process prints
_watchers: list[Callable[[str, float, float], None]] = []


def format_duration(seconds: float) -> str:
    """Returns a rounded duration in words, such as `2.5 hours`. The shortest result is `2 seconds`."""
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{max(2, round(seconds))} seconds"


def say(message: str) -> None:
    """Prints a message for the user on stderr. Nothing is printed inside `silence`, or on a rank other than 0."""
    _console.print(message)


@contextmanager
def silence() -> Iterator[None]:
    """Hides messages and progress bars during the block."""
    was_quiet = _console.quiet
    _console.quiet = True
    try:
        yield
    finally:
        _console.quiet = was_quiet


@contextmanager
def watching(watcher: Callable[[str, float, float], None]) -> Iterator[None]:
    """Calls `watcher(title, done, total)` whenever a progress bar starts or moves during the block."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@contextmanager
def progress(title: str, total: float, done: float = 0, estimates: bool = False) -> Iterator[Callable[..., None]]:
    """Shows a progress bar, and yields the function `advance(amount=1, note="")` that moves it.

    `total` is the amount of work in all, and `done` is the amount that is already finished at the start.

    If stderr is not a terminal, a line is printed every 30 seconds instead. With `estimates`, a message says after a
    few seconds how long the remaining work will take.
    """
    bar = Progress(
        *Progress.get_default_columns(), TextColumn("{task.fields[note]}"), console=_console, disable=not total
    )
    task = bar.add_task(title, total=total, note="")
    bar.update(task, completed=done)
    logged = time.monotonic()
    estimate = _TimeEstimate(title, total) if estimates else None

    def notify() -> None:
        for watcher in _watchers if total else ():
            watcher(title, bar.tasks[0].completed, total)

    def advance(amount: float = 1, note: str = "") -> None:
        nonlocal logged
        bar.update(task, advance=amount, note=note)
        notify()
        if estimate:
            estimate.update(bar.tasks[0].completed)
        if not _console.is_terminal and time.monotonic() - logged > LOG_INTERVAL_S:
            logged = time.monotonic()
            say(f"{title} {bar.tasks[0].percentage:.0f}% {note}")

    with bar:
        notify()
        yield advance


class _TimeEstimate:
    """An estimate of a task's remaining time, which is printed at first and again whenever it changes much."""

    def __init__(self, title: str, total: float) -> None:
        self.title = title
        self.total = total
        # The time and progress at the first update. Measuring the speed from there leaves out any warm-up.
        self.first: tuple[float, float] | None = None
        self.stated_s: float | None = None

    def update(self, done: float) -> None:
        self.first = self.first or (time.monotonic(), done)
        first_time, first_done = self.first
        elapsed = time.monotonic() - first_time
        if elapsed < ESTIMATE_AFTER_S or done <= first_done:
            return
        left = elapsed * (self.total - done) / (done - first_done)
        is_new = not self.stated_s or not 1 / REESTIMATE_FACTOR < (elapsed + left) / self.stated_s < REESTIMATE_FACTOR
        if is_new and left > ESTIMATE_AFTER_S:
            self.stated_s = elapsed + left
            say(f"{self.title} will take about {format_duration(left)} more.")
