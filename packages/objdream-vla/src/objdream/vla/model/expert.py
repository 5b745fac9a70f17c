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
    """The random inputs of the flow-matching loss, drawn R times for each sample."""

    noise: Tensor  # [B, R, H, A]: Gaussian noise, Z in the paper
    time: Tensor  # [B, R]: the flow time tau, from 0 (noise) to 1 (clean actions)
    committed: Tensor  # bool [B, R, H]: true for the first actions of a chunk, if the expert gets them without noise

    @classmethod
    def draw(
        cls, shape: Sequence[int], draws: int, committed_probability: float, seed: int, power: float = 1
    ) -> "FlowNoise":
        """Draws noise on the CPU for actions of `shape` [B, H, A]. The flow time is a uniform draw to this `power`.

        Each sample gets `draws` independent draws. `committed_probability` is the probability that a draw marks the
        first actions, up to half the chunk, as committed.
        """
        batch, horizon, width = shape
        generator = torch.Generator().manual_seed(seed)
        time, chance, length = torch.rand(3, batch, draws, generator=generator)
        length = (length * horizon / 2).ceil().clamp(max=horizon - 1) * (chance < committed_probability)
        committed = torch.arange(horizon) < length[..., None]
        return cls(torch.randn(batch, draws, horizon, width, generator=generator), time**power, committed)

    def loss_mask(self, action_mask: Tensor) -> Tensor:
        """Returns a mask, bool [B, R, H], of the actions that have a loss: those neither padding nor committed."""
        return action_mask[:, None] & ~self.committed


class ExpertBlock(nn.Module):
    """One transformer block of the action expert. It attends to the output of the VLM layer with the same index."""

    def __init__(self, context_width: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.context_key_value = nn.Linear(context_width, 2 * width)
        self.modulation = nn.Linear(width, 2 * width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def project_context(self, context: Tensor) -> Tensor:
        """Returns the keys and values [B, 2 * heads, S, head width] for the normalised output of one VLM layer."""
        return split_heads(self.context_key_value(context), 2 * self.heads)

    def forward(self, x: Tensor, modulation: Tensor, memory: Tensor, attention_mask: Tensor) -> Tensor:
        """Updates the action tokens `x` [B, R, H, W], which attend to the context and to each other in one softmax.

        `modulation` is the flow time's scale and shift, and `memory` is the result of `project_context`.
        """
        scale, shift = modulation[:, :, None].chunk(2, dim=-1)
        normed = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale).flatten(1, 2)
        projected = split_heads(self.query_key_value(normed), 3 * self.heads)
        query, action_key_value = projected.split([self.heads, 2 * self.heads], 1)
        key, value = torch.cat([memory, action_key_value], dim=2).chunk(2, dim=1)
        x = x + self.out(merge_heads(attend(query, key, value, attention_mask))).view_as(x)
        return x + self.mlp(F.layer_norm(x, x.shape[-1:]))


class ActionExpert(nn.Module):
    """The transformer that turns noise into an action chunk by flow matching, conditioned on the VLM's hidden states.

    Its `forward` runs all Euler steps, and is the graph that is exported. Training calls `loss` instead.
    """

    INPUTS = ("context", "context_mask", "noise", "given", "committed")
    OUTPUTS = ("actions",)
    step_modulations: Tensor | None

    def __init__(self, config: PolicyConfig, layers: int, context_width: int, horizon: int, action_width: int) -> None:
        super().__init__()
        width = config.expert_width
        self.flow_steps = config.flow_steps
        self.predicts_action = config.prediction == "action"
        self.noise_scale = config.noise_scale
        self.action_in = nn.Linear(action_width + 1, width)
        self.position = nn.Parameter(0.5 * torch.randn(horizon, width))
        self.time_in = nn.Sequential(mlp(fourier_width(1, TIME_OCTAVES), width, width), nn.SiLU())
        self.blocks = nn.ModuleList(ExpertBlock(context_width, width, config.expert_heads) for _ in range(layers))
        self.action_out = mlp(width, width, action_width)
        self.register_buffer("step_modulations", None, persistent=False)

    def freeze(self) -> None:
        """Precomputes the time modulation of each Euler step. Call this only when the weights are final."""
        self.step_modulations = self._modulate_steps()

    def forward(self, context: Tensor, context_mask: Tensor, noise: Tensor, given: Tensor, committed: Tensor) -> Tensor:
        """Integrates the flow from `noise`, scaled by `policy.noise_scale`, to normalised actions [B, H, A].

        Where `committed` [B, H] is true, the actions are set to `given` [B, H, A] at every Euler step.
        """
        memories, attention_mask = self._project_context(Context(context, context_mask), draws=1)
        modulations = self._modulate_steps() if self.step_modulations is None else self.step_modulations
        actions = torch.where(committed[..., None], given, self.noise_scale * noise)
        for step in range(self.flow_steps):
            step_modulations = modulations[:, :, step : step + 1].unbind()
            output = self._predict(actions[:, None], committed[:, None], step_modulations, memories, attention_mask)[
                :, 0
            ]
            velocity = (output - actions) / (1 - step / self.flow_steps) if self.predicts_action else output
            actions = torch.where(committed[..., None], given, actions + velocity / self.flow_steps)
        return actions

    def loss(self, context: Context, actions: Tensor, action_mask: Tensor, flow: FlowNoise) -> Tensor:
        """Returns L_act (Eq. 2) for demonstrated `actions` [B, H, A]. `action_mask` [B, H] is false at padding.

        The loss is a smooth L1 loss of the clean actions, or the squared error of the velocity, as `policy.prediction`
        says. Padding and committed actions have no loss.
        """
        actions = actions[:, None]
        time = torch.where(flow.committed, 1, flow.time[..., None])[..., None]
        noisy = (1 - time) * flow.noise + time * actions
        memories, attention_mask = self._project_context(context, draws=flow.time.shape[1])
        output = self._predict(noisy, flow.committed, self._modulate(flow.time), memories, attention_mask)
        if self.predicts_action:
            # This is Eq. 2's error times 1 - tau. The loss is linear in large errors, mostly from disturbances.
            errors = F.smooth_l1_loss(output, actions.expand_as(output), reduction="none", beta=QUADRATIC_ERROR)
        else:
            errors = (output - (actions - flow.noise)) ** 2
        return masked_mean(errors, flow.loss_mask(action_mask)[..., None])

    def _project_context(self, context: Context, draws: int) -> tuple[list[Tensor], Tensor]:
        """Returns each block's context keys and values, and the attention mask. All steps and draws share them."""
        layers = F.layer_norm(context.layers, context.layers.shape[-1:])
        draw = torch.arange(draws * len(self.position), device=layers.device) // len(self.position)
        same_draw = (draw == draw[:, None]).expand(len(context.mask), -1, -1)
        attention_mask = torch.cat([context.mask[:, None].expand(-1, len(draw), -1), same_draw], dim=2)[:, None]
        memories = [block.project_context(layer) for block, layer in zip(self._blocks(), layers.unbind(), strict=True)]
        return memories, attention_bias(attention_mask, memories[0].dtype)

    def _modulate_steps(self) -> Tensor:
        """Returns each block's scale and shift at each Euler step's time, as [L, 1, flow steps, 2 W]."""
        times = torch.arange(self.flow_steps, device=self.position.device) / self.flow_steps
        return torch.stack(self._modulate(times[None]))

    def _modulate(self, time: Tensor) -> list[Tensor]:
        """Returns each block's scale and shift [B, R, 2 W] at the flow times [B, R]."""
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
        """Returns the clean actions or the velocity v_theta, float32 [B, R, H, A], as `policy.prediction` says."""
        x = (self.action_in(torch.cat([noisy, committed[..., None].float()], dim=-1)) + self.position).to(self.dtype)
        for block, modulation, memory in zip(self.blocks, modulations, memories, strict=True):
            x = block(x, modulation, memory, attention_mask)
        return self.action_out(x.float()).float()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the blocks' weights. The layers that read and write actions always stay in float32."""
        return self._blocks()[0].out.weight.dtype

    def _blocks(self) -> list[ExpertBlock]:
        return cast(list[ExpertBlock], list(self.blocks))
