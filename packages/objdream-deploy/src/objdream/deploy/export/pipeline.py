"""Exporting a run's policy, and checking the result against PyTorch."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from objdream.core.storage.run import Run
from objdream.core.utils.files import atomic
from objdream.core.utils.progress import progress
from objdream.deploy.export.backends import (
    ReferenceCall,
    checked_action_change,
    checked_error,
    export_folder,
    stored_observations,
)
from objdream.deploy.export.graphs import DEFAULT_GRAPHS, Graph, record_graphs, replace_step
from objdream.deploy.export.onnx_format import OnnxSession, onnx_runtime, write_onnx
from objdream.deploy.export.trt_format import TrtEngine, build_engine, can_run, choose_library
from objdream.vla import Policy


def export_onnx(run: Run, names: Sequence[str] = DEFAULT_GRAPHS) -> dict[str, Any]:
    """Exports the named graphs to ONNX, and returns a summary with each graph's difference from PyTorch.

    The export is in float32, which ONNX Runtime fully supports on both the CPU and CUDA. `names` holds keys of
    `GRAPHS`.
    """
    onnx_runtime()  # if ONNX Runtime is missing, fail before the slow export
    policy = Policy.eager(run.with_settings({"device": "cpu", "precision": "float32"}))
    observations = stored_observations(run, policy)
    expected = policy.seeded_actions(observations)
    graphs = record_graphs(policy, names, observations[0])
    errors = {}
    with atomic(export_folder(run, "onnx")) as folder, progress("Exporting to ONNX", len(graphs)) as advance:
        for graph in graphs:
            ReferenceCall.save(folder, graph, run, "onnxruntime")
            path = folder / f"{graph.name}.onnx"
            write_onnx(graph, path)
            session = OnnxSession(path, graph.outputs, policy.device)
            errors[graph.name] = checked_error("onnx", graph.name, session, graph.inputs, graph.outputs)
            replace_step(policy, graph.name, session)
            advance()
        change = checked_action_change("onnx", policy, observations, expected)
    return {"folder": export_folder(run, "onnx"), "precision": "float32", "error": errors, "action_change": change}


def export_trt(run: Run, names: Sequence[str] = DEFAULT_GRAPHS) -> dict[str, Any]:
    """Builds a TensorRT engine for each named graph, and returns a summary. Checks the engines if they run here.

    The engines are in bfloat16, because float16 overflows in models of this kind. `names` holds keys of `GRAPHS`.
    """
    policy = Policy.eager(run.with_settings({"precision": "bfloat16"}))
    library = choose_library(policy.device)
    observations = stored_observations(run, policy)
    runnable = policy.device.type == "cuda" and can_run(library, policy.device)
    expected = policy.seeded_actions(observations) if runnable else None
    graphs = record_graphs(policy, names, observations[0])
    errors = {}
    gpu = torch.cuda.device(policy.device if policy.device.type == "cuda" else -1)  # -1 selects no device
    with gpu, atomic(export_folder(run, "trt")) as folder, progress("Building engines", len(graphs)) as advance:
        for graph in graphs:
            ReferenceCall.save(folder, graph, run, library)
            path = folder / f"{graph.name}.engine"
            write_engine(graph, path, library, runnable)
            if runnable:
                engine = TrtEngine(path, library, graph.inputs, graph.outputs)
                errors[graph.name] = checked_error("trt", graph.name, engine, graph.inputs, graph.outputs)
                replace_step(policy, graph.name, engine)
            advance()
        change = None if expected is None else checked_action_change("trt", policy, observations, expected)
    return {
        "folder": export_folder(run, "trt"),
        "precision": "bfloat16",
        "built_for": "this GPU" if runnable else "RTX 4090",
        "error": errors or "not measured without that GPU; the engines are checked whenever they are loaded",
        "action_change": change,
    }


def write_engine(graph: Graph, path: Path, library: str, for_this_gpu: bool = False) -> None:
    """Builds the graph's TensorRT engine, by way of a temporary ONNX file.

    `build_engine` describes the last two arguments.
    """
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        onnx_file = Path(scratch) / f"{graph.name}.onnx"
        write_onnx(graph, onnx_file)
        build_engine(onnx_file, path, library, for_this_gpu)
