"""Messages between a job's own processes. Arrays go as their raw bytes; only the small values around them are pickled.

So a message must never come from anyone but the job itself.
"""

import io
import pickle
import struct
from array import array
from collections.abc import Callable
from itertools import accumulate
from typing import Any

_ALIGNMENT = 8


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's arrays stay out of the pickle by themselves."""
        return (array_of, (value.typecode, pickle.PickleBuffer(value))) if type(value) is array else NotImplemented


def array_of(typecode: str, content: Any) -> array:
    values = array(typecode)
    values.frombytes(memoryview(content).cast("B"))
    return values


def encode(message: object) -> list[bytes | memoryview]:
    """Pieces to send one after another. Those of arrays are views, not copies."""
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(pickled := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(message)
    parts = [pickled.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"<{1 + len(parts)}Q", len(parts), *map(len, parts))
    return [sizes, *(piece for part in parts for piece in (part, bytes(_padded(len(part)) - len(part))) if piece)]


def decode(read: Callable[[int], memoryview]) -> Any:
    """`read` gives the next so many bytes. NumPy's arrays are views of the last that it gave, and hold no others."""
    (count,) = struct.unpack("<Q", read(8))
    first, *sizes = struct.unpack(f"<{count}Q", read(8 * count))
    starts = list(accumulate(map(_padded, sizes), initial=0))
    pickled, arrays = read(_padded(first)), read(starts.pop())
    return pickle.loads(pickled, buffers=[arrays[at : at + size] for at, size in zip(starts, sizes, strict=True)])


def decode_whole(content: memoryview) -> Any:
    end = 0

    def read(size: int) -> memoryview:
        nonlocal end
        return content[end : (end := end + size)]

    return decode(read)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
