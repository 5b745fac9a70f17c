"""Exporting a run's policy, and checking the result against PyTorch."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from objdream.core.storage.run import Run
from objdream.core.utils.files import atomic
from objdream.core.utils.progress import progress
from objdream.deploy.export.backends import Sample, checked_error, export_folder
from objdream.deploy.export.graphs import USUAL, Graph, record_graphs
from objdream.deploy.export.onnx_format import OnnxSession, onnx_runtime, write_onnx
from objdream.deploy.export.trt_format import TrtEngine, build_engine, can_run, choose_library
from objdream.vla import Policy
from objdream.vla.storage.calibration_samples import CalibrationSample, load_calibration_samples, synthetic_sample


def export_onnx(run: Run, names: Sequence[str] = USUAL) -> dict[str, Any]:
    """float32, which ONNX Runtime supports in full on both the CPU and CUDA."""
    onnx_runtime()  # fails now, not after the export
    policy = Policy.eager(run.with_settings({"device": "cpu", "precision": "float32"}))
    graphs, errors = record_graphs(policy, names, _observation(run, policy)), {}
    with atomic(export_folder(run, "onnx")) as folder, progress("Exporting to ONNX", len(graphs)) as advance:
        for graph in graphs:
            Sample.save(folder, graph, run, "onnxruntime")
            write_onnx(graph, path := folder / f"{graph.name}.onnx")
            session = OnnxSession(path, graph.outputs, policy.device)
            errors[graph.name] = checked_error("onnx", graph.name, session, graph.inputs, graph.outputs)
            advance()
    return {"folder": export_folder(run, "onnx"), "precision": "float32", "error": errors}


def export_trt(run: Run, names: Sequence[str] = USUAL) -> dict[str, Any]:
    """bfloat16, since float16 overflows in models of this kind."""
    policy = Policy.eager(run.with_settings({"precision": "bfloat16"}))
    library = choose_library()
    graphs, errors = record_graphs(policy, names, _observation(run, policy)), {}
    runnable = policy.device.type == "cuda" and can_run(library, policy.device)
    gpu = torch.cuda.device(policy.device if policy.device.type == "cuda" else -1)  # -1 selects nothing
    with gpu, atomic(export_folder(run, "trt")) as folder, progress("Building engines", len(graphs)) as advance:
        for graph in graphs:
            Sample.save(folder, graph, run, library)
            write_engine(graph, path := folder / f"{graph.name}.engine", library)
            if runnable:
                engine = TrtEngine(path, library, graph.inputs, graph.outputs)
                errors[graph.name] = checked_error("trt", graph.name, engine, graph.inputs, graph.outputs)
            advance()
    return {
        "folder": export_folder(run, "trt"),
        "precision": "bfloat16",
        "built_for": "this GPU" if library == "tensorrt" else "RTX 4090",
        "error": errors or "not measured without that GPU; the engines are checked whenever they are loaded",
    }


def write_engine(graph: Graph, path: Path, library: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        write_onnx(graph, onnx_file := Path(scratch) / f"{graph.name}.onnx")
        build_engine(onnx_file, path, library)


def _observation(run: Run, policy: Policy) -> CalibrationSample:
    return next(iter(load_calibration_samples(run, policy.spec)), None) or synthetic_sample(policy.spec)
