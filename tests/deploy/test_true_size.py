"""Tests that export the `paper` preset's encoder and expert at their full size, with random weights."""

import pytest
import torch

from objdream.deploy.export.backends import checked_error
from objdream.deploy.export.graphs import Graph
from objdream.deploy.export.onnx_format import OnnxSession, write_onnx
from objdream.deploy.export.pipeline import write_engine
from objdream.encoder.perception import Perception
from objdream.vla.model.expert import ActionExpert
from random_models import random_config

LAYERS = 36
TOKENS = 213
WIDTH = 2560


def graph(name, config, dtype):
    torch.manual_seed(0)
    if name == "encoder":
        perception = Perception(config.encoder).place(torch.device("cpu"), dtype)
        module = perception.step
        history = perception.empty_history(1)
        inputs = torch.rand(1, 3, 256, 256), torch.randn(1, 8, 768) / 28, torch.arange(8)[None] < 3, *history
    else:
        module = ActionExpert(config.policy, LAYERS, WIDTH, 8, 7).requires_grad_(False)
        module.blocks.to(dtype)
        module.freeze()
        context = torch.randn(LAYERS, 1, TOKENS, WIDTH, dtype=dtype), torch.arange(TOKENS)[None] > 40
        inputs = *context, *(torch.randn(1, 8, 7) for _ in range(2)), torch.arange(8)[None] < 2
    outputs = module.requires_grad_(False).eval()(*inputs)
    outputs = outputs if name == "encoder" else [outputs]
    return Graph(
        name, module, dict(zip(module.INPUTS, inputs, strict=True)), dict(zip(module.OUTPUTS, outputs, strict=True))
    )


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return random_config("paper", tmp_path_factory.mktemp("models"), {"device": "cpu"})


@pytest.mark.parametrize(("name", "least_bytes"), [("encoder", 80e6), ("expert", 2**31)])
def test_it_exports_to_onnx_and_gives_pytorchs_outputs(config, tmp_path, name, least_bytes):
    made = graph(name, config, torch.float32)
    path = tmp_path / "graph.onnx"
    write_onnx(made, path)
    weights = path.with_suffix(".onnx.data")
    assert weights.stat().st_size > least_bytes
    session = OnnxSession(path, made.outputs, torch.device("cpu"))
    assert checked_error("onnx", name, session, made.inputs, made.outputs) < 1e-3
    weights.unlink()


@pytest.mark.parametrize(("name", "least_bytes"), [("encoder", 40e6), ("expert", 1.2e9)])
def test_it_builds_as_an_rtx_4090_engine(config, tmp_path, name, least_bytes):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT has no build for this platform")
    path = tmp_path / "graph.engine"
    write_engine(graph(name, config, torch.bfloat16), path, "tensorrt_rtx")
    assert path.stat().st_size > least_bytes
    path.unlink()
