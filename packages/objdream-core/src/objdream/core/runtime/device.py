"""Chooses the device and the precision in which models run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from objdream.core.config.schema import QUANTISED, Config
from objdream.core.errors import ErrorCode, ObjDreamError


def pick_device(config: Config) -> torch.device:
    """Returns the device that the setting `device` selects. Under torchrun, every process gets a different GPU."""
    name = config.device
    if name != "cpu" and not torch.cuda.is_available() and torch.cuda.device_count():
        raise ObjDreamError(
            f"this machine has an NVIDIA GPU that torch cannot use: update the NVIDIA driver to one for CUDA "
            f"{torch.version.cuda}, install a torch that suits the driver, or add --set device=cpu",
            ErrorCode.NOT_INSTALLED,
        )
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if ":" in name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise ObjDreamError(
            f"the setting device is {name}, which several processes cannot share: use --set device=auto",
            ErrorCode.INVALID_SETTING,
        )
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ObjDreamError(
            f"device is {config.device}, but torch sees {torch.cuda.device_count()} GPUs: use --set device=auto",
            ErrorCode.INVALID_SETTING,
        )
    return device


def pick_dtype(config: Config) -> torch.dtype:
    """Returns the dtype of the weights and activations that are not quantised.

    If the setting `precision` is `auto` or a quantised one, that is bfloat16 on a device that supports it natively,
    and float32 on any other.
    """
    if config.precision not in ("auto", *QUANTISED):
        return getattr(torch, config.precision)
    # Emulated bfloat16 is about ten times slower than float32.
    if pick_device(config).type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def divide_cpu_threads(workers: int) -> Iterator[None]:
    """Divides torch's CPU threads among `workers` worker threads, which must be started inside the `with` block."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // workers))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def autocast(config: Config) -> torch.autocast:
    """Returns a context in which float32 weights compute in bfloat16, if `pick_dtype` gives bfloat16."""
    return torch.autocast(pick_device(config).type, torch.bfloat16, enabled=pick_dtype(config) == torch.bfloat16)
