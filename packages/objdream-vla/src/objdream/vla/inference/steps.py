"""The model computations of a policy call, as functions that can be replaced one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from objdream.encoder.perception import Perception
from objdream.vla.model.backbones.pretrained import TokenizedInstruction
from objdream.vla.model.backbones.routed import Context, Prefix
from objdream.vla.model.network import ObjDream


class ModelSteps:
    """A table of the functions that `InferenceRunner` calls to run the model.

    The functions start as the PyTorch model's. An ONNX or TensorRT back end, or a CUDA graph, can replace some.
    """

    def __init__(self, model: ObjDream, perception: Perception | None) -> None:
        self.prefill: Callable[[TokenizedInstruction], TokenizedInstruction | Prefix] = model.backbone.prefill
        self.encode_objects: Callable[..., Sequence[Tensor]] | None = perception.step if perception else None
        self.compute_identity_keys: Callable[[Tensor, Tensor], Tensor | None] = model.identity_keys
        self.encode_images: Callable[[Tensor], Any] = model.backbone.encode_images
        self.run_vlm: Callable[..., tuple[Context, Tensor | None]] = model.context
        self.sample_actions: Callable[..., Tensor] = model.expert
        self.predict_done: Callable[[Context], Tensor | None] = model.done_logit
        self.exported: set[str] = set()
        """The names of the exported graphs, such as `backbone`, that a back end runs in place of PyTorch."""
