"""Stage 2, which trains the policy over the frozen encoder, and stage 3, which refines the expert alone (Sec. 4)."""

import copy
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from objdream.core.artifacts import Header
from objdream.core.config import Config, Stage3Config, policy_models
from objdream.core.data.defaults import choose_augmentations, choose_horizon
from objdream.core.errors import ObjDreamError
from objdream.core.files import digest
from objdream.core.nn.augment import draw_seeds
from objdream.core.nn.monitor import mask_sheet
from objdream.core.nn.plan import Footprint
from objdream.core.nn.speed import compile_parts, is_compiled
from objdream.core.nn.stage import Stage
from objdream.core.phrases import PhraseBook
from objdream.core.settings import override
from objdream.encoder.perception import Perception
from objdream.vla.adapting import add_lora, merge_lora, start_from
from objdream.vla.displacing import Displacer
from objdream.vla.expert import ActionExpert, Flow
from objdream.vla.footprints import expert_footprint, joint_footprint
from objdream.vla.interlocks.demonstrations import calibrate_on
from objdream.vla.measuring import choose_camera_move, describe_choices, measure_robot
from objdream.vla.model import REPEATED, VLM_LAYERS, Batch, ObjDream
from objdream.vla.observations import ensure_observations
from objdream.vla.regularising import Perturbation, Regulariser
from objdream.vla.samples import Sampler
from objdream.vla.saving import write_lerobot_file
from objdream.vla.slots import SlotCache
from objdream.vla.spec import PolicySpec
from objdream.vla.store import load_stage2
from objdream.vla.vision import Sam2Vision
from objdream.vla.vlm import Instruction, Tokenizer, architecture, initial_vlm

LORA_RANK = 32


class _PolicyStage(Stage):
    perception: Perception | None = None
    schedule: Stage3Config

    def pretrained(self, config: Config) -> list[str]:
        return policy_models(config)

    def parents(self) -> dict[str, str]:
        encoder = {"encoder": self.earlier(1).hash} if self.config.components.object_interface else {}
        return super().parents() | encoder

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.config.vlm)

    @cached_property
    def instructions(self) -> Instruction:
        return self.tokenizer([episode.instruction for episode in self.dataset])

    @property
    def cameras(self) -> list[str]:
        cameras = [self.dataset.camera(name) for name in self.config.data.cameras] or self.dataset.cameras
        if self.camera not in cameras:
            raise ObjDreamError(f"data.cameras must include {self.camera}, in which the objects were annotated")
        return list(dict.fromkeys(cameras))

    @cached_property
    def spec(self) -> PolicySpec:
        """Until the encoder is loaded, its identity width is a stand-in."""
        dataset = self.training_set
        self.tokenizer.check_fits(values := architecture(self.config.vlm))
        return PolicySpec(
            cameras={camera: dataset[0].image_size(camera) for camera in self.cameras},
            external_camera=self.camera,
            fps=dataset.fps,
            conventions=dataset.conventions,
            phrases=PhraseBook.collect(
                (each.instruction, self.annotations[each.index].objects) for each in self.dataset
            ),
            instruction=dataset[0].instruction,
            identity_width=4 * self.config.encoder.width,
            architecture=values,
            template=self.tokenizer.template(),
            **measure_robot(self.config, dataset, choose_horizon(self.config, self.dataset)),
        )

    @cached_property
    def camera_move(self) -> float:
        return choose_camera_move(self.config, self.training_set, self.annotations)

    @cached_property
    def displacer(self) -> Displacer | None:
        if not (self.config.components.object_interface and self.config.stage2.regularise.displacement):
            return None
        return Displacer.measure(self.spec, self.training_set, self.annotations)

    def load_perception(self) -> None:
        if self.config.components.object_interface:
            self.perception = Perception.load(self.run.artifact(1)).place(self.device, self.dtype)

    def begin(self, policy: ObjDream) -> None:
        slots = None
        if self.perception:
            parents = _PolicyStage.parents(self)
            slots = SlotCache(self.run, self.dataset, self.annotations, self.perception, parents, self.team)
        self.sampler = Sampler(self.run, self.dataset, self.spec, self.instructions, slots, self.team, self.held_out)
        self.can_validate = bool(len(self.sampler.frames[True]))
        self.sampler.displacer = self.displacer
        if self.config.vlm.image_tower != "trained":
            self.cache_view_features(policy)
        width = self.config.encoder.width
        reference = slice(width, self.spec.identity_width - width)
        self.regulariser = Regulariser(
            self.config.stage2.regularise,
            self.spec.architecture["text_config"]["vocab_size"],
            reference,
            len(self.spec.states),
        )
        if is_compiled(self.config):
            compile_parts(policy, *REPEATED)

    def cache_view_features(self, policy: ObjDream) -> None:
        tower = copy.deepcopy(policy.backbone.vision)  # the policy's own keeps its precision, and gets no SAM2
        if isinstance(tower, Sam2Vision):
            tower.load_frozen(self.dtype)
        videos = [episode.fingerprint(camera) for episode in self.dataset for camera in self.cameras]
        key = videos, self.config.encoder.model_dump(), self.origin.weights() if self.origin else None
        self.sampler.cache_features(self.run, self.team, tower.to(self.device, self.dtype).features, key)

    def draw(self, step: int, rng: np.random.Generator, parts: Sequence[np.ndarray], validating: bool) -> list[Any]:
        choice, batches = self.sampler.choose(self.batch_size, rng, validating and self.can_validate), []
        shape = self.batch_size, self.spec.horizon, len(self.spec.actions)
        stage2 = self.config.stage2
        seed = int(draw_seeds(rng)[0])
        flow = Flow.draw(shape, self.schedule.noise_draws, stage2.committed_share, seed, stage2.flow_time_power)
        perturbation = Perturbation.draw(
            self.config.stage2.regularise, self.camera_move, self.batch_size, len(self.cameras), rng
        )
        if not validating:
            choice = self.sampler.with_displacements(choice, rng)
        for rows in parts:
            chosen, drawn = tree_map_only((np.ndarray, Tensor), itemgetter(rows), (choice, perturbation))
            batch = self.sampler.batch(chosen, with_targets=self.number == 2, with_images=validating)
            if not validating:
                batch = self.regulariser(batch, drawn)
            batches.append((batch, Flow(*(each[rows].to(self.device) for each in flow))))
        return batches

    def counts(self, batch: tuple[Batch, Flow]) -> dict[str, Tensor]:
        return batch[0].counts(batch[1])


class JointStage(_PolicyStage):
    number, layers = 2, VLM_LAYERS
    model: ObjDream

    def settle(self, begun: Config | None) -> None:
        super().settle(begun)
        if (rank := self.config.stage2.lora_rank) is None and begun:
            rank = begun.stage2.lora_rank or 0
        elif rank is None:
            rank = LORA_RANK * (self.device.type == "cuda" and not self.fitting(self._footprint(0), self.choices()))
        self.lora_rank, self.config = rank, override(self.config, {"stage2.lora_rank": rank})

    def parents(self) -> dict[str, str]:
        parents = super().parents() | {"cameras": digest(self.cameras)}
        return parents | ({"starting weights": digest(self.origin.weights())} if self.origin else {})

    def difference(self, header: Header, number: int, parents: dict[str, str]) -> str | None:
        if number == 2 and (rank := header.config.stage2.lora_rank or 0) != self.lora_rank:
            return f"stage2.lora_rank={rank}"
        return super().difference(header, number, parents)

    def describe_choices(self) -> list[str]:
        return describe_choices(
            self.spec, choose_augmentations(self.config, self.dataset), self.camera_move, bool(self.displacer)
        )

    def footprint(self) -> Footprint:
        return self._footprint(self.lora_rank)

    def _footprint(self, lora_rank: int) -> Footprint:
        return joint_footprint(self.config, self.spec, self.instructions, self.dataset, self.dtype, lora_rank)

    def advice(self) -> str:
        if not self.fitting(self.footprint(), {}) and self.fitting(self._footprint(LORA_RANK), self.choices()):
            return f"add --set stage2.lora_rank={LORA_RANK}"
        return super().advice()

    def prepare(self) -> None:
        self.load_perception()
        width = self.perception.encoder.identity_width if self.perception else 0
        self.spec = self.spec.model_copy(update={"identity_width": width})
        torch.manual_seed(self.config.seed)
        vlm = initial_vlm(self.config.vlm, self.dtype if self.lora_rank else torch.float32)
        self.model = ObjDream(self.config, self.spec, vlm)
        if self.origin:
            start_from(self.model, self.origin)
        if self.lora_rank:
            add_lora(self.model, self.lora_rank, self.dtype)
        self.begin(self.model)

    def parameter_groups(self) -> list[dict[str, Any]]:
        vlm: list[nn.Parameter] = [] if self.lora_rank else list(self.model.backbone.parameters())
        vlm = [each for each in vlm if each.requires_grad]
        if self.model.dynamics is not None:
            vlm += self.model.dynamics.final_norm.parameters()
        pretrained = set(vlm)
        rest = [each for each in self.model.parameters() if each.requires_grad and each not in pretrained]
        return [
            {"params": vlm, "lr": self.config.stage2.vlm_learning_rate, "pretrained": not self.config.vlm.architecture},
            {"params": rest, "lr": self.schedule.learning_rate},
        ]

    def losses(self, batch: tuple[Batch, Flow], share: float) -> dict[str, Tensor]:
        losses = self.model(*batch, demonstrated=share < self.config.stage2.demonstrated_share)
        return losses | {"action": self.config.stage2.action_weight * losses["action"]}

    def action_error(self, batch: tuple[Batch, Flow]) -> Tensor:
        return self.model.action_error(*batch)

    def picture(self, batch: tuple[Batch, Flow]) -> np.ndarray | None:
        """Over the present view: the predicted masks of now and of the last future step, each beside the true ones."""
        instruction, seen, _, _, targets, _ = batch[0]
        if self.model.dynamics is None or seen.objects is None or targets is None:
            return None
        context, _ = self.model.uncached_context(instruction, seen)
        predictions, columns = self.model.dynamics.predict(self.model.object_states(context), seen.objects.valid), []
        for step, prediction in zip((0, -1), filter(None, predictions), strict=False):
            masks = prediction.mask_logits[:, step].sigmoid()
            columns += [masks * seen.objects.valid[:, : masks.shape[1], None, None], targets.masks[:, step]]
        return mask_sheet(seen.images[:, self.spec.views.index(self.camera)], columns)

    def final_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return merge_lora(weights)

    def info(self) -> dict[str, Any]:
        spec = self.spec.model_copy(update={"limits": calibrate_on(self.sampler)})
        return {"spec": spec.model_dump(mode="json")}

    def finish(self) -> None:
        ensure_observations(self.run, self.training_set)
        write_lerobot_file(self.run.folder)


class ExpertStage(_PolicyStage):
    number = 3
    starts_trained = True
    model: ActionExpert

    def parents(self) -> dict[str, str]:
        policy = {"policy": self.earlier(2).hash}
        return super().parents() | policy

    def footprint(self) -> Footprint:
        return expert_footprint(self.config, self.spec, self.instructions, self.dataset, self.dtype)

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"checkpointing": False}

    def prepare(self) -> None:
        self.load_perception()
        _, self.spec, self.policy = load_stage2(self.run)
        self.model = self.policy.freeze(self.device, self.dtype, expert=False).expert.requires_grad_(True)
        self.begin(self.policy)

    def losses(self, batch: tuple[Batch, Flow], share: float) -> dict[str, Tensor]:
        samples, flow = batch
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # as a rollout computes it
            context, _ = self.policy.uncached_context(samples.instruction, samples.observation)
        return {"action": self.model.loss(context, samples.padded_actions(), samples.in_episode, flow)}

    def action_error(self, batch: tuple[Batch, Flow]) -> Tensor:
        return self.policy.action_error(*batch)
