"""Combines the requests of several threads into batches, so that they use one device efficiently."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Batcher(Generic[Item, Answer]):
    """A wrapper that lets several threads share calls to a batched function.

    Each caller queues its items and waits for their answers. When no batch is running, one of the waiting threads runs
    `function` on up to `size` queued items, which may include the items of other threads.
    """

    def __init__(self, function: Callable[[Sequence[Item]], Sequence[Answer]], size: int) -> None:
        self.function = function
        self.size = size
        self.waiting: SimpleQueue[tuple[Item, Future[Answer]]] = SimpleQueue()
        self.condition = threading.Condition()
        self.busy = False

    def __call__(self, items: Sequence[Item]) -> list[Answer]:
        futures: list[Future[Answer]] = [Future() for _ in items]
        for pair in zip(items, futures, strict=True):
            self.waiting.put(pair)
        while futures:
            with self.condition:
                self.condition.wait_for(lambda: futures[-1].done() or not self.busy)
                if futures[-1].done():
                    break
                self.busy = True
            try:
                self._run([self.waiting.get() for _ in range(min(self.size, self.waiting.qsize()))])
            finally:
                with self.condition:
                    self.busy = False
                    self.condition.notify_all()
        return [future.result() for future in futures]

    def _run(self, batch: list[tuple[Item, Future[Answer]]]) -> None:
        try:
            answers = self.function([item for item, _ in batch])
            for (_, future), answer in zip(batch, answers, strict=True):
                future.set_result(answer)
        except BaseException as error:  # Every thread with an item in the batch must receive the error.
            for _, future in batch:
                future.set_exception(error)
            raise
