"""FP8 for Ada and Hopper GPUs, and int8 for CPUs, through torchao. Either must first keep the policy's actions."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torchao import quantization
from torchao.utils import should_reduce_range

from objdream.core.errors import ObjDreamError
from objdream.core.storage.layout import OBSERVATIONS_FILE
from objdream.vla.model.network import VLM_LAYERS
from objdream.vla.storage.calibration_samples import CalibrationSample

if TYPE_CHECKING:
    from objdream.vla.inference.policy import Policy

TOLERANCE = 0.02  # of each action dimension's range
FP8_CAPABILITY = (8, 9)
INT8_TOKENS = 100  # with fewer in a call, the text layers are slower in int8: torchao sums their weights every time


def quantise(policy: "Policy", observations: Sequence[CalibrationSample]) -> float:
    """The linear layers of the VLM's repeated layers, with a scale for each token and each output feature.

    The expert's few rows gain nothing from it. Returns the largest change of an action, as a share of its range.
    """
    precision, device = policy.config.precision, policy.device
    if precision == "fp8" and not (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY
    ):
        raise ObjDreamError("precision fp8 needs an Ada or Hopper GPU, or a later one: on a CPU, use int8")
    if precision == "int8" and device.type != "cpu":
        raise ObjDreamError("precision int8 is for a CPU: set device to cpu, or on an Ada or Hopper GPU use fp8")
    if "backbone" in policy.call.replaced:
        raise ObjDreamError(f"precision {precision} is for the PyTorch backbone, and this export has its own: unset it")
    if not observations:
        raise ObjDreamError(
            f"precision {precision} must be checked on stored observations: copy {OBSERVATIONS_FILE} from the run"
        )
    if precision == "fp8":
        recipe = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
    else:
        recipe = quantization.Int8DynamicActivationInt8WeightConfig(reduce_range=should_reduce_range(device))
    recipe.set_inductor_config = False
    warnings.filterwarnings("ignore", ".* does not implement _stable_hash_for_caching")  # torch's advice to torchao

    before = _actions(policy, observations)
    backbone = policy.model.backbone
    is_short = backbone.offsets.shape[1] < INT8_TOKENS and policy.config.vlm.image_tower != "sam2"
    part = backbone.vision if precision == "int8" and is_short else backbone
    for layer in (each for each in part.modules() if isinstance(each, VLM_LAYERS)):
        quantization.quantize_(layer, recipe, lambda module, _: isinstance(module, nn.Linear))
    spans = np.subtract(policy.spec.actions.maximum, policy.spec.actions.minimum)
    error = float((np.abs(_actions(policy, observations) - before) / np.where(spans > 0, spans, 1)).max())
    if error > TOLERANCE:
        raise ObjDreamError(
            f"precision {precision} moves this policy's actions by {error:.1%} of their range, over the limit of "
            f"{TOLERANCE:.0%}: leave precision unset"
        )
    return error


def _actions(policy: "Policy", observations: Sequence[CalibrationSample]) -> np.ndarray:
    policy.text.cache_clear()
    book = policy.spec.phrases
    rollouts = [
        policy.start(text, book.commonest(text) or [], seed, interlocks=False)
        for seed, (text, *_) in enumerate(observations)
    ]
    return policy.act(rollouts, [each.images for each in observations], [each.state for each in observations])
