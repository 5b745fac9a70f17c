"""Writing a graph as an ONNX file, and running that file with ONNX Runtime."""

import logging
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.plugins import install_command
from objdream.core.utils.progress import say
from objdream.deploy.export.graphs import Graph

CUDA = "CUDAExecutionProvider"
_TYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}
OPSET = 22  # the first operator set whose convolutions take bfloat16


def import_optional(module: str, extra: str) -> Any:
    """Imports an optional library. If it is missing, the error names the `extra` of this package that installs it."""
    if not find_spec(module):
        raise ObjDreamError(
            f"{module} is not installed: run `{install_command('deploy', extra)}`", ErrorCode.NOT_INSTALLED
        )
    return import_module(module)


def onnx_runtime() -> Any:
    return import_optional("onnxruntime", "gpu" if torch.cuda.is_available() else "cpu")


def write_onnx(graph: Graph, path: Path) -> None:
    """Writes the graph to `path`, and its weights to a second file, because protobuf holds at most 2 GB."""
    from onnxscript import optimizer  # It is slow to import, and serving does not need it.

    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            graph.module,
            tuple(graph.inputs.values()),
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # The optimiser's time grows with the square of the number of nodes, and most of them are constants or unused.
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    program.optimize()
    program.save(path, external_data=True)


class OnnxSession:
    """An ONNX graph that is called with torch tensors. With onnxruntime-gpu, the tensors stay on the GPU."""

    def __init__(self, path: Path, outputs: dict[str, Tensor], device: torch.device) -> None:
        """Loads the graph at `path`. `outputs` has example outputs, which give the names, shapes and dtypes.

        If `device` is a GPU that the installed ONNX Runtime cannot use, the graph runs on the CPU and a note is
        printed.
        """
        onnxruntime = onnx_runtime()
        if device.type == "cuda" and CUDA not in onnxruntime.get_available_providers():
            say(f"{path.name} runs on the CPU. For the GPU, replace objdream-deploy's cpu extra with gpu.")
            device = torch.device("cpu")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would otherwise spin on the cores that PyTorch or the next graph needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # With TF32, a correct export would differ from PyTorch so much that a wrong one could not be detected.
        gpu = [(CUDA, {"device_id": device.index or 0, "use_tf32": 0})] if device.type == "cuda" else []
        # The weights are read into memory. ONNX Runtime would map the file, and overwriting it would crash the server.
        if (weights := path.with_name(f"{path.name}.data")).exists():
            content = np.fromfile(weights, np.uint8)
            options.add_external_initializers_from_files_in_memory([weights.name], [content], [len(content)])
        self.session = onnxruntime.InferenceSession(path, options, providers=[*gpu, "CPUExecutionProvider"])
        self.device = device
        self.outputs = outputs
        self.input_names = [argument.name for argument in self.session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        given = [tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs]
        given = [tensor.to(self.device).contiguous() for tensor in given]
        results = [torch.empty_like(example, device=self.device) for example in self.outputs.values()]
        binding = self.session.io_binding()
        for bind, names, tensors in (
            (binding.bind_input, self.input_names, given),
            (binding.bind_output, self.outputs, results),
        ):
            for name, tensor in zip(names, tensors, strict=True):
                device = tensor.device
                bind(name, device.type, device.index or 0, _TYPES[tensor.dtype], tensor.shape, tensor.data_ptr())
        if self.device.type == "cuda":  # ONNX Runtime uses a separate stream, so the inputs must be ready first
            torch.cuda.current_stream(self.device).synchronize()
        self.session.run_with_iobinding(binding)
        return [tensor.to(inputs[0].device) for tensor in results]
