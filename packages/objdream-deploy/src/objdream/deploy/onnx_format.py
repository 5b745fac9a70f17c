"""Writing ONNX, and running it with ONNX Runtime."""

import logging
import warnings
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from objdream.deploy.graphs import Graph

OPSET = 22  # the first whose convolutions take bfloat16


def write_onnx(graph: Graph, path: Path) -> None:
    """Weights go into a second file beside `path`, since protobuf holds at most 2 GB."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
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
    """Tensors in and tensors out, computed on the CPU."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would otherwise spin on the cores that the PyTorch backbone needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.names = [each.name for each in self.session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = [(each.float() if each.is_floating_point() else each).cpu().numpy() for each in inputs]
        outputs = self.session.run(None, dict(zip(self.names, arrays, strict=True)))
        return [torch.from_numpy(each).to(inputs[0].device) for each in outputs]
