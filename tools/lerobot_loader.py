"""Times LeRobot's data loader. `bench_data.py` runs this script in LeRobot's environment.

Usage: python lerobot_loader.py DATASET BATCH HORIZON
"""

import itertools
import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler

BATCHES = 40

root = Path(sys.argv[1])
batch = int(sys.argv[2])
horizon = int(sys.argv[3])
fps = json.loads((root / "meta/info.json").read_text())["fps"]
rates = {}
# The runs with workers come first, because workers cannot use a decoder that was opened before they forked.
for workers, decoder in itertools.product((len(os.sched_getaffinity(0)), 0), ("torchcodec", "pyav")):
    chunk = {"action": [step / fps for step in range(horizon)]}
    dataset = LeRobotDataset("local/bench", root, delta_timestamps=chunk, video_backend=decoder)
    sampler = RandomSampler(dataset, num_samples=batch * (BATCHES + max(workers, 1)))
    try:
        batches = iter(DataLoader(dataset, batch, sampler=sampler, num_workers=workers))
        for _ in range(max(workers, 1)):  # starts the workers and opens the files
            next(batches)
        started = time.perf_counter()
        rates[f"{decoder}, {workers} workers"] = sum(batch for _ in batches) / (time.perf_counter() - started)
    except (ImportError, OSError, RuntimeError) as error:
        print(f"{decoder} with {workers} workers failed: {error!s:.200}", file=sys.stderr)
print(json.dumps({"version": version("lerobot"), "samples_per_second": rates}))
