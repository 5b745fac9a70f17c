"""Turning an instruction and its object phrases into model inputs."""

import threading
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from objdream.core.config.schema import Config
from objdream.encoder.model import Queries
from objdream.encoder.perception import Perception
from objdream.vla.inference.rewording import RewordingMatcher
from objdream.vla.inference.steps import ModelSteps
from objdream.vla.inference.vocabulary import Vocabulary
from objdream.vla.model.backbones.pretrained import TokenizedInstruction, Tokenizer
from objdream.vla.model.backbones.routed import Prefix
from objdream.vla.spec.policy_spec import PolicySpec

# One prefilled instruction takes 21 MB at the paper's size. Rollouts keep no reference to theirs, so the size of the
# cache bounds the memory for all of them.
CACHED_INSTRUCTIONS = 64


class InstructionEncoder:
    """The encoder of a policy's text inputs. It caches its results, because they stay the same during an episode."""

    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        steps: ModelSteps,
        perception: Perception | None,
        device: torch.device,
        model_lock: threading.Lock,
    ) -> None:
        self.config = config
        self.spec = spec
        self.steps = steps
        self.perception = perception
        self.device = device
        self.model_lock = model_lock
        self.tokenizer = Tokenizer(config.vlm)
        self.vocabulary = Vocabulary(spec.phrases)
        self._match_rewording = RewordingMatcher(self.vocabulary)
        self.prefill = lru_cache(CACHED_INSTRUCTIONS)(self._prefill)
        self.embed_phrases = lru_cache(CACHED_INSTRUCTIONS)(self._embed_phrases)
        self.explain_unknown = lru_cache(CACHED_INSTRUCTIONS)(self.vocabulary.explain_unknown)

    def known_phrases(self, instruction: str, has_first_frame: bool = True) -> list[str] | None:
        """Returns an instruction's object phrases in slot order, or None if they take the parser.

        Phrases with a "left" or "right" that came from the scene take the parser, if it will get the first frame.
        """
        book = self.spec.phrases
        trained = book.most_common_phrases(instruction)
        if trained is None:
            return self._match_rewording(instruction)
        return book.unambiguous_phrases(instruction) if has_first_frame else trained

    @torch.inference_mode()
    def _prefill(self, instruction: str) -> TokenizedInstruction | Prefix:
        """Tokenises the instruction and runs the VLM over it, so that later calls can reuse the keys and values.

        If a back end runs the VLM, only the tokens are returned.
        """
        with self.model_lock:
            # Padding to the limit gives every instruction the same shape, so nothing is compiled again.
            tokens = self.tokenizer([instruction], self.config.vlm.instruction_tokens)
            prefix = self.steps.prefill(TokenizedInstruction(*(part.to(self.device) for part in tokens)))
            return tree_map_only(Tensor, torch.clone, prefix)

    @torch.inference_mode()
    def _embed_phrases(self, phrases: tuple[str, ...]) -> Queries | None:
        """Returns the object encoder's queries for the phrases and the grippers, or None without an encoder."""
        if self.perception is None:
            return None
        with self.model_lock:
            names = [self.vocabulary.trained_name(phrase) for phrase in phrases]
            queries = self.perception.embedder.queries([self.spec.phrases.with_grippers(names)])
        return Queries(*(part.to(self.device) for part in queries))
