"""Talking to `objdream serve`, through the same calls as an in-process `Policy` has."""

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

from objdream.client.wire import MAX_MESSAGE_BYTES, pack, unpack

KEY_VARIABLE = "OBJDREAM_API_KEY"
ANNOUNCEMENT = "Serving at "


class Interlock(NamedTuple):
    """Why a policy holds the robot still."""

    reason: str  # for a program
    message: str  # for a person


class ServerError(ConnectionError):
    """The server refused a request, or could not be reached. The message says why."""


class Client:
    """One connection. It may be called from several threads, which take turns."""

    def __init__(self, url: str = "ws://127.0.0.1:8000", api_key: str | None = None, timeout: float = 120) -> None:
        """`timeout` is the longest wait for a reply, in seconds. The first with a new prompt may load the parser."""
        self.url, self.timeout = url if "://" in url else f"ws://{url}", timeout
        self._turn, self._episodes, self._owed, self._cleanup = threading.Lock(), itertools.count(), False, ExitStack()
        key = api_key or os.environ.get(KEY_VARIABLE)
        try:
            address = parse_uri(self.url)
            # A socket of its own, so that no proxy in the environment comes between a robot and its policy.
            direct = socket.create_connection((address.host, address.port), timeout=10)
            direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            direct.settimeout(None)
            headers = {"Authorization": f"Api-Key {key}"} if key else None
            opening = connect(
                self.url, sock=direct, compression=None, max_size=MAX_MESSAGE_BYTES, additional_headers=headers
            )
            self._socket = self._cleanup.enter_context(opening)
            self.description: dict[str, Any] = self._receive()
            """The policy's cameras, sizes, rate and limits."""
        except (OSError, WebSocketException) as error:
            self.close()
            said = (
                bytes(getattr(getattr(error, "response", None), "body", None) or b"").decode(errors="replace").strip()
            )
            raise ServerError(f"could not connect to {self.url}: {said or error}") from error

    @classmethod
    def launch(cls, run: str | Path, *options: str, program: str = "objdream") -> Client:
        """Start a server for a run folder, which ends with this client. `program` may be of another environment."""
        words = [program, "serve", "--run", str(run), "--port", "0", "--while-attached", *options]
        server = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        lines, line = _echoed(server.stderr), ""
        for line in lines:
            if found := re.match(rf"{ANNOUNCEMENT}(\S+)", line):
                threading.Thread(target=lambda: all(lines), daemon=True).start()
                client = cls(found[1])
                client._cleanup.callback(server.wait)
                client._cleanup.callback(server.stdin.close)  # type: ignore[union-attr]
                client._cleanup.callback(client._socket.close)
                return client
        server.wait()
        raise ServerError(f"the server for {run} did not start: {line.strip()}")

    @classmethod
    def open(cls, where: str | Path, program: str = "objdream") -> Client:
        """To a server by its `ws://` address, or else to one that is launched for a run folder."""
        return cls(str(where)) if "://" in str(where) else cls.launch(where, program=program)

    @property
    def cameras(self) -> list[str]:
        return list(self.description["cameras"])

    @property
    def horizon(self) -> int:
        return self.description["horizon"]

    def start(
        self,
        instruction: str,
        phrases: Sequence[str] | None = None,
        seed: int | None = None,
        as_recorded: bool = False,
        interlocks: bool = True,
    ) -> RemoteRollout:
        """Begin an episode. `phrases` names its objects; `seed` makes the noise repeatable.

        Frames must be upright RGB, or else `as_recorded`: turned and coloured as the dataset stored them. Without
        `interlocks` the policy answers whatever it is shown, which suits recordings and no robot.
        """
        fields = {"prompt": instruction, "phrases": phrases, "seed": seed, "as_recorded": as_recorded}
        return RemoteRollout(self, {"episode_id": next(self._episodes), "interlocks": interlocks, **fields})

    def is_alive(self, timeout: float) -> bool:
        """Returns whether the server answers a ping in time, which it does even while it is busy with a request."""
        try:
            return self._socket.ping().wait(timeout)
        except WebSocketException:
            return False

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """One request and its reply, as the protocol has them."""
        message = pack(request)
        with self._turn:
            try:
                if self._owed:  # to a request that timed out: it must never pass for this one's
                    self._socket.recv(self.timeout)
                self._socket.send(message)
                self._owed = True
                return self._receive()
            except WebSocketException as error:
                raise ServerError(f"the connection to {self.url} has ended: {error}") from error

    def _receive(self) -> Any:
        reply = self._socket.recv(self.timeout)
        self._owed = False
        if isinstance(reply, str):
            raise ServerError(reply)
        return unpack(reply)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _echoed(lines: Any) -> Iterator[str]:
    for line in lines:
        sys.stderr.write(line)
        yield line


class RemoteRollout:
    def __init__(self, policy: Client, fields: dict[str, Any]) -> None:
        self.policy, self._fields = policy, fields
        self.interlock: Interlock | None = None
        """Why the last chunk holds the robot still, if it does."""
        self.done = False
        """Whether the task looked finished in the last call."""
        self.sent: Any = None
        """The actions [k, A] that the robot has run since the last call, for a caller that can tell the next one."""
        self.explain = False
        """Whether to ask for `objects`."""
        self.objects: list[dict[str, Any]] = []
        """What the policy made of the last frame: each slot's phrase, box, visibility and importance."""
        self.detail: bool | str = False
        """Whether to ask for `details`."""
        self.details: list[dict[str, Any]] = []
        """The same, each with its mask and the routed attention that it gets."""

    def act(self, images: Mapping[str, Any], state: Any, committed: Any = None, noise: Any = None) -> np.ndarray:
        """The next actions, float32 [horizon, A], as `objdream.vla.Rollout.act` gives them."""
        return self.send({"images": dict(images), "state": state, "committed": committed, "noise": noise})

    def send(self, observation: Mapping[str, Any]) -> np.ndarray:
        """The same, for an observation in any of the server's dialects."""
        wishes = {"sent": self.sent, "explain": self.explain, "detail": self.detail}
        reply = self.policy.infer({**self._fields, **observation, **wishes})
        self.sent = None
        self.interlock = Interlock(**reply["interlock"]) if "interlock" in reply else None
        self.done = bool(reply.get("done"))
        self.objects, self.details = reply.get("objects", []), reply.get("details", [])
        return reply["actions"].copy()
