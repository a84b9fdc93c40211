"""Messages between a job's own processes. Arrays go as their raw bytes; only the small values around them are pickled.

So a message must never come from anyone but the job itself.
"""

import io
import pickle
import struct
from array import array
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
    _Pickler(head := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(message)
    parts = [head.getbuffer(), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"<{1 + len(parts)}Q", len(parts), *map(len, parts))
    return [sizes, *(piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)) if piece)]


def decode(content: memoryview) -> Any:
    """Its NumPy arrays are views of `content`."""
    (count,) = struct.unpack_from("<Q", content)
    parts, start = [], 8 * (1 + count)
    for size in struct.unpack_from(f"<{count}Q", content, 8):
        parts.append(content[start : start + size])
        start += size + -size % _ALIGNMENT
    return pickle.loads(parts[0], buffers=parts[1:])
