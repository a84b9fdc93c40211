"""What is sent to a reward process, as MessagePack: texts and images unescaped, and token ids as 32-bit integers.

The rest is JSON within it, since a row may hold a number of more than 64 bits.
"""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgpack

if TYPE_CHECKING:
    from rljob_worker.core.records import Episode, Sample

_PIPE_BYTES = 1 << 16


def pack_request(fields: dict[str, Any], samples: Sequence["Sample"], with_ids: bool) -> memoryview:
    import numpy as np  # here, so that a reward process starts without it

    described = [
        {
            "text": sample.text,
            "token_ids": np.ascontiguousarray(sample.token_ids, np.intc).data if with_ids else b"",
            "step": int(np.max(sample.versions, initial=0)),
            "episode": json.dumps(_shown(sample.episode)) if sample.episode else "null",
        }
        for sample in samples
    ]
    packer = msgpack.Packer(autoreset=False, unicode_errors="surrogatepass")
    row = fields.get("row") or {}
    images = [image.data for image in row.get("images", ())]
    packer.pack([json.dumps(fields | ({"row": row | {"images": []}} if images else {})), described, images])
    return memoryview(packer.getbuffer())


def _shown(episode: "Episode") -> dict[str, Any]:
    return {"prompt": episode.prompt, "messages": episode.unmarked, "environment": episode.environment}


def read_requests(descriptor: int) -> Iterator[dict[str, Any]]:
    # Unbuffered, or a read would wait for more than the request.
    with open(descriptor, "rb", buffering=0) as pipe:
        unpacker = msgpack.Unpacker(pipe, read_size=_PIPE_BYTES, max_buffer_size=0, unicode_errors="surrogatepass")
        for fields, samples, images in unpacker:
            for sample in samples:
                sample["token_ids"] = memoryview(sample["token_ids"]).cast("i").tolist()
                sample["episode"] = json.loads(sample["episode"])
            request = json.loads(fields) | {"samples": samples}
            yield request | ({"row": request["row"] | {"images": images}} if images else {})
