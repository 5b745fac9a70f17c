"""Gathering the work of several threads into batches."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Batcher(Generic[Item, Answer]):
    """Whichever thread finds the device free runs all that is waiting, up to `size` items at a time."""

    def __init__(self, function: Callable[[Sequence[Item]], Sequence[Answer]], size: int) -> None:
        self.function, self.size = function, size
        self.waiting: SimpleQueue[tuple[Item, Future[Answer]]] = SimpleQueue()
        self.turn, self.busy = threading.Condition(), False

    def __call__(self, items: Sequence[Item]) -> list[Answer]:
        futures: list[Future[Answer]] = [Future() for _ in items]
        for pair in zip(items, futures, strict=True):
            self.waiting.put(pair)
        while futures:
            with self.turn:
                self.turn.wait_for(lambda: futures[-1].done() or not self.busy)
                if futures[-1].done():
                    break
                self.busy = True
            try:
                self._run([self.waiting.get() for _ in range(min(self.size, self.waiting.qsize()))])
            finally:
                with self.turn:
                    self.busy = False
                    self.turn.notify_all()
        return [future.result() for future in futures]

    def _run(self, batch: list[tuple[Item, Future[Answer]]]) -> None:
        try:
            for (_, future), answer in zip(batch, self.function([item for item, _ in batch]), strict=True):
                future.set_result(answer)
        except BaseException as error:  # every thread with an item in the batch must hear of it
            for _, future in batch:
                future.set_exception(error)
            raise
