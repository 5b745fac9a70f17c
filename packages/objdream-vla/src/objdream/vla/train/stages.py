"""Stage 2, which trains the policy over the frozen encoder, and stage 3, which refines the expert alone (Sec. 4)."""

import copy
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from objdream.core.config.schema import Config, Stage3Config
from objdream.core.data.defaults import choose_augmentations, choose_horizon
from objdream.core.data.phrases import PhraseBook
from objdream.core.runtime.compilation import compile_parts, is_compiled
from objdream.core.storage.run import Run
from objdream.core.train.augmentation import draw_seeds
from objdream.core.train.cache import CacheFiles
from objdream.core.train.data import TrainingData
from objdream.core.train.logger import mask_sheet
from objdream.core.train.memory import MemoryFootprint
from objdream.core.train.stage import Stage
from objdream.encoder.perception import Perception
from objdream.vla.model.backbones.pretrained import TokenizedInstruction, Tokenizer, architecture, initial_vlm
from objdream.vla.model.backbones.vision import Sam2Vision
from objdream.vla.model.expert import ActionExpert, FlowNoise
from objdream.vla.model.network import REPEATED, VLM_LAYERS, ObjDream, PolicyBatch
from objdream.vla.spec.interlock_limits import InterlockLimits
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.storage.calibration_samples import ensure_calibration_samples
from objdream.vla.storage.loading import load_stage2
from objdream.vla.storage.saving import write_lerobot_file
from objdream.vla.train.displacement import Displacer
from objdream.vla.train.finetuning import add_lora, merge_lora, start_from
from objdream.vla.train.interlock_calibration import calibrate_on
from objdream.vla.train.memory import expert_footprint, joint_footprint
from objdream.vla.train.regularisation import Perturbation, Regulariser
from objdream.vla.train.robot_statistics import choose_camera_move, describe_choices, measure_robot
from objdream.vla.train.sampler import Sampler, feature_files, view_files
from objdream.vla.train.slot_cache import SlotCache, slot_files

LORA_RANK = 32


class _PolicyStage(Stage):
    perception: Perception | None = None
    schedule: Stage3Config

    def parents(self) -> dict[str, str]:
        encoder = {"encoder": self.run.require(1).hash} if self.config.components.object_interface else {}
        return super().parents() | encoder

    def rehearsal(self, folder: Path) -> Self:
        stage = super().rehearsal(folder)
        # These are measured from all the data, and not from its excerpt.
        stage.spec = self.spec
        stage.camera_move = self.camera_move
        stage.displacer = self.displacer
        stage.choose("stage2.augmentations", choose_augmentations(self.config, self.dataset))
        return stage

    def cache_files(self) -> list[CacheFiles]:
        data = self.data
        files = [view_files(self.run, data.dataset, data.cameras)]
        if self.config.components.object_interface:
            encoder = None if self.decision.follows_training else self.run.weights().get("encoder")
            files.append(slot_files(self.run, data.dataset, data.annotations, encoder))
        if self.config.vlm.image_tower != "trained":
            files.append(feature_files(self.run, data.dataset, data.cameras, data.camera, self.tower_key))
        return files

    @property
    def tower_key(self) -> object:
        """What a frozen image tower's weights follow from, beside the settings."""
        return self.decision.start.parents.get("starting weights") if self.config.vlm.image_tower == "frozen" else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.config.vlm)

    @cached_property
    def instructions(self) -> TokenizedInstruction:
        return self.tokenizer([episode.instruction for episode in self.dataset])

    @cached_property
    def spec(self) -> PolicySpec:
        """Until the encoder is loaded, its identity width is a stand-in."""
        dataset = self.data.training_set
        self.tokenizer.check_fits(values := architecture(self.config.vlm))
        return PolicySpec(
            cameras={camera: dataset[0].image_size(camera) for camera in self.data.cameras},
            external_camera=self.data.camera,
            fps=dataset.fps,
            conventions=dataset.conventions,
            phrases=PhraseBook.collect(
                (each.instruction, self.data.annotations[each.index].objects) for each in self.dataset
            ),
            instruction=dataset[0].instruction,
            identity_width=4 * self.config.encoder.width,
            architecture=values,
            template=self.tokenizer.template(),
            **measure_robot(self.config, dataset, choose_horizon(self.config, self.dataset)),
        )

    @cached_property
    def camera_move(self) -> float:
        return choose_camera_move(self.config, self.data.training_set, self.data.annotations)

    @cached_property
    def displacer(self) -> Displacer | None:
        if not (self.config.components.object_interface and self.config.stage2.regularise.displacement):
            return None
        return Displacer.measure(self.spec, self.data.training_set, self.data.annotations)

    def load_perception(self) -> None:
        if self.config.components.object_interface:
            perception = Perception(self.config.encoder) if self.is_rehearsal else Perception.load(self.run.artifact(1))
            self.perception = perception.requires_grad_(False).eval().place(self.device, self.dtype)

    def new_policy(self, dtype: torch.dtype = torch.float32) -> ObjDream:
        """Returns a policy in which only the pretrained weights are not random."""
        width = self.perception.encoder.identity_width if self.perception else 0
        self.spec = self.spec.model_copy(update={"identity_width": width})
        torch.manual_seed(self.config.seed)
        return ObjDream(self.config, self.spec, initial_vlm(self.config.vlm, dtype))

    def begin(self, policy: ObjDream) -> None:
        data = self.data
        slots = None
        if self.perception:
            encoder = self.run.weights().get("encoder")
            slots = SlotCache(self.run, data.dataset, data.annotations, self.perception, encoder, self.distributed)
        names = set(self.decision.start.new_episodes)
        new = {entry.index for name, entry in data.record.episodes.items() if name in names}
        held_out = data.record.held_out
        self.sampler = Sampler(
            self.run, data.dataset, self.spec, self.instructions, slots, self.distributed, held_out, new
        )
        self.filled_caches = self.sampler.caches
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
        self.sampler.cache_features(
            self.run, self.distributed, tower.to(self.device, self.dtype).features, self.tower_key
        )

    def draw(self, step: int, rng: np.random.Generator, parts: Sequence[np.ndarray], validating: bool) -> list[Any]:
        choice, batches = self.sampler.choose(self.batch_size, rng, validating and self.can_validate), []
        shape = self.batch_size, self.spec.horizon, len(self.spec.actions)
        stage2 = self.config.stage2
        seed = int(draw_seeds(rng)[0])
        flow = FlowNoise.draw(shape, self.schedule.noise_draws, stage2.committed_share, seed, stage2.flow_time_power)
        perturbation = Perturbation.draw(
            self.config.stage2.regularise, self.camera_move, self.batch_size, len(self.data.cameras), rng
        )
        if not validating:
            choice = self.sampler.with_displacements(choice, rng)
        for rows in parts:
            chosen, drawn = tree_map_only((np.ndarray, Tensor), itemgetter(rows), (choice, perturbation))
            batch = self.sampler.batch(chosen, with_targets=self.number == 2, with_images=validating)
            if not validating:
                batch = self.regulariser(batch, drawn)
            batches.append((batch, FlowNoise(*(each[rows].to(self.device) for each in flow))))
        return batches

    def counts(self, batch: tuple[PolicyBatch, FlowNoise]) -> dict[str, Tensor]:
        return batch[0].counts(batch[1])


class JointStage(_PolicyStage):
    number, layers = 2, VLM_LAYERS
    model: ObjDream

    def settle(self, begun: Config | None) -> None:
        super().settle(begun)
        if begun and not self.config.policy.horizon and begun.policy.horizon_s == self.config.policy.horizon_s:
            self.choose("policy.horizon", begun.policy.horizon)  # more episodes must not change the weights' shape
        self.choose("policy.horizon", choose_horizon(self.config, self.dataset))
        frames = sum(map(len, self.dataset))
        self.settle_stride(begun, frames * choose_augmentations(self.config, self.dataset))
        if (rank := self.config.stage2.lora_rank) is None and begun and self.decision.action == "resume":
            rank = begun.stage2.lora_rank or 0
        elif rank is None:
            rank = LORA_RANK * (self.device.type == "cuda" and not self.fitting(self._footprint(0), self.choices()))
        self.lora_rank = rank
        self.choose("stage2.lora_rank", rank)

    def describe_choices(self) -> list[str]:
        augmentations = choose_augmentations(self.config, self.dataset)
        return describe_choices(self.spec, augmentations, self.camera_move, bool(self.displacer))

    def footprint(self) -> MemoryFootprint:
        return self._footprint(self.lora_rank)

    def _footprint(self, lora_rank: int) -> MemoryFootprint:
        return joint_footprint(self.config, self.spec, self.instructions, self.dataset, self.dtype, lora_rank)

    def advice(self) -> str:
        if not self.fitting(self.footprint(), {}) and self.fitting(self._footprint(LORA_RANK), self.choices()):
            return f"add --set stage2.lora_rank={LORA_RANK}"
        return super().advice()

    def prepare(self) -> None:
        self.load_perception()
        self.model = self.new_policy(self.dtype if self.lora_rank else torch.float32)
        if self.origin:
            start_from(self.model, self.origin)
        if self.lora_rank:
            add_lora(self.model, self.lora_rank, self.dtype)
        self.begin(self.model)
        if self.schedule.hours and not self.is_rehearsal:
            self.info()  # calibrating takes time, which the steps must leave for it

    @cached_property
    def limits(self) -> InterlockLimits:
        return calibrate_on(self.sampler)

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

    def losses(self, batch: tuple[PolicyBatch, FlowNoise], share: float) -> dict[str, Tensor]:
        losses = self.model(*batch, demonstrated=share < self.config.stage2.demonstrated_share)
        return losses | {"action": self.config.stage2.action_weight * losses["action"]}

    def action_error(self, batch: tuple[PolicyBatch, FlowNoise]) -> Tensor:
        return self.model.action_error(*batch)

    def picture(self, batch: tuple[PolicyBatch, FlowNoise]) -> np.ndarray | None:
        """Over the present view: the predicted masks of now and of the last future step, each beside the true ones."""
        instruction, seen, _, _, targets, _ = batch[0]
        if self.model.dynamics is None or seen.objects is None or targets is None:
            return None
        context, _ = self.model.uncached_context(instruction, seen)
        predictions, columns = self.model.dynamics.predict(self.model.object_states(context), seen.objects.valid), []
        for step, prediction in zip((0, -1), filter(None, predictions), strict=False):
            masks = prediction.mask_logits[:, step].sigmoid()
            columns += [masks * seen.objects.valid[:, : masks.shape[1], None, None], targets.masks[:, step]]
        return mask_sheet(seen.images[:, self.spec.views.index(self.data.camera)], columns)

    def final_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return merge_lora(weights)

    def info(self) -> dict[str, Any]:
        spec = self.spec.model_copy(update={"limits": self.limits})
        return {"spec": spec.model_dump(mode="json")}

    @classmethod
    def finish(cls, run: Run, data: TrainingData) -> None:
        ensure_calibration_samples(run, data.training_set)
        write_lerobot_file(run.results)


class ExpertStage(_PolicyStage):
    number = 3
    starts_trained = True
    model: ActionExpert

    def settle(self, begun: Config | None) -> None:
        super().settle(begun)
        if not self.decision.follows_training:
            self.follow_stage2()

    def follow_stage2(self) -> None:
        """Takes stage 2's choices, so that the two have the same samples and share their caches."""
        self.stage2 = self.run.require(2)
        self.choose("stage2", self.stage2.config.stage2.model_dump())
        self.choose("policy.horizon", self.stage2.config.policy.horizon)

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

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"checkpointing": False}

    def prepare(self) -> None:
        self.load_perception()
        if self.is_rehearsal:
            self.policy = self.new_policy()
        else:
            self.follow_stage2()
            _, self.spec, self.policy = load_stage2(self.run)
        self.model = self.policy.freeze(self.device, self.dtype, expert=False).expert.requires_grad_(True)
        self.begin(self.policy)

    def losses(self, batch: tuple[PolicyBatch, FlowNoise], share: float) -> dict[str, Tensor]:
        samples, flow = batch
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # as a rollout computes it
            context, _ = self.policy.uncached_context(samples.instruction, samples.observation)
        return {"action": self.model.loss(context, samples.padded_actions(), samples.action_mask, flow)}

    def action_error(self, batch: tuple[PolicyBatch, FlowNoise]) -> Tensor:
        return self.policy.action_error(*batch)
