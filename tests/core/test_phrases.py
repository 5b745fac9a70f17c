import pytest

from objdream.core import ObjDreamError
from objdream.core.data.phrases import Phrase, PhraseBook, mention_order, slot_indices
from objdream.core.models.parser import read_reply

GRIPPER = Phrase(text="robot gripper", role="robot")


def objects(*texts):
    return [Phrase(text=text) for text in texts]


def test_objects_are_ordered_by_mention():
    phrases = ["table", "plate", "left red cup", "pen"]
    assert mention_order(phrases, "Open the cup, then put the pen on the plate") == [2, 3, 1, 0]


def test_grippers_take_the_reserved_slots():
    assert slot_indices([*objects("a", "b"), GRIPPER, GRIPPER], 8) == [0, 1, 6, 7]
    with pytest.raises(ObjDreamError, match="7 object phrases for 6 slots"):
        slot_indices(objects(*"abcdefg"), 8)


def test_phrases_are_looked_up_unless_the_scene_decided_them():
    book = PhraseBook.collect(
        [
            ("Lift the cup.", objects("mug")),
            *[("lift the cup", [*objects("cup"), GRIPPER])] * 2,
            ("lift the bowl", objects("left bowl")),
            ("lift the left pan", objects("left pan")),
        ]
    )
    assert book.grippers == 1
    assert book.unambiguous_phrases("  LIFT the  cup!") == ["cup"]
    assert book.unambiguous_phrases("lift the left pan") == ["left pan"]
    assert book.unambiguous_phrases("lift the bowl") is None and book.unambiguous_phrases("something new") is None


def test_a_training_sentence_with_other_training_phrases_needs_no_parser():
    tasks = [("red cup", "plate"), ("cup", "big tray")]
    book = PhraseBook.collect((f"put the {first} on the {second}", objects(first, second)) for first, second in tasks)
    assert book.unambiguous_phrases("Put the red cup on the big tray.") == ["red cup", "big tray"]
    for other in "put the blue cup on the plate", "put the cup under the plate", "put the cupboard on the plate":
        assert book.unambiguous_phrases(other) is None


def test_a_parser_reply_is_tidied():
    assert read_reply('["The Plate", "red cup", "plate", ""] I hope this helps', "red cup on plate") == [
        "red cup",
        "plate",
    ]


@pytest.mark.parametrize("reply", ["a cup", '["cup", 3]', "[]", '["cup"', '[["cup"]]'])
def test_a_reply_that_is_no_list_of_phrases_is_refused(reply):
    with pytest.raises(ObjDreamError, match="give the phrases"):
        read_reply(reply, "lift the cup")
