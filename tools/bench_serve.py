"""Measures `objdream serve` with a `tiny` policy and two 256 px views: the time that serving adds, and a soak test.

In the soak, clients repeat episodes of their own, with malformed requests and dropped connections mixed in. Each reply
must equal, bit for bit, the one that the same step got when its client was alone.
"""

import socket
import subprocess
import sys
import tempfile
import time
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

CLIENTS, EPISODE_STEPS = 8, 10


def episode(seed: int) -> list[dict[str, Any]]:
    """Every client uses the same ids."""
    rng = np.random.default_rng(seed)
    return [
        {"images": {camera: rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8) for camera in CAMERAS}}
        | {"state": rng.uniform(-1, 1, 8), "prompt": INSTRUCTION, "seed": seed}
        for _ in range(EPISODE_STEPS)
    ]


# The least that any server of this protocol does: it unpacks, works in a thread, and packs.
BARE_SERVER = """
import asyncio, time, numpy, torch
from websockets.asyncio.server import serve
from objdream.client.wire import pack, unpack

weights, rows = torch.randn(30, 1024, 1024), torch.randn(32, 1024)

def work():
    started, _ = time.perf_counter(), [rows @ each for each in weights]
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
    with subprocess.Popen([sys.executable, "-c", BARE_SERVER], stdout=subprocess.PIPE, text=True) as server:
        try:
            with Client(f"127.0.0.1:{int(server.stdout.readline())}") as client:
                return overhead(client, calls, False)
        finally:
            server.terminate()


def overhead(client: Client, calls: int, with_ids: bool) -> dict[str, float]:
    """The round trip as the robot sees it, less the policy's own time."""
    added, whole, requests = [], [], episode(0)
    for n in range(calls):
        request = requests[n % EPISODE_STEPS] | {"episode_id": "timed" if with_ids else None}
        started = time.perf_counter()
        reply = client.infer(request)
        whole.append(1000 * (time.perf_counter() - started))
        added.append(whole[-1] - reply["policy_timing"]["infer_ms"])
    return {
        "added_median_ms": np.median(added),
        "added_p99_ms": np.quantile(added, 0.99),
        "call_median_ms": np.median(whole),
    }


def soak(first: Client, requests: int) -> dict[str, Any]:
    [server], scripts = psutil.Process().children(), [episode(n) for n in range(CLIENTS)]
    alone = [[first.infer(each | {"episode_id": n})["actions"] for each in own] for n, own in enumerate(scripts)]
    memory = []

    def robot(n: int) -> np.ndarray:
        rng, client, counts = np.random.default_rng(n), Client(first.url), np.zeros(4, int)
        for number in range(-(-requests // CLIENTS // EPISODE_STEPS)):
            for request, expected in zip(scripts[n], alone[n], strict=True):
                request = request | {"episode_id": number}
                if rng.random() < 0.05:
                    try:
                        client.infer(
                            request | [{"state": [np.nan] * 8}, {"images": {}}, {"noise": [1]}][rng.integers(3)]
                        )
                    except ServerError:
                        counts[2] += 1
                counts[:2] += 1, not np.array_equal(client.infer(request)["actions"], expected)
            if rng.random() < 0.1:  # with a request under way, and no goodbye
                client._socket.send(pack(request))
                client._socket.socket.shutdown(socket.SHUT_RDWR)
                client.close()
                client, counts[3] = Client(first.url), counts[3] + 1
            memory.append(server.memory_info().rss / 1e6)
        client.close()
        return counts

    with ThreadPoolExecutor(CLIENTS) as pool:
        totals = sum(pool.map(robot, range(CLIENTS))).tolist()
    named = dict(zip(("requests", "wrong_replies", "malformed_refused", "connections_dropped"), totals, strict=True))
    return named | {"server_mb_by_fifth": [round(np.median(each)) for each in np.array_split(memory, 5)]}


@click.command(help=__doc__)
@click.option("--calls", type=click.IntRange(1), default=300, show_default=True, help="To time.")
@click.option("--requests", type=click.IntRange(1), default=10_000, show_default=True, help="In the soak.")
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
