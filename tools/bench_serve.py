"""Measures `objdream serve` with a `tiny` policy and two 256 px views: the time that serving adds, and a soak test.

In the soak test, several clients each repeat an episode, with malformed requests and dropped connections mixed in. Each
reply must be identical to the reply that the same step got when only one client was connected.
"""

import math
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import torch

from drawn_runs import CAMERAS, SIDE, annotated_run, train_briefly
from machine import hardware, json_option, show
from objdream.client import Client, ServerError
from objdream.client.wire import pack
from random_models import INSTRUCTION, random_config

CLIENTS = 8
EPISODE_STEPS = 10


def episode(seed: int) -> list[dict[str, Any]]:
    """Returns the requests of one episode, with random frames and states."""
    rng = np.random.default_rng(seed)
    return [
        {"images": {camera: rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8) for camera in CAMERAS}}
        | {"state": rng.uniform(-1, 1, 8), "prompt": INSTRUCTION, "seed": seed}
        for _ in range(EPISODE_STEPS)
    ]


# A minimal server for comparison. It only decodes a request, computes in a thread, and encodes the reply.
BARE_SERVER = """
import asyncio, time, numpy, torch
from websockets.asyncio.server import serve
from objdream.client.wire import pack, unpack

weights = torch.randn(30, 1024, 1024)
rows = torch.randn(32, 1024)

def work():
    started = time.perf_counter()
    products = [rows @ matrix for matrix in weights]
    return {"actions": numpy.zeros((8, 7)), "policy_timing": {"infer_ms": 1000 * (time.perf_counter() - started)}}

async def talk(connection):
    await connection.send(pack({}))
    async for message in connection:
        unpack(message)
        await connection.send(pack(await asyncio.to_thread(work)))

async def main():
    async with serve(talk, "127.0.0.1", 0, compression=None, max_size=None) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.Future()

asyncio.run(main())
"""


def bare_overhead(calls: int) -> dict[str, float]:
    """Measures the time that the minimal server adds to a call."""
    with subprocess.Popen([sys.executable, "-c", BARE_SERVER], stdout=subprocess.PIPE, text=True) as server:
        try:
            with Client(f"127.0.0.1:{int(server.stdout.readline())}") as client:
                return overhead(client, calls, False)
        finally:
            server.terminate()


def overhead(client: Client, calls: int, with_ids: bool) -> dict[str, float]:
    """Measures the time that serving adds: the round trip as the robot sees it, minus the policy's inference time."""
    added = []
    round_trips = []
    requests = episode(0)
    for n in range(calls):
        request = requests[n % EPISODE_STEPS] | {"episode_id": "timed" if with_ids else None}
        started = time.perf_counter()
        reply = client.infer(request)
        round_trips.append(1000 * (time.perf_counter() - started))
        added.append(round_trips[-1] - reply["policy_timing"]["infer_ms"])
    return {
        "added_median_ms": np.median(added),
        "added_p99_ms": np.quantile(added, 0.99),
        "call_median_ms": np.median(round_trips),
    }


def soak(first: Client, requests: int) -> dict[str, Any]:
    """Sends about `requests` requests from several clients at once. Counts wrong replies and tracks the memory."""
    [server] = psutil.Process().children()
    scripts = [episode(seed) for seed in range(CLIENTS)]
    reference_actions = [
        [first.infer(request | {"episode_id": index})["actions"] for request in script]
        for index, script in enumerate(scripts)
    ]
    malformed = [{"state": [np.nan] * 8}, {"images": {}}, {"noise": [1]}]
    memory = []

    def robot(index: int) -> Counter[str]:
        rng = np.random.default_rng(index)
        client = Client(first.url)
        counts = Counter[str]()
        # Every client uses the same episode ids, which shows that connections share no episodes.
        for episode_id in range(math.ceil(requests / (CLIENTS * EPISODE_STEPS))):
            for request, expected in zip(scripts[index], reference_actions[index], strict=True):
                request = request | {"episode_id": episode_id}
                if rng.random() < 0.05:
                    try:
                        client.infer(request | malformed[rng.integers(3)])
                    except ServerError:
                        counts["malformed_refused"] += 1
                counts["requests"] += 1
                counts["wrong_replies"] += not np.array_equal(client.infer(request)["actions"], expected)
            if rng.random() < 0.1:  # Drop the connection during a request, without the closing handshake.
                client._socket.send(pack(request))
                client._socket.socket.shutdown(socket.SHUT_RDWR)
                client.close()
                client = Client(first.url)
                counts["connections_dropped"] += 1
            memory.append(server.memory_info().rss / 1e6)
        client.close()
        return counts

    with ThreadPoolExecutor(CLIENTS) as pool:
        totals = sum(pool.map(robot, range(CLIENTS)), Counter[str]())
    result = {name: totals[name] for name in ("requests", "wrong_replies", "malformed_refused", "connections_dropped")}
    return result | {"server_mb_by_fifth": [round(np.median(fifth)) for fifth in np.array_split(memory, 5)]}


@click.command(help=__doc__)
@click.option("--calls", type=click.IntRange(1), default=300, show_default=True, help="The number of calls to time.")
@click.option(
    "--requests",
    type=click.IntRange(1),
    default=10_000,
    show_default=True,
    help="The number of requests in the soak test.",
)
@json_option
def main(calls: int, requests: int, as_json: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = annotated_run(Path(scratch), random_config("tiny", Path(scratch)), 2)
        train_briefly(run, 1, 2)
        with Client.launch(
            run.folder, "--trust-pictures", program=str(Path(sys.executable).with_name("objdream"))
        ) as client:
            timed = {"in_an_episode": overhead(client, calls, True), "without_ids": overhead(client, calls, False)}
            timed["bare_server"] = bare_overhead(calls)
            show({"hardware": hardware(torch.device("cpu")), **timed, "soak": soak(client, requests)}, as_json)


if __name__ == "__main__":
    main()
