"""The phrase parser: a VLM that names the objects which an instruction is about (Sec. 3.2, Appendix A)."""

import json
import re
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from objdream.core.config.schema import Config
from objdream.core.data.phrases import MAX_PHRASE_CHARS, canonical, mention_order, move_place_to_end
from objdream.core.errors import ErrorCode, ObjDreamError
from objdream.core.models.pretrained import load_model, load_model_config
from objdream.core.runtime.device import pick_device, pick_dtype

_TASK = (
    "List the objects that a robot must touch or reach to carry out an instruction, as a JSON list of short phrases. "
    "Keep the instruction's words and order. Leave out the robot. "
    "Only if the picture shows several such objects that look alike, add left or right to say which."
)
_EXAMPLES = {
    "Put the green apple in the basket.": ["green apple", "basket"],
    "press the round button": ["round button"],
    "take the sponge out of the sink and drop it on the blue towel": ["sponge", "sink", "blue towel"],
    "Lift the kettle": ["kettle"],
}
_OPENING = '["'  # the reply is begun for the model, so that it cannot start with chat
_MAX_REPLY_TOKENS = 64
_MAX_IMAGE_SIDE = 512


class PhraseParser:
    """A vision-language model that lists the objects which an instruction names, such as "red cup" and "plate"."""

    def __init__(self, config: Config) -> None:
        self.source = config.annotate.parser
        self.processor = load_model_config(AutoProcessor, self.source)
        self.model = load_model(AutoModelForImageTextToText, self.source, dtype=pick_dtype(config))
        self.model.to(pick_device(config))

    @torch.inference_mode()
    def __call__(self, instruction: str, frame: np.ndarray | None = None) -> list[str]:
        """Returns the object phrases in the order of mention. `frame` is the scene's first image, uint8 [H, W, 3]."""
        if not instruction.strip():
            raise ObjDreamError(
                "the instruction is blank, so there are no objects to find: give the phrases that name the objects",
                ErrorCode.INVALID_INSTRUCTION,
            )
        for token in self.processor.tokenizer.get_added_vocab():  # an instruction is text, never markup
            instruction = instruction.replace(token, " ")
        instruction = move_place_to_end(instruction)  # a small model overlooks a place that opens the sentence
        images = None
        if frame is not None:
            picture = Image.fromarray(frame)
            picture.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
            images = [[picture]]
        messages = _chat_messages(instruction, with_image=frame is not None)
        prompt = self.processor.apply_chat_template(messages, continue_final_message=True)
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # SmolVLM2 would make 17 tiles of the picture
        inputs = self.processor(text=[prompt], images=images, return_tensors="pt")
        inputs = inputs.to(self.model.device)
        tokens = self.model.generate(**inputs, do_sample=False, max_new_tokens=_MAX_REPLY_TOKENS)
        reply = self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return read_reply(_OPENING + reply, instruction)


def _chat_messages(instruction: str, with_image: bool) -> list[dict[str, Any]]:
    """Returns the chat that the parser continues: the task, worked examples, the instruction and the reply's start."""
    turns = []
    for example, phrases in _EXAMPLES.items():
        turns += [f"Instruction: {example}", json.dumps(phrases)]
    turns[0] = f"{_TASK}\n{turns[0]}"
    turns += [f"Instruction: {instruction}", _OPENING]
    contents = [[{"type": "text", "text": turn}] for turn in turns]
    if with_image:
        contents[0].insert(0, {"type": "image"})
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def read_reply(reply: str, instruction: str) -> list[str]:
    """Returns the distinct phrases in the parser's JSON reply, without articles and in the order of mention.

    The phrases are in lower case. An error is raised if the reply is not a list of strings, or has no usable phrase.
    """
    try:
        listed = json.loads(reply[: reply.find("]") + 1])
    except ValueError:
        listed = None
    if not isinstance(listed, list) or not all(isinstance(item, str) for item in listed):
        raise ObjDreamError(
            f"the parser's reply to {instruction!r} is no list ({reply!r:.80}): give the phrases that name the objects",
            ErrorCode.INVALID_INSTRUCTION,
        )
    phrases = [re.sub(r"^(the|an?) ", "", canonical(item)) for item in listed]
    phrases = [phrase for phrase in dict.fromkeys(phrases) if 0 < len(phrase) <= MAX_PHRASE_CHARS]
    if not phrases:
        raise ObjDreamError(
            f"the parser found no object in {instruction!r}: give the phrases that name the objects",
            ErrorCode.INVALID_INSTRUCTION,
        )
    return [phrases[index] for index in mention_order(phrases, instruction)]
