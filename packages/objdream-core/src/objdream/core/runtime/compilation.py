"""Speed-ups that keep a GPU from waiting for Python: `torch.compile`, CUDA graphs and a second CUDA stream."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from objdream.core.config.schema import Config
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.runtime.device import pick_device

# A function is compiled once for every combination of shapes, precision and mode. By default, torch stops compiling
# after 8 combinations and runs the function uncompiled.
RECOMPILE_LIMIT = 128
# On a CPU, the standard tanh takes longer than the matrix products around it.
INDUCTOR_OPTIONS: dict[str, Any] = {"cpp.use_decompose_tanh": True}

First = TypeVar("First")
Second = TypeVar("Second")


def is_compiled(config: Config) -> bool:
    """Returns whether to use `torch.compile`.

    The setting `compile` decides. If that is unset, the result is true on a GPU, and for the precision int8.
    """
    if config.compile is not None:
        return config.compile
    return pick_device(config).type == "cuda" or config.precision == "int8"  # int8 is slow without fused kernels


def allow_recompilation() -> None:
    """Raises torch's recompilation limit in the calling thread. torch keeps this limit separately for every thread."""
    torch._dynamo.config.recompile_limit = max(RECOMPILE_LIMIT, torch._dynamo.config.recompile_limit)


def compile_submodules(model: nn.Module, *module_types: type[nn.Module]) -> None:
    """Compiles, in place, every submodule of `model` that is an instance of one of `module_types`.

    Layers of the same type reuse one compiled function, so a deep model compiles as quickly as a shallow one.
    Unless the user has chosen a cache folder, this also points torch's compilation cache for the whole process at
    `objdream/compiled` in `$XDG_CACHE_HOME` or `~/.cache`.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    _require_compiler()
    if cache_dir() == default_cache_dir():  # the default is a temporary folder, which a reboot empties
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(home / "objdream" / "compiled")
    allow_recompilation()
    for module in model.modules():
        if isinstance(module, module_types):
            # Compiling only `forward` keeps the module's hooks, such as FSDP's, out of the compiled code.
            module.forward = torch.compile(module.forward, dynamic=False, options=INDUCTOR_OPTIONS)


def _require_compiler() -> None:
    """Raises an error unless this machine has what Triton and torch build their launch code with."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (has_compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()):
        raise ObjDreamError(
            "compiling the model needs a C compiler and Python's header files: install them "
            "(on Ubuntu, `apt install build-essential python3-dev`), or add --set compile=false, which is slower",
            ErrorCode.NOT_INSTALLED,
        )


class CudaGraph:
    """A wrapper that records a function as a CUDA graph, and replays the graph on later calls.

    One graph is recorded for every set of input shapes. The function must never synchronise with the CPU. The inputs
    may be on any device. The next call overwrites the returned tensors, so copy any that you need to keep.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()  # all the graphs use one memory pool
        self.stream = torch.cuda.Stream(device)  # torch's default capture stream belongs to the first GPU that it used
        self.recordings: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

    def __call__(self, *inputs: Any) -> Any:
        leaves = tree_leaves(inputs)
        key = tuple(leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
        with torch.cuda.device(self.device):
            if key not in self.recordings:
                self.recordings[key] = self._record(inputs)
            graph, input_buffers, outputs = self.recordings[key]
            for buffer, given in zip(input_buffers, leaves, strict=True):
                if isinstance(given, torch.Tensor):
                    buffer.copy_(given, non_blocking=True)
            graph.replay()
        return outputs

    def _record(self, inputs: Any) -> tuple[torch.cuda.CUDAGraph, list[Any], Any]:
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device, copy=True), inputs)
        allow_recompilation()
        self.function(*inputs)  # a warm-up, because libraries compile and allocate memory on first use
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            outputs = self.function(*inputs)
        return graph, tree_leaves(inputs), outputs


def run_on_side_stream(
    first: Callable[[], First], second: Callable[[], Second], device: torch.device
) -> tuple[First, Second]:
    """Calls `first` and `second`, and returns both results.

    On a GPU, `first` runs on a separate CUDA stream, so the two overlap. That saves time when neither fills the GPU.
    """
    if device.type != "cuda":
        return first(), second()
    main = torch.cuda.current_stream(device)
    side = _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        first_result = first()
    second_result = second()
    main.wait_stream(side)
    return first_result, second_result


_side_stream = cache(torch.cuda.Stream)
