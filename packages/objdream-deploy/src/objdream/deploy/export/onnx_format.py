"""Writing ONNX, and running it with ONNX Runtime."""

import logging
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdream.core.errors import ObjDreamError
from objdream.core.plugins import install_command
from objdream.core.utils.progress import say
from objdream.deploy.export.graphs import Graph

CUDA = "CUDAExecutionProvider"
_TYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}
OPSET = 22  # the first whose convolutions take bfloat16


def runtime(module: str, extra: str) -> Any:
    """A library that comes by one of this package's extras."""
    if not find_spec(module):
        raise ObjDreamError(f"this needs {module}: run `{install_command('deploy', extra)}`")
    return import_module(module)


def onnx_runtime() -> Any:
    return runtime("onnxruntime", "gpu" if torch.cuda.is_available() else "cpu")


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
        onnxruntime = onnx_runtime()
        if device.type == "cuda" and CUDA not in onnxruntime.get_available_providers():
            say(f"{path.name} runs on the CPU. For the GPU, replace objdream-deploy's cpu extra with gpu.")
            device = torch.device("cpu")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would otherwise spin on the cores that PyTorch or the next graph needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # TF32 would not repeat PyTorch's outputs closely enough to tell a wrong export.
        gpu = [(CUDA, {"device_id": device.index or 0, "use_tf32": 0})] if device.type == "cuda" else []
        # ONNX Runtime would map the file of weights, and a copy over that would crash the server.
        if (weights := path.with_name(f"{path.name}.data")).exists():
            content = np.fromfile(weights, np.uint8)
            options.add_external_initializers_from_files_in_memory([weights.name], [content], [len(content)])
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
