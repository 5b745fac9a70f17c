import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from objdream.core.data.phrases import Phrase, PhraseBook
from objdream.vla.inference.rewording import RewordingMatcher
from objdream.vla.inference.vocabulary import Vocabulary

TRAINED = {
    "put the red cube on the teal tray": ["red cube", "teal tray"],
    "put the blue cube on the white plate": ["blue cube", "white plate"],
    "put the green cylinder on the teal tray": ["green cylinder", "teal tray"],
    "pick up the pen": ["pen", "whiteboard"],
    "lift the bowl": ["left bowl"],
    "wipe the bowl": ["bowl"],
}
BOOK = PhraseBook.collect((text, [Phrase(text=phrase) for phrase in phrases]) for text, phrases in TRAINED.items())
match = RewordingMatcher(Vocabulary(BOOK))


@pytest.mark.parametrize(
    ("instruction", "phrases"),
    [
        ("Please deposit the red cube onto the white plate.", ["red cube", "white plate"]),
        ("can you move the green can to the tray?", ["green can", "tray"]),
        ("On the teal tray, place the red block", ["red block", "teal tray"]),
        ("pick up the blue cube and transfer it to the middle of the white dish", ["blue cube", "white dish"]),
        ("red cube goes on teal tray", ["red cube", "teal tray"]),
        ("put the teal tray on top of the red cube", ["teal tray", "red cube"]),
        ("grab the pen", ["pen", "whiteboard"]),
        ("lift the left bowl", ["left bowl"]),
    ],
)
def test_a_rewording_gets_the_objects_that_it_names(instruction, phrases):
    assert match(instruction) == phrases


@pytest.mark.parametrize(
    "instruction",
    [
        "put the cube on the teal tray",  # Two cubes are known.
        "put the purple cube on the teal tray",
        "put the green turtle on the teal tray",
        "put the red cube and banana on the teal tray",
        "put the red cube on the left teal tray",
        "put the red cube on the other red cube",
        "put the red cube on the red block",
        "put the red cube on the pen tray",
        "big pen on the teal tray",
        "don't touch the red cube",
        "raise the bowl",  # Training told this bowl from another by the scene.
        "put it on the top",
        "tidy up",
        "把红色方块放到 teal tray",
    ],
)
def test_an_instruction_that_may_mean_another_object_is_left_to_the_parser(instruction):
    assert match(instruction) is None


@settings(max_examples=60, derandomize=True)
@given(st.sampled_from(list(TRAINED)[:4]), st.sampled_from(["banana", "big", "left", "second", "not"]), st.data())
def test_an_unknown_word_after_the_verb_is_never_ignored(instruction, word, data):
    words = instruction.split()
    assert match(instruction) == TRAINED[instruction]
    words.insert(data.draw(st.integers(words.index("the") + 1, len(words))), word)
    assert match(" ".join(words)) is None
