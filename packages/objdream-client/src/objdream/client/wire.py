"""openpi's wire format: msgpack, with arrays as maps. Only numbers are ever made of an array's bytes."""

from __future__ import annotations

import math
from typing import Any

import msgpack
import numpy as np

MAX_MESSAGE_BYTES = 64 << 20  # ten 1080p views
MAX_ITEMS = 100_000  # in all the lists and maps of a message
MAX_DIMENSIONS = 8


class Unreadable:
    """Stands where an array could not be read, so that the error can name its key, and an unused one does no harm."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_encoded)


def _encoded(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        if isinstance(value, np.generic):
            return value.item()
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}
    raise TypeError(f"only numbers, text, lists, maps and numeric arrays can be sent, not {value!r:.60}")


def unpack(data: bytes) -> Any:
    """Raises ValueError for what is no such message."""
    room = MAX_ITEMS

    def counted(items: Any) -> Any:
        nonlocal room
        room -= 1 + len(items)
        if room < 0:
            raise ValueError(f"it has over {MAX_ITEMS} items: send pictures as arrays, not as lists")
        return _decoded(items) if isinstance(items, dict) else items

    return msgpack.unpackb(data, object_hook=counted, list_hook=counted, max_array_len=MAX_ITEMS, max_map_len=1000)


def _decoded(fields: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in fields:
        return fields.get(b"data")
    if b"__ndarray__" not in fields:
        return fields
    kind, shape, data = (fields.get(key) for key in (b"dtype", b"shape", b"data"))
    if not (isinstance(kind, str) and kind in _NUMERIC):
        return Unreadable(f"has type {kind!r:.20}, and only numeric arrays are taken")
    is_shape = (
        isinstance(shape, list)
        and len(shape) <= MAX_DIMENSIONS
        and all(type(n) is int and 0 <= n < 2**31 for n in shape)
    )
    if not (is_shape and isinstance(data, bytes) and math.prod(shape or ()) * np.dtype(kind).itemsize == len(data)):
        return Unreadable("has a shape that its bytes do not fill")
    return np.frombuffer(data, kind).reshape(shape or ())


_NUMERIC = {np.dtype(code).newbyteorder(order).str for code in "?bBhHiIqQefd" for order in ("<", ">")}
