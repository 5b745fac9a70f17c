"""Runs each simulator in a separate process, so that it may use another Python, and may safely crash or hang."""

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

from objdream.core.errors import ErrorCode, ObjDreamError, first_line

MAX_DEFAULT_WORKERS = 8
PICKLE_PROTOCOL = 4  # with this protocol, numpy 1 can read the arrays of numpy 2

Job = TypeVar("Job")


@dataclass(frozen=True)
class WorkerOptions:
    """How simulators are run: the number of processes, their Python, and the time that one call may take."""

    workers: int | None = None
    python: str = sys.executable
    timeout_s: float = 300


class Worker:
    """A proxy for a simulator in another process. Calling any method calls the simulator's method of that name."""

    def __init__(self, options: WorkerOptions, factory: str, *arguments: Any) -> None:
        """Starts the process. At the first call, it creates the simulator as `factory(*arguments)`.

        `factory` has the form `module:callable`.
        """
        self._timeout_s = options.timeout_s
        self._create_request: tuple[str, Any] | None = (factory, arguments)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [options.python, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"OMP_NUM_THREADS": "1"} | os.environ,
            start_new_session=True,  # only the parent gets Ctrl-C, and then ends this process
        )

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if request := self._create_request:
                self._create_request = None
                self._request(request)
            return self._request((method, arguments))

        return call

    def _request(self, request: tuple[str, Any]) -> Any:
        watchdog = threading.Timer(self._timeout_s, self.kill)
        watchdog.start()
        try:
            pickle.dump(request, self._process.stdin, PICKLE_PROTOCOL)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            watchdog.join(0.1)
            if not watchdog.is_alive():
                raise ObjDreamError(
                    f"the simulator hung for {self._timeout_s:g} s: if it is only slow, increase --timeout",
                    ErrorCode.SIMULATOR_FAILED,
                ) from None
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ObjDreamError(
                f"the simulator crashed with exit code {self._process.wait()}: {last_line}", ErrorCode.SIMULATOR_FAILED
            ) from None
        finally:
            watchdog.cancel()
        if isinstance(reply, ObjDreamError):
            raise reply
        return reply

    def kill(self) -> None:
        """Kills the process and its children, which would otherwise keep the pipes open."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._log, self._process:
            self.kill()


class WorkerPool:
    """A set of workers that run the same simulator. It starts with one, and adds more when there are jobs for them."""

    def __init__(self, options: WorkerOptions, factory: str, *arguments: Any) -> None:
        self.size = options.workers or min(MAX_DEFAULT_WORKERS, os.cpu_count() or 1)
        self._start = lambda: Worker(options, factory, *arguments)
        self.workers = [self._start()]

    def run(self, work: Callable[[Any, Job], None], jobs: Sequence[Job]) -> None:
        """Calls `work(worker, job)` for every job, in parallel. The first error, or Ctrl-C, stops all the workers."""
        self.workers += [self._start() for _ in range(min(self.size, len(jobs)) - len(self.workers))]
        idle = queue.SimpleQueue[Worker]()
        for worker in self.workers:
            idle.put(worker)

        def run_job(job: Job) -> None:
            worker = idle.get()
            try:
                work(worker, job)
            finally:
                idle.put(worker)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                for done in as_completed([threads.submit(run_job, job) for job in jobs]):
                    done.result()
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for worker in self.workers:
                    worker.kill()
                raise


@contextmanager
def worker_pool(options: WorkerOptions, factory: str, *arguments: Any) -> Iterator[WorkerPool]:
    """Opens a pool of workers, and ends their processes on exit.

    Each worker creates its simulator by calling `factory`, a `module:callable`, with `arguments`.
    """
    pool = WorkerPool(options, factory, *arguments)
    try:
        yield pool
    finally:
        for worker in pool.workers:
            worker.close()


def _serve() -> None:
    """Answers the parent's requests, in a worker process. The first request creates the simulator."""
    # Simulators print, and some read from the terminal, so the pipes are moved away from stdin and stdout.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    simulator = None
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        try:
            if simulator is None:
                simulator = pkgutil.resolve_name(name)(*arguments)
                reply = None
            else:
                reply = getattr(simulator, name)(*arguments)
        except ObjDreamError as error:
            reply = error
        except ModuleNotFoundError as error:
            reply = ObjDreamError(
                f"{sys.executable} has no module {error.name}: install that module for this Python, "
                "or add --python PATH, with a Python in which the simulator is installed",
                ErrorCode.NOT_INSTALLED,
            )
        except Exception as error:
            reply = ObjDreamError(
                f"the simulator raised {type(error).__name__}: {first_line(error)}", ErrorCode.SIMULATOR_FAILED
            )
        pickle.dump(reply, replies, PICKLE_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve()
