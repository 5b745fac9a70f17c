"""The phrase parser: a VLM that names the objects which an instruction is about (Sec. 3.2, Appendix A)."""

import json
import re

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from objdream.core.config.schema import Config
from objdream.core.data.phrases import MAX_PHRASE_CHARS, UNPARSED, canonical, mention_order, unfronted
from objdream.core.errors import ObjDreamError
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
    def __init__(self, config: Config) -> None:
        self.source = config.annotate.parser
        self.processor = load_model_config(AutoProcessor, self.source)
        self.model = load_model(AutoModelForImageTextToText, self.source, dtype=pick_dtype(config))
        self.model.to(pick_device(config))

    @torch.inference_mode()
    def __call__(self, instruction: str, frame: np.ndarray | None = None) -> list[str]:
        """Object phrases in order of mention. `frame` is uint8 [H, W, 3]."""
        if not instruction.strip():
            raise ObjDreamError(f"the instruction is blank, so there are no objects to find: {UNPARSED}")
        for token in self.processor.tokenizer.get_added_vocab():  # an instruction is text, never markup
            instruction = instruction.replace(token, " ")
        instruction = unfronted(instruction)  # a small model overlooks a place that opens the sentence
        turns = [
            turn for asked, phrases in _EXAMPLES.items() for turn in (f"Instruction: {asked}", json.dumps(phrases))
        ]
        turns = [f"{_TASK}\n{turns[0]}", *turns[1:], f"Instruction: {instruction}", _OPENING]
        contents: list[list[dict[str, object]]] = [[{"type": "text", "text": turn}] for turn in turns]
        if frame is not None:
            picture = Image.fromarray(frame)
            picture.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
            contents[0].insert(0, {"type": "image"})
        messages = [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]
        prompt = self.processor.apply_chat_template(messages, continue_final_message=True)
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # SmolVLM2 would make 17 tiles of the picture
        inputs = self.processor(text=[prompt], images=None if frame is None else [[picture]], return_tensors="pt")
        inputs = inputs.to(self.model.device)
        tokens = self.model.generate(**inputs, do_sample=False, max_new_tokens=_MAX_REPLY_TOKENS)
        reply = self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return read_reply(_OPENING + reply, instruction)


def read_reply(reply: str, instruction: str) -> list[str]:
    """The phrases in a parser's reply."""
    try:
        listed = json.loads(reply[: reply.find("]") + 1])
    except ValueError:
        listed = None
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise ObjDreamError(f"the parser's reply to {instruction!r} is no list ({reply!r:.80}): {UNPARSED}")
    phrases = [re.sub(r"^(the|an?) ", "", canonical(each)) for each in listed]
    phrases = [phrase for phrase in dict.fromkeys(phrases) if 0 < len(phrase) <= MAX_PHRASE_CHARS]
    if not phrases:
        raise ObjDreamError(f"the parser found no object in {instruction!r}: {UNPARSED}")
    return [phrases[index] for index in mention_order(phrases, instruction)]
