"""Building TensorRT engines, and running them."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.deploy.export.onnx_format import import_optional

RTX_4090 = "SM89"  # its compute capability, as tensorrt_rtx names it


def choose_library(device: torch.device) -> str:
    """Returns the name of the library with which to build engines.

    It is `tensorrt`, if `device` is a GPU and that library is installed.
    Otherwise it is `tensorrt_rtx`, which needs no GPU to build.
    """
    return "tensorrt" if device.type == "cuda" and find_spec("tensorrt") else "tensorrt_rtx"


def can_run(library: str, device: torch.device) -> bool:
    """Returns whether the engines that `library` builds can run on the GPU `device`."""
    return library == "tensorrt" or hasattr(_import(library).ComputeCapability, _capability(device))


def _capability(device: torch.device | None = None) -> str:
    return "SM{}{}".format(*torch.cuda.get_device_capability(device))


def _import(library: str) -> Any:
    return import_optional(library, "gpu" if library == "tensorrt" else "trt")


def build_engine(onnx_file: Path, path: Path, library: str, for_this_gpu: bool) -> None:
    """Builds a TensorRT engine from an ONNX file, and writes the engine to `path`.

    `library` is `tensorrt` or `tensorrt_rtx`. The engine is for the current GPU, or else for an RTX 4090.
    """
    trt = _import(library)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    # The network is strongly typed, so that the parts that need float32 keep it.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(onnx_file)):
        raise ObjDreamError(f"{library} cannot read {onnx_file.name}: {parser.get_error(0).desc()}")
    config = builder.create_builder_config()
    if library == "tensorrt_rtx":
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, _capability() if for_this_gpu else RTX_4090), 0)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise ObjDreamError(f"{library} could not build an engine from {onnx_file.name}: its reason is printed above")
    path.write_bytes(engine)


class TrtEngine:
    """A TensorRT engine that is called with torch tensors, which all stay on the GPU."""

    def __init__(self, path: Path, library: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        """Loads the engine at `path` with the `library` that built it, which is `tensorrt` or `tensorrt_rtx`.

        `inputs` and `outputs` are example tensors, which give the names, shapes and dtypes.
        """
        trt = _import(library)
        self.inputs = inputs
        self.outputs = outputs
        self.logger = trt.Logger(trt.Logger.ERROR)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        self.context = self.engine and self.engine.create_execution_context()
        if not self.context:
            raise ObjDreamError(
                f"{path} cannot be loaded, probably because it was built for another GPU or {library} version: "
                "run `objdream export --trt` on this machine, "
                "after `pip install tensorrt` if its GPU is not an RTX card",
                ErrorCode.OUT_OF_DATE,
            )

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        device = inputs[0].device
        given = zip(self.inputs.items(), inputs, strict=True)
        tensors = {name: tensor.to(example.dtype).contiguous() for (name, example), tensor in given}
        results = {
            name: torch.empty(example.shape, dtype=example.dtype, device=device)
            for name, example in self.outputs.items()
        }
        for name, tensor in (tensors | results).items():
            self.context.set_tensor_address(name, tensor.data_ptr())
        with torch.cuda.device(device):
            started = self.context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        if not started:
            raise ObjDreamError(
                "TensorRT failed to run the engine, so no actions are returned: use the onnx or torch back end"
            )
        return list(results.values())
