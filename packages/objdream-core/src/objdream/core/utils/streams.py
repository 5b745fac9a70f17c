"""Overlapping the making of items with their use."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")


def read_ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """`items`, which another thread makes up to `count` in advance. An error arrives in its item's place."""
    source, end = iter(items), object()
    with ThreadPoolExecutor(1) as pool:
        coming: deque[Any] = deque(pool.submit(next, source, end) for _ in range(count))
        while (item := coming.popleft().result()) is not end:
            coming.append(pool.submit(next, source, end))
            yield item
