"""Answers requests. All connections share one `Service`, and each connection has a `Session` for its episodes."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, StrictInt, StrictStr

from objdream.core.config.overrides import validate
from objdream.core.data.phrases import MAX_PHRASE_CHARS
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.utils.progress import say
from objdream.deploy.serve.adapters import RequestAdapter
from objdream.deploy.serve.protocols import Request, RobotProtocol, read_field
from objdream.vla import Policy, Rollout
from objdream.vla.inference.inputs import validate_images
from objdream.vla.inference.interlocks.monitor import InterlockMonitor

MAX_PROMPT_CHARS = 2000
MAX_EPISODES = 64  # Per connection. Beyond this, the episode that has been idle for longest is forgotten.
PARSE_CACHE_SIZE = 1024


class _RequestOptions(BaseModel):
    """The entries of a request other than its observation. Keys that are not listed here are ignored."""

    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARS)] | None = None
    episode_id: Annotated[StrictStr, Field(max_length=MAX_PHRASE_CHARS)] | StrictInt | None = None
    phrases: Annotated[list[str], Field(max_length=64)] | None = None
    seed: Annotated[StrictInt, Field(ge=0)] | None = None
    explain: bool | None = None
    detail: bool | Literal["masks"] | None = None
    as_recorded: bool | None = None
    interlocks: bool | None = None


class _Task(NamedTuple):
    """What a client asks the policy to do. A new episode starts when any of these fields changes."""

    prompt: str
    phrases: list[str] | None
    interlocks: bool


class _ParseFailure(NamedTuple):
    """The parser's refusal of a prompt. Unlike an exception, it holds no traceback, so it is cheap to cache."""

    message: str
    code: ErrorCode


class Service:
    """The policy and the other resources that all connections share.

    The policy runs on one thread and the parser on another, so parsing one robot's prompt does not delay other robots.
    """

    def __init__(self, policy: Policy, prompt: str | None = None) -> None:
        """Takes the policy to serve, and the `prompt` to use for requests that have none."""
        self.policy = policy
        self.default_prompt = prompt or _only_training_instruction(policy)
        self.adapter = RequestAdapter(policy.spec)
        self.inference = ThreadPoolExecutor(1, "inference")
        self._parsing = ThreadPoolExecutor(1, "parsing")
        self._parse_cache: OrderedDict[str, list[str] | _ParseFailure] = OrderedDict()

    async def find_phrases(self, prompt: str, first_frame: np.ndarray | None) -> list[str] | None:
        """Returns the object phrases of a prompt, from the training phrases if they apply, or else from the parser.

        A request without an episode id has no `first_frame`. Its prompt takes the phrases that it most often had in
        training. A prompt about other objects is parsed from the words alone, and the result is cached. With a frame,
        the parser also runs if the training phrases had a "left" or "right" that came from the scene. A policy without
        an object encoder never runs the parser, and the result can then be None.
        """
        known = self.policy.instructions.known_phrases(prompt, first_frame is not None)
        if known is not None or self.policy.perception is None:
            return known
        result = self._parse_cache.get(prompt) if first_frame is None else None
        if result is None:
            loop = asyncio.get_running_loop()
            # This refuses a blank or overlong prompt before the slow parser starts.
            await loop.run_in_executor(self.inference, self.policy.prepare_instruction, prompt)
            result = await loop.run_in_executor(self._parsing, self._parse, prompt, first_frame)
        if isinstance(result, _ParseFailure):
            raise ObjDreamError(result.message, result.code)
        return result

    def _parse(self, prompt: str, frame: np.ndarray | None) -> list[str] | _ParseFailure:
        """Runs the parser. Without a frame, the result is cached, even if the parser refuses the prompt."""
        if frame is None and prompt in self._parse_cache:  # An earlier request in the queue has parsed it.
            return self._parse_cache[prompt]
        parser = self.policy.parser  # This is outside the `try`, so that a failure to load is not cached.
        result: list[str] | _ParseFailure
        try:
            result = parser(prompt, frame)
        except ObjDreamError as error:
            result = _ParseFailure(str(error), error.code)
        if frame is None:
            self._parse_cache[prompt] = result
            if len(self._parse_cache) > PARSE_CACHE_SIZE:
                self._parse_cache.popitem(last=False)
        return result


class Session:
    """The episodes of one connection. No other connection can reach them."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._episodes: OrderedDict[str | int | None, tuple[_Task, Rollout]] = OrderedDict()
        # A request without an episode id is an episode of one frame. Such requests share an interlock monitor while
        # their task stays the same, so that a fault such as a frozen camera is still noticed.
        self._shared_monitor: tuple[_Task, InterlockMonitor] | None = None
        self._logged_reasons = set[str]()

    async def reply(self, request: Any) -> dict[str, Any]:
        """Runs the policy on one request, and returns the reply. A request that is refused changes no episode."""
        service = self.service
        policy = service.policy
        if not isinstance(request, Mapping):
            raise ObjDreamError("a request must be a map, with images, state and prompt", ErrorCode.INVALID_REQUEST)
        protocol = service.adapter.find_protocol(request)
        options = _read_options(protocol, request)
        prompt = options.prompt or service.default_prompt
        if not prompt:
            raise ObjDreamError(
                "prompt is missing: add it to the request, or start the server with --prompt TEXT",
                ErrorCode.INVALID_REQUEST,
            )
        observation = service.adapter.read(protocol, request, bool(options.as_recorded))
        images = validate_images(policy.spec, observation.images)
        noise = read_field(request, "noise")

        task = _Task(prompt, options.phrases, options.interlocks is not False)
        ongoing = self._find_rollout(options.episode_id, task)
        phrases = options.phrases
        if ongoing is None and phrases is None:
            first_frame = None if options.episode_id is None else images[policy.spec.external_camera]
            phrases = await service.find_phrases(prompt, first_frame)
        # A request that fixes its noise expects the same reply every time, so earlier requests must not affect it.
        shares_monitor = options.episode_id is None and options.seed is None and noise is None

        def infer() -> tuple[Rollout, dict[str, Any]]:
            started = time.perf_counter()
            rollout = ongoing or policy.start(prompt, phrases, options.seed, task.interlocks)
            if shares_monitor:
                self._attach_shared_monitor(rollout, task)
            rollout.detail = options.detail or False
            rollout.sent = observation.sent
            actions = rollout.act(images, observation.state, observation.committed, noise)
            reply = protocol.write_actions(actions, request) | _rollout_status(rollout, options)
            reply["policy_timing"] = {"infer_ms": 1000 * (time.perf_counter() - started)}
            return rollout, reply

        rollout, reply = await asyncio.get_running_loop().run_in_executor(service.inference, infer)
        if options.episode_id is not None:
            self._store_rollout(options.episode_id, task, rollout)
        elif shares_monitor:
            self._shared_monitor = task, rollout.monitor
        self._log_interlock(rollout)
        return reply

    def _find_rollout(self, episode_id: str | int | None, task: _Task) -> Rollout | None:
        """Returns the rollout of an episode that is under way with this task, or None if a new one must start."""
        if episode_id not in self._episodes:
            return None
        stored_task, rollout = self._episodes[episode_id]
        return rollout if stored_task == task else None

    def _store_rollout(self, episode_id: str | int, task: _Task, rollout: Rollout) -> None:
        self._episodes[episode_id] = task, rollout
        self._episodes.move_to_end(episode_id)
        if len(self._episodes) > MAX_EPISODES:
            self._episodes.popitem(last=False)

    def _attach_shared_monitor(self, rollout: Rollout, task: _Task) -> None:
        if self._shared_monitor and self._shared_monitor[0] == task:
            rollout.monitor = self._shared_monitor[1]
        rollout.monitor.spans_episodes = True

    def _log_interlock(self, rollout: Rollout) -> None:
        """Logs each reason for an interlock once per connection, because openpi's clients do not show it."""
        if rollout.interlock and rollout.interlock.reason not in self._logged_reasons:
            say(f"A robot is held still: {rollout.interlock.message}.")
            self._logged_reasons.add(rollout.interlock.reason)


def _only_training_instruction(policy: Policy) -> str | None:
    """Returns the instruction that the policy was trained on, or None if there was not exactly one."""
    instructions = list(policy.spec.phrases.entries)
    if len(instructions) != 1:
        return None
    return policy.spec.instruction or instructions[0]


def _read_options(protocol: RobotProtocol, request: Request) -> _RequestOptions:
    values = {name: read_field(request, name) for name in _RequestOptions.model_fields if name != "prompt"}
    values["prompt"] = protocol.read_instruction(request)
    try:
        return validate(_RequestOptions, values, "the request", ErrorCode.INVALID_REQUEST)
    except ObjDreamError as error:  # `validate` also checks settings, so its code does not fit a request.
        raise ObjDreamError(str(error), ErrorCode.INVALID_REQUEST) from None


def _rollout_status(rollout: Rollout, options: _RequestOptions) -> dict[str, Any]:
    """Returns the entries of a reply that describe the rollout's last call."""
    status: dict[str, Any] = {"done": rollout.done}
    if rollout.interlock:
        status["interlock"] = rollout.interlock._asdict()
    if options.explain:
        status["objects"] = [seen._asdict() for seen in rollout.objects]
    if options.detail:
        status["details"] = rollout.details
    return status
