import json
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from objdream.core import ErrorCode, ObjDreamError
from objdream.core.config.schema import Config
from objdream.core.models.pretrained import load_weights
from objdream.core.storage.artifacts import Header, read_header, read_tensors, save_artifact, verify
from objdream.core.utils.files import atomic

HEADER = Header(kind="encoder", config=Config(), parents={"annotations": "abc"})


def test_round_trip_and_hash(tmp_path):
    path = tmp_path / "a.safetensors"
    weights = torch.arange(6, dtype=torch.bfloat16).view(2, 3).T
    saved = save_artifact(path, HEADER, {"w": weights})
    assert read_header(path, "encoder") == saved
    assert torch.equal(read_tensors(path, "pt")["w"], weights)
    assert save_artifact(path, HEADER, {"w": weights}).hash == saved.hash
    assert save_artifact(path, HEADER, {"w": weights + 1}).hash != saved.hash


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99, "new_key": 1}, "format version 99.*upgrade"),
        ({"config": {"encoder": {"depth": 1}}}, "unknown key 'config.encoder.depth'"),
        ({"kind": "policy"}, "kind 'policy'"),
    ],
)
def test_a_header_is_read_strictly(tmp_path, change, message):
    metadata = {"objdream": json.dumps(HEADER.model_dump() | change)}
    save_file({"w": np.zeros(1)}, tmp_path / "a", metadata=metadata)
    with pytest.raises(ObjDreamError, match=message):
        read_header(tmp_path / "a", "encoder")


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_changed_byte_anywhere_is_noticed_or_changes_nothing(tmp_path_factory, place, flipped):
    path = tmp_path_factory.mktemp("damaged") / "a.safetensors"
    header = save_artifact(path, HEADER, {"w": (weights := np.arange(1000.0))})
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= flipped
    path.write_bytes(content)
    for check in read_tensors, verify:
        with suppress(ObjDreamError):
            check(path)
            assert read_header(path) == header and np.array_equal(read_tensors(path)["w"], weights)


def test_a_pickle_is_refused(tmp_path):
    torch.save({"w": torch.zeros(1)}, tmp_path / "a.pt")
    with pytest.raises(ObjDreamError, match="not a safetensors file") as error:
        read_header(tmp_path / "a.pt")
    assert error.value.code == ErrorCode.DAMAGED_FILE


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"weight": (1, 2)}, "lacks the tensor bias"),
        ({"weight": (1, 2), "bias": (1,), "extra": (1,)}, "does not: extra"),
        ({"weight": (2, 2), "bias": (1,)}, r"weight is \[2, 2\]"),
    ],
)
def test_weights_are_loaded_strictly(tmp_path, shapes, message):
    with pytest.raises(ObjDreamError, match=message):
        load_weights(torch.nn.Linear(2, 1), {name: torch.zeros(shape) for name, shape in shapes.items()}, tmp_path)


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
