"""Stage 2, which trains the policy over the frozen encoder, and stage 3, which refines the expert alone (Sec. 4)."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from objdream.core.config.schema import Config
from objdream.core.data.defaults import choose_augmentations, choose_horizon
from objdream.core.storage.run import Run
from objdream.core.train.cache import CacheFiles
from objdream.core.train.data import TrainingData
from objdream.core.train.logger import mask_sheet
from objdream.core.train.memory import MemoryFootprint
from objdream.core.train.memory_planning import fastest_plan
from objdream.vla.model.expert import ActionExpert, FlowNoise
from objdream.vla.model.network import VLM_LAYERS, ObjDream, PolicyBatch
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.storage.calibration_samples import ensure_calibration_samples
from objdream.vla.storage.loading import load_stage2
from objdream.vla.storage.saving import write_lerobot_file
from objdream.vla.train.finetuning import add_lora, merge_lora, start_from
from objdream.vla.train.interlock_calibration import calibrate_on
from objdream.vla.train.memory import expert_footprint, joint_footprint
from objdream.vla.train.policy_stage import PolicyStage
from objdream.vla.train.robot_statistics import describe_choices

LORA_RANK = 32


class JointStage(PolicyStage):
    """Stage 2, which trains the VLM, the object tokens, the routing, the dynamics module and the action expert."""

    number = 2
    layers = VLM_LAYERS
    model: ObjDream

    def fill_in_settings(self, earlier: Config | None) -> None:
        if earlier and not self.config.policy.horizon and earlier.policy.horizon_s == self.config.policy.horizon_s:
            self.set("policy.horizon", earlier.policy.horizon)  # New episodes must not change the weights' shapes.
        self.set("policy.horizon", choose_horizon(self.config, self.dataset))
        frames = sum(map(len, self.dataset))
        self.choose_stride(earlier, frames * choose_augmentations(self.config, self.dataset))
        rank = self.config.stage2.lora_rank
        if rank is None and earlier and self.decision.action == "resume":
            rank = earlier.stage2.lora_rank or 0
        elif rank is None:
            needs_lora = self.device.type == "cuda" and not fastest_plan(self, self._footprint(lora_rank=0))
            rank = LORA_RANK if needs_lora else 0
        self.lora_rank = rank
        self.set("stage2.lora_rank", rank)

    def describe_choices(self) -> list[str]:
        augmentations = choose_augmentations(self.config, self.dataset)
        return describe_choices(self.spec, augmentations, self.camera_move, bool(self.displacer))

    def footprint(self) -> MemoryFootprint:
        return self._footprint(self.lora_rank)

    def _footprint(self, lora_rank: int) -> MemoryFootprint:
        return joint_footprint(self.config, self.spec, self.instructions, self.dataset, self.dtype, lora_rank)

    def memory_advice(self) -> str | None:
        return f"add --set stage2.lora_rank={LORA_RANK}" if fastest_plan(self, self._footprint(LORA_RANK)) else None

    def prepare(self) -> None:
        self.load_perception()
        self.model = self.new_policy(self.dtype if self.lora_rank else torch.float32)
        if self.origin:
            start_from(self.model, self.origin)
        if self.lora_rank:
            add_lora(self.model, self.lora_rank, self.dtype)
        self.prepare_batches(self.model)
        if self.schedule.hours and not self.is_rehearsal:
            self.info()  # The interlocks are calibrated now, so that the time for it is counted before the steps.

    @cached_property
    def limits(self) -> InterlockLimits:
        return calibrate_on(self.sampler)

    def parameter_groups(self) -> list[dict[str, Any]]:
        vlm: list[nn.Parameter] = []
        if not self.lora_rank:
            vlm += [parameter for parameter in self.model.backbone.parameters() if parameter.requires_grad]
        if self.model.dynamics is not None:
            vlm += self.model.dynamics.final_norm.parameters()
        in_vlm = set(vlm)
        rest = [
            parameter for parameter in self.model.parameters() if parameter.requires_grad and parameter not in in_vlm
        ]
        return [
            {"params": vlm, "lr": self.config.stage2.vlm_learning_rate, "pretrained": not self.config.vlm.architecture},
            {"params": rest, "lr": self.settings.learning_rate},
        ]

    def losses(self, batch: tuple[PolicyBatch, FlowNoise], progress: float) -> dict[str, Tensor]:
        losses = self.model(*batch, demonstrated=progress < self.config.stage2.demonstrated_share)
        return losses | {"action": self.config.stage2.action_weight * losses["action"]}

    def action_error(self, batch: tuple[PolicyBatch, FlowNoise]) -> Tensor:
        return self.model.action_error(*batch)

    def preview(self, batch: tuple[PolicyBatch, FlowNoise]) -> np.ndarray | None:
        """Draws the predicted masks of the present and of the last future step, each beside the true masks."""
        instruction, observation, _, _, targets, _ = batch[0]
        if self.model.dynamics is None or observation.objects is None or targets is None:
            return None
        context, _ = self.model.uncached_context(instruction, observation)
        predictions = self.model.dynamics.predict(self.model.object_states(context), observation.objects.valid)
        columns = []
        for step, prediction in zip((0, -1), filter(None, predictions), strict=False):
            masks = prediction.mask_logits[:, step].sigmoid()
            columns += [masks * observation.objects.valid[:, : masks.shape[1], None, None], targets.masks[:, step]]
        return mask_sheet(observation.images[:, self.spec.views.index(self.data.camera)], columns)

    def final_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return merge_lora(weights)

    def info(self) -> dict[str, Any]:
        spec = self.spec.model_copy(update={"limits": self.limits})
        return {"spec": spec.model_dump(mode="json")}

    @classmethod
    def finish(cls, run: Run, data: TrainingData) -> None:
        ensure_calibration_samples(run, data.training_set)
        write_lerobot_file(run.results)


class ExpertStage(PolicyStage):
    """Stage 3, which trains the action expert alone, while the rest of stage 2's policy stays frozen."""

    number = 3
    starts_trained = True
    model: ActionExpert

    def fill_in_settings(self, earlier: Config | None) -> None:
        if not self.decision.follows_training:
            self.follow_stage2()

    def follow_stage2(self) -> None:
        """Copies the settings that stage 2 chose, so that both stages have the same samples and share their caches."""
        self.stage2 = self.run.require(2)
        self.set("stage2", self.stage2.config.stage2.model_dump())
        self.set("policy.horizon", self.stage2.config.policy.horizon)

    def parents(self) -> dict[str, str]:
        return super().parents() | {"policy": self.stage2.hash}

    def cache_files(self) -> list[CacheFiles]:
        return [] if self.decision.follows_training else super().cache_files()

    @property
    def tower_key(self) -> object:
        is_frozen = self.config.vlm.image_tower == "frozen" and not self.is_rehearsal
        return self.stage2.parents.get("starting weights") if is_frozen else None

    def footprint(self) -> MemoryFootprint:
        return expert_footprint(self.config, self.spec, self.instructions, self.dataset, self.dtype)

    def fixed_plan(self) -> dict[str, Any]:
        return {"checkpointing": False}

    def prepare(self) -> None:
        self.load_perception()
        if self.is_rehearsal:
            self.policy = self.new_policy()
        else:
            self.follow_stage2()
            _, self.spec, self.policy = load_stage2(self.run)
        self.model = self.policy.freeze(self.device, self.dtype, expert=False).expert.requires_grad_(True)
        self.prepare_batches(self.policy)

    def losses(self, batch: tuple[PolicyBatch, FlowNoise], progress: float) -> dict[str, Tensor]:
        samples, flow = batch
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # A rollout computes it in this way.
            context, _ = self.policy.uncached_context(samples.instruction, samples.observation)
        return {"action": self.model.loss(context, samples.padded_actions(), samples.action_mask, flow)}

    def action_error(self, batch: tuple[PolicyBatch, FlowNoise]) -> Tensor:
        return self.policy.action_error(*batch)
