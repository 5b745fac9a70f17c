"""A stage's optimisers: AdamW, and Muon for the matrices of a small model that is trained from scratch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

BETAS = (0.9, 0.95)  # StarVLA's recipe
MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of Jordan et al., 2024
NEWTON_SCHULZ_STEPS = 5
ADAM_UPDATE_SIZE = 0.2  # the usual root mean square of AdamW's update, so that one learning rate suits both
NARROWEST_MATRIX = 16
AVERAGED_FRACTION = 0.2  # The average covers about this fraction of the steps so far.


class Muon(torch.optim.Optimizer):
    """The Muon optimiser, which is momentum with orthogonalised updates.

    torch's implementation takes one matrix at a time and always works in bfloat16, which is ten times slower on some
    processors.
    """

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["exp_avg"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                direction = direction.full_tensor() if isinstance(direction, DTensor) else direction
                by_shape[weight.shape].append((weight, direction))
            for shape, pairs in by_shape.items():
                weights, directions = zip(*pairs, strict=True)
                updates = orthogonalised(torch.stack(directions), self.dtype)
                size = group["lr"] * ADAM_UPDATE_SIZE * max(shape) ** 0.5
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(laid_out_like(weight, update), alpha=size)


class WeightAverage(torch.optim.Optimizer):
    """An average of the weights over about the last fifth of the steps.

    It is an `Optimizer` so that checkpoints store it.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights, {})
        self.weights = weights
        for weight in weights:
            self.state[weight]["exp_avg"] = weight.detach().clone()

    @torch.no_grad()
    def update(self, steps: int) -> None:
        """Moves the average toward the current weights, after training step number `steps`."""
        averages = [self.state[weight]["exp_avg"] for weight in self.weights]
        torch._foreach_lerp_(averages, self.weights, min(1, 1 / (AVERAGED_FRACTION * steps)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the averaged weights into the model for the length of a `with` block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for weight in self.weights:
            previous = weight.clone()
            weight.copy_(self.state[weight]["exp_avg"])
            self.state[weight]["exp_avg"].copy_(previous)


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `matrices` [K, rows, columns] with every singular value brought near 1. It computes in `dtype`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype).contiguous()
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype)


def laid_out_like(target: Tensor, whole: Tensor) -> Tensor:
    """Returns the unsharded tensor `whole` on the device of `target`, and sharded in the same way."""
    if isinstance(target, DTensor):
        return distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    return whole if whole.device == target.device else whole.to(target.device)


def linear_weights(model: nn.Module) -> list[Tensor]:
    """Returns the weights that suit Muon: those of linear layers with at least `NARROWEST_MATRIX` rows and columns."""
    layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    return [layer.weight for layer in layers if min(layer.weight.shape) >= NARROWEST_MATRIX]


def make_optimisers(
    groups: list[dict[str, Any]],
    bits: int,
    weight_decay: float = 0,
    matrices: Iterable[Tensor] = (),
    dtype: torch.dtype = torch.float32,
    compiled: bool = False,
) -> list[torch.optim.Optimizer]:
    """Returns AdamW and Muon.

    `groups` are torch's parameter groups, and `dtype` is the type in which Muon orthogonalises its updates.

    Muon gets the `matrices` of the groups that are not marked `pretrained`. AdamW gets all other weights, and keeps its
    state in 8 or 32 `bits`. With 8 bits, `compiled` says whether its step is compiled.
    """
    suitable = set(matrices)
    for_muon = []
    for_adam = []
    for group in groups:
        muon_weights = set() if group.get("pretrained") else suitable
        for_muon.append(group | {"params": [weight for weight in group["params"] if weight in muon_weights]})
        for_adam.append(group | {"params": [weight for weight in group["params"] if weight not in muon_weights]})
    muon = Muon(for_muon, weight_decay, dtype)
    if bits == 32:
        return [torch.optim.AdamW(for_adam, betas=BETAS, weight_decay=weight_decay, fused=True), muon]
    from objdream.core.train.quantised_adamw import QuantisedAdamW  # torchao is slow to import

    return [QuantisedAdamW(for_adam, compiled, betas=BETAS, weight_decay=weight_decay), muon]
