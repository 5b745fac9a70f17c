"""Building TensorRT engines, and running them."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from objdream.core.errors import ObjDreamError
from objdream.deploy.export.onnx_format import runtime

RTX_4090 = (8, 9)  # its compute capability


def choose_library() -> str:
    """`tensorrt` builds for the GPU that is present. `tensorrt_rtx` builds for the RTX 4090, and needs none."""
    return "tensorrt" if torch.cuda.is_available() and find_spec("tensorrt") else "tensorrt_rtx"


def can_run(library: str, device: torch.device) -> bool:
    """Whether what `library` builds is meant for the GPU `device`."""
    return library == "tensorrt" or torch.cuda.get_device_capability(device) == RTX_4090


def _import(library: str) -> Any:
    return runtime(library, "gpu" if library == "tensorrt" else "trt")


def build_engine(onnx_file: Path, path: Path, library: str) -> None:
    trt = _import(library)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    # Strongly typed, so that the parts kept in float32 stay so.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(onnx_file)):
        raise ObjDreamError(f"{library} cannot read {onnx_file.name}: {parser.get_error(0).desc()}")
    config = builder.create_builder_config()
    if library == "tensorrt_rtx":
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, "SM{}{}".format(*RTX_4090)), 0)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise ObjDreamError(f"{library} could not build an engine from {onnx_file.name}: its reason is printed above")
    path.write_bytes(engine)


class TrtEngine:
    """Tensors in and tensors out, all staying on the GPU."""

    def __init__(self, path: Path, library: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        """`inputs` and `outputs` show the names, shapes and types."""
        trt = _import(library)
        self.inputs, self.outputs = inputs, outputs
        self.logger = trt.Logger(trt.Logger.ERROR)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        self.context = self.engine and self.engine.create_execution_context()
        if not self.context:
            raise ObjDreamError(
                f"{path} was built for another GPU or {library} version: run `objdream export --trt` here, "
                "after `pip install tensorrt` if this is no RTX 4090"
            )

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        device = inputs[0].device
        given = zip(self.inputs.items(), inputs, strict=True)
        tensors = {name: tensor.to(like.dtype).contiguous() for (name, like), tensor in given}
        results = {
            name: torch.empty(like.shape, dtype=like.dtype, device=device) for name, like in self.outputs.items()
        }
        for name, tensor in (tensors | results).items():
            self.context.set_tensor_address(name, tensor.data_ptr())
        with torch.cuda.device(device):
            started = self.context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        if not started:
            raise ObjDreamError("TensorRT failed to run the engine, so no actions are returned")
        return list(results.values())
