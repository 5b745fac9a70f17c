"""The web server of the review page. It listens only on 127.0.0.1, and answers only URLs that contain its secret."""

import json
import re
import secrets
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from objdream.annotate.review.decisions import Decision, Decisions
from objdream.annotate.review.media import Media
from objdream.annotate.review.snapshot import Snapshot, revision
from objdream.annotate.review.tracking import Tracking
from objdream.core.config.overrides import validate
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.annotations import load_annotations
from objdream.core.storage.run import Run

PAGE_FILES = {path.name: path for path in Path(__file__).with_name("page").iterdir()}
CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
CONTENT_SECURITY_POLICY = "default-src 'self'; media-src blob:; img-src 'self' data:; frame-ancestors 'none'"
MAX_REQUEST_BYTES = 4096


class ReviewServer(ThreadingHTTPServer):
    """The HTTP server of the review page. With port 0, the system chooses a free port.

    `options` are further words for the `objdream annotate` command that the page runs.
    """

    request_queue_size = 64  # A browser asks for all the page's scripts at once.

    def __init__(self, run: Run, port: int = 0, options: Sequence[str] = ()) -> None:
        load_annotations(run.folder)
        self.run = run
        self._snapshot = Snapshot(run.folder)
        self.media = Media(run.folder)
        self.decisions = Decisions(run)
        self.tracking = Tracking(run.folder, options)
        self.secret = secrets.token_urlsafe(16)
        self._reading = threading.Lock()
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.secret}/"

    def snapshot(self) -> Snapshot:
        """Returns the run's present state. Its files are read again only if they have changed."""
        with self._reading:
            if self._snapshot.revision != revision(self.run.folder):
                self._snapshot = Snapshot(self.run.folder)
            return self._snapshot

    def state(self) -> dict[str, Any]:
        """Returns the few JSON values that the page polls, from which it sees when to fetch the tracks again."""
        folder = str(self.run.folder.resolve())
        run = {"run": folder, "command": shlex.join(["objdream", "annotate", "--run", folder])}
        # The revision is read last, so a command that is reported as finished has written everything.
        return run | self.tracking.state() | {"revision": revision(self.run.folder)}

    def server_close(self) -> None:
        self.tracking.stop()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    """The handler of one HTTP request from the review page."""

    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        secret, _, address = self.path.removeprefix("/").partition("/")
        name, _, query = address.partition("?")
        try:
            if not secrets.compare_digest(secret.encode(), self.server.secret.encode()):
                raise LookupError(self.path)
            reply = _json(self._act(name)) if self.command == "POST" else self._content(name, dict(parse_qsl(query)))
        except LookupError:
            self._respond(HTTPStatus.NOT_FOUND, "text/plain", b"Open the address that `objdream review` printed.")
        except (ObjDreamError, OSError) as error:
            self._respond(HTTPStatus.BAD_REQUEST, "text/plain", str(error).encode())
        else:
            self._respond(HTTPStatus.OK, *reply)

    do_POST = do_GET

    def _respond(self, status: HTTPStatus, content_type: str, content: bytes) -> None:
        self.send_response(status)
        headers = {
            "Content-Type": f"{content_type}; charset=utf-8",
            "Content-Length": str(len(content)),
            "Cache-Control": "no-store",
            "Content-Security-Policy": CONTENT_SECURITY_POLICY,
            "X-Content-Type-Options": "nosniff",
        }
        for key, value in headers.items():
            self.send_header(key, value)
        with suppress(ConnectionError):  # The page drops a request when the user moves on.
            self.end_headers()
            self.wfile.write(content)

    def _content(self, name: str, query: dict[str, str]) -> tuple[str, bytes]:
        """Returns the content type and body of the resource `name`. An unknown one raises a `LookupError`."""
        server = self.server
        if name == "state":
            return _json(server.state())
        if name == "tracks":
            return _json(server.snapshot().listing | {"by_example": server.run.config.annotate.by_example})
        if match := re.fullmatch(r"(\d{1,18})\.(mp4|json)", name):
            if match[2] == "mp4":
                return "video/mp4", server.media.video(int(match[1]))
            return _json(server.media.masks(int(match[1]), server.snapshot()))
        if match := re.fullmatch(r"(\d{1,18})/(?:(\d{1,9})|last)\.jpg", name):
            index = int(match[1])
            frame = int(match[2]) if match[2] else None
            if "object" not in query:
                return "image/jpeg", server.media.still(index, frame or 0)
            return "image/jpeg", server.media.tile(index, query["object"], frame, "close" in query, server.snapshot())
        path = PAGE_FILES[name or "review.html"]
        return CONTENT_TYPES[path.suffix], path.read_bytes()

    def _act(self, name: str) -> dict[str, Any]:
        """Carries out a POST request to `name`, and returns the reply's JSON values."""
        server = self.server
        if name == "decide":
            return {"undo": server.decisions.decide(self._decision())}
        if name.startswith("undo/"):
            server.decisions.undo(name.removeprefix("undo/"))
        else:
            {"track": server.tracking.start, "stop": server.tracking.stop}[name]()
        return {}

    def _decision(self) -> Decision:
        try:
            length = int(self.headers["Content-Length"] or 0)
            if not 0 <= length <= MAX_REQUEST_BYTES:
                raise ValueError(f"its Content-Length is negative or over {MAX_REQUEST_BYTES} bytes")
            values = json.loads(self.rfile.read(length))
        except (ValueError, RecursionError) as error:
            raise ObjDreamError(f"the request is not a valid decision: {error}", ErrorCode.INVALID_REQUEST) from None
        return validate(Decision, values, "the request", ErrorCode.INVALID_REQUEST)

    def log_message(self, *_: Any, **__: Any) -> None:
        """Turns off the request log, because the page itself shows any error."""


def _json(values: dict[str, Any]) -> tuple[str, bytes]:
    return "application/json", json.dumps(values).encode()
