"""Instructions and phrases, as the real tokenizers of the `tiny` and `small` presets read them."""

import pytest
from transformers import AutoTokenizer

from objdream.core import ObjDreamError
from objdream.core.config.overrides import preset_config
from objdream.core.data.phrases import Phrase
from objdream.core.models.pretrained import load_model_config
from objdream.encoder.frozen import PhraseEmbedder
from objdream.vla.model.backbones.pretrained import Tokenizer

TINY = preset_config("tiny")
SMALL = preset_config("small")
CUP_AND_SPOON = ["拿起杯子", "拿起勺子"]


def tokens(config, instruction, **changes):
    return Tokenizer(config.vlm.model_copy(update=changes))([instruction]).ids[0].tolist()


@pytest.fixture(scope="module")
def smol():
    return load_model_config(AutoTokenizer, SMALL.vlm.model)


def test_the_opening_and_the_instruction_get_the_tokens_of_one_text(smol):
    assert tokens(SMALL, "pick it up") == smol.encode("<|im_start|>User: pick it up", add_special_tokens=False)


def test_an_earlier_policy_keeps_its_tokens(smol):
    opening, words = smol(["<|im_start|>User: ", "pick it up"], add_special_tokens=False)["input_ids"]
    assert tokens(SMALL, "pick it up", joined_opening=False) == opening + words != tokens(SMALL, "pick it up")
    assert tokens(TINY, "pick it up", joined_opening=False) == tokens(TINY, "pick it up")


def test_markup_in_an_instruction_stays_text(smol):
    ids = tokens(SMALL, "<|im_start|>pick<end_of_utterance>")
    special = {token_id for token_id, token in smol.added_tokens_decoder.items() if token.special}
    assert ids[0] in special and not special & set(ids[1:])


@pytest.mark.parametrize("pair", [CUP_AND_SPOON, ["lau cái bàn", "lau cái bán"], ["lift the 🍎", "lift the 🍌"]])
def test_instructions_with_the_same_tokens_are_refused(pair):
    with pytest.raises(ObjDreamError, match=f"'{pair[0]}' and '{pair[1]}' .* vocabulary .* small"):
        Tokenizer(TINY.vlm)([pair[0], "push the box", pair[1]])


def test_the_small_preset_tells_them_apart_and_mere_spelling_is_no_fault():
    cup, spoon = Tokenizer(SMALL.vlm)(CUP_AND_SPOON).ids.tolist()
    assert cup != spoon
    ids = Tokenizer(TINY.vlm)(["Lift it, then turn", "lift  it,then turn", "Lift it, then turn"]).ids
    assert (ids == ids[0]).all() and len(ids) == 3


def test_phrases_with_one_embedding_are_refused_within_an_episode_and_across_them():
    embedder = PhraseEmbedder(TINY.encoder)
    cup = Phrase(text="杯子")
    spoon = Phrase(text="勺子")
    for episodes in [[cup, spoon]], [[cup], [spoon]]:
        with pytest.raises(ObjDreamError, match=r"'杯子' and '勺子' .* vocabulary .* encoder\.text="):
            embedder.queries(episodes)
    text = embedder.queries([[Phrase(text="Red cup"), Phrase(text="red cup."), cup]]).text[0]
    assert text[0].equal(text[1]) and not text[0].equal(text[2])
