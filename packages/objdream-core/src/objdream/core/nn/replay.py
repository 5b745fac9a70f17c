"""Replaying a function of tensors as one CUDA graph, so that the GPU never waits for Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class CudaGraph:
    """The first call records `function`, which must never wait for the host. Inputs may be on any device, and keep
    their shapes. The next call overwrites the outputs."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device = function, device
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Any) -> Any:
        with torch.cuda.device(self.device):
            if self.graph is None:
                self.inputs = tree_map_only(torch.Tensor, lambda each: each.to(self.device, copy=True), inputs)
                self.function(*self.inputs)  # libraries compile, and allocate their work space, on first use
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                    self.outputs = self.function(*self.inputs)
            for recorded, given in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
                if isinstance(given, torch.Tensor):
                    recorded.copy_(given, non_blocking=True)
            self.graph.replay()
        return self.outputs
