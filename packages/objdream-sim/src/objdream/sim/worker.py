"""A simulator in a process of its own, which may be of another Python environment, and may crash or hang."""

import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from objdream.core.errors import ObjDreamError, first_line

MOST_WORKERS = 8  # unless more are asked for
PROTOCOL = 4  # in which numpy 1 reads numpy 2's arrays

Job = TypeVar("Job")


@dataclass(frozen=True)
class Hosting:
    workers: int | None = None
    python: str = sys.executable
    timeout_s: float = 300


class Worker:
    """Calls to its methods go to the simulator's."""

    def __init__(self, hosting: Hosting, kind: str, *arguments: Any) -> None:
        """`kind` is the `module:class` that is made from `arguments`, at the first call."""
        self._timeout_s, self._opening = hosting.timeout_s, [(kind, arguments)]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [hosting.python, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"OMP_NUM_THREADS": "1"} | os.environ,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends it
        )

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if self._opening:
                self._ask(self._opening.pop())
            return self._ask((method, arguments))

        return call

    def _ask(self, request: tuple[str, Any]) -> Any:
        (watchdog := threading.Timer(self._timeout_s, self.kill)).start()
        try:
            pickle.dump(request, self._process.stdin, PROTOCOL)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            watchdog.join(0.1)
            if not watchdog.is_alive():
                raise ObjDreamError(f"the simulator hung for {self._timeout_s:g} s (--timeout)") from None
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ObjDreamError(f"the simulator crashed with exit code {self._process.wait()}: {said}") from None
        finally:
            watchdog.cancel()
        if isinstance(reply, ObjDreamError):
            raise reply
        return reply

    def kill(self) -> None:
        with suppress(ProcessLookupError):  # with all that it started, which would keep its pipes open
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._log, self._process:
            self.kill()


class Pool:
    def __init__(self, hosting: Hosting, kind: str, *arguments: Any) -> None:
        self.size = hosting.workers or min(MOST_WORKERS, os.cpu_count() or 1)
        self._start = lambda: Worker(hosting, kind, *arguments)
        self.workers = [self._start()]

    def run(self, work: Callable[[Any, Job], None], jobs: Sequence[Job]) -> None:
        """Each job with a worker to itself. The first error, or Ctrl-C, stops them all."""
        self.workers += [self._start() for _ in range(min(self.size, len(jobs)) - len(self.workers))]
        idle = queue.SimpleQueue[Worker]()
        for worker in self.workers:
            idle.put(worker)

        def one(job: Job) -> None:
            worker = idle.get()
            try:
                work(worker, job)
            finally:
                idle.put(worker)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                for done in as_completed([threads.submit(one, job) for job in jobs]):
                    done.result()
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for worker in self.workers:
                    worker.kill()
                raise


@contextmanager
def simulators(hosting: Hosting, kind: str, *arguments: Any) -> Iterator[Pool]:
    pool = Pool(hosting, kind, *arguments)
    try:
        yield pool
    finally:
        for worker in pool.workers:
            worker.close()


def _serve() -> None:
    # Simulators print, and some ask questions, so the pipes are moved out of their reach.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    simulator = None
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        try:
            if simulator is None:
                simulator, reply = pkgutil.resolve_name(name)(*arguments), None
            else:
                reply = getattr(simulator, name)(*arguments)
        except ObjDreamError as error:
            reply = error
        except ModuleNotFoundError as error:
            reply = ObjDreamError(
                f"{sys.executable} has no module {error.name}: install the simulator, or name its own with --python"
            )
        except Exception as error:
            reply = ObjDreamError(f"the simulator raised {type(error).__name__}: {first_line(error)}")
        pickle.dump(reply, replies, PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve()
