from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rljob_worker.runtime.channel import Link
from rljob_worker.runtime.frames import encode


def test_arrays_stay_out_of_the_pickle_and_are_not_copied_to_be_sent():
    ids, logprobs = np.arange(100_001, dtype=np.int32), array("f", range(50_000))
    pieces = encode({"ids": ids, "logprobs": logprobs})
    large = [piece for piece in pieces if len(piece) > 1000]
    shared = [np.shares_memory(np.asarray(piece), values) for piece, values in zip(large, (ids, logprobs), strict=True)]
    assert shared == [True, True]


def test_messages_cross_a_link_whole_and_its_end_is_told():
    one, other = Link.pair()
    message = [
        np.array([True] * 3),
        np.arange(1 << 20, dtype=np.float64),
        np.empty(0),
        array("i", [5]),
        array("f"),
        "é",
    ]
    with ThreadPoolExecutor(1) as sender:
        sender.submit(lambda: (one.send(message), one.close()))
        received = other.receive()
    np.testing.assert_equal(received, message)
    assert received[1].flags.aligned and received[1].flags.writeable
    with pytest.raises(EOFError):
        other.receive()
    other.close()
