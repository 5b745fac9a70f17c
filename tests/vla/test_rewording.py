import pytest

from objdream.core.data.phrases import Phrase, PhraseBook
from objdream.vla.inference.vocabulary import Vocabulary

TASKS = [("red cube", "white plate"), ("blue ball", "teal tray"), ("big box", "small box"), ("small box", "big box")]


@pytest.fixture(scope="module")
def vocabulary():
    book = PhraseBook.collect((f"put the {a} on the {b}", [Phrase(text=a), Phrase(text=b)]) for a, b in TASKS)
    return Vocabulary(book)


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("Onto the teal tray, move the red cube.", ["red cube", "teal tray"]),
        ("the white dish should get the blue sphere", ["blue sphere", "white dish"]),
        ("on the small box, stack the big box", ["big box", "small box"]),
        ("on the big box, stack the small box", ["small box", "big box"]),
        ("in the sink, drop the sponge", ["sponge", "sink"]),
        ("lay the white plate onto the red cube", ["white plate", "red cube"]),
        ("set the white plate on top of the red cube", ["white plate", "red cube"]),
    ],
)
def test_phrases_take_the_slots_of_their_roles(vocabulary, instruction, expected):
    assert vocabulary.in_slot_order(expected, instruction) == expected
    assert vocabulary.in_slot_order(expected[::-1], instruction) == expected


def test_only_another_name_for_a_known_object_is_replaced(vocabulary):
    assert [vocabulary.trained_name(each) for each in ("Red block", "white dish")] == ["red cube", "white plate"]
    others = ["red apple", "red plate", "green cube", "stapler", "blue turtle", "green block"]
    assert [vocabulary.trained_name(each) for each in others] == others
