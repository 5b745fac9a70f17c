"""The layerwise flow-matching action expert (Sec. 3.1).

Axes: B batch, L layers, S context length, R noise draws, H horizon, A action width, W the expert's width.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from objdream.core.config.schema import PolicyConfig
from objdream.core.models.layers import (
    attend,
    attention_bias,
    fourier,
    fourier_width,
    masked_mean,
    merge_heads,
    mlp,
    split_heads,
)
from objdream.vla.model.backbones.routed import Context

TIME_OCTAVES = 4
QUADRATIC_ERROR = 0.05  # the loss is quadratic below this error, where an action's usual range is 2


class FlowNoise(NamedTuple):
    """The random part of the action loss."""

    noise: Tensor  # [B, R, H, A]: Z
    time: Tensor  # [B, R]: tau
    committed: Tensor  # bool [B, R, H]: the start of the chunk, which is given as it is

    @classmethod
    def draw(cls, shape: Sequence[int], draws: int, committed_share: float, seed: int, power: float = 1) -> "FlowNoise":
        """On the host, for actions of `shape` [B, H, A]. The time is a uniform draw raised to `power`."""
        (batch, horizon, width), generator = shape, torch.Generator().manual_seed(seed)
        time, chance, length = torch.rand(3, batch, draws, generator=generator)
        length = (length * horizon / 2).ceil().clamp(max=horizon - 1) * (chance < committed_share)
        committed = torch.arange(horizon) < length[..., None]
        return cls(torch.randn(batch, draws, horizon, width, generator=generator), time**power, committed)

    def counted(self, action_mask: Tensor) -> Tensor:
        """bool [B, R, H]: the actions that have a loss."""
        return action_mask[:, None] & ~self.committed


class ExpertBlock(nn.Module):
    def __init__(self, context_width: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.context_key_value = nn.Linear(context_width, 2 * width)
        self.modulation = nn.Linear(width, 2 * width)
        self.query_key_value, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def read(self, context: Tensor) -> Tensor:
        """Keys and values [B, 2 * heads, S, head width] of one normalised VLM layer."""
        return split_heads(self.context_key_value(context), 2 * self.heads)

    def forward(self, x: Tensor, modulation: Tensor, memory: Tensor, attention_mask: Tensor) -> Tensor:
        """Action tokens [B, R, H, W] attend to the context and to each other in one softmax."""
        scale, shift = modulation[:, :, None].chunk(2, dim=-1)
        normed = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale).flatten(1, 2)
        query, own = split_heads(self.query_key_value(normed), 3 * self.heads).split([self.heads, 2 * self.heads], 1)
        key, value = torch.cat([memory, own], dim=2).chunk(2, dim=1)
        x = x + self.out(merge_heads(attend(query, key, value, attention_mask))).view_as(x)
        return x + self.mlp(F.layer_norm(x, x.shape[-1:]))


class ActionExpert(nn.Module):
    """Its forward is a whole call, from noise to actions: the graph that is exported."""

    INPUTS = ("context", "context_mask", "noise", "given", "committed")
    OUTPUTS = ("actions",)
    step_modulations: Tensor | None

    def __init__(self, config: PolicyConfig, layers: int, context_width: int, horizon: int, action_width: int) -> None:
        super().__init__()
        width, self.flow_steps = config.expert_width, config.flow_steps
        self.predicts_action = config.prediction == "action"
        self.noise_scale = config.noise_scale
        self.action_in = nn.Linear(action_width + 1, width)
        self.position = nn.Parameter(0.5 * torch.randn(horizon, width))
        self.time_in = nn.Sequential(mlp(fourier_width(1, TIME_OCTAVES), width, width), nn.SiLU())
        self.blocks = nn.ModuleList(ExpertBlock(context_width, width, config.expert_heads) for _ in range(layers))
        self.action_out = mlp(width, width, action_width)
        self.register_buffer("step_modulations", None, persistent=False)

    def freeze(self) -> None:
        """The Euler steps' times never change, so nor does their modulation once the weights are final."""
        self.step_modulations = self._modulate_steps()

    def forward(self, context: Tensor, context_mask: Tensor, noise: Tensor, given: Tensor, committed: Tensor) -> Tensor:
        """Actions [B, H, A] from `noise`. Where `committed` [B, H], they are held to `given` at every Euler step."""
        memories, attention_mask = self._read(Context(context, context_mask), draws=1)
        modulations = self._modulate_steps() if self.step_modulations is None else self.step_modulations
        actions = torch.where(committed[..., None], given, self.noise_scale * noise)
        for step in range(self.flow_steps):
            at_step = modulations[:, :, step : step + 1].unbind()
            output = self._predict(actions[:, None], committed[:, None], at_step, memories, attention_mask)[:, 0]
            velocity = (output - actions) / (1 - step / self.flow_steps) if self.predicts_action else output
            actions = torch.where(committed[..., None], given, actions + velocity / self.flow_steps)
        return actions

    def loss(self, context: Context, actions: Tensor, action_mask: Tensor, flow: FlowNoise) -> Tensor:
        """Eq. 2: L_act for demonstrated `actions` [B, H, A], of which only those `action_mask` [B, H] count."""
        actions = actions[:, None]
        time = torch.where(flow.committed, 1, flow.time[..., None])[..., None]
        noisy = (1 - time) * flow.noise + time * actions
        memories, attention_mask = self._read(context, draws=flow.time.shape[1])
        output = self._predict(noisy, flow.committed, self._modulate(flow.time), memories, attention_mask)
        if self.predicts_action:
            # This is Eq. 2's error times 1 - tau. The loss is linear in large errors, which are mostly slips.
            errors = F.smooth_l1_loss(output, actions.expand_as(output), reduction="none", beta=QUADRATIC_ERROR)
        else:
            errors = (output - (actions - flow.noise)) ** 2
        return masked_mean(errors, flow.counted(action_mask)[..., None])

    def _read(self, context: Context, draws: int) -> tuple[list[Tensor], Tensor]:
        """Each block's keys and values, shared by all Euler steps and noise draws, and the attention mask."""
        layers = F.layer_norm(context.layers, context.layers.shape[-1:])
        draw = torch.arange(draws * len(self.position), device=layers.device) // len(self.position)
        own = (draw == draw[:, None]).expand(len(context.mask), -1, -1)
        attention_mask = torch.cat([context.mask[:, None].expand(-1, len(draw), -1), own], dim=2)[:, None]
        memories = [block.read(layer) for block, layer in zip(self._blocks(), layers.unbind(), strict=True)]
        return memories, attention_bias(attention_mask, memories[0].dtype)

    def _modulate_steps(self) -> Tensor:
        """[L, 1, flow steps, 2 W]."""
        times = torch.arange(self.flow_steps, device=self.position.device) / self.flow_steps
        return torch.stack(self._modulate(times[None]))

    def _modulate(self, time: Tensor) -> list[Tensor]:
        """[B, R] -> each block's scale and shift [B, R, 2 W]."""
        embedded = self.time_in(fourier(time[..., None], TIME_OCTAVES)).to(self.dtype)
        return [block.modulation(embedded) for block in self._blocks()]

    def _predict(
        self,
        noisy: Tensor,
        committed: Tensor,
        modulations: Sequence[Tensor],
        memories: list[Tensor],
        attention_mask: Tensor,
    ) -> Tensor:
        """Returns the clean actions, or else v_theta: float32 [B, R, H, A]."""
        x = (self.action_in(torch.cat([noisy, committed[..., None].float()], dim=-1)) + self.position).to(self.dtype)
        for block, modulation, memory in zip(self.blocks, modulations, memories, strict=True):
            x = block(x, modulation, memory, attention_mask)
        return self.action_out(x.float()).float()

    @property
    def dtype(self) -> torch.dtype:
        """That of the blocks. The layers that touch actions keep float32."""
        return self._blocks()[0].out.weight.dtype

    def _blocks(self) -> list[ExpertBlock]:
        return cast(list[ExpertBlock], list(self.blocks))
