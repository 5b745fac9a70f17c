"""Open-loop action error, beside that of holding still and of the policy with one of its inputs shuffled."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from objdream.core.data.motion import Motion
from objdream.vla.model import Batch
from objdream.vla.policy import Policy
from objdream.vla.replay.episodes import Origins

IGNORED = 1.1  # an input is ignored if shuffling it raises the error by less than this


def action_errors(
    policy: Policy, origins: Origins, retold: Origins | None, advance: Callable[[int], None]
) -> tuple[dict[str, float], Tensor | None]:
    """Mean absolute errors, where 2 is an action's usual range, and each origin's object tokens [origins, N, D].

    `retold` has the same frames under other instructions.
    """
    spec, sampler, model, rng = policy.spec, origins.sampler, policy.model, np.random.default_rng(0)
    donors, errors, hidden = rng.permutation(len(origins)), defaultdict(list), []
    is_delta = np.array((spec.motion or Motion.measure(origins.dataset)).kinds) == "delta"
    for rows in origins.parts():
        own, other, frames = origins.batch(rows), origins.batch(donors[rows]).observation, origins.frames[rows]
        seen, state = own.observation, sampler.states[frames]
        objects = seen.objects._replace(state=other.objects.state) if seen.objects and other.objects else None
        variants: dict[str, Batch] = {
            "policy": own,
            "shuffled_images": own._replace(observation=seen._replace(images=other.images, objects=objects)),
            "shuffled_state": own._replace(observation=seen._replace(state=other.state)),
        } | ({"shuffled_instruction": retold.batch(rows)} if retold else {})
        noise = torch.from_numpy(rng.standard_normal(own.actions.shape, np.float32)).to(policy.device)
        chunks = {}
        for name, batch in variants.items():
            context, _ = model.uncached_context(batch.instruction, batch.observation)
            actions = model.expert(*context, noise, torch.zeros_like(noise), torch.zeros_like(own.in_episode))
            chunks[name] = spec.restore_actions(actions.cpu().numpy(), state)
            hidden += [model.object_states(context).float()] if name == "policy" and seen.objects else []
        last = sampler.actions[np.maximum(frames - 1, origins.firsts[rows])]
        chunks["holding_still"] = np.where(is_delta, 0, last)[:, None]
        ahead, in_episode = sampler.ahead(frames, spec.horizon)
        shown, varied = spec.actions.normalise(sampler.actions[ahead]), np.array(spec.actions.radius) > 0
        for name, chunk in chunks.items():
            errors[name].append(np.abs(spec.actions.normalise(chunk) - shown)[in_episode.cpu().numpy()][:, varied])
        advance(len(rows))
    return {name: float(np.concatenate(each).mean()) for name, each in errors.items()}, torch.cat(
        hidden
    ) if hidden else None


def doubts(errors: dict[str, float]) -> list[str]:
    found = []
    if errors["shuffled_images"] < IGNORED * errors["policy"]:
        found.append("the policy ignores its cameras: it does nearly as well with another moment's pictures")
    if errors["holding_still"] <= errors["policy"]:
        found.append("the policy predicts these actions no better than holding still would")
    return found
