"""The connection to `objdream serve`. It offers the same calls as an in-process `Policy`."""

from __future__ import annotations

import itertools
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect
from websockets.uri import parse_uri

from objdream.client.wire import ERROR_CODES_HEADER, MAX_MESSAGE_BYTES, pack, unpack

KEY_VARIABLE = "OBJDREAM_API_KEY"
ANNOUNCEMENT = "Serving at "  # The server prints this, followed by its address, when it is ready.

_CODES_BY_HTTP_STATUS = {401: "unauthorised", 503: "busy"}


class Interlock(NamedTuple):
    """The cause for which a policy holds the robot still."""

    reason: str
    """A fixed name for the cause, such as `camera_frozen`, which a program can compare."""
    message: str
    """An explanation of the cause for a person."""


class ServerError(ConnectionError):
    """The error raised when the server refuses a request or cannot be reached."""

    def __init__(self, message: str, code: str = "unknown") -> None:
        super().__init__(message)
        self.code = code
        """The kind of error, such as `invalid_observation`. `docs/serving.md` lists the codes.

        Compare this and not the message, which may be reworded. It is `unknown` if the server sends no codes.
        """


class Client:
    """A connection to a policy server. Several threads may share it, and their requests run one at a time.

    The client never reconnects. After the connection ends, create a new `Client` and start a new episode.
    """

    def __init__(self, url: str = "ws://127.0.0.1:8000", api_key: str | None = None, timeout: float = 120) -> None:
        """Connects to the server at `url`. Without `api_key`, the key is read from `OBJDREAM_API_KEY`.

        `timeout` is the longest wait for a reply, in seconds. The default is long because the first request with a new
        prompt may make the server load the parser.
        """
        self.url = url if "://" in url else f"ws://{url}"
        self.timeout = timeout
        self._lock = threading.Lock()
        self._episode_ids = itertools.count()
        self._is_reply_pending = False
        self._cleanup = ExitStack()
        headers = {ERROR_CODES_HEADER: "1"}
        if key := api_key or os.environ.get(KEY_VARIABLE):
            headers["Authorization"] = f"Api-Key {key}"
        try:
            address = parse_uri(self.url)
            # The socket is opened here so that websockets does not use a proxy from the environment.
            direct_socket = socket.create_connection((address.host, address.port), timeout=10)
            direct_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            direct_socket.settimeout(None)
            opening = connect(
                self.url, sock=direct_socket, compression=None, max_size=MAX_MESSAGE_BYTES, additional_headers=headers
            )
            self._socket = self._cleanup.enter_context(opening)
            self.description: dict[str, Any] = self._receive()
            """The policy's cameras and image sizes, action and state widths, horizon, rate and step limits."""
        except (OSError, WebSocketException) as error:
            self.close()
            raise _connection_error(self.url, error) from error

    @classmethod
    def launch(cls, run: str | Path, *options: str, program: str = "objdream") -> Client:
        """Starts a server for a run folder and connects to it. The server stops when this client is closed.

        `options` are passed to `objdream serve`. `program` may be the `objdream` command of another environment.
        """
        command = [program, "serve", "--run", str(run), "--port", "0", "--while-attached", *options]
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        lines = _echo_to_stderr(server.stderr)
        line = ""
        for line in lines:
            if found := re.match(rf"{ANNOUNCEMENT}(\S+)", line):
                # Keep reading the server's log, because the server would block on a full pipe.
                threading.Thread(target=lambda: all(lines), daemon=True).start()
                with ExitStack() as stop_server:  # The server must also stop if connecting fails.
                    stop_server.callback(server.wait)
                    stop_server.callback(server.stdin.close)  # type: ignore[union-attr]
                    client = cls(found[1])
                    client._cleanup.enter_context(stop_server.pop_all())
                client._cleanup.callback(client._socket.close)
                return client
        server.wait()
        raise ServerError(f"the server for {run} did not start: {line.strip()}", "launch_failed")

    @classmethod
    def open(cls, where: str | Path, program: str = "objdream") -> Client:
        """Connects to `where` if it contains `://`. Otherwise launches a server with `where` as its `--run`.

        `program` is the `objdream` command that starts that server.
        """
        return cls(str(where)) if "://" in str(where) else cls.launch(where, program=program)

    @property
    def cameras(self) -> list[str]:
        """The names of the cameras that the policy needs."""
        return list(self.description["cameras"])

    @property
    def horizon(self) -> int:
        """The number of actions in a chunk."""
        return self.description["horizon"]

    def start(
        self,
        instruction: str,
        phrases: Sequence[str] | None = None,
        seed: int | None = None,
        as_recorded: bool = False,
        interlocks: bool = True,
    ) -> RemoteRollout:
        """Starts an episode. `phrases` names the objects of the task, and `seed` makes the sampling noise repeatable.

        Frames must be upright RGB. With `as_recorded`, they must instead have the orientation and the colour order in
        which the dataset stored them. With `interlocks=False`, the policy acts even on input that looks faulty. Use
        that for recordings, and never for a real robot.
        """
        fields = {"prompt": instruction, "phrases": phrases, "seed": seed, "as_recorded": as_recorded}
        return RemoteRollout(self, {"episode_id": next(self._episode_ids), "interlocks": interlocks, **fields})

    def is_alive(self, timeout: float) -> bool:
        """Returns whether the server answers a ping within `timeout` seconds. A server answers even during a call."""
        try:
            return self._socket.ping().wait(timeout)
        except WebSocketException:
            return False

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Sends one request and returns the reply. Both are the maps that `docs/serving.md` describes.

        Raises `ServerError` if the server refuses the request or the connection ends, and `TimeoutError` if the reply
        takes over `timeout` seconds.
        """
        message = pack(request)
        with self._lock:
            try:
                if self._is_reply_pending:  # Discard the late reply to an earlier request that timed out.
                    self._socket.recv(self.timeout)
                self._socket.send(message)
                self._is_reply_pending = True
                return self._receive()
            except WebSocketException as error:
                raise ServerError(f"the connection to {self.url} has ended: {error}", "connection_lost") from error

    def _receive(self) -> Any:
        message = self._socket.recv(self.timeout)
        self._is_reply_pending = False
        if isinstance(message, str):  # A server that does not send codes reports an error as text.
            raise ServerError(message)
        reply = unpack(message)
        if "error" in reply:
            raise ServerError(reply["error"]["message"], reply["error"]["code"])
        return reply

    def close(self) -> None:
        """Closes the connection, and stops the server if this client launched it."""
        self._cleanup.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _connection_error(url: str, error: Exception) -> ServerError:
    """Describes a failure to connect. If the server refused the connection, its HTTP response gives the cause."""
    response = getattr(error, "response", None)
    explanation = bytes(getattr(response, "body", None) or b"").decode(errors="replace").strip()
    code = _CODES_BY_HTTP_STATUS.get(getattr(response, "status_code", 0), "connection_failed")
    return ServerError(f"could not connect to {url}: {explanation or error}", code)


def _echo_to_stderr(lines: Any) -> Iterator[str]:
    for line in lines:
        sys.stderr.write(line)
        yield line


class RemoteRollout:
    """One episode of a policy that runs on a server. `Client.start` creates it."""

    def __init__(self, policy: Client, fields: dict[str, Any]) -> None:
        self.policy = policy
        self._fields = fields
        self.interlock: Interlock | None = None
        """The cause for which the last chunk holds the robot still, or None if it does not."""
        self.done = False
        """Whether the task looked finished in the last call."""
        self.sent: Any = None
        """The actions [k, A] that the robot has run since the last call. A caller may set this before each call."""
        self.explain = False
        """Whether the server is asked to fill `objects`."""
        self.objects: list[dict[str, Any]] = []
        """The objects that the policy found in the last frame, each with a phrase, box, visibility and importance."""
        self.detail: bool | str = False
        """Whether the server is asked to fill `details`. The value `masks` leaves out the attention."""
        self.details: list[dict[str, Any]] = []
        """The entries of `objects`, each with the object's mask and the routed attention that the object gets."""

    def act(self, images: Mapping[str, Any], state: Any, committed: Any = None, noise: Any = None) -> np.ndarray:
        """Returns the next actions, float32 [horizon, A]. The arguments are those of `objdream.vla.Rollout.act`.

        `committed` holds the actions [k, A] that the chunk must start with, and `noise` replaces the sampler's random
        noise.
        """
        return self.send({"images": dict(images), "state": state, "committed": committed, "noise": noise})

    def send(self, observation: Mapping[str, Any]) -> np.ndarray:
        """Returns the next actions for an observation in any robot protocol whose reply has the key `actions`.

        This also updates `interlock`, `done`, `objects` and `details` from the reply, and resets `sent` to None.
        """
        options = {"sent": self.sent, "explain": self.explain, "detail": self.detail}
        reply = self.policy.infer({**self._fields, **observation, **options})
        self.sent = None
        self.interlock = Interlock(**reply["interlock"]) if "interlock" in reply else None
        self.done = bool(reply.get("done"))
        self.objects = reply.get("objects", [])
        self.details = reply.get("details", [])
        return reply["actions"].copy()
