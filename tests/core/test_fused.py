"""The Triton kernels, run by Triton's interpreter and compiled for real GPUs. Neither needs a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from objdream.core.models.layers import attention_bias, linear, self_attend
from objdream.core.runtime import fused

pytest.importorskip("triton", reason="Triton is only built for Linux")

RTX_4090 = 89
H100 = 90
SHARED_BYTES = {RTX_4090: 101_376, H100: 232_448}  # the most shared memory that one block may use


def linear_case(rows, inputs, outputs, normalise, gelu, dtype):
    """Returns the arguments of `layers.linear`. A layer that normalises is modulated, and any other has a residual."""
    layer = nn.Linear(inputs, outputs, bias=rows % 2 == 0, dtype=dtype).requires_grad_(False)
    modulation = torch.randn(2 * inputs, dtype=dtype) if normalise and not gelu else None
    residual = None if normalise else torch.randn(1, rows, outputs, dtype=dtype)
    return layer, 1 + 2 * torch.randn(1, rows, inputs, dtype=dtype), normalise, modulation, gelu, residual


def attention_case(batch, heads, key_heads, tokens, past, width, routed, dtype):
    """Returns the arguments of `layers.self_attend`, with most of the past masked, as left padding is."""
    query = torch.randn(batch, tokens, heads, width, dtype=dtype).transpose(1, 2)
    key, value = torch.randn(2, batch, key_heads, tokens, width, dtype=dtype)
    if not past:
        return query, key, value, None, None, None
    allowed = torch.ones(batch, 1, tokens, past + tokens, dtype=torch.bool).tril(past)
    allowed[0, :, :, : past - 1] = False
    earlier = tuple(torch.randn(2, batch, key_heads, past, width, dtype=dtype))
    routing = 3 * torch.randn(batch, heads, routed, routed // 2, dtype=dtype) if routed else None
    return query, key, value, attention_bias(allowed, dtype), earlier, routing


def fused_linear(layer, x, *options):
    return fused.linear(x, layer.weight, layer.bias, *options)


def fused_attention(query, key, value, mask, past, routing):
    return fused.attention(query, key, value, *(past or (None, None)), mask, routing)


def compare_with_pytorch():
    torch.manual_seed(0)
    for shape in (8, 64, 32), (1, 24, 7), (19, 200, 40):
        for normalise, gelu in (True, False), (True, True), (False, False):
            case = linear_case(*shape, normalise, gelu, torch.float32)
            torch.testing.assert_close(fused_linear(*case), linear(*case), atol=1e-4, rtol=1e-4)
    wide = linear_case(2, 2100, 20, False, False, torch.float32)
    torch.testing.assert_close(fused_linear(*wide), linear(*wide), atol=1e-4, rtol=1e-4)
    for shape in (2, 4, 2, 70, 70, 24, 12), (1, 2, 2, 8, 300, 16, 0), (2, 1, 1, 33, 0, 40, 0), (1, 2, 1, 9, 3, 8, 4):
        case = attention_case(*shape, torch.float32)
        torch.testing.assert_close(fused_attention(*case), self_attend(*case), atol=1e-4, rtol=1e-4)


def test_the_kernels_compute_what_pytorch_does():
    # Triton reads this variable when it is imported, so the comparison needs a process of its own.
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("capability", [RTX_4090, H100])
def test_the_papers_largest_kernels_compile_and_fit_the_gpu(capability, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        """A driver that names a GPU, which is all that compiling needs."""

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return capability

        def get_current_stream(self, device):
            return 0

    compiled = []
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(fused, "_can_start_early", lambda device: capability == H100)
    fused_linear(*linear_case(8, fused.MAX_INPUTS, 1024, False, False, torch.bfloat16))
    fused_attention(*attention_case(1, 32, 8, 150, 64, fused.MAX_HEAD_WIDTH, 16, torch.bfloat16))
    fused_attention(*attention_case(1, 16, 16, 8, 214, 64, 0, torch.bfloat16))
    assert len(compiled) == 3
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_BYTES[capability]
    assert all(("griddepcontrol" in kernel.asm["ptx"]) == (capability == H100) for kernel in compiled)


if __name__ == "__main__":
    compare_with_pytorch()
