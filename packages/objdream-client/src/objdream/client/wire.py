"""The wire format, which is openpi's: msgpack, with each array encoded as a map.

Only numeric arrays are decoded, so a message can never make the receiver build an arbitrary Python object.
"""

from __future__ import annotations

import math
from typing import Any

import msgpack
import numpy as np

MAX_MESSAGE_BYTES = 64 << 20  # This is enough for ten 1080p frames.
MAX_ITEMS = 100_000  # The total over all the lists and maps of a message.
MAX_DIMENSIONS = 8

ERROR_CODES_HEADER = "ObjDream-Error-Codes"
"""A client that sends this HTTP header when it connects gets errors as maps with a code, instead of as text."""
INTERNAL_ERROR = "internal_error"
"""The error code for an unexpected exception in the server."""

_NUMERIC_DTYPES = {np.dtype(code).newbyteorder(order).str for code in "?bBhHiIqQefd" for order in ("<", ">")}


class UnreadableArray:
    """A placeholder for an array that could not be decoded.

    The server raises an error only if it needs that array. The error can then name the array's key.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason


def pack(message: Any) -> bytes:
    """Encodes a message that may contain numeric numpy arrays and scalars."""
    return msgpack.packb(message, default=_encode_numpy)


def _encode_numpy(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        if isinstance(value, np.generic):
            return value.item()
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}
    raise TypeError(f"only numbers, text, lists, maps and numeric arrays can be sent, not {value!r:.60}")


def unpack(data: bytes) -> Any:
    """Decodes a message. Raises ValueError if the data is not valid msgpack or has too many items.

    An array that is malformed or not numeric raises nothing, and becomes an `UnreadableArray`.
    """
    remaining_items = MAX_ITEMS

    def count_and_decode(items: Any) -> Any:
        nonlocal remaining_items
        remaining_items -= 1 + len(items)
        if remaining_items < 0:
            raise ValueError(f"it has over {MAX_ITEMS} items: send pictures as arrays, not as lists")
        return _decode_numpy(items) if isinstance(items, dict) else items

    return msgpack.unpackb(
        data, object_hook=count_and_decode, list_hook=count_and_decode, max_array_len=MAX_ITEMS, max_map_len=1000
    )


def _decode_numpy(fields: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in fields:
        return fields.get(b"data")
    if b"__ndarray__" not in fields:
        return fields
    dtype = fields.get(b"dtype")
    shape = fields.get(b"shape")
    data = fields.get(b"data")
    if not (isinstance(dtype, str) and dtype in _NUMERIC_DTYPES):
        return UnreadableArray(f"has type {dtype!r:.20}, but only numeric arrays are accepted")
    is_valid_shape = (
        isinstance(shape, list)
        and len(shape) <= MAX_DIMENSIONS
        and all(type(size) is int and 0 <= size < 2**31 for size in shape)
    )
    if not (
        is_valid_shape and isinstance(data, bytes) and math.prod(shape or ()) * np.dtype(dtype).itemsize == len(data)
    ):
        return UnreadableArray("has a shape that does not match the size of its data")
    return np.frombuffer(data, dtype).reshape(shape or ())
