"""Keeping a GPU from waiting for Python: compiling a model's repeated parts, and replaying a call as one CUDA graph."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from objdream.core.config.schema import Config
from objdream.core.runtime.device import pick_device

VARIANTS = 128  # of one function, by shapes, precision and mode. torch runs it uncompiled after its own limit of 8
OPTIONS: dict[str, Any] = {"cpp.use_decompose_tanh": True}  # a CPU's own tanh takes longer than the products around it

First = TypeVar("First")
Second = TypeVar("Second")


def is_compiled(config: Config) -> bool:
    if config.compile is not None:
        return config.compile
    return pick_device(config).type == "cuda" or config.precision == "int8"  # which is slow until it is fused


def allow_recompilation() -> None:
    """In this thread: torch keeps its settings for each."""
    torch._dynamo.config.recompile_limit = max(VARIANTS, torch._dynamo.config.recompile_limit)


def compile_parts(model: nn.Module, *kinds: type[nn.Module]) -> None:
    """Layers of one kind share their compiled code, so a deep model compiles as quickly as a shallow one."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == default_cache_dir():  # which is a temporary folder, and lost at a restart
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(home / "objdream" / "compiled")
    allow_recompilation()
    for module in model.modules():
        if isinstance(module, kinds):
            module.forward = torch.compile(
                module.forward, dynamic=False, options=OPTIONS
            )  # hooks, such as FSDP's, stay outside


class CudaGraph:
    """The first call with each set of shapes records `function`, which must never wait for the host. Inputs may be on
    any device. The next call overwrites the outputs."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device = function, device
        # The recordings share their memory. torch's own stream for recording belongs to the first GPU that it met.
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.recordings: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

    def __call__(self, *inputs: Any) -> Any:
        leaves = tree_leaves(inputs)
        key = tuple(each.shape if isinstance(each, torch.Tensor) else each for each in leaves)
        with torch.cuda.device(self.device):
            if key not in self.recordings:
                self.recordings[key] = self._record(inputs)
            graph, recorded, outputs = self.recordings[key]
            for own, given in zip(recorded, leaves, strict=True):
                if isinstance(given, torch.Tensor):
                    own.copy_(given, non_blocking=True)
            graph.replay()
        return outputs

    def _record(self, inputs: Any) -> tuple[torch.cuda.CUDAGraph, list[Any], Any]:
        inputs = tree_map_only(torch.Tensor, lambda each: each.to(self.device, copy=True), inputs)
        allow_recompilation()
        self.function(*inputs)  # libraries compile, and allocate their work space, on first use
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            outputs = self.function(*inputs)
        return graph, tree_leaves(inputs), outputs


def run_on_side_stream(
    first: Callable[[], First], second: Callable[[], Second], device: torch.device
) -> tuple[First, Second]:
    """Both results. A GPU runs the two at once, which pays where neither fills it."""
    if device.type != "cuda":
        return first(), second()
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        early = first()
    late = second()
    main.wait_stream(side)
    return early, late


_side_stream = cache(torch.cuda.Stream)
