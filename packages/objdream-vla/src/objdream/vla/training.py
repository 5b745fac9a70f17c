"""Stage 2, which trains the policy over the frozen encoder, and stage 3, which refines the expert alone (Sec. 4)."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objdream.core.config import Config, Stage3Config
from objdream.core.data.checks import all_rows
from objdream.core.errors import ObjDreamError
from objdream.core.files import digest
from objdream.core.nn.device import autocast, pick_dtype
from objdream.core.nn.stage import Stage
from objdream.core.phrases import PhraseBook
from objdream.encoder.frozen import FROZEN_MODELS
from objdream.encoder.perception import Perception
from objdream.vla.expert import ActionExpert, Flow
from objdream.vla.model import Batch, ObjDream
from objdream.vla.samples import Sampler
from objdream.vla.slots import SlotCache
from objdream.vla.spec import PolicySpec, Range, Relative
from objdream.vla.store import load_stage2
from objdream.vla.vlm import Tokenizer, architecture, initial_vlm


class _PolicyStage(Stage):
    perception: Perception | None = None

    def pretrained(self, config: Config) -> list[str]:
        return ["vlm.model", *(FROZEN_MODELS if config.components.object_interface else ())]

    def parents(self) -> dict[str, str]:
        encoder = {"encoder": self.earlier(1).hash} if self.config.components.object_interface else {}
        return super().parents() | encoder

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.config.vlm)

    def load_perception(self) -> None:
        if self.config.components.object_interface:
            self.perception = Perception.load(self.run.artifact(1)).place(self.device, pick_dtype(self.config))

    def make_sampler(self, spec: PolicySpec) -> Sampler:
        slots = None
        instructions = self.tokenizer([episode.instruction for episode in self.dataset])
        if self.perception:
            slots = SlotCache(self.run, self.dataset, self.annotations, self.perception, _PolicyStage.parents(self))
        return Sampler(self.run, self.dataset, spec, instructions, slots, self.team)

    def draw(self, schedule: Stage3Config, sampler: Sampler, rng: np.random.Generator) -> tuple[Batch, Flow]:
        batch = sampler.batch(schedule.batch_size, rng, with_targets=self.number == 2)
        return batch, Flow.draw(batch.actions, schedule.noise_draws, self.config.stage2.committed_share)


class JointStage(_PolicyStage):
    number = 2
    model: ObjDream

    def parents(self) -> dict[str, str]:
        cameras = {"cameras": digest(self._cameras())}
        return super().parents() | cameras

    def prepare(self) -> None:
        self.load_perception()
        self.spec = self._describe()
        self.tokenizer.check_fits(self.spec.architecture)
        torch.manual_seed(self.config.seed)
        self.model = ObjDream(self.config, self.spec, initial_vlm(self.config.vlm)).to(self.device)
        self.sampler = self.make_sampler(self.spec)

    def parameter_groups(self) -> list[dict[str, Any]]:
        vlm = list(self.model.backbone.parameters())
        if self.model.dynamics is not None:
            vlm += self.model.dynamics.final_norm.parameters()
        pretrained = set(vlm)
        rest = [parameter for parameter in self.model.parameters() if parameter not in pretrained]
        return [
            {"params": vlm, "lr": self.config.stage2.vlm_learning_rate},
            {"params": rest, "lr": self.schedule.learning_rate},
        ]

    def losses(self, step: int, share: float, rng: np.random.Generator) -> dict[str, Tensor]:
        schedule = self.config.stage2
        batch, flow = self.draw(schedule, self.sampler, rng)
        with autocast(self.config):
            losses = self.model(batch, flow, demonstrated=share < schedule.demonstrated_share)
        return losses | {"action": schedule.action_weight * losses["action"]}

    def info(self) -> dict[str, Any]:
        return {"spec": self.spec.model_dump(mode="json")}

    def _cameras(self) -> list[str]:
        cameras = [self.dataset.camera(name) for name in self.config.data.cameras] or self.dataset.cameras
        if self.camera not in cameras:
            raise ObjDreamError(f"data.cameras must include {self.camera}, in which the objects were annotated")
        return list(dict.fromkeys(cameras))

    def _describe(self) -> PolicySpec:
        dataset, horizon = self.dataset, self.config.policy.horizon_at(self.dataset.fps)
        actions, states = all_rows(dataset)
        return PolicySpec(
            cameras={camera: dataset[0].image_size(camera) for camera in self._cameras()},
            external_camera=self.camera,
            fps=dataset.fps,
            conventions=dataset.conventions,
            horizon=horizon,
            actions=Range.measure(actions),
            relative=Relative.measure(dataset, horizon) if self.config.policy.relative_actions else None,
            states=Range.measure(states),
            phrases=PhraseBook.collect((each.instruction, self.annotations[each.index].objects) for each in dataset),
            identity_width=self.perception.encoder.identity_width if self.perception else 0,
            architecture=architecture(self.config.vlm),
            template=self.tokenizer.template(),
        )


class ExpertStage(_PolicyStage):
    number = 3
    model: ActionExpert

    def parents(self) -> dict[str, str]:
        policy = {"policy": self.earlier(2).hash}
        return super().parents() | policy

    def prepare(self) -> None:
        self.load_perception()
        _, spec, self.policy = load_stage2(self.run)
        self.policy.to(self.device).requires_grad_(False)
        self.model = self.policy.expert.requires_grad_(True)
        self.sampler = self.make_sampler(spec)

    def losses(self, step: int, share: float, rng: np.random.Generator) -> dict[str, Tensor]:
        batch, flow = self.draw(self.config.stage3, self.sampler, rng)
        with autocast(self.config):
            context, _ = self.policy.uncached_context(batch.instruction, batch.observation)
            return {"action": self.model.loss(context, batch.padded_actions(), batch.in_episode, flow)}
