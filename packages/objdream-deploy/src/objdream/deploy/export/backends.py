"""The ONNX and TensorRT back ends, which run parts of a policy from its export.

An exported graph is used only after it has reproduced the outputs that PyTorch gave for a stored input.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact
from objdream.core.storage.run import Run
from objdream.deploy.export.graphs import (
    DEFAULT_GRAPHS,
    GRAPHS,
    Graph,
    GraphFunction,
    graph_modules,
    largest_error,
    release_weights,
    replace_step,
)
from objdream.deploy.export.onnx_format import OnnxSession
from objdream.deploy.export.trt_format import TrtEngine
from objdream.vla import Policy
from objdream.vla.inference.accuracy import check_action_change
from objdream.vla.storage.calibration_samples import CalibrationSample, load_calibration_samples, synthetic_sample

# The limits on `largest_error`. TensorRT engines compute in bfloat16, which has fewer than three decimal digits.
TOLERANCES = {"onnx": 1e-3, "trt": 0.1}


class ReferenceCall(NamedTuple):
    """The inputs and outputs of one PyTorch call of a graph. They are stored beside the export, to check it."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    library: str  # the library that runs the export, such as onnxruntime or tensorrt_rtx

    @staticmethod
    def save(folder: Path, graph: Graph, run: Run, library: str) -> None:
        header = Header(kind="export sample", config=run.config, parents=run.weights(), info={"library": library})
        save_artifact(folder / f"{graph.name}.safetensors", header, graph.inputs | graph.outputs)

    @classmethod
    def load(cls, folder: Path, name: str, run: Run) -> Self:
        """Reads the stored call of the graph `name`. Raises an error if the export is missing or out of date."""
        path = folder / f"{name}.safetensors"
        fix = f"run `objdream export --{folder.name}`"
        if not path.exists():
            raise ObjDreamError(f"{run.folder} has no {folder.name} export: {fix}", ErrorCode.NOT_FOUND)
        header = read_header(path, "export sample")
        tensors = read_tensors(path, "pt")
        if header.parents != run.weights():
            raise ObjDreamError(
                f"{folder} was exported from weights that have since been replaced: {fix}", ErrorCode.OUT_OF_DATE
            )
        inputs = {key: tensors[key] for key in GRAPHS[name].INPUTS if key in tensors}
        outputs = {key: tensors[key] for key in GRAPHS[name].OUTPUTS if key in tensors}
        return cls(inputs, outputs, header.info["library"])


def export_folder(run: Run, backend: str) -> Path:
    return run.folder / "export" / backend


def checked_error(
    backend: str, name: str, function: GraphFunction, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> float:
    """Runs an exported graph, and returns its `largest_error` against PyTorch's `outputs`.

    Raises an error if that value is over the back end's entry in `TOLERANCES`. `name` is the graph's name, for the
    error message.
    """
    error = largest_error(function, inputs, outputs)
    if error > TOLERANCES[backend]:
        raise ObjDreamError(
            f"the {backend} {name} differs from PyTorch by {error:.2g}, over the limit of {TOLERANCES[backend]}: "
            "run `objdream export` again, or use the torch back end",
            ErrorCode.DAMAGED_FILE,
        )
    return error


def stored_observations(run: Run, policy: Policy) -> Sequence[CalibrationSample]:
    """Returns the training observations to trace and check an export on, or a synthetic one if the run has none."""
    return load_calibration_samples(run, policy.spec) or [synthetic_sample(policy.spec)]


def checked_action_change(
    backend: str, policy: Policy, observations: Sequence[CalibrationSample], expected: np.ndarray
) -> float:
    """Runs the whole policy with its exported graphs, and compares its actions with PyTorch's `expected` ones.

    Graphs that are each within their limit can still add up to a harmful change, which raises an error.
    """
    actions = policy.seeded_actions(observations)
    return check_action_change(expected, actions, policy.spec, f"the {backend} export", "use the torch back end")


def load_onnx(run: Run, policy: Policy) -> None:
    """Makes `policy` use the run's ONNX export. This is the entry point of the `onnx` back end."""

    def open_session(stem: Path, reference: ReferenceCall) -> GraphFunction:
        return OnnxSession(stem.with_suffix(".onnx"), reference.outputs, policy.device)

    _load(run, policy, "onnx", open_session)


def load_trt(run: Run, policy: Policy) -> None:
    """Makes `policy` use the run's TensorRT engines. This is the entry point of the `trt` back end."""

    def open_engine(stem: Path, reference: ReferenceCall) -> GraphFunction:
        return TrtEngine(stem.with_suffix(".engine"), reference.library, reference.inputs, reference.outputs)

    if policy.device.type != "cuda":
        raise ObjDreamError(
            "TensorRT engines run only on an NVIDIA GPU: use the onnx or torch back end here", ErrorCode.INVALID_SETTING
        )
    # Engines may have been built on a machine that could not run them, so their actions are checked here.
    observations = stored_observations(run, policy)
    expected = policy.seeded_actions(observations)
    with torch.cuda.device(policy.device):
        _load(run, policy, "trt", open_engine)
    checked_action_change("trt", policy, observations, expected)


def _load(run: Run, policy: Policy, backend: str, open_graph: Callable[[Path, ReferenceCall], GraphFunction]) -> None:
    folder = export_folder(run, backend)
    for name in graph_modules(policy):
        if name in DEFAULT_GRAPHS or (folder / f"{name}.safetensors").exists():
            reference = ReferenceCall.load(folder, name, run)
            release_weights(policy, name)
            function = open_graph(folder / name, reference)
            inputs = {key: tensor.to(policy.device) for key, tensor in reference.inputs.items()}
            checked_error(backend, name, function, inputs, reference.outputs)
            replace_step(policy, name, function)
