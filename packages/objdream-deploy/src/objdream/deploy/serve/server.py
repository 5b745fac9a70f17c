"""A policy server that speaks openpi's websocket protocol."""

import asyncio
import hmac
import ipaddress
import logging
import socket
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from objdream.client.connection import ANNOUNCEMENT, KEY_VARIABLE
from objdream.client.wire import ERROR_CODES_HEADER, INTERNAL_ERROR, MAX_MESSAGE_BYTES, pack, unpack
from objdream.core.errors import ErrorCode, ObjDreamError, first_line
from objdream.core.utils.progress import say
from objdream.deploy.serve.sessions import Service, Session

MAX_CONNECTIONS = 64
MAX_ERROR_CHARS = 1000


def is_loopback(host: str) -> bool:
    """Returns whether only this machine can reach `host`. An empty host means every address, so it is not loopback."""
    addresses = [entry[4][0] for entry in socket.getaddrinfo(host, None)] if host else []
    return bool(addresses) and all(ipaddress.ip_address(address).is_loopback for address in addresses)


class Server:
    """The websocket server. It admits connections, decodes their requests, and encodes replies and errors."""

    def __init__(self, host: str = "127.0.0.1", port: int = 8000, api_key: str | None = None) -> None:
        if not (api_key or is_loopback(host)):
            raise ObjDreamError(
                f"other machines can reach {host!r}, so it needs a key: set {KEY_VARIABLE}, or add --api-key KEY",
                ErrorCode.INVALID_SETTING,
            )
        self.host = host
        self.port = port
        self.api_key = api_key
        self.counts = Counter[str]()
        """The number of `connections`, of answered `requests`, and of requests that were `refused` or `failed`."""
        self.connections: set[ServerConnection] = set()
        self.stopping = asyncio.Event()
        self.url: str | None = None
        """The server's address. It is None until the server accepts connections."""

    async def run(self, load: Callable[[], Service]) -> None:
        """Serves the result of `load` until `stopping` is set.

        The port is reserved before the policy loads, and accepts connections only after the policy has warmed up.
        """
        # Otherwise the library logs a traceback for every connection that is not a websocket.
        logging.getLogger("websockets.server").setLevel(logging.CRITICAL)
        options: dict[str, Any] = {
            "compression": None,
            "max_size": MAX_MESSAGE_BYTES,
            "max_queue": 1,
            "close_timeout": 1,
        }
        server = await serve(
            self._serve_connection, self.host, self.port, process_request=self._admit, start_serving=False, **options
        )
        async with server:
            self.service = load()
            self.service.inference.submit(self.service.policy.warm_up).result()
            await server.start_serving()
            host, port = next(iter(server.sockets)).getsockname()[:2]
            self.url = f"ws://[{host}]:{port}" if ":" in host else f"ws://{host}:{port}"
            say(f"{ANNOUNCEMENT}{self.url}")
            await self.stopping.wait()

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Returns the HTTP response to a health check or to a refused client, or None to accept the connection.

        A client is refused if it is a browser, if its API key is wrong, or if the connections are at their limit. An
        accepted connection is counted in `connections` until it ends.
        """
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        # Any web page can make a browser connect to loopback. A browser always sends the Origin header.
        if "Origin" in request.headers:
            return connection.respond(HTTPStatus.FORBIDDEN, "web pages must not connect\n")
        authorisation = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self.api_key and not hmac.compare_digest(authorisation, f"Api-Key {self.api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong\n")
        if len(self.connections) >= MAX_CONNECTIONS:
            return connection.respond(
                HTTPStatus.SERVICE_UNAVAILABLE, f"the limit of {MAX_CONNECTIONS} connections is reached\n"
            )
        self.connections.add(connection)
        connection.connection_lost_waiter.add_done_callback(lambda _: self.connections.discard(connection))
        return None

    async def _serve_connection(self, connection: ServerConnection) -> None:
        """Sends the policy's description, and then answers each request until the client disconnects."""
        session = Session(self.service)
        wants_codes = connection.request is not None and ERROR_CODES_HEADER in connection.request.headers
        timing = dict[str, float]()
        self.counts["connections"] += 1
        with suppress(ConnectionClosed):
            await connection.send(pack(self.service.policy.description))
            async for message in connection:
                started = time.perf_counter()
                await connection.send(await self._answer(session, message, timing, started, wants_codes))
                timing["prev_total_ms"] = 1000 * (time.perf_counter() - started)

    async def _answer(
        self, session: Session, message: str | bytes, timing: dict[str, float], started: float, wants_codes: bool
    ) -> bytes | str:
        """Returns the encoded reply to one message, or the encoded error. An error does not close the connection.

        `timing` holds earlier durations to add to the reply, and `started` is the `time.perf_counter()` at which the
        message arrived.
        """
        try:
            reply = await session.reply(_decode_request(message))
            self.counts["requests"] += 1
            return pack(reply | {"server_timing": timing | {"infer_ms": 1000 * (time.perf_counter() - started)}})
        except ObjDreamError as error:
            self.counts["refused"] += 1
            return _encode_error(str(error), str(error.code), wants_codes)
        except Exception:  # A bug that one robot's request triggers must not stop the other robots.
            self.counts["failed"] += 1
            say(traceback.format_exc())
            explanation = "the server failed on this request, so there are no actions: see its log"
            return _encode_error(explanation, INTERNAL_ERROR, wants_codes)


def _decode_request(message: str | bytes) -> object:
    if isinstance(message, str):
        raise ObjDreamError("a request must be binary msgpack, but this one is text", ErrorCode.INVALID_REQUEST)
    try:
        return unpack(message)
    except (ValueError, TypeError) as error:
        raise ObjDreamError(
            f"the request is not valid msgpack: {first_line(error)}", ErrorCode.INVALID_REQUEST
        ) from None


def _encode_error(message: str, code: str, wants_codes: bool) -> bytes | str:
    """Encodes an error as a map if the client asked for codes, and otherwise as text, which openpi's clients expect."""
    message = message[:MAX_ERROR_CHARS]
    return pack({"error": {"code": code, "message": message}}) if wants_codes else message
