"""The Engine interface. Every rank calls every method. Per-token outputs are for the tokens that its batch holds."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from rljob_api.plan import Replica
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Head, Outputs, Wants
from rljob_worker.weights.pieces import Piece

# The loss of any part of a batch, as a weighted sum: the parts' losses add up to the whole's.
Loss = Callable[[Batch, Outputs], Tensor]


@dataclass(frozen=True)
class EngineConfig:
    replica: Replica
    folder: Path  # the model's config and, unless they are random, its weights
    head: Head
    max_tokens: int  # in a micro-batch
    seed: int = 0  # for new heads, adapters and random weights, which come out the same in every layout
    temperature: float = 1.0  # divides the logits before log-probabilities and entropies
    keeps_whole: bool = False  # whether sharded weights and gradients may stay whole from one micro-batch to the next
    on_progress: Callable[[], None] = lambda: None  # called for each micro-batch, and each tensor that is moved
    sees_images: bool = False  # whether the job has any, so that the model is built with its vision tower
    warn: Callable[[str], None] = lambda text: None


@dataclass(frozen=True)
class TrainResult:
    loss: float
    outputs: Outputs  # from before the update
    grad_norm: float  # before clipping
    updated: bool  # false if the gradient was not finite, which leaves weights and optimizer as they were
    operations: int  # the model's arithmetic on all ranks, with nothing counted twice; 0 if its sizes are unknown
    metrics: dict[str, float] = field(default_factory=dict)  # of its experts


class Engine(Protocol):
    @property
    def model_config(self) -> Any:
        """The transformers config that goes with `weights()`."""

    def forward(self, batch: Batch, wants: Wants = ...) -> Outputs:
        """Without gradients. Outputs are float32, on the CPU and in the batch's order."""

    def evaluate(self, batch: Batch, loss: Loss, wants: Wants = ...) -> tuple[Outputs, float]:
        """`forward`, and the loss."""

    def train_batch(self, batch: Batch, loss: Loss, learning_rate: float, wants: Wants = ...) -> TrainResult:
        """One optimizer update."""

    def data_parallel_shares(self, batch: Batch) -> list[list[int]]:
        """The indices of the sequences that each data-parallel rank would compute."""

    def place(self, batch: Batch) -> Tensor:
        """Per sequence: a rank that would compute it, and have its outputs. No collective."""

    def weights(self, adapters_apart: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time, under their Hugging Face names: tied ones once, adapters merged.

        With `adapters_apart`, an adapter may instead follow its layer's weight, as `LAYER.down` and `LAYER.up`.
        """

    def pieces(self, cuts: Mapping[str, int], merged: bool = True, exact: bool = False) -> Iterator[list[Piece]]:
        """For each of `weights()`, what this rank holds of it. Ranks' pieces are either the same or do not overlap.

        A weight in `cuts` is cut along at most that many of its first dimensions, and gathered along the others.
        Unless they are `exact`, they may be the rounded copies that the model computes with.
        """

    @property
    def adapted(self) -> Collection[str]:
        """The weights that have an adapter."""

    def adapter_pieces(self) -> Iterator[list[Piece]]:
        """For each of those, `NAME.up` and `NAME.down`, whose product is what the adapter adds to it."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes another engine's `weights()`. A missing or unknown name is an error."""

    def state(self) -> dict[str, Any]:
        """Trained weights and optimizer, for torch.distributed.checkpoint to save, or to load into."""

    def load_state(self, state: dict[str, Any]) -> None:
        """Takes back a `state()` that a checkpoint was loaded into."""

    def adapters_off(self) -> AbstractContextManager[None]:
        """Inside it, a LoRA model computes as its base model."""

    def offload(self) -> None:
        """Frees a frozen model's device memory. Its next `forward` brings it back."""
