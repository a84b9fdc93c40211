"""Replays a function's kernels as one CUDA graph. Launched one by one, a decoding step's take longer than they run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rljob_worker.modeling.leaves import give_way, require_same
from rljob_worker.runtime.devices import upload

_FINEST_STEP = 64  # between large sizes, where a padded row is no longer free


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    given: Tensor
    result: Tensor


class Replayed:
    """For a function that never waits for the device. Elsewhere it just calls it.

    A graph holds the addresses of all the tensors that the function touches: call `forget` when any of them moves.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._recordings: dict[torch.Size, _Recording] = {}

    def rounded(self, size: int, least: int) -> int:
        """Each shape needs a graph of its own, so a dimension is padded to one of few sizes."""
        if self._device.type != "cuda":  # and not whether graphs work, on which a tensor group's ranks may differ
            return size
        return min(max(least, 1 << (size - 1).bit_length()), size + -size % _FINEST_STEP)

    def forget(self) -> None:
        self._recordings.clear()

    def __call__(self, function: Callable[[Tensor], Tensor], given: Tensor, advanced: Sequence[Tensor] = ()) -> Tensor:
        """The result holds until the next call. Run again, the function may change only what is `advanced`."""
        given = upload(given, self._device)
        if recording := self._recordings.get(given.shape):
            recording.given.copy_(given)
            recording.graph.replay()
            return recording.result
        if self._stream is None:
            return function(given)
        before = [tensor.clone() for tensor in advanced]

        def set_back() -> None:
            for tensor, earlier in zip(advanced, before, strict=True):
                tensor.copy_(earlier)

        result = function(given)  # which also compiles and allocates what cannot be recorded
        try:
            recording = self._record(function, given)
            set_back()
            recording.graph.replay()
            require_same(recording.result, result)
        except Exception as error:
            give_way("decoding, a CUDA graph,", error)
            self._stream = None
            self.forget()
            set_back()
            return function(given)
        self._recordings[given.shape] = recording
        return result

    def _record(self, function: Callable[[Tensor], Tensor], given: Tensor) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.graph.pool() for earlier in self._recordings.values()), None)
        # Other threads, such as the one that writes a checkpoint, may use the device meanwhile.
        recording = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        # A recording that fails does not put the stream back itself.
        with torch.cuda.stream(torch.cuda.current_stream(self._device)), recording:
            result = function(given)
        return _Recording(graph, given, result)
