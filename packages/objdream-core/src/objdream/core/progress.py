"""Messages and progress bars, all on stderr."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

LOG_INTERVAL_S = 30

_console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_console.quiet = os.environ.get("RANK", "0") != "0"  # under torchrun, one process speaks for all


def say(message: str) -> None:
    _console.print(message)


@contextmanager
def progress(title: str, total: float, done: float = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount=1, note="")`. Into a file, it writes a line now and then in place of the bar."""
    bar = Progress(
        *Progress.get_default_columns(), TextColumn("{task.fields[note]}"), console=_console, disable=not total
    )
    task = bar.add_task(title, total=total, note="")
    bar.update(task, completed=done)
    logged = time.monotonic()

    def advance(amount: float = 1, note: str = "") -> None:
        nonlocal logged
        bar.update(task, advance=amount, note=note)
        if not _console.is_terminal and time.monotonic() - logged > LOG_INTERVAL_S:
            logged = time.monotonic()
            say(f"{title} {bar.tasks[0].percentage:.0f}% {note}")

    with bar:
        yield advance
