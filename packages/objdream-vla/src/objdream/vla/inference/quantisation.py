"""Quantising the VLM with torchao: FP8 for Ada and Hopper GPUs, and int8 for CPUs."""

import warnings

import torch
from torch import nn
from torchao import quantization
from torchao.utils import should_reduce_range

from objdream.core.config.schema import Config
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.storage.layout import OBSERVATIONS_FILE
from objdream.vla.model.network import VLM_LAYERS, ObjDream

FP8_CAPABILITY = (8, 9)
SMALLEST_ACTIVATION = 1e-12  # Without a lower bound, a token of zeros would be divided by a scale of zero.
# With fewer tokens in a call, int8 makes the text layers slower, because torchao sums their weights in every call.
MIN_INT8_TOKENS = 100


def require_quantisable(precision: str, device: torch.device, is_vlm_exported: bool, has_observations: bool) -> None:
    """Raises an error if the policy cannot be quantised to `precision`, or if the result could not be checked."""
    if precision == "fp8" and not (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY
    ):
        raise ObjDreamError(
            "precision fp8 needs an Ada or Hopper GPU, or a later one: on a CPU, use int8", ErrorCode.INVALID_SETTING
        )
    if precision == "int8" and device.type != "cpu":
        raise ObjDreamError(
            "precision int8 is for a CPU: set device to cpu, or use fp8 on an Ada or Hopper GPU",
            ErrorCode.INVALID_SETTING,
        )
    if is_vlm_exported:
        raise ObjDreamError(
            f"precision {precision} quantises the PyTorch VLM, but this export replaces it: leave precision unset",
            ErrorCode.INVALID_SETTING,
        )
    if not has_observations:
        raise ObjDreamError(
            f"precision {precision} must be checked on stored observations, and this policy has none: "
            f"copy {OBSERVATIONS_FILE} from the run that trained the policy, and put it beside the policy's weights",
            ErrorCode.NOT_FOUND,
        )


def quantise_vlm(model: ObjDream, config: Config, device: torch.device) -> None:
    """Quantises the linear layers in the VLM's transformer layers, with a scale for each token and output feature.

    The model is changed in place. In int8, only the image tower is quantised if it is the VLM's own tower and fewer
    than `MIN_INT8_TOKENS` tokens follow the instruction.

    The action expert is left alone, because it processes too few tokens to become faster.
    """
    if config.precision == "fp8":
        recipe = quantization.Float8DynamicActivationFloat8WeightConfig(
            granularity=quantization.PerRow(), activation_value_lb=SMALLEST_ACTIVATION
        )
    else:
        recipe = quantization.Int8DynamicActivationInt8WeightConfig(reduce_range=should_reduce_range(device))
    recipe.set_inductor_config = False
    warnings.filterwarnings("ignore", ".* does not implement _stable_hash_for_caching")  # torch's advice to torchao

    backbone = model.backbone
    has_few_tokens = backbone.offsets.shape[1] < MIN_INT8_TOKENS and config.vlm.image_tower != "sam2"
    part = backbone.vision if config.precision == "int8" and has_few_tokens else backbone
    for layer in part.modules():
        if isinstance(layer, VLM_LAYERS):
            quantization.quantize_(layer, recipe, lambda module, _: isinstance(module, nn.Linear))
