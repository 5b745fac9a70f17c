"""Messages and progress bars, all on stderr."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

LOG_INTERVAL_S = 30
ESTIMATING_S = 10  # of work, from whose pace the rest is estimated
RESTATED_AT = 1.3  # the factor by which an estimate must prove wrong to be given again

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_console.quiet = os.environ.get("RANK", "0") != "0"  # under torchrun, one process speaks for all


def format_duration(seconds: float) -> str:
    """Returns a rough length of time, in words."""
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{max(2, round(seconds))} seconds"


def say(message: str) -> None:
    _console.print(message)


@contextmanager
def silence() -> Iterator[None]:
    was_quiet = _console.quiet
    _console.quiet = True
    try:
        yield
    finally:
        _console.quiet = was_quiet


@contextmanager
def progress(title: str, total: float, done: float = 0, estimates: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount=1, note="")`. Into a file, it writes a line now and then in place of the bar.

    If it `estimates`, it says after a few seconds how long the work will take.
    """
    bar = Progress(
        *Progress.get_default_columns(), TextColumn("{task.fields[note]}"), console=_console, disable=not total
    )
    task = bar.add_task(title, total=total, note="")
    bar.update(task, completed=done)
    logged = time.monotonic()
    estimate = _Estimate(title, total) if estimates else None

    def advance(amount: float = 1, note: str = "") -> None:
        nonlocal logged
        bar.update(task, advance=amount, note=note)
        if estimate:
            estimate.update(bar.tasks[0].completed)
        if not _console.is_terminal and time.monotonic() - logged > LOG_INTERVAL_S:
            logged = time.monotonic()
            say(f"{title} {bar.tasks[0].percentage:.0f}% {note}")

    with bar:
        yield advance


class _Estimate:
    def __init__(self, title: str, total: float) -> None:
        self.title = title
        self.total = total
        self.first: tuple[float, float] | None = None  # the pace is taken from here on, after any warming up
        self.stated_s: float | None = None

    def update(self, done: float) -> None:
        self.first = self.first or (time.monotonic(), done)
        elapsed = time.monotonic() - self.first[0]
        if elapsed < ESTIMATING_S or done <= self.first[1]:
            return
        left = elapsed * (self.total - done) / (done - self.first[1])
        is_new = not self.stated_s or not 1 / RESTATED_AT < (elapsed + left) / self.stated_s < RESTATED_AT
        if is_new and left > ESTIMATING_S:
            self.stated_s = elapsed + left
            say(f"{self.title} will take about {format_duration(left)} more.")
