"""What the server does with a request. A session is one connection's episodes, which no other can reach."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, StrictInt, StrictStr

from objdream.core.config.overrides import validate
from objdream.core.data.phrases import MAX_PHRASE_CHARS
from objdream.core.errors import ObjDreamError
from objdream.core.utils.progress import say
from objdream.deploy.serve.adapters import RequestAdapter, field
from objdream.vla import Policy, Rollout
from objdream.vla.inference.inputs import validate_images
from objdream.vla.inference.interlocks.monitor import InterlockMonitor

MAX_PROMPT_CHARS = 2000
MAX_EPISODES = 64  # that one connection interleaves. The one that has waited longest is forgotten
REMEMBERED_PARSES = 1024


class _Fields(BaseModel):
    """A request's own words. Clients send other keys too, which are ignored."""

    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARS)] | None = None
    episode_id: Annotated[StrictStr, Field(max_length=MAX_PHRASE_CHARS)] | StrictInt | None = None
    phrases: Annotated[list[str], Field(max_length=64)] | None = None
    seed: Annotated[StrictInt, Field(ge=0)] | None = None
    explain: bool | None = None
    detail: bool | Literal["masks"] | None = None
    as_recorded: bool | None = None
    interlocks: bool | None = None


class Service:
    """What all sessions share. The policy has one thread, and the parser another, to hold up no other robot."""

    def __init__(self, policy: Policy, prompt: str | None = None) -> None:
        self.policy = policy
        known = list(policy.spec.phrases.entries)
        self.default_prompt = prompt or (policy.spec.instruction or known[0] if len(known) == 1 else None)
        self.dialects = RequestAdapter(policy.spec)
        self.inference, self.parsing = ThreadPoolExecutor(1, "inference"), ThreadPoolExecutor(1, "parsing")
        self.parsed: OrderedDict[str, list[str] | str] = OrderedDict()

    async def phrases(self, prompt: str, first_frame: np.ndarray | None) -> list[str] | None:
        """With no episode there is no first frame, and a prompt is parsed from its words alone, once."""
        book = self.policy.spec.phrases
        known = book.commonest(prompt) if first_frame is None else book.settled(prompt)
        if known is not None or self.policy.perception is None:
            return known
        loop = asyncio.get_running_loop()
        if first_frame is not None or (found := self.parsed.get(prompt)) is None:
            await loop.run_in_executor(self.inference, self.policy.text, prompt)  # refuses a blank or long one at once
            found = await loop.run_in_executor(self.parsing, self._parse, prompt, first_frame)
        if isinstance(found, str):
            raise ObjDreamError(found)
        return found

    def _parse(self, prompt: str, frame: np.ndarray | None) -> list[str] | str:
        """The phrases, or why there are none, which is remembered as well. A failure to load the parser is not."""
        if frame is None and prompt in self.parsed:  # by a request that was ahead of this one
            return self.parsed[prompt]
        parser = self.policy.parser
        try:
            found: list[str] | str = parser(prompt, frame)
        except ObjDreamError as error:
            found = str(error)
        if frame is None:
            self.parsed[prompt] = found
            if len(self.parsed) > REMEMBERED_PARSES:
                self.parsed.popitem(last=False)
        return found


class Session:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.said = set[str]()
        # Requests without an episode id are answered one by one, and watched together while their task stays the same.
        self.watched: tuple[object, InterlockMonitor] | None = None
        self.episodes: OrderedDict[str | int | None, tuple[object, Rollout]] = OrderedDict()

    async def reply(self, request: Any) -> dict[str, Any]:
        service, spec = self.service, self.service.policy.spec
        if not isinstance(request, Mapping):
            raise ObjDreamError("a request must be a map, with images, state and prompt")
        fields = validate(_Fields, {name: field(request, name) for name in _Fields.model_fields}, "the request")
        if not (prompt := fields.prompt or service.default_prompt):
            raise ObjDreamError("prompt is missing: send one, or serve with --prompt")
        observation = service.dialects.read(request, bool(fields.as_recorded))
        images = validate_images(spec, observation.images)
        committed = service.dialects.committed(field(request, "committed"), observation)
        noise = field(request, "noise")

        task, rollout, phrases = (prompt, fields.phrases, fields.interlocks is not False), None, fields.phrases
        if fields.episode_id in self.episodes and self.episodes[fields.episode_id][0] == task:
            rollout = self.episodes[fields.episode_id][1]
        elif phrases is None:
            phrases = await service.phrases(prompt, None if fields.episode_id is None else images[spec.external_camera])
        # A request that fixes its noise is a question to be answered alike each time, and no robot's.
        is_watched = fields.episode_id is None and fields.seed is None and noise is None

        def act() -> tuple[Rollout, dict[str, Any]]:
            started = time.perf_counter()
            own = rollout or service.policy.start(prompt, phrases, fields.seed, fields.interlocks is not False)
            if is_watched:
                own.monitor = self.watched[1] if self.watched and self.watched[0] == task else own.monitor
                own.monitor.spans_episodes = True
            own.detail = fields.detail or False
            own.sent = service.dialects.committed(field(request, "sent"), observation)
            actions = own.act(images, observation.state, committed, noise)
            reply: dict[str, Any] = {"actions": service.dialects.actions(actions, observation), "done": own.done}
            reply |= {"interlock": own.interlock._asdict()} if own.interlock else {}
            reply |= {"objects": [each._asdict() for each in own.objects]} if fields.explain else {}
            reply |= {"details": own.details} if fields.detail else {}
            return own, reply | {"policy_timing": {"infer_ms": 1000 * (time.perf_counter() - started)}}

        rollout, reply = await asyncio.get_running_loop().run_in_executor(service.inference, act)
        if fields.episode_id is not None:
            self.episodes[fields.episode_id] = task, rollout
            self.episodes.move_to_end(fields.episode_id)
            if len(self.episodes) > MAX_EPISODES:
                self.episodes.popitem(last=False)
        elif is_watched:
            self.watched = task, rollout.monitor
        if rollout.interlock and rollout.interlock.reason not in self.said:  # stock clients show nothing
            say(f"A robot is held still: {rollout.interlock.message}.")
            self.said.add(rollout.interlock.reason)
        return reply
