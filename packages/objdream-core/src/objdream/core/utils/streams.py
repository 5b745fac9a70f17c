"""Prefetches the items of an iterator in a background thread."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")


def read_ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yields `items`, while a background thread produces up to `count` of them in advance.

    An error in that thread is raised at the point where the failed item would have been yielded.
    """
    source = iter(items)
    end = object()
    with ThreadPoolExecutor(1) as pool:
        futures: deque[Any] = deque(pool.submit(next, source, end) for _ in range(count))
        while (item := futures.popleft().result()) is not end:
            futures.append(pool.submit(next, source, end))
            yield item
