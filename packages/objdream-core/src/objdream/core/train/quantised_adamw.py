"""AdamW with its moments stored in 8 bits, which lets the `paper` preset train on one GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torchao.optim import AdamW8bit
from torchao.optim.quant_utils import dequant_with_qmap, quantize_8bit_with_qmap, scale_tensor

Moment = tuple[Tensor, Tensor, Tensor]  # the codes [blocks, block size], their scales [blocks], and each code's value


class QuantisedAdamW(AdamW8bit):
    """torchao's `AdamW8bit` with a faster step. Its state and its arithmetic are the same.

    torchao compiles a function for each shape of weight, and wraps it again for every weight in every step. Here all
    weights are viewed as rows of blocks, and share one compiled function.
    """

    def __init__(self, groups: list[dict[str, Any]], compiled: bool, **options: Any) -> None:
        super().__init__(groups, **options)
        self.update = torch.compile(_update, fullgraph=True) if compiled else _update

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                if not self.state[weight]:
                    moments = {"exp_avg": self._new_buffer(weight, True), "exp_avg_sq": self._new_buffer(weight, False)}
                    self.state[weight] = {"step": torch.tensor(0.0), **moments}
            is_quantised = {weight: hasattr(self.state[weight]["exp_avg"], "codes") for weight in weights}
            self._step_quantised([weight for weight in weights if is_quantised[weight]], group)
            self._step_small([weight for weight in weights if not is_quantised[weight]], group)

    def _step_quantised(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        rate = float(group["lr"])
        factors_by_step: dict[float, Tensor] = {}
        for weight in weights:
            state = self.state[weight]
            step = float(state["step"].add_(1))
            if step not in factors_by_step:
                factors = 1 - rate * group["weight_decay"], rate / (1 - beta1**step), (1 - beta2**step) ** -0.5
                factors_by_step[step] = torch.tensor([*factors, beta1, beta2, group["eps"]], device=weight.device)
            assert weight.grad is not None
            values = self._blocks(weight)
            first, second = [
                (self._blocks(moment.codes), moment.scale, moment.qmap)
                for moment in (state["exp_avg"], state["exp_avg_sq"])
            ]
            self.update(values, self._blocks(weight.grad), first, second, factors_by_step[step])

    def _blocks(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's memory as [blocks, block size]. `.data` hides the original shape from the compiler."""
        return tensor.view(-1, self.block_size).data

    def _step_small(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Updates the weights whose moments torchao leaves unquantised, such as biases."""
        first, second, steps = (
            [self.state[weight][name] for weight in weights] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients: list[Any] = [weight.grad for weight in weights]
        beta1, beta2 = group["betas"]
        options = {"lr": float(group["lr"]), "weight_decay": group["weight_decay"], "eps": group["eps"]}
        adamw(
            weights,
            gradients,
            first,
            second,
            [],
            steps,
            True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            maximize=False,
            **options,
        )


def _update(weight: Tensor, gradient: Tensor, first: Moment, second: Moment, factors: Tensor) -> None:
    """Takes one AdamW step on `weight` [blocks, block size], in place."""
    decay, step_size, correction, beta1, beta2, epsilon = factors.unbind()
    mean = _move_toward(first, gradient, beta1)
    mean_square = _move_toward(second, gradient.square(), beta2)
    weight.copy_(decay * weight - step_size * mean / (mean_square.sqrt() * correction + epsilon))


def _move_toward(moment: Moment, target: Tensor, beta: Tensor) -> Tensor:
    """Updates a quantised moving average in place, and returns its new value before rounding."""
    codes, scales, code_values = moment
    value = dequant_with_qmap(codes, code_values, scales).lerp(target.float(), 1 - beta)
    scaled, new_scales = scale_tensor(value, codes.shape[1])
    codes.copy_(quantize_8bit_with_qmap(scaled, code_values))
    scales.copy_(new_scales)
    return value
