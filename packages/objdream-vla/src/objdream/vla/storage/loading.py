"""Reads a trained policy's network from a run folder."""

from accelerate import init_empty_weights

from objdream.core.config.overrides import validate
from objdream.core.errors import ErrorCode
from objdream.core.models.pretrained import load_weights
from objdream.core.storage.artifacts import Header, read_tensors
from objdream.core.storage.run import Run
from objdream.vla.model.backbones.pretrained import new_vlm
from objdream.vla.model.network import ObjDream
from objdream.vla.spec.policy_spec import PolicySpec


def read_spec(header: Header) -> PolicySpec:
    """Returns the `PolicySpec` that is stored in the header of a policy's weights file."""
    return validate(PolicySpec, header.info.get("spec"), "the policy's description", ErrorCode.DAMAGED_FILE)


def load_stage2(run: Run) -> tuple[Header, PolicySpec, ObjDream]:
    """Loads the network as stage 2 left it, with the header and the spec of its weights file."""
    header = run.require(2)
    spec = read_spec(header)
    with init_empty_weights(include_buffers=False):
        model = ObjDream(header.config, spec, new_vlm(spec.architecture))
    load_weights(model, read_tensors(run.artifact(2), "pt"), run.artifact(2), assign=True)
    return header, spec, model


def load_trained(run: Run) -> tuple[Header, PolicySpec, ObjDream]:
    """Loads the network from stage 2, and replaces its action expert by stage 3's if that stage has been trained."""
    header, spec, model = load_stage2(run)
    if run.artifact(3).exists():
        run.require(3)
        load_weights(model.expert, read_tensors(run.artifact(3), "pt"), run.artifact(3), assign=True)
    return header, spec, model
