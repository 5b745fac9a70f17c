"""Fused GPU operators for inference on few tokens, where starting a kernel takes as long as running it.

Compiled inference uses them. Eager PyTorch, training and exports compute the same with standard operators.
Axes: B batch, S tokens, P earlier tokens, d the width of an attention head, R routed tokens, N slots.
"""

from typing import Any

import torch
from torch import Tensor

MAX_ROWS = 64  # With more rows, cuBLAS is faster than `linear`.
MAX_INPUTS = 4096  # `linear` holds whole rows of the weights in registers.
CHUNK = 1024  # `linear` multiplies this many input features at once, and can normalise no more.
MAX_HEAD_WIDTH = 128
EARLY_START_CAPABILITY = (9, 0)


def is_usable(x: Tensor) -> bool:
    """Returns whether the caller is being compiled for inference on a GPU, with activations like `x` in bfloat16."""
    is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda") or torch.onnx.is_in_onnx_export())
    return x.is_cuda and x.dtype == torch.bfloat16 and torch.compiler.is_compiling() and is_inference


@torch.library.custom_op("objdream::linear", mutates_args=())
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalise: bool,
    modulation: Tensor | None,
    gelu: bool,
    residual: Tensor | None,
) -> Tensor:
    """Computes `layers.linear` in one kernel. All rows share the one scale and shift in `modulation`."""
    from objdream.core.runtime.triton_kernels import linear_kernel

    outputs, inputs = weight.shape
    out = x.new_empty(*x.shape[:-1], outputs)
    rows = out.numel() // outputs
    block_rows, block_outputs, warps = 8, 16 if inputs <= 2048 else 8, 8
    chunk = min(CHUNK, _block(inputs))
    parts = min(warps, chunk // 16)
    tensors = [None if tensor is None else tensor.contiguous() for tensor in (x, weight, bias, modulation, residual)]
    linear_kernel[-(-outputs // block_outputs), -(-rows // block_rows)](
        *tensors,
        out,
        rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        NORMALISE=normalise,
        GELU=gelu,
        BLOCK_ROWS=block_rows,
        BLOCK_OUTPUTS=block_outputs,
        PARTS=parts,
        PART_WIDTH=chunk // parts,
        num_warps=parts,
        **_launch_options(x.device),
    )
    return out


@linear.register_fake
def _linear_output(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


@torch.library.custom_op("objdream::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_key: Tensor | None,
    past_value: Tensor | None,
    mask: Tensor | None,
    routing: Tensor | None,
) -> Tensor:
    """Computes self-attention in one kernel, without joining the past to the new keys or repeating grouped heads.

    `query`, `key` and `value` are [B, heads, S, d], and the past ones [B, heads, P, d]. `mask` [B, 1, S, P + S] is
    additive. `routing` [B, heads, R, N] is added to the logits between the last R tokens and the first N of those.
    """
    from objdream.core.runtime.triton_kernels import attention_kernel

    batch, heads, tokens, width = query.shape
    past = 0 if past_key is None else past_key.shape[2]
    routed, slots = (0, 0) if routing is None else routing.shape[2:]
    mask = None if mask is None else mask.expand(batch, heads, tokens, past + tokens)
    inputs = query, key, value, past_key, past_value, mask, routing
    tensors = [tensor if tensor is None or tensor.stride(3) == 1 else tensor.contiguous() for tensor in inputs]
    out = _attention_output(query)
    block_rows, block_keys, block_past, warps, stages = (64, 64, 64, 4, 2) if tokens > 16 else (16, 16, 256, 4, 1)
    attention_kernel[batch * heads, -(-tokens // block_rows)](
        *tensors,
        out,
        *(None if tensor is None else tensor.stride()[:3] for tensor in tensors),
        HEADS=heads,
        GROUP=heads // key.shape[1],
        TOKENS=tokens,
        PAST=past,
        ROUTED_FROM=tokens - routed,
        SLOTS=slots,
        WIDTH=width,
        BLOCK_WIDTH=_block(width),
        BLOCK_ROWS=block_rows,
        BLOCK_KEYS=block_keys,
        BLOCK_PAST=block_past,
        num_warps=warps,
        num_stages=stages,
        **_launch_options(query.device),
    )
    return out


@attention.register_fake
def _attention_output(query: Tensor, *_: Any) -> Tensor:
    """Returns an empty result, laid out so that merging its heads needs no copy."""
    batch, heads, tokens, width = query.shape
    return query.new_empty(batch, tokens, heads, width).transpose(1, 2)


def _block(size: int) -> int:
    """Returns the smallest side of a Triton matrix product that covers `size`."""
    return max(16, 2 ** (size - 1).bit_length())


def _launch_options(device: torch.device) -> dict[str, bool]:
    return dict.fromkeys(["EARLY_START", "launch_pdl"], _can_start_early(device))


def _can_start_early(device: torch.device) -> bool:
    """Returns whether the GPU has programmatic dependent launch, which starts a kernel before the previous one ends."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= EARLY_START_CAPABILITY
