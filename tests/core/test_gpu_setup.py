"""The parts of the GPU paths that a CPU can run: the 8-bit optimiser, and the errors of a badly set-up machine."""

import copy

import pytest
import torch
from torch import nn

from objdream.core import ObjDreamError
from objdream.core.config.overrides import override, preset_config
from objdream.core.runtime.compilation import compile_submodules
from objdream.core.runtime.device import pick_device
from objdream.core.train.memory import MemoryFootprint, MemoryPlan


def test_the_8_bit_optimiser_takes_torchaos_steps():
    from torchao.optim import AdamW8bit

    from objdream.core.train.quantised_adamw import QuantisedAdamW

    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 3))
    theirs = copy.deepcopy(ours)
    start = copy.deepcopy(ours)
    options = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.5}
    optimisers = (
        QuantisedAdamW([{"params": ours.parameters()}], False, **options),
        AdamW8bit(theirs.parameters(), **options),
    )
    for _ in range(5):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        with torch.compiler.set_stance("force_eager"):
            for optimiser in optimisers:
                optimiser.step()
    for mine, other, before in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (mine - other).norm() < 1e-3 * (other - before).norm()


def test_a_gpu_that_the_driver_hides_is_an_error_unless_the_cpu_was_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # This count comes from NVML, which needs no CUDA.
    config = preset_config("tiny")
    with pytest.raises(ObjDreamError, match="update the NVIDIA driver"):
        pick_device(config)
    assert pick_device(override(config, {"device": "cpu"})).type == "cpu"


def test_compiling_without_a_c_compiler_names_the_way_out(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(ObjDreamError, match=r"C compiler.*compile=false"):
        compile_submodules(nn.Linear(1, 1), nn.Linear)


def test_sharding_saves_no_memory_if_the_model_is_gathered_whole():
    whole = MemoryFootprint(10**9, 0, 0, 0, 0, 0, gathered=10**9)
    in_layers = whole._replace(gathered=0)
    unsharded = MemoryPlan(1).memory(whole, 2, torch.bfloat16, False)
    assert MemoryPlan(1, sharding=True).memory(whole, 2, torch.bfloat16, False) >= unsharded
    assert MemoryPlan(1, sharding=True).memory(in_layers, 2, torch.bfloat16, False) < unsharded
