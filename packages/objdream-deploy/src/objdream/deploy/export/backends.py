"""Running parts of a policy from their exports, which must first repeat what PyTorch computed."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from objdream.core.errors import ObjDreamError
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.storage.run import Run
from objdream.deploy.export.graphs import GRAPHS, USUAL, Graph, Runner, attach, largest_error, modules_of, release
from objdream.deploy.export.onnx_format import OnnxSession
from objdream.deploy.export.trt_format import TrtEngine
from objdream.vla import Policy

# Of `largest_error`. Engines work in bfloat16, which holds under three decimal digits.
TOLERANCES = {"onnx": 1e-3, "trt": 0.1}


class Sample(NamedTuple):
    """One call of a graph in PyTorch. It is stored beside the export, which must repeat it to be used."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    library: str

    @staticmethod
    def save(folder: Path, graph: Graph, run: Run, library: str) -> None:
        header = Header(kind="export sample", config=run.config, parents=run.weights(), info={"library": library})
        save_artifact(folder / f"{graph.name}.safetensors", header, graph.inputs | graph.outputs)

    @classmethod
    def load(cls, folder: Path, name: str, run: Run) -> Self:
        path, fix = folder / f"{name}.safetensors", f"run `objdream export --{folder.name}`"
        if not path.exists():
            raise ObjDreamError(f"{run.folder} has no {folder.name} export: {fix}")
        header, tensors = read_header(path, "export sample"), read_tensors(path, "pt")
        if header.parents != run.weights():
            raise ObjDreamError(f"{folder} was exported from weights that have since been replaced: {fix}")
        parts = GRAPHS[name].INPUTS, GRAPHS[name].OUTPUTS
        inputs, outputs = ({key: tensors[key] for key in keys if key in tensors} for keys in parts)
        return cls(inputs, outputs, header.info["library"])


def export_folder(run: Run, backend: str) -> Path:
    return run.folder / "export" / backend


def checked_error(
    backend: str, name: str, runner: Runner, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> float:
    if (error := largest_error(runner, inputs, outputs)) > TOLERANCES[backend]:
        raise ObjDreamError(
            f"the {backend} {name} differs from PyTorch by {error:.2g}, over the limit of {TOLERANCES[backend]}: "
            "export again, or use the torch back end"
        )
    return error


def load_onnx(run: Run, policy: Policy) -> None:
    _load(run, policy, "onnx", lambda stem, s: OnnxSession(stem.with_suffix(".onnx"), s.outputs, policy.device))


def load_trt(run: Run, policy: Policy) -> None:
    if policy.device.type != "cuda":
        raise ObjDreamError("TensorRT engines run only on an NVIDIA GPU: use the onnx or torch back end here")
    with torch.cuda.device(policy.device):
        _load(
            run, policy, "trt", lambda stem, s: TrtEngine(stem.with_suffix(".engine"), s.library, s.inputs, s.outputs)
        )


def _load(run: Run, policy: Policy, backend: str, open_graph: Callable[[Path, Sample], Runner]) -> None:
    folder = export_folder(run, backend)
    for name in modules_of(policy):
        if name in USUAL or (folder / f"{name}.safetensors").exists():
            sample = Sample.load(folder, name, run)
            release(policy, name)
            runner = open_graph(folder / name, sample)
            inputs = {key: tensor.to(policy.device) for key, tensor in sample.inputs.items()}
            checked_error(backend, name, runner, inputs, sample.outputs)
            attach(policy, name, runner)
