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
from objdream.client.wire import MAX_MESSAGE_BYTES, pack, unpack
from objdream.core.errors import ObjDreamError, first_line
from objdream.core.utils.progress import say
from objdream.deploy.serve.sessions import Service, Session

MAX_CONNECTIONS = 64
MAX_ERROR_CHARS = 1000


def is_loopback(host: str) -> bool:
    """Whether every address that `host` stands for is this machine's alone. An empty one stands for all."""
    found = socket.getaddrinfo(host, None) if host else []
    return bool(found) and all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


class Server:
    def __init__(self, host: str = "127.0.0.1", port: int = 8000, api_key: str | None = None) -> None:
        if not (api_key or is_loopback(host)):
            raise ObjDreamError(
                f"other machines can reach {host!r}, so it needs a key: set {KEY_VARIABLE}, or give --api-key"
            )
        self.host, self.port, self.api_key, self.counts = host, port, api_key, Counter[str]()
        self.connections: set[ServerConnection] = set()
        self.stopping = asyncio.Event()
        self.url: str | None = None

    async def run(self, load: Callable[[], Service]) -> None:
        """Until `stopping` is set. The port is claimed first, and opens only once the policy is warm."""
        logging.getLogger("websockets.server").setLevel(logging.CRITICAL)  # a traceback for every stray connection
        options: dict[str, Any] = {
            "compression": None,
            "max_size": MAX_MESSAGE_BYTES,
            "max_queue": 1,
            "close_timeout": 1,
        }
        server = await serve(
            self._talk, self.host, self.port, process_request=self._admit, start_serving=False, **options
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
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if "Origin" in request.headers:  # any page in a browser can reach loopback, and always says where it is from
            return connection.respond(HTTPStatus.FORBIDDEN, "web pages may not connect\n")
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self.api_key and not hmac.compare_digest(given, f"Api-Key {self.api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong\n")
        if len(self.connections) >= MAX_CONNECTIONS:
            return connection.respond(
                HTTPStatus.SERVICE_UNAVAILABLE, f"the limit of {MAX_CONNECTIONS} connections is reached\n"
            )
        self.connections.add(connection)
        connection.connection_lost_waiter.add_done_callback(lambda _: self.connections.discard(connection))
        return None

    async def _talk(self, connection: ServerConnection) -> None:
        session, timing = Session(self.service), dict[str, float]()
        self.counts["connections"] += 1
        with suppress(ConnectionClosed):
            await connection.send(pack(self.service.policy.description))
            async for message in connection:
                started = time.perf_counter()
                await connection.send(await self._answer(session, message, timing, started))
                timing["prev_total_ms"] = 1000 * (time.perf_counter() - started)

    async def _answer(
        self, session: Session, message: str | bytes, timing: dict[str, float], started: float
    ) -> bytes | str:
        """An error is text, as openpi's clients expect. It leaves the connection and its episodes as they were."""
        try:
            reply = await session.reply(_request(message))
            self.counts["requests"] += 1
            return pack(reply | {"server_timing": timing | {"infer_ms": 1000 * (time.perf_counter() - started)}})
        except ObjDreamError as error:
            self.counts["refused"] += 1
            return str(error)[:MAX_ERROR_CHARS]
        except Exception:  # one robot's request must not end another's
            self.counts["failed"] += 1
            say(traceback.format_exc())
            return "the server failed on this request, so there are no actions: see its log"


def _request(message: str | bytes) -> object:
    if isinstance(message, str):
        raise ObjDreamError("a request must be binary msgpack, and this is text")
    try:
        return unpack(message)
    except (ValueError, TypeError) as error:
        raise ObjDreamError(f"the request is no valid msgpack: {first_line(error)}") from None
