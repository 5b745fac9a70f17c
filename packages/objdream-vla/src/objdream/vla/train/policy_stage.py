"""What stages 2 and 3 have in common: the policy's description, the frozen encoder, the caches and the batches."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from objdream.core.config.schema import Stage3Config
from objdream.core.data.defaults import choose_augmentations, choose_horizon
from objdream.core.data.phrases import PhraseBook
from objdream.core.runtime.compilation import compile_submodules, is_compiled
from objdream.core.train.augmentation import draw_seeds
from objdream.core.train.cache import CacheFiles
from objdream.core.train.stage import Stage
from objdream.encoder.perception import Perception
from objdream.vla.model.backbones.pretrained import TokenizedInstruction, Tokenizer, architecture, initial_vlm
from objdream.vla.model.backbones.vision import Sam2Vision
from objdream.vla.model.expert import FlowNoise
from objdream.vla.model.network import COMPILED_MODULES, ObjDream, PolicyBatch
from objdream.vla.spec.policy_spec import PolicySpec
from objdream.vla.train.displacement import Displacer
from objdream.vla.train.regularisation import Perturbation, Regulariser
from objdream.vla.train.robot_statistics import choose_camera_move, measure_robot
from objdream.vla.train.sampler import Sampler, feature_files, view_files
from objdream.vla.train.slot_cache import SlotCache, slot_files


class PolicyStage(Stage):
    """The base class of the two stages that train the policy over the frozen object encoder.

    This class measures the spec, fills the caches and draws the batches. A subclass supplies the losses, and a
    `prepare` that calls `load_perception`, builds the model and then calls `prepare_batches`.
    """

    perception: Perception | None = None
    settings: Stage3Config

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.config.vlm)

    @cached_property
    def instructions(self) -> TokenizedInstruction:
        """The tokens of every episode's instruction."""
        return self.tokenizer([episode.instruction for episode in self.dataset])

    @cached_property
    def spec(self) -> PolicySpec:
        """The policy's description, measured on the training set. `new_policy` corrects its identity width."""
        data = self.data
        training_set = data.training_set
        vlm_architecture = architecture(self.config.vlm)
        self.tokenizer.check_fits(vlm_architecture)
        phrases = [(episode.instruction, data.annotations[episode.index].objects) for episode in self.dataset]
        return PolicySpec(
            cameras={camera: training_set[0].image_size(camera) for camera in data.cameras},
            external_camera=data.camera,
            fps=training_set.fps,
            conventions=training_set.conventions,
            phrases=PhraseBook.collect(phrases),
            instruction=training_set[0].instruction,
            identity_width=4 * self.config.encoder.width,
            architecture=vlm_architecture,
            template=self.tokenizer.template(),
            **measure_robot(self.config, training_set, choose_horizon(self.config, self.dataset)),
        )

    @cached_property
    def camera_move(self) -> float:
        return choose_camera_move(self.config, self.data.training_set, self.data.annotations)

    @cached_property
    def displacer(self) -> Displacer | None:
        if not (self.config.components.object_interface and self.config.stage2.regularise.displacement):
            return None
        return Displacer.measure(self.spec, self.data.training_set, self.data.annotations)

    @property
    def tower_key(self) -> object:
        """The hash of the starting weights, if a frozen image tower came from another run, and otherwise None."""
        return self.decision.start.parents.get("starting weights") if self.config.vlm.image_tower == "frozen" else None

    def for_rehearsal(self, folder: Path) -> Self:
        stage = super().for_rehearsal(folder)
        # These must be measured on all the data, and not on the excerpt.
        stage.spec = self.spec
        stage.camera_move = self.camera_move
        stage.displacer = self.displacer
        stage.set("stage2.augmentations", choose_augmentations(self.config, self.dataset))
        return stage

    def cache_files(self) -> list[CacheFiles]:
        data = self.data
        files = [view_files(self.run, data.dataset, data.cameras)]
        if self.config.components.object_interface:
            encoder_hash = None if self.decision.follows_training else self.run.weights().get("encoder")
            files.append(slot_files(self.run, data.dataset, data.annotations, encoder_hash))
        if self.config.vlm.image_tower != "trained":
            files.append(feature_files(self.run, data.dataset, data.cameras, data.camera, self.tower_key))
        return files

    def load_perception(self) -> None:
        """Loads stage 1's encoder, frozen, unless the policy has no object interface."""
        if self.config.components.object_interface:
            perception = Perception(self.config.encoder) if self.is_rehearsal else Perception.load(self.run.artifact(1))
            self.perception = perception.requires_grad_(False).eval().place(self.device, self.dtype)

    def new_policy(self, dtype: torch.dtype = torch.float32) -> ObjDream:
        """Returns an untrained policy, and sets the identity width in `self.spec`.

        The VLM is pretrained unless `vlm.architecture` is set. The other weights are random, from the run's seed.
        """
        width = self.perception.encoder.identity_width if self.perception else 0
        self.spec = self.spec.model_copy(update={"identity_width": width})
        torch.manual_seed(self.config.seed)
        return ObjDream(self.config, self.spec, initial_vlm(self.config.vlm, dtype))

    def prepare_batches(self, policy: ObjDream) -> None:
        """Fills the caches, sets up the sampler and the regulariser, and compiles the policy if the settings say so."""
        data = self.data
        slots = None
        if self.perception:
            encoder_hash = self.run.weights().get("encoder")
            slots = SlotCache(self.run, data.dataset, data.annotations, self.perception, encoder_hash, self.distributed)
        new_names = set(self.decision.start.new_episodes)
        new = {entry.index for name, entry in data.record.episodes.items() if name in new_names}
        self.sampler = Sampler(
            self.run, data.dataset, self.spec, self.instructions, slots, self.distributed, data.record.held_out, new
        )
        self.filled_caches = self.sampler.caches
        self.can_validate = bool(len(self.sampler.frames[True]))
        self.sampler.displacer = self.displacer
        if self.config.vlm.image_tower != "trained":
            self._cache_view_features(policy)
        width = self.config.encoder.width
        self.regulariser = Regulariser(
            self.config.stage2.regularise,
            self.spec.architecture["text_config"]["vocab_size"],
            slice(width, self.spec.identity_width - width),
            len(self.spec.states),
        )
        if is_compiled(self.config):
            compile_submodules(policy, *COMPILED_MODULES)

    def _cache_view_features(self, policy: ObjDream) -> None:
        # A copy is used, so that the policy's tower keeps its precision and does not get SAM2's weights.
        tower = copy.deepcopy(policy.backbone.vision)
        if isinstance(tower, Sam2Vision):
            tower.load_frozen(self.dtype)
        tower = tower.to(self.device, self.dtype)
        self.sampler.cache_features(self.run, self.distributed, tower.features, self.tower_key)

    def sample(self, step: int, rng: np.random.Generator, rows: Sequence[np.ndarray], validating: bool) -> list[Any]:
        size = self.schedule.batch_size
        stage2 = self.config.stage2
        indices = self.sampler.choose(size, rng, validating and self.can_validate)
        shape = size, self.spec.horizon, len(self.spec.actions)
        seed = int(draw_seeds(rng)[0])
        flow = FlowNoise.draw(shape, self.settings.noise_draws, stage2.committed_share, seed, stage2.flow_time_power)
        perturbation = Perturbation.draw(stage2.regularise, self.camera_move, size, len(self.data.cameras), rng)
        if not validating:
            indices = self.sampler.with_displacements(indices, rng)
        micro_batches = []
        for selected in rows:
            select = partial(tree_map_only, (np.ndarray, Tensor), itemgetter(selected))
            batch = self.sampler.batch(select(indices), with_targets=self.number == 2, with_images=validating)
            if not validating:
                batch = self.regulariser(batch, select(perturbation))
            micro_batches.append((batch, FlowNoise(*(tensor[selected].to(self.device) for tensor in flow))))
        return micro_batches

    def counts(self, batch: tuple[PolicyBatch, FlowNoise]) -> dict[str, Tensor]:
        samples, flow = batch
        return samples.counts(flow)

    def parents(self) -> dict[str, str]:
        encoder = {"encoder": self.run.require(1).hash} if self.config.components.object_interface else {}
        return super().parents() | encoder
