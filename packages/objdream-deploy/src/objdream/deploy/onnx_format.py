"""Writing ONNX, and running it with ONNX Runtime."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from objdream.core.progress import say
from objdream.deploy.graphs import Graph

CUDA = "CUDAExecutionProvider"
_TYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}
OPSET = 22  # the first whose convolutions take bfloat16


def write_onnx(graph: Graph, path: Path) -> None:
    """Weights go into a second file beside `path`, since protobuf holds at most 2 GB."""
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        torch.onnx.export(
            graph.module,
            tuple(graph.inputs.values()),
            path,
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            opset_version=OPSET,
            dynamo=True,
            external_data=True,
            verbose=False,
        )


class OnnxSession:
    """Tensors in and tensors out. With onnxruntime-gpu, they stay on the GPU."""

    def __init__(self, path: Path, outputs: dict[str, Tensor], device: torch.device) -> None:
        """`outputs` shows the names, shapes and types."""
        if device.type == "cuda" and CUDA not in onnxruntime.get_available_providers():
            say(f"{path.name} runs on the CPU. For the GPU, install onnxruntime-gpu in place of onnxruntime.")
            device = torch.device("cpu")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would otherwise spin on the cores that PyTorch or the next graph needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # TF32 would not repeat PyTorch's outputs closely enough to tell a wrong export.
        gpu = [(CUDA, {"device_id": device.index or 0, "use_tf32": 0})] if device.type == "cuda" else []
        self.session = onnxruntime.InferenceSession(path, options, providers=[*gpu, "CPUExecutionProvider"])
        self.device, self.outputs, self.names = device, outputs, [each.name for each in self.session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        given = [(each.float() if each.is_floating_point() else each).to(self.device).contiguous() for each in inputs]
        results = [torch.empty_like(like, device=self.device) for like in self.outputs.values()]
        binding = self.session.io_binding()
        for bind, names, tensors in (
            (binding.bind_input, self.names, given),
            (binding.bind_output, self.outputs, results),
        ):
            for name, each in zip(names, tensors, strict=True):
                bind(name, each.device.type, each.device.index or 0, _TYPES[each.dtype], each.shape, each.data_ptr())
        if self.device.type == "cuda":  # it has a stream of its own, and waits for that before it returns
            torch.cuda.current_stream(self.device).synchronize()
        self.session.run_with_iobinding(binding)
        return [each.to(inputs[0].device) for each in results]
